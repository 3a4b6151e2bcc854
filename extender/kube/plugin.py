"""Runs a kubeconfig's credential plugin as kubectl does, with its prompts in view."""

import asyncio
import os
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

import orjson

from extender.errors import Invalid
from extender.parsing.fields import Json, mapping, objects, shown, text, texts

_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_CLUSTER_INFO = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
    "disable-compression",
)
_CERTIFICATE = {
    "clientCertificateData": "client-certificate-data",
    "clientKeyData": "client-key-data",
}


async def run_plugin(plugin: Json, cluster: Json) -> Json:
    """Returns the plugin's credentials, as the keys of a kubeconfig's user."""
    command, version = text(plugin, "command"), text(plugin, "apiVersion")
    if not command:
        raise Invalid("exec.command is missing")
    if version not in _VERSIONS:
        raise Invalid(f"exec.apiVersion must be {' or '.join(_VERSIONS)}, not {shown(version)}")
    spec: Json = {"interactive": _interactive(text(plugin, "interactiveMode"))}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    request = {"kind": "ExecCredential", "apiVersion": version, "spec": spec}
    added = {text(item, "name"): text(item, "value") for item in objects(plugin, "env")}
    try:
        child = await asyncio.create_subprocess_exec(
            command,
            *texts(plugin, "args"),
            env={**os.environ, **added, "KUBERNETES_EXEC_INFO": orjson.dumps(request).decode()},
            stdin=None if spec["interactive"] else DEVNULL,
            stdout=PIPE,
        )
    except OSError as error:
        hint = " ".join(text(plugin, "installHint").split())
        raise Invalid(f"exec.command {command}: {error.strerror}. {hint}".strip()) from None
    try:
        printed, _ = await child.communicate()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            child.kill()
        raise
    try:
        if child.returncode:
            raise Invalid(f"it failed with exit code {child.returncode}")
        return _credentials(printed, version)
    except Invalid as error:
        raise Invalid(f"exec.command {command}: {error}") from None


def _interactive(mode: str) -> bool:
    if mode not in ("", "Never", "IfAvailable", "Always"):
        raise Invalid("exec.interactiveMode must be Never, IfAvailable or Always")
    if mode == "Always" and not os.isatty(0):
        raise Invalid("exec.interactiveMode is Always, but standard input is not a terminal")
    return mode != "Never" and os.isatty(0)


def _cluster_info(cluster: Json) -> Json:
    info = {key: cluster[key] for key in _CLUSTER_INFO if key in cluster}
    if authority := cluster.get("certificate-authority"):
        info["certificate-authority-data"] = b64encode(Path(authority).read_bytes()).decode()
    named = {text(item, "name"): item.get("extension") for item in objects(cluster, "extensions")}
    return info | {"config": named.get("client.authentication.k8s.io/exec")}


def _credentials(printed: bytes, version: str) -> Json:
    # No message quotes the output, which may hold a secret.
    try:
        reply = orjson.loads(printed)
    except orjson.JSONDecodeError:
        reply = None
    if not isinstance(reply, dict) or reply.get("apiVersion") != version:
        raise Invalid(f"it did not print an ExecCredential of {version} as JSON")
    status = mapping(reply, "status")
    user = {
        key: b64encode(pem.encode()).decode()
        for field, key in _CERTIFICATE.items()
        if (pem := text(status, field))
    }
    if len(user) == 1 or not (user or text(status, "token")):
        raise Invalid("it gave neither a token nor a certificate with its key")
    return user | ({"token": token} if (token := text(status, "token")) else {})
