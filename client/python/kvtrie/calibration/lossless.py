"""The integer predictor of `exact`: each plane from its token and from the end of the row before it."""

import math
from collections.abc import Sequence

import torch

from kvtrie import _native
from kvtrie.calibration.moments import Moments
from kvtrie.calibration.rounding import pack, round_for_inputs, scale_of
from kvtrie.calibration.tables import apportion
from kvtrie.calibration.token_predictor import TokenPredictor
from kvtrie.offline.work import Tensors
from kvtrie.transformers.layout import Layer

# A plane is predicted from two layers' worth of values, within these bounds.
_LEAST_CONTEXT = 768
_MOST_CONTEXT = 2048
_CONTEXT_DEVIATION = 20

# A head's unit puts eight deviations at a quarter of the range, which leaves room for a first token.
_USUAL_RANGE = _native.LADDER_MAX_FIXED / 4
_DEVIATIONS = 8

# The tables are Student's t with this many degrees of freedom.
_FREEDOM = 12

_ONE = 2**_native.LADDER_GAIN_BITS


def fit_lossless(moments: Moments, predictor: TokenPredictor, layers: Sequence[Layer]) -> Tensors:
    tensors: Tensors = {}
    contexts: list[int] = []
    shrinks = torch.zeros_like(predictor.mean)  # From a value to its context.
    for index, group in enumerate(moments.groups):
        known = [*group.earlier[-1:], index]
        covariance = torch.cat([torch.cat([moments.row_covariance(a, b) for b in known], dim=1) for a in known])
        origin, column = moments.groups[known[0]].columns.start, group.columns.start
        for layer in (layers[x] for x in group.layers):
            for keys, dim in ((True, layer.key_dim), (False, layer.value_dim)):
                context = min(column - origin, max(_LEAST_CONTEXT, min(2 * layer.width, _MOST_CONTEXT)))
                both = slice(column - context, column + layer.heads * dim)
                local = slice(both.start - origin, both.stop - origin)
                plane = _fit_plane(layer, keys, covariance[local, local], predictor, both, shrinks[both], moments.count)
                tensors |= {f"exact.plane{len(contexts)}.{name}": tensor for name, tensor in plane.items()}
                contexts.append(context)
                column = both.stop

    phases = torch.arange(2**_native.LADDER_PHASE_BITS, dtype=torch.float64) / 2**_native.LADDER_PHASE_BITS
    deviations = 2 ** ((torch.arange(_native.LADDER_TABLES) - _native.LADDER_UNIT_TABLE) / 4)
    distances = (torch.arange(_native.LETTERS) - _native.ZERO_LETTER) / (deviations[:, None].square() + 1 / 6).sqrt()
    weights = (1 + distances.double().square() / (_FREEDOM - 2)) ** (-(_FREEDOM + 1) / 2)
    return tensors | {
        "exact.contexts": torch.tensor(contexts, dtype=torch.int32),
        "exact.sines": ((2 * math.pi * phases).sin() * 2**_native.LADDER_SINE_BITS).round().to(torch.int16),
        "exact.frequencies": torch.stack([apportion(row) for row in weights]).to(torch.int16),
    }


def _fit_plane(
    layer: Layer,
    keys: bool,
    covariance: torch.Tensor,
    predictor: TokenPredictor,
    columns: slice,
    shrinks: torch.Tensor,
    count: int,
) -> Tensors:
    """`columns` are the context's and then the plane's. It fills in the plane's own share of `shrinks`."""
    width = layer.heads * (layer.key_dim if keys else layer.value_dim)
    context = len(covariance) - width
    mean, deviation = predictor.mean[columns][context:], covariance.diagonal()[context:].clamp(min=1e-30).sqrt()
    reach = (mean.abs() + _DEVIATIONS * deviation).view(layer.heads, width // layer.heads)
    farthest = reach.amax(1, keepdim=True) if width else reach  # A latent without RoPE has no second plane.
    exponent = (farthest / _USUAL_RANGE).log2().ceil().expand_as(reach).flatten()
    exponent = exponent.clamp(-_native.LADDER_MAX_UNIT_EXPONENT, _native.LADDER_MAX_UNIT_EXPONENT)
    unit = 2**exponent
    shrink = (_CONTEXT_DEVIATION * unit / deviation * _ONE).round().clamp(1, _ONE - 1)
    shrinks[context:] = shrink / _ONE / unit

    # The joint covariance of the features, the context and the plane, each in its own integers.
    cross = predictor.cross_covariance[:, columns]
    joint = torch.cat([torch.cat([predictor.feature_covariance, cross], 1), torch.cat([cross.T, covariance], 1)])
    scale = torch.cat([torch.ones_like(cross[:, 0]), shrinks[:context], 1 / unit])
    joint = joint.double() * torch.outer(scale, scale)
    known = len(joint) - width
    inputs, targets = joint[:known, :known], joint[:known, known:]
    inputs.diagonal().mul_(1 + 0.1 * known / count).add_(1 / 12)
    solved = torch.linalg.solve(inputs, targets).float()
    gain = (scale_of(solved) * _ONE).ceil().clamp(1, _ONE - 1)
    rounded = round_for_inputs(solved, inputs.float(), gain / _ONE)

    real = rounded.real().double()
    left = (joint.diagonal()[known:] + (real * (inputs @ real - 2 * targets)).sum(0)).clamp(min=1).float()
    frequencies = torch.tensor(layer.rope.frequencies if keys else (), dtype=torch.float64)
    _average_pairs(left.view_as(reach), len(frequencies), layer.rope.neighbours)
    return {
        "weights": pack(rounded.weights),
        "unit": exponent.int(),
        "mean": (mean / unit).round().clamp(-_native.LADDER_MAX_FIXED, _native.LADDER_MAX_FIXED).int(),
        "gain": gain.int(),
        "shrink": shrink.int(),
        "spread": (2 * left.log2()).round().clamp(0, _native.LADDER_SPREADS - 1).to(torch.uint8),
        "turns": (frequencies / (2 * math.pi) * 2**32).round().long().int(),
    }


def _average_pairs(variance: torch.Tensor, pairs: int, neighbours: bool) -> None:
    """RoPE mixes the two errors of a pair."""
    rotated = variance[:, : 2 * pairs].unflatten(1, (pairs, 2) if neighbours else (2, pairs))
    rotated.copy_(rotated.mean(2 if neighbours else 1, keepdim=True))
