"""How a sequence's first token is coded: each value as its distance from the mean, on a grid of its own."""

from collections.abc import Sequence

import torch

from kvtrie import _native
from kvtrie.offline.work import Tensors

# The whole token's rounding costs about this many nats, which is a thousandth of what `high` may.
_NATS = 1e-5

# However little the probes felt a head, its step stays within this share of an ordinary token's deviation.
_COARSEST = 0.5

# A finer one would spell digits that 16-bit KV does not have.
_FINEST = 2**-10


def fit_first_token(rows: torch.Tensor, fisher: torch.Tensor, deviation: torch.Tensor, dims: Sequence[int]) -> Tensors:
    """`rows` are first tokens. `fisher` is theirs, `deviation` that of the others, and `dims` has each head's size."""

    def by_head(values: torch.Tensor) -> torch.Tensor:
        return torch.cat([head.mean().expand_as(head) for head in values.cpu().split(list(dims))])

    mean, usual = rows.mean(0), by_head(deviation.square()).sqrt().clamp(min=1e-20)
    step = (24 * _NATS / len(mean) / by_head(fisher).clamp(min=1e-30)).sqrt()
    step = step.clamp(_FINEST * usual, _COARSEST * usual)
    # The next prompt may begin with a token that none of these did.
    spread = ((rows - mean).abs().mean(0) * 2**0.5 + usual / len(rows)) / step
    table = (4 * spread.log2() + _native.UNIT_TABLE).round().clamp(0, _native.LAST_SYMBOL_TABLE)
    return {"first_token.mean": mean, "first_token.step": step, "first_token.table": table.to(torch.uint8)}
