"""TLS for the verbs and the webhook, with certificates that are read again when their files change."""

import logging
import ssl
from pathlib import Path

from extender.errors import UserError

log = logging.getLogger(__name__)


def server_tls(certificate: Path, key: Path, client_ca: Path | None = None) -> ssl.SSLContext:
    """Returns a context that lets in only the clients that `client_ca` signed, or else any client."""
    files = [path for path in (certificate, key, client_ca) if path]
    try:
        seen = [path.read_bytes() for path in files]
        listening = current = _load(*files)
    except ssl.SSLError as error:
        names = f"{', '.join(map(str, files[:-1]))} and {files[-1]}"
        raise UserError(f"cannot use {names}: {error}") from None

    def on_handshake(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        nonlocal seen, current
        try:
            if seen != (seen := [path.read_bytes() for path in files]):
                current = _load(*files)
                log.info("loaded new certificates")
        except OSError as error:  # As when the certificate has been replaced, but not yet its key.
            log.warning("keeping the last good certificates: %s", error)
        connection.context = current

    listening.sni_callback = on_handshake
    return listening


def _load(certificate: Path, key: Path, client_ca: Path | None = None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_ca)
    context.load_cert_chain(certificate, key)
    context.verify_mode = ssl.CERT_REQUIRED if client_ca else ssl.CERT_NONE
    # A resumed session would outlive the authority that vouched for it.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    return context
