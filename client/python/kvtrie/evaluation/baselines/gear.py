"""GEAR (arXiv 2403.05527): a uniform quantiser, exact outliers, and a low-rank fit to the error that is left."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from kvtrie.evaluation.baselines.base import HALF_BYTES, Baseline, require_keys_and_values
from kvtrie.evaluation.baselines.uniform import quantise_groups, to_half
from kvtrie.evaluation.rows import Coded, Row
from kvtrie.offline.runner import Runner, Sample

_OUTLIER_SHARE = 0.02
_INDEX_BYTES = 2
_RANK = 4
_POWER_ITERATIONS = 3
_BUFFER = 64  # Tokens stay exact until they fill one.


@dataclass(frozen=True)
class _Settings:
    bits: int
    group: int | None  # None makes one group of each key channel, and of each token's values.


class Gear(Baseline):
    name = "gear"
    rows = (Row("GEAR, 4 bits", "GEAR", _Settings(4, None)), Row("GEAR, 2 bits", "GEAR", _Settings(2, 64)))

    def __init__(self, runner: Runner) -> None:
        require_keys_and_values(runner)
        super().__init__(runner)

    def code(self, sample: Sample, rows: Sequence[Row]) -> Iterator[Coded]:
        end = len(sample.rows) // _BUFFER * _BUFFER
        for row in rows:
            kv = sample.rows.clone()
            size = float(kv[end:].nbytes)
            for keys, values in self.runner.layers(kv[:end]) if end else ():
                for plane, axes in ((keys, (0, 2, 1)), (values, (1, 0, 2))):
                    original = plane.float()
                    turned = original.permute(axes)  # Swapping two axes is its own inverse.
                    vectors = turned.flatten(0, 1) if plane is keys else turned.flatten(1)
                    # As in the authors' code, a key channel has as many as a token's values, whatever its length.
                    each_end = int(plane.shape[0] * plane.shape[2] * _OUTLIER_SHARE / 2)
                    restored, coded_size = _quantise_without_outliers(vectors, each_end, row.settings)
                    restored = restored.reshape(turned.shape).permute(axes)
                    left, right = _low_rank(original - restored)
                    plane.copy_(restored + left.float() @ right.float().mT)
                    size += coded_size + left.nbytes + right.nbytes
            yield Coded(kv, size)


def _quantise_without_outliers(vectors: torch.Tensor, each_end: int, settings: _Settings) -> tuple[torch.Tensor, float]:
    vectors, length = vectors.contiguous(), vectors.shape[1]
    each_end = min(each_end, length // 2)
    outliers = torch.cat([vectors.topk(each_end, largest=largest).indices for largest in (False, True)], dim=1)
    tamed = vectors.scatter(1, outliers, vectors.mean(1, keepdim=True).expand(outliers.shape))
    restored, size = quantise_groups(tamed, settings.bits, settings.group or length)
    size += outliers.numel() * (HALF_BYTES + _INDEX_BYTES)
    return restored.scatter(1, outliers, vectors.gather(1, outliers)), size


def _low_rank(errors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two 16-bit factors for each head of [head, token, dim], by power iteration."""
    right = torch.randn(len(errors), errors.shape[2], _RANK, generator=torch.Generator().manual_seed(0)).to(errors)
    for _ in range(_POWER_ITERATIONS):
        right = torch.linalg.qr(errors.mT @ (errors @ right)).Q
    return to_half(errors @ right), to_half(right)
