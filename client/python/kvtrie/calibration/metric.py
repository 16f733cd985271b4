"""The space in which squared error stands for KL divergence."""

from collections.abc import Sequence

import torch

from kvtrie.calibration.grouping import Group


class Metric:
    """Multiplies rows by a block-diagonal matrix that has a block for each head."""

    def __init__(self, blocks: Sequence[torch.Tensor]) -> None:
        self.blocks = blocks  # For each plane, [head, dim, dim].

    @property
    def dims(self) -> list[int]:
        """Of each head."""
        return [block.shape[1] for block in self.blocks for _ in block]

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        pieces = rows.split([block.shape[0] * block.shape[1] for block in self.blocks], dim=1)
        products = [
            torch.einsum("thi,hij->thj", piece.unflatten(1, block.shape[:2]), block).flatten(1)
            for piece, block in zip(pieces, self.blocks, strict=True)
        ]
        return torch.cat(products, dim=1)

    def of(self, group: Group) -> "Metric":
        return Metric(self.blocks[group.planes])

    def inverse(self) -> "Metric":
        return Metric([block.double().inverse().float() for block in self.blocks])

    def transposed(self) -> "Metric":
        return Metric([block.mT for block in self.blocks])

    def sum_by_head(self, values: torch.Tensor) -> torch.Tensor:
        return torch.stack([piece.sum() for piece in values.split(self.dims)])
