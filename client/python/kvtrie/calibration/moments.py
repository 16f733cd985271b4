"""Running sums over calibration text. Their size depends on the model alone."""

from collections.abc import Sequence

import torch

from kvtrie.calibration.grouping import Group, with_earlier
from kvtrie.offline.products import linear, product


class Moments:
    """Means and covariances of un-rotated KV, and of what describes its tokens.

    A token's description is its embedding, followed by a one in its own place if it is among the `frequent`.

    Of the KV's covariance it keeps a band: each group with itself and with the groups that it is predicted from.
    """

    def __init__(self, groups: Sequence[Group], embedding_dim: int, frequent: torch.Tensor) -> None:
        """The sums lie on the device of `frequent`."""
        self.groups, self.frequent = groups, frequent
        width = groups[-1].columns.stop
        shapes: dict[str, tuple[int, ...]] = {
            # Sums are taken about the first window's mean. Keys lie far from zero, and float32 would lose their spread.
            "origin": (width,),
            "rows": (width,),
            "embeddings": (embedding_dim,),
            "gram": (embedding_dim, embedding_dim),
            "cross": (embedding_dim, width),
            "frequent_counts": (len(frequent),),
            "frequent_embeddings": (len(frequent), embedding_dim),
            "frequent_rows": (len(frequent), width),
        }
        for index, group in enumerate(groups):
            shapes[f"band{index}"] = (group.columns.stop - with_earlier(groups, index).start, group.width)
        self.sums = {name: torch.zeros(shape, device=frequent.device) for name, shape in shapes.items()}
        self.sums["count"] = torch.tensor(0)

    @property
    def count(self) -> int:
        return int(self.sums["count"])

    def add(self, tokens: torch.Tensor, embeddings: torch.Tensor, rows: torch.Tensor) -> None:
        if not rows.isfinite().all():
            raise ValueError("the model gave KV that is not finite")
        sums = self.sums
        if self.count == 0:
            sums["origin"].copy_(rows.mean(0))
        rows = rows - sums["origin"]
        sums["count"] += len(rows)
        sums["rows"] += rows.sum(0)
        sums["embeddings"] += embeddings.sum(0)
        sums["gram"] += product(embeddings.T, embeddings)
        sums["cross"] += product(embeddings.T, rows)
        marked, places = self.marks(tokens).nonzero().T
        sums["frequent_counts"] += places.bincount(minlength=len(self.frequent))
        sums["frequent_embeddings"].index_add_(0, places, embeddings[marked])
        sums["frequent_rows"].index_add_(0, places, rows[marked])
        columns = rows.T.contiguous()
        for index, group in enumerate(self.groups):
            sums[f"band{index}"] += linear(columns[with_earlier(self.groups, index)], columns[group.columns])

    def marks(self, tokens: torch.Tensor) -> torch.Tensor:
        """The end of each token's description."""
        return (tokens.to(self.frequent.device)[:, None] == self.frequent).float()

    def row_mean(self) -> torch.Tensor:
        return self.sums["origin"] + self.sums["rows"] / self.count

    def row_deviation(self) -> torch.Tensor:
        variances = [self.row_covariance(index, index).diagonal().clone() for index in range(len(self.groups))]
        return torch.cat(variances).clamp(min=0).sqrt()

    def description_mean(self) -> torch.Tensor:
        return self._descriptions() / self.count

    def description_covariance(self) -> torch.Tensor:
        mixed, own = self.sums["frequent_embeddings"], self.sums["frequent_counts"].diag()
        products = torch.cat([torch.cat([self.sums["gram"], mixed.T], 1), torch.cat([mixed, own], 1)])
        return self._covariance(products, self._descriptions(), self._descriptions())

    def cross_covariance(self, group: Group) -> torch.Tensor:
        """Between the descriptions and one group."""
        products = torch.cat([self.sums[name][:, group.columns] for name in ("cross", "frequent_rows")])
        return self._covariance(products, self._descriptions(), self.sums["rows"][group.columns])

    def row_covariance(self, first: int, second: int) -> torch.Tensor:
        """Between two groups that the band holds."""
        if first > second:
            return self.row_covariance(second, first).T
        left, right = self.groups[first].columns, self.groups[second].columns
        start = with_earlier(self.groups, second).start
        products = self.sums[f"band{second}"][left.start - start : left.stop - start]
        return self._covariance(products, self.sums["rows"][left], self.sums["rows"][right])

    def _descriptions(self) -> torch.Tensor:
        return torch.cat([self.sums["embeddings"], self.sums["frequent_counts"]])

    def _covariance(self, products: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return (products - torch.outer(left, right) / self.count) / self.count
