"""The model with an fp8 cache, as a serving engine runs it: all KV is rounded before attention reads it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kvtrie import _native
from kvtrie.offline.runner import STORED_DTYPE, Runner
from kvtrie.transformers.adapted_cache import Float8, Scales
from kvtrie.transformers.caches import cache_of

MEASURED_SCALES = "max"
MEASURED_PROMPTS = 6


class Float8Runner(Runner):
    """Its rows are what the elements stand for. bfloat16 has bits enough to give each element back."""

    def __init__(self, wide: Runner, float8: Float8) -> None:
        super().__init__(wide.model)
        self._wide = wide
        self.float8 = float8
        self.layout = replace(self.layout, dtype=float8.dtype, float8=float8)
        self._column_scales = torch.empty(1, self.layout.width)
        for layer, planes in zip(self.layout.layers, self.layers(self._column_scales), strict=True):
            for plane, scale in zip(planes[::-1] if layer.swapped else planes, float8.scales[layer.index], strict=True):
                plane.fill_(scale)

    @property
    def geometry(self) -> _native.Geometry:
        return self.layout.geometry(with_scales=True)

    @property
    def wide(self) -> Runner:
        return self._wide

    @property
    def element_bytes(self) -> int:
        return self.float8.dtype.itemsize

    def elements(self, rows: torch.Tensor) -> torch.Tensor:
        return self.float8.narrow(rows / self._column_scales.to(rows.device), 1.0)

    def values(self, elements: torch.Tensor) -> torch.Tensor:
        return (elements.float() * self._column_scales.to(elements.device)).to(STORED_DTYPE)

    def rows_of(self, cache: Any) -> torch.Tensor:
        return self.values(super().rows_of(cache))

    def log_probs(self, rows: torch.Tensor, tokens: Sequence[int], **options: Any) -> torch.Tensor:
        """Whatever `rows` hold is rounded to fp8, as it would be on its way into the cache."""
        return super().log_probs(self.elements(rows), tokens, **options)


def given_scales(option: str) -> Scales:
    """One number, or what a JSON file holds."""
    try:
        return float(option)
    except ValueError:
        pass
    try:
        scales: Scales = json.loads(Path(option).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"--kv-scales is {MEASURED_SCALES}, a number or a JSON file: {error}") from None
    return scales


def parse_float8(dtype: str, scales: Scales, layers: int | None = None) -> Float8:
    """Without `layers`, any number of them will do."""
    try:
        return Float8.parse(dtype, scales, layers or (len(scales) if isinstance(scales, list) else 1))
    except (TypeError, ValueError) as error:
        raise ValueError(str(error).replace("kv_", "--kv-")) from None


def cache_layers(runner: Runner) -> int:
    """Those without rows of KV count too."""
    return len(cache_of(runner.model.config, runner.layout, [], 0).layers)


def measure_scales(runner: Runner, dtype: torch.dtype, prompts: Iterable[Sequence[int]]) -> list[tuple[float, float]]:
    """The scales under which each layer's largest key and largest value just fit."""
    peaks = torch.stack([runner.prefill(prompt).abs().amax(0) for prompt in prompts])
    scales = [(1.0, 1.0)] * cache_layers(runner)
    for layer, planes in zip(runner.layout.layers, runner.layers(peaks), strict=True):
        keys, values = (float(x.max()) / torch.finfo(dtype).max if x.any() else 1.0 for x in planes)
        scales[layer.index] = (values, keys) if layer.swapped else (keys, values)
    return scales
