"""`kvtrie proxy`."""

import asyncio
import ipaddress
import logging
import signal
import socket
import ssl

import aiohttp
from aiohttp import web
from prometheus_client import disable_created_metrics

from kvtrie.proxy import tls
from kvtrie.proxy.api_keys import ApiKeys
from kvtrie.proxy.discovery import Source
from kvtrie.proxy.front import application
from kvtrie.proxy.settings import Settings
from kvtrie.proxy.stages import Stages

_log = logging.getLogger(__name__)

_IDLE_SECONDS = 2  # vLLM closes an idle connection after 5, and a request that meets that close is lost.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT. Raises OSError if it cannot listen, and ValueError if it must not."""
    _check_access(settings)
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s] [%(levelname)s] %(message)s")
    disable_created_metrics()  # type: ignore[no-untyped-call]
    asyncio.run(_run(settings))


def _check_access(settings: Settings) -> None:
    if settings.api_key or settings.allow_anonymous:
        return
    host, port = settings.listen
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    if not all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses):
        raise ValueError(
            f"--listen {host}:{port} would let in anyone who reaches it: "
            "set VLLM_API_KEY or --api-key, or else give --allow-anonymous"
        )


async def _run(settings: Settings) -> None:
    certificate = (
        tls.Certificate(settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None
    )
    trusted = tls.for_servers(settings.server_ca)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=trusted),
        cookie_jar=aiohttp.DummyCookieJar(),  # All clients share this session.
        auto_decompress=False,
    ) as session:
        stages = Stages(settings, session)
        sources = [
            Source(url, pool, session, settings.health_interval)
            for pool, urls in ((stages.prefillers, settings.prefill), (stages.decoders, settings.decode))
            for url in urls
        ]
        await asyncio.gather(*(source.refresh() for source in sources))
        watches = [asyncio.create_task(source.follow()) for source in sources]
        if certificate:
            watches.append(asyncio.create_task(certificate.follow_renewals(settings.health_interval)))
        app = application(stages, ApiKeys(settings.api_key), max(1, int(settings.max_body_mib * 2**20)))
        try:
            await _serve(app, settings, certificate.context if certificate else None)
        finally:
            for watch in watches:
                watch.cancel()


async def _serve(app: web.Application, settings: Settings, context: ssl.SSLContext | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    # aiohttp waits this long twice before it cancels a handler.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=settings.stop_timeout / 2)
    await runner.setup()
    try:
        await _listen(runner, *settings.listen, context)
        await stop.wait()
        _log.info("stopping when the open requests end; a second signal stops at once")
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
    finally:
        await runner.cleanup()


async def _listen(runner: web.AppRunner, host: str, port: int, context: ssl.SSLContext | None) -> None:
    try:
        await web.TCPSite(runner, host, port, ssl_context=context, backlog=1024).start()
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    host, port, *_ = runner.addresses[0]
    _log.info("listening on %s:%d", f"[{host}]" if ":" in host else host, port)
