"""Profiles of latent, sparse, hybrid, vision-language and uneven models, here and in the geometry of other engines."""

import functools
import subprocess
import sys

import pytest
import torch
from architectures import ARCHITECTURES, RELATIVES, WINDOW
from checkpoints import calibrate, letters, save
from support import get_whole, prefill, relative_error, series
from transformers import AutoTokenizer
from vllm_workers import Workers, paged

from kvtrie import _native
from kvtrie.calibration.pairing import with_neighbours
from kvtrie.checkpoint import files_digest, weight_files
from kvtrie.engine import connection
from kvtrie.engine.settings import Settings
from kvtrie.evaluation.command import run as evaluate
from kvtrie.evaluation.request import Request
from kvtrie.offline.cost import ModelSize
from kvtrie.offline.loading import choose_placement, load_model
from kvtrie.offline.runner import Runner, divergence
from kvtrie.transformers import connect

LONGROPE = {"rope_type": "longrope", "rope_theta": 10000.0, "original_max_position_embeddings": 128, "factor": 2.0}
LONGROPE |= {"short_factor": [1.0] * 12, "long_factor": [2.0] * 12}

# A random router changes its experts at the least error, which so few windows could not average out.
CHANGES = {
    "deepseek-v3": {"first_k_dense_replace": 3},
    "mistral-large-4": {"first_k_dense_replace": 3},
    "llama": {"rope_parameters": LONGROPE, "max_position_embeddings": 256},
}

# For each layer with rows, as an engine that knows no RoPE states it: heads, keys, values and window.
GEOMETRIES = {
    "deepseek-v3": [(1, 16, 48, 0)] * 3,
    "glm-5": [(1, 16, 48, 0)] * 3,
    "mistral-large-4": [(1, 16, 48, 0), (1, 48, 0, 0), (1, 16, 48, 0)],
    "qwen3.5": [(2, 24, 24, 0)] * 2,
    "lfm2": [(2, 24, 24, 0)],
    "nemotron-h": [(2, 24, 24, 0)] * 2,
    "qwen4": [(2, 24, 24, 0)],
    "qwen3-vl": [(2, 24, 24, 0)] * 3,
    "gemma-4": [(2, 32, 32, 0), (2, 24, 24, WINDOW)],
}


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """Gives the folder, the profile, the model and a text that calibration has not seen."""

    @functools.cache
    def of(name):
        folder = save((ARCHITECTURES | RELATIVES)[name], tmp_path_factory.mktemp("family"), **CHANGES.get(name, {}))
        tokens = AutoTokenizer.from_pretrained(folder)(letters(folder / "new.txt", seed=1).read_text()).input_ids
        return folder, calibrate(folder), load_model(str(folder), choose_placement("cpu")), tokens

    return of


def geometry_of(name):
    layers = [_native.LayerGeometry(*shape, [], False, 1.0, window) for *shape, window in GEOMETRIES[name]]
    return _native.Geometry("bfloat16", layers)


def filled(store, model, tokens):
    cache = store.new_cache()
    cache.activate_past_recording()
    return prefill(model, tokens, cache)


def predictions(model, cache, tokens):
    return model(input_ids=torch.tensor([tokens]), cache=cache).logits[0].log_softmax(-1)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_predictive_is_smaller_than_exact_and_predicts_nearly_the_same(calibrated, address, name):
    _, profile, model, tokens = calibrated(name)
    exact, lossy = connect(address, model), connect(address, model, "high", profile)
    cache = filled(exact, model, tokens[:96])
    saved = exact.put(tokens[:96], cache).bytes - lossy.put(tokens[:96], cache).bytes
    assert saved > 2.5 * 96 * sum(heads * (keys + values) for heads, keys, values, _ in GEOMETRIES[name])
    assert series(lossy.metrics(), "kvtrie_client_fallback_frames_total") == 0

    hit = get_whole(connect(address, model, "high"), tokens[:96])
    assert hit.tokens == 96
    assert 0 < divergence(*(predictions(model, x, tokens[96:128]) for x in (cache, hit.cache))) < 0.02


@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_profile_serves_an_engine_that_knows_only_the_files_and_the_layers_with_rows(calibrated, name):
    folder, profile, _, _ = calibrated(name)
    settings = Settings(address="127.0.0.1:1", quality="high", profile=str(profile))
    facts = connection.ModelFacts("model", files_digest(weight_files(str(folder))), "{}")
    connection.connect(settings, facts, geometry_of(name))
    with pytest.raises(ValueError, match="another checkpoint"):
        connection.connect(settings, connection.ModelFacts("model", "other files", "{}"), geometry_of(name))


@pytest.mark.parametrize(("quality", "codec"), [("high", "predictive"), ("exact", "exact")])
@pytest.mark.parametrize("name", ["deepseek-v3", "mistral-large-4", "qwen3-vl"])
def test_a_profile_with_neighbours_codes_the_checkpoints_order_as_well_as_its_own(calibrated, name, quality, codec):
    _, profile, model, tokens = calibrated(name)
    runner = Runner(model)
    halves = runner.prefill(tokens[:96])
    neighbours = halves.clone()
    for layer, (keys, _) in zip(runner.layout.layers, runner.layers(neighbours), strict=True):
        if layer.rope.frequencies:
            keys.copy_(torch.stack(keys.chunk(2, -1), -1).flatten(-2))

    def cost(path, rows):
        decoded, local = torch.empty_like(rows), _native.LocalCodec(geometry_of(name), path.read_bytes())
        trip = local.round_trip(quality, codec, tokens[:96], runner.layers(rows), runner.layers(decoded))
        return trip.bytes, relative_error(decoded, rows)

    paired = with_neighbours(profile, range(3))
    assert cost(paired, neighbours) == pytest.approx(cost(profile, halves), rel=0.01)
    assert cost(profile, neighbours)[0] > 1.02 * cost(profile, halves)[0]
    assert (with_neighbours(paired, range(3)), with_neighbours(profile, [])) == (paired, profile)


