"""Measures what computing and fetching cost, and decides how much of a hit is worth loading."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable

from kvtrie import _native

_FEWEST_TIMED_TOKENS = 64  # A smaller step is mostly overhead.
_DECAY = 0.9

# Without loads nothing would show that a slow cluster has recovered, so what they showed is forgotten.
_REMEMBERED_SECONDS = 20.0
_REMEMBERED_LOADS = 32

_LOOKUP_SHARE = 0.05  # Of the time that a hit could save.
_LOOKUP_SECONDS = (0.005, 0.5)
_SHORTEST_DEADLINE = 0.1


class Costs:
    def __init__(self, hidden_size: int, timeout: float, clock: Callable[[], float] = time.monotonic) -> None:
        # At this position, a token's attention takes as many multiplications as a dense model's weights do.
        self._crossover = 6 * hidden_size
        self._timeout = timeout
        self._clock = clock
        self._steps: dict[int, tuple[float, float]] = {}
        self._last_step_ended = -math.inf
        self._seconds = self._work = 0.0
        self._latest_steps: deque[float] = deque(maxlen=3)
        self._asked = self._found = 0.0
        self._loads: deque[tuple[float, int, float]] = deque(maxlen=_REMEMBERED_LOADS)

    @property
    def step_seconds(self) -> float:
        """Of a step that computes something, leaving a lone prefill aside."""
        return min(self._latest_steps, default=0.0)

    def step_began(self, number: int, ranges: list[tuple[int, int]]) -> None:
        is_prefill = sum(end - begin for begin, end in ranges if end - begin > 1) >= _FEWEST_TIMED_TOKENS
        if ranges:
            self._steps[number] = self._clock(), sum(self._work_of(*tokens) for tokens in ranges) if is_prefill else 0

    def step_ended(self, reported: int) -> None:
        """Steps end in order. `reported` is the last that a worker has begun, which may be a later one."""
        now = self._clock()
        if (oldest := next(iter(self._steps), None)) is not None and oldest <= reported:
            began, work = self._steps.pop(oldest)
            # A step may be scheduled while the one before it runs.
            self._latest_steps.append(now - max(began, self._last_step_ended))
            if work:
                self._seconds = _DECAY * self._seconds + self._latest_steps[-1]
                self._work = _DECAY * self._work + work
        self._last_step_ended = now

    def lookup_ended(self, asked: int, found: int) -> None:
        self._asked, self._found = _DECAY * self._asked + asked, _DECAY * self._found + found

    def load_ended(self, tokens: int, seconds: float) -> None:
        """`tokens` includes those of the loads that were under way before it."""
        self._loads.append((self._clock(), max(tokens, 1), seconds))

    def prefill_seconds(self, begin: int, end: int) -> float:
        """Infinite until a prefill has been timed."""
        return self._work_of(begin, end) * self._seconds / self._work if self._work else math.inf

    def lookup_patience(self, begin: int, end: int, step_seconds: float) -> float:
        """Zero unless what lookups have lately found would pay for the step that waiting costs."""
        at_stake = self.prefill_seconds(begin, end)
        if at_stake * (self._found / self._asked if self._asked else 1) < step_seconds:
            return 0.0
        shortest, longest = _LOOKUP_SECONDS
        return min(max(_LOOKUP_SHARE * at_stake, shortest), longest)

    def deadline(self, begin: int, end: int, steps: int = 1) -> float:
        """A load gives up, and keeps what it has, once it has taken as long as computing would have."""
        computing = max(self.prefill_seconds(begin, end), _SHORTEST_DEADLINE)
        return min(computing + steps * self.step_seconds, self._timeout)

    def worth_loading(
        self, begin: int, end: int, backlog: int, step_seconds: float = 0.0, unit: int | None = _native.LINK_TOKENS
    ) -> int:
        """Where a load of tokens [begin, end) should stop: at `begin`, at `end`, or at a multiple of `unit`.

        Later tokens cost more to compute and the same to fetch, so only the timeout makes a part better than all.
        """
        latency, pace = self._fetching()
        if latency + pace * (backlog + end - begin) > self._timeout:
            in_time = int((self._timeout - latency) / pace) - backlog if pace else 0
            end = max(begin, (begin + in_time) // unit * unit) if unit else begin
        # The scheduler hears of a load's end only with that of a step.
        seconds = latency + pace * (backlog + end - begin) + step_seconds
        return end if seconds < self.prefill_seconds(begin, end) else begin

    def _work_of(self, begin: int, end: int) -> float:
        return (end - begin) * (1 + (begin + end) / 2 / self._crossover)

    def _fetching(self) -> tuple[float, float]:
        """Seconds for a load, and for each of its tokens."""
        while self._loads and self._loads[0][0] < self._clock() - _REMEMBERED_SECONDS:
            self._loads.popleft()
        if not self._loads:
            return 0.0, 0.0
        _, tokens, seconds = zip(*self._loads, strict=True)
        if max(tokens) >= 2 * min(tokens):
            pace, latency = statistics.linear_regression(tokens, seconds)
            if pace >= 0 and latency >= 0:
                return latency, pace
        return 0.0, sum(seconds) / sum(tokens)
