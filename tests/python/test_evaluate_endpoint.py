"""`kvtrie evaluate --endpoint`, against a mock engine whose true KL is known."""

import json
import random
import statistics
import subprocess
import sys

import numpy as np
import pytest
from aiohttp import web
from mock_engine import MockEngine
from mock_scoring_engine import BOS, VOCABULARY, ScoringEngine, kl, listed, log_softmax

from kvtrie.__main__ import main
from kvtrie.evaluation.endpoint import trial
from kvtrie.evaluation.endpoint.divergence import divergence

PREFIX = 192  # With 64 more, what the mock's context holds.


def words(count, seed=0):
    return " ".join(f"w{token}" for token in random.Random(seed).choices(range(3, VOCABULARY), k=count))


@pytest.fixture
def server():
    with MockEngine() as engine:
        yield engine


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.jsonl"
    path.write_text("\n".join(json.dumps({"text": words(PREFIX, seed)}) for seed in range(4)))
    return path


@pytest.fixture
def evaluate(server, text, tmp_path, monkeypatch):
    """Gives the exit status or message, and the JSON."""
    monkeypatch.setattr(trial, "_PAUSE_SECONDS", 0)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def run(engine, *flags, model="m"):
        server.answer = engine.answer if isinstance(engine, ScoringEngine) else engine
        (output := tmp_path / "report.json").unlink(missing_ok=True)
        arguments = [model, "--endpoint", server.url, "--text", text, "--json", output, *flags]
        monkeypatch.setattr(sys, "argv", ["kvtrie", "evaluate", *map(str, arguments)])
        try:
            status = main() or 0
        except SystemExit as end:
            status = end.code
        return status, json.loads(output.read_text()) if output.exists() else None

    return run


def completions(server):
    return [seen.body for seen in server.seen if seen.path == "/v1/completions"]


@pytest.mark.parametrize("error", [0.1, 1.0, None])
def test_the_estimate_has_no_bias_even_if_the_lists_share_no_token(error):
    logits, errors = 2 * np.random.default_rng(0).normal(size=(2, VOCABULARY))
    reference, other = log_softmax(logits), log_softmax(logits + error * errors if error else -logits)
    estimates = [divergence(listed(reference, x), listed(other, x), x) for x in range(VOCABULARY)]
    assert np.exp(other) @ estimates == pytest.approx(kl(reference, other))
    assert min(estimates) > 0.05 * kl(reference, other)  # The lists alone show a share of it, whatever is drawn.


def test_a_token_that_is_impossible_gives_a_large_finite_estimate():
    assert 10 < divergence({1: 0.0, 2: -9999.0}, {1: -9999.0, 2: 0.0}, 2) < 200


def test_it_finds_the_true_kl_of_loaded_kv(evaluate, server, capsys):
    engine = ScoringEngine(error=0.1)
    status, figures = evaluate(engine)
    assert (status, figures["passed"], figures["max_kl"], figures["quality"]) == (0, True, 0.01, "high")
    assert figures["kl"]["value"] == pytest.approx(statistics.fmean(engine.true_kls), rel=0.1)
    assert figures["noise_kl"]["value"] == pytest.approx(0, abs=1e-12)
    assert 0.8 < figures["top1"]["value"] < figures["noise_top1"]["value"] == 1
    assert (figures["documents"], figures["least_loaded_tokens"], len(figures["scores"])) == (4, PREFIX - 1, 4)
    assert "PASS: the difference is within the limit of 0.01" in capsys.readouterr().out
    requests = completions(server)
    assert len(requests) <= 4 * 5
    assert len({body["cache_salt"] for body in requests}) == len(requests) - 4  # Only a store and its load share one.


