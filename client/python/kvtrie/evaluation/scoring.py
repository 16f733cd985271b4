"""Measures rows on trials. Only one trial's KV and predictions are in memory at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

import torch
from tqdm import tqdm

from kvtrie import __version__
from kvtrie.evaluation.rows import Coded, Row, Source
from kvtrie.evaluation.trials import Planted, Trial
from kvtrie.offline.promises import CAPS
from kvtrie.offline.runner import Runner, Sample, divergence
from kvtrie.offline.work import Work, fingerprint

Record = dict[str, float]  # One row's figures on one trial.
Plan = Mapping[Source, Sequence[Row]]


class Scoresheet:
    """Saves each row's records by themselves after every trial, so that any later run reuses what it can."""

    def __init__(self, work: Work, runner: Runner, trials: Sequence[Trial], plan: Plan) -> None:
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
        description = f"Scoring {self._trials[0].prefix:,} tokens"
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


def _score(runner: Runner, trial: Trial, plan: Plan) -> dict[Row, Record]:
    records = dict(_score_hits(runner, trial, plan))
    if trial.planted:
        for row, record in _score_recall(runner, trial.planted, plan):
            records[row] |= record | {"identical": min(record["identical"], records[row]["identical"])}
    return records


def _coded(sample: Sample, plan: Plan) -> Iterator[tuple[Row, Coded, bool]]:
    """Each row's result, and whether it has the original's bits, in which case the model need not run again."""
    for source, rows in plan.items():
        for row, coded in zip(rows, source.code(sample, rows), strict=True):
            yield row, coded, torch.equal(coded.kv.view(torch.int16), sample.rows.view(torch.int16))


def _score_hits(runner: Runner, trial: Trial, plan: Plan) -> Iterator[tuple[Row, Record]]:
    sample = Sample(trial.tokens, runner.prefill(trial.tokens[: trial.prefix]))
    continuation = trial.tokens[trial.prefix :]

    def after(kv: torch.Tensor, end: int, reader: Runner = runner) -> torch.Tensor:
        return reader.log_probs(kv[:end], trial.tokens[end : end + len(continuation)], prefix=trial.tokens)

    cut = trial.cut if any(row.quality in CAPS for rows in plan.values() for row in rows) else None
    reference = after(sample.rows, trial.prefix)
    cut_reference = after(sample.rows, cut) if cut else reference
    likeliest = reference.argmax(-1)
    wide_reference = None
    if runner.wide is not runner:
        wide_reference = after(runner.wide.prefill(sample.prefix), trial.prefix, runner.wide)
    for row, coded, identical in _coded(sample, plan):
        predicted = reference if identical else after(coded.kv, trial.prefix)
        record = coded.counters | {
            "bytes": coded.bytes,
            "raw_bytes": sample.rows.nbytes,
            "identical": float(identical),
            "kl": 0.0 if identical else divergence(reference, predicted),
            "top1": float((predicted.argmax(-1) == likeliest).float().mean()),
            "loss": float(_losses(predicted[:-1], continuation[1:]).mean()),
        }
        if wide_reference is not None:
            record |= {"raw_bytes": sample.rows.numel(), "bf16_bytes": sample.rows.nbytes}
            record["bf16_kl"] = divergence(wide_reference, predicted)
        if cut and row.quality in CAPS:
            record["cut_kl"] = divergence(cut_reference, after(coded.kv, cut))
        yield row, record


def _score_recall(runner: Runner, planted: Planted, plan: Plan) -> Iterator[tuple[Row, Record]]:
    sample = Sample(planted.prefix, runner.prefill(planted.prefix))
    lengths = [end - start for start, end in planted.answers]
    before = [place - 1 for start, end in planted.answers for place in range(start, end)]
    answers = [planted.questions[place + 1] for place in before]

    def recall(kv: torch.Tensor) -> Record:
        predicted = runner.log_probs(kv, planted.questions, prefix=planted.prefix, positions=before)
        right = predicted.argmax(-1).cpu() == torch.tensor(answers)
        return {
            "recall": sum(bool(code.all()) for code in right.split(lengths)) / len(lengths),
            "recall_loss": float(_losses(predicted, answers).sum()) / len(lengths),
        }

    original = recall(sample.rows)
    for row, coded, identical in _coded(sample, plan):
        yield row, (original if identical else recall(coded.kv)) | {"identical": float(identical)}


def _losses(predicted: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    return -predicted.gather(1, torch.tensor(tokens, device=predicted.device)[:, None])[:, 0]
