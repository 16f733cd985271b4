"""vLLM in front of an LMCache server, which has a node behind it."""

import pytest
import torch
from engine_process import Engine
from engine_support import prompt, save_model
from huggingface_hub import snapshot_download
from lmcache_process import lmcache_server
from test_models import assert_alike, save_adapter
from transformers import AutoTokenizer
from vllm.lora.request import LoRARequest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def connector(url):
    host, _, port = url.rpartition(":")
    settings = {"lmcache.mp.host": host, "lmcache.mp.port": int(port), "lmcache.mp.mp_transfer_mode": "engine_driven"}
    module = {"kv_connector": "KvtrieLMCacheConnector", "kv_connector_module_path": "kvtrie.lmcache"}
    return {"kv_role": "kv_both", "kv_connector_extra_config": settings} | module


def test_after_a_restart_of_both_a_real_model_hits_and_gives_the_same_answer(node):
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    text = " ".join(f"Crate {number} holds {number * 37 % 101} apples." for number in range(120))
    tokens = AutoTokenizer.from_pretrained(model).encode(text)[:1100]
    answers = []
    for _ in range(2):
        with (
            lmcache_server({"address": node.address, "model": model}) as url,
            Engine(model, connector(url), kv_cache_memory_bytes=128 << 20) as engine,
        ):
            answers.append(engine.generate(tokens, new_tokens=16))
    first, second = answers
    assert (first.cached, second.cached, len(tokens)) == (0, 1024, 1100)  # LMCache stores whole chunks of 256 tokens.
    assert_alike(second, first)


def test_adapters_and_embeddings_share_no_kv_with_the_base_model_or_each_other(node, tmp_path):
    model, tokens = save_model(tmp_path / "model"), prompt(600)
    one, other = (LoRARequest(f"{n}", n, save_adapter(tmp_path / f"{n}", n)) for n in (1, 2))
    embeddings = [{"prompt_embeds": torch.randn(600, 128).bfloat16()} for _ in range(2)]
    options = {"enable_lora": True, "enable_prompt_embeds": True, "dtype": "bfloat16"}
    parameters = {"address": node.address, "model": model}
    with lmcache_server(parameters) as url, Engine(model, connector(url), **options) as engine:
        first = engine.generate(tokens, lora=one, new_tokens=2)
        base = engine.generate(tokens, new_tokens=2)
        assert base.logprobs != pytest.approx(first.logprobs, abs=0.2)
        assert [answer.cached for answer in (first, base)] == [0, 0]
        assert [engine.generate(None, **given).cached for given in embeddings] == [0, 0]
    with lmcache_server(parameters) as url, Engine(model, connector(url), **options) as engine:
        assert engine.generate(tokens, lora=other).cached == 0
        for lora, stored in ((one, first), (None, base)):
            hit = engine.generate(tokens, lora=lora, new_tokens=2)
            assert hit.cached == 512
            assert_alike(hit, stored, 0.2)
        for method in ("reload_weights", id):
            with pytest.raises(RuntimeError, match="start a new vLLM"):
                engine.call("collective_rpc", method)
