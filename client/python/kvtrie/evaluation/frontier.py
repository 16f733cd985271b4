"""Compares a row's bytes with those of other codecs at the same KL, with the same tokens recomputed."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from kvtrie.evaluation.intervals import CONFIDENCE, Interval
from kvtrie.evaluation.rows import RECOMPUTED
from kvtrie.evaluation.scoring import Record

_RESAMPLES = 1000

Curve = Sequence[Sequence[Record]]  # The records of each of its rows.


def bytes_at(points: Sequence[Sequence[float]], kl: float) -> float:
    """Interpolates (KL, bytes) points on logarithmic axes. Infinite outside their range."""
    usable = sorted((x, size) for x, size in points if 0 < x < math.inf)
    if not usable or not usable[0][0] <= kl <= usable[-1][0]:
        return math.inf
    divergences, sizes = np.log(usable).T
    return math.exp(np.interp(math.log(kl), divergences, sizes))


def share_at_equal_kl(records: Sequence[Record], curves: Mapping[str, Curve]) -> tuple[str, Interval] | None:
    """The row's bytes as a share of the smallest curve's, and which that is. None if no curve reaches its KL."""
    ours = _table(records)
    theirs = {name: np.stack([_table(row) for row in curve]) for name, curve in curves.items()}

    def share(documents: NDArray[np.int64]) -> tuple[float, str]:
        kl, size = ours[documents].mean(0)
        least, name = min((bytes_at(rows[:, documents].mean(1).tolist(), kl), name) for name, rows in theirs.items())
        return float(size / least), name

    value, name = share(np.arange(len(ours)))
    if not value:
        return None
    draws = np.random.default_rng(0).integers(len(ours), size=(_RESAMPLES, len(ours)))
    shares = [drawn for documents in draws if (drawn := share(documents)[0])]
    if len(ours) < 2 or len(shares) < CONFIDENCE * _RESAMPLES:
        return name, {"value": value, "low": None, "high": None}
    low, high = np.quantile(shares, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return name, {"value": value, "low": low, "high": high}


def _table(records: Sequence[Record]) -> NDArray[np.float64]:
    return np.array([(record.get(f"{RECOMPUTED}kl", record["kl"]), record["bytes"]) for record in records])
