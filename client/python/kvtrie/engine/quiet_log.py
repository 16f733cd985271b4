"""Logs what may happen to every request of a busy engine."""

import logging
import math
import time

_QUIET_SECONDS = 30.0


class QuietLog:
    """Each cause is logged at its level once in half a minute, and otherwise at DEBUG."""

    def __init__(self, logger: logging.Logger, level: int) -> None:
        self._logger, self._level = logger, level
        self._logged: dict[str, float] = {}

    def log(self, cause: str, message: str, *arguments: object) -> None:
        """The causes must be few."""
        now = time.monotonic()
        if is_due := now - self._logged.get(cause, -math.inf) >= _QUIET_SECONDS:
            self._logged[cause] = now
        self._logger.log(self._level if is_due else logging.DEBUG, message, *arguments)
