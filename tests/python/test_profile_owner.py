"""A profile belongs to a checkpoint's files, and to no model that differs from them."""

import functools
import shutil

import pytest
import torch
from architectures import ARCHITECTURES, RELATIVES
from checkpoints import calibrate, save
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import get_whole, prefill, prompt
from test_offline import save_as_fp8
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from kvtrie.calibration import command
from kvtrie.checkpoint import files_digest, weight_files
from kvtrie.offline.loading import choose_placement, load_model
from kvtrie.transformers import connect, ownership
from kvtrie.transformers.identity import checkpoint_digest

TOKENS = prompt(64)
NOWHERE = "127.0.0.1:1"

# What loading does to each checkpoint, and one of the tensors that it does that to.
CHECKPOINTS = {
    "renamed": (RELATIVES["qwen3.5"], "layers.1.self_attn.k_proj.weight"),
    "fused": (ARCHITECTURES["qwen3-moe"], "layers.0.mlp.experts.gate_up_proj"),
    "dequantised": (ARCHITECTURES["qwen3-moe"], "layers.0.mlp.experts.down_proj"),
}


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    @functools.cache
    def of(kind):
        folder = save(CHECKPOINTS[kind][0], tmp_path_factory.mktemp(kind))
        if kind == "dequantised":
            save_as_fp8(folder, 20)
        return folder, calibrate(folder)

    return of


def load(folder, dtype=None):
    return load_model(str(folder), choose_placement("cpu"), dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_profile_names_the_files_and_is_refused_once_a_tensor_differs(calibrated, kind, dtype):
    folder, profile = calibrated(kind)
    with safe_open(profile, "pt") as file:
        assert file.metadata()["checkpoint"] == files_digest(weight_files(str(folder)))
    model = load(folder, dtype)
    connect(NOWHERE, model, "high", profile)
    model.model.get_parameter(CHECKPOINTS[kind][1]).view(-1)[-5] += 0.01
    with pytest.raises(ValueError, match="profile is for another checkpoint"):
        connect(NOWHERE, model, "high", profile)


def test_the_whole_model_takes_the_profile_of_its_text_model(calibrated, node):
    folder, profile = calibrated("renamed")
    whole = AutoModelForImageTextToText.from_pretrained(folder)
    assert connect(node.address, whole, "high", profile).put(TOKENS, prefill(whole, TOKENS)).tokens == 64


def test_tensors_of_the_files_in_other_places_are_refused(calibrated):
    folder, profile = calibrated("renamed")
    model = load(folder)
    one, other = (layer.self_attn for layer in model.model.layers[1:])
    one.k_proj, other.k_proj = other.k_proj, one.k_proj
    with pytest.raises(ValueError, match="profile is for another checkpoint"):
        connect(NOWHERE, model, "high", profile)


@pytest.mark.parametrize("kind", ["renamed", "fused"])
def test_a_store_gives_up_its_profile_when_such_a_tensor_changes(calibrated, node, kind):
    folder, profile = calibrated(kind)
    model = load(folder)
    store = connect(node.address, model, "high", profile)
    model.model.get_parameter(CHECKPOINTS[kind][1]).mul_(1.5)
    cache = prefill(model, TOKENS)
    store.put(TOKENS, cache)
    assert torch.equal(get_whole(store, TOKENS).cache.layers[1].keys, cache.layers[1].keys)


def test_a_profile_that_names_the_loaded_tensors_still_serves_writers_and_readers(calibrated, node, tmp_path):
    """Earlier releases wrote such profiles for a checkpoint whose every tensor is renamed."""
    folder, profile = calibrated("renamed")
    model, old = load(folder), tmp_path / "old.kvprofile"
    save_file(load_file(profile), old, {"kvtrie_profile": "1", "checkpoint": checkpoint_digest(model)})
    tokens = {old: [53, 54] * 32, profile: [55, 56] * 32}
    for path, own in tokens.items():
        connect(node.address, model, "high", path).put(own, prefill(model, own))
    for reader in (connect(node.address, model, "high"), connect(node.address, model, "high", old)):
        for own in tokens.values():
            hit = reader.get(own)
            assert (hit.tokens, hit.reason) == (64, "ok")
            assert not torch.equal(hit.cache.layers[1].keys, prefill(model, own).layers[1].keys)


def test_where_the_loaders_rules_fail_only_names_vouch_for_a_tensor(calibrated, monkeypatch):
    monkeypatch.setattr(ownership, "has_weights_of", lambda *_: {}["a rule"])
    folder, profile = calibrated("fused")
    connect(NOWHERE, load(folder), "high", profile)
    folder, profile = calibrated("renamed")
    with pytest.raises(ValueError, match="profile is for another checkpoint"):
        connect(NOWHERE, load(folder), "high", profile)


def test_files_that_change_while_they_are_loaded_get_no_profile(calibrated, tmp_path, monkeypatch):
    folder = shutil.copytree(calibrated("fused")[0], tmp_path / "copy")

    def load_and_replace(*arguments, **options):
        model = load_model(*arguments, **options)
        AutoModelForCausalLM.from_config(model.config).save_pretrained(folder)
        return model

    monkeypatch.setattr(command, "load_model", load_and_replace)
    with pytest.raises(ValueError, match="changed while they were read"):
        calibrate(folder)
