"""Small random hybrids on vLLM's real kernels. A hit from the cluster must be as good as one in vLLM's own cache."""

import pytest
from engine_process import Engine
from engine_support import connector, prompt, save_model
from test_models import assert_alike

from kvtrie.node_process import NodeProcess

_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 128}
_DELTA |= {"linear_value_head_dim": 128, "head_dim": 128, "num_key_value_heads": 4}
_CONVOLUTION = {"layer_types": ["conv", "full_attention", "conv", "conv"], "conv_dim": 512, "block_dim": 512}
_DELTA_VALUES, _DELTA_TAPS = 3 * 4 * 128 * 128, 3 * 3 * (2 * 2 + 4) * 128

# With the raw bytes of a state.
HYBRIDS = {
    "delta in bfloat16": ("Qwen3_5TextConfig", _DELTA, "bfloat16", 2 * (_DELTA_VALUES + _DELTA_TAPS)),
    "delta in float32": ("Qwen3_5TextConfig", _DELTA, "float32", 4 * _DELTA_VALUES + 2 * _DELTA_TAPS),
    "convolution": ("Lfm2Config", _CONVOLUTION | {"hidden_size": 512}, "auto", 2 * 3 * 2 * 512),
}


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_second_turn_goes_on_from_the_last_state_of_the_reply(name, tmp_path):
    config_name, changes, dtype, raw_bytes = HYBRIDS[name]
    model = save_model(tmp_path, config_name, **changes)
    options = {"enable_prefix_caching": True, "dtype": "bfloat16", "mamba_ssm_cache_dtype": dtype}
    options |= {"disable_log_stats": False, "kv_cache_memory_bytes": 256 << 20}
    with NodeProcess() as node:
        # This vLLM keeps the states of a reply for itself only if it keeps all.
        with Engine(model, connector(node.address), prefix_cache_retention_interval=None, **options) as engine:
            turn = prompt(400) + engine.generate(prompt(400), "off", new_tokens=300).tokens + prompt(30, 1)
            local = engine.generate(turn, "off")
        with Engine(model, connector(node.address), **options) as engine:
            assert prompt(400) + engine.generate(prompt(400), new_tokens=300).tokens == turn[:700]
            hit = engine.generate(turn, "measure")
            counts = engine.counters()
    assert hit.loaded == local.cached > 400
    assert_alike(hit, local, 0)
    smaller = raw_bytes * counts["kvtrie_saved_states"] / counts["kvtrie_saved_state_bytes"]
    print(f"{name}: the hit has {hit.loaded} of 699 tokens, and a state is {smaller:.3f}x smaller than raw")
    assert smaller >= 1.2
