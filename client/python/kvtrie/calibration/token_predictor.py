"""What a token's id says about its KV, and what its KV says about its id."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kvtrie import _native
from kvtrie.calibration.metric import Metric
from kvtrie.calibration.moments import Moments
from kvtrie.calibration.rounding import MAX_WEIGHT, SevenBit, pack, round_for_inputs, round_nearest
from kvtrie.offline.products import linear, product
from kvtrie.offline.work import Tensors

_FEATURES = 512

# The ridges, as counts of tokens that say nothing: of the embedding, and of a frequent token's own row.
_RIDGE_TOKENS = 300
_OWN_RIDGE_TOKENS = 6

_EMBEDDED_AT_ONCE = 4096

# As a share of each value's variance. It keeps a signature from resting on directions that rounding would swamp.
_SIGNATURE_NOISE = 0.02

# A signature counts this many units for each of a token's.
_SIGNATURE_GAIN = 2


@dataclass(frozen=True)
class TokenPredictor:
    """A token's expected row is mean + features[token] @ matrix."""

    features: torch.Tensor
    matrix: SevenBit
    mean: torch.Tensor
    feature_covariance: torch.Tensor
    cross_covariance: torch.Tensor  # [feature, row]

    def tensors(self) -> Tensors:
        return {name: x for name, x in (vars(self) | vars(self.matrix)).items() if isinstance(x, torch.Tensor)}

    @classmethod
    def of(cls, tensors: Tensors, device: torch.device) -> "TokenPredictor":
        fields = {name: tensor.to(device) for name, tensor in tensors.items()}
        matrix = SevenBit(fields.pop("weights"), fields.pop("scale"))
        return cls(matrix=matrix, **fields)

    def predict(self, tokens: Sequence[int]) -> torch.Tensor:
        return self.mean + product(self.features[list(tokens)].float(), self.matrix.real())

    def residual_covariance(self, moments: Moments, first: int, second: int) -> torch.Tensor:
        """Between what it leaves of two groups."""
        left, right = (moments.groups[group].columns for group in (first, second))
        matrix = self.matrix.real()
        left_over = self.cross_covariance[:, right] - self.feature_covariance @ matrix[:, right]
        explained = product(matrix[:, left].T, left_over) + product(self.cross_covariance[:, left].T, matrix[:, right])
        return moments.row_covariance(first, second) - explained


def fit_predictor(
    moments: Moments, metric: Metric, embed: Callable[[torch.Tensor], torch.Tensor], vocabulary: int
) -> TokenPredictor:
    """A regression on the token's description, cut down to the directions that matter most under `metric`."""
    covariance = moments.description_covariance()
    ridge = torch.full_like(covariance[0], _RIDGE_TOKENS)
    ridge[len(ridge) - len(moments.frequent) :] = _OWN_RIDGE_TOKENS
    root = torch.linalg.cholesky(covariance.double() + ridge.diag() / moments.count)
    whitening = torch.linalg.solve_triangular(root, torch.eye(len(root)).to(root), upper=False).T.float()
    explained = torch.zeros_like(covariance)
    for group in moments.groups:
        weighed = metric.of(group)(product(whitening.T, moments.cross_covariance(group)))
        explained += linear(weighed, weighed)
    strengths, directions = torch.linalg.eigh(explained / explained.diagonal().max().clamp(min=1e-30))
    strengths, directions = strengths.flip(0)[:_FEATURES], directions.flip(1)[:, :_FEATURES]

    # Features and matrix are both rounded, so they share the range of the directions' strengths between them.
    balance = (strengths / strengths[0]).clamp(min=1e-8) ** 0.25
    to_features = whitening @ directions * balance
    chunks = torch.arange(vocabulary).split(_EMBEDDED_AT_ONCE)
    descriptions = (torch.cat([embed(chunk), moments.marks(chunk)], 1) for chunk in chunks)
    features = torch.cat([product(x - moments.description_mean(), to_features) for x in descriptions])
    gain = torch.iinfo(torch.int8).max / features.abs().max()
    to_features *= gain
    cross = torch.cat([to_features.T @ moments.cross_covariance(group) for group in moments.groups], dim=1)
    return TokenPredictor(
        (features * gain).round().to(torch.int8),
        round_nearest(cross / (balance[:, None] * gain).square()),
        moments.row_mean(),
        to_features.T @ covariance @ to_features + torch.eye(len(balance), device=gain.device) / 12,
        cross,
    )


def fit_signatures(moments: Moments, group: int, predictor: TokenPredictor, input_scale: torch.Tensor) -> Tensors:
    """Directions of a group's rows in which tokens lie furthest apart, against what their contexts add."""
    scales = torch.outer(input_scale, input_scale)
    covariance = moments.row_covariance(group, group) * scales
    noise = predictor.residual_covariance(moments, group, group) * scales
    noise.diagonal().add_(_SIGNATURE_NOISE * (covariance.diagonal() + 1e-3 * covariance.diagonal().mean()))
    root = torch.linalg.cholesky(noise.double())
    expected = predictor.matrix.real()[:, moments.groups[group].columns] * input_scale
    whitened = torch.linalg.solve_triangular(root, expected.T.double(), upper=False)
    spread = whitened @ torch.linalg.cholesky(predictor.feature_covariance.double())
    directions = torch.linalg.svd(spread, full_matrices=False).U[:, : _native.SIGNATURE_UNITS]
    signature = torch.linalg.solve_triangular(root.T, directions, upper=True).float()
    signature = torch.nn.functional.pad(signature, (0, _native.SIGNATURE_UNITS - signature.shape[1]))

    of_tokens = predictor.features.float() @ (expected @ signature)
    gain = MAX_WEIGHT / of_tokens.abs().amax(1).quantile(0.999).clamp(min=1e-20)
    rounded = (of_tokens * gain).round().clamp(-MAX_WEIGHT, MAX_WEIGHT)
    return round_for_inputs(signature * gain * _SIGNATURE_GAIN, covariance).tensors("signature") | {
        "token_signatures": pack(rounded.T.to(torch.int8)),
        "token_penalty": (rounded.square().sum(1) * _SIGNATURE_GAIN / 2).to(torch.int32),
    }
