"""Measures rows on trials and quizzes. Only one prompt's KV and predictions are in memory at a time."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict

import torch
from tqdm import tqdm

from kvtrie import __version__
from kvtrie.evaluation.rows import ORIGINAL, RECOMPUTED, Coded, Row, Source
from kvtrie.evaluation.trials import Trial
from kvtrie.offline.fingerprint import fingerprint
from kvtrie.offline.promises import CAPS
from kvtrie.offline.questions import Quiz
from kvtrie.offline.readings import Reading, continuation
from kvtrie.offline.runner import Runner, Sample, divergence
from kvtrie.offline.work import Work

Record = dict[str, float]  # One row's figures on one trial or quiz.
Plan = Mapping[Source, Sequence[Row]]

# Takes a row, its result, and whether that has the original's bits, in which case the model need not run again.
_Measure = Callable[[Row, Coded, bool], Record]


class Scoresheet:
    """Saves each row's records by themselves after every prompt, so that any later run reuses what it can."""

    def __init__(self, work: Work, runner: Runner, trials: Sequence[Trial | Quiz], plan: Plan) -> None:
        self._runner = runner
        self._trials = trials
        self._plan = plan
        text = fingerprint([asdict(trial) for trial in trials], repr(runner.layout.float8))
        self._stages = {
            row: work.stage("row", __version__, text, repr(row), source.inputs(row))
            for source, rows in plan.items()
            for row in rows
        }
        self._records: dict[Row, list[Record]] = {row: stage.read_json() or [] for row, stage in self._stages.items()}

    def unfinished(self, source: Source) -> bool:
        return any(len(self._records[row]) < len(self._trials) for row in self._plan[source])

    def fill(self) -> dict[Row, list[Record]]:
        first = self._trials[0]
        description = f"Scoring {first.prefix:,} tokens" if isinstance(first, Trial) else "Scoring questions"
        for index, trial in enumerate(tqdm(self._trials, desc=description, unit="prompt")):
            due = {
                source: waiting
                for source, rows in self._plan.items()
                if (waiting := [row for row in rows if len(self._records[row]) == index])
            }
            for row, record in _score(self._runner, trial, due).items() if due else ():
                self._records[row].append(record)
                self._stages[row].write_json(self._records[row])
        return self._records


def _score(runner: Runner, trial: Trial | Quiz, plan: Plan) -> dict[Row, Record]:
    if isinstance(trial, Quiz):
        sample = Sample(trial.prompt, runner.prefill(trial.prompt))
        return _measure(sample, plan, [_answers(runner, sample, trial)])
    sample = Sample(trial.tokens, runner.prefill(trial.tokens[: trial.prefix]))
    hits, planted = _hits(runner, sample, trial.cut), trial.planted
    if planted is None or planted.prefix == sample.prefix:
        return _measure(sample, plan, [hits, *([_recall(runner, sample, planted.codes)] if planted else [])])
    records = _measure(sample, plan, [hits])
    sample = Sample(planted.prefix, runner.prefill(planted.prefix))
    for row, record in _measure(sample, plan, [_recall(runner, sample, planted.codes)]).items():
        records[row] |= record | {"identical": min(record["identical"], records[row]["identical"])}
    return records


def _measure(sample: Sample, plan: Plan, measures: Sequence[_Measure]) -> dict[Row, Record]:
    records = {}
    for source, rows in plan.items():
        for row, coded in zip(rows, source.code(sample, rows), strict=True):
            identical = torch.equal(coded.kv.view(torch.int16), sample.rows.view(torch.int16))
            records[row] = {"identical": float(identical)}
            for measure in measures:
                records[row] |= measure(row, coded, identical)
    return records


class _Reader:
    """The model's predictions on one reading, from the original KV and from each row's."""

    def __init__(self, runner: Runner, sample: Sample, reading: Reading) -> None:
        self._runner, self._tokens, self._reading = runner, sample.tokens, reading
        self.reference = reading.predict(runner, sample.tokens, sample.rows)

    def read(self, row: Row, coded: Coded, identical: bool) -> Iterator[tuple[str, torch.Tensor]]:
        """Each comes with the prefix of its figures. Our rows are read as our adapters do, and baselines both ways."""
        recomputes = self._runner.recomputes
        ways = {"": row.ours and recomputes} | ({RECOMPUTED: True} if recomputes and not row.ours else {})
        for prefix, way in ways.items() if row != ORIGINAL else [("", False)]:
            yield (
                prefix,
                self.reference if identical else self._reading.predict(self._runner, self._tokens, coded.kv, way),
            )


def _hits(runner: Runner, sample: Sample, cut: int | None) -> _Measure:
    reading = continuation(sample.tokens, len(sample.rows), len(sample.tokens) - len(sample.rows))
    whole = _Reader(runner, sample, reading)
    short = _Reader(runner, sample, continuation(sample.tokens, cut, len(reading.following))) if cut else None
    targets = torch.tensor(reading.following[1:], device=whole.reference.device)[:, None]
    wide_reference = None
    if runner.wide is not runner:
        wide_reference = reading.predict(runner.wide, sample.tokens, runner.wide.prefill(sample.prefix))

    def measure(row: Row, coded: Coded, identical: bool) -> Record:
        predictions = dict(whole.read(row, coded, identical))
        predicted = predictions[""]
        record = coded.counters | {f"{way}kl": divergence(whole.reference, x) for way, x in predictions.items()}
        record |= {
            "bytes": coded.bytes,
            "raw_bytes": sample.rows.nbytes,
            "top1": float((predicted.argmax(-1) == whole.reference.argmax(-1)).float().mean()),
            "loss": -float(predicted[:-1].gather(1, targets).mean()),
        }
        if wide_reference is not None:
            record |= {"raw_bytes": sample.rows.numel(), "bf16_bytes": sample.rows.nbytes}
            record["bf16_kl"] = divergence(wide_reference, predicted)
        if short and row.quality in CAPS:
            record |= {f"{way}cut_kl": divergence(short.reference, x) for way, x in short.read(row, coded, identical)}
        return record

    return measure


def _recall(runner: Runner, sample: Sample, codes: Reading) -> _Measure:
    reader = _Reader(runner, sample, codes)

    def measure(row: Row, coded: Coded, identical: bool) -> Record:
        record = {}
        for way, predicted in reader.read(row, coded, identical):
            record[f"{way}recall"] = statistics.fmean(codes.right(predicted))
            record[f"{way}recall_loss"] = statistics.fmean(codes.losses(predicted))
        return record

    return measure


def _answers(runner: Runner, sample: Sample, quiz: Quiz) -> _Measure:
    """Its figures are sums over the quiz's questions."""
    reading = quiz.reading
    reader = _Reader(runner, sample, reading)
    references, known = reading.by_answer(reader.reference), reading.right(reader.reference)

    def measure(row: Row, coded: Coded, identical: bool) -> Record:
        record = {"questions": len(reading.answers), "bytes": coded.bytes}
        record["raw_bytes"] = sample.rows.numel() * runner.element_bytes
        for way, predicted in reader.read(row, coded, identical):
            right = reading.right(predicted)
            record |= {
                f"{way}answer_kl": sum(map(divergence, references, reading.by_answer(predicted))),
                f"{way}answer_loss": sum(reading.losses(predicted)),
                f"{way}right": sum(right),
                f"{way}lost": sum(before and not now for before, now in zip(known, right, strict=True)),
            }
        return record

    return measure
