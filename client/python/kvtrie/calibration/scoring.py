"""Measures what a change to the KV does to the model's next predictions."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from tqdm import tqdm

from kvtrie.calibration.cases import CODES, CONTINUATIONS, LONG, Case
from kvtrie.offline.runner import Runner, Sample, divergence
from kvtrie.offline.student import student_quantile

Distortion = Callable[[Sample], torch.Tensor]

# For each kind of reading, each case's mean KL divergence. For codes it is their loss, in nats a code.
Scores = dict[str, list[float]]

_CODE_LOSS_TOLERANCE = 1.05

# Two-sided, so a bound holds with 90% confidence.
_CONFIDENCE = 0.8

# As a share of the bound. Long prompts are too dear to score many, so a wider margin would be mostly chance.
_WIDEST_LONG_MARGIN = 0.1


class Scorer:
    def __init__(self, runner: Runner, cases: Sequence[Case]) -> None:
        self._runner = runner
        self._cases = cases

    @functools.cached_property
    def _references(self) -> list[list[torch.Tensor | None]]:
        return [
            [
                None if kind == CODES else reading.predict(self._runner, x.sample.tokens, x.sample.rows).half().cpu()
                for kind, reading in x.readings
            ]
            for x in tqdm(self._cases, desc="Scoring the original KV", unit="prompt")
        ]

    def original_code_loss(self) -> float:
        """Summed over the cases."""
        return sum(
            statistics.fmean(reading.losses(reading.predict(self._runner, x.sample.tokens, x.sample.rows)))
            for x in self._cases
            for kind, reading in x.readings
            if kind == CODES
        )

    def __call__(self, distort: Distortion, name: str, recomputes: bool) -> Scores:
        scores: Scores = defaultdict(list)
        cases = list(zip(self._cases, self._references, strict=True))
        for case, references in tqdm(cases, desc=f"Scoring {name}", unit="prompt"):
            rows = distort(case.sample)
            own: Scores = defaultdict(list)
            for (kind, reading), reference in zip(case.readings, references, strict=True):
                predicted = reading.predict(self._runner, case.sample.tokens, rows, recomputes).cpu()
                own[kind] += (
                    reading.losses(predicted) if reference is None else [divergence(reference.float(), predicted)]
                )
            for kind, values in own.items():
                scores[kind].append(sum(values) / len(values))
        return dict(scores)


@dataclass(frozen=True)
class Bound:
    """What a quality promises: on each kind of reading it does as well as TurboQuant with nothing recomputed."""

    turboquant: Scores
    cap: float  # On the KL of running text.
    original_code_loss: float = 0  # By chance TurboQuant's can be lower, which no step could match.

    def __post_init__(self) -> None:
        if not _are_finite(self.turboquant):
            raise ValueError("the model predicts NaN from its own KV or TurboQuant's, so no quality can be measured")

    @property
    def divergence(self) -> float:
        return min(self.cap, *(statistics.fmean(x) for kind, x in self.turboquant.items() if kind in CONTINUATIONS))

    def strain(self, scores: Scores) -> float:
        """The worst KL as a share of its bound, with a margin for chance. At most 1 keeps the promise."""
        if not _are_finite(scores):
            return math.inf
        strains = []
        for kind in scores.keys() - {CODES}:
            ours, theirs = (torch.tensor(x[kind], dtype=torch.float64) for x in (scores, self.turboquant))
            yardstick = max(float(theirs.mean()), 1e-30)
            share = float(ours.mean()) / yardstick
            margin = _margin(ours - share * theirs) / yardstick
            strains.append(share + (min(margin, _WIDEST_LONG_MARGIN) if kind in LONG else margin))
            if kind in CONTINUATIONS:
                strains.append((float(ours.mean()) + _margin(ours)) / self.cap)
        return max(strains)

    def keeps_codes(self, scores: Scores) -> bool:
        yardstick = max(sum(self.turboquant.get(CODES, ())), self.original_code_loss)
        return sum(scores.get(CODES, ())) <= _CODE_LOSS_TOLERANCE * yardstick


def _are_finite(scores: Scores) -> bool:
    return all(math.isfinite(x) for values in scores.values() for x in values)


def _margin(scores: torch.Tensor) -> float:
    """How far above their mean the true mean may lie."""
    if len(scores) < 2:
        return 0.0
    return student_quantile(len(scores) - 1, _CONFIDENCE) * float(scores.std()) / math.sqrt(len(scores))
