"""The official client for credentials and connections, with raw bytes in place of its models."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote
from urllib.request import getproxies_environment

import aiohttp
import msgspec
import orjson
import yaml
from kubernetes.aio import client
from kubernetes.aio import config as credentials

from extender.errors import UserError
from extender.parsing.fields import Json

PAGE = 500
UNANSWERED = 0
"""The status of a call that got no reply."""

Query = Mapping[str, str | int]


class ApiError(Exception):
    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def definite(self) -> bool:
        """The API server refused, so a write did not happen and never will."""
        return 400 <= self.status < 500 and self.status != 408


class Api:
    _client: Any

    def __init__(self, kubeconfig: Path | None, context: str | None = None) -> None:
        self.usual_seconds = 0.0
        """How long the API server has lately taken to begin an answer."""
        self._context = context
        self._kubeconfig = kubeconfig
        # Looking for a proxy costs every call two trips to a thread, so only if one is set.
        session = {"trust_env": bool(getproxies_environment().keys() & {"http", "https"})}
        self._configuration = client.Configuration(client_session_kwargs=session)

    async def __aenter__(self) -> "Api":
        try:
            await self._load_credentials()
            self._client = client.ApiClient(self._configuration)
        except (
            credentials.ConfigException,
            OSError,
            yaml.YAMLError,
            TypeError,
            ValueError,
        ) as error:
            source = self._kubeconfig or "the default kubeconfig"
            cause = str(error).splitlines()[0]
            raise UserError(f"no cluster in {source} ({cause}); see --kubeconfig") from None
        self._client.user_agent = "snugfit"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Query | None = None,
        seconds: float = 30,
        decode: Callable[[bytes], Json] = orjson.loads,
    ) -> Json:
        """A PATCH is a JSON merge patch."""
        async with self._request(method, path, body, query or {}, seconds) as response:
            return decode(await response.read())

    async def get(self, path: str, seconds: float = 30) -> Json | None:
        """None if there is no such object."""
        try:
            return await self.call("GET", path, seconds=seconds)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(
        self,
        path: str,
        query: Query | None = None,
        version: str = "",
        seconds: float = 60,
        fields: type = dict,
    ) -> AsyncIterator[Json]:
        """The objects as they are now, or exactly as they were at `version`."""
        cursor = {"resourceVersion": version, "resourceVersionMatch": "Exact"} if version else {}
        while True:
            wanted = {**(query or {}), **cursor, "limit": PAGE}
            page = await self.call(
                "GET", path, query=wanted, seconds=seconds, decode=_decoder(fields)
            )
            token = page.get("metadata", {}).get("continue")
            page["items"] = page.get("items") or []
            yield page
            if not token:
                return
            cursor = {"continue": token}

    async def items(self, path: str, query: Query | None = None) -> list[Json]:
        return [item async for page in self.pages(path, query) for item in page["items"]]

    async def watch(
        self, path: str, query: Query, version: str, seconds: int, fields: type = dict
    ) -> AsyncIterator[tuple[str, Json]]:
        """Events until the server ends the watch after `seconds`. If it does not, it has hung."""
        wanted = {
            **query,
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": seconds,
        }
        async with self._request("GET", path, None, wanted, 1.5 * seconds + 1) as response:
            rest = b""
            # One event can exceed aiohttp's limit for a line.
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(None, lines):
                    event = _decoder(fields)(line)
                    if event["type"] == "ERROR":
                        status = event["object"]
                        raise ApiError(
                            status.get("code", 500), status.get("message", "watch failed")
                        )
                    yield event["type"], event["object"]
                    await asyncio.sleep(0)  # A burst of events must not hold up a verb.

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Json | None, query: Query, seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        with self._translated():
            started = time.monotonic()
            response = await self._send(method, path, body, query, seconds)
            self.usual_seconds += (time.monotonic() - started - self.usual_seconds) / 3
            if response.status == 401:
                # The token has been rotated since it was read.
                response.release()
                with suppress(credentials.ConfigException, yaml.YAMLError):
                    await self._load_credentials()
                response = await self._send(method, path, body, query, seconds)
            async with response:
                if response.status >= 300:
                    raise await _refusal(response)
                yield response

    async def _send(
        self, method: str, path: str, body: Json | None, query: Query, seconds: float
    ) -> aiohttp.ClientResponse:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        _, url, headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": kind},
            auth_settings=["BearerToken"],
        )
        timeout = aiohttp.ClientTimeout(total=seconds, ceil_threshold=3600)
        reply = await self._client.call_api(method, url, headers, body, _request_timeout=timeout)
        response: aiohttp.ClientResponse = reply.response
        return response

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, orjson.JSONDecodeError, msgspec.DecodeError) as error:
            cause = str(error) or "timed out"
            message = f"no answer from the API server at {self._configuration.host}: {cause}"
            raise ApiError(UNANSWERED, message) from None

    async def _load_credentials(self) -> None:
        default = credentials.KUBE_CONFIG_DEFAULT_LOCATION
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ
        if not self._kubeconfig and in_pod and not Path(default).exists():
            credentials.load_incluster_config(self._configuration)
        else:
            await credentials.load_kube_config(
                str(self._kubeconfig or default),
                context=self._context,
                client_configuration=self._configuration,
                persist_config=False,
            )


@cache
def _decoder(fields: type) -> Callable[[bytes], Json]:
    """Returns a decoder for a watch event or a page of a list, whose objects keep these fields."""
    if fields is dict:
        return orjson.loads
    parts = {"type": str, "object": fields, "metadata": dict, "items": list[fields] | None}  # type: ignore[valid-type]
    return msgspec.json.Decoder(TypedDict("Reply", parts, total=False)).decode  # type: ignore[operator]


def pod_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}"


def node_path(name: str) -> str:
    return f"/api/v1/nodes/{quote(name, safe='')}"


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    message = f"the API server replied {response.status} {response.reason}"
    with suppress(orjson.JSONDecodeError, KeyError, TypeError):
        message = orjson.loads(await response.read())["message"]
    wait = response.headers.get("Retry-After", "")
    return ApiError(response.status, message, int(wait) if wait.isdecimal() else 0)
