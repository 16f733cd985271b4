"""What the connector must do in any scheduler. A module that imports these gives them the fixture `start`."""

import json
import logging
import signal
import socket
import subprocess
import time
from unittest.mock import Mock

import pytest
from engine_support import make_clients_patient, prompt
from oracle import Run

from kvtrie.engine import audit
from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses
from kvtrie.vllm import costs, lookups, usage

HAND_OFF = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}


@pytest.fixture(autouse=True)
def _slow_model(monkeypatch):
    """The oracle computes faster than anything loads, so each token is said to take a second."""
    monkeypatch.setattr(costs.Costs, "prefill_seconds", lambda _, begin, end: float(end - begin))
    monkeypatch.setattr(costs, "_LOOKUP_SECONDS", (10.0, 10.0))


@pytest.fixture
def node():
    with NodeProcess() as started:
        yield started


@pytest.mark.parametrize("model", ["full", "windows"])
def test_a_conversation_hits_on_its_prompts_and_its_generated_tokens(start, node, model):
    engine = start(node.address, model)
    first = engine.ask(prompt(900), new_tokens=400)
    assert first.computed == 1299
    second = engine.ask(first.conversation + prompt(100, 1), new_tokens=20)
    assert second.computed == 1400 + 19 - 1296
    assert engine.ask(second.conversation + prompt(30, 2)).computed == 1450 - 1408
    assert engine.ask(first.prompt[:500] + prompt(100, 3)).computed == 600 - 496
    assert engine.counts["loaded_tokens"] == 1296 + 1408 + 496


@pytest.mark.parametrize("model", ["full", "windows"])
@pytest.mark.parametrize("length", [2, 257, 512, 1001])
def test_decode_computes_one_token_of_a_prompt_that_was_handed_off(start, node, model, length):
    engine = start(node.address, model)
    prefill = engine.submit(Run(prompt(length), params=HAND_OFF))
    while not prefill.has_finished:
        engine.step()
    assert prefill.reply["do_remote_prefill"]
    decode = engine.ask(prefill.prompt, params=prefill.reply, new_tokens=5)
    assert (decode.computed, decode.reply["kvtrie_loaded_tokens"]) == (5, length - 1)
    assert "kvtrie_cause" not in decode.reply


def status_once(node, **usage):
    """Engines report without waiting."""
    give_up = time.monotonic() + 60
    while True:
        shown = json.loads(subprocess.check_output([PROGRAM, "status", node.address, "--json"]))
        if usage.items() <= shown["usage"].items():
            return shown
        assert time.monotonic() < give_up, shown["usage"]
        time.sleep(0.05)


def by_cause(engine, name):
    return {series.split('"')[1]: count for series, count in engine.counts.items() if series.startswith(name + "{")}


def test_only_what_prefill_is_spared_counts_as_saved(start, node):
    engine = start(node.address)

    def hand_off(tokens):
        assert engine.ask(tokens, params=engine.ask(tokens, params=HAND_OFF).reply).computed == 1

    hand_off(prompt(401))
    shown = status_once(node, prompt_tokens=401, reused_tokens=0, hand_off_tokens=400, saved_prefill_seconds=0)
    assert shown["hit_rate"] == 0
    hand_off(prompt(401) + prompt(200, 1))
    shown = status_once(node, prompt_tokens=1002, reused_tokens=400, hand_off_tokens=1000, saved_prefill_seconds=400)
    assert (shown["hit_rate"], shown["usage"]["missed_hand_offs"]) == (0.4, 0)
    names = "found_tokens", "reused_tokens", "hand_off_tokens", "hand_offs"
    assert [engine.counts[name] for name in names] == [400, 400, 1000, 2]


def test_what_the_engines_own_cache_has_is_no_saving(start, node):
    engine = start(node.address, caching=True)
    replies = [engine.ask(prompt(330), params={"kvtrie": "on"}).reply for _ in range(2)]
    assert [(reply["kvtrie_local_tokens"], reply["kvtrie_found_tokens"]) for reply in replies] == [(0, 0), (320, 0)]
    status_once(node, prompt_tokens=660, local_tokens=320, reused_tokens=0)


