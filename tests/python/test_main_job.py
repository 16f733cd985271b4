"""The main job on a real model: calibrate, then prefill in one process and decode in another."""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

import kvtrie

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


def test_a_real_model_answers_from_predictive_kv(monkeypatch, pytestconfig):
    # Calibration takes minutes, so its profile is kept until the package changes.
    monkeypatch.setenv("KVTRIE_CACHE_DIR", str(pytestconfig.cache.mkdir(f"demo-{installed_code_digest()}")))
    printed = demo("--prompt", LICENCE)
    assert "quick, small profile" in printed
    assert number(rows(printed, "Sent")[0].split("ratio")[1]) > 12
    tokens, reused = number(rows(printed, "Prompt")[1]), number(rows(printed, "Reused")[1])
    assert 2000 < tokens - 40 < reused < tokens
    for cached, uncached in zip(rows(printed, "From fetched KV"), rows(printed, "Uncached"), strict=True):
        assert cached.split()[:4] == uncached.split()[:4]
    assert "Apache" in " ".join(rows(printed, "From fetched KV"))


def test_the_demo_takes_another_model_prompt_and_question(model_folder, tmp_path):
    document = tmp_path / "document.txt"
    document.write_bytes(b"\xef\xbb\xbf" + b"w5 w6 w7 w8\r\n" * 50)
    printed = demo("--model", model_folder, "--prompt", document, "--question", "w9 w9", "--quality", "exact")
    assert rows(printed, "Prompt")[0] == "202 tokens, of which the decoder fetched 201"
    assert number(rows(printed, "Reused")[1]) == 192
