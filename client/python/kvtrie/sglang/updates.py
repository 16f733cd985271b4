"""Hears of every update of the weights in this process, since SGLang tells a storage backend of none."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

from kvtrie.engine.wrapping import wrap

Weights = tuple[int, str, str]  # A count of updates, the model's path and its version.


class Updates:
    def __init__(self) -> None:
        self._count = 0
        self.at_last_flush: Weights | None = None
        # Every way to the weights asks this first, also one that fails halfway or that names no version.
        wrap(SchedulerWeightUpdaterManager, "_select_runners", self._updating)
        wrap(HybridCacheController, "reset", self._flushing)

    @property
    def weights(self) -> Weights:
        return self._count, runtime_context.get_model().model_path, runtime_context.get_serving().weight_version

    @contextmanager
    def _updating(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        self._count += 1
        yield

    @contextmanager
    def _flushing(self, controller: Any) -> Iterator[None]:
        yield
        self.at_last_flush = self.weights


@functools.cache
def updates() -> Updates:
    return Updates()
