"""The read-only routes."""

import asyncio
from collections import Counter
from importlib.resources import files

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from extender.reports.gangs import gang_state
from extender.reports.status import node_status
from extender.server.service import Service

_ASSETS = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def ops_routes(service: Service) -> list[web.RouteDef]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        doubt = service.doubt()
        return web.Response(status=503 if doubt else 200, text=f"{doubt or 'ok'}\n")

    async def metrics(_: web.Request) -> web.Response:
        # A replica with a doubtful view says nothing about the cluster, so that its peer's counts.
        totals = None if service.doubt() else (await service.overview.picture()).totals
        service.metrics.cluster.totals = totals
        waiting = service.store.followers.roster.waiting()
        service.metrics.gangs = Counter(gang_state(service.store, gang) for gang in waiting)
        body = await asyncio.to_thread(generate_latest, service.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    def need_ready() -> None:
        if doubt := service.doubt():
            raise web.HTTPServiceUnavailable(text=f"snugfit is not ready: {doubt}\n")

    async def cluster(_: web.Request) -> web.Response:
        need_ready()
        picture = await service.overview.picture()
        policy = service.store.config.policy
        return _json({"policy": policy, "totals": picture.totals, "nodes": picture.nodes})

    async def node(request: web.Request) -> web.Response:
        need_ready()
        found = service.overview.surveyor.nodes([request.match_info["name"]])
        if not found:
            raise web.HTTPNotFound(text="there is no such node\n")
        return _json(node_status(service.store, found[0]))

    async def decisions(_: web.Request) -> web.Response:
        return _json(service.decisions.as_json())

    return [
        web.get("/healthz", healthz),
        web.get("/readyz", readyz),
        web.get("/metrics", metrics),
        web.get("/api/v1/cluster", cluster),
        web.get("/api/v1/nodes/{name}", node),
        web.get("/api/v1/decisions", decisions),
        *(web.get(path, _asset(*asset)) for path, asset in _ASSETS.items()),
    ]


def _json(value: object) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json", headers=_HEADERS)


def _asset(name: str, content_type: str) -> Handler:
    text = (files("extender.observability") / "page" / name).read_text(encoding="utf-8")

    async def handle(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=_HEADERS)

    return handle
