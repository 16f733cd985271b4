"""From statistics to matrices: the token predictor, and a transform for each layer group."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvtrie import _native
from kvtrie.calibration.rounding import SevenBit, round_for_inputs, round_nearest, round_with_refinement
from kvtrie.calibration.statistics import Moments

_FEATURES = 256

# The ridge of the token predictor, as a count of tokens that say nothing.
_RIDGE_TOKENS = 200


class Metric:
    """Multiplies rows by a block-diagonal matrix that has a block for each head."""

    def __init__(self, blocks: Sequence[torch.Tensor]) -> None:
        self._blocks = blocks

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        pieces = rows.split([block.shape[0] * block.shape[1] for block in self._blocks], dim=1)
        products = [
            torch.einsum("thi,hij->thj", piece.unflatten(1, block.shape[:2]), block).flatten(1)
            for piece, block in zip(pieces, self._blocks, strict=True)
        ]
        return torch.cat(products, dim=1)

    def inverse(self) -> "Metric":
        return Metric([block.double().inverse().float() for block in self._blocks])

    def transposed(self) -> "Metric":
        return Metric([block.mT for block in self._blocks])


@dataclass(frozen=True)
class TokenPredictor:
    """A token's expected row is mean + features[token] @ matrix."""

    features: torch.Tensor
    matrix: SevenBit
    mean: torch.Tensor
    regression: torch.Tensor  # [embedding, row]: the same prediction from a centred embedding, before rounding.

    def predict(self, tokens: Sequence[int]) -> torch.Tensor:
        return self.mean + self.features[list(tokens)].float() @ self.matrix.real()


def fit_predictor(moments: Moments, metric: Metric) -> TokenPredictor:
    """A regression on the token's embedding, cut down to the directions that matter most under `metric`."""
    covariance = moments.embedding_covariance().double()
    covariance += torch.eye(len(covariance), device=covariance.device) * _RIDGE_TOKENS / moments.count
    whitening = torch.linalg.cholesky(covariance).inverse().T.float()
    explained = whitening.T @ moments.cross_covariance()
    weighed = metric(explained).double()
    strengths, directions = torch.linalg.eigh(weighed @ weighed.T)
    strengths, directions = strengths.flip(0)[:_FEATURES].float(), directions.flip(1)[:, :_FEATURES].float()

    # Features and matrix are both rounded, so they share the range of the directions' strengths between them.
    balance = (strengths / strengths[0]).clamp(min=1e-8) ** 0.25
    to_features = whitening @ directions * balance
    features = (moments.embeddings - moments.embedding_mean()) @ to_features
    gain = torch.iinfo(torch.int8).max / features.abs().max()
    matrix = directions.T @ explained / balance[:, None]
    return TokenPredictor(
        (features * gain).round().to(torch.int8),
        round_nearest(matrix / gain),
        moments.row_mean(),
        to_features @ matrix,
    )


@dataclass(frozen=True)
class Basis:
    """One group's principal directions under the metric, strongest first."""

    analysis: torch.Tensor  # [row, direction]
    synthesis: torch.Tensor  # [direction, row]
    covariance: torch.Tensor  # [row, row]: of what the token predictor leaves.


def fit_basis(moments: Moments, group: int, predictor: TokenPredictor, metric: Metric) -> Basis:
    columns = moments.groups[group].columns
    regression = predictor.regression[:, columns]
    explained = regression.T @ (
        moments.cross_covariance()[:, columns] - moments.embedding_covariance() @ regression / 2
    )
    residual = moments.row_covariance(group) - explained - explained.T
    weighed = metric(metric(residual).T)
    _, vectors = torch.linalg.eigh(weighed / weighed.diagonal().max())
    directions = vectors.flip(1)[:, : _native.MAX_COLUMNS].T
    directions = torch.nn.functional.pad(directions, (0, 0, 0, -len(directions) % _native.LANES))
    return Basis(metric.transposed()(directions).T, metric.inverse()(directions), residual)


@dataclass(frozen=True)
class Transform:
    """A basis, rounded."""

    input_scale: torch.Tensor
    analysis: SevenBit
    synthesis: SevenBit

    @classmethod
    def round(cls, basis: Basis, likely_columns: int) -> "Transform":
        """The scales suit the columns that are likely to be sent. The weakest ones would only coarsen them."""
        # The encoder rounds both the residuals and these weights. The least error is left when each column of a row
        # is scaled to stand as high among the residuals as it does among the weights.
        norms, deviation = (
            basis.analysis[:, :likely_columns].norm(dim=1),
            basis.covariance.diagonal().clamp(min=0).sqrt(),
        )
        input_scale = ((norms + 1e-4 * norms.mean()) / (deviation + 1e-2 * deviation.mean())).sqrt()
        covariance = basis.covariance * torch.outer(input_scale, input_scale)
        return cls(
            input_scale,
            round_for_inputs(basis.analysis / input_scale[:, None], covariance),
            round_with_refinement(basis.synthesis, likely_columns),
        )
