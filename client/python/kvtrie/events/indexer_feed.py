"""Connects to one subscriber that listens, as llm-d's router does at its `zmqEndpoint`."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator

from kvtrie.events import batches
from kvtrie.events.outbox import Message, Outbox, Socket

_log = logging.getLogger(__name__)

_SUBSCRIBES = b"\x01"
_BYTES_OF_WAITING_CHANGE = 512  # Beside its hashes.


class IndexerFeed:
    """Such a subscriber asks for no replay. So it gets a snapshot each time that it connects, or is too far behind."""

    def __init__(
        self, socket: Socket, endpoint: str, topic: bytes, snapshot: Callable[[], bytes], buffer_bytes: float
    ) -> None:
        """`socket` is an XPUB, which shows when its peer subscribes."""
        self._socket, self._endpoint, self._topic = socket, endpoint, topic
        self._snapshot, self._buffer_bytes = snapshot, buffer_bytes
        self._sequence = itertools.count()
        self._outbox, self._waiting_bytes = Outbox(socket), 0
        socket.xpub_verbose = socket.xpub_nodrop = socket.immediate = 1
        socket.connect(endpoint)

    def publish(self, stored: bytes, removed: bytes) -> None:
        if stored or removed:
            size = len(stored) + len(removed) + _BYTES_OF_WAITING_CHANGE
            self._waiting_bytes += size
            self._outbox.add(self._framed(batches.changes(stored, removed), size))

    def serve(self) -> bool:
        """Returns whether it has sent anything."""
        if self._socket.poll(0) and self._socket.recv().startswith(_SUBSCRIBES):
            self._resynchronise("has subscribed")
        sent = self._outbox.send_some()
        if self._waiting_bytes > self._buffer_bytes:
            self._resynchronise("is too far behind")
        return sent > 0

    def _resynchronise(self, reason: str) -> None:
        _log.info("%s %s, and gets a snapshot", self._endpoint, reason)
        self._outbox, self._waiting_bytes = Outbox(self._socket, self._framed(batches.snapshot(self._snapshot()))), 0

    def _framed(self, payloads: Iterable[bytes], size: int = 0) -> Iterator[Message]:
        self._waiting_bytes -= size
        for payload in payloads:
            yield self._topic, next(self._sequence).to_bytes(8), payload
