"""An extender that decides nothing: what the protocol alone costs on this machine.

Run as `python -m bench.speed.idle_extender PORT KUBECONFIG`.
"""

import sys
from pathlib import Path

import orjson
from aiohttp import web

from extender.kube.api import Api, pod_path


async def _app(kubeconfig: Path) -> web.Application:
    api = await Api(kubeconfig).__aenter__()

    async def handle(request: web.Request) -> web.Response:
        body = orjson.loads(await request.read() or b"{}")
        reply: object = {}
        if request.path == "/filter":
            reply = {"NodeNames": body["NodeNames"]}
        elif request.path == "/prioritize":
            reply = [{"Host": name, "Score": 0} for name in body["NodeNames"]]
        elif request.path == "/bind":
            binding = {"metadata": {"name": body["PodName"]}, "target": {"name": body["Node"]}}
            path = pod_path(body["PodNamespace"], body["PodName"])
            await api.call("POST", f"{path}/binding", binding)
        return web.Response(body=orjson.dumps(reply), content_type="application/json")

    app = web.Application()
    app.router.add_route("*", "/{verb:.*}", handle)
    return app


if __name__ == "__main__":
    web.run_app(_app(Path(sys.argv[2])), host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
