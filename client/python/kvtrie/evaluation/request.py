"""What the user asked for, checked as far as it can be without the model."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from kvtrie import _native
from kvtrie.evaluation.baselines import BASELINES, TurboQuant
from kvtrie.evaluation.codecs import DEFAULT_CODECS, codec_rows
from kvtrie.evaluation.float8 import MEASURED_SCALES, given_scales, parse_float8
from kvtrie.evaluation.report_files import check_writable
from kvtrie.offline.text import text_files

EXPECTED_KV = "expected-kv"
ALL_BASELINES = (*BASELINES, EXPECTED_KV)
PLOT_FORMATS = (".svg", ".png")


@dataclass(frozen=True)
class Request:
    model: str
    profile: Path | None = None
    text: Path | None = None
    documents: int = 24
    questions: Path | None = None
    question_count: int = 300
    codecs: tuple[str, ...] = DEFAULT_CODECS
    baselines: tuple[str, ...] = ALL_BASELINES
    baseline_text: Path | None = None
    baseline_tokens: int = 120_000
    lengths: tuple[int, ...] = (256, 1024, 8000)
    json: Path | None = None
    plot: Path | None = None
    device: str | None = None
    keep_work: bool = False
    kv_dtype: str | None = None
    kv_scales: str | None = None

    def check(self) -> None:
        codec_rows(self.codecs)
        for name in self.baselines:
            if name not in (*ALL_BASELINES, *TurboQuant.widths):
                choices = ", ".join(ALL_BASELINES)
                raise ValueError(f"--baselines has no {name!r}: choose from {choices}, turboquant-BITS, or say none")
        if self.documents < 1:
            raise ValueError("--documents must be at least 1")
        if self.question_count < 1:
            raise ValueError("--question-count must be at least 1")
        if self.questions and not self.questions.is_file():
            raise ValueError(f"the questions {self.questions} are not a file")
        if any(length < _native.LINK_TOKENS for length in self.lengths):
            raise ValueError(f"each of --lengths must be at least {_native.LINK_TOKENS} tokens")
        for text in filter(None, (self.text, self.baseline_text)):
            text_files(text)
        if self.profile:
            _check_profile(self.profile)
        self._check_float8()
        self._check_outputs()

    def _check_float8(self) -> None:
        if self.kv_dtype is None:
            if self.kv_scales is not None:
                raise ValueError("--kv-scales needs --kv-dtype")
        elif self.kv_scales != MEASURED_SCALES:
            parse_float8(self.kv_dtype, given_scales(self.kv_scales or "1"))
        elif self.text:
            parse_float8(self.kv_dtype, 1)
        else:
            raise ValueError(f"--kv-scales {MEASURED_SCALES} needs --text")

    def _check_outputs(self) -> None:
        check_writable((self.json, self.plot), inputs=(self.profile, self.text, self.baseline_text, self.questions))
        if self.plot and self.plot.suffix.lower() not in PLOT_FORMATS:
            raise ValueError(f"the plot {self.plot} must end in {' or '.join(PLOT_FORMATS)}")
        if self.plot and not importlib.util.find_spec("matplotlib"):
            raise ValueError("--plot needs matplotlib: install kvtrie[plot]")


def _check_profile(path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"the profile {path} is not a file: make one with kvtrie calibrate")
    try:
        safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a profile, or is damaged: {error}") from None
