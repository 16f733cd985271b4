"""The index and the pooled KV of sparse attention. test_architectures.py has the plain hits."""

import copy
import threading

import pytest
import torch
from architectures import ARCHITECTURES, RELATIVES
from support import prefill, prompt, relative_error, series

from kvtrie.transformers import states
from kvtrie.transformers.index import IndexClient

TOKENS = prompt(300)


@pytest.fixture
def model():
    return ARCHITECTURES["glm-5"].model()


def index_of(cache, tokens=None):
    held = (getattr(layer, "compressed_states", {}) for layer in cache.layers)
    return torch.cat([rows[0, :tokens] for streams in held for rows in streams.values()], dim=1)


def put_without_index(store, tokens, cache):
    """As if the index had been evicted."""
    put = IndexClient.put
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(IndexClient, "put", lambda client, tokens, _, *rest: put(client, tokens, "elsewhere", *rest))
        store.put(tokens, cache)


def test_any_prefix_comes_with_its_index(open_store, model):
    store, cache = open_store(model), prefill(model, TOKENS)
    store.put(TOKENS, cache)
    for asked, length in ((20, 16), (279, 272), (300, 300)):
        hit = store.get(TOKENS[:asked])
        assert hit.tokens == length
        assert torch.equal(index_of(hit.cache), index_of(cache, length))
    page = store.metrics()
    for labels in ('operation="get"', 'operation="get",part="index"'):
        assert series(page, f"kvtrie_client_served_tokens_total{{{labels}}}") == 16 + 272 + 300
    assert page.count("# TYPE kvtrie_client_served_tokens_total ") == 1


def test_the_index_is_exact_under_a_lossy_codec_and_kept_apart_by_its_widths(open_store, model):
    cache = prefill(model, TOKENS[:64])
    store = open_store(model, quality="high", codec="turbo")
    store.put(TOKENS[:64], cache)
    hit = open_store(model, quality="high", codec="turbo", key_bits=4).get(TOKENS)
    assert relative_error(hit.cache.layers[1].keys, cache.layers[1].keys) > 0.01
    assert torch.equal(index_of(hit.cache), index_of(cache))
    assert store.put(TOKENS[:80], prefill(model, TOKENS[:80], hit.cache)).tokens == 80

    finer = open_store(model, quality="high", codec="turbo", key_bits=3)
    put_without_index(finer, TOKENS[:64], cache)
    assert finer.get(TOKENS).tokens == 0


@pytest.mark.parametrize(("architecture", "cut"), [(ARCHITECTURES["glm-5"], 48), (RELATIVES["dots3-note"], 40)])
def test_a_hit_ends_where_the_index_does_until_a_put_mends_it(open_store, architecture, cut):
    model = architecture.model()
    store, cache = open_store(model), prefill(model, TOKENS[:100])
    store.put(TOKENS[:cut], prefill(model, TOKENS[:cut]))
    put_without_index(store, TOKENS[:100], cache)
    hit = store.get(TOKENS[:100])
    assert (hit.tokens, hit.reason, len(index_of(hit.cache))) == (cut, "not_found", cut)
    assert (store.explain(TOKENS[:100]).tokens, store.pin(TOKENS[:100]).tokens) == (cut, cut)
    assert "not all of its index" in store.explain(TOKENS[:100]).text
    assert store.put(TOKENS[:100], cache).bytes > 0
    assert store.get(TOKENS).tokens == 100


@pytest.mark.parametrize(("architecture", "left"), [(ARCHITECTURES["glm-5"], 32), (RELATIVES["dots3-note"], 0)])
def test_an_index_that_is_lost_after_its_lookup_cuts_the_hit(open_store, architecture, left, monkeypatch):
    model, get = architecture.model(), IndexClient.get
    store = open_store(model)
    store.put(TOKENS[:100], prefill(model, TOKENS[:100]))

    def get_less(client, tokens, salt, _, seconds):
        return get(client, tokens, salt, client.lookup(tokens, 32, salt, seconds, False), seconds)

    monkeypatch.setattr(IndexClient, "get", get_less)
    hit = store.get(TOKENS[:100])
    assert (hit.tokens, {layer.get_seq_length() for layer in hit.cache.layers}) == (left, {left})
    assert len(index_of(prefill(model, TOKENS[:50], hit.cache))) == 50


