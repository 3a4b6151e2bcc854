"""The read-only routes."""

import asyncio

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from extender.server.service import Service


def ops_routes(service: Service) -> list[web.RouteDef]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        doubt = service.doubt()
        return web.Response(status=503 if doubt else 200, text=f"{doubt or 'ok'}\n")

    async def metrics(_: web.Request) -> web.Response:
        body = await asyncio.to_thread(generate_latest, service.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)]
