"""`kvtrie status`, `drop`, `drain` and `bench`, against real nodes."""

import json
import signal
import subprocess
from contextlib import ExitStack

import pytest
import torch
from engine_support import make_clients_patient
from made_up import MadeUpModel
from support import wait_until

from kvtrie import _native
from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses

SMALL_BENCH = ("--prompts", "6", "--tokens", "300", "--layers", "2", "--heads", "2", "--duration", "50ms")


def kvtrie(*arguments, fails=False):
    finished = subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, timeout=60, check=False)
    assert (finished.returncode > 0) == fails, finished.stderr
    return finished.stdout + (finished.stderr if fails else "")


def status(node):
    return json.loads(kvtrie("status", node.address, "--json"))


def states(node):
    return {one["address"]: one["state"] for one in status(node)["nodes"]}


@pytest.fixture
def start(monkeypatch):
    """Starts nodes that list each other, each with its own further flags."""
    make_clients_patient(monkeypatch)
    with ExitStack() as running:

        def start_nodes(*flags):
            addresses = free_addresses(len(flags))
            common = ("--peers", ",".join(addresses), "--member-timeout", "2s")
            return [
                running.enter_context(NodeProcess(*common, *own, listen=address))
                for address, own in zip(addresses, flags, strict=True)
            ]

        yield start_nodes


def settle(nodes):
    wait_until(lambda: all(list(states(node).values()) == ["up"] * len(nodes) for node in nodes))
    return nodes


def test_status_shows_nodes_tiers_hit_rates_and_models(start, tmp_path):
    on_disk, in_memory = settle(start(["--data-dir", tmp_path, "--name", "first"], []))
    model = MadeUpModel(in_memory.address, "tiny \x1b[2J\x9b\n", weights="w")
    model.put(0, 512)
    assert (model.get(0, 512), model.get(1000, 512)) == (512, 0)

    shown = status(on_disk)
    assert (shown["cluster"], shown["replicas"], shown["hit_rate"]) == ("kvtrie", 2, 0.5)
    nodes = {node["name"]: node for node in shown["nodes"]}
    assert (nodes["first"]["disk"]["bytes"] > 0, nodes[in_memory.address]["disk"]) == (True, None)
    assert all(node["segments"] == 2 and node["memory"]["bytes"] > 512 * 512 for node in nodes.values())
    [listed] = shown["models"]
    assert (listed["name"], listed["tokens"], listed["fields"]["dtype"]) == ("tiny \x1b[2J\x9b\n", 1024, "float32")

    text = kvtrie("status", in_memory.address)
    assert "Cluster kvtrie: 2 members, 2 replicas; 50.0% of tokens hit" in text
    assert f"{on_disk.address} (first)  up" in text
    assert f"{listed['id']}  tiny ?[2J??  default  float32  exact    4         1024" in text


def test_status_names_a_node_that_is_gone_and_why(start):
    stays, dies = settle(start([], []))
    dies.process.kill()
    wait_until(lambda: states(stays)[dies.address] == "absent")
    text = kvtrie("status", stays.address)
    assert "more replicas than members" in text
    assert f"\n{dies.address}: failed to connect" in text


def test_a_node_of_another_cluster_is_refused_by_name(start):
    red, blue = start(["--cluster", "red"], ["--cluster", "blue"])
    complaint = f"{blue.address}: the node belongs to the cluster 'blue', and its caller to 'red'"
    wait_until(lambda: complaint in kvtrie("status", red.address))
    assert complaint in red.logged()


def test_drop_empties_a_model_and_then_a_tenant_on_every_node(start):
    nodes = settle(start([], [], []))
    old, new = MadeUpModel(nodes[0].address, "old"), MadeUpModel(nodes[0].address, "new")
    for model in (old, new):
        model.put(0, 2048)
    assert "No segment had that name" in kvtrie("drop", nodes[1].address, "--model", "old", "--tenant", "other")
    assert "Dropped 16 segments (2.0 MiB)" in kvtrie("drop", nodes[1].address, "--model", "old")
    assert (old.get(0, 2048), new.get(0, 2048)) == (0, 2048)
    old.put(0)
    assert old.get(0) == 256

    nodes[2].process.send_signal(signal.SIGSTOP)
    try:
        said = kvtrie("drop", nodes[0].address, "--tenant", "default", "--timeout", "3s")
    finally:
        nodes[2].process.send_signal(signal.SIGCONT)
    assert f"{nodes[2].address} has not confirmed it" in said
    wait_until(lambda: status(nodes[2])["models"] == [])


def test_drop_erases_a_salt_that_has_moved_and_fails_while_a_node_cannot_confirm(start, tmp_path):
    stays, leaves = settle(start(["--replicas", "1", "--data-dir", tmp_path], ["--replicas", "1"]))
    model = MadeUpModel(stays.address)
    for number, salt in enumerate(["ann", "bob"]):
        model.put(number, 32 * 256, salt=salt)
    kvtrie("drain", leaves.address)

    assert "No segment had that salt" in kvtrie("drop", stays.address, "--salt", "Ann")
    assert "Dropped" in kvtrie("drop", stays.address, "--salt", "ann")
    assert (model.get(0, 32 * 256, salt="ann"), model.get(1, 32 * 256, salt="bob")) == (0, 32 * 256)
    stored = b"".join(region.read_bytes() for region in tmp_path.rglob("*.region"))
    assert [model.kv(number, 256)[0, 0, 0].tobytes() in stored for number in (0, 1)] == [False, True]

    leaves.process.kill()
    assert "the erasure is not complete" in kvtrie("drop", stays.address, "--salt", "bob", fails=True)


