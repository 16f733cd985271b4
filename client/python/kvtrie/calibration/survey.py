"""Turns the probes into examples for the importance network, and the trained network into tensors."""

from collections.abc import Sequence

import torch

from kvtrie.calibration.importance import Examples, train
from kvtrie.calibration.metric import Metric
from kvtrie.calibration.moments import Moments
from kvtrie.calibration.rounding import round_for_inputs, round_nearest
from kvtrie.calibration.sensitivity import Probe
from kvtrie.calibration.token_predictor import TokenPredictor
from kvtrie.offline.work import Tensors


def survey_of(residual: torch.Tensor, group: Tensors) -> torch.Tensor:
    """What the encoder sees of each token in one group."""
    energy = (residual * group["input_scale"].to(residual)).square().mean(1, keepdim=True).clamp(min=1e-24)
    return torch.cat([residual @ group["draft.surveyed"].to(residual), energy.log2() / 2], dim=1).to("cpu", torch.half)


def costs_of(probe: Probe, metric: Metric, groups: Sequence[Tensors], prefix: int) -> torch.Tensor:
    """[token, group]: what an error costs, as a share of its cost under the metric."""
    usual = torch.cat([block.square().sum((1, 2)) for block in metric.blocks]).cpu() / prefix
    shares = [group["draft.error_share"].cpu() for group in groups]
    by_group = (probe.energy.float() / usual.clamp(min=1e-36)).split([len(share) for share in shares], dim=1)
    return torch.stack([energy @ share for energy, share in zip(by_group, shares, strict=True)], dim=1)


def examples_of(
    probes: Sequence[Probe], costs: Sequence[torch.Tensor], features: torch.Tensor, surveys: Sequence[torch.Tensor]
) -> Examples:
    positions = [torch.arange(1, len(cost)) for cost in costs]
    return Examples(
        window=torch.cat([torch.full_like(x, probe.window) for x, probe in zip(positions, probes, strict=True)]),
        position=torch.cat(positions),
        distance=torch.cat([len(position) - position for position in positions]),
        costs=torch.cat([cost[1:] for cost in costs]),
        features=features,
        surveys=surveys,
    )


def fit_importance(
    examples: Examples,
    moments: Moments,
    predictor: TokenPredictor,
    groups: dict[int, Tensors],
    name: str,
    recomputes: bool,
) -> Tensors:
    """For the span `name`, which holds these groups."""
    network = train(examples, recomputes)
    tensors = round_nearest(network.tokens).tensors(f"{name}.token_importance")
    tensors[f"{name}.position_importance"] = network.position
    for (index, group), own in zip(groups.items(), network.groups, strict=True):
        covariance = predictor.residual_covariance(moments, index, index)
        scale = group["input_scale"].to(covariance)
        columns = torch.cat([group["draft.surveyed"].cpu() @ own.columns, group["draft.probes"].cpu()], dim=1)
        survey = round_for_inputs(columns.to(scale) / scale[:, None], covariance * torch.outer(scale, scale))
        tensors |= survey.tensors(f"group{index}.survey")
        for field in ("energy", "bias", "output", "offsets", "by_distance"):
            tensors[f"group{index}.importance_{field}"] = getattr(own, field)
    return tensors
