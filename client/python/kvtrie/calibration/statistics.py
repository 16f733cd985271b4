"""Running sums over calibration text. Their size depends on the model alone."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvtrie.calibration.runner import Runner
from kvtrie.calibration.windows import WindowShape
from kvtrie.transformers.layout import Layout

# Wider groups find more redundancy between layers, and cost the decoder in proportion.
_GROUP_WIDTH = 4096

# Attention leans on these so heavily that they would drown every other token's gradient.
_SINK_TOKENS = 4

# Keeps a direction that the probes hardly touched from being coded as if it did not matter.
_DAMPING = 0.02


@dataclass(frozen=True)
class Group:
    layer_end: int
    columns: slice  # Of a row.


def group_layers(layout: Layout) -> list[Group]:
    groups: list[Group] = []
    start = 0
    for index, end in enumerate(itertools.accumulate(layer.width for layer in layout.layers)):
        if groups and end - start <= _GROUP_WIDTH:
            groups.pop()
        elif groups:
            start = groups[-1].columns.stop
        groups.append(Group(index + 1, slice(start, end)))
    return groups


class Sensitivity:
    """For each head the matrix G by which an error e in every token costs about e'Ge/2 nats: the Fisher information."""

    def __init__(self, runner: Runner, shape: WindowShape) -> None:
        self._runner = runner
        self._shape = shape
        empty = torch.zeros(0, runner.layout.width, device=runner.model.device)
        self._sums = [plane.mT @ plane for plane in runner.planes(empty)]
        self._predictions = 0

    def add(self, tokens: Sequence[int], rows: torch.Tensor) -> None:
        prefix, continuation = self._shape.prefix, self._shape.continuation
        # Ordinary text seldom makes a model look anything up, so a second continuation repeats part of the prefix.
        repeated = int(torch.randint(_SINK_TOKENS, prefix - continuation, ()))
        for start in (prefix, repeated):
            with torch.enable_grad():
                kv = rows[:prefix].float().requires_grad_()
                predicted = self._runner.log_probs(kv, tokens[start : start + continuation])
                drawn = torch.multinomial(predicted.detach().exp(), 1)
                (gradient,) = torch.autograd.grad(predicted.gather(1, drawn).sum(), kv)
            planes = self._runner.planes(self._runner.unrotated(gradient)[_SINK_TOKENS:])
            for total, plane in zip(self._sums, planes, strict=True):
                total += plane.mT @ plane
            self._predictions += continuation

    def roots(self) -> list[torch.Tensor]:
        """For each plane, [head, dim, dim] matrices R with RR' = G, so that |eR|^2 is the cost."""
        fishers = [total.double() / self._predictions for total in self._sums]
        diagonals = [fisher.diagonal(dim1=-2, dim2=-1) for fisher in fishers]
        floor = 1e-6 * float(torch.cat([diagonal.flatten() for diagonal in diagonals]).median()) + 1e-30
        return [
            torch.linalg.cholesky(fisher + torch.diag_embed(_DAMPING * diagonal + floor)).float()
            for fisher, diagonal in zip(fishers, diagonals, strict=True)
        ]


class Moments:
    """Means and covariances of un-rotated KV, and of the embeddings of its tokens."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        table = runner.model.get_input_embeddings().weight.float()
        # Models normalise an embedding before they use it.
        self.embeddings: torch.Tensor = torch.nn.functional.rms_norm(table, table.shape[1:], eps=1e-12)
        self.groups = group_layers(runner.layout)
        self.count = 0
        dim, width = table.shape[1], runner.layout.width
        # Sums are taken about the first window's mean. Keys lie far from zero, and float32 would lose their spread.
        self._origin = table.new_zeros(width)
        self._row_sum = table.new_zeros(width)
        self._embedding_sum = table.new_zeros(dim)
        self._gram = table.new_zeros(dim, dim)
        self._cross = table.new_zeros(dim, width)
        self._scatters = [table.new_zeros(2 * [group.columns.stop - group.columns.start]) for group in self.groups]

    def add(self, tokens: Sequence[int], rows: torch.Tensor) -> None:
        plain = self._runner.unrotated(rows)[1:]  # The first token is never predicted.
        if not plain.isfinite().all():
            raise ValueError("the model gave KV that is not finite")
        if self.count == 0:
            self._origin = plain.mean(0)
        plain -= self._origin
        embeddings = self.embeddings[list(tokens[1:])]
        self.count += len(plain)
        self._row_sum += plain.sum(0)
        self._embedding_sum += embeddings.sum(0)
        self._gram.addmm_(embeddings.T, embeddings)
        self._cross.addmm_(embeddings.T, plain)
        for group, scatter in zip(self.groups, self._scatters, strict=True):
            scatter.addmm_(plain[:, group.columns].T, plain[:, group.columns])

    def row_mean(self) -> torch.Tensor:
        mean: torch.Tensor = self._origin + self._row_sum / self.count
        return mean

    def embedding_mean(self) -> torch.Tensor:
        mean: torch.Tensor = self._embedding_sum / self.count
        return mean

    def embedding_covariance(self) -> torch.Tensor:
        return self._covariance(self._gram, self._embedding_sum, self._embedding_sum)

    def cross_covariance(self) -> torch.Tensor:
        return self._covariance(self._cross, self._embedding_sum, self._row_sum)

    def row_covariance(self, group: int) -> torch.Tensor:
        sums = self._row_sum[self.groups[group].columns]
        return self._covariance(self._scatters[group], sums, sums)

    def _covariance(self, products: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return (products - torch.outer(left, right) / self.count) / self.count