@pytest.mark.parametrize(
    ("reply", "cause", "logged"),
    [
        ({"kvtrie_tokens": 299}, "not_found", "the cluster does not have it"),
        ({"kvtrie_tokens": 0}, "not_sent", "did not send"),
        ({"kvtrie_tokens": 299, "kvtrie_quality": "high"}, "quality", "prefill has 'high', and decode has 'exact'"),
        ({"kvtrie_tokens": 299, "kvtrie_model": "a\nb"}, "model", "prefill has 'a\\nb'"),
    ],
)
def test_a_hand_off_that_never_comes_is_computed_counted_and_logged(start, node, monkeypatch, reply, cause, logged):
    monkeypatch.setattr(lookups, "_ANNOUNCEMENT_SECONDS", 0.05)
    monkeypatch.setattr(usage.logger, "log", log := Mock())
    engine = start(node.address)
    runs = [engine.ask(prompt(300, seed), params=reply) for seed in range(2)]
    assert [(run.computed, run.reply["kvtrie_cause"]) for run in runs] == [(300, cause)] * 2
    assert by_cause(engine, "missed_hand_offs") == {cause: 2}
    (warning,) = (call.args for call in log.call_args_list if call.args[0] == logging.WARNING)
    assert logged in warning[1] % warning[2:]
    status_once(node, missed_hand_offs=2, reused_tokens=0, hand_off_tokens=0)


def test_a_load_adds_to_the_engines_own_hit_and_leaves_its_blocks_alone(start, node):
    start(node.address).ask(prompt(900))
    engine = start(node.address, caching=True)
    engine.ask(prompt(900)[:400], params={"kvtrie": "off"})
    assert engine.ask(prompt(900)).computed == 4
    assert engine.counts["loaded_tokens"] == 896 - 384
    assert engine.ask(prompt(900), params={"kvtrie": "measure"}).reply["kvtrie_loaded_tokens"] == 896


@pytest.mark.parametrize("model", ["full", "windows"])
def test_a_load_that_fails_is_computed(start, model):
    with NodeProcess() as node:
        engine = start(node.address, model)
        engine.ask(prompt(900))
        run = engine.submit(Run(prompt(900)))
        engine.before_load = node.process.kill
        engine.drain()
    assert run.has_finished
    assert (run.computed, engine.counts["failed_loads"]) == (900, 1)
    assert (engine.counts["reused_tokens"], by_cause(engine, "declined_tokens")) == (0, {"load_failed": 896})


def test_a_prefills_reply_says_when_hand_offs_are_not_stored(start):
    def error_of(engine, seed):
        return engine.ask(prompt(300, seed), params={"do_remote_decode": True}).reply.get("kvtrie_error")

    with NodeProcess() as node:
        assert "stores nothing" in error_of(start(node.address, mode="read_only"), 0)
        engine = start(node.address)
        assert error_of(engine, 0) is None
        node.process.kill()
    assert [bool(error_of(engine, seed)) for seed in range(1, 5)] == [False, False, False, True]


def test_a_load_that_falls_short_keeps_its_first_blocks(start, node):
    start(node.address).ask(prompt(900)[:512])
    engine = start(node.address, ttl=1.5)
    engine.ask(prompt(900), params={"kvtrie": "on"})
    engine.before_load = lambda: time.sleep(1.6)
    assert engine.ask(prompt(900)).computed == 900 - 512


def test_an_engine_that_starts_before_its_cluster_computes_and_later_hits(start):
    (address,) = free_addresses(1)
    engine = start(address)
    assert [engine.ask(prompt(300)).computed for _ in range(2)] == [300, 300]
    with NodeProcess(listen=address):
        give_up = time.monotonic() + 30
        while engine.ask(prompt(300)).computed == 300:
            assert time.monotonic() < give_up
            time.sleep(0.05)


def test_no_step_waits_for_a_frozen_node(start, node, monkeypatch):
    make_clients_patient(monkeypatch)
    engine = start(node.address, timeout=60)
    engine.ask(prompt(100))
    monkeypatch.setattr(costs, "_LOOKUP_SECONDS", (0.01, 0.01))
    node.process.send_signal(signal.SIGSTOP)
    try:
        run = engine.submit(Run(prompt(600, 1), new_tokens=3))
        while not run.has_finished:
            engine.step()
        assert engine.blocks_in_use > 0  # Its save is still waiting.
    finally:
        node.process.send_signal(signal.SIGCONT)
    engine.drain()


