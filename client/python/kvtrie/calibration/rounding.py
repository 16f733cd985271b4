"""Rounds matrices to the seven-bit weights that the codec multiplies by."""

from dataclasses import dataclass

import torch

from kvtrie import _native
from kvtrie.offline.work import Tensors

# As a share of the inputs' mean variance. It bounds how far one row is moved to make up for the others.
_DAMPING = 0.01

_BLOCK_ROWS = 64

MAX_WEIGHT = _native.WEIGHT_BIAS - 1


@dataclass(frozen=True)
class SevenBit:
    weights: torch.Tensor
    scale: torch.Tensor  # For each column.

    def real(self) -> torch.Tensor:
        return self.weights * self.scale

    def tensors(self, name: str) -> Tensors:
        return {name: pack(self.weights), f"{name}_scale": self.scale}


def pack(weights: torch.Tensor) -> torch.Tensor:
    """In the order in which the codec multiplies: [panel of columns, quad of rows, column, row]."""
    rows, columns = weights.shape
    padded = torch.nn.functional.pad(weights, (0, -columns % _native.COLUMN_UNIT, 0, -rows % _native.QUAD_ROWS))
    panels = padded.shape[1] // _native.PANEL_COLUMNS
    quads = padded.reshape(len(padded) // _native.QUAD_ROWS, _native.QUAD_ROWS, panels, _native.PANEL_COLUMNS)
    return (quads.permute(2, 0, 3, 1).flatten(1) + _native.WEIGHT_BIAS).to("cpu", torch.uint8)


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """Undoes `pack`, but for its padding."""
    quads = packed.unflatten(1, (-1, _native.PANEL_COLUMNS, _native.QUAD_ROWS)).permute(1, 3, 0, 2)
    weights: torch.Tensor = quads.flatten(0, 1).flatten(1).to(torch.int8) - _native.WEIGHT_BIAS
    return weights


def round_nearest(matrix: torch.Tensor, fitted_rows: int | None = None) -> SevenBit:
    """The scale fits the first `fitted_rows` rows, or all. Later rows are clipped."""
    scale = scale_of(matrix[:fitted_rows])
    return SevenBit((matrix / scale).round().clamp(-MAX_WEIGHT, MAX_WEIGHT).to(torch.int8), scale)


def round_with_refinement(matrix: torch.Tensor, fitted_rows: int) -> SevenBit:
    """Puts what the rounding left of the first rows, magnified, ahead of all rows."""
    rounded, first = round_nearest(matrix, fitted_rows), slice(_native.REFINED_COLUMNS)
    left = (matrix[first] / rounded.scale - rounded.weights[first]) * 2**_native.REFINEMENT_BITS
    return SevenBit(torch.cat([left.round().to(torch.int8), rounded.weights]), rounded.scale)


def round_for_inputs(matrix: torch.Tensor, covariance: torch.Tensor, scale: torch.Tensor | None = None) -> SevenBit:
    """Rounds row after row, each making up for the errors before it as far as its input is correlated with theirs.

    KV is strongly correlated, so this leaves a fraction of the error in a product that plain rounding does.
    """
    scale = scale_of(matrix) if scale is None else scale
    wanted = matrix / scale
    damped = covariance.double() + _DAMPING * covariance.diagonal().mean() * torch.eye(len(matrix), device=scale.device)
    # With covariance = UU' and U upper triangular, the error of a product is |U'E|, whose row i needs only rows to i.
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1).float()
    feedback = (upper / upper.diagonal()).T.contiguous()
    errors = torch.zeros_like(wanted)
    for start in range(0, len(wanted), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        for row, target in enumerate(wanted[block] - feedback[block, :start] @ errors[:start], start):
            chosen = (target - feedback[row, start:row] @ errors[start:row]).round()
            errors[row] = chosen.clamp(-MAX_WEIGHT, MAX_WEIGHT) - wanted[row]
    return SevenBit((wanted + errors).round().to(torch.int8), scale)


def scale_of(matrix: torch.Tensor) -> torch.Tensor:
    return (matrix.abs().amax(0) / MAX_WEIGHT).clamp(min=1e-30)
