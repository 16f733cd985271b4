"""Real requests to real servers, each of which starts after the one before it has ended."""

import json
from pathlib import Path

import pytest
import torch
from engine_support import prompt, save_model
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from server_process import sglang_server
from transformers import AutoTokenizer

from kvtrie.engine import audit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[3] / "LICENSE"


def assert_alike(answer, reference, tolerance=1e-3):
    assert answer.tokens == reference.tokens
    assert answer.logprobs == pytest.approx(reference.logprobs, abs=tolerance)


def test_after_a_restart_a_real_model_hits_and_gives_the_same_answer(node):
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    tokens = AutoTokenizer.from_pretrained(model).encode(" ".join(TEXT.read_text().split()))[:600]
    with sglang_server(model, node) as server:
        computed, local = server.generate(tokens, 16), server.generate(tokens, 16)
        server.flush()
    with sglang_server(model, node) as server:
        hit = server.generate(tokens, 16)
        salted = server.generate(tokens[:64], 1, cache_salt="another user")
    assert (computed.cached, local.cached, hit.loaded, salted.cached) == (0, 592, 592, 0)
    assert_alike(hit, local, 0)
    assert_alike(hit, computed)


def test_a_lossy_hit_leaves_the_last_tokens_to_the_server_and_passes_its_audit(node, tmp_path):
    tokens, hits = prompt(330), set()
    with sglang_server(save_model(tmp_path / "model"), node, quality="high", codec="turbo") as server:
        server.generate(tokens, 1)
        for _ in range(audit.EVERY + 2):
            server.flush()
            hits.add(server.generate(tokens, 1).loaded)
    assert hits == {272}


_WINDOWS = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]}
_MAMBA = {"hybrid_override_pattern": "M*M-", "mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 8}
_MAMBA |= {"ssm_state_size": 16, "chunk_size": 64, "head_dim": 32}
SMALL = {
    "windows": ("Gemma3TextConfig", _WINDOWS | {"sliding_window": 70, "head_dim": 32}, []),
    "states": (
        "NemotronHConfig",
        _MAMBA,
        ["--mamba-radix-cache-strategy", "extra_buffer", "--max-mamba-cache-size", "32"],
    ),
}


@pytest.mark.parametrize("name", SMALL)
def test_after_a_restart_a_model_with_a_second_pool_goes_on_as_from_a_local_hit(node, tmp_path, name):
    config_name, changes, flags = SMALL[name]
    model, tokens = save_model(tmp_path / "model", config_name, **changes), prompt(330)
    with sglang_server(model, node, *flags) as server:
        computed, local = server.generate(tokens), server.generate(tokens)
        server.flush()
    with sglang_server(model, node, *flags) as server:
        hit = server.generate(tokens)
    assert (computed.cached, local.cached, hit.loaded) == (0, 320, 320)
    assert_alike(hit, local, 0)
    assert_alike(hit, computed)


def save_head(folder, model):
    """An EAGLE head that copies the model's one layer, so it guesses right as long as its own KV is right."""
    folder.mkdir()
    weights = load_file(f"{model}/model.safetensors")
    # A head has no norm before its attention, so the model's must do nothing.
    weights["model.embed_tokens.weight"] = torch.rms_norm(weights["model.embed_tokens.weight"], [128])
    save_file(weights, f"{model}/model.safetensors")
    head = {name.removeprefix("model."): tensor for name, tensor in weights.items() if "layers" in name}
    del head["layers.0.input_layernorm.weight"]
    save_file(head | {"fc.weight": torch.eye(128, 256), "fc.bias": torch.zeros(128)}, folder / "model.safetensors")
    config = json.loads(Path(model, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForCausalLMEagle"]}))
    return str(folder)


def test_after_a_restart_a_draft_is_accepted_as_often_as_after_a_local_hit(node, tmp_path):
    model, tokens = save_model(tmp_path / "model", num_hidden_layers=1), prompt(330)
    flags = ["--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", save_head(tmp_path / "head", model)]
    flags += ["--attention-backend", "triton"]
    flags += ["--speculative-num-steps", "1", "--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "2"]
    with sglang_server(model, node, *flags) as server:
        computed, local = server.generate(tokens, 17), server.generate(tokens, 17)
        server.flush()
    with sglang_server(model, node, *flags) as server:
        hit = server.generate(tokens, 17)
    assert (computed.cached, local.cached, hit.loaded) == (0, 320, 320)
    assert_alike(hit, local, 0)
    assert hit.details["spec_verify_ct"] == local.details["spec_verify_ct"] <= 10  # Of 16 without a draft.


def test_a_server_with_new_weights_has_keys_of_its_own(node, tmp_path):
    old, new, tokens = save_model(tmp_path / "old"), save_model(tmp_path / "new", seed=1), prompt(330)
    with sglang_server(old, node) as server:
        before = server.generate(tokens)
        server.flush()
        assert server.generate(tokens).loaded == 320
        server.flush()
        server.post("/update_weights_from_disk", model_path=new)
        after = server.generate(tokens)
        server.flush()
        hit = server.generate(tokens)
    assert (after.cached, hit.loaded) == (0, 320)
    assert after.tokens != before.tokens
    assert_alike(hit, after)
