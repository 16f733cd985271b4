"""`kvtrie evaluate`."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from kvtrie import __version__, _native
from kvtrie.evaluation.baselines import FittedBaseline
from kvtrie.evaluation.documents import Document, read_documents, read_fitting_windows, read_long_documents
from kvtrie.evaluation.estimate import estimate
from kvtrie.evaluation.expected_kv import PROMPTS, measure_expected_kv
from kvtrie.evaluation.fitting import fit_baselines, fitting_stage
from kvtrie.evaluation.float8 import (
    MEASURED_PROMPTS,
    MEASURED_SCALES,
    Float8Runner,
    cache_layers,
    given_scales,
    measure_scales,
    parse_float8,
)
from kvtrie.evaluation.intervals import CONFIDENCE
from kvtrie.evaluation.report_files import write_json
from kvtrie.evaluation.request import EXPECTED_KV, Request
from kvtrie.evaluation.rows import NotApplicableError
from kvtrie.evaluation.scoring import Plan, Scoresheet
from kvtrie.evaluation.selection import Selection
from kvtrie.evaluation.summary import Figures, Records, against_kvtc, by_domain, by_kind_of_hit, summarise
from kvtrie.evaluation.tables import tables
from kvtrie.evaluation.trials import MAX_LONG_PROMPTS, document_trials, length_trials
from kvtrie.files import write_whole
from kvtrie.offline.cost import ModelSize, matmul_rate
from kvtrie.offline.loading import choose_placement, load_config, load_model, load_tokenizer, model_fingerprint
from kvtrie.offline.questions import Quiz, read_quizzes
from kvtrie.offline.runner import Runner
from kvtrie.offline.sampling import sample_documents
from kvtrie.offline.windows import WindowShape, context_of, cut_windows
from kvtrie.offline.work import Work


def run(request: Request) -> Figures:
    """Prints the report and returns it. Raises ValueError or OSError for bad input, before any long work."""
    request.check()
    placement = choose_placement(request.device)
    config = load_config(request.model)
    size = ModelSize.of(config)
    if not size.kv_width:
        raise ValueError(f"the model {request.model} has no attention layer, so it keeps no KV to code")
    placement = placement.for_parameters(size.parameters)
    text_config = config.get_text_config(decoder=True)
    shape = WindowShape.for_model(text_config)
    selection = Selection(request, shape, context_of(text_config))
    if selection.needs_fitting:
        shape.require(max(request.baseline_tokens, 0) // shape.tokens, "--baseline-tokens")
    rate = matmul_rate(placement.device, placement.dtype)
    print(estimate(request, selection, size, shape, placement, rate), file=sys.stderr)

    tokenizer = load_tokenizer(request.model)
    documents = read_documents(request.text, tokenizer, shape, request.documents) if request.text else []
    quizzes = []
    if request.questions:
        quizzes = read_quizzes(request.questions, tokenizer, shape.prefix, request.question_count)
    windows = []
    if request.baseline_text and selection.needs_fitting:
        windows = read_fitting_windows(request.baseline_text, tokenizer, shape, request.baseline_tokens, documents)

    with Work("evaluate", model_fingerprint(request.model, placement), keep=request.keep_work) as work:
        runner = Runner(load_model(request.model, placement))
        runner = _with_cache_of(request, work, runner, [document.tokens[: shape.prefix] for document in documents])
        plan = selection.plan(runner, request.profile.read_bytes() if request.profile else None, windows)
        evaluation = _Evaluation(request, work, runner, tokenizer, shape, selection)
        report = evaluation.report(plan, documents, quizzes, windows)
        print(tables(report))
        _write(request, report)
    return report


def _with_cache_of(request: Request, work: Work, wide: Runner, prompts: Sequence[list[int]]) -> Runner:
    if request.kv_dtype is None:
        return wide
    if request.kv_scales == MEASURED_SCALES:
        dtype, spread = parse_float8(request.kv_dtype, 1).dtype, prompts[:: math.ceil(len(prompts) / MEASURED_PROMPTS)]
        scales = work.stage("scales", __version__, str(dtype), spread).json(lambda: measure_scales(wide, dtype, spread))
    else:
        scales = given_scales(request.kv_scales or "1")
    return Float8Runner(wide, parse_float8(request.kv_dtype, scales, cache_layers(wide)))


def _write(request: Request, report: Figures) -> None:
    if request.json:
        write_json(request.json, report)
    if request.plot:
        from kvtrie.evaluation.plot import plot  # Late, since matplotlib is optional.

        write_whole(request.plot, plot(report, request.plot.suffix.lower().removeprefix(".")))


class _Evaluation:
    def __init__(
        self, request: Request, work: Work, runner: Runner, tokenizer: Any, shape: WindowShape, selection: Selection
    ) -> None:
        self._request = request
        self._work = work
        self._runner = runner
        self._wide = runner.wide
        self._tokenizer = tokenizer
        self._shape = shape
        self._selection = selection

    def report(
        self, plan: Plan, documents: Sequence[Document], quizzes: Sequence[Quiz], windows: Sequence[list[int]]
    ) -> Figures:
        documents = documents or self._sampled_documents()
        records, answers = self._score(plan, documents, quizzes, windows)
        return {
            "kvtrie": __version__,
            "model": self._request.model,
            "float8": self._float8(),
            "documents": len(documents),
            "prefix_tokens": self._shape.prefix,
            "continuation_tokens": self._shape.continuation,
            "recomputed_tokens": _native.RECOMPUTED_TOKENS if self._runner.recomputes else 0,
            "baseline_tokens": sum(map(len, windows)),
            "confidence": CONFIDENCE,
            "rows": summarise(records),
            "questions": by_kind_of_hit(answers, [quiz.is_cut for quiz in quizzes]),
            "against_kvtc": against_kvtc(records),
            "domains": by_domain(records, [document.domain for document in documents]),
            "lengths": self._lengths(plan, documents, records),
            "expected_kv": self._expected_kv(documents) if EXPECTED_KV in self._request.baselines else None,
            "skipped": self._selection.skipped,
        }

    def _float8(self) -> Figures | None:
        if (float8 := self._runner.layout.float8) is None:
            return None
        return {"dtype": self._request.kv_dtype, "scales": list(map(list, float8.scales))}

    def _sampled_documents(self) -> list[Document]:
        count, shape = self._request.documents, self._shape

        def sample() -> list[list[int]]:
            torch.manual_seed(0)
            samples = sample_documents(self._wide, self._tokenizer, shape, count * shape.tokens)
            return list(cut_windows(samples, self._tokenizer, shape))[:count]

        return [Document("sampled", tokens) for tokens in self._work.stage("text", __version__, count).json(sample)]

    def _score(
        self, plan: Plan, documents: Sequence[Document], quizzes: Sequence[Quiz], windows: Sequence[list[int]]
    ) -> tuple[Records, Records]:
        """The documents' records, and the quizzes'."""
        trials = document_trials(documents, self._tokenizer, self._shape)
        if not trials[0].planted:
            self._selection.skipped["recall"] = f"a prefix of {self._shape.prefix} tokens is too short for the codes"
        sheets = [Scoresheet(self._work, self._runner, prompts, plan) for prompts in (trials, quizzes)]
        stages = {source: fitting_stage(self._work, source) for source in plan if isinstance(source, FittedBaseline)}
        needed = {x: stage for x, stage in stages.items() if any(sheet.unfinished(x) for sheet in sheets)}
        fit_baselines(self._wide, needed, windows)
        return sheets[0].fill(), sheets[1].fill() if quizzes else {}

    def _lengths(self, plan: Plan, documents: Sequence[Document], scored: Records) -> list[Figures]:
        chosen = {source: list(filter(Selection.at_other_lengths, rows)) for source, rows in plan.items()}
        if not any(row.ours for rows in chosen.values() for row in rows):
            return []
        summaries = []
        for length in self._selection.lengths:
            try:
                trials = length_trials(documents, self._long_documents(length), self._tokenizer, self._shape, length)
            except NotApplicableError as reason:
                self._selection.skip_length(length, str(reason))
                continue
            if length == self._shape.prefix:
                records = {row: scored[row] for rows in chosen.values() for row in rows}
            else:
                records = dict(Scoresheet(self._work, self._runner, trials, chosen).fill())
            summaries.append({"tokens": length, "prompts": len(trials), "rows": summarise(records)})
        return summaries

    def _long_documents(self, length: int) -> list[Document]:
        if not self._request.text or length <= self._shape.prefix:
            return []
        shape = WindowShape(length, self._shape.continuation)
        return read_long_documents(self._request.text, self._tokenizer, shape, MAX_LONG_PROMPTS)

    def _expected_kv(self, documents: Sequence[Document]) -> Any:
        prompts = [document.tokens[: self._shape.prefix] for document in documents[:PROMPTS]]
        try:
            stage = self._work.stage(EXPECTED_KV, __version__, prompts)
            return stage.json(lambda: measure_expected_kv(self._wide, prompts))
        except NotApplicableError as reason:
            self._selection.skipped[EXPECTED_KV] = str(reason)
            return None