def test_saves_to_a_frozen_node_hold_few_blocks_and_the_excess_is_dropped(start, node, monkeypatch):
    make_clients_patient(monkeypatch)
    blocks, prompts = 400, 60  # The prompts fill 600 blocks.
    engine = start(node.address, blocks=blocks, timeout=60)
    engine.ask(prompt(100))
    monkeypatch.setattr(costs, "_LOOKUP_SECONDS", (0.01, 0.01))
    node.process.send_signal(signal.SIGSTOP)
    try:
        for seed in range(1, 1 + prompts):
            run = engine.submit(Run(prompt(320, seed)))
            while not run.has_finished:
                engine.step()
            assert 0 < engine.blocks_in_use <= blocks / 4 + 11  # An engine may free the last request's a step late.
    finally:
        node.process.send_signal(signal.SIGCONT)
    engine.drain()
    assert engine.blocks_in_use == 0
    assert engine.counts["dropped_saves"] == prompts - 10


@pytest.mark.parametrize("model", ["full", "windows"])
def test_preempted_and_aborted_requests_leave_right_kv_and_no_blocks(start, node, model):
    engine = start(node.address, model, blocks=80 if model == "full" else 120)
    runs = [engine.submit(Run(prompt(200) + prompt(150 + 9 * seed, seed), new_tokens=500)) for seed in range(1, 7)]
    engine.drain()
    assert all(run.has_finished for run in runs)
    assert engine.preemptions > 0
    assert engine.counts["reused_tokens"] <= engine.counts["found_tokens"] <= 5 * 192
    for steps in range(5):
        run = engine.submit(Run(runs[steps].prompt + prompt(400, steps), new_tokens=50))
        for _ in range(1 + 2 * steps):
            engine.step()
        engine.abort(run)
        engine.drain()
        engine.ask(run.conversation)
    assert engine.counts["loaded_tokens"] > 2000


def test_a_request_that_is_aborted_during_its_load_gives_its_blocks_back(start, node):
    engine = start(node.address)
    engine.ask(prompt(900))
    run = engine.submit(Run(prompt(900)))
    engine.before_load = lambda: node.process.send_signal(signal.SIGSTOP)
    while engine.blocks_in_use == 0:
        engine.step()
    engine.abort(run)
    node.process.send_signal(signal.SIGCONT)
    engine.drain()
    assert (run.computed, engine.counts["loads"]) == (0, 1)


def test_a_salt_keeps_prompts_apart(start, node):
    engine = start(node.address)
    salts = ["a", None, "b", "\ud800", "a", "\ud800"]
    assert [engine.ask(prompt(100), salt=salt).computed for salt in salts] == [100, 100, 100, 100, 4, 4]


def test_a_drop_finds_a_users_kv_by_the_cache_salt(start, node):
    engine = start(node.address)
    for salt in ("a", "b", None):
        engine.ask(prompt(100), salt=salt)
    subprocess.run([PROGRAM, "drop", node.address, "--salt", "a"], check=True)
    assert [engine.ask(prompt(100), salt=salt).computed for salt in ("a", "b", None)] == [100, 4, 4]


def test_text_before_an_image_hits_and_the_rest_only_with_the_same_image(start, node):
    engine = start(node.address)
    names = ["cat", "cas", "cat"]
    assert [engine.ask(prompt(500), images=[(170, 200, name)]).computed for name in names] == [500, 340, 4]


@pytest.mark.parametrize(
    ("mode", "stores", "loads"), [("off", 0, 0), ("shadow", 1, 0), ("read_only", 0, 1), ("ON", 1, 1)]
)
def test_each_mode_does_its_share(start, node, mode, stores, loads):
    start(node.address).ask(prompt(100))
    engine = start(node.address, mode=mode)
    assert engine.ask(prompt(100), new_tokens=200).computed == (203 if loads else 299)
    assert engine.counts["found_tokens"] == (0 if mode == "off" else 96)
    assert by_cause(engine, "declined_tokens") == ({"shadow": 96} if mode == "shadow" else {})
    engine.ask(prompt(100, 1))
    assert start(node.address).ask(prompt(100, 1)).computed == (4 if stores else 100)


@pytest.mark.parametrize(("wish", "loads"), [("off", 0), ("of", 0), (None, 0), ("read_only", 1)])
def test_a_request_can_opt_out(start, node, wish, loads):
    engine = start(node.address)
    engine.ask(prompt(100))
    params = {"kvtrie": wish, "kvtrie_tokens": "all"}
    assert engine.ask(prompt(100) + prompt(100, 1), params=params).computed == (104 if loads else 200)
    assert engine.ask(prompt(100) + prompt(100, 1)).computed == 104


def test_a_request_cannot_name_a_server(start, node):
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        decoy.setblocking(False)
        port = decoy.getsockname()[1]
        params = {"remote_host": "127.0.0.1", "remote_port": port, "address": f"127.0.0.1:{port}"}
        start(node.address).ask(prompt(100), params=params | {"do_remote_prefill": True})
        with pytest.raises(BlockingIOError):
            decoy.accept()


