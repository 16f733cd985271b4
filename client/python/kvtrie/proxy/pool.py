"""The servers of one role: which can take a request, and which should."""

import asyncio
import hashlib
import itertools
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from multidict import CIMultiDict

_log = logging.getLogger(__name__)

_CHECK_TIMEOUT = aiohttp.ClientTimeout(total=5)
_FAILED_CHECKS = 2  # In a row, since a busy server can miss one.
_FAILED_HAND_OFFS = 3  # In a row.
# Consistent hashing with bounded loads. The slack keeps conversations in place while the pool is nearly idle.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 2

UPSTREAM_ERRORS = (aiohttp.ClientError, TimeoutError)


def reason_of(error: Exception) -> str:
    return "it timed out" if isinstance(error, TimeoutError) else str(error) or type(error).__name__


class Engine:
    def __init__(self, role: str, url: str, name: str | None = None) -> None:
        """`name` is the HOST:PORT that resolved to the address in `url`."""
        self.role = role
        self.url = url
        self.open_requests = 0
        self.last_turn = 0
        self.hand_off_error: str | None = None  # While there is one, it gets only trial prefills.
        self.next_trial = 0.0
        self._name = name
        self._is_healthy: bool | None = None  # Until its first check.
        self._failed_checks = _FAILED_CHECKS
        self._failed_hand_offs = 0

    def __str__(self) -> str:
        return f"{self.role} server {self.url}"

    @property
    def healthy(self) -> bool:
        return bool(self._is_healthy)

    @property
    def takes_prefill(self) -> bool:
        return not self.hand_off_error or (not self.open_requests and time.monotonic() >= self.next_trial)

    def request(
        self, session: aiohttp.ClientSession, method: str, path: str, headers: Mapping[str, str], **options: Any
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        if self._name:
            headers = CIMultiDict(headers, Host=self._name)
            if self.url.startswith("https:"):
                options["server_hostname"] = urlsplit(f"//{self._name}").hostname
        return session.request(method, self.url + path, headers=headers, allow_redirects=False, **options)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Counts a request. One that cannot connect takes the server out until a check passes."""
        self.open_requests += 1
        try:
            yield
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            self._take_out(reason_of(error))
            raise
        finally:
            self.open_requests -= 1

    def count_hand_off(self, error: str | None) -> None:
        self._failed_hand_offs = self._failed_hand_offs + 1 if error else 0
        if self._failed_hand_offs == _FAILED_HAND_OFFS:
            _log.warning("%s cannot hand off, so it gets only trial prefills: %s", self, error)
        elif self.hand_off_error and not error:
            _log.info("%s hands off again", self)
        self.hand_off_error = error if self._failed_hand_offs >= _FAILED_HAND_OFFS else None

    async def check(self, session: aiohttp.ClientSession) -> None:
        try:
            async with self.request(session, "GET", "/health", {}, timeout=_CHECK_TIMEOUT) as reply:
                failure = None if reply.status == 200 else f"/health gave status {reply.status}"
        except UPSTREAM_ERRORS as error:
            failure = reason_of(error)
        self._failed_checks = self._failed_checks + 1 if failure else 0
        if not failure and not self._is_healthy:
            _log.info("%s is up", self)
            self._is_healthy = True
        elif failure and self._failed_checks >= _FAILED_CHECKS:
            self._take_out(failure)

    async def watch(self, session: aiohttp.ClientSession, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            await self.check(session)

    def _take_out(self, reason: str) -> None:
        if self._is_healthy is not False:
            _log.warning("%s is down: %s", self, reason)
        self._is_healthy = False


class Pool:
    def __init__(self, role: str) -> None:
        self.role = role
        self.engines: list[Engine] = []
        self._turns = itertools.count(1)

    def healthy(self) -> list[Engine]:
        return [engine for engine in self.engines if engine.healthy]

    def choose(self, among: Sequence[Engine], conversation: bytes | None) -> Engine:
        """A conversation's own server unless that is too busy. Without one, the least busy, and equals take turns."""
        if conversation is None:
            chosen = min(among, key=lambda engine: (engine.open_requests, engine.last_turn))
        else:
            most = _LOAD_FACTOR * sum(engine.open_requests for engine in among) / len(among) + _LOAD_SLACK
            # Rendezvous hashing: a server that joins or leaves moves only its own share.
            chosen = max(
                (engine for engine in among if engine.open_requests <= most),
                key=lambda engine: hashlib.sha256(conversation + engine.url.encode()).digest(),
            )
        chosen.last_turn = next(self._turns)
        return chosen
