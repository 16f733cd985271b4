"""Messages that wait for a peer, which never holds up the others."""

from collections import deque
from collections.abc import Iterable, Iterator

import zmq

Socket = zmq.Socket[bytes]
Message = tuple[bytes, ...]

_SENT_AT_ONCE = 256


class Outbox:
    """It makes each message only when its turn comes. The socket must refuse a message rather than drop it."""

    def __init__(self, socket: Socket, messages: Iterable[Message] = ()) -> None:
        self._socket = socket
        self._sources: deque[Iterator[Message]] = deque([iter(messages)])
        self._next: Message | None = None

    def __bool__(self) -> bool:
        return bool(self._sources)

    def add(self, messages: Iterable[Message]) -> None:
        self._sources.append(iter(messages))

    def send_some(self) -> int:
        """Returns how many messages the socket took."""
        sent = 0
        while self._sources and sent < _SENT_AT_ONCE:
            self._next = self._next or next(self._sources[0], None)
            if self._next is None:
                self._sources.popleft()
                continue
            try:
                self._socket.send_multipart(self._next, zmq.NOBLOCK)
            except zmq.Again:
                break
            self._next, sent = None, sent + 1
        return sent