def test_a_hit_that_is_quicker_to_compute_is_not_loaded(start, node, monkeypatch):
    engine = start(node.address)
    assert [engine.ask(prompt(900)).computed for _ in range(2)] == [900, 4]
    monkeypatch.setattr(costs.Costs, "prefill_seconds", lambda *_: 1e-6)
    run = engine.ask(prompt(900), params={"kvtrie": "on"})
    assert (run.computed, run.reply["kvtrie_found_tokens"], run.reply["kvtrie_cause"]) == (
        900,
        896,
        "cheaper_to_compute",
    )
    assert engine.ask(prompt(900), params={"max_load_tokens": 0}).reply["kvtrie_cause"] == "request"
    assert by_cause(engine, "declined_tokens") == {"cheaper_to_compute": 896, "request": 896}


def test_a_trace_shows_what_prompts_share_and_no_token(start, node, tmp_path):
    engine = start(node.address, mode="off", trace=str(tmp_path / "trace.jsonl"))
    engine.ask(prompt(1100), new_tokens=3)
    engine.ask(prompt(1100)[:600] + prompt(10, 1))
    engine.ask(prompt(1100), salt="other")
    first, branch, salted = map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines())
    assert set(first) == {"timestamp", "input_length", "output_length", "block_size", "hash_ids", "link_ids"}
    assert (first["input_length"], first["output_length"], len(first["hash_ids"])) == (1100, 3, 5)
    assert set(first["hash_ids"]) & set(branch["hash_ids"]) == set(first["hash_ids"][:2])
    assert set(first["link_ids"]) & set(branch["link_ids"]) == set(first["link_ids"][: 600 // 16])
    assert set(first["hash_ids"]).isdisjoint(salted["hash_ids"])


def test_what_another_connector_loaded_is_never_stored_nor_what_follows_from_it(start, node):
    engine = start(node.address, caching=True, other_connector=True)
    engine.ask(prompt(600), params={"remote_tokens": 320}, new_tokens=100)
    assert engine.ask(prompt(600)[:500] + prompt(200, 1)).computed == 700 - 480  # From the engine's own cache.
    engine.ask(prompt(300, 2))
    reader = start(node.address)
    assert [reader.ask(tokens).computed for tokens in (prompt(600), prompt(300, 2))] == [600, 12]


@pytest.mark.parametrize("model", ["full", "windows"])
def test_sound_hits_are_audited_and_raise_no_alarm(start, node, model):
    engine = start(node.address, model)
    tokens = engine.ask(prompt(200)).prompt
    for _ in range(2 * audit.EVERY):
        assert engine.ask(tokens).computed < 50
    assert (engine.counts["audits"], engine.counts["audit_error"], engine.counts["audit_mismatches"]) == (2, 0, 0)


def test_the_audit_stops_an_engine_that_is_given_kv_of_other_weights(start, node):
    engine = start(node.address)
    tokens = engine.ask(prompt(200), weights="an adapter that no key names").prompt
    computed = [engine.ask(tokens, checks_kv=False).computed for _ in range(audit.EVERY + 2)]
    assert (computed[0], computed[-2:], engine.counts["audit_mismatches"]) == (8, [200, 200], 1)
    saves = engine.counts["saves"]
    engine.ask(prompt(200, 1))
    assert engine.counts["saves"] == saves > 0


def test_a_lossy_hit_leaves_the_last_tokens_to_the_engine(start, node):
    """With no profile, it is stored exactly, so the oracle can check it."""
    engine = start(node.address, quality="high")
    tokens = engine.ask(prompt(512)).prompt
    assert [engine.ask(tokens + prompt(more, more)).computed - more for more in (0, 30, 70)] == [64, 32, 0]
    prefill = engine.run_to_end(Run(prompt(300, 1), params=HAND_OFF))
    assert engine.ask(prefill.prompt, params=prefill.reply).computed == 300 - 240
    assert (list(by_cause(engine, "declined_tokens")), by_cause(engine, "missed_hand_offs")) == (["last_tokens"], {})


def test_the_engines_own_hit_does_not_end_a_prompt_in_lossy_kv(start, node):
    tokens = start(node.address, quality="high").ask(prompt(600)).prompt
    engine = start(node.address, quality="high", caching=True)
    assert engine.ask(tokens).computed == 600 - 544
    assert engine.ask(tokens[:385]).computed + 15 >= 64
    assert engine.ask(tokens).computed < 32