@pytest.mark.parametrize("name", ["glm-5", "deepseek-v4"])
def test_a_cache_whose_index_was_edited_is_not_stored(open_store, name):
    model = ARCHITECTURES[name].model()
    store = open_store(model)
    cache = prefill(model, TOKENS[:50])
    for rows in cache.layers[2].compressed_states.values():
        rows.neg_()
    assert store.put(TOKENS[:50], cache).reason == "mismatch"


@pytest.mark.parametrize("name", ["glm-5", "minimax-m3", "deepseek-v4", "qwen4"])
def test_a_waiting_reader_gets_all_of_a_hand_off(open_store, name):
    model, hits = ARCHITECTURES[name].model(), []
    writer, reader = open_store(model), open_store(copy.deepcopy(model))
    cache, waiting = (
        writer.new_cache(),
        threading.Thread(target=lambda: hits.append(reader.get(TOKENS[:70], wait=True))),
    )
    with writer.hand_off(TOKENS[:70], cache) as hand_off:
        assert hand_off.announced
        waiting.start()
        prefill(model, TOKENS[:70], prefill(model, TOKENS[:33], cache))
    waiting.join()
    assert (hand_off.sent.tokens, hits[0].tokens, hits[0].bytes) == (70, 70, hand_off.sent.bytes)
    with torch.no_grad():
        assert torch.equal(*(model(torch.tensor([TOKENS[70:75]]), cache=x).logits for x in (cache, hits[0].cache)))


def test_the_index_of_a_hand_off_is_sent_before_the_model_goes_on(open_store, model):
    store = open_store(model)
    cache = store.new_cache()
    with store.hand_off(TOKENS[:70], cache) as hand_off:
        prefill(model, TOKENS[:75], prefill(model, TOKENS[:70], cache))
    assert hand_off.sent.tokens == 70
    assert torch.equal(index_of(store.get(TOKENS).cache), index_of(cache, 70))


def test_nothing_of_cropped_tokens_is_stored_in_a_pooled_row(open_store):
    model = ARCHITECTURES["deepseek-v4"].model()
    store = open_store(model)
    cache = store.new_cache()
    cache.activate_past_recording()
    prefill(model, TOKENS[:44], cache).crop(-2)
    assert cache.layers[1].compressed_states["compressor"][0, 10].any()
    assert store.put(TOKENS[:42], cache, verify=False).tokens == 42
    hit = store.get(TOKENS)
    assert not hit.cache.layers[1].compressed_states["compressor"][0, 10].any()
    with torch.no_grad():
        whole = model(torch.tensor([TOKENS[:50]])).logits[:, 42:]
        torch.testing.assert_close(model(torch.tensor([TOKENS[42:50]]), cache=hit.cache).logits, whole)


def test_pooled_kv_past_the_limit_of_a_state_fails_no_request(open_store, monkeypatch):
    model = ARCHITECTURES["deepseek-v4"].model()
    store = open_store(model)
    monkeypatch.setattr(states, "MAX_BYTES", 1000)
    cache = store.new_cache()
    with store.hand_off(TOKENS[:50], cache) as hand_off:
        prefill(model, TOKENS[:50], cache)
    assert (hand_off.sent.reason, store.put(TOKENS[:50], cache).reason) == ("exhausted", "exhausted")


@pytest.mark.parametrize("codec", ["tokens", "token_ids"])
def test_a_replay_computes_the_index_too(open_store, model, codec):
    store, cache = open_store(model, codec=codec), prefill(model, TOKENS[:48])
    store.put(TOKENS[:48], cache)
    assert torch.equal(index_of(store.get(TOKENS).cache), index_of(cache))
