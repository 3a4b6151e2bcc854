"""Opens a port whose clients cannot use up the process's file descriptors."""

import asyncio
import resource
import ssl
from contextlib import AsyncExitStack

from aiohttp import web

from extender.errors import UserError
from extender.server.address import Address

_BACKLOG = 1024
_HANDSHAKE_SECONDS = 5
_MOST_CONNECTIONS = 4096


async def open_port(
    stack: AsyncExitStack,
    app: web.Application,
    address: Address,
    part: float,
    shutdown_seconds: float,
    tls: ssl.SSLContext | None = None,
) -> None:
    """Serve an app until the stack unwinds, on at most this part of the descriptors.

    At that limit, a new connection pushes out the oldest that has never been answered, so clients
    that connect and say nothing shut out neither probes nor kube-scheduler.
    """
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 63)
    most = int(part * min(descriptors, _MOST_CONNECTIONS))
    connections: dict[web.RequestHandler, bool] = {}
    """Oldest first, each with whether it has been answered."""

    async def answered(request: web.Request, _: web.StreamResponse) -> None:
        connections[request.protocol] = True

    def accept() -> web.RequestHandler:
        assert runner.server is not None
        if len(connections) >= most:
            for closed in [c for c, served in connections.items() if served and not c.transport]:
                del connections[closed]
        if len(connections) >= most:
            del connections[oldest := min(connections, key=connections.__getitem__)]
            oldest.force_close()
        connections[handler := runner.server()] = False
        return handler

    app.on_response_prepare.append(answered)
    runner = web.AppRunner(
        app, access_log=None, auto_decompress=False, shutdown_timeout=shutdown_seconds
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        server = await asyncio.get_running_loop().create_server(
            accept,
            *address,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if tls else None,
        )
    except OSError as error:
        raise UserError(f"cannot listen on {address}: {error.strerror}") from None
    stack.callback(server.close)
