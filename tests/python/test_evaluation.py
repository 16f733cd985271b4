"""`kvtrie evaluate` on a small random model."""

import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from architectures import ARCHITECTURES
from support import WORDS, prompt
from transformers import AutoTokenizer

from kvtrie.__main__ import main
from kvtrie.evaluation import command, intervals
from kvtrie.evaluation.baselines import BASELINES, Kvtc
from kvtrie.evaluation.command import run
from kvtrie.evaluation.documents import Document, read_documents, read_fitting_windows
from kvtrie.evaluation.float8 import Float8Runner, measure_scales, parse_float8
from kvtrie.evaluation.frontier import bytes_at, share_at_equal_kl
from kvtrie.evaluation.plot import plot
from kvtrie.evaluation.request import Request
from kvtrie.evaluation.rows import Coded, NotApplicableError
from kvtrie.evaluation.tables import tables
from kvtrie.evaluation.trials import document_trials, length_trials
from kvtrie.node_process import PROGRAM
from kvtrie.offline.questions import read_quizzes
from kvtrie.offline.runner import Runner, divergence
from kvtrie.offline.student import student_quantile
from kvtrie.offline.turboquant import quantise_rows
from kvtrie.offline.windows import WindowShape

SHAPE = WindowShape(48, 16)


def words(count, seed=0):
    return " ".join(WORDS[token] for token in prompt(count, seed))


def by_name(rows):
    return {row["name"]: row for row in rows}


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    path = tmp_path_factory.mktemp("scored") / "scored.jsonl"
    domains = ("prose", "$\\bad{$ <b>&\x1b[2J")
    path.write_text("\n".join(json.dumps({"domain": x, "text": words(800, seed)}) for seed, x in enumerate(domains)))
    return path


def question_lines(count):
    records = (
        {"passage": words(60, x), "question": words(5, x + 100), "answers": [words(62, x)[-12:]]} for x in range(count)
    )
    return [json.dumps(record) for record in records]


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    path = tmp_path_factory.mktemp("questions") / "questions.jsonl"
    path.write_text("\n".join(question_lines(40)))
    return path


@pytest.fixture
def quick(model_folder, scored, tmp_path, monkeypatch):
    monkeypatch.setenv("KVTRIE_CACHE_DIR", str(tmp_path / "cache"))
    return Request(str(model_folder), text=scored, codecs=(), baselines=("fp8",), lengths=(), device="cpu")


@pytest.fixture(scope="module")
def report(model_folder, profile, scored, text_file, questions, tmp_path_factory):
    """The JSON of a run with every row."""
    folder = tmp_path_factory.mktemp("report")
    options = {"profile": profile, "text": scored, "baseline-text": text_file, "baseline-tokens": 10_000}
    options |= {"json": folder / "report.json", "plot": folder / "plot.PNG", "lengths": "256, 640,8000"}
    options |= {"questions": questions, "question-count": 12}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sys, "argv", ["kvtrie", "evaluate", str(model_folder), *(f"--{x}={y}" for x, y in options.items())]
        )
        main()
    assert options["plot"].read_bytes().startswith(b"\x89PNG")
    return json.loads(options["json"].read_text(), parse_constant=pytest.fail)


def test_every_row_is_reported_or_skipped_with_a_reason(report):
    rows = by_name(report["rows"])
    assert {row.name for baseline in BASELINES.values() for row in baseline.rows} < rows.keys()
    assert [rows["original"][name]["value"] for name in ("ratio", "kl", "top1")] == [1, 0, 1]
    for figure in ("ratio", "kl", "cut_kl"):
        assert 0 < rows["high"][figure]["value"] < rows["medium"][figure]["value"] < rows["low"][figure]["value"]
    assert rows["high"]["ratio"]["value"] * rows["high"]["bytes"]["value"] == pytest.approx(640 * 288 * 2)
    assert "cut_kl" not in rows["fp8"]
    assert [length["tokens"] for length in report["lengths"]] == [256, 640]
    assert by_name(report["lengths"][0]["rows"])["high"]["bytes"]["value"] < 0.6 * rows["high"]["bytes"]["value"]
    assert "past the model's context of 768" in report["skipped"]["8,000 tokens"]
    assert {"high", "medium", "low"} <= by_name(report["against_kvtc"]).keys()


def test_baselines_are_shown_as_published_and_with_our_recomputed_tokens(report):
    rows = by_name(report["rows"])
    yardstick = rows["TurboQuant, 4 bits"]
    assert 0 < yardstick["recomputed_kl"]["value"] < yardstick["kl"]["value"]
    assert "recomputed_kl" not in rows["high"]
    assert rows["high"]["kl_over_turboquant"]["value"] == pytest.approx(
        rows["high"]["kl"]["value"] / yardstick["kl"]["value"]
    )


