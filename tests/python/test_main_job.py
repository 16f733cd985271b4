"""The main job on a real model: calibrate, then prefill in one process and decode in another."""

import functools
import hashlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvtrie
from kvtrie import _native
from kvtrie.calibration.procedure import round_trip
from kvtrie.offline.loading import choose_placement, load_model, load_tokenizer
from kvtrie.offline.readings import continuation
from kvtrie.offline.runner import Runner, Sample, divergence
from kvtrie.offline.turboquant import quantise_rows

LICENCE = Path(__file__).parents[2] / "LICENSE"


def demo(*arguments):
    finished = subprocess.run(
        [sys.executable, "-m", "kvtrie.demo", *arguments], capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def rows(printed, label):
    return [" ".join(text.split()) for text in re.findall(rf"^  {label} +(.*(?:\n {{19}}.*)*)", printed, re.MULTILINE)]


def number(text):
    return float(re.search(r"[\d,.]+", text)[0].replace(",", ""))


def installed_code_digest():
    files = sorted(path for path in Path(kvtrie.__file__).parent.rglob("*") if path.suffix in (".py", ".so"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


@torch.no_grad()
def licence_divergences(profile):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    runner, text = (
        Runner(load_model(name, choose_placement("cpu"))),
        load_tokenizer(name)(LICENCE.read_text()).input_ids,
    )
    codec, scores = _native.LocalCodec(runner.geometry, profile.read_bytes()), []
    for start in (0, 600, 1100):
        tokens = text[start : start + 1152]
        sample = Sample(tokens, runner.prefill(tokens[:1024]))
        read = functools.partial(continuation(tokens, 1024, 128).predict, runner, tokens)
        ours = read(round_trip(runner, codec, "high", sample)[0], recomputes=True)
        original, theirs = read(sample.rows), read(quantise_rows(runner, sample.rows, 4))
        scores.append([divergence(original, ours), divergence(original, theirs)])
    return torch.tensor(scores).mean(0).tolist()


def test_a_real_model_answers_from_exact_kv(tmp_path):
    (tmp_path / "start.txt").write_text(LICENCE.read_text()[:1200])
    printed = demo("--prompt", tmp_path / "start.txt", "--quality", "exact")
    assert number(rows(printed, "Reused")[1]) > 200
    assert "terms and conditions" in " ".join(rows(printed, "From fetched KV")).lower()


@pytest.mark.calibrates_real_model
def test_a_real_model_answers_from_predictive_kv(monkeypatch, pytestconfig):
    # Calibration takes minutes, so its profile is kept until the package changes.
    folder = pytestconfig.cache.mkdir(f"demo-{installed_code_digest()}")
    monkeypatch.setenv("KVTRIE_CACHE_DIR", str(folder))
    printed = demo("--prompt", LICENCE)
    assert "quick, small profile" in printed
    assert number(rows(printed, "Sent")[0].split("ratio")[1]) > 12
    tokens, reused = number(rows(printed, "Prompt")[1]), number(rows(printed, "Reused")[1])
    assert 2000 < tokens - 100 < reused < tokens
    assert "Apache" in " ".join(rows(printed, "From fetched KV"))

    # Greedy answers part at any near tie, so the quality itself is measured. The profile has seen no legal text.
    ours, turboquant = licence_divergences(next(folder.glob("demo/*.kvprofile")))
    assert ours < 1.25 * turboquant


def test_the_demo_takes_another_model_prompt_and_question(model_folder, tmp_path):
    document = tmp_path / "document.txt"
    document.write_bytes(b"\xef\xbb\xbf" + b"w5 w6 w7 w8\r\n" * 50)
    printed = demo("--model", model_folder, "--prompt", document, "--question", "w9 w9", "--quality", "exact")
    assert rows(printed, "Prompt")[0] == "202 tokens, of which the decoder fetched 201"
    assert number(rows(printed, "Reused")[1]) == 192
