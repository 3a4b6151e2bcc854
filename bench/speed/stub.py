"""Servers that do next to nothing: an echo to measure against, and an API server with fixed lists.

Run as `python -m bench.speed.stub PORT FOLDER`. The folder holds the pages of each list.
"""

import asyncio
import sys
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path

import orjson
from aiohttp import web

from bench.plane.control_plane import ControlPlane
from bench.plane.process import PYTHON_MODULE, Process, answers, free_port
from extender.kube.api import PAGE
from extender.parsing.fields import Json


async def start_stub(plane: ControlPlane, **lists: Iterable[Json]) -> str:
    """Returns its URL. `lists` are by plural name."""
    port = free_port()
    folder = plane.folder / f"lists-{port}"
    folder.mkdir()
    for plural, objects in lists.items():
        queue, number, more = iter(objects), 0, True
        while more:
            items = list(islice(queue, PAGE))
            more = len(items) == PAGE
            metadata = {"resourceVersion": "1", "continue": str(number + 1) if more else ""}
            page = orjson.dumps({"metadata": metadata, "items": items})
            (folder / f"{plural}-{number}").write_bytes(page)
            number += 1
    url = f"http://127.0.0.1:{port}"
    command = [*PYTHON_MODULE, "bench.speed.stub", port, folder]
    stub = Process(command, plane.write("stub.log", ""), partial(answers, f"{url}/api/v1/nodes"))
    plane.processes.append(stub)
    await stub.start()
    return url


def _serve(port: int, folder: Path) -> None:
    async def echo(request: web.Request) -> web.Response:
        body = orjson.dumps(orjson.loads(await request.read()))
        return web.Response(body=body, content_type="application/json")

    async def listing(request: web.Request) -> web.StreamResponse:
        if "watch" in request.query:
            await asyncio.sleep(int(request.query["timeoutSeconds"]))
            return web.Response()
        number = int(request.query.get("continue", 0))
        return web.FileResponse(folder / f"{request.match_info['plural']}-{number}")

    app = web.Application(client_max_size=1 << 30)
    app.add_routes([web.post("/{verb}", echo), web.get("/api/v1/{plural:nodes|pods}", listing)])
    web.run_app(app, host="127.0.0.1", port=port, access_log=None)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), Path(sys.argv[2]))
