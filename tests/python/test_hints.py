"""KV hints, as an API client sends them."""

import json
from types import SimpleNamespace

import pytest
from connector_cases import _slow_model  # noqa: F401
from engine_support import prompt
from hint_cases import *  # noqa: F403
from hint_cases import end, flood, loaded, retain
from mini_vllm import MiniVllm
from oracle import Run
from prompt_support import hints

from kvtrie.vllm.hints import read_hints


@pytest.fixture
def start(tmp_path):
    (tmp_path / "model.safetensors").write_text("weights")
    engines = []
    yield lambda address, **options: engines.append(MiniVllm(tmp_path, address, **options)) or engines[-1]
    for engine in engines:
        engine.close()


@pytest.fixture
def hinted():
    return lambda engine, tokens, envelope, **more: engine.ask(tokens, xargs={"kv_hints": json.dumps(envelope)}, **more)


@pytest.mark.parametrize(
    "options", [{"model": "hybrid"}, {"model": "windows"}, {"has_draft": True}, {"backend": "NEW"}]
)
def test_a_lease_covers_every_section_and_ends_on_any_server(start, hinted, small_node, options):
    first, second = (start(small_node.address, **options) for _ in range(2))
    turn = hinted(first, prompt(300), retain()).conversation + prompt(50, 1)
    hit = loaded(second, turn)
    flood(small_node.address, 0)
    assert loaded(second, turn) == hit >= 288
    hinted(second, prompt(20, 2), end("invalidate"))
    assert loaded(second, turn) == 0


def test_a_release_cancels_the_retain_of_a_request_that_still_runs(start, hinted, small_node):
    engine = start(small_node.address)
    engine.submit(Run(prompt(300), new_tokens=50, params={"kv_hints": retain()}))
    hinted(engine, prompt(20, 1), end("release"))
    flood(small_node.address, 0)
    assert (loaded(engine, prompt(300)), engine.counts["applied_hints"]) == (0, 1)


def test_an_operator_can_turn_hints_off(start, hinted, small_node):
    engine = start(small_node.address, hints=False)
    assert hinted(engine, prompt(300), retain()).reply == {
        "kvtrie_warnings": ["this server follows no hints on leases"]
    }
    assert engine.counts["applied_hints"] == 0


def test_a_retain_takes_the_session_and_the_limits_of_vllm():
    envelope = hints(("cpu.retain", {}), ("cpu.retain", {"lease_id": "long", "ttl_s": 10**400}))
    read = read_hints(SimpleNamespace(session_id="session"), {"kv_hints": envelope})
    assert (read.retains, read.ignored) == ({"session": 300, "long": 3600}, [])


@pytest.mark.parametrize(
    "envelope",
    [
        7,
        "{",
        "[" * 100_000,
        retain() | {"actions": [None]},
        retain() | {"actions": retain()["actions"] * 17},
        hints((json.loads("[" * 500 + "]" * 500), {})),
        hints(("cpu.retain", [])),
        hints(("cpu.invalidate", {"scope": "all"})),
        retain(ttl_s=True),
        retain(ttl_s=float("nan")),
        retain("x" * 257),
    ],
    ids=lambda _: "",
)
def test_a_malformed_hint_does_nothing_and_says_why(envelope):
    read = read_hints(SimpleNamespace(), {"kv_hints": envelope})
    assert (read.retains, read.ends, read.invalidates_request, len(read.ignored)) == ({}, {}, False, 1)
