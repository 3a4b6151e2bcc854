"""Lets one `defrag --apply` run at a time, with no right beyond that to patch nodes.

The lock is an annotation on the node whose name sorts first. It is written with that node's version
as a precondition, so of two runs only one gets it. It expires if its holder is killed.
"""

import secrets
import time

from extender.errors import UserError
from extender.kube.api import Api, ApiError, node_path
from extender.parsing.fields import Json, mapping

LOCK = "snugfit.io/defrag-lock"
_ATTEMPTS = 5


class Lock:
    """An annotation on one node, which names the run that may evict, and expires by itself."""

    def __init__(self, api: Api) -> None:
        self.bearer: Json = {}
        """The Node that bears the lock, as it was when the lock was last taken."""
        self._api = api
        self._holder = secrets.token_hex(8)
        self._node = ""

    async def take(self, nodes: list[Json], until: int) -> None:
        """Take or renew the lock. Raises UserError if another run holds it on any of these nodes."""
        for raw in nodes:
            self._check(raw)
        if not nodes:
            raise UserError("the cluster has no node")
        self._node = self._node or min(raw["metadata"]["name"] for raw in nodes)
        self.bearer = await self._write(f"{self._holder},{until}")

    async def release(self) -> None:
        if self._node:
            await self._write(None)

    async def _write(self, value: str | None) -> Json:
        attempts = 0
        while True:
            attempts += 1
            raw = await self._api.call("GET", node_path(self._node))
            self._check(raw)
            version = raw["metadata"]["resourceVersion"]
            patch = {"metadata": {"resourceVersion": version, "annotations": {LOCK: value}}}
            try:
                return await self._api.call("PATCH", node_path(self._node), patch)
            except ApiError as error:
                if error.status != 409 or attempts == _ATTEMPTS:
                    raise

    def _check(self, node: Json) -> None:
        holder, _, until = mapping(node["metadata"], "annotations").get(LOCK, "").partition(",")
        if holder != self._holder and until.isdecimal() and int(until) > time.time():
            where = f"{LOCK} on {node['metadata']['name']}"
            raise UserError(f"another defragmentation is under way (see {where})")
