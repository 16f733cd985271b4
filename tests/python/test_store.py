"""kvtrie.transformers against a real node."""

import copy
import itertools
import logging
import math
import random

import pytest
import torch
from support import get_whole, prefill, prompt, relative_error, same_bits, series, values
from transformers import AutoModelForCausalLM, DynamicCache, Gemma3Config, StaticCache

from kvtrie.node_process import NodeProcess
from kvtrie.transformers import connect
from kvtrie.transformers.identity import media_placeholders


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_default_returns_every_bit_pattern(node, model, dtype):
    model.to(dtype)
    tokens = prompt(300)
    cache = prefill(model, tokens)
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).repeat(3).view(dtype)
    planes = [plane for layer in cache.layers for plane in (layer.keys, layer.values)]
    for plane, piece in zip(planes, patterns.split(planes[0].numel()), strict=False):
        plane.copy_(piece.view(plane.shape))
    assert values(cache).isnan().any()

    store = connect(node.address, model)
    sent = store.put(tokens, cache, verify=False)
    hit = store.get(tokens)
    assert (sent.tokens, hit.tokens, hit.bytes, hit.reason) == (300, 300, sent.bytes, "ok")
    assert same_bits(values(hit.cache), values(cache))


def test_a_hit_is_ready_for_generate(node, model):
    tokens = prompt(200)
    store = connect(node.address, model)
    store.put(tokens[:150], prefill(model, tokens[:150]))
    hit = store.get(tokens[:-1])
    assert type(hit.cache) is DynamicCache
    assert (hit.tokens, hit.cache.get_seq_length(), hit.reason) == (150, 150, "not_found")

    ids = torch.tensor([tokens])
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 12, "do_sample": False}
    assert torch.equal(model.generate(ids, cache=hit.cache, **settings), model.generate(ids, **settings))


def test_a_miss_is_an_empty_cache_and_a_salt_keeps_prompts_apart(node, model):
    tokens = prompt(40)
    store = connect(node.address, model)
    store.put(tokens, prefill(model, tokens), salt="one")
    assert store.get(tokens, salt="one").tokens == 40
    for miss in (store.get(tokens), store.get(tokens, salt="two"), store.get([])):
        assert (miss.tokens, miss.bytes, miss.cache.get_seq_length()) == (0, 0, 0)
        assert same_bits(values(prefill(model, tokens, miss.cache)), values(prefill(model, tokens)))


def test_a_cropped_cache_with_gradients_can_be_stored(node, model):
    tokens, store = prompt(50), connect(node.address, model)
    cache = model(input_ids=torch.tensor([tokens]), use_cache=True).cache
    cache.crop(-7)
    assert store.put(torch.tensor(tokens[:43]), cache).tokens == 43
    assert same_bits(values(store.get(tokens).cache), values(cache).detach())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_one_profile_serves_each_quality_in_any_dtype(node, model_folder, profile, dtype):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=dtype)
    tokens = prompt(500, seed=5)
    cache = prefill(model, tokens)
    sizes, errors = [values(cache).numel() * 2 / 3], [0.0]
    for quality in ("high", "medium", "low"):
        sizes.append(connect(node.address, model, quality, profile).put(tokens, cache).bytes)
        hit = connect(node.address, model, quality).get(tokens)
        assert (hit.tokens, hit.reason) == (448, "ok")
        errors.append(relative_error(values(hit.cache), values(cache, 448)))
        assert relative_error(values(hit.cache, 1), values(cache, 1)) < 0.6 * errors[1]
    assert sizes == sorted(sizes, reverse=True)
    assert errors == sorted(errors)
    assert errors[1] < 0.35  # Unweighted, so it counts in full the tokens and heads that matter little.


def test_log_probs_reach_the_node_as_a_prior_for_eviction(model):
    with NodeProcess("--memory", "4MiB") as node:
        store = connect(node.address, model, codec="raw")
        tokens = prompt(256)
        cache = prefill(model, tokens)
        for wrong, cause in (([0.0], "each of 256 tokens"), ([0.5] * 256, "positive"), ([math.nan] * 256, "NaN")):
            with pytest.raises(ValueError, match=cause):
                store.put(tokens, cache, log_probs=wrong)
        store.put(tokens, cache, salt="likely", log_probs=[-0.01] * 256)
        store.put(tokens, cache, salt="unlikely", log_probs=torch.full([256], -30.0))
        for other in itertools.takewhile(lambda _: store.explain(tokens, salt="unlikely").tokens, range(100)):
            store.put(tokens, cache, salt=str(other))
        assert [store.get(tokens, salt=salt).tokens for salt in ("likely", "unlikely")] == [256, 0]


