"""Every architecture through a real node."""

import copy

import pytest
import torch
from architectures import ARCHITECTURES, RELATIVES, WINDOW
from support import prefill, prompt, relative_error
from transformers import DynamicCache, QuantizedCache

TOKENS = prompt(330)


def each(wanted=lambda architecture: True):
    return pytest.mark.parametrize("name", [name for name, x in ARCHITECTURES.items() if wanted(x)])


@torch.no_grad()
def logits_after(model, cache, count=1):
    start = int(cache.get_seq_length())
    return model(input_ids=torch.tensor([TOKENS[start : start + count]]), cache=copy.deepcopy(cache)).logits


@torch.no_grad()
def assert_carries_on(model, cache):
    """As a model does that is given the whole prompt at once."""
    whole = model(input_ids=torch.tensor([TOKENS[: int(cache.get_seq_length()) + 5]]), logits_to_keep=5).logits
    torch.testing.assert_close(logits_after(model, cache, 5), whole, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@each()
def test_a_hit_gives_the_very_logits_of_the_original(open_store, name, dtype):
    model = ARCHITECTURES[name].model(dtype)
    store, cache = open_store(model), prefill(model, TOKENS[:61])
    sent, hit = store.put(TOKENS[:61], cache), store.get(TOKENS[:61])
    assert (sent.tokens, hit.tokens, hit.cache.get_seq_length(), hit.bytes, hit.reason) == (
        61,
        61,
        61,
        sent.bytes,
        "ok",
    )
    assert torch.equal(logits_after(model, hit.cache), logits_after(model, cache))
    assert store.put(TOKENS[:61], hit.cache).bytes == 0


@each()
def test_a_conversation_hits_where_each_turn_ended_and_goes_on_under_generate(open_store, name):
    model = ARCHITECTURES[name].model()
    store, stored = open_store(model), 0
    for length in (2, 19, 48, 75):
        hit = store.get(TOKENS[:length])
        assert hit.tokens == stored
        stored = store.put(TOKENS[:length], prefill(model, TOKENS[:length], hit.cache)).tokens
        assert stored == length
    hit = store.get(TOKENS[:89])
    assert_carries_on(model, hit.cache)

    ids = torch.tensor([TOKENS[:90]])
    settings = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    generated = model.generate(ids, cache=hit.cache, **settings)
    assert torch.equal(generated, model.generate(ids, **settings))
    assert store.put(generated[0, :-1], hit.cache).tokens == 95

    # A prompt that parts from the conversation at token 70.
    architecture, branch = ARCHITECTURES[name], store.get(TOKENS[:70] + prompt(20, seed=1))
    assert branch.tokens == (48 if architecture.recurrent or architecture.windowed or architecture.pooled else 64)
    assert_carries_on(model, branch.cache)


@pytest.mark.parametrize("name", RELATIVES)
def test_a_relative_hits_in_its_second_turn_and_carries_on(open_store, name):
    model = RELATIVES[name].model()
    store = open_store(model)
    store.put(TOKENS[:19], prefill(model, TOKENS[:19]))
    cache = prefill(model, TOKENS[:61], store.get(TOKENS[:61]).cache)
    store.put(TOKENS[:61], cache)
    hit = store.get(TOKENS)
    assert hit.tokens == 61
    assert torch.equal(logits_after(model, hit.cache), logits_after(model, cache))
    assert_carries_on(model, hit.cache)


@pytest.mark.parametrize("kv_dtype", [None, "float8_e4m3fn"])
@pytest.mark.parametrize("name", ["deepseek-v3", "gemma-3", "falcon-h1"])
def test_a_lossy_codec_covers_every_row_that_the_cache_has_kept(open_store, name, kv_dtype):
    model = ARCHITECTURES[name].model(torch.bfloat16)
    exact, turbo = (open_store(model, kv_dtype=kv_dtype, **x) for x in ({}, {"quality": "high", "codec": "turbo"}))
    cache = exact.new_cache()
    cache.activate_past_recording()
    prefill(model, TOKENS[:200], cache)
    assert turbo.put(TOKENS[:200], cache).bytes < 0.8 * exact.put(TOKENS[:200], cache).bytes
    for got, original in zip(turbo.get(TOKENS).cache.layers, cache.layers, strict=True):
        rows = got.keys.shape[2]
        assert 0.05 < relative_error(got.keys, original.keys[:, :, -rows:]) < 0.12
        assert 0.05 < relative_error(got.values, original.values[:, :, -rows:]) < 0.12


def _recording(model):
    cache = DynamicCache(config=model.config)
    cache.activate_past_recording()
    return cache


@pytest.mark.parametrize("start", [_recording, lambda model: DynamicCache()])
@each(lambda x: x.windowed and not x.pooled)
def test_windowed_layers_that_kept_every_row_hit_at_any_prefix(open_store, name, start):
    model = ARCHITECTURES[name].model()
    store = open_store(model)
    assert store.put(TOKENS[:320], prefill(model, TOKENS[:320], start(model))).tokens == 320
    for asked, length in ((20, 16), (270, 256), (279, 272), (330, 320)):
        hit = store.get(TOKENS[:asked])
        assert hit.tokens == length
        assert {x.keys.shape[2] for x in hit.cache.layers if getattr(x, "is_sliding", False)} == {
            min(length, WINDOW - 1)
        }
        assert_carries_on(model, hit.cache)


@pytest.mark.parametrize("length", [2, 40])
@each(lambda x: x.recurrent or x.pooled)
def test_a_recurrent_cache_that_records_its_past_is_stored_at_its_end(open_store, name, length):
    model = ARCHITECTURES[name].model()
    store = open_store(model)
    store.put(TOKENS[:length], prefill(model, TOKENS[:length], _recording(model)))
    assert store.get(TOKENS[: length - 1]).tokens == 0
    hit = store.get(TOKENS)
    assert hit.tokens == length
    assert_carries_on(model, hit.cache)


@pytest.mark.parametrize(
    ("name", "other", "cause"),
    [
        ("mamba", lambda model: prefill(model, TOKENS[:41]), "holds 41 tokens, but there are 40"),
        ("lfm2", lambda model: prefill(ARCHITECTURES["llama"].model(), TOKENS[:40]), "lacks its recurrent state"),
        ("glm-5", lambda model: prefill(ARCHITECTURES["deepseek-v3"].model(), TOKENS[:40]), "lacks its indexer's"),
        ("llama", lambda model: prefill(ARCHITECTURES["mistral"].model(), TOKENS[:40]), "attention window"),
        ("mistral", lambda model: prefill(model.half(), TOKENS[:40]), "float16, but the model's has .* torch.float32"),
        ("llama", lambda model: QuantizedCache("fp8", model.config), "for fp8 the store's own new_cache"),
    ],
)
def test_a_cache_of_another_kind_or_position_is_refused(open_store, name, other, cause):
    store = open_store(ARCHITECTURES[name].model())
    with pytest.raises(ValueError, match=cause):
        store.put(TOKENS[:40], other(ARCHITECTURES[name].model()))
    assert store.get(TOKENS).tokens == 0


@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("name", ["llama", "deepseek-v3", "deepseek-v3.2", "gemma-3", "falcon-h1"])
def test_an_fp8_cache_comes_back_bit_for_bit(open_store, name, kv_dtype):
    model = ARCHITECTURES[name].model()
    store = open_store(model, kv_dtype=kv_dtype, kv_scales=[(0.5, 0.02), (0.1, 1), (2, 0.3)])
    cache = prefill(model, TOKENS[:50], store.new_cache())
    store.put(TOKENS[:50], cache)
    hit = store.get(TOKENS)
    assert (hit.tokens, {layer.keys.dtype for layer in hit.cache.layers}) == (50, {kv_dtype})
    assert torch.equal(logits_after(model, hit.cache), logits_after(model, cache))
    unrounded = logits_after(model, prefill(model, TOKENS[:50]))
    assert 0 < (logits_after(model, cache) - unrounded).norm() < 0.3 * unrounded.norm()

    ids = torch.tensor([TOKENS[:60]])
    generated = model.generate(ids, attention_mask=torch.ones_like(ids), cache=hit.cache, max_new_tokens=3)
    assert store.put(generated[0, :-1], hit.cache).tokens == generated.shape[1] - 1


def test_high_stores_an_e5m2_cache_exactly_and_says_so(open_store, caplog):
    model = ARCHITECTURES["llama"].model()
    store = open_store(model, quality="high", kv_dtype="float8_e5m2")
    cache = prefill(model, TOKENS[:50], store.new_cache())
    assert store.put(TOKENS[:50], cache).tokens == 50
    assert torch.equal(logits_after(model, store.get(TOKENS).cache), logits_after(model, cache))
    assert "so it is stored exactly" in caplog.text


def test_fp8_is_shared_only_under_the_same_dtype_and_scales(open_store):
    model = ARCHITECTURES["llama"].model()
    store = open_store(model, kv_dtype="float8_e4m3fn")
    cache = prefill(model, TOKENS[:40], store.new_cache())
    store.put(TOKENS[:40], cache)
    for options in ({}, {"kv_dtype": "float8_e5m2"}, {"kv_dtype": "float8_e4m3fn", "kv_scales": 2}):
        other = open_store(model, **options)
        assert other.get(TOKENS).tokens == 0
        with pytest.raises(ValueError, match="not of this store's kv_dtype and kv_scales"):
            other.put(TOKENS[:40], cache)
    assert open_store(model, kv_dtype=torch.float8_e4m3fn).get(TOKENS).tokens == 40
