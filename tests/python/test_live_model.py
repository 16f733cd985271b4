"""A store follows a transformers model through its changes, and stores only what that model computes from the ids."""

import copy
import functools
import subprocess

import peft
import pytest
import torch
import transformers
from architectures import ARCHITECTURES
from support import prefill, prompt, same_bits, values

from kvtrie.node_process import PROGRAM
from kvtrie.transformers import connect, verification
from kvtrie.transformers.watch import Epoch, ModelWatch

TOKENS, OTHERS = ([token or 1 for token in prompt(48, seed)] for seed in range(2))  # `generate` masks the id 0.


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def load(model_folder):
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).eval()


@pytest.fixture
def adapters(load, tmp_path):
    for seed in range(2):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(load(), config).save_pretrained(tmp_path / f"adapter{seed}")
    return str(tmp_path / "adapter0"), str(tmp_path / "adapter1")


@pytest.fixture
def prefills(monkeypatch):
    """Those that a put has run to verify a cache."""
    seen, plain = [], verification._prefill
    monkeypatch.setattr(verification, "_prefill", lambda *arguments: seen.append(arguments) or plain(*arguments))
    return seen


def right_tokens(store, model, tokens=TOKENS):
    """The length of the hit, which must be what the model computes now."""
    hit = store.get(tokens)
    assert hit.tokens == 0 or same_bits(values(hit.cache), values(prefill(model, tokens), hit.tokens))
    return hit.tokens


def attention(model):
    return model.model.layers[1].self_attn


def replace_parameter(model):
    attention(model).k_proj.weight = torch.nn.Parameter(2 * attention(model).k_proj.weight)


def load_other_state(model):
    model.load_state_dict({name: 1.1 * tensor for name, tensor in model.state_dict().items()})


CHANGES = {
    "one element": lambda model: attention(model).k_proj.weight[17, 3].add_(1),
    "through .data": lambda model: attention(model).k_proj.weight.data.mul_(2),
    "one row through .data": lambda model: attention(model).k_proj.weight.data[3].mul_(9),
    "the next row": lambda model: attention(model).k_proj.weight.data[4].mul_(9),
    "one column through .data": lambda model: attention(model).k_proj.weight.data[:, 50].zero_(),
    "one embedding through .data": lambda model: model.model.embed_tokens.weight.data[TOKENS[5]].add_(1),
    "a new parameter": replace_parameter,
    "load_state_dict": load_other_state,
    "the dtype": lambda model: model.bfloat16(),
    "RoPE's frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_of_the_model_the_store_carries_on_under_new_keys(node, model, load, change):
    store = connect(node.address, model)
    before = prefill(model, OTHERS)
    assert store.put(TOKENS, prefill(model, TOKENS)).tokens == 48
    CHANGES[change](model)
    assert right_tokens(store, model) == 0
    if change != "the dtype":
        assert store.put(OTHERS, before).reason == "stale"
    for tokens in (TOKENS, OTHERS):
        assert store.put(tokens, prefill(model, tokens)).tokens == right_tokens(store, model, tokens) == 48
    unchanged = load()
    reader = connect(node.address, unchanged)
    assert [right_tokens(reader, unchanged, tokens) for tokens in (TOKENS, OTHERS)] == [48, 0]


def test_an_adapter_is_keyed_as_it_is_loaded_switched_disabled_and_rewritten(node, model, load, adapters):
    store = connect(node.address, model)

    def hit_then_stored():
        hit = right_tokens(store, model.eval())
        assert store.put(TOKENS, prefill(model, TOKENS)).tokens == 48
        return hit

    model.load_adapter(adapters[0], "a")
    assert hit_then_stored() == 0
    model.load_adapter(adapters[1], "b")
    model.set_adapter("b")
    assert hit_then_stored() == 0
    model.set_adapter("a")
    assert hit_then_stored() == 48
    model.disable_adapters()
    assert hit_then_stored() == 0
    model.enable_adapters()
    attention(model).k_proj.lora_B["a"].weight.data.mul_(2)
    assert hit_then_stored() == 0

    base, wrapped = load(), peft.PeftModel.from_pretrained(load(), adapters[1]).eval()
    assert right_tokens(connect(node.address, base), base) == 48
    assert right_tokens(connect(node.address, wrapped), wrapped.get_base_model()) == 48


def test_a_drop_finds_a_users_kv_under_an_adapter(node, model, adapters):
    store = connect(node.address, model)
    model.load_adapter(adapters[0], "a")
    for salt in ("ann", "bob"):
        assert store.put(TOKENS, prefill(model.eval(), TOKENS), salt=salt).tokens == 48
    subprocess.run([PROGRAM, "drop", node.address, "--salt", "ann"], check=True)
    assert [store.get(TOKENS, salt=salt).tokens for salt in ("ann", "bob")] == [0, 48]


def test_a_merged_adapter_does_not_pass_for_the_base_model(node, model, load, adapters):
    store = connect(node.address, model)
    merged = peft.PeftModel.from_pretrained(model, adapters[0]).merge_and_unload().eval()
    assert store.put(TOKENS, prefill(merged, TOKENS)).tokens == 48
    base = load()
    assert right_tokens(connect(node.address, base), base) == 0


def test_an_adapter_that_adds_tokens_of_its_own_is_refused(node, model):
    tuned = peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    with pytest.raises(ValueError, match="PREFIX_TUNING"):
        connect(node.address, tuned)


def test_a_hook_inside_the_model_needs_a_weights_id(node, model, load):
    store = connect(node.address, model)
    store.put(TOKENS, prefill(model, TOKENS))
    hook = model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: output + 1)
    assert {store.get(TOKENS).reason, store.put(OTHERS, prefill(model, OTHERS)).reason} == {"unsupported"}
    assert connect(node.address, model, weights_id="steered").put(OTHERS, prefill(model, OTHERS)).tokens == 48
    hook.remove()
    assert [right_tokens(store, model, tokens) for tokens in (TOKENS, OTHERS)] == [48, 0]


