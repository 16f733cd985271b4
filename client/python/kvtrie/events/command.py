"""`kvtrie events`."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import zmq

from kvtrie import _native, credentials
from kvtrie.events.indexer_feed import IndexerFeed
from kvtrie.events.outbox import Socket
from kvtrie.events.publisher import Publisher
from kvtrie.events.settings import Settings

_log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.01


def run(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT. Raises OSError for a socket's fault, and ValueError for the cluster's."""
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s] [%(levelname)s] %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.umask(0o077)  # For the files of ipc:// endpoints.
    caller = credentials.of(
        tls_ca=settings.tls_ca,
        tls_server_name=settings.tls_server_name,
        tls_cert=settings.tls_cert,
        tls_key=settings.tls_key,
        token_file=settings.token_file,
    )
    follower = _native.EventFollower.open(settings.address, caller, settings.model, settings.node_timeout)
    context: zmq.Context[Socket] = zmq.Context()
    try:
        outlets = list(_open_outlets(context, settings, follower))
        _log.info("publishing under the topic %r", settings.topic)
        while True:
            stored, removed, notices = follower.poll()
            for notice in notices:
                _log.info("%s", notice)
            if follower.blocks > settings.max_blocks:
                raise ValueError(f"the cluster has over {settings.max_blocks:.0f} blocks: raise --max-blocks")
            has_sent = False
            for outlet in outlets:
                outlet.publish(stored, removed)  # Before it may take a snapshot, which has these changes.
                has_sent |= outlet.serve()
            if not has_sent:
                time.sleep(_IDLE_SECONDS)
    finally:
        context.destroy(linger=0)


def _open_outlets(
    context: zmq.Context[Socket], settings: Settings, follower: _native.EventFollower
) -> Iterator[IndexerFeed | Publisher]:
    context.ipv6 = context.tcp_keepalive = 1
    context.tcp_keepalive_idle = context.tcp_keepalive_intvl = 10
    context.maxmsgsize = 4096  # Peers send only subscriptions and numbers.
    shared = os.fsencode(settings.topic), follower.snapshot, settings.buffer_mib * 2**20

    def bound(kind: int, endpoint: str) -> Socket:
        socket = context.socket(kind)
        with _naming(endpoint):
            socket.bind(endpoint)
        return socket

    for endpoint in settings.indexer:
        with _naming(endpoint):
            yield IndexerFeed(context.socket(zmq.XPUB), endpoint, *shared)
    if settings.listen:
        replay_socket = bound(zmq.ROUTER, settings.replay_listen) if settings.replay_listen else None
        yield Publisher(bound(zmq.PUB, settings.listen), replay_socket, *shared)


@contextmanager
def _naming(endpoint: str) -> Iterator[None]:
    try:
        yield
    except zmq.ZMQError as error:
        raise OSError(f"cannot use {endpoint}: {zmq.strerror(error.errno or 0)}") from None
