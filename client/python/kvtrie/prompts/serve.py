"""`kvtrie lookup`."""

import argparse
import asyncio
import ipaddress
import logging
import os
import signal
import socket
import ssl
from contextlib import AsyncExitStack

from aiohttp import web

from kvtrie.prompts.command_line import text_of
from kvtrie.prompts.http_front import application
from kvtrie.prompts.service import Service
from kvtrie.prompts.socket_owner import Endpoint
from kvtrie.prompts.tokenizers import Tokenizers
from kvtrie.vllm.settings import ConnectorSettings

_log = logging.getLogger(__name__)

_LOOKUP_SECONDS = _STOP_SECONDS = 5.0


def run(arguments: argparse.Namespace) -> None:
    """Serves until SIGTERM or SIGINT. Raises OSError if it cannot listen, and ValueError if it must not."""
    tls_ca = arguments.tls_ca or os.environ.get("KVTRIE_TLS_CA", "")
    if tls_ca and arguments.allow_anonymous:
        raise ValueError("--allow-anonymous is for a cluster without TLS: with --tls-ca, the nodes judge each caller")
    if bool(arguments.listen_cert) != bool(arguments.listen_key):
        raise ValueError("--listen-cert and --listen-key go together")
    listens = [_resolved(*one) for one in (arguments.listen, arguments.grpc_listen) if one]
    if exposed := next((host for host, _ in listens if not ipaddress.ip_address(host).is_loopback), None):
        if not (tls_ca or arguments.allow_anonymous):
            raise ValueError(f"on {exposed}, anyone could test guesses of prompts: give --tls-ca, or --allow-anonymous")
        if tls_ca and not arguments.listen_cert:
            raise ValueError(f"on {exposed}, callers' tokens would travel in the clear: give --listen-cert and its key")
    cluster = ConnectorSettings(
        address=arguments.address, timeout=_LOOKUP_SECONDS, tls_ca=tls_ca, tls_server_name=arguments.tls_server_name
    )
    template = arguments.chat_template and text_of(arguments.chat_template)
    tokenizers = Tokenizers(dict(arguments.tokenizer), template, trusts_servers=not tls_ca)
    tokenizers.load_all()
    service = Service(cluster, tokenizers, arguments.allow_anonymous)
    logging.basicConfig(format="[%(asctime)s] [%(levelname)s] %(message)s")
    _log.setLevel(logging.INFO)
    asyncio.run(_serve(service, arguments, *listens))


def _resolved(host: str, port: int) -> Endpoint:
    """What is checked is then what is bound."""
    try:
        return str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0]), port
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None


async def _serve(service: Service, arguments: argparse.Namespace, http: Endpoint, rpc: Endpoint | None = None) -> None:
    stop, context = asyncio.Event(), None
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    if arguments.listen_cert:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(arguments.listen_cert, arguments.listen_key)
        except OSError as error:
            raise OSError(f"cannot use --listen-cert and --listen-key: {error}") from None
    async with AsyncExitStack() as stack:
        if rpc is not None:
            from kvtrie.prompts import grpc_front  # Late, since HTTP alone needs no grpcio.

            pair = (arguments.listen_key.read_bytes(), arguments.listen_cert.read_bytes()) if context else None
            server, port = await grpc_front.start(service, rpc, pair)
            stack.push_async_callback(server.stop, _STOP_SECONDS)
            _announce("gRPC", rpc[0], port)
        runner = web.AppRunner(application(service), access_log=None, shutdown_timeout=_STOP_SECONDS)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, *http, ssl_context=context, backlog=1024).start()
        except OSError as error:
            raise OSError(f"cannot listen on {http[0]}:{http[1]}: {error.strerror}") from None
        _announce("HTTP", *runner.addresses[0][:2])
        await stop.wait()


def _announce(protocol: str, host: str, port: int) -> None:
    _log.info("listening for %s on %s:%d", protocol, f"[{host}]" if ":" in host else host, port)
