"""Sets up the official client for one cluster, and renews its credentials for that cluster alone."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
from kubernetes.aio import client
from kubernetes.aio import config as official

from extender.errors import Invalid, UserError
from extender.kube.kubeconfig import Context, choose_context
from extender.kube.plugin import run_plugin
from extender.kube.proxy import choose_proxy
from extender.parsing.fields import Json, mapping, shown, text, texts

log = logging.getLogger(__name__)

_OWN_CREDENTIALS = {"token", "username", "client-certificate", "client-certificate-data"}
"""A user that has one of these does not run its plugin."""
_CREDENTIALS = {*_OWN_CREDENTIALS, "tokenFile", "exec", "auth-provider"}
_MALFORMED = (KeyError, TypeError, ValueError)
"""The official client raises these for a kubeconfig with a missing or mistyped field."""


class Access:
    """The address of one API server, and the credentials that are sent there and nowhere else."""

    def __init__(self, kubeconfig: Path | None, context: str | None) -> None:
        self.loads = 0
        """How often the credentials have been read."""
        # Go accepts the older cluster authorities that Python's strict checks refuse.
        self.configuration = client.Configuration(client_session_kwargs={"trust_env": False})
        self.configuration.disable_strict_ssl_verification = True
        self._kubeconfig = kubeconfig
        self._name = context

    @cached_property
    def context(self) -> Context | None:
        """Is chosen once, so that a later `kubectl config use-context` redirects nothing."""
        return choose_context(self._kubeconfig, self._name)

    def flags(self) -> list[str]:
        """Returns the flags that lead another snugfit command to the same cluster."""
        flags = {"kubeconfig": self._kubeconfig, "context": self.context and self.context.name}
        return [f"--{flag}={value}" for flag, value in flags.items() if value]

    async def load(self) -> None:
        with self._explained():
            if self.context:
                await self._load_context(self.context)
            else:
                official.load_incluster_config(self.configuration)
                self.configuration.proxy = choose_proxy(self.configuration.host)
        self.loads += 1

    def new_client(self) -> Any:
        with self._explained():
            made = client.ApiClient(self.configuration)
        made.user_agent = "snugfit"
        return made

    async def _load_context(self, context: Context) -> None:
        cluster, user = context.cluster, dict(self._latest_user(context))
        proxy = choose_proxy(cluster["server"], text(cluster, "proxy-url"))
        self.configuration.client_session_kwargs["headers"] = _impersonation(user)
        if not cluster["server"].startswith("https://"):
            # As in kubectl, no credential is read or sent, since anyone on the way could take it.
            if not self.loads and user.keys() & _CREDENTIALS:
                log.warning(
                    "context %s: no credentials go to an http:// server", shown(context.name)
                )
            user = {}
        if file := user.pop("tokenFile", None):
            user["token"] = Path(file).read_text().strip()
            if not user["token"]:
                raise Invalid(f"tokenFile {file} is empty")
        if (plugin := user.pop("exec", None)) and not user.keys() & _OWN_CREDENTIALS:
            user |= await run_plugin(plugin, cluster)
        if not text(user, "token").isprintable():
            raise Invalid("the token holds a line break or another control character")
        alone = {
            "clusters": [{"name": "only", "cluster": cluster}],
            "users": [{"name": "only", "user": user}],
            "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        }
        await official.load_kube_config_from_dict(alone, "only", self.configuration)
        self.configuration.proxy = proxy

    def _latest_user(self, context: Context) -> Json:
        """A token may have been replaced in the kubeconfig itself."""
        with suppress(UserError):
            latest = choose_context(self._kubeconfig, context.name) if self.loads else None
            if latest and latest.cluster["server"] == context.cluster["server"]:
                return latest.user
        return context.user

    @contextmanager
    def _explained(self) -> Iterator[None]:
        source = f"context {shown(self.context.name)}" if self.context else "the service account"
        try:
            yield
        except (*_MALFORMED, official.ConfigException, aiohttp.ClientError, OSError) as error:
            raise UserError(f"cannot use {source}: {' '.join(str(error).split())}") from None


def _impersonation(user: Json) -> list[tuple[str, str]]:
    """Without these headers, a call would have more rights than the kubeconfig means to give."""
    extra = mapping(user, "as-user-extra")
    headers = [
        ("Impersonate-User", text(user, "as")),
        ("Impersonate-Uid", text(user, "as-uid")),
        *(("Impersonate-Group", group) for group in texts(user, "as-groups")),
        *((f"Impersonate-Extra-{quote(k, safe='')}", v) for k in extra for v in texts(extra, k)),
    ]
    return [header for header in headers if header[1]]