def test_drain_hands_over_the_only_copies(start):
    slow = ["--replicas", "1", "--move-rate", "2MiB"]
    stays, leaves = settle(start(slow, slow))
    model = MadeUpModel(stays.address)
    model.put(0, 32 * 256)
    assert "goes on draining" in kvtrie("drain", leaves.address, "--wait", "1ms", fails=True)
    assert "takes blocks again" in kvtrie("drain", leaves.address, "--undo")
    wait_until(lambda: states(stays)[leaves.address] in ("up", "moving"))

    assert "it can be stopped" in kvtrie("drain", leaves.address)
    assert states(leaves)[leaves.address] == "drained"
    assert "no other node could take" in kvtrie("drain", stays.address, fails=True)
    leaves.process.kill()
    assert model.get(0, 32 * 256) == 32 * 256


def test_drain_fails_if_the_others_refuse_something(start):
    alike = ["--replicas", "1", "--weight", "1"]
    stays, leaves = settle(start([*alike, "--memory", "4MiB"], alike))
    model = MadeUpModel(stays.address)
    for number in range(40):
        model.put(number)
        model.client.pin(model.tokens(number, 256), "", 60)
    for _ in range(2):
        assert "the other nodes had no room for" in kvtrie("drain", leaves.address, fails=True)


def test_a_draining_node_that_is_left_alone_is_not_drained(start):
    crawling = ["--replicas", "1", "--move-rate", "64KiB"]
    dies, leaves = settle(start(crawling, crawling))
    MadeUpModel(dies.address).put(0, 32 * 256)
    kvtrie("drain", leaves.address, "--wait", "0s")
    dies.process.kill()
    wait_until(lambda: states(leaves)[dies.address] == "absent")
    assert states(leaves)[leaves.address] == "draining"
    assert "no other node could take" in kvtrie("drain", leaves.address, fails=True)


def test_bench_reports_each_call_and_checks_an_earlier_run(start):
    nodes = settle(start([], []))
    for salt in "abcde":  # On a busy machine a put may leave out a replica.
        run = kvtrie("bench", nodes[0].address, *SMALL_BENCH, "--salt", salt, "--codec", "raw", "--json")
        figures = json.loads(run)
        if figures["put"]["frame_bytes_per_second"] >= figures["put"]["tokens_per_second"] * 1024 * 2:
            break
    assert (figures["put"]["calls"], figures["token_bytes"], figures["wrong_reads"]) == (6, 1024, 0)
    for call in (figures["put"], figures["lookup"], figures["get"]):
        assert (call["hit_rate"], call["shortfalls"]) == (1, {})
        assert 0 < call["latency_seconds"]["p50"] <= call["latency_seconds"]["p99"] <= call["seconds"]
    for call, copies in ((figures["put"], 2), (figures["get"], 1)):
        assert call["frame_bytes_per_second"] == pytest.approx(call["tokens_per_second"] * 1024 * copies, rel=0.02)

    nodes[0].process.kill()
    again = ("bench", nodes[1].address, *SMALL_BENCH, "--read-only", "--salt")
    assert kvtrie(*again, salt).count("100.0%") == 2
    assert "no read gave any KV" in kvtrie(*again, "other", fails=True)


def test_bench_fails_on_kv_that_it_did_not_write(node):
    geometry = _native.Geometry("bfloat16", [_native.LayerGeometry(2, 64, 64, [], False, 1.0)] * 2)
    identity = _native.ModelIdentity("kvtrie-bench", "", "", geometry)
    impostor = _native.Client(_native.ClientOptions(node.address, identity, "exact", None))
    zeros = torch.zeros(2, 300, 64, dtype=torch.bfloat16)
    impostor.put(list(range(300)), "s/300", [(zeros, zeros)] * 2, _native.Provenance("exact", 0), 60)
    said = kvtrie("bench", node.address, *SMALL_BENCH[2:], "--prompts", "1", "--salt", "s", fails=True)
    assert "gave other KV than was written" in said


@pytest.mark.parametrize("command", [["status"], ["drop", "--model", "m"], ["drain"], ["bench"]])
def test_an_address_that_is_wrong_or_dead_is_named(command):
    assert "'7420' is not an address: write HOST:PORT" in kvtrie(*command, "7420", fails=True)
    with NodeProcess() as node:
        node.process.kill()
    assert f"{node.address}: failed to connect" in kvtrie(*command, node.address, fails=True)


def test_a_bad_flag_is_named():
    with NodeProcess() as node:
        for arguments, cause in [
            (["drop"], "with --model, --tenant or --salt"),
            (["drop", "--model", "", "--tenant", "default"], "--model: it is empty"),
            (["drain"], "no other node could take"),
            (["status", "--timeout", "5"], "--timeout"),
            (["bench", "--tokens", "-1"], "--tokens"),
            (["bench", "--transport", "pigeon"], "choose auto, tcp, ucx or grpc"),
            (["bench", "--duration", "2h"], "limit of 1h"),
            (["bench", "--read-only"], "requires --salt"),
            (["bench", "--tokens", "4000000", "--layers", "512", "--heads", "512"], "half of this machine's memory"),
        ]:
            assert cause in kvtrie(*arguments, node.address, fails=True)
