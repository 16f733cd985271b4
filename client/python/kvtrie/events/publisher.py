"""Publishes to any number of subscribers, and lets them catch up as vLLM's replay socket does."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable

import zmq

from kvtrie.events import batches
from kvtrie.events.outbox import Outbox, Socket

_log = logging.getLogger(__name__)

_END_OF_REPLAY = (b"", b"\xff" * 8, b"")
_HEARTBEAT_SECONDS = 1  # A subscriber sees a gap only by the batch after it.
_MOST_REPLAYS = 8
_BYTES_OF_BUFFERED_BATCH = 64  # Beside its payload.


class Publisher:
    """llm-d takes a replay only if it has every number from the one asked for. So where those batches are gone, a
    snapshot takes their numbers, and empty batches the rest. The numbers start over after `longest_run`, to bound that.
    """

    def __init__(
        self,
        socket: Socket,
        replay_socket: Socket | None,
        topic: bytes,
        snapshot: Callable[[], bytes],
        buffer_bytes: float,
        longest_run: int = 1 << 20,
    ) -> None:
        """The sockets are a PUB and a ROUTER."""
        self._socket, self._replay_socket, self._topic = socket, replay_socket, topic
        self._snapshot, self._longest_run = snapshot, longest_run
        self._buffer_bytes = buffer_bytes if replay_socket is not None else 0
        self._buffer: deque[bytes] = deque()  # The latest batches.
        self._buffered_bytes = 0
        self._replays: dict[bytes, Outbox] = {}  # By peer, the one that has waited longest first.
        if replay_socket is not None:
            replay_socket.router_mandatory = 1
        self._start_over()

    def publish(self, stored: bytes, removed: bytes) -> None:
        self._send(batches.changes(stored, removed))
        if time.monotonic() > self._sent_at + _HEARTBEAT_SECONDS:
            self._send([batches.empty()])
        if self._next >= self._end_of_run:
            self._start_over()

    def serve(self) -> bool:
        """Returns whether it has sent anything."""
        if self._replay_socket is not None and self._replay_socket.poll(0):
            match self._replay_socket.recv_multipart():
                case [peer, b"", first] if len(first) == 8:
                    self._begin_replay(self._replay_socket, peer, int.from_bytes(first))
                case _:
                    _log.warning("ignoring a request for a replay, which must be an empty frame and 8 bytes")
        has_sent = False
        for peer, replay in list(self._replays.items()):
            try:
                if replay.send_some():
                    has_sent, self._replays[peer] = True, self._replays.pop(peer)
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                del self._replays[peer]
        self._replays = {peer: replay for peer, replay in self._replays.items() if replay}
        return has_sent

    def _start_over(self) -> None:
        self._next = 0
        self._forget_batches()
        self._replays.clear()
        self._send(batches.snapshot(self._snapshot()))
        self._end_of_run = self._next + self._longest_run

    def _forget_batches(self) -> None:
        self._buffer.clear()
        self._buffered_bytes = 0

    def _send(self, payloads: Iterable[bytes]) -> None:
        for payload in payloads:
            self._socket.send_multipart((self._topic, self._next.to_bytes(8), payload))
            self._next += 1
            self._sent_at = time.monotonic()
            self._buffer.append(payload)
            self._buffered_bytes += len(payload) + _BYTES_OF_BUFFERED_BATCH
            while self._buffered_bytes > self._buffer_bytes:
                self._buffered_bytes -= len(self._buffer.popleft()) + _BYTES_OF_BUFFERED_BATCH

    def _begin_replay(self, socket: Socket, peer: bytes, first: int) -> None:
        if first > self._next:  # It is of an earlier run.
            first = 0
        payloads: Iterable[bytes]
        if (missed := self._next - first) <= len(self._buffer):
            payloads = list(itertools.islice(reversed(self._buffer), missed))[::-1]
        else:
            _log.info("a subscriber is too far behind, and gets a snapshot")
            hashes = self._snapshot()
            self._send(itertools.repeat(batches.empty(), batches.count_in_snapshot(hashes) - missed))
            payloads = itertools.chain(batches.snapshot(hashes), itertools.repeat(batches.empty()))
            # If it is cut off and asks for the rest, it must not get the batches that had those numbers.
            self._forget_batches()
        numbered = zip(range(first, self._next), payloads, strict=False)
        messages = itertools.chain(((self._topic, n.to_bytes(8), one) for n, one in numbered), [_END_OF_REPLAY])
        self._replays.pop(peer, None)
        if len(self._replays) == _MOST_REPLAYS:
            del self._replays[next(iter(self._replays))]
        self._replays[peer] = Outbox(socket, ((peer, b"", *message) for message in messages))
