"""Fits a quality's taps, spreads, entropy tables and guard to what the real encoder sees."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kvtrie import _native
from kvtrie.calibration.draft import LEVEL_STEPS, Draft, GroupTuning, Tuning
from kvtrie.calibration.tables import frequencies_of
from kvtrie.transformers.layout import LayerTensors

Prompts = Sequence[tuple[list[int], LayerTensors]]

# The taps' ridge, in squared steps.
_TAP_RIDGE = 20

# The guard passes frames up to a factor above this quantile of held-out text's error. The step was found with the guard
# off, so refining text of the same kind is waste. Other kinds of text begin at about 1.3.
_USUAL_FRAMES = 0.95
_TOLERANCE = 1.2
_LEAST_EXCESS = 1.1  # For that quantile, as a factor on the mean error.

# A level's usual error is measured if its tokens cost this share of all.
_WELL_SEEN = 0.002

_UNGUARDED = 1e30


def untuned(step: float, deviations: Sequence[torch.Tensor]) -> Tuning:
    """Good enough to code with, and with the guard off. Spreads and tables affect size alone."""
    tap_rows = _native.MATCH_LENGTHS * _native.CONTEXTS
    groups = [
        GroupTuning(torch.zeros(tap_rows, len(x), dtype=torch.int8), _spread_of(x / step), LEVEL_STEPS * 0 + _UNGUARDED)
        for x in deviations
    ]
    return Tuning(step, groups, frequencies_of(torch.zeros(_native.TABLES, _native.LETTERS)))


def tally(codec: _native.LocalCodec, quality: str, prompts: Prompts) -> list[_native.Tally]:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return list(threads.map(lambda prompt: codec.tally(quality, *prompt), prompts))


def fit_taps(draft: Draft, quality: str, prompts: Prompts) -> None:
    """Least squares for each column and length of match. The contexts depend on the taps, so it pays to fit twice."""
    contexts, tallies = _native.CONTEXTS, tally(draft.codec(), quality, prompts)
    for index, group in enumerate(draft.tunings[quality].groups):
        products = _total(x.groups[index].products for x in tallies)
        products = products.view(_native.MATCH_LENGTHS, contexts, contexts + 1, -1)
        gram, cross = products.permute(0, 3, 1, 2).split(contexts, dim=-1)
        solved = torch.linalg.solve(gram + _TAP_RIDGE * torch.eye(contexts), cross)[..., 0]
        group.taps.copy_((solved.mT.flatten(0, 1) * 2**_native.TAP_BITS).round().clamp(-128, 127))


def fit_spreads(draft: Draft, prompts: Prompts) -> None:
    """It also notes each level's usual error, so that the next pass can measure frames against that."""
    codec = draft.codec()
    for quality, tuning in draft.tunings.items():
        tallies = tally(codec, quality, prompts)
        for index, (group, deviation) in enumerate(zip(tuning.groups, draft.deviations, strict=True)):
            own = [x.groups[index] for x in tallies]
            # A column that few tokens send stays near its deviation before any guess.
            squares = _total(x.squares for x in own) + 10 * (deviation / tuning.step).square()
            group.spread = _spread_of((squares / (_total(x.sent for x in own) + 10)).sqrt())
            group.allowed_error = _usual_errors(_total(x.costs for x in own), _total(x.errors for x in own))


def fit_tables_and_guard(draft: Draft, prompts: Prompts) -> None:
    codec = draft.codec()
    for quality, tuning in draft.tunings.items():
        tallies = tally(codec, quality, prompts)
        tuning.frequencies = frequencies_of(_total(x.letters for x in tallies).view(_native.TABLES, _native.LETTERS))
        excesses = torch.cat([torch.from_numpy(x.excesses) for x in tallies])
        for group in tuning.groups:
            group.allowed_error *= _TOLERANCE * max(float(excesses.quantile(_USUAL_FRAMES)), _LEAST_EXCESS)


def _usual_errors(costs: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
    """A level that was seldom seen follows from the nearest other, as error grows about as fast as the step."""
    seen = (costs >= _WELL_SEEN * costs.sum()).nonzero()[:, 0]
    nearest = seen[(torch.arange(len(costs))[:, None] - seen).abs().argmin(1)]
    return (errors / costs.clamp(min=1e-30))[nearest].float() * LEVEL_STEPS / LEVEL_STEPS[nearest]


def _total(arrays: Iterable[Any]) -> torch.Tensor:
    return torch.from_numpy(sum(arrays))


def _spread_of(deviation_in_steps: torch.Tensor) -> torch.Tensor:
    spread = 4 * deviation_in_steps.log2() + _native.UNIT_SPREAD
    return spread.round().clamp(0, _native.SPREADS - 1).to(torch.uint8)
