"""The stages of a calibration, in order. Each saves its result, so that an interrupted run carries on."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from tqdm import tqdm

from kvtrie import _native
from kvtrie.calibration import tuning
from kvtrie.calibration.cases import CaseMaker
from kvtrie.calibration.draft import Draft
from kvtrie.calibration.first_token import fit_first_token
from kvtrie.calibration.fitting import Evidence, fit
from kvtrie.calibration.gathering import Prefills, embed, gather, kept_prefill
from kvtrie.calibration.grouping import Group
from kvtrie.calibration.metric import Metric
from kvtrie.calibration.scoring import Bound, Scorer, Scores
from kvtrie.calibration.search import Trial, estimate_step, find_step, scale_step
from kvtrie.offline.promises import PROMISES
from kvtrie.offline.questions import Quiz
from kvtrie.offline.runner import STORED_DTYPE, Runner, Sample
from kvtrie.offline.turboquant import quantise_rows
from kvtrie.offline.windows import Split, WindowShape, context_of
from kvtrie.offline.work import Tensors, Work

# Taps and deviations need no more windows than this.
TAP_SAMPLES = 12


@dataclass(frozen=True)
class Material:
    """What a model is calibrated on."""

    tokenizer: Any
    shape: WindowShape
    split: Split
    quizzes: Sequence[Quiz] = ()


@dataclass(frozen=True)
class Measured:
    """One quality on the held-out text."""

    step: float
    ratio: float  # Against bfloat16, with every byte of every frame counted.
    scores: dict[str, float]  # For each kind of reading.
    turboquant: dict[str, float]


@torch.no_grad()
def calibrate(
    runner: Runner, names: dict[str, str], groups: Sequence[Group], material: Material, work: Work
) -> tuple[bytes, dict[str, Measured]]:
    """Returns the profile's bytes, and what each quality measured. `names` are the checkpoint's and the model's."""
    shape, split = material.shape, material.split
    maker = CaseMaker(material.tokenizer, shape, runner.recomputes, functools.partial(kept_prefill, runner, work))
    cases = maker.of_windows(tqdm(split.held_out, "Reading held-out text", unit="window"))
    held_out = [case.sample for case in cases]
    prefills = Prefills(runner, shape, split, work)
    draft = Draft(runner.geometry, names, _shared_tensors(runner, groups, material, prefills, held_out, work))
    tapped = enumerate(split.fitting[:TAP_SAMPLES])
    tap_prompts = prompts_of(
        runner, [Sample(tokens, prefills[index][: shape.prefix].cpu()) for index, tokens in tapped]
    )

    context = context_of(runner.model.config.get_text_config(decoder=True))
    cases += maker.of_long_prompts(split.held_out, context) + maker.of_quizzes(material.quizzes)
    trials = _Trials(runner, draft, Scorer(runner, cases), tap_prompts, work)
    code_loss = work.stage("code-loss").json(trials.scorer.original_code_loss)
    bounds = {quality: Bound(trials.of_turboquant(bits), cap, code_loss) for quality, (bits, cap) in PROMISES.items()}
    aimed_at = bounds["high"].divergence
    step, scores = estimate_step(torch.cat(draft.deviations), aimed_at), {}
    draft.tunings = {quality: tuning.untuned(step, draft.deviations) for quality in bounds}
    for quality, bound in bounds.items():
        scores[quality] = trials.settle(quality, scale_step(step, aimed_at, bound.divergence), bound)
        step, aimed_at = draft.tunings[quality].step, bound.divergence
    stages = (tuning.fit_spreads, tuning.fit_tables_and_guard)
    for stage in tqdm(stages, desc="Fitting entropy tables", unit="pass"):
        stage(draft, prompts_of(runner, held_out))

    codec, measured = draft.codec(), {}
    for quality, bound in bounds.items():
        sent = sum(round_trip(runner, codec, quality, sample)[1] for sample in held_out)
        ratio = len(held_out) * shape.prefix * runner.layout.width * STORED_DTYPE.itemsize / sent
        measured[quality] = Measured(draft.tunings[quality].step, ratio, scores[quality], _means(bound.turboquant))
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


def _shared_tensors(
    runner: Runner,
    groups: Sequence[Group],
    material: Material,
    prefills: Prefills,
    held_out: Sequence[Sample],
    work: Work,
) -> Tensors:
    shape, split = material.shape, material.split
    stage = work.stage("statistics")
    moments, sensitivity = gather(runner, material.tokenizer, groups, shape, split, prefills, stage)
    probed = (
        (tokens[: shape.prefix], runner.unrotated(prefills[index][: shape.prefix]))
        for index, tokens in enumerate(split.fitting[: split.probed])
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
        runner.recomputes,
    )
    first_token = fit_first_token(*sensitivity.first_tokens(), moments.row_deviation(), evidence.metric.dims)
    return fit(evidence, work) | first_token


@dataclass(frozen=True)
class _Trials:
    """Scores codecs on the held-out cases, and saves the scores."""

    runner: Runner
    draft: Draft
    scorer: Scorer
    tap_prompts: tuning.Prompts
    work: Work

    def of_turboquant(self, bits: int) -> Scores:
        def distort(sample: Sample) -> torch.Tensor:
            return quantise_rows(self.runner, sample.rows, bits)

        name = f"TurboQuant at {bits} bits"
        scores: Scores = self.work.stage("scores", name).json(lambda: self.scorer(distort, name, recomputes=False))
        return scores

    def settle(self, quality: str, first_step: float, bound: Bound) -> dict[str, float]:
        """Leaves the quality at the coarsest step that keeps its bound, and returns the mean scores there."""
        tried: dict[float, Scores] = {}

        def try_step(step: float) -> Trial:
            scores = tried[step] = self.work.stage("scores", quality, step).json(lambda: self._score(quality, step))
            return Trial(bound.strain(scores), bound.keeps_codes(scores))

        if (step := find_step(first_step, try_step)) is None:
            raise ValueError(f"no step keeps the quality {quality} on this model and text: calibrate on more text")
        self._tune(quality, step)
        return _means(tried[step])

    def _tune(self, quality: str, step: float) -> None:
        self.draft.tunings[quality] = tuning.untuned(step, self.draft.deviations)
        for _ in range(2):
            tuning.fit_taps(self.draft, quality, self.tap_prompts)

    def _score(self, quality: str, step: float) -> Scores:
        self._tune(quality, step)
        codec, name = self.draft.codec(), f"{quality} at step {step:.3g}"
        return self.scorer(lambda x: round_trip(self.runner, codec, quality, x)[0], name, self.runner.recomputes)


def _means(scores: Scores) -> dict[str, float]:
    return {kind: statistics.fmean(values) for kind, values in scores.items()}
