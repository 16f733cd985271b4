"""From the gathered statistics to the tensors that all qualities share."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from tqdm import tqdm

from kvtrie.calibration import survey
from kvtrie.calibration.draft import describe
from kvtrie.calibration.grouping import spans_of
from kvtrie.calibration.lossless import fit_lossless
from kvtrie.calibration.metric import Metric
from kvtrie.calibration.moments import Moments
from kvtrie.calibration.sensitivity import Probe
from kvtrie.calibration.token_predictor import TokenPredictor, fit_predictor, fit_signatures
from kvtrie.calibration.transforms import fit_transforms
from kvtrie.offline.products import product
from kvtrie.offline.work import Tensors, Work
from kvtrie.transformers.layout import Layer

# A prefix's token ids, and its KV with RoPE undone.
Plain = tuple[Sequence[int], torch.Tensor]


@dataclass(frozen=True)
class Evidence:
    layers: Sequence[Layer]
    moments: Moments
    metric: Metric
    probes: Sequence[Probe]
    embed: Callable[[torch.Tensor], torch.Tensor]
    vocabulary: int
    probed: Iterable[Plain]  # In the order of the probes' windows. It is not read if its stage was saved.
    held_out: Iterable[Plain]
    recomputes: bool  # Readers compute the last tokens of their prompts.


def fit(evidence: Evidence, work: Work) -> Tensors:
    moments = evidence.moments
    fitted = work.stage("predictor").tensors(
        lambda: fit_predictor(moments, evidence.metric, evidence.embed, evidence.vocabulary).tensors()
    )
    predictor = TokenPredictor.of(fitted, moments.row_mean().device)
    tensors = work.stage("transforms").tensors(functools.partial(_transforms, evidence, predictor))
    groups = [_under(tensors, f"group{index}.") for index in range(len(moments.groups))]
    surveys = work.stage("surveys").tensors(functools.partial(_surveys, evidence, predictor, groups))
    tensors |= work.stage("importance").tensors(functools.partial(_importance, evidence, predictor, groups, surveys))
    tensors |= work.stage("lossless").tensors(functools.partial(fit_lossless, moments, predictor, evidence.layers))
    tensors |= describe(evidence.layers, moments.groups) | {"token_features": predictor.features}
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def _under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _residuals(evidence: Evidence, predictor: TokenPredictor, plain: Plain) -> list[torch.Tensor]:
    tokens, rows = plain
    residual = rows.to(predictor.mean.device) - predictor.predict(tokens)
    return [residual[:, group.columns] for group in evidence.moments.groups]


def _transforms(evidence: Evidence, predictor: TokenPredictor) -> Tensors:
    moments = evidence.moments
    fitted = fit_transforms(moments, predictor, evidence.metric)
    groups = list(tqdm(fitted, "Fitting transforms", len(moments.groups), unit="group"))

    # On the text that a basis was fitted to, its weak directions look weaker than they are.
    analyses = [group.pop("draft.analysis") for group in groups]
    squares = [
        [product(x[1:], analysis.float()).square().mean(0) for x, analysis in zip(residuals, analyses, strict=True)]
        for residuals in (_residuals(evidence, predictor, plain) for plain in evidence.held_out)
    ]
    tensors: Tensors = {}
    for index, (group, own) in enumerate(zip(groups, zip(*squares, strict=True), strict=True)):
        group["draft.deviation"] = torch.stack(own).mean(0).sqrt()
        tensors |= {f"group{index}.{name}": tensor for name, tensor in group.items()}
    for index, span in enumerate(spans_of(moments.groups)):
        signatures = fit_signatures(moments, span.start, predictor, groups[span.start]["input_scale"])
        tensors |= {f"span{index}.{name}": tensor for name, tensor in signatures.items()}
    return tensors


def _surveys(evidence: Evidence, predictor: TokenPredictor, groups: Sequence[Tensors]) -> Tensors:
    windows = []
    total = len({probe.window for probe in evidence.probes})
    for plain in tqdm(evidence.probed, "Surveying tokens", total, unit="window"):
        by_group = map(survey.survey_of, _residuals(evidence, predictor, plain), groups)
        windows.append([predictor.features[list(plain[0])].cpu(), *by_group])
    names = ["features", *(f"group{index}" for index in range(len(groups)))]
    return {name: torch.stack(own) for name, own in zip(names, zip(*windows, strict=True), strict=True)}


def _importance(evidence: Evidence, predictor: TokenPredictor, groups: Sequence[Tensors], surveys: Tensors) -> Tensors:
    prefix = surveys["features"].shape[1]
    costs = [survey.costs_of(probe, evidence.metric, groups, prefix) for probe in evidence.probes]
    tensors: Tensors = {}
    for index, span in enumerate(tqdm(spans_of(evidence.moments.groups), "Learning importance", unit="span")):
        examples = survey.examples_of(
            evidence.probes,
            [cost[:, span.start : span.stop] for cost in costs],
            surveys["features"],
            [surveys[f"group{group}"] for group in span],
        )
        own = {group: groups[group] for group in span}
        tensors |= survey.fit_importance(
            examples, evidence.moments, predictor, own, f"span{index}", evidence.recomputes
        )
    return tensors
