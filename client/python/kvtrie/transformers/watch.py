"""Follows a model through its changes, and draws its identity again after each."""

import copy
import hashlib
import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kvtrie.engine.containment import Containment
from kvtrie.transformers import adapters, hooks, identity, longrope
from kvtrie.transformers.attributes import plain_attributes, tensor_digest
from kvtrie.transformers.layout import refuse_dropout
from kvtrie.transformers.snapshot import Snapshot, stamp

# How many digests of adapters are kept, so that switching among them hashes nothing.
_KEPT_DIGESTS = 64


@dataclass(frozen=True)
class Identity:
    checkpoint: str
    settings: str
    variant: str  # A digest of the active adapters, unknown hooks and altered modules. Empty without any.
    hooks: list[tuple[str, Any]] = field(compare=False)


@dataclass(eq=False)
class Epoch:
    """A time in which the model did not change."""

    switch: int | None = None  # A pass that ends past this many tokens uses the long RoPE table.
    identity: Identity | None = None  # Drawn only when a store is called, since a training step must not pay for it.

    def is_past_switch(self, tokens: int) -> bool:
        return self.switch is not None and tokens > self.switch


class ModelWatch:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._first_modules = self._modules()
        for path, attributes in _numbers_as_built(model.base_model).items():
            if self._first_modules.get(path, {}).get("__class__") == attributes["__class__"]:
                self._first_modules[path] |= attributes
        self.forget()

    def forget(self) -> None:
        """The next identity is drawn from all of every tensor."""
        self._checkpoint: tuple[Hashable, str] = (None, "")
        self._adapter_digests: dict[Hashable, str] = {}
        self._now = self._begin_epoch()

    def epoch(self, tokens: Sequence[int], is_thorough: bool = True) -> Epoch:
        snapshot, epoch = self._now
        if not snapshot.holds(tokens) or (is_thorough and not snapshot.has_same_edges()):
            _, epoch = self._now = self._begin_epoch()
        return epoch

    def identify(self, epoch: Epoch) -> Identity:
        """Of the current epoch. Raises ValueError for a model whose KV cannot be shared as it is now."""
        if epoch.identity is None:
            refuse_dropout(self._model)
            attached = hooks.unknown_hooks(self._model.base_model)
            parts = [self._adapters(), self._alterations(), [path for path, _ in attached]]
            variant = _digest_of(parts) if any(parts) else ""
            epoch.identity = Identity(self._checkpoint_digest(), identity.settings(self._model), variant, attached)
        return epoch.identity

    def _begin_epoch(self) -> tuple[Snapshot, Epoch]:
        epoch = Epoch(min(longrope.switches_of(self._model), default=None))
        return Snapshot(self._model.base_model, self._model.get_input_embeddings().weight), epoch

    def _checkpoint_digest(self) -> str:
        column = self._model.get_input_embeddings().weight.detach()[:, 0].contiguous()
        stamps = _stamps(adapters.base_tensors(self._model.base_model)), tensor_digest(column)
        if stamps != self._checkpoint[0]:
            self._checkpoint = stamps, identity.checkpoint_digest(self._model)
        return self._checkpoint[1]

    def _adapters(self) -> list[Any]:
        settings, tensors = adapters.active_adapters(self._model)
        if not tensors:
            return []
        if any(tensor.is_meta for tensor in tensors.values()):
            raise ValueError("an adapter's weights are offloaded, so they cannot be named")
        stamps = _stamps(tensors)
        if (digest := self._adapter_digests.pop(stamps, None)) is None:
            digest = _digest_of({name: tensor_digest(tensor) for name, tensor in tensors.items()})
        self._adapter_digests = dict([*self._adapter_digests.items(), (stamps, digest)][-_KEPT_DIGESTS:])
        return [settings, digest]

    def _modules(self) -> dict[str, dict[str, Any]]:
        return {path: plain_attributes(module) for path, module in adapters.base_modules(self._model.base_model)}

    def _alterations(self) -> dict[str, Any]:
        """The modules that are not as they were built or first seen. No pass reads an attribute that is new."""
        first, now = self._first_modules, self._modules()
        return {
            path: now.get(path)
            for path in first | now
            if path not in first or path not in now or any(now[path].get(x) != y for x, y in first[path].items())
        }


def _numbers_as_built(root: Any) -> dict[str, dict[str, Any]]:
    """The numbers that the configuration gives each module, such as its attention's scale. It allocates nothing."""
    numbers = {}
    with Containment("the model cannot be built again, so attributes that were set before connect are not keyed"):
        with torch.device("meta"):
            fresh = type(root)(copy.deepcopy(root.config))
        for path, module in adapters.base_modules(fresh):
            own = plain_attributes(module).items()
            numbers[path] = {name: x for name, x in own if name == "__class__" or isinstance(x, int | float)}
    return numbers


def _stamps(tensors: dict[str, torch.Tensor]) -> Hashable:
    return tuple((name, stamp(tensor)) for name, tensor in tensors.items())


def _digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
