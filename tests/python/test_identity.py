"""Which models share KV, and which must not."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import prefill, prompt, tiny_config
from transformers import AutoModelForCausalLM

from kvtrie.transformers import connect
from kvtrie.transformers.identity import checkpoint_digest

VECTORS = Path(__file__).parents[1] / "common" / "key_vectors.json"
TOKENS = prompt(40)

PRINT_LINKS = """
import json, sys
from kvtrie import _native as n
for v in json.load(open(sys.argv[1])):
    geometry = n.Geometry(v["dtype"], [n.LayerGeometry(**layer) for layer in v["layers"]])
    model = n.ModelIdentity(v["weights"], v["settings"], v["adapter"], geometry)
    print(*n.links(model, v["quality"], v["salt"], v["tokens"]))
"""


def load(folder, **changes):
    return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | changes)


@pytest.fixture
def stored(node, model):
    """How much of a prompt that `model` has stored another model finds."""
    connect(node.address, model).put(TOKENS, prefill(model, TOKENS))
    return lambda other, **options: connect(node.address, other, **options).get(TOKENS).tokens


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_a_fresh_process_has_the_keys_that_cpp_is_tested_with(hash_seed):
    command = [sys.executable, "-c", PRINT_LINKS, VECTORS]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": hash_seed}, text=True)
    assert [line.split() for line in printed.splitlines()] == [x["links"] for x in json.loads(VECTORS.read_text())]


def test_a_copy_of_the_checkpoint_elsewhere_hits(stored, model_folder, tmp_path):
    assert stored(load(shutil.copytree(model_folder, tmp_path / "copy"), attn_implementation="eager")) == 40


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": torch.bfloat16},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 20000.0}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}},
        {"rms_norm_eps": 0.01},
        {"num_hidden_layers": 2},
    ],
)
def test_the_same_checkpoint_loaded_another_way_misses(stored, model_folder, change):
    assert stored(load(model_folder, **change)) == 0


def test_another_quality_or_weights_id_misses(stored, model):
    assert (stored(model), stored(model, quality="high"), stored(model, weights_id="step 2")) == (40, 0, 0)


def test_two_models_under_one_name_share_nothing(node, model_folder, tmp_path, profile):
    folder = shutil.copytree(model_folder, tmp_path / "served")
    first = load(folder)
    connect(node.address, first).put(TOKENS, prefill(first, TOKENS))
    AutoModelForCausalLM.from_config(tiny_config()).to(torch.bfloat16).save_pretrained(folder)
    second = load(folder)
    assert connect(node.address, second).get(TOKENS).tokens == 0
    with pytest.raises(ValueError, match="profile is for another checkpoint"):
        connect(node.address, second, "high", profile)

    # The first model is still loaded, while its folder now holds the second.
    other = prompt(40, seed=1)
    connect(node.address, first).put(other, prefill(first, other))
    assert connect(node.address, second).get(other).tokens == 0


def test_models_with_no_files_are_told_apart_by_their_parameters(node):
    one, other = (AutoModelForCausalLM.from_config(tiny_config()) for _ in range(2))
    connect(node.address, one).put(TOKENS, prefill(one, TOKENS))
    assert [connect(node.address, model).get(TOKENS).tokens for model in (one, other)] == [40, 0]


@pytest.mark.parametrize(
    "grow",
    [
        lambda model: model.resize_token_embeddings(310, mean_resizing=False),
        lambda model: model.model.layers[0].register_parameter("added", torch.nn.Parameter(torch.randn(4))),
    ],
)
def test_weights_that_the_files_do_not_hold_are_part_of_the_name(model_folder, grow):
    models = [load(model_folder) for _ in range(3)]
    for model in models[1:]:
        grow(model)
    assert len({checkpoint_digest(model) for model in models}) == 3


def test_a_model_with_dropout_switched_on_is_refused(model_folder):
    with pytest.raises(ValueError, match="training mode"):
        connect("127.0.0.1:1", load(model_folder, attention_dropout=0.1).train())


def test_a_position_scheme_that_changes_at_every_length_is_refused(model_folder):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    with pytest.raises(ValueError, match=r"dynamic RoPE.*unsafe to reuse"):
        connect("127.0.0.1:1", load(model_folder, rope_parameters=rope))