def test_a_lossy_cache_is_never_served_as_exact(node, model, profile):
    tokens = prompt(120)
    lossy, exact = connect(node.address, model, "high", profile), connect(node.address, model)
    lossy.put(tokens[:100], prefill(model, tokens[:100]))
    assert exact.get(tokens).tokens == 0

    extended = copy.deepcopy(prefill(model, tokens, lossy.get(tokens).cache))
    with pytest.raises(ValueError, match=r"lossy quality high.*cannot be stored as exact"):
        exact.put(tokens, extended)
    assert exact.get(tokens).tokens == 0

    # What is computed after a lossy miss is exact.
    other = prompt(30, seed=1)
    assert exact.put(other, prefill(model, other, lossy.get(other).cache)).tokens == 30


def test_turbo_needs_no_profile_and_its_cache_is_never_stored_as_better(node, model, profile):
    tokens = prompt(120)
    cache, store = prefill(model, tokens[:100]), connect(node.address, model, "high", codec="turbo", value_bits=2)
    assert store.put(tokens[:100], cache).bytes < values(cache).nbytes / 6
    hit = get_whole(store, tokens)
    got, original = hit.cache.layers[1], cache.layers[1]
    assert relative_error(got.keys, original.keys) < 0.12 < relative_error(got.values, original.values) < 0.4

    extended = copy.deepcopy(prefill(model, tokens, hit.cache))
    for better in (connect(node.address, model, "high", profile), connect(node.address, model, "high", codec="turbo")):
        assert better.get(tokens).tokens == 0
        with pytest.raises(ValueError, match="turbo with 4-bit keys and 2-bit values"):
            better.put(tokens, extended)
    assert store.put(tokens, extended).tokens == 120


def test_a_conversation_does_not_drift_over_fifty_turns(node, model, profile):
    conversation, lengths = prompt(700), random.Random(0)
    store = connect(node.address, model, "medium", profile)
    store.put(conversation[:5], prefill(model, conversation[:5]))
    before = values(get_whole(store, conversation).cache)
    for _ in range(50):
        tokens = conversation[: len(before) + lengths.randint(1, 20)]
        store.put(tokens, prefill(model, tokens, get_whole(store, tokens).cache))
        now = values(get_whole(store, conversation).cache)
        assert len(now) == len(tokens)
        assert same_bits(now[: len(before)], before)
        before = now
    assert series(store.metrics(), "kvtrie_client_fallback_frames_total") == 0


def test_turns_that_compute_the_last_tokens_again_change_no_stored_link(node, model, profile):
    conversation, store = prompt(600), connect(node.address, model, "medium", profile)
    store.put(conversation[:160], prefill(model, conversation[:160]))
    before = values(get_whole(store, conversation[:160]).cache)
    for length in range(170, 600, 25):
        tokens = conversation[:length]
        assert store.put(tokens, prefill(model, tokens, store.get(tokens).cache)).tokens == length
    assert same_bits(values(store.get(conversation).cache, 160), before)


def test_a_lossy_hit_that_is_cropped_and_carried_on_is_still_compressed(node, model, profile):
    tokens, store = prompt(300), connect(node.address, model, "high", profile)
    store.put(tokens, prefill(model, tokens))
    cache = store.get(tokens).cache
    cache.crop(32 - cache.get_seq_length())
    branch = tokens[:32] + prompt(200, seed=1)
    assert store.put(branch, prefill(model, branch, cache)).tokens == 232
    assert series(store.metrics(), "kvtrie_client_fallback_frames_total") == 0


def test_an_unreachable_node_is_a_miss_that_is_counted_and_logged(node, model, caplog):
    tokens = prompt(40)
    store = connect(node.address, model)
    node.stop()
    with caplog.at_level(logging.WARNING, "kvtrie"):
        sent, hit = store.put(tokens, prefill(model, tokens)), store.get(tokens)
    assert (sent.tokens, sent.bytes, sent.reason) == (0, 0, "unavailable")
    assert (hit.tokens, hit.cache.get_seq_length(), hit.reason) == (0, 0, "unavailable")
    assert series(store.metrics(), 'kvtrie_client_failures_total{cause="unavailable"}') == 2
    assert "unavailable" in caplog.text


