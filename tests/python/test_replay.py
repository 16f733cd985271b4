"""`kvtrie replay`, and real nodes under the same requests."""

import json
import random
import subprocess
from xml.etree import ElementTree

import pytest
from trace_player import compare, kvtrie_json

from kvtrie.node_process import PROGRAM

LLAMA_8B = ("--layers", 32, "--heads", 8, "--head-dim", 128)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Short conversations that return too late for LRU, among long prompts that never do."""
    chance = random.Random(1)
    lines = []
    for start in range(450):
        returns = chance.random() < 0.4
        ids = [chance.getrandbits(53) for _ in range(3 if returns else chance.randrange(12, 30))]
        for turn in range(4 if returns else 1):
            lines.append({"timestamp": 1_800_000_000_000 + 1000 * start + 85_500 * turn, "hash_ids": ids})
            ids = [*ids, chance.getrandbits(53)]
    path = tmp_path_factory.mktemp("trace") / "trace.jsonl"
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


@pytest.mark.parametrize(("nodes", "policy"), [(1, "reuse"), (1, "lru")])
def test_a_real_node_agrees_with_replay_and_holds_what_it_advises(trace, nodes, policy):
    found = compare(trace, 1100, nodes, policy)
    assert 1100 <= found["blocks"] < 1200
    assert found["real"] == pytest.approx(found["replay"], abs=0.01)
    if policy == "reuse":
        assert found["real"] > found["lru"] + 0.05
        assert found["unwritten"] > 0.1
    else:
        assert found["unwritten"] == 0


def test_without_a_capacity_it_advises_one_and_draws_the_curve(trace, tmp_path):
    shown = kvtrie_json("replay", trace, *LLAMA_8B, "--compression", 50, "--plot", tmp_path / "plot.svg")
    assert shown["belady_hit_ratio"] >= shown["hit_ratio"] >= 0.9 * shown["unlimited_hit_ratio"] > 0
    assert shown["curve"][-1]["lru_hit_ratio"] == shown["unlimited_hit_ratio"]
    stored = shown["capacity_blocks"] * 512 * (128 << 10) / 50
    records = shown["capacity_blocks"] * 2 * 2048
    assert shown["disk_bytes"] == pytest.approx((stored + records) / 0.7, rel=0.03)
    assert shown["memory_alone_bytes"] == pytest.approx(stored * 32 / 27, rel=0.03)
    curves = ElementTree.parse(tmp_path / "plot.svg").findall("{*}polyline")
    assert [len(curve.get("points").split()) for curve in curves] == [len(shown["curve"])] * 3


def test_bad_input_is_refused_with_its_cause(trace, tmp_path):
    cut = tmp_path / "cut.jsonl"
    cut.write_text("".join(trace.read_text().splitlines(keepends=True)[:7])[:-5])
    for arguments, cause in [
        ([cut], "line 7: "),
        ([tmp_path / "absent"], "No such file"),
        ([tmp_path], "Is a directory"),
        ([trace, "--capacity-blocks", "-1"], "--capacity-blocks"),
        ([trace, "--policy", "fifo"], "--policy"),
        ([trace, "--layers", "32"], "requires"),
        ([trace, "--plot", trace], "overwrite"),
    ]:
        finished = subprocess.run([PROGRAM, "replay", *arguments], capture_output=True, text=True, check=False)
        assert (finished.returncode > 0, finished.stdout, cause in finished.stderr) == (True, "", True), finished.stderr
