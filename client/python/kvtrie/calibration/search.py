"""Finds the coarsest step that keeps a quality's promise.

It tries only steps of one fixed series, and interpolates between them. So the result depends on the scores alone, and
not on where the search began or happened to stop.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

_STEPS_AN_OCTAVE = 2
_MOST_TRIALS = 12

# The sensitivities predict a half. Errors that agree between heads, and the margin, add to that.
_NATS_PER_SQUARED_ERROR = 1.1

# KL grows about as this power of the step.
_USUAL_EXPONENT = 1.4

# How many octaves of step a trial can leap. KL can lie level, as where a few tokens change their experts.
_LONGEST_LEAP = 2


class Trial(NamedTuple):
    strain: float
    keeps_codes: bool = True

    @property
    def passes(self) -> bool:
        return self.strain <= 1 and self.keeps_codes


def estimate_step(deviation: torch.Tensor, divergence: float) -> float:
    """The step at which rounding and dropping columns of these deviations should cost `divergence` nats."""
    steps = torch.logspace(-6, 1, 281) * float(deviation.max())
    costs = torch.minimum(deviation.cpu().square(), steps[:, None].square() / 12).sum(1) * _NATS_PER_SQUARED_ERROR
    return float(steps[(costs - divergence).abs().argmin()])


def scale_step(step: float, divergence: float, wanted: float) -> float:
    """From a step that was measured to give `divergence`."""
    return float(step * (wanted / divergence) ** (1 / _USUAL_EXPONENT))


def find_step(first_step: float, try_step: Callable[[float], Trial]) -> float | None:
    """A step from one that passed up to the next of the series, which failed. None if none that was tried passes."""
    trials: dict[int, Trial] = {}
    place = round(_STEPS_AN_OCTAVE * math.log2(first_step))
    while len(trials) < _MOST_TRIALS:
        trial = trials[place] = try_step(_step_at(place))
        failed = min((x for x, one in trials.items() if not one.passes), default=math.inf)
        passed = max((x for x, one in trials.items() if one.passes and x < failed), default=-math.inf)
        if failed == passed + 1:
            return _step_at(passed + _share_to_bound(trials[int(passed)], trials[int(failed)]))
        leap = -math.log2(_bounded(trial.strain)) / _USUAL_EXPONENT
        leap = min(max(leap, -_LONGEST_LEAP), _LONGEST_LEAP)
        place = int(min(max(place + round(_STEPS_AN_OCTAVE * leap), passed + 1), failed - 1))
    return _step_at(passed) if math.isfinite(passed) else None


def _share_to_bound(passed: Trial, failed: Trial) -> float:
    """The loss on codes follows no power of the step, so nothing is known between a step that keeps it and one not."""
    if not (failed.keeps_codes and math.isfinite(failed.strain)):
        return 0.0
    return math.log(_bounded(passed.strain)) / math.log(_bounded(passed.strain) / failed.strain)


def _step_at(place: float) -> float:
    return float(2 ** (place / _STEPS_AN_OCTAVE))


def _bounded(strain: float) -> float:
    """So that it has a logarithm."""
    return min(max(strain, 1e-9), 1e9)
