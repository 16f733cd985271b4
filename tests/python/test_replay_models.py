"""What `kvtrie replay --model` makes of a configuration, against the model that transformers builds from it."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from trace_player import kvtrie_json
from transformers import AutoConfig, AutoModel

from kvtrie.node_process import PROGRAM

SOURCES = Path(__file__).parents[2] / "services/replay"
LLAMA_8B = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
SMALL = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SMALL |= {"num_hidden_layers": 4, "vocab_size": 16, "pad_token_id": 0}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 40, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 20}
LATENT |= {"num_key_value_heads": 4, "head_dim": 8}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 16, "hidden_size_per_layer_input": 8}


@pytest.fixture
def trace(tmp_path):
    """One token, twice."""
    path = tmp_path / "trace.jsonl"
    path.write_text('{"hash_ids": [1], "block_size": 1}\n' * 2)
    return path


def sized(trace, config, *flags):
    (path := trace.with_name("config.json")).write_text(json.dumps(config))
    return kvtrie_json("replay", trace, "--model", path, *flags)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma3_text", {"sliding_window": 64}),
        ("gemma4_text", {"global_head_dim": 48, "num_global_key_value_heads": 1, "attention_k_eq_v": True}),
        ("gemma4_text", {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}),
        ("deepseek_v3", LATENT | EXPERTS),
        ("qwen3_5_text", {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}),
    ],
)
def test_a_token_has_the_bytes_that_a_cache_grows_by(trace, family, settings):
    config = AutoConfig.for_model(family, **SMALL | settings | (PER_LAYER_INPUTS if family == "gemma4_text" else {}))
    with torch.no_grad():
        cache = AutoModel.from_config(config)(torch.ones(1, 3, dtype=torch.long), use_cache=True).past_key_values
    rows = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    values = sum(layer.keys.numel() + layer.values.numel() for layer in rows) // 3
    config.save_pretrained(trace.parent)
    shown = kvtrie_json("replay", trace, "--model", trace.parent)
    assert shown["token_bytes"] == 2 * values
    assert (shown["state_bytes"] > 0) == (family == "qwen3_5_text")


@pytest.mark.parametrize(
    "family", re.findall(r'"(\w+)"', (SOURCES / "model_work.cpp").read_text().split("known = ")[1].split(";")[0])
)
def test_a_token_costs_two_flops_for_each_weight_that_it_passes(trace, family):
    config = AutoConfig.for_model("deepseek_v3" if family == "kimi_k2" else family, num_hidden_layers=4)
    with torch.device("meta"):
        layers = AutoModel.from_config(config).layers
    passed = sum(
        weights.numel() if weights.ndim == 2 else weights[0].numel() * config.num_experts_per_tok
        for name, weights in layers.named_parameters()
        if weights.ndim > 1 and "bias" not in name
    )
    shown = sized(trace, config.to_dict() | {"model_type": family})
    assert shown["saved_flops"] == pytest.approx(2 * passed, rel=1e-3)


def test_attention_costs_more_for_later_tokens_as_far_as_its_window_reaches(trace):
    trace.write_text('{"hash_ids": [1], "block_size": 10000}\n' * 2)
    full, windowed = (
        sized(trace, LLAMA_8B | {"sliding_window": size}, "--prefill-tflops", 100) for size in (None, 1000)
    )
    unseen = sum(max(position + 0.5 - 1000, 0) for position in range(10_000))
    assert full["saved_flops"] - windowed["saved_flops"] == pytest.approx(unseen * 32 * 4 * 4096)
    assert full["saved_seconds"] == pytest.approx(full["saved_flops"] / 1e14)
    assert full["token_bytes"] == windowed["token_bytes"]


def test_fp8_halves_the_rows_whether_the_checkpoint_or_the_flag_says_so(trace):
    quantized = LLAMA_8B | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}
    assert sized(trace, {"text_config": LLAMA_8B, "time_step_limit": [0, float("inf")]})["token_bytes"] == 128 << 10
    assert (
        sized(trace, quantized)["token_bytes"] == sized(trace, LLAMA_8B, "--value-bytes", 1)["token_bytes"] == 64 << 10
    )
    assert sized(trace, quantized, "--value-bytes", 2)["token_bytes"] == 128 << 10


def test_states_and_the_index_are_sized_and_not_shrunk_by_the_codec(trace):
    sparse = AutoConfig.for_model("deepseek_v32").to_dict()
    assert sized(trace, sparse, "--value-bytes", 1)["token_bytes"] == 61 * (656 + 132)
    hybrid = AutoConfig.for_model("qwen3_next").to_dict()
    shown = sized(trace, hybrid, "--capacity-blocks", 100, "--compression", 50)
    assert shown["state_bytes"] == 36 * 2 * (32 * 128 * 128 + 8192 * 3)
    assert shown["disk_bytes"] == pytest.approx(100 * 2 * shown["state_bytes"] / 0.7, rel=0.01)


def test_a_name_is_found_in_the_hugging_face_cache(trace, tmp_path):
    repository = tmp_path / "hub/models--some--model"
    for name, text in [("refs/main", "0a1b\n"), ("snapshots/0a1b/config.json", f"\ufeff{json.dumps(LLAMA_8B)}\r\n")]:
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    command = [PROGRAM, "replay", trace, "--model", "some/model"]
    shown = subprocess.check_output(command, env=os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": ""}, text=True)
    assert "128 KiB of KV in 32 layers" in shown


def test_what_cannot_be_sized_is_refused_with_its_cause(trace, tmp_path):
    for config, flags, cause in [
        (None, [], "no such model"),
        ([], [], "not one JSON object"),
        (LLAMA_8B | {"model_type": "deepseek_v4"}, [], "'deepseek_v4'"),
        (LLAMA_8B | {"layer_types": ["full_attention", "novel"]}, [], "'novel'"),
        (LLAMA_8B | {"layer_types": ["full_attention", "mamba"]}, [], "recurrent layers"),
        (LLAMA_8B | {"model_type": "gemma3_text"}, [], "no head_dim"),
        (LLAMA_8B | {"num_attention_heads": 0}, [], "no num_attention_heads"),
        (LLAMA_8B | {"num_hidden_layers": -1}, [], "num_hidden_layers is not"),
        (LLAMA_8B | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, [], "8 bits"),
        (LLAMA_8B | {"model_type": "phi"}, ["--prefill-tflops", "100"], "--prefill-rate"),
    ]:
        path = tmp_path / "config.json"
        if config is not None:
            path.write_text(json.dumps(config))
        command = [PROGRAM, "replay", trace, "--model", path, *flags]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (finished.returncode, finished.stdout, cause in finished.stderr) == (1, "", True), finished.stderr
