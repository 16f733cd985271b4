"""KV from one of LongRoPE's tables never meets a sequence that needs the other."""

import pytest
import torch
import transformers
from support import prefill, prompt, tiny_config, values

from kvtrie.transformers import Archiver, connect

SWITCH = 64
TOKENS = prompt(200)
ROPE = {"rope_type": "longrope", "rope_theta": 10000.0, "original_max_position_embeddings": SWITCH, "factor": 12.0}
ROPE |= {"short_factor": [1.0] * 12, "long_factor": [1.02] * 12}  # So near that no check by a prefill parts them.
CONFIGS = {
    "llama": (transformers.LlamaConfig, {"rope_parameters": ROPE}),
    "phi-3": (transformers.Phi3Config, {"rope_parameters": ROPE, "original_max_position_embeddings": SWITCH}),
    "phi-moe": (
        transformers.PhimoeConfig,
        {"rope_parameters": ROPE | {"short_mscale": 1.0, "long_mscale": 1.1}, "num_local_experts": 2},
    ),
}


def build(name="llama"):
    torch.manual_seed(0)
    kind, changes = CONFIGS[name]
    config = tiny_config(kind, **changes | {"rope_parameters": dict(changes["rope_parameters"])})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_holds(model, hit, tokens, sequence):
    """The KV that the first `tokens` have in one pass over a sequence of that length."""
    assert hit.tokens == tokens
    torch.testing.assert_close(values(hit.cache), values(prefill(model, TOKENS[:sequence]), tokens))


@pytest.mark.parametrize("codec", [None, "tokens"])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_sequence_gets_the_kv_of_its_own_table(open_store, name, codec):
    model = build(name)
    writer = open_store(model, codec=codec)
    assert writer.put(TOKENS[:SWITCH], prefill(model, TOKENS[:SWITCH])).tokens == SWITCH
    assert writer.get(TOKENS).tokens == 0
    assert writer.put(TOKENS[:100], prefill(model, TOKENS[:100])).tokens == 100

    # The writer's model has last used its long table, and this one has used neither.
    for store in (open_store(build(name), codec=codec), writer):
        assert_holds(model, store.get(TOKENS[: SWITCH - 1]), 48, SWITCH)
        assert_holds(model, store.get(TOKENS), 100, 200)
        assert_holds(model, store.get(TOKENS[:90]), 80, 91)
        # The token after these lies past the switch.
        assert store.get(TOKENS[:SWITCH]).tokens == 0


def test_long_kv_is_given_only_if_it_passes_the_switch(open_store):
    model = build()
    store = open_store(model)
    store.put(TOKENS[:100], prefill(model, TOKENS[:100]))
    assert store.get(TOKENS[:40]).tokens == 0
    branch = TOKENS[:50] + prompt(50, seed=1)
    assert (store.get(branch).tokens, store.get(branch).reason, store.explain(branch).cause) == (
        0,
        "not_found",
        "rope_table",
    )
    assert store.pin(TOKENS[:100]).tokens == 100


def test_a_switch_of_tables_is_no_change_of_the_model(open_store, caplog):
    model = build()
    store = open_store(model)
    epoch = store._sessions.recorder.watch.epoch([])
    caches = {length: prefill(model, TOKENS[:length]) for length in (40, 100, 50)}
    assert [store.put(TOKENS[:length], cache).tokens for length, cache in caches.items()] == [40, 100, 50]
    assert store._sessions.recorder.watch.epoch([]) is epoch
    assert "costs a prefill" not in caplog.text

    model.model.rotary_emb.long_inv_freq.mul_(2)
    assert store.get(TOKENS).tokens == open_store(model).get(TOKENS).tokens == 0


@pytest.mark.parametrize("verify", [True, False])
def test_a_cache_that_has_crossed_the_switch_is_not_stored(open_store, verify):
    model = build()
    store = open_store(model)
    grown, ids = store.new_cache(), torch.tensor([TOKENS[:60]])
    ids = model.generate(ids, attention_mask=torch.ones_like(ids), cache=grown, min_length=70, max_length=70)[0, :-1]
    assert store.put(ids, grown, verify=verify).reason == "mismatch"
    cropped = prefill(model, TOKENS[:100])
    cropped.crop(-60)
    assert store.put(TOKENS[:40], cropped, verify=verify).reason == "mismatch"
    assert store.get(ids).tokens == store.get(TOKENS[:40]).tokens == 0


def test_phi_3_computes_its_cache_again_at_the_switch_and_that_is_stored(open_store):
    model = build("phi-3")
    store = open_store(model)
    store.put(TOKENS[:59], prefill(model, TOKENS[:59]))
    ids = torch.tensor([TOKENS[:60]])
    settings = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 10, "max_new_tokens": 10}
    output = model.generate(ids, cache=store.get(TOKENS[:59]).cache, return_dict_in_generate=True, **settings)
    assert torch.equal(output.sequences, model.generate(ids, **settings))
    sequence = output.sequences[0].tolist()
    assert store.put(sequence[:-1], output.cache).tokens == 69
    torch.testing.assert_close(values(store.get(sequence).cache), values(prefill(model, sequence[:-1])))


@pytest.mark.parametrize(("pieces", "stored"), [((100,), 100), ((70, 100), 100), ((40, 100), 0)])
def test_a_hand_off_sends_only_passes_under_its_own_table(open_store, pieces, stored):
    model = build()
    store = open_store(model)
    cache = store.new_cache()
    with store.hand_off(TOKENS[:100], cache) as hand_off:
        for end in pieces:
            prefill(model, TOKENS[:end], cache)
    assert (hand_off.sent.tokens, hand_off.sent.reason) == (stored, "ok" if stored else "mismatch")
    assert (store.get(TOKENS, wait=True).tokens, store.get(TOKENS[:50]).tokens) == (stored, 0)


def test_an_archive_past_the_switch_can_be_read_token_by_token():
    model = build()
    tokens = model.generate(torch.tensor([TOKENS[:4]]), min_new_tokens=76, max_new_tokens=76)[0].tolist()
    restored = Archiver(model).unpack(Archiver(model).pack(tokens))
    assert (restored.token_ids, restored.reason) == (tokens, "ok")


def test_layers_that_switch_at_different_lengths_are_refused():
    ropes = {"full_attention": dict(ROPE), "sliding_attention": ROPE | {"original_max_position_embeddings": 32}}
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    config = tiny_config(transformers.Gemma3TextConfig, head_dim=24, layer_types=kinds, rope_parameters=ropes)
    with pytest.raises(ValueError, match=r"at several lengths, \[32, 64\]"):
        connect("127.0.0.1:1", transformers.AutoModelForCausalLM.from_config(config).eval())