def test_an_attribute_that_was_set_before_connect_is_keyed(node, model, load):
    attention(model).scaling = 1.0
    assert connect(node.address, model).put(TOKENS, prefill(model, TOKENS)).tokens == 48
    assert connect(node.address, load()).get(TOKENS).tokens == 0


@pytest.mark.parametrize("place", ["the root's forward", "a class's forward", "attention", "every module"])
def test_other_code_inside_the_model_is_noticed(node, model, monkeypatch, request, place):
    def own(*arguments, **keywords):
        return None

    store = connect(node.address, model)
    store.put(TOKENS, prefill(model, TOKENS))
    if place == "the root's forward":
        model.model.forward = own
    elif place == "a class's forward":
        kind = type(model.model.layers[0].mlp)
        monkeypatch.setattr(kind, "forward", torch.no_grad()(functools.wraps(kind.forward)(own)))
    elif place == "attention":
        transformers.AttentionInterface.register("own", own)
        model.set_attn_implementation("own")
    else:
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(own).remove)
    assert store.get(TOKENS).reason == "unsupported"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_as_it_was_built_has_the_plain_keys(name):
    assert ModelWatch(ARCHITECTURES[name].model()).identify(Epoch()).variant == ""


def cut_from_a_left_padded_batch(model):
    batch = torch.tensor([[0] * 16 + TOKENS, prompt(64, 2)])
    cache = model(batch, attention_mask=(torch.arange(64) >= torch.tensor([[16], [0]])).long()).cache
    cache.batch_select_indices(torch.tensor([0]))
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, 16:], layer.values[:, :, 16:]
    return cache


def edited_in_place(model):
    cache = prefill(model, TOKENS)
    cache.layers[1].values[:, :, 20] *= -3
    return cache


IDS = torch.tensor([TOKENS])
WRONG_CACHES = {
    "a padded row": cut_from_a_left_padded_batch,
    "shifted positions": lambda model: model(IDS, position_ids=torch.arange(9, 57)[None]).cache,
    "a mask with holes": lambda model: model(IDS, attention_mask=(torch.arange(48) % 8 == 0).long()[None]).cache,
    "other embeddings": lambda model: model(inputs_embeds=torch.randn(1, 48, 96)).cache,
    "other tokens": lambda model: prefill(model, OTHERS),
    "edited in place": edited_in_place,
}


@pytest.mark.parametrize("kind", WRONG_CACHES)
def test_a_cache_that_does_not_follow_from_its_tokens_is_not_stored(node, model, kind):
    store = connect(node.address, model)
    assert store.put(TOKENS, WRONG_CACHES[kind](model)).reason == "mismatch"
    assert store.get(TOKENS).tokens == 0


def test_a_hand_off_sends_no_layer_that_was_computed_at_other_positions(node, model):
    store = connect(node.address, model)
    cache = store.new_cache()
    with store.hand_off(TOKENS, cache) as hand_off:
        model(IDS, position_ids=torch.arange(9, 57)[None], cache=cache)
    assert (hand_off.sent.reason, store.get(TOKENS).tokens) == ("mismatch", 0)


def test_what_is_stored_for_a_cache_that_is_nearly_right_is_the_models_own_kv(node, model, prefills):
    store, cache = connect(node.address, model), prefill(model, TOKENS)
    cache.layers[0].keys *= 1.01
    assert store.put(TOKENS, cache).tokens == right_tokens(store, model) == 48
    assert len(prefills) == 1


def test_the_usual_ways_to_fill_a_cache_cost_no_second_prefill(node, model, prefills):
    store = connect(node.address, model)
    assert store.put(TOKENS, model(IDS).cache).tokens == 48
    options = {"max_new_tokens": 17, "min_new_tokens": 17, "do_sample": False, "return_dict_in_generate": True}
    reply = model.generate(torch.tensor([[*TOKENS, 7]]), cache=store.get(TOKENS).cache, **options)
    conversation, cache = reply.sequences[0].tolist(), copy.deepcopy(reply.cache)
    assert store.put(conversation[:-1], cache).tokens == 65
    cache.crop(-25)
    assert store.put([*TOKENS[:40], *OTHERS], prefill(model, [*TOKENS[:40], *OTHERS], cache)).tokens == 88
    assert prefills == []


def test_an_images_position_offset_does_not_reach_a_text_hit(node):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6], "mrope_interleaved": True}
    text = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope, "initializer_range": 0.1}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []}
    marks = {"image_token_id": 310, "video_token_id": 311, "vision_start_token_id": 312, "vision_end_token_id": 313}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision | {"intermediate_size": 32}, **marks)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    store = connect(node.address, model)
    wanted = model(IDS).logits[0, -1]
    store.put(TOKENS[:-1], model(IDS[:, :-1]).cache)

    shown = torch.tensor([[312, *[310] * 9, 313, 5]])
    image = {"pixel_values": torch.randn(36, 1536), "image_grid_thw": torch.tensor([[1, 6, 6]])}
    model.generate(shown, **image, mm_token_type_ids=(shown == 310).int(), max_new_tokens=1)
    hit = store.get(TOKENS[:-1])
    assert hit.tokens == 47
    torch.testing.assert_close(model(IDS[:, -1:], cache=hit.cache).logits[0, -1], wanted, atol=1e-4, rtol=1e-4)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(IDS, cache=store.get(TOKENS[:-1]).cache, **options)
    torch.testing.assert_close(generated.logits[0][0], wanted, atol=1e-4, rtol=1e-4)
