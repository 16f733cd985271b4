"""How much the model's next predictions depend on each head, and on each token."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvtrie.calibration.grouping import Group
from kvtrie.offline.readings import Reading, continuation, quotations
from kvtrie.offline.runner import Runner
from kvtrie.offline.windows import WindowShape

# A few tokens, such as a second attention sink, draw gradients thousands of times the usual. They get finer steps of
# their own, so one counts for at most this many ordinary tokens in the metric that all share.
_HEAVIEST_TOKEN = 10
_ORDINARY_QUANTILE = 0.99

# The share of an error that all tokens have in common. Attention averages noise away, but not that.
_SHARED_ERROR = 0.02

# Quotations move several times as far as running text does, under any codec, and their bound is looser by as much.
_QUOTATIONS_WEIGHT = 0.2

# Keeps a direction that the probes hardly touched from being coded as if it did not matter.
_DAMPING = 0.15


@dataclass(frozen=True)
class Probe:
    """One continuation's gradient on the KV of the first tokens of a window."""

    window: int
    energy: torch.Tensor  # [token, head]: its squared length. Heads are in the order of a row.


class Sensitivity:
    """For each head the matrix G by which an error e in every token costs about e'Ge/2 nats: the Fisher information."""

    def __init__(self, runner: Runner, tokenizer: Any, shape: WindowShape, groups: Sequence[Group]) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._shape = shape
        self._groups = groups
        planes = runner.planes(torch.zeros(0, runner.layout.width, device=runner.model.device))
        self._planes = len(planes)
        # For each plane, [own or shared error, head, dim, dim]. Then each probe's energy.
        self.sums = {f"fisher{index}": (plane.mT @ plane).repeat(2, 1, 1, 1) for index, plane in enumerate(planes)}
        self.sums["first_token"] = torch.zeros(runner.layout.width, device=runner.model.device)

    def add(self, window: int, tokens: Sequence[int], rows: torch.Tensor, rounds: int) -> None:
        """Probes it with `rounds` continuations, and with quotations."""
        generator = random.Random(window)
        self.sums[f"first_row{window}"] = rows[0].to("cpu", copy=True)
        prefix, length = self._shape.prefix, self._shape.continuation
        readings = [(continuation(tokens, self._shape.cut(generator), length), 1.0) for _ in range(rounds)]
        readings.append((quotations(tokens, prefix, length, self._tokenizer, generator), rounds * _QUOTATIONS_WEIGHT))
        for kind, (reading, weight) in enumerate(readings):
            torch.manual_seed(len(readings) * window + kind)
            gradient = self._gradient(reading, tokens, rows) * weight**0.5
            self.sums["first_token"] += gradient[0].square()
            gradient[0] = 0  # It is coded apart.
            planes = self._runner.planes(gradient)
            energy = [self._add_group(group, planes[group.planes]) for group in self._groups]
            self.sums[f"probe{window}.{kind}"] = torch.cat(energy).T.to("cpu", torch.bfloat16).contiguous()

    def probes(self) -> list[Probe]:
        names = sorted(name for name in self.sums if name.startswith("probe"))
        return [Probe(int(name.removeprefix("probe").split(".")[0]), self.sums[name]) for name in names]

    def roots(self) -> list[torch.Tensor]:
        """For each plane, [head, dim, dim] matrices R with RR' = G, so that |eR|^2 is the cost."""
        sums = [self.sums[f"fisher{index}"].double() / len(self.probes()) for index in range(self._planes)]
        fishers = [own + _SHARED_ERROR * shared for own, shared in sums]
        diagonals = [fisher.diagonal(dim1=-2, dim2=-1) for fisher in fishers]
        floor = 1e-6 * float(torch.cat([diagonal.flatten() for diagonal in diagonals]).median()) + 1e-30
        return [
            torch.linalg.cholesky(fisher + torch.diag_embed(_DAMPING * diagonal + floor)).float()
            for fisher, diagonal in zip(fishers, diagonals, strict=True)
        ]

    def first_tokens(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The windows' first rows, and for each of their values the g by which an error e costs g e^2 / 2 nats."""
        rows = [self.sums[name] for name in sorted(self.sums) if name.startswith("first_row")]
        return torch.stack(rows).float(), self.sums["first_token"] / len(self.probes())

    def _gradient(self, reading: Reading, tokens: Sequence[int], rows: torch.Tensor) -> torch.Tensor:
        """With RoPE undone. It passes through the tokens that a reader computes itself."""
        recomputes = self._runner.recomputes
        with torch.enable_grad():
            kv = rows[: reading.loaded(recomputes)].float().requires_grad_()
            predicted = reading.predict(self._runner, tokens, kv, recomputes)
            drawn = torch.multinomial(predicted.detach().exp(), 1)
            (gradient,) = torch.autograd.grad(predicted.gather(1, drawn).sum(), kv)
        return self._runner.unrotated(gradient / len(predicted) ** 0.5)

    def _add_group(self, group: Group, planes: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the energy as [head, token]."""
        energy = torch.cat([plane.square().sum(-1) for plane in planes])
        heft = (energy / _ordinary_mean(energy)).sum(0)
        damping = (_HEAVIEST_TOKEN * _ordinary_mean(heft) / heft).clamp(max=1).sqrt()[:, None]
        for index, plane in enumerate(planes, group.planes.start):
            damped = plane * damping
            together = damped.sum(1, keepdim=True)
            self.sums[f"fisher{index}"] += torch.stack([damped.mT @ damped, together.mT @ together])
        return energy


def _ordinary_mean(values: torch.Tensor) -> torch.Tensor:
    ordinary = values.minimum(values.quantile(_ORDINARY_QUANTILE, dim=-1, keepdim=True))
    return ordinary.mean(-1, keepdim=True).clamp(min=1e-30)
