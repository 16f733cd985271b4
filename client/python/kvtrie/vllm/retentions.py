"""Carries a request's hints out in the cluster, and reports what it asks for in vain."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from kvtrie import _native
from kvtrie.vllm.hints import shown
from kvtrie.vllm.jobs import Jobs
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.onlooker import Onlooker, hold_name, trouble_of
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import Found, Tracked

logger = logging.getLogger("vllm.kvtrie")

_MOST_ACTIONS = 1024  # That wait or are under way.
_THREADS = 8
_MOST_LINES, _LINES_SECONDS = 32, 60.0

Lease = tuple[str, str]  # A request's cache_salt, and a lease_id. No other salt can reach it.
Action = Callable[[Onlooker, int], object]


class Retentions:
    """For the scheduler's thread. No call waits. The actions on one lease run in their order."""

    _kv_layout: KVCacheLayout

    def __init__(self, settings: ConnectorSettings, counts: Counter[str]) -> None:
        self._settings, self._counts = settings, counts
        self._jobs: Jobs | None = None
        self._warnings: dict[str, list[str]] = {}  # By request.
        self._retainers: dict[Lease, dict[str, str]] = {}  # Running requests, each with its envelope's message_id.
        self._waiting: deque[tuple[set[int], Lease, Action]] = deque()  # With the transfers that must end first.
        self._under_way: list[Future[object]] = []
        self._threads = [ThreadPoolExecutor(1, "kvtrie-hints") for _ in range(_THREADS)]
        self._logged: set[str] = set()
        self._logged_since = time.monotonic()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._under_way)

    def connect(self, kv_layout: KVCacheLayout, jobs: Jobs) -> None:
        self._kv_layout, self._jobs = kv_layout, jobs

    def begin(self, tracked: Tracked) -> None:
        params, hints = tracked.params, tracked.params.hints
        for wish in params.unknown_wishes:
            self._warn(tracked, "unknown_wishes", wish)
        for text in hints.ignored:
            self._warn(tracked, "ignored_hints", text)
        self._counts.update(["applied_hints"] * (hints.invalidates_request and not params.stores))
        if (hints.ends or hints.retains) and not (self._settings.hints and self._settings.stores):
            self._warn(tracked, "ignored_hints", "this server follows no hints on leases")
            return
        for lease_id, verb in hints.ends.items():
            # The prefill server has ended it, and has since retained the hand-off under the same id.
            if not (params.is_decode and lease_id in hints.retains):
                self._end(tracked, (tracked.salt, lease_id), _native.HoldEnd[verb.upper()])
        for lease_id in hints.retains:
            self._retainers.setdefault((tracked.salt, lease_id), {})[tracked.request.request_id] = hints.message_id

    def finish(self, tracked: Tracked) -> list[str]:
        """After its last saves are ordered. Returns what its client should know."""
        request_id = tracked.request.request_id
        for lease_id, seconds in tracked.params.hints.retains.items():
            retainers = self._retainers.get(lease := (tracked.salt, lease_id), {})
            if retainers.pop(request_id, None) is not None:
                self._retain(tracked, lease, seconds)
            if not retainers:
                self._retainers.pop(lease, None)
        return self._warnings.pop(request_id, [])

    def advance(self) -> None:
        while self._jobs is not None and self._waiting and self._waiting[0][0].isdisjoint(self._jobs.open):
            _, lease, action = self._waiting.popleft()
            name = hold_name("lease", self._kv_layout.model.name, *lease)
            self._under_way.append(self._threads[name % _THREADS].submit(action, self._onlooker, name))
        for ended in [one for one in self._under_way if one.done()]:
            self._under_way.remove(ended)
            self._counts["failed_hints" if ended.exception() else "applied_hints"] += 1
            if ended.exception():
                self._log(f"a hint has failed: {ended.exception()}")

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)

    @cached_property
    def _onlooker(self) -> Onlooker:
        return Onlooker(self._settings, self._kv_layout)

    def _end(self, tracked: Tracked, lease: Lease, end: _native.HoldEnd) -> None:
        # The requests of one call with n > 1 share an envelope, and must not cancel each other's retains.
        running, message_id = self._retainers.pop(lease, {}), tracked.params.hints.message_id
        if siblings := {request_id: own for request_id, own in running.items() if own == message_id}:
            self._retainers[lease] = siblings
        self._order(tracked, set(), lease, lambda onlooker, name: onlooker.end_hold(name, end))

    def _retain(self, tracked: Tracked, lease: Lease, seconds: float) -> None:
        if self._jobs is None or not (tracked.params.loads and tracked.is_keyed):
            self._warn(tracked, "ignored_hints", f"the request is left out, so {shown(lease[1])} retains none of it")
            return
        lookup = tracked.lookup if tracked.params.stores else None
        copy = Tracked(tracked.request, tracked.params, tracked.salt, tracked.media_settings, tracked.lookahead)
        copy.weights, copy.adapter = tracked.weights, tracked.adapter

        def retain(onlooker: Onlooker, name: int) -> None:
            before: Found | None = lookup.result() if lookup else None
            # What a lookup has missed for trouble may be another's.
            onlooker.hold(copy, name, seconds, before if before and before.leases and not trouble_of(before) else None)

        self._order(tracked, set(self._jobs.open), lease, retain)

    def _order(self, tracked: Tracked, after: set[int], lease: Lease, action: Action) -> None:
        if len(self) < _MOST_ACTIONS:
            self._waiting.append((after, lease, action))
        else:
            self._warn(tracked, "failed_hints", f"a hint is dropped, since {_MOST_ACTIONS} are under way")

    def _warn(self, tracked: Tracked, counter: str, text: str) -> None:
        self._counts[counter] += 1
        self._warnings.setdefault(tracked.request.request_id, []).append(text)
        self._log(text)

    def _log(self, text: str) -> None:
        if time.monotonic() > self._logged_since + _LINES_SECONDS:
            self._logged, self._logged_since = set(), time.monotonic()
        if text not in self._logged and len(self._logged) < _MOST_LINES:
            self._logged.add(text)
            logger.warning("kvtrie: %s", text)
