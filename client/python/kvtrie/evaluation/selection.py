"""Decides which of the requested rows and lengths can be measured, and notes why the others cannot."""

from collections.abc import Sequence

from kvtrie.evaluation.baselines import BASELINES, Baseline, FittedBaseline, Fp8, TurboQuant
from kvtrie.evaluation.codecs import Codecs, codec_rows
from kvtrie.evaluation.request import Request
from kvtrie.evaluation.rows import ORIGINAL, NotApplicableError, Original, Row, Source
from kvtrie.offline.runner import Runner
from kvtrie.offline.windows import WindowShape


class Selection:
    def __init__(self, request: Request, shape: WindowShape, context: int | None) -> None:
        self.skipped: dict[str, str] = {}
        self.codecs: list[Row] = []
        self.baselines: dict[type[Baseline], Sequence[Row]] = {}
        self.lengths: list[int] = []
        for row in codec_rows(request.codecs):
            if row.settings.profile and not request.profile:
                self.skipped[row.name] = "it needs --profile"
            else:
                self.codecs.append(row)
        for name, baseline in BASELINES.items():
            if name in request.baselines and issubclass(baseline, FittedBaseline) and not request.baseline_text:
                self.skipped[name] = "it needs --baseline-text to be fitted on"
            elif name in request.baselines and baseline is Fp8 and request.kv_dtype:
                self.skipped[name] = "with --kv-dtype, that is the row original"
            elif name in request.baselines:
                self.baselines[baseline] = baseline.rows
        if widths := [row for name, row in TurboQuant.widths.items() if name in request.baselines]:
            self.baselines.setdefault(TurboQuant, widths)
        for length in sorted(set(request.lengths)):
            if context and length + shape.continuation > context:
                reason = f"with {shape.continuation} more to read, that is past the model's context of {context:,}"
                self.skip_length(length, reason)
            else:
                self.lengths.append(length)

    @property
    def needs_fitting(self) -> bool:
        return any(issubclass(baseline, FittedBaseline) for baseline in self.baselines)

    def skip_length(self, length: int, reason: str) -> None:
        self.skipped[f"{length:,} tokens"] = reason

    @staticmethod
    def at_other_lengths(row: Row) -> bool:
        """Those of our rows that context may help, and the yardsticks of `high` and `medium`."""
        if row.ours:
            return row.curve in ("exact", "predictive")
        return row in (ORIGINAL, *TurboQuant.rows[:2])

    def plan(self, runner: Runner, profile: bytes | None, windows: Sequence[list[int]]) -> dict[Source, Sequence[Row]]:
        wide = runner.wide
        plan: dict[Source, Sequence[Row]] = {
            Original(runner.element_bytes): [ORIGINAL],
            Codecs(runner, profile): self.codecs,
        }
        for baseline, rows in self.baselines.items():
            try:
                source = baseline(wide, windows) if issubclass(baseline, FittedBaseline) else baseline(wide)
                plan[source] = rows
            except NotApplicableError as reason:
                self.skipped[baseline.name] = str(reason)
        return plan
