"""Asks a Prometheus, or a store with its API. No message shows a credential."""

import re
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from yarl import URL

from extender.errors import Invalid, UserError
from extender.kube.proxy import choose_proxy
from extender.parsing.fields import Json
from extender.parsing.files import read_text

_SECONDS = 180
"""Prometheus itself gives up on a query after two minutes."""
_LONGEST_TOKEN = 1 << 20
_HEADER = re.compile(r"([-\w]+)\s*[:=]\s*([ -~]+)", re.ASCII)


class Prometheus:
    """One server. Its methods raise UserError, with the cause, for any answer that is not whole JSON."""

    def __init__(self, session: aiohttp.ClientSession, url: URL, secrets: Sequence[str]) -> None:
        self.name = str(url.with_user(None).with_query(None))
        self.warnings: dict[str, None] = {}
        """What the server has said of the answers that it gave only in part."""
        self._session, self._url, self._secrets = session, url, secrets

    async def query(self, expression: str, start: int, end: int, step: int) -> list[Json]:
        """Returns series, each with `metric` and `values`. With one time, it asks an instant query."""
        if start == end:
            found = (await self._call("POST", "query", {"query": expression, "time": end}))[
                "result"
            ]
            return [{"metric": one["metric"], "values": [one["value"]]} for one in found]
        asked: Json = {"query": expression, "start": start, "end": end, "step": step}
        return list((await self._call("POST", "query_range", asked))["result"])

    async def label_values(self, label: str, selector: str, start: int, end: int) -> list[str]:
        asked: Json = {"match[]": selector, "start": start, "end": end}
        return list(await self._call("GET", f"label/{label}/values", asked) or ())

    async def _call(self, method: str, path: str, asked: Mapping[str, Any]) -> Any:
        url = (self._url / "api/v1" / path).with_query(self._url.query)
        try:
            # A redirect could take the credentials elsewhere.
            async with self._session.request(
                method,
                url,
                params=asked if method == "GET" else None,
                data=None if method == "GET" else dict(asked),
                allow_redirects=False,
                proxy=choose_proxy(str(url)),
            ) as reply:
                status, body = reply.status, await reply.read()
        except aiohttp.ClientSSLError:
            raise UserError(f"{self.name}: TLS failed; give its CA with --ca-file") from None
        except (aiohttp.ClientError, OSError, Invalid) as error:
            cause = self._scrubbed(str(error)) or f"it took over {_SECONDS} s"
            raise UserError(f"no answer from {self.name}: {cause}") from None
        if status in (401, 403):
            advice = "give a token with --token-file, or a tenant with --header"
            raise UserError(f"{self.name} refuses the request with status {status}; {advice}")
        try:
            answer = orjson.loads(body)
            if answer["status"] != "success":
                raise UserError(f"{self.name} refuses a query: {self._scrubbed(answer['error'])}")
            self.warnings |= dict.fromkeys(map(self._scrubbed, answer.get("warnings") or ()))
            return answer["data"]
        except (orjson.JSONDecodeError, KeyError, TypeError):
            what = "a redirect" if 300 <= status < 400 else "no Prometheus answer"
            raise UserError(
                f"{self.name} gives {what}, with status {status}; check the URL"
            ) from None

    def _scrubbed(self, message: object) -> str:
        message = str(message)
        for secret in self._secrets:
            message = message.replace(secret, "…")
        return message[:500]


@asynccontextmanager
async def connect(
    address: str, token_file: Path | None, ca_file: Path | None, headers: Sequence[str]
) -> AsyncIterator[Prometheus]:
    url, sent = _read_url(address), {}
    for header in headers:
        if not (match := _HEADER.fullmatch(header)):
            raise UserError("each --header must read NAME: VALUE, in ASCII")
        sent[match[1].title()] = match[2]
    if token_file:
        if not re.fullmatch(r"[!-~]+", token := read_text(token_file, _LONGEST_TOKEN).strip()):
            raise UserError(f"{token_file} must hold one token, and nothing else")
        sent["Authorization"] = f"Bearer {token}"
    if url.password and "Authorization" in sent:
        raise UserError("give either a password in the URL or a token, not both")
    if (url.password or "Authorization" in sent) and url.scheme == "http" and not _is_local(url):
        raise UserError("credentials go only to an https:// address, or to this machine")
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise UserError(f"{ca_file}: cannot be read as a CA certificate in PEM form") from None
    words = (*(word for value in sent.values() for word in value.split()), *url.query.values())
    secrets = sorted(filter(None, {*words, url.password or ""}), key=len, reverse=True)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=context),
        headers=sent,
        timeout=aiohttp.ClientTimeout(total=_SECONDS),
    ) as session:
        yield Prometheus(session, url, secrets)


def _read_url(address: str) -> URL:
    try:
        url = URL(address)
        if url.scheme in ("http", "https") and url.host:
            return url
    except ValueError:
        pass
    raise UserError("--prometheus must be an address such as http://localhost:9090")


def _is_local(url: URL) -> bool:
    try:
        return ip_address(url.host or "").is_loopback
    except ValueError:
        return url.host == "localhost"
