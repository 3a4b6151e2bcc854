"""The server's life: open the ports, run until a signal, finish the binds in flight."""

import asyncio
import logging
import signal
import ssl
from contextlib import AsyncExitStack
from pathlib import Path

from aiohttp import web

from extender.config import Config
from extender.errors import UserError
from extender.kube.api import Api
from extender.scheduling.binder import BIND_SECONDS
from extender.server.address import Address
from extender.server.app import make_app
from extender.server.service import Service

log = logging.getLogger(__name__)


async def serve(
    config: Config,
    config_file: Path | None,
    kubeconfig: Path | None,
    listen: Address,
    ops_listen: Address | None,
    tls: ssl.SSLContext | None = None,
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    # Unwound in reverse: the ports close, the binds finish, and only then do the watches end.
    async with AsyncExitStack() as stack:
        service = Service(await stack.enter_async_context(Api(kubeconfig)), config, config_file)
        running = asyncio.create_task(service.run())
        running.add_done_callback(lambda _: stop.set())
        stack.push_async_callback(asyncio.wait, [running])
        stack.callback(running.cancel)
        stack.push_async_callback(service.binder.finish, BIND_SECONDS)
        if ops_listen:
            await _open(stack, make_app(service, verbs=False), ops_listen)
        await _open(stack, make_app(service, verbs=True), listen, tls)
        log.info("listening on %s with policy %s", listen, config.policy)
        await stop.wait()
    if not running.cancelled():
        running.result()


async def _open(
    stack: AsyncExitStack, app: web.Application, address: Address, tls: ssl.SSLContext | None = None
) -> None:
    runner = web.AppRunner(
        app, access_log=None, auto_decompress=False, shutdown_timeout=BIND_SECONDS + 1
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, address.host, address.port, ssl_context=tls, backlog=1024).start()
    except OSError as error:
        raise UserError(f"cannot listen on {address}: {error.strerror}") from None
