"""Decides who may ask for what.

Every pod in the cluster can reach the read-only port, and a port-forward puts snugfit within reach
of every web page in its user's browser. Neither may read the names of pods, or bind them.
"""

from aiohttp import web
from aiohttp.typedefs import Handler

from extender.server.address import is_loopback

_PROBES = ("/healthz", "/readyz", "/metrics")
"""They name no pod, and proxies beside snugfit ask for them under any host name."""
_LOCAL_CLIENTS = ("127.0.0.1", "::1")
"""A port-forward connects from one of these. The rest of 127.0.0.0/8 does not count, because Istio's
sidecar relays the whole mesh from 127.0.0.6. No address arrives in its IPv4-mapped form, because
each IP version gets a socket of its own."""
_PAGE_IS_CLOSED = (
    "The page and its API name the pods of every namespace, so only 127.0.0.1 and ::1 may read them.\n"
    "Use `kubectl port-forward`, or put a login in front and set `expose_page: true` in the config.\n"
)


@web.middleware
async def only_probes_from_afar(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Gives a client outside snugfit's own pod or host nothing but health and metrics."""
    # This is the socket's own peer. Any client can write a header such as X-Forwarded-For.
    if request.remote in _LOCAL_CLIENTS:
        return await handler(request)
    if request.path not in _PROBES:
        raise web.HTTPForbidden(text=_PAGE_IS_CLOSED)
    response = await handler(request)
    if response.status == web.HTTPServiceUnavailable.status_code:
        # The cause can quote an error of the API server's, which may name any object.
        raise web.HTTPServiceUnavailable(text="not ready: the log or a port-forward says why\n")
    return response


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Keeps web pages out."""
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
