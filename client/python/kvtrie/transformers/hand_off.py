"""Sends a cache layer by layer while the model fills it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from kvtrie import _native
from kvtrie.transformers import caches, place, states
from kvtrie.transformers.layout import LayerTensors, Layout
from kvtrie.transformers.results import Sent


@dataclass
class HandOff:
    announced: bool  # Whether a `get(wait=True)` will wait for the whole prompt from now on.
    sent: Sent | None = None  # Set when the `with` block ends.


class Relay:
    """Copies each layer's rows aside once they are whole, since the model replaces its tensors as it goes."""

    def __init__(
        self,
        layout: Layout,
        tokens: int,
        cache: Any,
        device: torch.device,
        begin: Callable[[LayerTensors, Any], _native.HandOff],
    ) -> None:
        self._layout = layout
        self._tokens = tokens
        keeps_rows = cache.get_seq_length() == 0 and any(getattr(x, "record_past", False) for x in cache.layers)
        cropped = not keeps_rows and any(layer.needed_rows(tokens) < tokens for layer in layout.layers)
        self._state = np.empty(states.size(layout, tokens), np.uint8) if layout.always_has_state or cropped else None
        self._rows = caches.allocate(
            layout if self._state is None else replace(layout, layers=layout.layers[: layout.full_layers]),
            tokens,
            device,
        )
        self._waiting = {layer.index: slot for slot, layer in enumerate(layout.layers[: len(self._rows)])}
        self._ordered = place.ordered_from_now(device)  # The client waits for that stream alone.
        self.has_withheld = False
        self.native = begin(self._rows, self._state)

    @contextmanager
    def watching(self, cache: Any, is_vouched_for: Callable[[], bool]) -> Iterator[None]:
        """Sends the layers that a pass completes, if `is_vouched_for` that pass."""
        update = cache.update

        def update_and_send(keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            updated = update(keys, values, layer_idx, *args, **kwargs)
            if layer_idx in self._waiting and cache.layers[layer_idx].get_seq_length() == self._tokens:
                if is_vouched_for():
                    self._send(cache, layer_idx)
                else:
                    self.has_withheld = True
            return updated

        cache.update = update_and_send
        try:
            yield
        finally:
            del cache.update

    @property
    def has_sent_all(self) -> bool:
        return not self._waiting and self._state is None

    def send_rest(self, cache: Any) -> None:
        """The cache must hold exactly the prompt."""
        for index in list(self._waiting):
            self._send(cache, index)
        if self._state is not None:
            held = caches.tensors_of(cache, self._layout), caches.states_of(cache, self._layout)
            self._state[:] = states.pack(self._layout, *held, self._tokens)
        self.native.all_ready()

    def _send(self, cache: Any, index: int) -> None:
        slot = self._waiting.pop(index)
        for copy, plane in zip(self._rows[slot], caches.planes_of(cache, self._layout.layers[slot]), strict=True):
            caches.check_like(index, plane, copy)
            with self._ordered():
                copy.copy_(plane)
        self.native.layer_ready(slot)
