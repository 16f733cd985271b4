"""Each cause of a miss, made to happen on real nodes."""

import json
import subprocess
import sys

import pytest
from made_up import MadeUpModel
from support import WORDS, prefill, prompt, tiny_config, wait_until
from transformers import AutoModelForCausalLM, MistralConfig

from kvtrie import _native
from kvtrie.__main__ import main
from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses
from kvtrie.transformers import connect

tokens = MadeUpModel.tokens


def verdict(explanation):
    return explanation.tokens, explanation.cause


def test_it_says_where_the_tokens_part_on_whichever_node():
    addresses = free_addresses(2)
    flags = ("--peers", ",".join(addresses), "--replicas", "1")
    with NodeProcess(*flags, listen=addresses[0]), NodeProcess(*flags, listen=addresses[1]):
        model = MadeUpModel(addresses[1])
        assert verdict(model.explain(tokens(0, 10))) == (0, "never_stored")
        model.put(0, 2100)
        model.put(5000, 64)
        assert verdict(model.explain(tokens(0, 2100))) == (2100, "none")
        assert verdict(model.explain(tokens(0, 2200))) == (2100, "never_stored")
        assert verdict(model.explain(tokens(5000, 100))) == (64, "never_stored")
        for shared in (3, 100, *range(260, 2100, 256)):
            explanation, hit = model.explain(tokens(0, shared) + [0] * 50), shared // 16 * 16
            assert verdict(explanation) == (hit, "tokens")
            assert f"in tokens {hit} to {hit + 15}." in explanation.text
        assert "go on past its end" in model.explain(tokens(0, 100)).text
    assert verdict(model.explain(tokens(0, 10))) == (0, "unreachable")


def test_it_names_the_fields_of_the_root_that_differ(node):
    MadeUpModel(node.address, "far", heads=2).put(0)
    near = MadeUpModel(node.address, "near \x1b\x9b 通义", weights="w")
    near.put(0)
    explanation = MadeUpModel(node.address, weights="w", heads=2, dtype="float16").explain(tokens(0, 256))
    assert (explanation.cause, explanation.fields) == ("root", ["shape", "dtype"])
    assert "(near ?? 通义)" in explanation.text
    assert "dtype (float32 there, float16 here)" in explanation.text
    assert MadeUpModel(node.address, "third").explain(tokens(0, 256)).fields == ["weights"]
    assert near.explain(tokens(0, 256), "another").cause == "salt"


def test_it_knows_what_was_evicted_expired_or_dropped():
    with NodeProcess("--memory", "4MiB") as node:
        model = MadeUpModel(node.address)
        model.put(0, 4096)
        model.put(10_000, 4096)
        evicted = model.explain(tokens(0, 4096))
        assert (evicted.cause, 0 < evicted.tokens < 4096) == ("evicted", True)
        model.put(20_000, 20)
        model.put(20_000, 25, ttl=0.001)
        wait_until(lambda: verdict(model.explain(tokens(20_000, 40))) == (20, "expired"))
        subprocess.check_output([PROGRAM, "drop", node.address, "--model", "made-up"])
        assert verdict(model.explain(tokens(10_000, 40))) == (0, "dropped")


def test_it_knows_a_write_that_is_late_or_was_given_up(node):
    model = MadeUpModel(node.address)
    hand_off = model.client.hand_off(tokens(0, 300), "", [tuple(model.kv(0, 300))], _native.Provenance("exact", 0), 60)
    assert hand_off.announced()
    assert verdict(model.explain(tokens(0, 300))) == (0, "late")
    hand_off.cancel()
    wait_until(lambda: verdict(model.explain(tokens(0, 300))) == (0, "abandoned"))


def test_it_knows_what_a_reader_found_damaged(tmp_path):
    with NodeProcess("--data-dir", tmp_path) as node:
        model = MadeUpModel(node.address)
        model.put(0, 512)
    row = model.kv(0, 512)[0, 0, 300].tobytes()
    [region] = (file for file in tmp_path.glob("*/*.region") if row in file.read_bytes())
    region.write_bytes(region.read_bytes().replace(row, bytes(len(row))))
    with NodeProcess("--data-dir", tmp_path, listen=node.address):
        wait_until(lambda: model.get(0, 512) == 256)
        wait_until(lambda: verdict(model.explain(tokens(0, 512))) == (256, "damaged"))


def test_it_says_when_only_a_state_is_missing(node):
    model = AutoModelForCausalLM.from_config(tiny_config(MistralConfig, sliding_window=24)).eval()
    store, ids = connect(node.address, model, weights_id="random"), prompt(100)
    store.put(ids, prefill(model, ids))
    assert verdict(store.explain(ids)) == (100, "none")
    assert verdict(store.explain(ids[:64])) == (0, "state")


def test_the_command_loads_the_model_and_quotes_the_text(node, model, model_folder, tmp_path, monkeypatch, capsys):
    def explain(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvtrie", "explain", node.address, *map(str, (model_folder, *arguments))])
        main()
        return capsys.readouterr().out

    ids, text, listed = prompt(100), tmp_path / "prompt.txt", tmp_path / "ids.json"
    connect(node.address, model).put(ids, prefill(model, ids))
    words = [WORDS[one] for one in ids[:40] + prompt(40, seed=1)]
    text.write_text(" ".join(words))
    listed.write_text(json.dumps(ids))

    said = explain("--prompt", text, "--dtype", "float32")
    assert said.startswith("tokens: 32 of 80 tokens are stored.")
    assert f"Parts in: {' '.join(words[32:48])!r}" in said
    said = json.loads(explain("--tokens", listed, "--quality", "high", "--json"))
    assert (said["cause"], said["fields"]) == ("root", ["dtype", "quality"])
    with pytest.raises(SystemExit, match="not a JSON list of token ids"):
        explain("--tokens", text)
    assert b"--weights-id" in subprocess.check_output([PROGRAM, "explain", "--help"])