def test_answers_are_scored_after_whole_and_cut_hits(report):
    everything, whole, cut = report["questions"]
    assert [x["hits"] for x in report["questions"]] == ["all", "whole", "cut"]
    assert everything["questions"] == whole["questions"] + cut["questions"] == 12
    rows = by_name(everything["rows"])
    assert (
        0
        == rows["exact"]["answer_kl"]["value"]
        < rows["high"]["answer_kl"]["value"]
        < rows["low"]["answer_kl"]["value"]
    )
    paired = rows["high"]["answer_kl_over_turboquant"]
    assert paired["low"] < paired["value"] < paired["high"]


def test_each_passage_that_is_asked_about_lies_far_back_in_its_hit(tokenizer, questions, tmp_path):
    quizzes = read_quizzes(questions, tokenizer, 640, 100)
    assert [(len(x.prompt), x.reading.hit, len(x.reading.answers)) for x in quizzes[:2]] == [
        (640, 640, 9),
        (640, 480, 7),
    ]
    saved = tmp_path / "saved.jsonl"
    lines = [line.replace('"question"', '"Question"') for line in question_lines(40)]
    saved.write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    assert read_quizzes(saved, tokenizer, 640, 100) == quizzes


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "a", "passage": "b"}', 'line 2: it needs a "question", a "passage", and a list of "answers"'),
        ('{"question": "a", "passage": "b", "answers": ["c"], "title": 3}', 'line 2: its "title"'),
        ("", "too few passages to fill 640 tokens"),
    ],
)
def test_a_bad_file_of_questions_is_named(tokenizer, tmp_path, line, cause):
    (tmp_path / "bad.jsonl").write_text("\n".join([*question_lines(1), line]))
    with pytest.raises(ValueError, match=cause):
        read_quizzes(tmp_path / "bad.jsonl", tokenizer, 640, 10)


def test_our_other_codecs_report_exactness_speed_and_the_guard(report):
    rows = by_name(report["rows"])
    assert rows["exact"]["bit_exact"]
    assert rows["exact-profile"]["bit_exact"]
    assert rows["turbo-2"]["bytes"]["value"] < rows["turbo-4/2"]["bytes"]["value"] < rows["turbo-4"]["bytes"]["value"]
    assert rows["high-no-ids"]["bytes"] != rows["high"]["bytes"]
    high = {name: x["value"] if isinstance(x, dict) else x for name, x in rows["high"].items()}
    seconds_a_gigabyte = 1 / high["encode_gb_s"] + 1 / high["decode_gb_s"]
    assert high["hand_off_break_even_gbit_s"] == pytest.approx(8 * (1 - 1 / high["ratio"]) / seconds_a_gigabyte)
    assert high["frames"] >= max(6, high["refined_frames"], high["fallback_frames"])


@torch.no_grad()
def test_a_domains_figures_are_those_of_its_document(report, model, tokenizer):
    runner, tokens = Runner(model), prompt(800)
    kv = runner.prefill(tokens[:640])
    reference, predicted = (runner.log_probs(x, tokens[640:768]) for x in (kv, quantise_rows(runner, kv, 4)))
    rows = by_name(by_name(report["domains"])["prose"]["rows"])
    assert rows["TurboQuant, 4 bits"]["kl"] == {"value": divergence(reference, predicted), "low": None, "high": None}
    loss = torch.nn.functional.nll_loss(reference[:-1], torch.tensor(tokens[641:768]))
    assert rows["original"]["perplexity"]["value"] == pytest.approx(float(loss.exp()))

    planted = document_trials([Document("", tokens[:768])], tokenizer, WindowShape(640, 128))[0].planted
    following = planted.codes.following
    asked = runner.log_probs(runner.prefill(planted.prefix), following)
    losses = [-float(asked[x - 1, following[x]]) for span in planted.codes.answers for x in range(*span)]
    assert rows["original"]["recall_loss"]["value"] == pytest.approx(sum(losses) / 4, rel=1e-4)


def test_names_stay_text_in_the_table_and_the_plot(report):
    named = report | {"model": "$\\oops{$ <script>&\n"}
    assert "$\\bad{$ <b>&\\x1b[2J" in tables(named)
    assert tables(named).startswith("$\\oops{$ <script>&\\n: 2 documents")
    texts = list(ElementTree.fromstring(plot(named, "svg")).itertext())
    assert "KV cache size against quality: $\\oops{$ <script>&\\n" in texts
    assert {"kvtrie predictive", "KVTC as published", "TurboQuant"} < set(texts)


