"""Hears of every update of the weights in this process, since SGLang tells a storage backend of none."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

from kvtrie.engine.wrapping import wrap

Weights = tuple[int, str, str]  # A count of updates, the model's path and its version.


class Updates:
    def __init__(self) -> None:
        self._count = 0
        self._is_waking = False
        self.at_last_flush: Weights | None = None
        # Every way to the weights asks this first, also one that fails halfway or that names no version.
        wrap(weight_updater.SchedulerWeightUpdaterManager, "_select_runners", self._updating)
        wrap(weight_updater.SchedulerWeightUpdaterManager, "resume_memory_occupation", self._waking)
        wrap(weight_updater, "_export_static_state", self._releasing_weights)
        wrap(HybridCacheController, "reset", self._flushing)

    @property
    def weights(self) -> Weights:
        return self._count, runtime_context.get_model().model_path, runtime_context.get_serving().weight_version

    @contextmanager
    def _updating(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        if not self._is_waking:
            self._count += 1
        yield

    @contextmanager
    def _waking(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """It asks for the runners too, but writes no weights."""
        self._is_waking = True
        try:
            yield
        finally:
            self._is_waking = False

    @contextmanager
    def _releasing_weights(self, model: Any) -> Iterator[None]:
        """Without a copy on the host, the weights come back as whatever their memory then holds."""
        features = runtime_context.get_exec().features
        if features.enable_memory_saver and not features.enable_weights_cpu_backup:
            self._count += 1
        yield

    @contextmanager
    def _flushing(self, controller: Any) -> Iterator[None]:
        yield
        self.at_last_flush = self.weights


@functools.cache
def updates() -> Updates:
    return Updates()
