"""`kvtrie replay`, and real nodes under the same requests."""

import json
import random
import subprocess
from array import array
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from trace_player import compare, kvtrie_json

from kvtrie.node_process import PROGRAM
from kvtrie.vllm.trace import Trace

LLAMA_8B = ("--layers", 32, "--heads", 8, "--head-dim", 128)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Short conversations that return too late for LRU, among long prompts that never do."""
    chance = random.Random(1)
    lines = []
    for start in range(1200):  # The guard waits 1,024 requests before it trusts a policy that has had no effect.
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
    for point in shown["curve"]:
        assert max(point["s3fifo_hit_ratio"], point["arc_hit_ratio"]) <= point["belady_hit_ratio"]
    plot = ElementTree.parse(tmp_path / "plot.svg")
    assert [len(curve.get("points").split()) for curve in plot.findall("{*}polyline")] == [len(shown["curve"])] * 5
    texts = [text.text for text in plot.findall("{*}text")]
    assert {"S3-FIFO", "ARC", plot.findtext("{*}title")} <= set(texts)
    assert any(text.startswith(f"Advised: {shown['capacity_blocks']} blocks") for text in texts)


def test_each_node_has_its_share_of_all_replicas(trace):
    one, six = (
        kvtrie_json("replay", trace, *LLAMA_8B, "--capacity-blocks", 600, *flags)
        for flags in ([], ["--nodes", 6, "--replicas", 2])
    )
    for size in ("disk_bytes", "memory_alone_bytes"):
        assert six["each_node"][size] == pytest.approx(one[size] * 2 / 6)


def test_the_cluster_is_credited_only_with_what_the_engines_would_miss(tmp_path):
    """Five conversations of three turns share a system prompt of 100 tokens, and a turn adds 200."""
    lines = [{"block_size": 100, "hash_ids": [0, *[talk] * 2 * turn]} for turn in (1, 2, 3) for talk in range(5)]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def saved(*flags):
        shown = kvtrie_json("replay", path, "--capacity-blocks", 100, "--prefill-rate", 50, *flags)
        assert shown["saved_seconds"] == shown["saved_tokens"] / 50
        return shown.get("engines", {}).get("saved_tokens"), shown["saved_tokens"]

    most = 4 * 100 + 5 * (300 + 500)
    assert saved() == (None, most)
    assert saved("--engine-tokens", 300) == (14 * 100, most - 14 * 100)
    # In turn, a conversation meets the engine of its first turn only with its third.
    assert saved("--engine-tokens", 9999, "--engines", 2, "--routing", "round-robin") == (2300, most - 2300)
    assert saved("--engine-tokens", 9999, "--engines", 2) == (most, 0)
    assert b"adds nothing" in subprocess.check_output([PROGRAM, "replay", path, "--engine-tokens", "9999"])


def recorded(path, prompts):
    recorder = Trace(str(path))
    for tokens in prompts:
        request = SimpleNamespace(
            num_prompt_tokens=len(tokens), num_tokens=len(tokens), arrival_time=0, lora_request=None
        )
        prompt = SimpleNamespace(tokens=array("I", tokens), salt="", media=[])
        recorder.record(SimpleNamespace(request=request, prompt=lambda _, prompt=prompt: prompt))
    recorder.close()
    return path


@pytest.mark.parametrize(
    ("shared", "length", "block_tokens"), [(210, 300, 16), (5000, 6000, 64), (90_000, 131_072, 256)]
)
def test_the_connectors_trace_shows_the_reuse_of_short_and_long_prompts(tmp_path, shared, length, block_tokens):
    path = recorded(tmp_path / "trace.jsonl", ([0] * shared + [number] * (length - shared) for number in range(1, 5)))
    shown = kvtrie_json("replay", path, "--capacity-blocks", 9999)
    assert (shown["block_tokens"], shown["requested_tokens"]) == (block_tokens, 4 * length)
    step = 16 if shared < 4096 else 256
    assert shown["saved_tokens"] == 3 * (shared // step * step)
    coarse = kvtrie_json("replay", path, "--capacity-blocks", 9999, "--block-tokens", 512)
    assert coarse["saved_tokens"] == 3 * (shared // 512 * 512)
    assert path.stat().st_size < 4 * 12_000


def test_bad_input_is_refused_with_its_cause(trace, tmp_path):
    cut = tmp_path / "cut.jsonl"
    cut.write_text("".join(trace.read_text().splitlines(keepends=True)[:7])[:-5])
    mixed = tmp_path / "mixed.jsonl"
    mixed.write_text('{"hash_ids": [1]}\n{"hash_ids": [1], "block_size": 16}\n')
    for arguments, cause in [
        ([mixed], "line 2: its block_size"),
        ([trace, "--engines", "4"], "--engine-tokens"),
        ([trace, "--replicas", "2"], "--model"),
        ([trace, "--prefill-rate", "nan"], "above zero"),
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