@pytest.mark.parametrize(
    ("quality", "error", "noise", "flags", "expected"),
    [
        ("high", 0.22, 0, [], 3),
        ("medium", 0.22, 0, [], 0),
        ("high", 0.22, 0, ["--max-kl", "0.04"], 0),
        ("low", 0.22, 0, ["--max-kl", "0.01"], 3),
        ("high", 0.05, 0.2, [], 0),
        ("exact", 0, 0.1, [], 0),
        ("exact", 0.1, 0.02, [], 3),
        ("other", 0, 0, ["--max-kl", "0.1"], 0),
    ],
)
def test_it_exits_with_3_past_the_limit(evaluate, quality, error, noise, flags, expected):
    status, figures = evaluate(ScoringEngine(quality, error, noise), "--documents", 2, *flags)
    assert (status, figures["passed"], figures["documents"]) == (expected, not expected, 2)
    assert figures["noise_kl"]["value"] == pytest.approx(noise**2 / 2, rel=0.4, abs=1e-12)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"connector": False}, "does not run kvtrie's connector"),
        ({"stores": False}, "stored 0 of a prompt's 192 tokens"),
        ({"measure_skips_local_cache": False}, "loaded 0 of the 192 tokens"),
        ({"lost_tokens": 80}, "loaded 111 of the 192 tokens"),
        ({"obeys_off": False}, "a request that opted out"),
        ({"raw_logprobs": False}, "--logprobs-mode"),
        ({"quality": "other"}, "'other' has no cap: give --max-kl"),
        ({"key": "k"}, "set VLLM_API_KEY"),
    ],
)
def test_it_never_passes_a_server_that_it_could_not_measure(evaluate, fault, cause):
    engine = ScoringEngine()
    vars(engine).update(fault)
    message, figures = evaluate(engine)
    assert cause in message
    assert figures is None


def test_a_load_that_fails_at_first_is_tried_again_with_the_key(evaluate, monkeypatch):
    engine = ScoringEngine(error=0.1)
    engine.failing_loads, engine.key = 2, "k"
    monkeypatch.setenv("VLLM_API_KEY", "k")
    status, figures = evaluate(engine, "--documents", 1)
    assert (status, figures["kl"]["value"]) == (0, pytest.approx(statistics.fmean(engine.true_kls), rel=0.3))


@pytest.mark.parametrize(("template", "role"), [(True, 2), (False, 0)])
def test_a_conversation_as_windows_saves_it_gets_the_servers_template(evaluate, server, text, template, role):
    record = {"Messages": [{"role": "user", "content": words(PREFIX)}]}
    text.write_bytes(f"\ufeff{json.dumps(record)}\r\n\r\n".encode())
    engine = ScoringEngine()
    engine.chat_template = template
    assert evaluate(engine)[0] == 0
    assert completions(server)[0]["prompt"] == [BOS, role, *(int(word[1:]) for word in words(PREFIX - 2).split())]


def test_bad_input_is_refused_before_any_completion(evaluate, server, text, tmp_path):
    (short := tmp_path / "short.txt").write_text(words(10))
    for flags, cause in [
        (["--documents", 0], "--documents must be at least 1"),
        (["--max-kl", "nan"], "--max-kl must be"),
        (["--profile", text], "--profile does not go with --endpoint"),
        (["--keep-work"], "--keep-work does not go with --endpoint"),
        (["--text", tmp_path / "absent.txt"], "does not exist"),
        (["--text", short], "too little text"),
        (["--json", text], "names the same file"),
    ]:
        assert cause in evaluate(ScoringEngine(), *flags)[0]
    assert "has no model 'x': it serves 'm'" in evaluate(ScoringEngine(), model="x")[0]
    assert not completions(server)


def test_a_server_that_is_not_vllm_is_named_as_such(evaluate, server):
    for reply, cause in [("<html>", "does not answer in JSON"), ("[]", "does not answer as vLLM does")]:

        async def answer(request, body, reply=reply):
            return web.Response(text=reply)

        assert cause in evaluate(answer)[0]
    server.stop()
    assert "/v1/models does not answer: " in evaluate(ScoringEngine())[0]
    server.start()


def test_it_runs_without_pytorch_or_numpy(server, text):
    server.answer = ScoringEngine().answer
    launch = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None; import kvtrie.__main__ as m; m.main()"
    command = [sys.executable, "-c", launch, "evaluate", "m", "--endpoint", server.url]
    assert "--endpoint needs --text" in subprocess.run(command, capture_output=True, text=True).stderr
    finished = subprocess.run([*command, "--text", text, "--documents", "1"], capture_output=True, text=True)
    assert (finished.returncode, "PASS" in finished.stdout) == (0, True), finished.stderr
