"""The stages of a calibration, in order."""

import functools
from dataclasses import asdict, dataclass

import torch
from tqdm import tqdm

from kvtrie import _native
from kvtrie.calibration import tuning
from kvtrie.calibration.draft import Draft, GroupDraft, columns_by_level
from kvtrie.calibration.fitting import Metric, TokenPredictor, Transform, fit_basis, fit_predictor
from kvtrie.calibration.runner import STORED_DTYPE, Runner, Sample
from kvtrie.calibration.scoring import Bound, Scorer
from kvtrie.calibration.search import estimate_step, find_step
from kvtrie.calibration.statistics import Moments, Sensitivity
from kvtrie.calibration.turboquant import quantise_rows
from kvtrie.calibration.windows import Split, WindowShape
from kvtrie.transformers.identity import checkpoint_digest

# Each quality's TurboQuant width, and its cap in nats.
PROMISES = {"high": (4, 0.01), "medium": (3, 0.04), "low": (2, 0.15)}

_TAP_SAMPLES = 12

# The step that the search settles on is seldom finer than this share of the first estimate.
_STEP_HEADROOM = 0.4


@dataclass(frozen=True)
class Measured:
    """One quality on the held-out text."""

    ratio: float  # Against bfloat16, with every byte of every frame counted.
    kl: float
    cut_kl: float
    turboquant_kl: float
    turboquant_cut_kl: float


@dataclass(frozen=True)
class Gathered:
    moments: Moments
    roots: list[torch.Tensor]
    tap_samples: list[Sample]
    held_out: list[Sample]


@torch.no_grad()
def calibrate(runner: Runner, shape: WindowShape, split: Split) -> tuple[bytes, dict[str, Measured]]:
    """Returns the profile's bytes, and what each quality measured."""
    gathered = gather(runner, shape, split)
    scorer = Scorer(runner, gathered.held_out)
    bounds = {
        quality: Bound(scorer(functools.partial(_turboquant, runner, bits), f"TurboQuant at {bits} bits"), cap)
        for quality, (bits, cap) in PROMISES.items()
    }
    draft = fit(runner, gathered, bounds)
    scores = {quality: _settle_step(draft, quality, scorer, bound) for quality, bound in bounds.items()}
    for stage in tqdm((tuning.fit_spreads, tuning.fit_tables), desc="Fitting entropy tables", unit="pass"):
        stage(draft, gathered.held_out)

    codec, measured = draft.codec(), {}
    for quality, bound in bounds.items():
        sent = sum(round_trip(runner, codec, quality, sample)[1] for sample in gathered.held_out)
        ratio = len(gathered.held_out) * shape.prefix * runner.layout.width * STORED_DTYPE.itemsize / sent
        measured[quality] = Measured(ratio, *scores[quality].mean(1).tolist(), *bound.turboquant.mean(1).tolist())
    draft.notes = {"fitted_tokens": gathered.moments.count, "held_out": {k: asdict(v) for k, v in measured.items()}}
    return draft.serialise(), measured


def gather(runner: Runner, shape: WindowShape, split: Split) -> Gathered:
    moments, sensitivity = Moments(runner), Sensitivity(runner, shape)
    tap_samples: list[Sample] = []
    held_out: list[Sample] = []
    with tqdm(total=len(split.fitting) + len(split.held_out), desc="Gathering statistics", unit="window") as progress:
        for index, tokens in enumerate(split.fitting):
            rows = runner.prefill(tokens)
            moments.add(tokens, rows)
            if index < split.probed:
                sensitivity.add(tokens, rows)
            if index < min(split.probed, _TAP_SAMPLES):
                tap_samples.append(Sample(tokens, rows[: shape.prefix].cpu()))
            progress.update()
        for tokens in split.held_out:
            held_out.append(Sample(tokens, runner.prefill(tokens[: shape.prefix]).cpu()))
            progress.update()
    return Gathered(moments, sensitivity.roots(), tap_samples, held_out)


def fit(runner: Runner, gathered: Gathered, bounds: dict[str, Bound]) -> Draft:
    """A draft with its matrices and taps, at estimated steps."""
    moments = gathered.moments
    predictor = fit_predictor(moments, Metric(gathered.roots))
    bases, first_plane = [], 0
    for index, group in enumerate(tqdm(moments.groups, desc="Fitting transforms", unit="group")):
        bases.append(fit_basis(moments, index, predictor, Metric(gathered.roots[first_plane : 2 * group.layer_end])))
        first_plane = 2 * group.layer_end

    # On the text that a basis was fitted to, its weak directions look weaker than they are.
    squares = [basis.analysis.new_zeros(basis.analysis.shape[1]) for basis in bases]
    for sample in gathered.held_out[:_TAP_SAMPLES]:
        residuals = _residuals(runner, predictor, sample)
        for total, group, basis in zip(squares, moments.groups, bases, strict=True):
            total += (residuals[:, group.columns] @ basis.analysis).square().mean(0)
    deviations = [(total / len(gathered.held_out[:_TAP_SAMPLES])).sqrt() for total in squares]

    steps = {
        quality: estimate_step(torch.cat(deviations), min(float(bound.turboquant.mean()), bound.cap))
        for quality, bound in bounds.items()
    }
    groups = []
    for group, basis, deviation in zip(moments.groups, bases, deviations, strict=True):
        columns = max(columns_by_level(deviation, _STEP_HEADROOM * min(steps.values())))
        groups.append(GroupDraft(group, Transform.round(basis, columns), deviation))
    tunings = {quality: tuning.untuned(step, groups) for quality, step in steps.items()}
    draft = Draft(runner, checkpoint_digest(runner.model), predictor, groups, tunings)
    for _ in tqdm(range(2), desc="Fitting taps", unit="pass"):
        tuning.fit_taps(draft, gathered.tap_samples)
    return draft


def round_trip(runner: Runner, codec: _native.LocalCodec, quality: str, sample: Sample) -> tuple[torch.Tensor, int]:
    """The rows as a reader gets them, and the bytes of their frames."""
    decoded = torch.empty_like(sample.rows)
    return decoded, codec.round_trip(quality, sample.prefix, runner.layers(sample.rows), runner.layers(decoded))


def _turboquant(runner: Runner, bits: int, sample: Sample) -> torch.Tensor:
    return quantise_rows(runner, sample.rows, bits)


def _residuals(runner: Runner, predictor: TokenPredictor, sample: Sample) -> torch.Tensor:
    return (runner.unrotated(sample.rows.to(predictor.mean.device)) - predictor.predict(sample.prefix))[1:]


def _settle_step(draft: Draft, quality: str, scorer: Scorer, bound: Bound) -> torch.Tensor:
    """Leaves the quality at the coarsest step that keeps its bound, and returns the scores there."""
    scores = {}

    def strain_at(step: float) -> float:
        draft.tunings[quality].step = step
        codec = draft.codec()
        scores[step] = scorer(
            lambda sample: round_trip(draft.runner, codec, quality, sample)[0], f"{quality} at step {step:.3g}"
        )
        return bound.strain(scores[step])

    step = find_step(draft.tunings[quality].step, strain_at, bound.turboquant.shape[1])
    if step is None:
        raise ValueError(f"no step keeps the quality {quality} on this model and text: calibrate on more text")
    draft.tunings[quality].step = step
    return scores[step]
