"""What the store for transformers reports as reused, and as handed off."""

import subprocess

import torch
from connector_cases import status_once
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import get_whole, prefill, prompt, series

from kvtrie.node_process import PROGRAM, NodeProcess
from kvtrie.transformers import connect


def test_a_hand_off_is_no_reuse_even_where_its_prefill_had_a_hit(node, model):
    prefiller, decoder = connect(node.address, model), connect(node.address, model)

    def hand_off(tokens):
        cache = prefiller.get(tokens).cache
        with prefiller.hand_off(tokens, cache):
            prefill(model, tokens, cache)
        assert decoder.get(tokens, wait=True).tokens == len(tokens)

    hand_off(prompt(160))
    assert status_once(node, prompt_tokens=160, reused_tokens=0, hand_off_tokens=160)["hit_rate"] == 0
    hand_off(prompt(160) + prompt(80, 1))
    assert status_once(node, prompt_tokens=400, reused_tokens=160, hand_off_tokens=400)["hit_rate"] == 0.4
    names = "kvtrie_client_reused_tokens_total", "kvtrie_client_hand_off_tokens_total"
    assert [series(store.metrics(), name) for store in (prefiller, decoder) for name in names] == [160, 0, 0, 400]
    shown = subprocess.check_output([PROGRAM, "status", node.address], text=True)
    assert "Prefill saved: 160 of 400 prompt tokens (40.0%)\nHanded off: 400 tokens; 0 hand-offs missed\n" in shown


def test_a_hand_off_that_does_not_arrive_is_counted_and_logged_once(node, model, caplog):
    store = connect(node.address, model)
    assert [store.get(prompt(50), wait=True).tokens for _ in range(2)] == [0, 0]
    assert caplog.text.count("a hand-off ended at token 0 of 50 (not_found)") == 1
    assert status_once(node, missed_hand_offs=2)["hit_rate"] is None


def test_the_first_lossy_hand_off_brings_its_profile(node, model, profile):
    store, tokens = connect(node.address, model, "high", profile), prompt(100)
    with store.hand_off(tokens, cache := store.new_cache()) as hand_off:
        prefill(model, tokens, cache)
    assert (hand_off.announced, hand_off.sent.reason) == (True, "ok")
    assert get_whole(connect(node.address, model, "high"), tokens, wait=True).tokens == 100


def test_a_hand_off_is_announced_before_its_profile_is_sent_and_withdrawn_if_that_fails(model, profile, tmp_path):
    """The profile is padded until the node has no room for it."""
    padded = tmp_path / "padded.kvprofile"
    with safe_open(profile, "pt") as file:
        save_file(load_file(profile) | {"padding": torch.zeros(6 << 20)}, padded, file.metadata())
    with NodeProcess("--memory", "16MiB") as node:
        store, tokens = connect(node.address, model, "high", padded), prompt(100)
        with store.hand_off(tokens, cache := store.new_cache()) as hand_off:
            prefill(model, tokens, cache)
        assert (hand_off.announced, hand_off.sent.reason) == (True, "exhausted")
        assert get_whole(store, tokens, wait=True).reason == "not_found"
