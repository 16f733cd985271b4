"""What baselines have in common."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from kvtrie.evaluation.rows import NotApplicableError, Row, Source
from kvtrie.offline.fingerprint import fingerprint
from kvtrie.offline.loading import layer_configs
from kvtrie.offline.runner import Runner, Sample
from kvtrie.offline.work import Tensors

SINKS = 4  # The first tokens, which attention leans on, and which quantisers usually leave exact.
HALF_BYTES = 2  # The size of an exact value, and of a scale, an offset or a norm.


class Baseline(Source):
    """Its constructor raises NotApplicableError for a model that it cannot code."""

    name: ClassVar[str]
    rows: ClassVar[tuple[Row, ...]]

    def __init__(self, runner: Runner) -> None:
        self.runner = runner


class FittedBaseline(Baseline):
    """Observes the KV of each fitting window in turn, is fitted, and is then loaded with the result."""

    def __init__(self, runner: Runner, windows: Sequence[list[int]]) -> None:
        super().__init__(runner)
        self.windows = windows
        self.fitted_on = fingerprint(windows, repr(self.rows))
        self.fitted: Tensors = {}
        self.generator = torch.Generator().manual_seed(0)

    def inputs(self, row: Row) -> Any:
        return self.fitted_on

    @abstractmethod
    def observe(self, sample: Sample) -> None: ...

    @abstractmethod
    def fit(self) -> Tensors: ...

    def load(self, fitted: Tensors) -> None:
        self.fitted = {name: tensor.to(self.runner.model.device) for name, tensor in fitted.items()}

    def split(self, tokens: int, total: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The places of one window's share of `total` tokens, drawn at random, and of its other tokens."""
        order, share = torch.randperm(tokens, generator=self.generator), math.ceil(total / len(self.windows))
        return order[:share], order[share:]


def require_keys_and_values(runner: Runner) -> None:
    if any(getattr(layer, "kv_lora_rank", None) for layer in layer_configs(runner.model.config)):
        raise NotApplicableError("it treats keys and values apart, and latent attention (MLA) caches neither")


def require_equal_layers(runner: Runner) -> None:
    if len({(layer.heads, layer.key_dim, layer.value_dim) for layer in runner.layout.layers}) > 1:
        raise NotApplicableError("the model's layers have KV of unequal shapes")


def require_full_attention(runner: Runner) -> None:
    layers = enumerate(runner.layout.layers)
    if runner.layout.states or any(layer.window or layer.index != place for place, layer in layers):
        raise NotApplicableError("it needs full attention in every layer")


def plane_columns(runner: Runner) -> list[slice]:
    """Where each layer's keys, then its values, lie in a token's row."""
    columns, start = [], 0
    for layer in runner.layout.layers:
        for dim in (layer.key_dim, layer.value_dim):
            columns.append(slice(start, start := start + layer.heads * dim))
    return columns


def rotated(runner: Runner, plain: torch.Tensor) -> torch.Tensor:
    """Undoes `Runner.unrotated`, in place."""
    for layer, (keys, _) in zip(runner.layout.layers, runner.layers(plain), strict=True):
        keys.copy_(layer.rope.turn(keys, torch.arange(len(plain))))
    return plain
