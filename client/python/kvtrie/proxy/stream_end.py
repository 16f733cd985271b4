"""Clients hang up at a stream's last event, which can be before the server has ended its body."""

import re

# A line break in the model's text is escaped, so that text cannot match.
_LAST_EVENT = re.compile(rb"\n(data: ?\[DONE]|event: ?(message_stop|response\.(completed|incomplete|failed)))")
_OVERLAP = 32  # More than the longest match.


class StreamEnd:
    def __init__(self) -> None:
        self.status = 200  # Of the reply.
        self.is_reached = False
        self._tail = b"\n"

    def follow(self, chunk: bytes, is_last: bool) -> None:
        text = self._tail + chunk
        self.is_reached |= is_last or _LAST_EVENT.search(text) is not None
        self._tail = text[-_OVERLAP:]
