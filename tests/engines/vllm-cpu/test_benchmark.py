"""Runs the benchmark of vLLM servers for a moment, so that it does not rot."""

import json
import subprocess
import sys
from pathlib import Path

from test_disaggregated import model  # noqa: F401

BENCHMARK = Path(__file__).parents[2] / "benchmarks/vllm_serving.py"


def test_it_replays_a_conversation(model, tmp_path):  # noqa: F811
    turn = [{"role": "user", "content": "Tell me more. " * 60}, {"role": "assistant", "content": "Gladly."}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": 3 * turn}))
    command = [sys.executable, BENCHMARK, model, tmp_path / "chat.jsonl", "--small", tmp_path / "small"]
    assert "reusable tokens were loaded" in subprocess.check_output(command, text=True)
