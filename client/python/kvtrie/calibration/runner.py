"""Runs a model with its KV as one matrix, a row for each token, in the order that a profile uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvtrie.transformers.caches import LayerTensors, cache_of
from kvtrie.transformers.layout import probe

# KV is kept and coded in this type, whatever the model computes in.
STORED_DTYPE = torch.bfloat16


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
        self.geometry = replace(self.layout, dtype=STORED_DTYPE).geometry()

    def layers(self, rows: torch.Tensor) -> LayerTensors:
        """Views of each layer's keys and values."""
        shapes = [(layer.heads, dim) for layer in self.layout.layers for dim in (layer.key_dim, layer.value_dim)]
        pieces = rows.split([heads * dim for heads, dim in shapes], dim=1)
        planes = [piece.unflatten(1, shape).transpose(0, 1) for piece, shape in zip(pieces, shapes, strict=True)]
        return list(zip(planes[::2], planes[1::2], strict=True))

    def planes(self, rows: torch.Tensor) -> list[torch.Tensor]:
        return [plane for layer in self.layers(rows) for plane in layer]

    @torch.no_grad()
    def prefill(self, tokens: Sequence[int]) -> torch.Tensor:
        cache = self._cache(torch.empty(0, self.layout.width))
        self.model.base_model(input_ids=self._batch(tokens), cache=cache, use_cache=True)
        return self.rows_of(cache)

    def rows_of(self, cache: Any) -> torch.Tensor:
        planes = [plane[0].transpose(0, 1).flatten(1) for layer in cache.layers for plane in (layer.keys, layer.values)]
        return torch.cat(planes, dim=1).to(STORED_DTYPE)

    def log_probs(self, rows: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
        """What the model predicts after each of `tokens`, when they follow the KV in `rows`."""
        output = self.model(input_ids=self._batch(tokens), cache=self._cache(rows), use_cache=True)
        logits: torch.Tensor = output.logits[0]
        return logits.float().log_softmax(-1)

    def unrotated(self, rows: torch.Tensor) -> torch.Tensor:
        """In float32, with RoPE undone."""
        plain = rows.to(torch.float32, copy=True)
        for layer, (keys, _) in zip(self.layout.layers, self.layers(plain), strict=True):
            keys.copy_(layer.rope.turn(keys, -torch.arange(len(rows))))
        return plain

    def _batch(self, tokens: Sequence[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self.model.device)

    def _cache(self, rows: torch.Tensor) -> Any:
        return cache_of(self.model.config, self.layout, self.layers(rows.to(self.layout.dtype)), len(rows))


def divergence(reference: torch.Tensor, other: torch.Tensor) -> float:
    """The mean KL divergence, in nats, between rows of log-probabilities."""
    # A sum of terms that are each positive, so that float32 resolves even a tiny divergence.
    gap = (other - reference).nan_to_num(0.0).clamp(-80, 80)
    return float((reference.exp() * (gap.expm1() - gap)).sum(-1).mean())
