"""Numbers the transfers, and waits until every worker has reported on each."""

import itertools
import secrets
from collections.abc import Callable, KeysView

from kvtrie import _native
from kvtrie.vllm.messages import Result

# Of loads, and of saves. The client of a worker in a team would turn more away.
MOST_JOBS = _native.MAX_BLOCKING_CALLS // 2 - 8


class Jobs:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        # Ranks name a write by its number, which no other engine may use.
        self._numbers = itertools.count(1 + secrets.randbits(62))
        self._open: dict[int, tuple[Callable[[Result], None], list[Result]]] = {}

    def __len__(self) -> int:
        return len(self._open)

    @property
    def open(self) -> KeysView[int]:
        return self._open.keys()

    def begin(self, on_end: Callable[[Result], None]) -> int:
        job = next(self._numbers)
        self._open[job] = on_end, []
        return job

    def hear(self, result: Result) -> None:
        on_end, heard = self._open[result.job]
        heard.append(heard[-1].joined(result) if heard else result)
        if len(heard) == self._workers:
            del self._open[result.job]
            on_end(heard[-1])
