"""Finds the coarsest step that keeps a quality's promise."""

import math
from collections.abc import Callable

import torch

# Within this share of the bound, another trial would save under 4% of the bytes.
_CLOSE_ENOUGH = 0.93
_AIM = 0.97
_USUAL_TRIALS = 4
_MOST_TRIALS = 10

# The sensitivities predict a half. The dead zone, the margin and errors that agree between heads add the rest.
_NATS_PER_SQUARED_ERROR = 0.9

# KL grows about as this power of the step.
_USUAL_EXPONENT = 1.5


def estimate_step(deviation: torch.Tensor, divergence: float) -> float:
    """The step at which rounding and dropping columns of these deviations should cost `divergence` nats."""
    steps = torch.logspace(-6, 1, 281) * float(deviation.max())
    costs = torch.minimum(deviation.cpu().square(), steps[:, None].square() / 12).sum(1) * _NATS_PER_SQUARED_ERROR
    return float(steps[(costs - divergence).abs().argmin()])


def find_step(first_step: float, strain_at: Callable[[float], float]) -> float | None:
    """A step whose strain was measured to be at most 1, or None if none that was tried is."""
    trials: list[tuple[float, float]] = []
    step = first_step
    while len(trials) < _MOST_TRIALS:
        strain = max(strain_at(step), 1e-9)
        trials.append((step, strain))
        passed = [tried for tried, its_strain in trials if its_strain <= 1]
        if _CLOSE_ENOUGH <= strain <= 1 or (0 < len(passed) < len(trials) and len(trials) >= _USUAL_TRIALS):
            break
        exponent = _USUAL_EXPONENT
        if len(trials) > 1 and trials[-2][0] != step:
            exponent = min(max(math.log(strain / trials[-2][1]) / math.log(step / trials[-2][0]), 1), 2)
        step *= min(max((_AIM / strain) ** (1 / exponent), 1 / 3), 3)
    return max(passed, default=None)
