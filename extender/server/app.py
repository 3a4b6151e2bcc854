"""The HTTP routes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from extender.errors import Invalid
from extender.objects.fields import Json
from extender.server import wire
from extender.server.service import Service

log = logging.getLogger(__name__)

Verb = Callable[[Json], Awaitable[object]]


def verb_routes(service: Service) -> list[web.RouteDef]:
    async def filter_(body: Json) -> Json:
        asked = wire.read_candidates(body)
        return wire.filter_reply(asked, service.verbs.filter(asked))

    async def prioritize(body: Json) -> list[Json]:
        asked = wire.read_candidates(body)
        return wire.prioritize_reply(asked, service.verbs.prioritize(asked))

    async def bind(body: Json) -> Json:
        request = wire.read_bind(body)
        refusal = await service.binder.bind(request)
        service.metrics.binds.labels(refusal.code if refusal else "bound").inc()
        if refusal:
            log.warning("%s/%s was not bound: %s", request.namespace, request.name, refusal.message)
        return {"Error": refusal.message if refusal else ""}

    verbs: dict[str, Verb] = {"filter": filter_, "prioritize": prioritize, "bind": bind}
    return [web.post(f"/{name}", _handler(service, name, verb)) for name, verb in verbs.items()]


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


def make_app(service: Service, verbs: bool) -> web.Application:
    app = web.Application(client_max_size=wire.MAX_BODY_BYTES)
    app.add_routes(ops_routes(service))
    if verbs:
        app.add_routes(verb_routes(service))
    return app


def _handler(service: Service, name: str, verb: Verb) -> Handler:
    seconds = service.metrics.verb_seconds.labels(name)

    async def handle(request: web.Request) -> web.Response:
        started = time.perf_counter()
        try:
            reply = orjson.dumps(await verb(wire.read_body(await request.read())))
        except (Invalid, orjson.JSONEncodeError) as error:
            service.metrics.bad_requests.inc()
            return _json(orjson.dumps({"Error": f"bad {name} request: {error}"}), 400)
        seconds.observe(time.perf_counter() - started)
        return _json(reply)

    return handle


def _json(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")
