"""Stores the index by which sparse attention selects tokens.

It goes as the KV of a model of its own, and always without loss: a small error in it would select other tokens. A
profile therefore covers the same layers here as in an engine that keeps the index apart.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from kvtrie import _native
from kvtrie.engine.connection import ModelFacts, client_options
from kvtrie.engine.settings import Settings
from kvtrie.offline.promises import PROMISES
from kvtrie.transformers import caches, streams
from kvtrie.transformers.layout import LayerTensors, Layout

# The KV's own put has checked where the cache came from, and nothing here adds an error.
_CHECKED = _native.Provenance("exact", 0)


class IndexClient:
    def __init__(self, settings: Settings, model: ModelFacts, layout: Layout) -> None:
        """The arguments are those of the KV's client. An index is shared only where its KV is."""
        self._streams = layout.index
        widths = None
        if settings.codec == "turbo":
            widths = [bits or PROMISES[settings.quality][0] for bits in (settings.key_bits, settings.value_bits)]
        of_kv = hashlib.sha256(repr((layout.dtype, layout.layers, widths)).encode()).hexdigest()
        facts = replace(
            model, name=f"{model.name} (index)", settings=f"{model.settings} index {of_kv}", state_format=""
        )
        layers = [_native.LayerGeometry(1, stream.dim, 0, [], False, 1.0) for stream in self._streams]
        geometry = _native.Geometry(str(self._streams[0].dtype).removeprefix("torch."), layers)
        self.native = _native.Client(client_options(settings.without_loss(), facts, geometry))

    def put(self, tokens: list[int], salt: str, cache: Any, seconds: float, ttl: float, prior: list[float]) -> Any:
        rows = [rows.cpu() for rows in streams.tensors_of(cache, self._streams)]
        return self.native.put(tokens, salt, _as_keys(rows), _CHECKED, seconds, None, ttl, 0, prior)

    def lookup(self, tokens: list[int], wanted: int, salt: str, seconds: float, wait: bool) -> _native.Outcome:
        """Up to the end of the link in which `wanted` tokens end, since a longer prompt may have stored only that."""
        return self.native.lookup(tokens[: wanted + -wanted % _native.LINK_TOKENS], salt, seconds, wait, True)

    def get(
        self, tokens: list[int], salt: str, found: _native.Outcome, seconds: float
    ) -> tuple[_native.Outcome, list[torch.Tensor]]:
        rows = self._allocate(found.tokens)
        return self.native.get(tokens[: found.tokens], salt, _as_keys(rows), found, seconds), rows

    def relay(self, tokens: list[int], salt: str, seconds: float, ttl: float) -> "IndexRelay":
        rows = self._allocate(len(tokens))
        native = self.native.hand_off(tokens, salt, _as_keys(rows), _CHECKED, seconds, None, ttl)
        return IndexRelay(native, self._streams, rows)

    def _allocate(self, tokens: int) -> list[torch.Tensor]:
        return [torch.empty(tokens, stream.dim, dtype=stream.dtype) for stream in self._streams]


class IndexRelay:
    """As a `Relay`, for the index. A layer computes it before or after its KV."""

    def __init__(self, native: _native.HandOff, own: Sequence[streams.Stream], rows: list[torch.Tensor]) -> None:
        self.native = native
        self.has_withheld = False
        self._rows = rows
        self._waiting = dict(enumerate(own))

    @contextmanager
    def watching(self, cache: Any, is_vouched_for: Callable[[], bool]) -> Iterator[None]:
        update = cache.update_compressed_states

        def update_and_send(states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            updated = update(states, layer_idx, *args, **kwargs)
            held = cache.layers[layer_idx].compressed_states
            for slot, stream in list(self._waiting.items()):
                is_updated = stream.index == layer_idx and held.get(stream.name) is updated
                if is_updated and updated.shape[1] == len(self._rows[slot]):
                    if is_vouched_for():
                        self._send(cache, slot)
                    else:
                        self.has_withheld = True
            return updated

        cache.update_compressed_states = update_and_send
        try:
            yield
        finally:
            del cache.update_compressed_states

    @property
    def has_sent_all(self) -> bool:
        return not self._waiting

    def send_rest(self, cache: Any) -> None:
        for slot in list(self._waiting):
            self._send(cache, slot)
        self.native.all_ready()

    def _send(self, cache: Any, slot: int) -> None:
        stream = self._waiting.pop(slot)
        rows = cache.layers[stream.index].compressed_states[stream.name].detach()[0]
        caches.check_like(stream.index, rows, self._rows[slot])
        self._rows[slot].copy_(rows)
        self.native.layer_ready(slot)


def _as_keys(tensors: Sequence[torch.Tensor]) -> LayerTensors:
    return [(rows[None], rows.new_empty(1, len(rows), 0)) for rows in tensors]
