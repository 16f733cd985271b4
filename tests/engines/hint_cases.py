"""What KV hints must do in any scheduler. A module that imports these gives them `start`, and `hinted`.

`hinted(engine, prompt, envelope, **more)` runs a request with those hints.
"""

import time

import numpy as np
import pytest
from connector_cases import HAND_OFF
from engine_support import cluster, prompt
from prompt_support import hints

from kvtrie import _native
from kvtrie.node_process import NodeProcess

_MEMORY_MIB = 12


def retain(lease="chat", **more):
    return hints(("cpu.retain", {"lease_id": lease} | more))


def end(verb, lease="chat"):
    return hints((f"cpu.{verb}", {"lease_id": lease}), message_id="later")


def flood(address, seed):
    """Writes more than a `small_node` holds."""
    geometry = _native.Geometry("float32", [_native.LayerGeometry(1, 64, 64, [], False, 1.0)])
    identity = _native.ModelIdentity("flood", "", "", geometry)
    client, rows = _native.Client(_native.ClientOptions(address, identity, "exact", "raw")), np.ones((1, 2048, 64), "f")
    for number in range(_MEMORY_MIB + 2):
        tokens = [seed, number] * 1024
        assert client.put(tokens, "", [(rows, rows)], _native.Provenance("exact", 0), 60).reason == "ok"


def loaded(engine, tokens, **more):
    return engine.ask(tokens, params={"kvtrie": "read_only"}, **more).reply["kvtrie_loaded_tokens"]


@pytest.fixture
def small_node():
    with NodeProcess("--memory", f"{_MEMORY_MIB}MiB", "--policy", "lru") as started:
        yield started


def test_a_retained_conversation_outlasts_eviction_until_its_release_or_its_time(start, hinted, small_node):
    engine = start(small_node.address)
    kept = hinted(engine, prompt(300), retain(), new_tokens=100, salt="a").conversation
    engine.ask(prompt(300, 1))
    hinted(engine, prompt(300, 2), retain("brief", ttl_s=0.001))
    hinted(engine, prompt(20, 3), end("release"), salt="b")
    time.sleep(0.3)  # A node ends retentions ten times a second.
    flood(small_node.address, 0)
    assert [loaded(engine, kept, salt="a"), loaded(engine, prompt(300, 1)), loaded(engine, prompt(300, 2))] == [
        384,
        0,
        0,
    ]
    hinted(engine, prompt(20, 3), end("release"), salt="a")
    assert loaded(engine, kept, salt="a") == 384
    flood(small_node.address, 1)
    assert loaded(engine, kept, salt="a") == 0
    assert (engine.counts["applied_hints"], engine.counts["failed_hints"]) == (4, 0)


def test_retentions_leave_most_of_a_node_to_others(start, hinted, small_node, caplog):
    engine = start(small_node.address)
    for seed in range(12):
        hinted(engine, prompt(1000, seed), retain(str(seed), ttl_s=1e30))
    flood(small_node.address, 0)
    kept = sum(loaded(engine, prompt(1000, seed)) > 0 for seed in range(12))
    assert 0 < kept == engine.counts["applied_hints"] == 12 - engine.counts["failed_hints"] < 12
    assert "retentions are past the tenant's limit" in caplog.text


def test_an_invalidation_takes_only_what_its_lease_stored_and_nobody_shares(start, hinted):
    with cluster(memory="64MiB") as nodes:
        engine = start(nodes[0].address)
        system = prompt(600)
        first, other, alone = system + prompt(500, 1), system + prompt(500, 2), prompt(600, 3)
        hinted(engine, first, retain())
        engine.ask(other)
        hinted(engine, other, retain("a reader's"))
        hinted(engine, alone, retain("alone"), salt="a")
        hinted(engine, prompt(20, 4), end("invalidate", "a reader's"))
        hinted(engine, prompt(20, 4), end("invalidate", "alone"), salt="b")
        assert [loaded(engine, first), loaded(engine, other), loaded(engine, alone, salt="a")] == [1088, 1088, 592]

        hinted(engine, prompt(20, 4), end("invalidate"))
        hinted(engine, prompt(20, 4), end("invalidate", "alone"), salt="a")
        assert [loaded(engine, first), loaded(engine, other), loaded(engine, alone, salt="a")] == [768, 1088, 0]


def test_an_invalidation_spares_what_its_own_request_has_found(start, hinted, small_node):
    engine, compacted = start(small_node.address, caching=True), prompt(512) + prompt(300, 1)
    hinted(engine, prompt(1100), retain())
    hinted(engine, compacted, end("invalidate"))
    other = start(small_node.address)
    assert [loaded(other, compacted), loaded(other, prompt(1100))] == [800, 512]


def test_another_lease_keeps_what_one_invalidates(start, hinted, small_node):
    engine = start(small_node.address)
    hinted(engine, prompt(600), retain())
    hinted(engine, prompt(300), retain("other"))
    hinted(engine, prompt(20, 1), end("invalidate"))
    assert loaded(engine, prompt(600)) == 512


def test_a_request_that_invalidates_itself_stores_nothing_unless_it_hands_off(start, hinted, small_node):
    engine, itself = start(small_node.address), hints(("kvtrie.invalidate", {"scope": "request"}))
    engine.ask(prompt(300))
    assert hinted(engine, prompt(600), itself).computed == 600 - 288
    assert loaded(engine, prompt(600)) == 288
    reply = hinted(engine, prompt(600), itself, params=HAND_OFF).reply
    assert (reply["kvtrie_tokens"], len(reply["kvtrie_warnings"])) == (599, 1)
    assert engine.ask(prompt(600), params=reply).computed == 1


def test_an_unknown_wish_or_hint_is_reported(start, hinted, small_node, caplog):
    engine = start(small_node.address)
    (said,) = engine.ask(prompt(300), xargs={"kvtrie": "readonly"}).reply["kvtrie_warnings"]
    assert "'readonly' is none of on, read_only" in said
    assert (said in caplog.text, engine.counts["unknown_wishes"], loaded(engine, prompt(300))) == (True, 1, 0)

    odd = hints(("cpu.pin\n", {}), ("cpu.retain", {"lease_id": "a", "ttl_s": -1}), ("cpu.invalidate", {}))
    warnings = hinted(engine, prompt(300), odd).reply["kvtrie_warnings"]
    warnings += hinted(engine, prompt(300), retain() | {"protocol_version": "2"}).reply["kvtrie_warnings"]
    for warning, cause in zip(warnings, (r"'cpu.pin\n'", "ttl_s", "lease_id", "protocol_version"), strict=True):
        assert cause in warning
        assert warning in caplog.text
    assert (engine.counts["ignored_hints"], engine.counts["applied_hints"], loaded(engine, prompt(300))) == (4, 0, 288)