@pytest.mark.parametrize("gain", [3, math.nan])
def test_a_row_over_its_cap_is_flagged(quick, gain, monkeypatch, tmp_path, capsys):
    def broken(self, sample, rows):
        return (Coded(sample.rows * (gain if row.quality == "high" else 1), 1000) for row in rows)

    monkeypatch.setattr(BASELINES["turboquant"], "code", broken)
    run(replace(quick, baselines=("turboquant",), documents=1, json=tmp_path / "a.json", plot=tmp_path / "a.svg"))
    (flagged,) = (line for line in capsys.readouterr().out.splitlines() if "OVER CAP" in line)
    assert flagged.startswith("  TurboQuant, 4 bits")
    assert flagged.endswith("OVER CAP 0.01")
    rows = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)["rows"]
    assert [row["over_cap"] for row in rows[1:]] == [["kl", "cut_kl"], [], []]


def test_an_interrupted_run_resumes_without_fitting_or_scoring_twice(quick, text_file, monkeypatch, tmp_path):
    monkeypatch.setattr(Kvtc, "rows", Kvtc.rows[:1])
    request = replace(quick, baselines=("kvtc",), baseline_text=text_file, baseline_tokens=10_000)
    whole, prefill, prefills = run(request), Runner.prefill, []

    def interrupted(runner, tokens):
        prefills.append(tokens)
        if len(prefills) == 13 + 2 + 1:
            raise KeyboardInterrupt
        return prefill(runner, tokens)

    monkeypatch.setattr(Runner, "prefill", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(request)
    assert run(request) == whole
    assert len(prefills) == 16 + 2
    assert not list((tmp_path / "cache" / "work").iterdir())


def test_kept_rows_are_reused_when_others_are_added(quick, profile, monkeypatch):
    first = run(replace(quick, keep_work=True))
    assert "needs --profile" in run(replace(quick, codecs=("high",), keep_work=True))["skipped"]["high"]
    monkeypatch.setattr(BASELINES["fp8"], "code", pytest.fail)
    rows = by_name(run(replace(quick, profile=profile, codecs=("high",)))["rows"])
    assert list(rows) == ["original", "high", "fp8"]
    assert rows["fp8"] == by_name(first["rows"])["fp8"]


@pytest.mark.parametrize("architecture", ["gpt2", "deepseek-v3", "gemma-3", "lfm2"])
def test_a_short_model_of_any_kind_samples_its_own_text(quick, architecture, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    model = ARCHITECTURES[architecture].model()
    model.config.max_position_embeddings = 64
    type(model)(model.config).save_pretrained(folder)
    report = run(replace(quick, model=str(folder), text=None, documents=2, baselines=("turboquant", "gear", "kvtc")))
    assert (report["documents"], report["prefix_tokens"], report["domains"][0]["name"]) == (2, 48, "sampled")
    assert by_name(report["rows"])["TurboQuant, 2 bits"]["kl"]["value"] > 0
    assert report["skipped"].keys() == {"recall", "kvtc"} | ({"gear"} if architecture == "deepseek-v3" else set())


@pytest.mark.parametrize(("dtype", "scales"), [("float8_e4m3fn", "max"), ("float8_e5m2", "0.3")])
def test_an_fp8_cache_is_scored_against_itself_and_against_bf16(quick, profile, report, dtype, scales, tmp_path):
    asked = {"codecs": ("exact-profile", "low"), "baselines": ("fp8", "turboquant"), "plot": tmp_path / "plot.svg"}
    narrow = run(replace(quick, profile=profile, kv_dtype=dtype, kv_scales=scales, **asked))
    rows, wide = by_name(narrow["rows"]), by_name(report["rows"])
    assert [rows["original"][name]["value"] for name in ("bytes", "ratio", "bits_a_value", "kl")] == [
        640 * 288,
        1,
        8,
        0,
    ]
    assert rows["exact-profile"]["bit_exact"]
    assert 0 < rows["original"]["bf16_kl"]["value"] < rows["low"]["bf16_kl"]["value"]
    assert rows["low"]["fallback_frames"] == 0
    assert rows["low"]["kl"]["value"] == pytest.approx(wide["low"]["kl"]["value"], rel=0.6)
    assert rows["low"]["ratio"]["value"] == pytest.approx(wide["low"]["ratio"]["value"] / 2, rel=0.4)
    assert narrow["skipped"].keys() == {"fp8"}
    assert "against fp8" in tables(narrow)
    assert "smaller than fp8" in asked["plot"].read_text()


def test_scales_come_back_from_a_report_and_others_reuse_no_row(quick, tmp_path):
    quick = replace(quick, baselines=(), kv_dtype="float8_e4m3fn", keep_work=True)
    measured = run(replace(quick, kv_scales="max"))
    file = tmp_path / "scales.json"
    file.write_text(json.dumps(measured["float8"]["scales"]))
    assert run(replace(quick, kv_scales=str(file))) == measured
    saturated = run(replace(quick, kv_scales="1e-5"))
    assert saturated["rows"][0]["bf16_kl"]["value"] > 10 * measured["rows"][0]["bf16_kl"]["value"]
    file.write_text("[[1, 2]]")
    with pytest.raises(ValueError, match="--kv-scales has 1 pairs"):
        run(replace(quick, kv_scales=str(file)))


@pytest.mark.parametrize("architecture", ["deepseek-v3", "gemma-3", "lfm2"])
@torch.no_grad()
def test_measured_scales_fill_the_range_of_each_plane_and_rows_keep_their_elements(architecture):
    wide, tokens = Runner(ARCHITECTURES[architecture].model()), prompt(40)
    scales = measure_scales(wide, torch.float8_e4m3fn, [tokens])
    runner = Float8Runner(wide, parse_float8("float8_e4m3fn", scales))
    rows = runner.prefill(tokens)
    elements = runner.elements(rows)
    assert all(300 < plane.float().abs().max() <= 448 for plane in runner.planes(elements))
    assert torch.equal(runner.values(elements), rows)
    assert (rows - wide.prefill(tokens)).float().norm() < 0.2 * rows.float().norm()
    whole = runner.log_probs(rows[:0], tokens)[30:]
    assert divergence(whole, runner.log_probs(rows[:30], tokens[30:], prefix=tokens)) < 1e-6


def test_bad_input_is_named_before_the_weights_are_loaded(quick, scored, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "load_model", pytest.fail)
    (tmp_path / "short.txt").write_text(words(700))
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n\n{"text": "a", "domain": []}')
    (tmp_path / "cut.jsonl").write_text('{"text": "a"}\n{"text": ')
    for change, cause in [
        ({"model": str(tmp_path)}, "cannot load the model"),
        ({"text": tmp_path / "absent.txt"}, "does not exist"),
        ({"text": tmp_path / "short.txt"}, "too little text to score.* 768 tokens"),
        ({"text": tmp_path / "bad.jsonl"}, 'line 3: its "domain" must be a string'),
        ({"text": tmp_path / "cut.jsonl"}, "line 2: it is not JSON"),
        ({"profile": tmp_path / "absent"}, "is not a file"),
        ({"profile": scored}, "is not a profile"),
        ({"codecs": ("turbo-4/5",)}, "--codecs has no 'turbo-4/5'"),
        ({"baselines": ("zip",)}, "--baselines has no 'zip'"),
        ({"baselines": ("kvtc",), "baseline_text": scored}, "less any scored documents: too little"),
        ({"baselines": ("kvtc",), "baseline_text": scored, "baseline_tokens": 9}, "--baseline-tokens"),
        ({"kv_dtype": "int8"}, "--kv-dtype is float8_e4m3fn or"),
        ({"kv_scales": "2"}, "--kv-scales needs --kv-dtype"),
        ({"kv_dtype": "float8_e5m2", "kv_scales": "nan"}, "--kv-scales must be positive and finite"),
        ({"kv_dtype": "float8_e5m2", "kv_scales": str(scored)}, "--kv-scales is max, a number or a JSON file"),
        ({"kv_dtype": "float8_e5m2", "kv_scales": "max", "text": None}, "--kv-scales max needs --text"),
        ({"documents": 0}, "--documents"),
        ({"lengths": (8, 0)}, "--lengths"),
        ({"json": tmp_path / "absent" / "a.json"}, "cannot write"),
        ({"json": scored}, "names the same file"),
        ({"plot": tmp_path / "a.pdf"}, "must end in .svg or .png"),
        ({"device": "abacus"}, "device abacus"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(replace(quick, **change))


def test_the_native_program_hands_over_to_python():
    finished = subprocess.run(
        [PROGRAM, "evaluate", "m", "--lengths", "8k"], capture_output=True, text=True, check=False
    )
    assert finished.returncode == 2
    assert "--lengths: write whole numbers" in finished.stderr


def test_text_as_people_save_it_gives_the_same_documents(tokenizer, tmp_path):
    records = [{"Domain": " code ", "TEXT": words(70)}, {"domain": 7, "text": words(70, 1)}, {"text": words(70, 2)}]
    lines = ["\ufeff", *(f"{json.dumps(record)}\r\n  " for record in records)]
    (tmp_path / "a.JSONL").write_bytes("\r\n".join(lines).encode())
    (tmp_path / "b.txt").write_bytes(("\ufeff" + words(70, 3).replace(" ", "\r\n\r\n")).encode())
    domains = ("code", "7", "a.JSONL", "b.txt")
    assert read_documents(tmp_path, tokenizer, SHAPE, 24) == [Document(x, prompt(64, i)) for i, x in enumerate(domains)]


def test_domains_take_turns_and_short_documents_are_joined(tokenizer, tmp_path):
    records = [("long", 200), ("long", 64), ("long", 64), ("short", 40), ("short", 40), ("short", 40)]
    lines = [json.dumps({"domain": name, "text": words(size, seed)}) for seed, (name, size) in enumerate(records)]
    (path := tmp_path / "text.jsonl").write_text("\n".join(lines))
    chosen = [document.tokens for document in read_documents(path, tokenizer, SHAPE, 3)]
    assert chosen == [prompt(64, 0), prompt(64, 1), prompt(40, 3) + prompt(24, 4)]
    assert len(read_documents(path, tokenizer, SHAPE, 24)) == 6


def test_baselines_are_never_fitted_on_a_scored_document(tokenizer, tmp_path):
    (path := tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": words(64, x)}) for x in range(16)))
    windows = read_fitting_windows(path, tokenizer, SHAPE, 10_000, read_documents(path, tokenizer, SHAPE, 3))
    assert sorted(windows) == sorted(prompt(64, seed) for seed in range(3, 16))


def test_each_question_asks_for_a_code_that_was_planted():
    def letters(text, **_):
        return type("Encoding", (), {"input_ids": list(text.encode())})

    (trial,) = document_trials([Document("", [ord("-")] * 1152)], letters, WindowShape(1024, 128))
    planted = trial.planted
    assert (len(planted.prefix), set(trial.tokens), trial.cut % 16) == (1024, {ord("-")}, 0)
    for place, (start, end) in zip((b"harbour", b"library", b"garden", b"station"), planted.codes.answers, strict=True):
        code = bytes(planted.codes.following[start:end])
        assert 100_000 <= int(code) <= 999_999
        assert b"%b is%b." % (place, code) in bytes(planted.prefix)


def test_long_prompts_are_documents_joined_end_to_end(tokenizer):
    documents = [Document("", prompt(64, seed)) for seed in range(5)]
    trials = length_trials(documents, [], tokenizer, SHAPE, 96)
    assert [(x.tokens, x.prefix) for x in trials] == [(prompt(64, i) + prompt(48, i + 1), 96) for i in (0, 2)]
    assert [x.tokens for x in length_trials(documents, [Document("", prompt(112))], tokenizer, SHAPE, 96)] == [
        prompt(112)
    ]
    with pytest.raises(NotApplicableError, match="hold 320 tokens in all, and it needs 416"):
        length_trials(documents, [], tokenizer, SHAPE, 400)


def test_intervals_follow_students_distribution():
    assert [student_quantile(x, 0.95) for x in (1, 3, 23, 1000)] == pytest.approx([12.706, 3.182, 2.069, 1.962], 1e-3)
    assert intervals.mean([4, 5, 6, 9]) == pytest.approx({"value": 6, "low": 2.563, "high": 9.437}, abs=1e-3)
    assert intervals.mean([0, 1, 1], highest=1) == pytest.approx({"value": 2 / 3, "low": 0, "high": 1})
    assert intervals.ratio([2, 20, 200], [1, 10, 100]) == {"value": 2, "low": 2, "high": 2}


def test_bytes_at_equal_kl_are_interpolated_on_the_best_curve_and_never_extrapolated():
    points = [(0.1, 100), (0.001, 10_000)]
    assert bytes_at(points, 0.01) == pytest.approx(1000)
    assert bytes_at(points, 0.0009) == bytes_at(points, 0.11) == math.inf

    def records(kl, size):
        return [{"kl": kl, "bytes": size * spread} for spread in (0.9, 1.0, 1.1)]

    curves = {name: [records(kl, size * scale) for kl, size in points] for name, scale in (("large", 2), ("small", 1))}
    name, share = share_at_equal_kl(records(0.01, 500)[::-1], curves)
    assert name == "small"
    assert 0.4 < share["low"] < share["value"] == pytest.approx(0.5)
    assert 0.5 < share["high"] < 0.62
    assert share_at_equal_kl(records(0.2, 500), curves) is None
