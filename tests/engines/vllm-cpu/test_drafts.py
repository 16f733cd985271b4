"""An EAGLE head on vLLM's real kernels. After a hit from the cluster it must draft as well as after a local one."""

import json

import torch
from engine_process import Engine
from engine_support import connector, prompt, save_model
from safetensors.torch import load_file, save_file
from test_models import assert_alike

from kvtrie.node_process import NodeProcess

# The second leaves a single token to compute, as a hand-off does.
PROMPTS = [prompt(330 + 7 * seed, seed) for seed in range(8)]


def save_target_and_head(folder):
    """The head is the target's only layer, fed the next token and a little of the hidden state. It is often right."""
    target = save_model(folder / "target", num_hidden_layers=1)
    weights = load_file(folder / "target/model.safetensors")
    embeddings = weights["model.embed_tokens.weight"]
    embeddings[0] = 1  # The padding's is zero.
    embeddings /= embeddings.square().mean(1, keepdim=True).sqrt()  # A head has no norm before its attention.
    save_file(weights, folder / "target/model.safetensors")
    head = {name.removeprefix("model."): one for name, one in weights.items() if "layers" in name}
    del head["layers.0.input_layernorm.weight"]
    head["fc.weight"] = torch.cat([torch.eye(128), 0.003 * torch.eye(128)], dim=1)
    (folder / "head").mkdir()
    save_file(head, folder / "head/model.safetensors")
    config = json.loads((folder / "target/config.json").read_text())
    (folder / "head/config.json").write_text(json.dumps(config))
    return target, str(folder / "head")


def answers_and_acceptance(engine, wish):
    before = engine.counters()
    answers = [engine.generate(tokens, wish, new_tokens=100) for tokens in PROMPTS]
    counts = engine.counters() - before
    return answers, counts["spec_decode_num_accepted_tokens"] / counts["spec_decode_num_draft_tokens"]


def lose_the_drafts_kv(worker):
    from kvtrie.vllm.pages import SectionPages

    load = SectionPages.load

    def load_and_lose(pages, order):
        (call := load(pages, order)).wait()
        for name in pages.number_of if pages.section.path == "draft rows" else ():
            worker.vllm_config.compilation_config.static_forward_context[name].kv_cache.zero_()
        return call

    SectionPages.load = load_and_lose


def test_a_hit_keeps_the_output_and_the_acceptance_rate(tmp_path):
    target, head = save_target_and_head(tmp_path)
    options = {"speculative_config": {"method": "eagle", "model": head, "num_speculative_tokens": 2}}
    options |= {"enable_prefix_caching": True, "disable_log_stats": False}
    with NodeProcess() as node:
        with Engine(target, connector(node.address), **options) as engine:
            for tokens in PROMPTS:
                engine.generate(tokens, new_tokens=1)
            local, local_rate = answers_and_acceptance(engine, "off")
        with Engine(target, connector(node.address), **options) as engine:
            loaded, loaded_rate = answers_and_acceptance(engine, "measure")
            engine.call("collective_rpc", lose_the_drafts_kv)
            _, blind_rate = answers_and_acceptance(engine, "measure")
    print(f"Acceptance: {local_rate:.1%} after a local hit, {loaded_rate:.1%} after a load, {blind_rate:.1%} without")
    for tokens, hit, reference in zip(PROMPTS, loaded, local, strict=True):
        assert reference.cached >= 256
        assert hit.loaded == (len(tokens) - 1) // 16 * 16
        assert_alike(hit, reference)
    assert abs(loaded_rate - local_rate) <= 0.02
    assert blind_rate < local_rate - 0.2
