"""Records on each cache what it was computed from, so that a put need not take the caller's word for it."""

import copy
import logging
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from transformers import Cache

from kvtrie.transformers.forward_inputs import cache_in, inputs_of, plain_tokens
from kvtrie.transformers.watch import Epoch, Identity, ModelWatch

_RECORD = "kvtrie_history"


@dataclass(frozen=True)
class History:
    """A cache holds the KV of these tokens, or of the first of them if it was cropped, and of nothing else."""

    tokens: list[int]
    epochs: frozenset[Epoch]  # In which parts of it were computed or loaded.
    tables: frozenset[bool]  # For each RoPE table that a part was computed with, whether it is the long one.
    is_checked: bool = True  # Whether its last pass had a thorough check of the model.

    def vouches_for(self, tokens: list[int], identity: Identity, is_long: bool) -> bool:
        is_of_model = all(x.identity == identity for x in self.epochs)
        return is_of_model and not self.has_other_table(is_long) and self.tokens[: len(tokens)] == tokens

    def has_other_table(self, is_long: bool) -> bool:
        return (not is_long) in self.tables

    def is_stale(self, identity: Identity) -> bool:
        return any(x.identity not in (None, identity) for x in self.epochs)


class _Record:
    """A history, which holds for as long as the cache's tensors are those that it was written for."""

    def __init__(self, history: History, layers: list[Any]) -> None:
        self.history = history
        self.layers = layers
        self._stamps = _stamps(layers)

    def is_intact(self) -> bool:
        return _stamps(self.layers) == self._stamps

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Record | None":
        return _Record(self.history, copy.deepcopy(self.layers, memo)) if self.is_intact() else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # An epoch means nothing to another process.


def _stamps(layers: list[Any]) -> list[tuple[Any, ...]]:
    """`crop` leaves them as they are. A reference to freed storage equals no other, as its address might."""
    tensors: list[Any] = []
    for held in map(vars, layers):
        tensors += held.get("keys"), held.get("values")
        if "conv_states" in held:
            tensors += *held["conv_states"].values(), *held["recurrent_states"].values()
        if "compressed_states" in held:
            tensors += *held["compressed_states"].values(), *held["compression_tails"].values()
    return [
        (weakref.ref(x.untyped_storage()), x.storage_offset(), x.stride(), x.is_inference() or x._version)
        for x in tensors
        if x is not None
    ]


def history_of(cache: Any) -> History | None:
    record = getattr(cache, _RECORD, None)
    return record.history if record and record.layers is cache.layers and record.is_intact() else None


def remember(cache: Any, history: History | None) -> None:
    setattr(cache, _RECORD, history and _Record(history, cache.layers))


class _Pass(threading.local):
    """The one that this thread is in."""

    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.history: History | None = None  # The cache's, once the pass has ended.


class Recorder:
    """Records a model's forward passes for as long as a store of that model lives."""

    by_model: ClassVar["weakref.WeakValueDictionary[int, Recorder]"] = weakref.WeakValueDictionary()

    def __init__(self, model: Any, stepwise: bool) -> None:
        self._stepwise = stepwise
        self._pass = _Pass()
        self._root = root = model.base_model
        # The hooks are plain functions. A copy of the model has them too, and they do nothing until it is connected.
        if _before_pass not in root._forward_pre_hooks.values():
            root.register_forward_pre_hook(_before_pass, with_kwargs=True)
            root.register_forward_hook(_after_pass, with_kwargs=True, always_call=True)
        self.watch = ModelWatch(model)

    @classmethod
    def of(cls, model: Any, stepwise: bool) -> "Recorder":
        if (recorder := cls.by_model.get(id(model.base_model))) is None:
            recorder = cls.by_model[id(model.base_model)] = cls(model, stepwise)
        else:
            recorder.watch.forget()
        return recorder

    def history_in_pass(self, cache: Any) -> History | None:
        """What `cache` will hold after the pass that this thread is in."""
        return self._pass.history if cache_in(self._pass.inputs) is cache else None

    def begin(self, inputs: dict[str, Any]) -> None:
        self._pass.inputs, self._pass.history = dict(inputs), None
        self._pass.history = self._history_after(inputs, cache_in(inputs))

    def end(self, inputs: dict[str, Any], output: Any) -> None:
        cache, seen, history = cache_in(inputs), self._pass.inputs, self._pass.history
        self._pass.inputs, self._pass.history = {}, None
        if cache is None and output is not None:
            cache = next((x for x in (output.values() if isinstance(output, dict) else output) if _is_cache(x)), None)
        if not _is_cache(cache):
            return
        remember(cache, None)
        # A later hook may have replaced an input.
        same_inputs = inputs.keys() == seen.keys() and all(x is seen[name] for name, x in inputs.items())
        if history and output is not None and same_inputs and cache.get_seq_length() == len(history.tokens):
            remember(cache, history)

    def _history_after(self, inputs: dict[str, Any], cache: Any) -> History | None:
        past = 0 if cache is None else int(cache.get_seq_length())
        before = history_of(cache) if past else History([], frozenset(), frozenset())
        if before is None or len(before.tokens) < past or (tokens := plain_tokens(inputs, past)) is None:
            return None
        if self._stepwise and past and len(tokens) > 1 and not getattr(cache, "stepwise", False):
            return None
        device = inputs["input_ids"].device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != self._root.dtype:
            return None
        is_prefill = len(tokens) > 1  # A thorough check would slow each step of decoding.
        epoch = self.watch.epoch(tokens, is_thorough=is_prefill)
        tables = before.tables | {epoch.is_past_switch(past + len(tokens))}
        return History(before.tokens[:past] + tokens, before.epochs | {epoch}, tables, is_prefill)


def _is_cache(value: Any) -> bool:
    return isinstance(value, Cache)


def _before_pass(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _tell(Recorder.begin, module, args, kwargs)


def _after_pass(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    _tell(Recorder.end, module, args, kwargs, output)


def _tell(step: Callable[..., None], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *more: Any) -> None:
    """A pass that is compiled, or that cannot be recorded, goes on and leaves a cache with no history."""
    if not torch.compiler.is_compiling() and (recorder := Recorder.by_model.get(id(module))):
        try:
            step(recorder, inputs_of(module, args, kwargs), *more)
        except Exception:
            logging.getLogger("kvtrie").debug("a forward pass could not be recorded", exc_info=True)
