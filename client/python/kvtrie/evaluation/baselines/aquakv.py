"""AQUA-KV (arXiv 2501.19392): each layer is predicted linearly from the one before, and HIGGS codes what is left."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from kvtrie.evaluation.baselines.base import (
    HALF_BYTES,
    SINKS,
    FittedBaseline,
    plane_columns,
    require_equal_layers,
    require_keys_and_values,
    rotated,
)
from kvtrie.evaluation.rows import Coded, Row
from kvtrie.offline.products import linear, product
from kvtrie.offline.runner import STORED_DTYPE, Runner, Sample
from kvtrie.offline.work import Tensors

_FITTED_TOKENS = 16384
_DAMPING = 1e-3
_FIRST_LAYER_BITS = 4
_WIDEST_GROUP = 1024
_BUFFER = 128  # Tokens stay exact until they fill one.

_GRID_SAMPLES = 1 << 15
_GRID_ROUNDS = 30
_GOLDEN_ANGLE = 2.399963
_ROUNDED_AT_ONCE = 1 << 12


class AquaKv(FittedBaseline):
    name = "aqua-kv"
    rows = tuple(Row(f"AQUA-KV, {bits} bits", "AQUA-KV", bits) for bits in (3, 2))

    def __init__(self, runner: Runner, windows: Sequence[list[int]]) -> None:
        require_keys_and_values(runner)
        require_equal_layers(runner)
        super().__init__(runner, windows)
        self._drawn: list[torch.Tensor] = []

    def observe(self, sample: Sample) -> None:
        plain = self.runner.unrotated(sample.rows)[SINKS:]
        self._drawn.append(plain[self.split(len(plain), _FITTED_TOKENS)[0]].to(STORED_DTYPE))

    def fit(self) -> Tensors:
        """Each predictor is fitted on inputs that have been through the quantiser, as a reader's have."""
        drawn, self._drawn = torch.cat(self._drawn), []
        fitted: Tensors = {}

        def solve(name: str, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            gram = product(inputs.T, inputs).double()
            gram.diagonal().add_(_DAMPING * float(gram.diagonal().mean()))
            fitted[name] = torch.linalg.solve(gram, product(inputs.T, targets).double()).float()
            return fitted[name]

        for row in self.rows:
            self._through_layers(drawn.clone(), row.settings, solve)
        return fitted

    def code(self, sample: Sample, rows: Sequence[Row]) -> Iterator[Coded]:
        end = max(len(sample.rows) // _BUFFER * _BUFFER, SINKS)
        for row in rows:
            kv, plain = sample.rows.clone(), self.runner.unrotated(sample.rows)
            size = self._through_layers(plain[SINKS:end], row.settings, lambda name, *_: self.fitted[name])
            kv[SINKS:end] = rotated(self.runner, plain)[SINKS:end]
            yield Coded(kv, size + kv[:SINKS].nbytes + kv[end:].nbytes)

    def _through_layers(
        self, plain: torch.Tensor, bits: int, predictor: Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor]
    ) -> float:
        """Replaces the rows by what a reader gets, and returns their bytes."""
        planes, size = [plain[:, columns] for columns in plane_columns(self.runner)], 0.0
        for index, plane in enumerate(planes if len(plain) else ()):
            target = plane.float()
            expected = torch.zeros_like(target)
            if index >= 2:
                # Keys follow from the keys before. Values follow from the values before, and their own keys.
                known = [x.float() for x in planes[index - 2 : index - 1 + index % 2]]
                inputs = torch.cat([*known, torch.ones_like(target[:, :1])], dim=1)
                expected = product(inputs, predictor(f"{bits}.{index}", inputs, target))
            restored, own_size = higgs(target - expected, bits if index >= 2 else _FIRST_LAYER_BITS)
            plane.copy_(expected + restored)
            size += own_size
        return size


def higgs(rows: torch.Tensor, bits: int) -> tuple[torch.Tensor, float]:
    """Rotates each group of a row, and rounds pairs of its values to a grid that suits a Gaussian."""
    width = rows.shape[1]
    group = next(size for size in range(min(width, _WIDEST_GROUP), 0, -1) if width % size == 0)
    groups, rotation = rows.reshape(-1, group), _rotation(group).to(rows.device)
    scales = groups.square().mean(1, keepdim=True).sqrt().clamp(min=1e-20)
    turned = torch.nn.functional.pad(product(groups / scales, rotation), (0, group % 2))
    grid = _grid(bits).to(rows.device)
    rounded = grid[_nearest(turned.view(-1, 2), grid)].view_as(turned)[:, :group]
    return (linear(rounded, rotation) * scales).view_as(rows), turned.numel() * bits / 8 + HALF_BYTES * len(scales)


@functools.cache
def _rotation(size: int) -> torch.Tensor:
    rotation: torch.Tensor = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(0))).Q
    return rotation


@functools.cache
def _grid(bits: int) -> torch.Tensor:
    """By Lloyd's algorithm, from points that lie as densely as the best grid's do."""
    generator = torch.Generator().manual_seed(0)
    samples, places = torch.randn(_GRID_SAMPLES, 2, generator=generator), torch.arange(4**bits) + 0.5
    grid = torch.view_as_real(torch.polar((-4 * (1 - places / (len(places) + 1)).log()).sqrt(), places * _GOLDEN_ANGLE))
    for _ in range(_GRID_ROUNDS):
        nearest = _nearest(samples, grid)
        grid = grid.index_add(0, nearest, samples) / (1 + nearest.bincount(minlength=len(grid)))[:, None]
    return grid


def _nearest(pairs: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    bias = -grid.square().sum(1) / 2
    return torch.cat([torch.addmm(bias, piece, grid.T).argmax(1) for piece in pairs.split(_ROUNDED_AT_ONCE)])
