"""Hand-offs, pins and times to live from Python, on a cluster."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from architectures import ARCHITECTURES
from engine_support import make_clients_patient
from support import prefill, prompt, same_bits, values

from kvtrie.node_process import NodeProcess, free_addresses
from kvtrie.transformers import connect

TOKENS = prompt(600)


@pytest.fixture(scope="module")
def addresses():
    first, second, third = peers = free_addresses(3)
    flags = ("--peers", ",".join(peers), "--ucx-transports", "sysv")
    with NodeProcess(*flags, listen=first), NodeProcess(*flags, listen=second), NodeProcess(*flags, listen=third):
        yield peers


@pytest.fixture
def open_store(addresses, request):
    """Each test has keys of its own."""
    return lambda model, via=0, **options: connect(addresses[via], model, weights_id=request.node.name, **options)


@pytest.mark.parametrize("transport", ["auto", "tcp", "ucx", "grpc"])
def test_a_waiting_reader_gets_a_hand_off_that_extends_a_hit(open_store, model, transport):
    writer, reader = open_store(model, 0, transport=transport), open_store(model, 1, transport=transport)
    writer.put(TOKENS[:100], prefill(model, TOKENS[:100]))
    cache = writer.get(TOKENS).cache
    with ThreadPoolExecutor() as pool:
        with writer.hand_off(TOKENS, cache) as hand_off:
            assert hand_off.announced
            assert reader.get(TOKENS).tokens == 100
            waiting = pool.submit(reader.get, TOKENS, wait=True)
            prefill(model, TOKENS[:300], cache)
            prefill(model, TOKENS, cache)
            hit = waiting.result()  # It needs nothing of the end of the block.
            prefill(model, [*TOKENS, 1, 2], cache)
        assert (hit.tokens, hand_off.sent.tokens, hand_off.sent.reason) == (600, 600, "ok")
    assert same_bits(values(hit.cache), values(cache, 600))
    assert "update" not in vars(cache)


@pytest.mark.parametrize("length", [20, 61])
@pytest.mark.parametrize("name", ["gemma-3", "gemma-4", "deepseek-v3", "qwen3-next", "mamba-2"])
def test_windows_and_states_are_handed_off(open_store, name, length):
    model = ARCHITECTURES[name].model(torch.float32)
    store = open_store(model)
    cache = store.new_cache()
    with ThreadPoolExecutor() as pool:
        with store.hand_off(TOKENS[:length], cache):
            waiting = pool.submit(store.get, TOKENS[:length], wait=True)
            prefill(model, TOKENS[:length], cache)
        hit = waiting.result()
    assert hit.tokens == length
    with torch.no_grad():
        assert torch.equal(*(model(input_ids=torch.tensor([[5]]), cache=x).logits for x in (hit.cache, cache)))


def test_a_cache_that_records_its_past_is_handed_off_as_rows(open_store):
    model = ARCHITECTURES["gemma-3"].model(torch.float32)
    store = open_store(model)
    cache = store.new_cache()
    cache.activate_past_recording()
    with store.hand_off(TOKENS[:61], cache):
        prefill(model, TOKENS[:61], cache)
    assert store.get(TOKENS[:50]).tokens == 48


def test_a_prefill_that_fails_or_stops_short_releases_the_reader_and_stores_nothing(open_store, model):
    store = open_store(model, timeout=60)
    with ThreadPoolExecutor() as pool:

        def hand_off(fill):
            cache = store.new_cache()
            with store.hand_off(TOKENS, cache):
                readers.append(pool.submit(store.get, TOKENS, wait=True))
                fill(cache)

        readers = []
        with pytest.raises(ZeroDivisionError):
            hand_off(lambda _: 1 / 0)
        with pytest.raises(ValueError, match="holds 599 tokens, but there are 600"):
            hand_off(lambda cache: prefill(model, TOKENS[:-1], cache))
        with pytest.raises(ValueError, match="batch of 2"):
            hand_off(lambda cache: model(input_ids=torch.tensor([TOKENS] * 2), cache=cache))
        assert [(x.result().tokens, x.result().reason) for x in readers] == [(0, "not_found")] * 3


def test_a_hand_off_that_cannot_be_stored_says_so_before_the_prefill(model):
    store = connect(free_addresses(1)[0], model)
    cache = store.new_cache()
    with store.hand_off(TOKENS, cache) as hand_off:
        assert not hand_off.announced
        prefill(model, TOKENS, cache)
    assert hand_off.sent.reason == "unavailable"


def test_a_pin_holds_a_prompt_past_its_time_to_live(open_store, model, monkeypatch):
    make_clients_patient(monkeypatch)
    store, cache = open_store(model), prefill(model, TOKENS)
    store.put(TOKENS, cache, salt="pinned", ttl=5)
    assert store.pin(TOKENS, salt="pinned").tokens == 600
    store.put(TOKENS, cache, ttl=5)
    time.sleep(5.1)
    assert (store.get(TOKENS).tokens, store.get(TOKENS, salt="pinned").tokens) == (0, 600)
    assert open_store(model, 2).unpin(TOKENS, salt="pinned").reason == "ok"
    assert store.get(TOKENS, salt="pinned").tokens == 0
    with pytest.raises(ValueError, match="positive number of seconds"):
        store.put(TOKENS, cache, ttl=0)
