"""The probe and calibration's runner, over every architecture."""

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, WINDOW
from support import prompt, tiny_config

from kvtrie.offline.runner import Runner, divergence
from kvtrie.transformers.layout import probe

each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@each_architecture
def test_the_probe_finds_each_layers_kind(architecture, dtype):
    layout = probe(architecture.model(dtype))
    assert tuple(len(layer.rope.frequencies) for layer in layout.layers) == architecture.pairs
    assert {x.rope.neighbours for x in layout.layers if x.rope.frequencies} <= {architecture.neighbours}
    assert [layer.window for layer in layout.layers] == [0] * layout.full_layers + [WINDOW] * architecture.windowed
    assert bool(layout.states) == architecture.recurrent
    assert (len(layout.index), len(layout.pooled)) == (architecture.indexed, architecture.pooled)


@pytest.mark.parametrize("name", [name for name, x in ARCHITECTURES.items() if any(x.pairs)])
def test_the_rotation_that_was_found_holds_far_from_where_it_was_probed(name):
    model = ARCHITECTURES[name].model()
    runner, cache = Runner(model), transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        model.base_model(input_ids=torch.tensor([[7]]), position_ids=torch.tensor([[500]]), cache=cache, use_cache=True)
    moved = torch.cat([torch.zeros(500, runner.layout.width), runner.rows_of(cache)])
    torch.testing.assert_close(runner.unrotated(moved)[-1], runner.prefill([7])[0].float(), atol=0.05, rtol=0.02)


@each_architecture
def test_the_runner_carries_on_from_any_prefix_of_its_rows(architecture):
    model, tokens = architecture.model().requires_grad_(False), prompt(70)
    runner = Runner(model)
    truth = model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
    rows = runner.prefill(tokens[:60])
    assert rows.shape == (60, runner.layout.width)
    for end in (0, 2, 41, 60):
        assert divergence(truth[end:], runner.log_probs(rows[:end], tokens[end:], prefix=tokens)) < 1e-3

    kv = rows.float().requires_grad_()
    chosen = runner.log_probs(kv, tokens[60:], prefix=tokens, positions=[0, 7])
    assert divergence(truth[[60, 67]], chosen.detach()) < 1e-3
    if runner.layout.layers:
        (gradient,) = torch.autograd.grad(chosen[:, 5].sum(), kv)
        for layer, planes in zip(runner.layout.layers, runner.layers(gradient), strict=True):
            if architecture.indexed or architecture.pooled:  # The model chooses which rows it reads.
                assert planes[0].any()
            else:
                assert all(plane[:, -1].any() and plane[:, 0].any() == (not layer.window) for plane in planes)


def test_the_runner_needs_the_ids_behind_a_recurrent_state():
    runner = Runner(ARCHITECTURES["lfm2"].model())
    with pytest.raises(ValueError, match="needs the ids of all 9 rows"):
        runner.log_probs(runner.prefill(prompt(9)), [1])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (tiny_config(transformers.MiniMaxConfig, num_local_experts=2), "cache of its own"),
        (tiny_config(transformers.BertConfig), "not causal"),
        (tiny_config(transformers.Gemma3TextConfig, head_dim=24, use_bidirectional_attention=True), "not causal"),
        (tiny_config(transformers.RwkvConfig), "cache of its own"),
        (tiny_config(transformers.RecurrentGemmaConfig, lru_width=96), "each token once in each layer"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(config, cause):
    with pytest.raises(ValueError, match=cause):
        probe(transformers.AutoModelForCausalLM.from_config(config).eval())
