"""Follows the weights that one worker holds, so that no KV is stored or loaded under the name of others."""

import functools
import hashlib
import inspect
import pkgutil
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from kvtrie.engine.connection import ModelFacts
from kvtrie.engine.containment import Containment
from kvtrie.engine.wrapping import wrap
from kvtrie.vllm.adapters import read_adapter
from kvtrie.vllm.messages import Adapter
from kvtrie.vllm.support import UnsupportedError

_SUMMED_WORDS = 4096
_IN_TRANSFER = "a transfer from the trainer"


class WeightWatch:
    """It wraps the calls by which vLLM changes weights. They come between steps, but for an adapter's first load."""

    def __init__(self, worker: Any, model: ModelFacts, read_checkpoint: Callable[[int], str | None]) -> None:
        """`read_checkpoint` names the files that vLLM has read since a time, or gives None if it cannot."""
        self.version = ""  # Of the base weights. It is empty for those of the start.
        self.trainer_version = ""  # The trainer's name for them, once they are keyed by it.
        self.updates = 0  # Those of adapters too.
        self.on_doubt: Callable[[], None] = lambda: None  # The weights of this worker or another may have changed.
        self.on_sleep: Callable[[], None] = lambda: None  # The KV's memory is about to be unmapped.
        draft = worker.get_draft_model() if worker.vllm_config.speculative_config else None
        self._models, self._read_checkpoint = [worker.get_model(), *([] if draft is None else [draft])], read_checkpoint
        self._absent: set[str] = set()  # vLLM's tags of the memory that is asleep, or _IN_TRANSFER.
        self._announced_version = ""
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
        for module in self._models:
            wrap(module, "load_weights", self._updating)
        for name in ("start_weight_update", "start_draft_weight_update", "update_weights"):
            wrap(worker, name, self._transferring)
        wrap(worker, "finish_weight_update", self._finishing_transfer)
        wrap(worker, "sleep", lambda *_, **__: self._discarding(("weights", "kv_cache")))
        wrap(worker, "discard", self._discarding)
        wrap(worker, "wake_up", self._waking)
        worker.kvtrie_weights = self
        if worker.vllm_config.lora_config is not None:
            wrap(worker.model_runner.lora_manager, "_load_adapter", self._loading_adapter)
        if not model.is_certain:
            self._note_update(None, self._checksum)

    @property
    def is_resident(self) -> bool:
        """If not, neither the weights nor the KV may be read."""
        return not self._absent

    def announce(self, version: str) -> None:
        """Workers that hear the same name after an update, and have the same checksum, share their KV."""
        self._announced_version, self.needs_check = version, True

    def holds(self, adapter: Adapter) -> bool:
        """One that vLLM has yet to load is checked when it does."""
        return self._adapters.setdefault(adapter.number, adapter.files) == adapter.files

    def check(self) -> None:
        """Looks for a change that took no known way. It reads every parameter, and waits for the device."""
        self.needs_check = not self.is_resident
        if self.is_resident:
            checksum, announced = self._take_checksum(), self._announced_version
            if checksum is None or checksum != self._checksum:
                self._note_update(None, checksum)
            if announced and self.version and checksum is not None:
                self.version, self.trainer_version = (
                    hashlib.sha256(announced.encode() + checksum).hexdigest(),
                    announced,
                )
                self.updates += 1
            self._announced_version = ""
        self.on_doubt()

    @contextmanager
    def _transferring(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """An error ends vLLM's session."""
        self._absent.discard(_IN_TRANSFER)
        with self._updating():
            yield
        self._absent.add(_IN_TRANSFER)

    @contextmanager
    def _finishing_transfer(self) -> Iterator[None]:
        self._absent.discard(_IN_TRANSFER)
        self.needs_check = True
        with self._updating():
            yield

    @contextmanager
    def _discarding(self, tags: tuple[str, ...]) -> Iterator[None]:
        self.updates += 1  # So that no save which was ordered before reads the blocks afterwards.
        self.on_doubt()
        self.on_sleep()
        self._absent.update(tags)
        self.needs_check = True
        yield

    @contextmanager
    def _waking(self, tags: list[str] | None = None) -> Iterator[None]:
        yield
        self._absent -= self._absent - {_IN_TRANSFER} if tags is None else set(tags)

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
        self.trainer_version = self._announced_version = ""
        self.updates += 1
        self.on_doubt()

    def _take_checksum(self) -> bytes | None:
        with self._guard:
            return b"".join(map(checksum_of, self._models)) if "weights" not in self._absent else None
        return None


def extension_methods(config: Any) -> list[str]:
    """Those that --worker-extension-cls adds to a worker, as trainers use to write its weights."""
    if not (name := config.parallel_config.worker_extension_cls):
        return []
    methods = inspect.getmembers(pkgutil.resolve_name(name), inspect.isroutine)
    return [method for method, _ in methods if not method.startswith("__")]


@functools.cache
def follow_engine_core() -> None:
    """In the scheduler's process. It tells the workers of the calls that they cannot see."""
    from vllm.v1.engine.core import EngineCore

    @contextmanager
    def after_a_doubt(core: Any, method: Any, timeout: float | None = None, *_: Any, **__: Any) -> Iterator[None]:
        if not isinstance(method, str):
            core.model_executor.collective_rpc("apply_model", timeout, args=(id,))
        yield

    @contextmanager
    def announced(core: Any, weight_version: str) -> Iterator[None]:
        yield
        core.model_executor.collective_rpc(_announce, args=(str(weight_version),))

    wrap(EngineCore, "collective_rpc", after_a_doubt)
    wrap(EngineCore, "set_weight_version", announced)


def _announce(worker: Any, version: str) -> None:
    with suppress(AttributeError):  # The connector is off there.
        worker.kvtrie_weights.announce(version)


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
