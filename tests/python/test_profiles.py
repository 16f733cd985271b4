"""Calibrated profiles at work: on each kind of architecture, without token ids, and on KV unlike the calibration's."""

import itertools
import shutil

import accelerate.utils
import pytest
import torch
from architectures import ARCHITECTURES
from support import prefill, prompt, relative_error, same_bits
from test_offline import save_as_fp8
from transformers import AutoModelForCausalLM

from kvtrie import _native
from kvtrie.calibration.command import run
from kvtrie.offline.runner import Runner, divergence
from kvtrie.transformers import connect

SHORT = {"max_position_embeddings": 128}


def saved(name, model_folder, folder):
    """A checkpoint with a short context, which makes its calibration quick."""
    shutil.copytree(model_folder, folder)
    model = ARCHITECTURES[name].model()
    model.config.update(SHORT)
    model.save_pretrained(folder)
    return folder


def calibrated(folder, text_file, device="cpu"):
    run(str(folder), text_file, folder / "model.kvprofile", device, 24 * 128)
    return folder / "model.kvprofile"


@torch.no_grad()
def next_log_probs(model, cache, tokens):
    return model(input_ids=torch.tensor([tokens]), cache=cache, use_cache=True).logits[0].log_softmax(-1)


@pytest.mark.parametrize("name", ["llama-multi-head", "glm", "smollm3", "deepseek-v3", "gpt-oss", "qwen3-next"])
def test_each_kind_of_cache_is_smaller_with_a_profile(name, model_folder, text_file, node, tmp_path):
    folder = saved(name, model_folder, tmp_path / "model")
    profile = calibrated(folder, text_file)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    writers = ("exact", None), ("exact", profile), ("high", profile)
    sizes, divergences = torch.zeros(2, 3, dtype=torch.float64)
    for seed, (kind, (quality, own_profile)) in itertools.product(range(4), enumerate(writers)):
        tokens, following = prompt(96, seed=7 + seed), prompt(32, seed=20 + seed)
        writer, salt = connect(node.address, model, quality, own_profile), str(kind)
        cache = writer.new_cache()
        for layer in cache.layers:
            if getattr(layer, "is_sliding", False):
                layer.activate_past_recording()
        sizes[kind] += writer.put(tokens, prefill(model, tokens, cache), salt=salt).bytes
        hit = connect(node.address, model, quality).get(tokens, salt=salt)
        assert hit.tokens == (32 if quality == "high" and name not in ("gpt-oss", "qwen3-next") else 96)
        expected = next_log_probs(model, prefill(model, tokens), following)
        got = next_log_probs(model, hit.cache, tokens[hit.tokens :] + following)[-len(following) :]
        divergences[kind] += divergence(expected, got) / 4
    assert sizes[0] > sizes[1] > 1.5 * sizes[2]
    assert max(divergences[:2]) < 1e-9
    assert 0 < divergences[2] < 0.02


def test_an_fp8_mixture_of_experts_calibrates_while_spread_over_devices(model_folder, text_file, tmp_path, monkeypatch):
    folder = saved("qwen3-moe", model_folder, tmp_path / "model")
    save_as_fp8(folder, 16)
    assert calibrated(folder, text_file).stat().st_size > 0
    dense = saved("llama", model_folder, tmp_path / "dense")
    whole = calibrated(dense, text_file).read_bytes()
    monkeypatch.setattr(accelerate.utils, "get_max_memory", lambda: {"cpu": 1_000_000})
    assert len(calibrated(dense, text_file, "auto").read_bytes()) == pytest.approx(len(whole), abs=64)


def test_a_model_with_no_attention_needs_no_profile(model_folder, text_file, tmp_path):
    with pytest.raises(ValueError, match="no attention layer"):
        calibrated(saved("mamba", model_folder, tmp_path / "model"), text_file)


@pytest.fixture
def send(model, profile):
    runner, tokens = Runner(model), prompt(512, seed=5)
    codec, usual = _native.LocalCodec(runner.geometry, profile.read_bytes()), runner.prefill(tokens)

    def through(quality, change=lambda rows: rows, **options):
        rows, decoded = change(usual), torch.empty_like(usual)
        name = "exact" if quality == "exact" else "predictive"
        trip = codec.round_trip(quality, name, tokens, runner.layers(rows), runner.layers(decoded), **options)
        return trip, rows, decoded

    return through


def test_hidden_ids_cost_little_more_than_sending_them(send):
    (known, rows, with_ids), (hidden, _, without) = send("high"), send("high", hide_tokens=True)
    assert known.bytes < hidden.bytes < 1.05 * known.bytes + 512 * 3.2
    assert relative_error(without, rows) < 1.1 * relative_error(with_ids, rows)


def test_unlike_kv_costs_bytes_and_not_error(send):
    usual, rows, decoded = send("low")
    error = (decoded.float() - rows.float()).norm()
    generator = torch.Generator().manual_seed(0)
    odd, rows, decoded = send("low", lambda rows: (rows + torch.randn(rows.shape, generator=generator)).to(rows))
    assert odd.refined_frames + odd.fallback_frames == odd.frames
    assert odd.bytes > usual.bytes
    assert (decoded.float() - rows.float()).norm() < 1.05 * error

    for quality in ("high", "exact"):
        wild, rows, decoded = send(quality, lambda rows: rows * 2.0**100)
        assert wild.fallback_frames == wild.frames
        assert same_bits(decoded, rows)
