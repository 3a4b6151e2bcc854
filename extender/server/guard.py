"""Keeps web pages out. A port-forward puts snugfit within reach of every page in a browser."""

from aiohttp import web
from aiohttp.typedefs import Handler

from extender.server.address import is_loopback

_PROBES = ("/healthz", "/readyz", "/metrics")
"""They name no pod, and proxies beside snugfit ask for them under any host name."""


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    # A browser names its page on every POST. kube-scheduler never does.
    if request.method == "POST" and "Origin" in request.headers:
        raise web.HTTPForbidden(text="verbs are not for web pages: the request has an Origin\n")
    if request.path not in _PROBES and not request.secure and _rebound(request):
        raise web.HTTPForbidden(text="on loopback, the Host must be localhost or its address\n")
    return await handler(request)


def _rebound(request: web.Request) -> bool:
    """A page can point its own host name at 127.0.0.1, and is then allowed to read the reply."""
    local = request.get_extra_info("sockname")
    host = request.host if request.host.endswith("]") else request.host.rsplit(":", 1)[0]
    return bool(local) and is_loopback(local[0]) and not is_loopback(host.strip("[]"))
