"""Compares KV that an engine has computed with what the cluster holds under the same keys."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kvtrie import _native
from kvtrie.engine.settings import Settings
from kvtrie.offline.promises import QUALITY_OF_BITS

# One hit in this many is audited.
EVERY = 32

# An audit needs this many rows, and takes no more than the most.
LEAST_ROWS, MOST_ROWS = 16, 64

# Past this error the stored KV is not this model's. docs/monitoring.md has the errors that were measured.
LIMITS = {"exact": 0.1, "high": 0.2, "medium": 0.3, "low": 0.5}

# Quantiles over a head's tokens, and then over heads. Rounding can send a few tokens to other experts, and an adapter
# may leave some heads alone. A lossy codec keeps little of most tokens and heads, so only its best can tell.
_EXACT_QUANTILES, _LOSSY_QUANTILES = (0.5, 0.75), (0.1, 0.1)

_MOST_ERROR = 10.0  # So that the series stays finite.

COUNTERS = {
    "audits": "Hits whose stored rows were compared with rows that the engine computed.",
    "audit_error": "The sum of their relative errors.",
    "audit_mismatches": "Audits whose error was past the quality's limit. After one, nothing is loaded or stored.",
}


def row_error(planes: Iterable[tuple[torch.Tensor, torch.Tensor]], quality: str) -> float:
    """Takes the stored and the computed keys or values of each layer, as [head, token, dim]."""
    of_tokens, of_heads = _EXACT_QUANTILES if quality == "exact" else _LOSSY_QUANTILES
    errors, rounding = [], 0.0
    for stored, computed in planes:
        if computed.numel():
            gap, size = (stored.float() - computed.float()).norm(dim=-1), computed.float().norm(dim=-1)
            relative = (gap / size.clamp(min=1e-30)).nan_to_num(torch.inf).clamp(max=_MOST_ERROR)
            errors.append(relative.quantile(of_tokens, dim=1))
            rounding = torch.finfo(computed.dtype).eps / 2
    return max(float(torch.cat(errors).quantile(of_heads)) - rounding, 0.0)


class ScratchPages:
    """Room to load the stored rows of pages that the engine has computed."""

    def __init__(self, client: _native.PagedClient, computed: Sequence[torch.Tensor]) -> None:
        """`computed` has each layer's keys and then its values, as [page, head, token, dim] on the CPU."""
        self._computed = computed
        self._stored = [torch.empty(plane.shape, dtype=plane.dtype) for plane in computed]
        layers: list[Any] = list(zip(self._stored[::2], self._stored[1::2], strict=True))
        self.pages = _native.Pages(client, layers, [0] * len(layers), 1)

    def error(self, quality: str, pages: int | None = None) -> float:
        """Of the first `pages`, or of all."""
        stored, computed = (
            (plane[:pages].transpose(0, 1).flatten(1, 2) for plane in side) for side in (self._stored, self._computed)
        )
        return row_error(zip(stored, computed, strict=True), quality)


class Audit:
    """Says when one is due, and whether one has failed."""

    def __init__(self, settings: Settings, counts: Counter[str], logger: logging.Logger) -> None:
        self.trouble = ""  # Why nothing is loaded or stored any more.
        self.quality, self._counts, self._logger = settings.quality, counts, logger
        self._widths = settings.key_bits, settings.value_bits
        self._hits = 0

    @property
    def is_due(self) -> bool:
        """It stays so until a hit lends itself to one."""
        return self._hits >= EVERY - 1

    def note_hit(self, is_audited: bool) -> None:
        self._hits = 0 if is_audited else self._hits + 1

    def judge(self, error: float, first_token: int) -> None:
        # turbo may have fewer bits than its quality's own.
        limit = max(LIMITS[QUALITY_OF_BITS[bits] if bits else self.quality] for bits in self._widths)
        self._counts.update({"audits": 1, "audit_error": error, "audit_mismatches": int(error > limit)})
        if error > limit and not self.trouble:
            self.trouble = (
                f"stored KV differs by {error:.0%} from what this model computes at token {first_token}, where the "
                f"codec explains {limit:.0%} at most. Some writer has other weights, adapters or settings under "
                "the same keys: mend it, remove the model with `kvtrie drop`, and restart"
            )
            self._logger.error("kvtrie loads and stores no more KV, because %s", self.trouble)
