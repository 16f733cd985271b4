"""Runs the transfers that copy through the host's memory, beside the engine's thread and its stream."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvtrie.vllm.messages import Load, Order, Result

# For loads, for saves, and for each of those in a hand-off. A thread holds one transfer's bytes in the host's memory.
_THREADS = 2

# Work takes its deadline, by time.monotonic, and what to enter for its copies to or from the device.
Copying = Callable[[], AbstractContextManager[None]]
Work = Callable[[float, Copying], Result]


@dataclass(frozen=True)
class CopyCall:
    future: Future[Result]

    @property
    def done(self) -> bool:
        return self.future.done()

    def wait(self) -> Result:
        return self.future.result()


class Copier:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._threads = defaultdict[tuple[bool, bool], ThreadPoolExecutor](
            partial(ThreadPoolExecutor, _THREADS, "kvtrie-copier")
        )

    def start(self, order: Order, seconds: float, work: Work) -> CopyCall:
        """The time that it waits for a thread counts towards `seconds`."""
        computed = torch.cuda.current_stream(self._stream.device).record_event() if self._stream else None
        began = time.monotonic()

        def in_turn() -> Result:
            result = Result(order.job, 0, 0, 0.0, "deadline_exceeded")
            if time.monotonic() < began + seconds:
                result = work(began + seconds, partial(self._copying, computed))
            return replace(result, seconds=time.monotonic() - began)

        kind = (True, order.awaits_hand_off) if isinstance(order, Load) else (False, order.hands_off)
        return CopyCall(self._threads[kind].submit(in_turn))

    @contextmanager
    def _copying(self, computed: torch.Event | None) -> Iterator[None]:
        """The copies follow the engine's work up to the call, and wait for none of its later work."""
        with torch.inference_mode():
            if self._stream is None or computed is None:
                yield
                return
            computed.synchronize()
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                self._stream.synchronize()
