"""Each group's basis, and its prediction from the groups before it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kvtrie import _native
from kvtrie.calibration.metric import Metric
from kvtrie.calibration.moments import Moments
from kvtrie.calibration.rounding import SevenBit, pack, round_for_inputs, round_nearest, round_with_refinement
from kvtrie.calibration.token_predictor import TokenPredictor
from kvtrie.offline.products import product
from kvtrie.offline.work import Tensors

# Later groups are predicted from this many columns, each as a byte of this deviation.
_CHAINED_COLUMNS = 512
_CHAINED_DEVIATION = 24

# What quantising adds to those columns, as a share of the weakest one's variance.
_CHAINED_NOISE = 0.15

# A basis that ignored what the chain predicts would drop it too. This share of it counts.
_PREDICTED_SHARE = 0.3

# The scales of the weights suit this share of a group's width. The weakest columns would only coarsen them.
_LIKELY_SHARE = 0.5

# The noise of rounding a residual to the integers that the encoder multiplies, as a share of its energy.
_INPUT_NOISE = 1 / (12 * _native.RESIDUAL_RMS**2)

# The importance of a token is read from this many columns of each group.
_SURVEYED_COLUMNS = 96


@dataclass(frozen=True)
class _Chained:
    """The leading columns of a group, as later ones see them."""

    analysis: torch.Tensor  # [row, column]
    noise: torch.Tensor  # [column]: as a variance.


def fit_transforms(moments: Moments, predictor: TokenPredictor, metric: Metric) -> Iterator[Tensors]:
    """For each group its tensors in the profile, and under "draft." those that only later stages need."""
    chained: list[_Chained] = []
    for index, group in enumerate(moments.groups):
        own_metric = metric.of(group)
        covariance = predictor.residual_covariance(moments, index, index)
        inputs, cross = _chain_moments(moments, predictor, index, chained)
        regression = torch.linalg.solve(inputs.double(), cross.double()).float()
        weighed = own_metric(own_metric(covariance - (1 - _PREDICTED_SHARE) * product(cross.T, regression)).T)
        directions = torch.linalg.eigh(weighed / weighed.diagonal().max())[1].flip(1).T
        directions = torch.nn.functional.pad(directions, (0, 0, 0, -len(directions) % _native.LANES))
        every_column = own_metric.transposed()(directions).T
        analysis = every_column[:, : _native.MAX_COLUMNS]
        variance = (product(covariance, analysis) * analysis).sum(0)
        variance = variance.clamp(min=1e-10 * float(variance.max()))

        gain = _CHAINED_DEVIATION / variance[:_CHAINED_COLUMNS].sqrt()
        noise = _CHAINED_NOISE * variance[len(gain) - 1] * gain.square()
        chained.append(_Chained(analysis[:, : len(gain)] * gain, noise))
        chain = regression @ analysis
        rounded_chain = round_nearest(chain) if len(chain) else SevenBit(chain.to(torch.int8), variance * 0)

        synthesis = own_metric.inverse()(directions[: _native.MAX_COLUMNS])
        signs = torch.randint(2, (len(directions),), generator=torch.Generator().manual_seed(index)) * 2 - 1
        likely = directions[: max(1, round(_LIKELY_SHARE * group.width))]
        yield _round(analysis, synthesis, covariance, variance, own_metric) | {
            "columns": torch.tensor([len(variance), len(gain)], dtype=torch.int32),
            "mean": predictor.mean[group.columns],
            **SevenBit(predictor.matrix.weights[:, group.columns], predictor.matrix.scale[group.columns]).tensors(
                "predictor"
            ),
            "chain": pack(rounded_chain.weights),
            "draft.chain_scale": rounded_chain.scale,
            "draft.chain_gain": gain,
            "draft.analysis": analysis.to(torch.bfloat16),
            "draft.surveyed": analysis[:, :_SURVEYED_COLUMNS] / variance[:_SURVEYED_COLUMNS].sqrt(),
            "draft.probes": (every_column * signs.to(gain)).unflatten(1, (-1, _native.LANES)).sum(-1),
            "draft.error_share": own_metric.sum_by_head(likely.square().mean(0)),
        }


def _chain_moments(
    moments: Moments, predictor: TokenPredictor, index: int, chained: list[_Chained]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The covariance of the chain's inputs, with a ridge, and theirs with the group's residual."""
    earlier, width = moments.groups[index].earlier, moments.groups[index].width
    if not earlier:
        return predictor.mean.new_zeros(0, 0), predictor.mean.new_zeros(0, width)

    def with_group(other: int) -> torch.Tensor:
        covariances = ((chained[x].analysis.T, predictor.residual_covariance(moments, x, other)) for x in earlier)
        return torch.cat([product(*pair) for pair in covariances])

    inputs = torch.cat([with_group(other) @ chained[other].analysis for other in earlier], dim=1)
    against_overfitting = _CHAINED_DEVIATION**2 * (len(inputs) / moments.count + 1e-4)
    inputs.diagonal().add_(torch.cat([chained[other].noise for other in earlier]) + against_overfitting)
    return inputs, with_group(index)


def _round(
    analysis: torch.Tensor, synthesis: torch.Tensor, covariance: torch.Tensor, variance: torch.Tensor, metric: Metric
) -> Tensors:
    likely = min(len(variance), max(_native.LANES, round(_LIKELY_SHARE * len(covariance))))
    # The encoder rounds both the residuals and these weights. The least error is left when each column of a row is
    # scaled to stand as high among the residuals as it does among the weights.
    norms, deviation = analysis[:, :likely].norm(dim=1), covariance.diagonal().clamp(min=0).sqrt()
    input_scale = ((norms + 1e-4 * norms.mean()) / (deviation + 1e-2 * deviation.mean())).sqrt()
    scaled, covariance = analysis / input_scale[:, None], covariance * torch.outer(input_scale, input_scale)
    forward, backward = round_for_inputs(scaled, covariance), round_with_refinement(synthesis, likely)

    forward_error = (forward.real() - scaled)[:, :likely]
    refinement, rows = backward.real().split([_native.REFINED_COLUMNS, len(synthesis)])
    rows[: len(refinement)] += refinement / 2**_native.REFINEMENT_BITS
    forward_noise = (product(covariance, forward_error) * forward_error).sum()
    forward_noise += _INPUT_NOISE * covariance.diagonal().mean() * scaled[:, :likely].square().sum()
    # Rows past the likely ones are clipped, so each probe's columns have their own.
    backward_noise = (variance * metric(rows - synthesis).square().sum(1)).view(-1, _native.LANES).sum(1)
    noise = forward_noise / variance.sum() + backward_noise / variance.view(-1, _native.LANES).sum(1)
    return {
        "input_scale": input_scale,
        "rounding_noise": torch.nn.functional.pad(noise, (0, math.ceil(len(scaled) / _native.LANES) - len(noise))),
        **forward.tensors("analysis"),
        **backward.tensors("synthesis"),
    }