def test_the_vllm_connector_stores_a_latent_by_its_profile(calibrated, address):
    folder, profile, model, tokens = calibrated("deepseek-v3")
    runner, tokens, rotary = Runner(model), tokens[:96], torch.nn.Module()
    halves = runner.layers(runner.prefill(tokens))
    layers = [paged(latent, torch.stack(rotated.chunk(2, -1), -1).flatten(-2)) for rotated, latent in halves]
    traits, sizes = {"kv_lora_rank": halves[0][1].shape[-1], "rotary_emb": rotary}, []
    for rotary.is_neox_style in (True, False):
        options = {"traits": traits, "quality": "high", "weights_id": str(rotary.is_neox_style)}
        sizes.append(Workers(folder, address, layers, profile=str(profile), **options).save(tokens).bytes)
    assert sizes[1] < sizes[0] / 1.02
    back = [torch.zeros_like(pages) for pages in layers]
    assert Workers(folder, address, back, **options).load(tokens).tokens == 96
    assert 0 < relative_error(torch.stack(back), torch.stack(layers)) < 0.4


def test_the_checkpoints_order_is_that_with_neighbours(calibrated):
    """At position 0 nothing is rotated, so an engine that moves no value caches the projection as it is."""
    _, _, model, tokens = calibrated("deepseek-v3")
    layer, runner = model.model.layers[0], Runner(model)
    projected = layer.self_attn.kv_a_proj_with_mqa(layer.input_layernorm(model.model.embed_tokens.weight[tokens[0]]))
    keys = runner.layers(runner.prefill(tokens[:1]))[0][0].flatten() / runner.layout.layers[0].rope.gain
    assert relative_error(torch.stack(keys.chunk(2), -1).flatten(), projected[48:]) < 0.01


def test_every_process_pairs_a_profile_alike_and_a_bad_one_is_named(calibrated):
    folder, profile, _, _ = calibrated("deepseek-v3")
    code = "import sys; from kvtrie.calibration.pairing import *; print(with_neighbours(Path(sys.argv[1]), [0, 1, 2]))"
    printed = subprocess.check_output([sys.executable, "-c", code, profile], text=True)
    assert printed.strip() == str(with_neighbours(profile, range(3)))
    for bad in ("absent", "config.json", "model.safetensors"):
        with pytest.raises(ValueError, match="cannot read the profile"):
            with_neighbours(folder / bad, [0])


@pytest.mark.parametrize("name", ["deepseek-v3", "gemma-4"])
def test_a_profile_serves_an_fp8_cache_under_any_scales(calibrated, address, name):
    _, profile, model, tokens = calibrated(name)
    scales = [(0.05, 0.4), (0.3, 0.02), (0.02, 0.1), (1, 1)][: model.config.num_hidden_layers]
    store = connect(address, model, "high", profile, kv_dtype="float8_e4m3fn", kv_scales=scales)
    cache = filled(store, model, tokens[:96])
    assert store.put(tokens[:96], cache).bytes < 0.8 * 96 * Runner(model).layout.width
    assert series(store.metrics(), "kvtrie_client_fallback_frames_total") == 0
    hit = get_whole(connect(address, model, "high", kv_dtype="float8_e4m3fn", kv_scales=scales), tokens[:96])
    assert hit.tokens == 96
    assert 0 < divergence(*(predictions(model, x, tokens[96:128]) for x in (cache, hit.cache))) < 0.03


def test_a_profile_is_for_the_short_table_and_long_sequences_are_stored_without_loss(calibrated, address):
    folder, profile, model, tokens = calibrated("llama")
    store = connect(address, model, "high", profile)
    for length, loaded, is_exact in ((96, 32, False), (200, 144, True)):
        cache = prefill(model, tokens[:length])
        store.put(tokens[:length], cache)
        hit = connect(address, model, "high").get(tokens[:length])
        assert hit.tokens == loaded
        assert torch.equal(hit.cache.layers[1].keys, cache.layers[1].keys[:, :, :loaded]) == is_exact
    request = Request(
        str(folder), profile, folder / "new.txt", 2, codecs=("high",), baselines=(), lengths=(160,), device="cpu"
    )
    assert "context of 128" in evaluate(request)["skipped"]["160 tokens"]


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5", "gemma-4", "glm-5"])
def test_evaluate_takes_the_checkpoint_too(calibrated, name):
    folder, profile, _, _ = calibrated(name)
    request = Request(
        str(folder), profile, folder / "new.txt", 2, codecs=("high",), baselines=("kivi",), lengths=(), device="cpu"
    )
    (high,) = (row for row in evaluate(request)["rows"] if row["name"] == "high")
    assert 0 < high["kl"]["value"] < 0.02


@pytest.mark.parametrize("architecture", [ARCHITECTURES["gemma-4"], RELATIVES["dots3-note"], RELATIVES["qwen3-vl"]])
def test_the_estimate_counts_each_layer_at_its_own_size_and_no_vision_tower(architecture):
    model = architecture.model()
    size, layout = ModelSize.of(model.config), Runner(model).layout
    assert (size.layers, size.kv_width) == (len(layout.layers), layout.width)
    assert size.active_parameters < sum(x.numel() for x in model.get_decoder().parameters())


def test_pooled_kv_has_no_profile(tmp_path):
    with pytest.raises(ValueError, match="pools its KV over tokens"):
        calibrate(save(ARCHITECTURES["deepseek-v4"], tmp_path))
