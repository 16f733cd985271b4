"""Shrunk device pools of model families. SGLang's own strategies give them their host pools and controller."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler
from sglang.srt.mem_cache.minimax_m3_nvfp4_pool import MiniMaxM3Nvfp4KVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

SLOTS = 8192
HERE = {"device": "cpu", "enable_memory_saver": False}
HEADS = {"head_num": 2, "head_dim": 64}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


@dataclass
class Model:
    pool: object
    trailing: dict = field(default_factory=dict)  # For each such pool, the pages that a prefix needs at its end.
    packed_draft: object = None  # Its layers join the model's in their host pools.
    draft: object = None  # It gets host pools of its own.


def mha(layers=3, dtype=torch.bfloat16, **shape):
    return memory_pool.MHATokenToKVPool(SLOTS, 64, dtype, layer_num=layers, **HEADS | shape, **HERE)


def mla():
    return memory_pool.MLATokenToKVPool(SLOTS, 64, torch.bfloat16, layer_num=2, **LATENT, **HERE)


def dsa(layers=3, dtype=torch.float8_e4m3fn):
    width = 656 if dtype.itemsize == 1 else 576
    shape = LATENT | {"index_head_dim": 128, "kv_cache_dim": width}
    return memory_pool.DSATokenToKVPool(SLOTS, 64, dtype=dtype, layer_num=layers, **shape, **HERE)


def windowed(dtype=torch.bfloat16):
    layers = {"swa_attention_layer_ids": [0, 1, 3], "full_attention_layer_ids": [2]}
    return Model(SWAKVPool(SLOTS, SLOTS, 64, dtype, **HEADS, **layers, **HERE), {"swa": 2})


def recurrent(kind=memory_pool.HybridLinearKVPool, **attention):
    shape = Mamba2StateShape.create(
        tp_world_size=1, intermediate_size=256, n_groups=1, num_heads=4, head_dim=64, state_size=32, conv_kernel=4
    )
    dtypes = Mamba2StateDType(conv=torch.bfloat16, temporal=torch.float32)
    states = memory_pool.MambaPool(
        size=16,
        spec_state_size=0,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0, 1, 2], dtype=dtypes),
        mamba_layer_ids=[0, 1, 2],
        **HERE,
    )
    pool = kind(
        size=SLOTS,
        dtype=torch.bfloat16,
        page_size=64,
        full_attention_layer_ids=[3],
        mamba_pool=states,
        **HEADS,
        **attention,
        **HERE,
    )
    return Model(pool, {"mamba": 1})


def sparse_recurrent():
    """With compressed index keys, and a further state of integers in each slot."""
    index = {"qsa_index_kv_heads": 1, "qsa_index_head_dim": 128, "qsa_compress_ratio": 4, "qsa_token_topk": 64}
    model = recurrent(QSATokenToKVPool, num_request_slots=4, **index)
    entries = [("context", torch.zeros(17, 3, dtype=torch.int64), None, None)]
    model.pool.mamba_pool.register_slot_state(mock.Mock(iter_transfer_state_entries=lambda: entries))
    return model


def minimax(kind=memory_pool.MiniMaxSparseKVPool, dtype=torch.bfloat16, dense=(0,)):
    sparse = [layer for layer in range(3) if layer not in dense]
    layers = {"dense_layer_ids": list(dense), "sparse_layer_ids": sparse, "disable_value_sparse_layer_ids": sparse}
    shape = {"head_num": 1, "head_dim": 128, "idx_head_dim": 128, "start_layer": 0, "end_layer": 3}
    return Model(kind(size=SLOTS, page_size=128, dtype=dtype, **shape, **layers, **HERE))


def deepseek_v4(ratios=(0, 4, 128, 4)):
    sizes = {"max_num_reqs": 4, "swa_size": SLOTS, "c4_size": SLOTS // 4, "c128_size": SLOTS // 128}
    sizes |= {"c4_state_pool_size": SLOTS // 32, "c128_state_pool_size": SLOTS // 2}
    dtypes = {"dtype": torch.float8_e4m3fn, "c4_state_dtype": torch.float32, "c128_state_dtype": torch.float32}
    shape = {"qk_nope_head_dim": 448, "qk_rope_head_dim": 64, "indexer_head_dim": 128}
    layers = {"layer_num": len(ratios), "compression_ratios": list(ratios)}
    pool = DeepSeekV4TokenToKVPool(page_size=256, swa_page_size=256, **sizes, **dtypes, **shape, **layers, **HERE)
    return Model(pool, {"swa": 1})


def mxfp8():
    kind = memory_pool.MHATokenToKVPoolMXFP8
    return Model(kind(SLOTS, 128, torch.float8_e4m3fn, head_num=2, head_dim=128, layer_num=2, **HERE))


FAMILIES = {
    "gpt-oss": windowed,
    "gemma in fp8": lambda: windowed(torch.float8_e4m3fn),
    "qwen3.5": recurrent,
    "qwen with qsa": sparse_recurrent,
    "kimi linear": lambda: recurrent(use_mla=True, **LATENT),
    "deepseek v3.2": lambda: Model(dsa()),
    "glm-5 with mtp": lambda: Model(dsa(dtype=torch.bfloat16), packed_draft=dsa(1, torch.bfloat16)),
    "deepseek v3.2 with a sparse draft": lambda: Model(dsa(), draft=dsa(1)),
    "deepseek v4": deepseek_v4,
    "minimax m3": minimax,
    "minimax m3 in nvfp4": lambda: minimax(MiniMaxM3Nvfp4KVPool, torch.float4_e2m1fn_x2, dense=()),
    "mxfp8": mxfp8,
    "deepseek v4 with mtp": lambda: replace(deepseek_v4(), packed_draft=deepseek_v4([0]).pool),
    "mtp": lambda: Model(mha(), packed_draft=mha(1)),
    "eagle": lambda: Model(mha(), draft=mha(1, head_num=4)),
    "kimi k2 with eagle": lambda: Model(mla(), draft=mha(1)),
}


def assemble(model):
    """Returns SGLang's StackBuildResult, whose controller has no backend yet."""
    kinds = {"swa": ComponentType.SWA, "mamba": ComponentType.MAMBA}
    components = {ComponentType.FULL, *(kinds[name] for name in model.trailing)}
    allocator = mock.Mock(get_kvcache=lambda: model.pool, size_full=SLOTS)
    if "mamba" in model.trailing:
        allocator.state.pool = model.pool.mamba_pool
    drafts = (model.packed_draft,) if model.packed_draft else ()
    params = CacheInitParams(False, None, allocator, model.pool.page_size, mtp_draft_device_pools=drafts)
    return hybrid_pool_assembler._select_strategy(model.pool, components).build(
        cache=mock.Mock(components=components),
        kvcache=model.pool,
        params=params,
        server_args=None,
        load_cache_event=None,
    )


def add_draft(model, stack):
    """As a launch does once the backend is attached."""
    controller = stack.cache_controller
    specs, entries = hybrid_pool_assembler.build_hicache_draft_sidecars(
        draft_device_pools=(model.draft,), tree_cache=SimpleNamespace(cache_controller=controller)
    )
    stack.sidecars += specs
    for entry in entries:
        controller.register_host_pool_entry(entry)