def _with_batch(cache):
    cache.batch_repeat_interleave(2)


def _with_fewer_heads(cache):
    cache.layers[1].values = cache.layers[1].values[:, :1]


def _with_another_dtype(cache):
    cache.layers[2].keys = cache.layers[2].keys.half()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda cache: cache.crop(-1), "layer 0 of the cache holds 39 tokens, but there are 40 token ids"),
        (lambda cache: cache.layers.pop(), "has 2 layers, but the model has 3"),
        (lambda cache: cache.reset(), "holds no tokens"),
        (_with_batch, "batch of 2"),
        (_with_fewer_heads, r"layer 1 of the cache holds \[1, 40, 24\] .* but the model's has \[2, 40, 24\]"),
        (_with_another_dtype, "layer 2 of the cache holds .* of torch.float16"),
    ],
)
def test_a_cache_that_does_not_fit_is_refused(node, model, spoil, cause):
    tokens = prompt(40)
    cache, store = prefill(model, tokens), connect(node.address, model)
    spoil(cache)
    with pytest.raises(ValueError, match=cause):
        store.put(tokens, cache)
    assert store.get(tokens).tokens == 0


def test_other_bad_arguments_name_their_cause(node, model):
    tokens = prompt(40)
    cache, store = prefill(model, tokens), connect(node.address, model)
    with pytest.raises(TypeError, match="transformers Cache, not tuple"):
        store.put(tokens, tuple(cache))
    with pytest.raises(ValueError, match="only a DynamicCache"):
        store.put(tokens, StaticCache(model.config, 64))
    for batch in ([tokens], torch.tensor([tokens]), torch.tensor([[1], [2]]), "text", [1.5]):
        with pytest.raises(TypeError, match="flat list of ints"):
            store.get(batch)
    with pytest.raises(TypeError, match="salt must be a string"):
        store.get(tokens, salt=0)
    for stranger in (-1, 300):
        with pytest.raises(ValueError, match="vocabulary of 300"):
            store.get([stranger])
    with pytest.raises(ValueError, match="limit of 4000000"):
        store.get(range(10**9))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"address": "nowhere"}, "HOST:PORT"),
        ({"quality": "best"}, "exact, high, medium or low"),
        ({"codec": "predictive"}, "lossy, so it cannot give the quality exact"),
        ({"codec": "zip"}, "raw, exact, turbo, predictive"),
        ({"kv_dtype": "int8"}, "float8_e4m3fn or float8_e5m2, not int8"),
        ({"kv_scales": 2}, "needs a kv_dtype"),
        ({"kv_dtype": "float8_e5m2", "kv_scales": 0}, "positive and finite"),
        ({"kv_dtype": "float8_e5m2", "kv_scales": [(1, 1)]}, "1 pairs, but the model has 3 layers"),
        ({"key_bits": 4}, "only for the codec turbo"),
        ({"codec": "turbo"}, "turbo is lossy"),
        ({"codec": "turbo", "quality": "low", "key_bits": 260}, "2, 3 or 4, not 260 and 2"),
        ({"transport": "rdma"}, "auto, tcp, ucx or grpc"),
        ({"timeout": 0}, "positive"),
        ({"profile": "absent.kvprofile"}, "cannot read the profile"),
    ],
)
def test_bad_options_are_refused_at_connect(model, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        connect(**{"address": "127.0.0.1:1", "model": model} | arguments)


def test_kv_is_not_shared_past_the_placeholder_of_an_image(node, model):
    assert media_placeholders(Gemma3Config()) == {Gemma3Config().image_token_id}
    model.config.image_token_id = 7
    text = [token for token in prompt(60) if token != 7][:48]
    with_image, store = [*text, *[7] * 32], connect(node.address, model)
    assert store.put(with_image, prefill(model, with_image)).reason == "media"
    assert store.get(with_image).tokens == 0
    store.put(text, prefill(model, text))
    hit = store.get(with_image)
    assert (hit.tokens, hit.reason) == (48, "media")
