"""Small random models on vLLM's real kernels and pages. What follows a load must be what follows a prefill."""

import json

import pytest
import torch
from engine_process import Engine
from engine_support import VOCABULARY, connector, prompt, save_model
from safetensors.torch import load_file, save_file

from kvtrie.node_process import NodeProcess

_MIXED = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]}
MODELS = {
    "llama": ("LlamaConfig", {}, {}),
    "bfloat16 in blocks of 128": ("LlamaConfig", {}, {"dtype": "bfloat16", "block_size": 128}),
    "heads of 80": ("LlamaConfig", {"head_dim": 80}, {}),
    "windows in all layers": ("MistralConfig", {"sliding_window": 70}, {}),
    "windows in some layers": ("Gemma3TextConfig", _MIXED | {"sliding_window": 70, "head_dim": 32}, {}),
}


@pytest.fixture(scope="module")
def node():
    with NodeProcess() as started:
        yield started


def assert_alike(answer, reference, tolerance=2e-3):
    assert answer.tokens == reference.tokens
    assert answer.logprobs == pytest.approx(reference.logprobs, abs=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_goes_on_from_loaded_kv(name, node, tmp_path):
    config_name, changes, options = MODELS[name]
    tolerance = 0.2 if "bfloat16" in name else 2e-3
    with Engine(save_model(tmp_path, config_name, **changes), connector(node.address), **options) as engine:
        first = prompt(900)
        answer = engine.generate(first, new_tokens=40)
        assert answer.loaded == 0
        second = first + answer.tokens + prompt(50, 1)
        for tokens, loaded in ((second, 928), (first[:300] + prompt(20, 2), 288)):
            hit = engine.generate(tokens, "measure", new_tokens=3)
            assert hit.loaded == loaded
            assert_alike(hit, engine.generate(tokens, "off", new_tokens=3), tolerance)


def test_recurrent_layers_go_on_from_a_loaded_state(node, tmp_path):
    model = save_model(
        tmp_path, "Lfm2Config", layer_types=["conv", "full_attention", "conv", "conv"], conv_dim=128, block_dim=128
    )
    with Engine(model, connector(node.address), enable_prefix_caching=True, dtype="bfloat16") as engine:
        tokens = prompt(900)
        handed = engine.generate(tokens, {"do_remote_decode": True}, new_tokens=1).params
        hit = engine.generate(tokens, handed | {"kvtrie": "measure"})
        assert hit.loaded == handed["kvtrie_tokens"] == 896
        assert_alike(hit, engine.generate(tokens, "off"), 0)  # A hit of the same length in vLLM's own cache.


@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_ranks_share_kv_with_an_engine_of_one(parallel, node, tmp_path):
    model, tokens, others = save_model(tmp_path), prompt(700, len(parallel)), prompt(700, 100 + len(parallel))
    with (
        Engine(model, connector(node.address), **{parallel: 2}) as ranks,
        Engine(model, connector(node.address)) as single,
    ):
        for writer, reader, text in ((ranks, single, tokens), (single, ranks, others)):
            handed = writer.generate(text, {"do_remote_decode": True}, new_tokens=1).params
            hit = reader.generate(text, handed)
            assert hit.loaded == 699
            assert_alike(hit, reader.generate(text, "off"))


def save_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_"
    weights = {name + "A.weight": torch.randn(8, 128) / 8, name + "B.weight": torch.randn(64, 8) / 2}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def test_an_adapters_kv_is_its_own(node, tmp_path):
    from vllm.lora.request import LoRARequest

    one, other = (LoRARequest(f"{n}", n, save_adapter(tmp_path / f"{n}", n)) for n in (1, 2))
    options = {"enable_lora": True, "dtype": "bfloat16"}
    with Engine(save_model(tmp_path / "model"), connector(node.address), **options) as engine:
        tokens = prompt(300, 7)
        stored = engine.generate(tokens, lora=one, new_tokens=2)
        assert engine.generate(tokens, "measure", lora=other).loaded == 0
        base = engine.generate(tokens, "measure", new_tokens=2)
        assert base.loaded == 0
        assert base.logprobs != pytest.approx(stored.logprobs, abs=0.2)
        hit = engine.generate(tokens, "measure", lora=one, new_tokens=2)
        assert hit.loaded == 288
        assert_alike(hit, stored, 0.2)


def test_reloaded_weights_get_no_kv_of_the_old_ones(node, tmp_path):
    first, retrained = (save_model(tmp_path / f"{seed}", seed=seed) for seed in (3, 4))
    with Engine(first, connector(node.address), enable_prefix_caching=True) as engine:
        tokens = prompt(300, 8)
        before = engine.generate(tokens)
        engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": retrained})
        assert engine.call("reset_prefix_cache")
        after = engine.generate(tokens)
        assert (after.cached, after.tokens != before.tokens) == (0, True)
        hit = engine.generate(tokens, "measure")
        assert hit.loaded == 288
        assert_alike(hit, after)


def test_an_image_is_shared_by_its_contents_and_never_by_a_clients_name_for_it(node, tmp_path):
    from PIL import Image

    def loaded(colour, wish, **more):
        image = {"multi_modal_data": {"image": Image.new("RGB", (112, 112), colour)}}
        return engine.generate(tokens, wish, new_tokens=1, **image | more).loaded

    model, tokens = save_vision_model(tmp_path), [*prompt(100, 9), VOCABULARY, *prompt(100, 10)]
    with Engine(model, connector(node.address), skip_tokenizer_init=False) as engine:
        named = {"multi_modal_uuids": {"image": ["image-0"]}}
        tuned = named | {"mm_processor_kwargs": {"do_normalize": False}}  # vLLM then hashes the name.
        for given in (named, tuned):
            loaded("red", "on", **given)
            assert loaded("blue", "measure", **given) == 96
        loaded("red", "on")
        assert [loaded(colour, "measure") for colour in ("red", "blue")] == [256, 96]


def save_vision_model(folder):
    """A LLaVA whose images take 64 tokens. The last id of its vocabulary stands for one."""
    import tokenizers
    import transformers

    small = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = transformers.LlamaConfig(vocab_size=VOCABULARY + 1, **small)
    vision = transformers.CLIPVisionConfig(image_size=112, patch_size=14, **small)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=VOCABULARY)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")  # vLLM knows the names of earlier releases of transformers.
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): one for name, one in weights.items()}
    save_file(renamed, folder / "model.safetensors")
    words = {f"w{number}": number for number in range(VOCABULARY)} | {"<image>": VOCABULARY}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")),
        extra_special_tokens={"image_token": "<image>"},
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 112}, crop_size=112)
    processor = transformers.LlavaProcessor(images, tokenizer, 14, "default", num_additional_image_tokens=1)
    processor.save_pretrained(folder)
    return str(folder)
