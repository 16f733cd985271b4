"""The stages of a calibration, in order. Each saves its result, so that an interrupted run carries on."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
from tqdm import tqdm

from kvtrie import _native
from kvtrie.calibration import tuning
from kvtrie.calibration.draft import Draft
from kvtrie.calibration.fitting import Evidence, fit
from kvtrie.calibration.gathering import embed, gather
from kvtrie.calibration.grouping import Group
from kvtrie.calibration.metric import Metric
from kvtrie.calibration.scoring import Bound, Distortion, Scorer
from kvtrie.calibration.search import estimate_step, find_step, scale_step
from kvtrie.offline.promises import PROMISES
from kvtrie.offline.runner import STORED_DTYPE, Runner, Sample
from kvtrie.offline.turboquant import quantise_rows
from kvtrie.offline.windows import Split, WindowShape
from kvtrie.offline.work import Tensors, Work, fingerprint

# Taps and deviations need no more windows than this.
TAP_SAMPLES = 12


@dataclass(frozen=True)
class Measured:
    """One quality on the held-out text."""

    ratio: float  # Against bfloat16, with every byte of every frame counted.
    kl: float
    cut_kl: float
    turboquant_kl: float
    turboquant_cut_kl: float


@torch.no_grad()
def calibrate(
    runner: Runner, checkpoint: str, groups: Sequence[Group], shape: WindowShape, split: Split, work: Work
) -> tuple[bytes, dict[str, Measured]]:
    """Returns the profile's bytes, and what each quality measured."""
    held_out = _samples(runner, shape, split.held_out, work, "held-out")
    tap_samples = _samples(runner, shape, split.fitting[:TAP_SAMPLES], work, "taps")
    tensors = _shared_tensors(runner, groups, shape, split, tap_samples, held_out, work)
    draft = Draft(runner.geometry, checkpoint, tensors)

    scorer = _SavedScores(Scorer(runner, held_out), work)
    bounds = {
        quality: Bound(scorer(functools.partial(_turboquant, runner, bits), f"TurboQuant at {bits} bits"), cap)
        for quality, (bits, cap) in PROMISES.items()
    }
    aimed_at = bounds["high"].divergence
    step, scores = estimate_step(torch.cat(draft.deviations), aimed_at), {}
    draft.tunings = {quality: tuning.untuned(step, draft.deviations) for quality in bounds}
    for quality, bound in bounds.items():
        draft.tunings[quality] = tuning.untuned(scale_step(step, aimed_at, bound.divergence), draft.deviations)
        for _ in range(2):
            tuning.fit_taps(draft, quality, prompts_of(runner, tap_samples))
        scores[quality] = _settle_step(runner, draft, quality, scorer, bound)
        step, aimed_at = draft.tunings[quality].step, bound.divergence
    stages = (tuning.fit_spreads, tuning.fit_tables_and_guard)
    for stage in tqdm(stages, desc="Fitting entropy tables", unit="pass"):
        stage(draft, prompts_of(runner, held_out))

    codec, measured = draft.codec(), {}
    for quality, bound in bounds.items():
        sent = sum(round_trip(runner, codec, quality, sample)[1] for sample in held_out)
        ratio = len(held_out) * shape.prefix * runner.layout.width * STORED_DTYPE.itemsize / sent
        measured[quality] = Measured(ratio, *scores[quality].mean(1).tolist(), *bound.turboquant.mean(1).tolist())
    fitted_tokens = len(split.fitting) * shape.tokens
    draft.notes = {"fitted_tokens": fitted_tokens, "held_out": {k: asdict(v) for k, v in measured.items()}}
    return draft.serialise(), measured


def prompts_of(runner: Runner, samples: Sequence[Sample]) -> tuning.Prompts:
    return [(sample.prefix, runner.layers(sample.rows)) for sample in samples]


def round_trip(runner: Runner, codec: _native.LocalCodec, quality: str, sample: Sample) -> tuple[torch.Tensor, int]:
    """The rows as a reader gets them, and the bytes of their frames."""
    decoded = torch.empty_like(sample.rows)
    trip = codec.round_trip(quality, "predictive", sample.prefix, runner.layers(sample.rows), runner.layers(decoded))
    return decoded, trip.bytes


class _SavedScores:
    def __init__(self, scorer: Scorer, work: Work) -> None:
        self._scorer = scorer
        self._work = work

    def __call__(self, distort: Distortion, name: str, *inputs: object) -> torch.Tensor:
        stage = self._work.stage("scores", name, *inputs)
        return torch.tensor(stage.json(lambda: self._scorer(distort, name).tolist()), dtype=torch.float64)


def _samples(runner: Runner, shape: WindowShape, windows: Sequence[list[int]], work: Work, name: str) -> list[Sample]:
    def prefill() -> Tensors:
        progress = tqdm(windows, f"Reading {name} text", unit="window")
        return {str(index): runner.prefill(tokens[: shape.prefix]).cpu() for index, tokens in enumerate(progress)}

    rows = work.stage(name).tensors(prefill)
    return [Sample(tokens, rows[str(index)]) for index, tokens in enumerate(windows)]


def _shared_tensors(
    runner: Runner,
    groups: Sequence[Group],
    shape: WindowShape,
    split: Split,
    tap_samples: Sequence[Sample],
    held_out: Sequence[Sample],
    work: Work,
) -> Tensors:
    moments, sensitivity = gather(runner, groups, shape, split, work.stage("statistics"))
    # What the network reads of a token is known only now, and the probed windows' KV was too large to keep.
    prefixes = [tokens[: shape.prefix] for tokens in split.fitting[: split.probed]]
    probed = (
        (tokens, runner.unrotated(tap_samples[index].rows if index < len(tap_samples) else runner.prefill(tokens)))
        for index, tokens in enumerate(prefixes)
    )
    evidence = Evidence(
        runner.layout.layers,
        moments,
        Metric(sensitivity.roots()),
        sensitivity.probes(),
        functools.partial(embed, runner),
        runner.model.get_input_embeddings().weight.shape[0],
        probed,
        ((sample.prefix, runner.unrotated(sample.rows)) for sample in held_out[:TAP_SAMPLES]),
    )
    return fit(evidence, work)


def _turboquant(runner: Runner, bits: int, sample: Sample) -> torch.Tensor:
    return quantise_rows(runner, sample.rows, bits)


def _settle_step(runner: Runner, draft: Draft, quality: str, scorer: _SavedScores, bound: Bound) -> torch.Tensor:
    """Leaves the quality at the coarsest step that keeps its bound, and returns the scores there."""
    scores = {}

    def strain_at(step: float) -> float:
        draft.tunings[quality].step = step
        codec = draft.codec()
        taps = fingerprint([group.taps.numpy().tobytes() for group in draft.tunings[quality].groups])
        scores[step] = scorer(
            lambda sample: round_trip(runner, codec, quality, sample)[0], f"{quality} at step {step:.3g}", step, taps
        )
        return bound.strain(scores[step])

    step = find_step(draft.tunings[quality].step, strain_at, bound.turboquant.shape[1])
    if step is None:
        raise ValueError(f"no step keeps the quality {quality} on this model and text: calibrate on more text")
    draft.tunings[quality].step = step
    return scores[step]
