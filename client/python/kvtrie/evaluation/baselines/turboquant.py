"""TurboQuant, as the yardstick that defines the qualities."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from kvtrie.evaluation.baselines.base import HALF_BYTES, SINKS, Baseline
from kvtrie.evaluation.rows import Coded, Row
from kvtrie.offline.promises import QUALITY_OF_BITS
from kvtrie.offline.runner import Sample
from kvtrie.offline.turboquant import quantise_rows


class TurboQuant(Baseline):
    name = "turboquant"
    rows = tuple(Row(f"TurboQuant, {bits} bits", "TurboQuant", bits, name) for bits, name in QUALITY_OF_BITS.items())
    widths: ClassVar = {f"turboquant-{row.settings}": row for row in rows}  # The names of its rows, one by one.

    def code(self, sample: Sample, rows: Sequence[Row]) -> Iterator[Coded]:
        sinks, rest = sample.rows[:SINKS], sample.rows[SINKS:]
        norms = sum(plane.shape[0] for plane in self.runner.planes(rest)) * len(rest)
        for row in rows:
            size = sinks.nbytes + rest.numel() * row.settings / 8 + norms * HALF_BYTES
            yield Coded(quantise_rows(self.runner, sample.rows, row.settings), size)
