"""A webhook certificate that each replica makes for itself, and has the API server trust.

Argo CD renders a chart without asking the cluster, so a certificate in the chart would be new at
every sync. This one is in no manifest. Its key never leaves the replica.
"""

import asyncio
import base64
import logging
import re
import ssl
import tempfile
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from extender.kube.api import Api, ApiError
from extender.parsing.fields import Json, mapping, objects, text

log = logging.getLogger(__name__)

_CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----\n", re.DOTALL)
_MOST_CERTIFICATES = 32
"""The oldest drop out of the bundle. A replica that still runs adds its own again."""
_CHECK_SECONDS = 3


class OwnCertificate:
    """Keeps this replica's certificate in the `caBundle` of one MutatingWebhookConfiguration."""

    def __init__(self, name: str) -> None:
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._path = f"{_CONFIGURATIONS}/{name}"
        self._pem = b""

    async def run(self, api: Api) -> None:
        complaint = ""
        while True:
            try:
                await self._publish(api)
                complaint = ""
            except ApiError as error:
                if error.status != 409 and complaint != (complaint := str(error)):
                    log.warning("cannot have the webhook's certificate trusted: %s", error)
            await asyncio.sleep(_CHECK_SECONDS)

    async def _publish(self, api: Api) -> None:
        raw = await api.call("GET", self._path)
        webhooks, changed = objects(raw, "webhooks"), False
        for client in (mapping(webhook, "clientConfig") for webhook in webhooks):
            self._pem = self._pem or self._make(mapping(client, "service"))
            trusted = _CERTIFICATE.findall(base64.b64decode(text(client, "caBundle")))
            if self._pem not in trusted:
                bundle = b"".join([*trusted, self._pem][-_MOST_CERTIFICATES:])
                client["caBundle"], changed = base64.b64encode(bundle).decode(), True
        if changed:
            metadata = {"resourceVersion": raw["metadata"]["resourceVersion"]}
            await api.call("PATCH", self._path, {"metadata": metadata, "webhooks": webhooks})

    def _make(self, service: Json) -> bytes:
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        serial, host = x509.random_serial_number(), "{name}.{namespace}.svc".format(**service)
        name = x509.Name.from_rfc4514_string(f"CN=snugfit-{serial:x}")
        signed = (
            x509.CertificateBuilder(name, name, key.public_key(), serial)
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=3650))
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        secret = key.private_bytes(pem, form, serialization.NoEncryption())
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # ssl reads only files.
            file.write(signed.public_bytes(pem) + secret)
            self.tls.load_cert_chain(file.name)
        return signed.public_bytes(pem)
