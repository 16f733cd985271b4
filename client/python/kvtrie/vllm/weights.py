"""Follows the weights that one worker holds, so that no KV is stored or loaded under the name of others."""

import functools
import hashlib
import inspect
import pkgutil
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kvtrie.engine.connection import ModelFacts
from kvtrie.engine.containment import Containment
from kvtrie.engine.wrapping import wrap
from kvtrie.vllm.adapters import read_adapter
from kvtrie.vllm.messages import Adapter
from kvtrie.vllm.support import UnsupportedError

_SUMMED_WORDS = 4096


class WeightWatch:
    """It wraps the calls by which vLLM changes weights. They come between steps, but for an adapter's first load."""

    def __init__(self, worker: Any, model: ModelFacts, read_checkpoint: Callable[[int], str | None]) -> None:
        """`read_checkpoint` names the files that vLLM has read since a time, or gives None if it cannot."""
        self.version = ""  # Of the base weights. It is empty for those of the start.
        self.updates = 0  # Those of adapters too.
        self.on_doubt: Callable[[], None] = lambda: None  # The weights of this worker or another may have changed.
        self._model, self._read_checkpoint = worker.get_model(), read_checkpoint
        self.needs_check = False
        self._adapters: dict[int, str | None] = {}
        self._is_updating = False
        self._guard = Containment("kvtrie cannot name the new weights, so this server shares no KV with others")
        self._checkpoint: str | None = model.checkpoint
        self._checksum = self._take_checksum()
        self._first = self._checkpoint, self._checksum
        wrap(worker.model_runner, "reload_weights", self._reloading)
        wrap(worker, "reset_weights", self._updating)
        for name in ("apply_model", *extension_methods(worker.vllm_config)):
            wrap(worker, name, self._doubting)
        wrap(self._model, "load_weights", self._updating)
        if worker.vllm_config.lora_config is not None:
            wrap(worker.model_runner.lora_manager, "_load_adapter", self._loading_adapter)
        if not model.is_certain:
            self._note_update(None, self._checksum)

    def holds(self, adapter: Adapter) -> bool:
        """One that vLLM has yet to load is checked when it does."""
        return self._adapters.setdefault(adapter.number, adapter.files) == adapter.files

    def check(self) -> None:
        """Looks for a change that took no known way. It reads every parameter, and waits for the device."""
        checksum, self.needs_check = self._take_checksum(), False
        if checksum is None or checksum != self._checksum:
            self._note_update(None, checksum)
        self.on_doubt()

    @contextmanager
    def _reloading(self, weights_iterator: Any = None, *args: Any, **kwargs: Any) -> Iterator[None]:
        began, checkpoint = time.time_ns(), None
        self._is_updating = True
        try:
            yield
            with self._guard:
                checkpoint = self._read_checkpoint(began) if weights_iterator is None else None
        finally:
            self._is_updating = False
            self._note_update(checkpoint, self._take_checksum())

    @contextmanager
    def _updating(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        try:
            yield
        finally:
            if not self._is_updating:
                # A trainer may call once for each tensor, so the checksum is left to the next check.
                self._note_update(None, None)

    @contextmanager
    def _doubting(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        self.needs_check = True
        self.on_doubt()
        yield

    @contextmanager
    def _loading_adapter(self, lora_request: Any) -> Iterator[None]:
        began = time.time_ns()
        yield
        files = None
        with self._guard:
            if (read := read_adapter(lora_request)) and read.are_older_than(began):
                files = read.digest
        if self._adapters.setdefault(lora_request.lora_int_id, files) != files:
            self._adapters[lora_request.lora_int_id] = files
            self.updates += 1
            self.on_doubt()

    def _note_update(self, checkpoint: str | None, checksum: bytes | None) -> None:
        if checkpoint is None or checksum is None:
            self.version = secrets.token_hex()
        elif (checkpoint, checksum) == self._first:
            self.version = ""
        elif (checkpoint, checksum) != (self._checkpoint, self._checksum):
            # A later checkpoint need not have every tensor, so what came before it counts too.
            self.version = hashlib.sha256(f"{self.version} {checkpoint}".encode()).hexdigest()
        self._checkpoint, self._checksum = checkpoint, checksum
        self.updates += 1
        self.on_doubt()

    def _take_checksum(self) -> bytes | None:
        with self._guard:
            return checksum_of(self._model)
        return None


def extension_methods(config: Any) -> list[str]:
    """Those that --worker-extension-cls adds to a worker, as trainers use to write its weights."""
    if not (name := config.parallel_config.worker_extension_cls):
        return []
    methods = inspect.getmembers(pkgutil.resolve_name(name), inspect.isroutine)
    return [method for method, _ in methods if not method.startswith("__")]


@functools.cache
def announce_callables() -> None:
    """In the scheduler's process. A worker cannot see a callable of `collective_rpc`, so `apply_model` goes first."""
    from vllm.v1.engine.core import EngineCore

    @contextmanager
    def announced(core: Any, method: Any, timeout: float | None = None, *_: Any, **__: Any) -> Iterator[None]:
        if not isinstance(method, str):
            core.model_executor.collective_rpc("apply_model", timeout, args=(id,))
        yield

    wrap(EngineCore, "collective_rpc", announced)


def calling_worker() -> Any:
    """From within `register_kv_caches`. vLLM shows a connector neither its worker nor its model."""
    from vllm.v1.worker.worker_base import WorkerBase

    for caller in inspect.stack(context=0):
        if isinstance(worker := caller.frame.f_locals.get("self"), WorkerBase):
            return worker
    raise UnsupportedError("a KV cache that no worker registers", "it could not tell when the weights change")


def checksum_of(model: torch.nn.Module) -> bytes:
    """Tells a change of the parameters, but is too weak to name them. It makes no copy of one."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        raw = torch.empty(0, dtype=torch.uint8, device=parameter.device).set_(parameter.untyped_storage())
        whole = len(raw) - len(raw) % (8 * _SUMMED_WORDS)
        digest.update(raw[:whole].view(torch.int64).view(-1, _SUMMED_WORDS).sum(1).cpu().numpy().data)
        digest.update(raw[whole:].cpu().numpy().data)
    return digest.digest()
