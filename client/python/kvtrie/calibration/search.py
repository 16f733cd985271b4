"""Finds the coarsest step that keeps a quality's promise.

It tries steps of one fixed series, and then narrows the gap between the two that enclose the bound. So the result
depends on the scores alone, and not on where the search began.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

_STEPS_AN_OCTAVE = 2
_MOST_TRIALS = 12
_MOST_NARROWINGS = 4

# Just under the bound, so that a step between two others usually passes when it is tried.
_AIM = 0.99

# In places of the series. A step that would be under 2% coarser is not worth a trial.
_LEAST_GAIN = 0.055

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
    """A step that was tried and passed. None if there is none."""
    trials: dict[int, Trial] = {}
    place = round(_STEPS_AN_OCTAVE * math.log2(first_step))
    while len(trials) < _MOST_TRIALS:
        trial = trials[place] = try_step(_step_at(place))
        failed = min((x for x, one in trials.items() if not one.passes), default=math.inf)
        passed = max((x for x, one in trials.items() if one.passes and x < failed), default=-math.inf)
        if failed == passed + 1:
            return _narrow(_Tried(passed, trials[int(passed)]), _Tried(failed, trials[int(failed)]), try_step)
        leap = -math.log2(_bounded(trial.strain)) / _USUAL_EXPONENT
        leap = min(max(leap, -_LONGEST_LEAP), _LONGEST_LEAP)
        place = int(min(max(place + round(_STEPS_AN_OCTAVE * leap), passed + 1), failed - 1))
    return _step_at(passed) if math.isfinite(passed) else None


class _Tried(NamedTuple):
    place: float
    trial: Trial


def _narrow(passed: _Tried, failed: _Tried, try_step: Callable[[float], Trial]) -> float:
    for _ in range(_MOST_NARROWINGS):
        gain = (failed.place - passed.place) * _share_to_aim(passed.trial, failed.trial)
        if gain < _LEAST_GAIN:
            break
        tried = _Tried(passed.place + gain, try_step(_step_at(passed.place + gain)))
        passed, failed = (tried, failed) if tried.trial.passes else (passed, tried)
    return _step_at(passed.place)


def _share_to_aim(passed: Trial, failed: Trial) -> float:
    """The loss on codes follows no power of the step, and nor does NaN, so those are found by halves."""
    if not (failed.keeps_codes and math.isfinite(failed.strain)):
        return 0.5
    return math.log(_AIM / _bounded(passed.strain)) / math.log(failed.strain / _bounded(passed.strain))


def _step_at(place: float) -> float:
    return float(2 ** (place / _STEPS_AN_OCTAVE))


def _bounded(strain: float) -> float:
    """So that it has a logarithm."""
    return min(max(strain, 1e-9), 1e9)
