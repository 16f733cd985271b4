"""Runs a model with its KV as one matrix, a row for each token, in the order that a profile uses."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvtrie import _native
from kvtrie.transformers import streams
from kvtrie.transformers.caches import cache_of, states_of, tensors_of
from kvtrie.transformers.layout import LayerTensors, probe, split_rows
from kvtrie.transformers.releases import with_cache

# KV is kept and coded in this type, whatever the model computes in.
STORED_DTYPE = torch.bfloat16

# The memory for the recurrent states and the indexes of prefixes that were seen lately, and their usual length.
_REMEMBERED_STATE_BYTES = 1 << 30
_USUAL_PREFIX = 1024


@dataclass(frozen=True)
class Sample:
    """A window of text, with the KV of its prefix on the CPU."""

    tokens: list[int]
    rows: torch.Tensor

    @property
    def prefix(self) -> list[int]:
        return self.tokens[: len(self.rows)]


class Runner:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.layout = probe(model)
        shapes = [(state.shape, state.dtype) for state in self.layout.states]
        shapes += [shape for x in (*self.layout.pooled, *self.layout.index) for shape in x.shapes(_USUAL_PREFIX)]
        self._keeps_more = bool(shapes)  # Than its rows. No codec changes that, so it is computed from the ids.
        state_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)
        self._states_after = functools.lru_cache(_REMEMBERED_STATE_BYTES // max(1, state_bytes))(self._compute_states)

    @functools.cached_property
    def geometry(self) -> _native.Geometry:
        return replace(self.layout, dtype=STORED_DTYPE).geometry()

    @property
    def wide(self) -> "Runner":
        """The same model with a 16-bit cache."""
        return self

    @property
    def recomputes(self) -> bool:
        """Whether every engine computes the last tokens of a prompt after a lossy hit."""
        return self.layout.resumes_anywhere

    @property
    def element_bytes(self) -> int:
        return STORED_DTYPE.itemsize

    def elements(self, rows: torch.Tensor) -> torch.Tensor:
        """As the cache holds them, and as the codecs take them."""
        return rows

    def values(self, elements: torch.Tensor) -> torch.Tensor:
        """The rows that they stand for."""
        return elements

    def layers(self, rows: torch.Tensor) -> LayerTensors:
        """Views of each layer's keys and values."""
        return split_rows(self.layout.layers, rows)

    def planes(self, rows: torch.Tensor) -> list[torch.Tensor]:
        return [plane for layer in self.layers(rows) for plane in layer]

    def prefill(self, tokens: Sequence[int]) -> torch.Tensor:
        """Every row, even of windowed layers."""
        return self.rows_of(self._prefilled(tokens))

    def rows_of(self, cache: Any) -> torch.Tensor:
        """The cache must still hold every row."""
        planes = [plane for layer in tensors_of(cache, self.layout) for plane in layer]
        columns = [plane.transpose(0, 1).flatten(1).to(self.model.device, STORED_DTYPE) for plane in planes]
        no_columns = torch.empty(int(cache.get_seq_length()), 0, dtype=STORED_DTYPE, device=self.model.device)
        return torch.cat([no_columns, *columns], dim=1)

    def log_probs(
        self,
        rows: torch.Tensor,
        tokens: Sequence[int],
        *,
        prefix: Sequence[int] | None = None,
        positions: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """What the model predicts after each of `tokens`, when they follow the KV in `rows`.

        Args:
            prefix: the ids of those rows, and any that follow. A model with recurrent layers or an index needs them.
            positions: the places in `tokens` to predict after, in place of all.
        """
        states: list[torch.Tensor] = []
        index: list[torch.Tensor] = []
        if self._keeps_more and len(rows) > 0:
            if prefix is None or len(prefix) < len(rows):
                raise ValueError(f"this model has states or an index, so it needs the ids of all {len(rows)} rows")
            states, index = self._states_after(tuple(prefix[: len(rows)]))
        layers = self.layers(rows.to(self.layout.dtype))
        cache = cache_of(self.model.config, self.layout, layers, len(rows), states, index)
        # On the CPU, an index serves hidden states on any device.
        chosen = {} if positions is None else {"logits_to_keep": torch.tensor(positions, dtype=torch.long)}
        with self._saving_copies() if self.layout.states else contextlib.nullcontext():
            output = self.model(input_ids=self._batch(tokens), **with_cache(cache), **chosen)
        logits: torch.Tensor = output.logits[0]
        return logits.float().log_softmax(-1).to(self.model.device)

    def unrotated(self, rows: torch.Tensor) -> torch.Tensor:
        """In float32, with RoPE undone."""
        plain = rows.to(torch.float32, copy=True)
        for layer, (keys, _) in zip(self.layout.layers, self.layers(plain), strict=True):
            keys.copy_(layer.rope.turn(keys, -torch.arange(len(rows))))
        return plain

    def _batch(self, tokens: Sequence[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self.model.device)

    @torch.no_grad()
    def _prefilled(self, tokens: Sequence[int]) -> Any:
        cache = cache_of(self.model.config, self.layout, [], 0)
        for layer in self.layout.layers[self.layout.full_layers :]:
            cache.layers[layer.index].activate_past_recording()
        self.model.base_model(input_ids=self._batch(tokens), **with_cache(cache))
        return cache

    def _saving_copies(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Recurrent layers overwrite their states in place, which would spoil what a backward pass has saved."""
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}

        def save(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if tensor.untyped_storage().data_ptr() in weights else tensor.detach().clone()

        return torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved)

    def _compute_states(self, prefix: tuple[int, ...]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        cache = self._prefilled(prefix)
        states, index = states_of(cache, self.layout), streams.tensors_of(cache, self.layout.index)
        return [x.cpu() for x in states], [x.cpu() for x in index]


def divergence(reference: torch.Tensor, other: torch.Tensor) -> float:
    """The mean KL divergence, in nats, between rows of log-probabilities. Infinite if `other` has a NaN."""
    if other.isnan().any():
        return math.inf
    # A sum of terms that are each positive, so that float32 resolves even a tiny divergence.
    gap = (other - reference).nan_to_num(0.0).clamp(-80, 80)
    return float((reference.exp() * (gap.expm1() - gap)).sum(-1).mean())
