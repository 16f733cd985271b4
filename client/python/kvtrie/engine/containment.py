"""Keeps exceptions out of an engine's threads."""

import logging
import math
import time
from collections.abc import Callable
from types import TracebackType

_QUIET_SECONDS = 10.0


class Containment:
    """A `with` block that swallows any Exception, and logs at most one in ten seconds. Threads may share it."""

    def __init__(self, consequence: str, on_error: Callable[[], None] = lambda: None) -> None:
        self._consequence, self._on_error = consequence, on_error
        self._logged = -math.inf

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        self._on_error()
        if (now := time.monotonic()) - self._logged >= _QUIET_SECONDS:
            self._logged = now
            # A ValueError states its reason. Anything else is a surprise, and needs its traceback.
            surprise = None if isinstance(error, ValueError) else error
            logging.getLogger("kvtrie").warning("%s: %s", self._consequence, error, exc_info=surprise)
        return True
