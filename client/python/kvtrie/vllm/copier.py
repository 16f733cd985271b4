"""Runs the transfers that copy through the host's memory, beside the engine's thread and its stream."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from kvtrie.vllm.messages import Result

# Each thread holds one transfer's bytes in the host's memory.
_LOADERS, _SAVERS = 4, 2

# Work takes the time at which it was asked for, and what to enter for its copies to or from the device.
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
        self._loaders = ThreadPoolExecutor(_LOADERS, "kvtrie-load")
        self._savers = ThreadPoolExecutor(_SAVERS, "kvtrie-save")

    def load(self, work: Work) -> CopyCall:
        return self._submit(self._loaders, work)

    def save(self, work: Work) -> CopyCall:
        return self._submit(self._savers, work)

    def _submit(self, threads: ThreadPoolExecutor, work: Work) -> CopyCall:
        computed = torch.cuda.current_stream(self._stream.device).record_event() if self._stream else None
        return CopyCall(threads.submit(work, time.monotonic(), partial(self._copying, computed)))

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
