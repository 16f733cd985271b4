"""Reads a worker's KV tensors: what each layer holds, and where its keys and values really lie."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kvtrie import _native
from kvtrie.vllm.kv_layout import Group, Layer
from kvtrie.vllm.support import UnsupportedError

# Each token's keys are followed by its values, or its latent by its rotated part. Others may shuffle a page's bytes.
_PLAIN_BACKENDS = frozenset(
    {"FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN", "TRITON_ATTN_DIFFKV"}
    | {"TRITON_FLASH_ATTN", "TRITON_FLASHINFER"}
    | {"TOKENSPEED_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"}
)

# Up to release 0.33 a group's spec says how its blocks are kept, and later its manager does.
_FULL = ("FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager")
_WINDOWS = {
    "SlidingWindowSpec": "sliding_window",
    "SlidingWindowManager": "sliding_window",
    "ChunkedLocalAttentionSpec": "attention_chunk_size",
    "ChunkedLocalAttentionManager": "attention_chunk_size",
}
_RECURRENT = ("MambaSpec", "MambaManager")

# Their rows depend on earlier tokens alone. A subclass may be anything, as PrefillPrefixLMAttention is.
_LATENT_MODULES = ("MLAAttention", "MultiHeadLatentAttention")
_CAUSAL_MODULES = ("Attention", "ChunkedLocalAttention", *_LATENT_MODULES)

_FLOAT8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class Summary:
    """What the other pipeline stages must know of a layer."""

    layer: Layer
    order: tuple[int, ...]
    dtype: str
    scales: tuple[float, float]


@dataclass(frozen=True)
class Rows:
    summary: Summary
    keys: torch.Tensor  # [page, head, token, dim]. A block may be several pages.
    values: torch.Tensor


@dataclass
class Caches:
    groups: list[Group] = field(default_factory=list)
    rows: list[Rows] = field(default_factory=list)  # In the kv_layout's order.
    states: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # A group, and a layer's [block, byte].
    state_layout: str = ""


def read_caches(config: Any, cache_config: Any, tensors: dict[str, torch.Tensor], model: torch.nn.Module) -> Caches:
    """Takes a VllmConfig, the worker's KVCacheConfig, and what `register_kv_caches` is given."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    caches = Caches()
    modules = config.compilation_config.static_forward_context
    for index, group in enumerate(cache_config.kv_cache_groups):
        caches.groups.append(_group_of(group))
        for name, spec in _specs_of(group):
            if caches.groups[index].recurrent:
                caches.states.append((index, tensors[name].flatten(1).view(torch.uint8)))
                caches.state_layout += f"{name} {spec!r} "
            elif not getattr(modules[name], "kv_sharing_target_layer_name", None):
                is_local = bool(caches.groups[index].window or getattr(modules[name], "sliding_window", None))
                parent = parents.get(modules[name])
                caches.rows.append(_rows_of(config, name, index, is_local, spec, tensors[name], parent))
    caches.rows.sort(key=lambda rows: rows.summary.order)
    if len({(rows.keys.shape[0], rows.keys.shape[2]) for rows in caches.rows}) > 1:
        raise UnsupportedError("layers whose pages differ in size", "try --disable-hybrid-kv-cache-manager")
    if any(group.recurrent for group in caches.groups) and not config.cache_config.enable_prefix_caching:
        raise UnsupportedError("recurrent layers without --enable-prefix-caching", "vLLM then keeps no states")
    return caches


def _specs_of(group: Any) -> Iterator[tuple[str, Any]]:
    own = getattr(getattr(group, "kv_cache_spec", group), "kv_cache_specs", None)
    for name in group.layer_names:
        if own is None or name in own:  # A layer that shares another's KV may have no spec.
            yield name, group.kv_cache_spec if own is None else own[name]


def _group_of(group: Any) -> Group:
    if hasattr(group, "manager_config"):
        kind, policy, block_tokens = group.manager_cls.__name__, group.manager_config.params, group.block_size
    else:
        policy = next(iter(getattr(group.kv_cache_spec, "kv_cache_specs", {"": group.kv_cache_spec}).values()))
        kind, block_tokens = type(policy).__name__, policy.block_size
    if kind not in (*_FULL, *_WINDOWS, *_RECURRENT) or getattr(policy, "bounded_replay", False):
        raise UnsupportedError(f"layers with a {kind}", "it knows full, sliding, chunked, latent and recurrent ones")
    if kind in _WINDOWS and _native.BLOCK_TOKENS % block_tokens != 0:
        raise UnsupportedError(
            f"windows in blocks of {block_tokens} tokens",
            f"a load would fill one in part, unless they divide {_native.BLOCK_TOKENS}",
        )
    return Group(block_tokens, getattr(policy, _WINDOWS[kind]) if kind in _WINDOWS else 0, kind in _RECURRENT)


def _rows_of(config: Any, name: str, group: int, is_local: bool, spec: Any, tensor: torch.Tensor, parent: Any) -> Rows:
    module = config.compilation_config.static_forward_context[name]
    if (kind := type(module).__name__) not in _CAUSAL_MODULES:
        raise UnsupportedError(f"the layer {name}", f"it does not know a {kind} to be causal")
    latent = module.kv_lora_rank if kind in _LATENT_MODULES else 0
    if not latent and module.attn_type != "decoder":
        raise UnsupportedError(f"the layer {name}", "its attention is not causal")
    if spec.kv_quant_mode.name == "FP8_PER_TENSOR" and config.cache_config.cache_dtype in _FLOAT8:
        tensor = tensor.view(_FLOAT8[config.cache_config.cache_dtype])
    elif spec.kv_quant_mode.name != "NONE" or not tensor.is_floating_point():
        raise UnsupportedError(
            f"the KV cache dtype {config.cache_config.cache_dtype} in {name}", "it knows plain floats and plain fp8"
        )
    key_dim, value_dim = (latent, spec.head_size - latent) if latent else (spec.head_size, spec.head_size_v)
    if tensor.dim() != 4 or tensor.shape[1::2] != (spec.num_kv_heads, key_dim + value_dim):
        raise UnsupportedError(f"the layer {name}", f"its pages have the unknown shape {list(tensor.shape)}")

    heads = 1 if latent else _heads_of(parent, spec.num_kv_heads, config.parallel_config.tensor_parallel_size)
    summary = Summary(
        Layer(name, group, heads, key_dim, value_dim),
        (is_local, *map(int, re.findall(r"\d+", name))),
        str(tensor.dtype).removeprefix("torch."),
        (module._k_scale_float, module._v_scale_float) if tensor.element_size() == 1 else (1.0, 1.0),
    )
    return Rows(summary, *_split(module, tensor, key_dim))


def _heads_of(parent: Any, own: int, width: int) -> int:
    """Of the whole layer. Ranks that have one head each are taken for copies only on the layer's own word."""
    if own == 1:
        for owner in (getattr(parent, "qkv_proj", None), parent):
            if isinstance(heads := getattr(owner, "total_num_kv_heads", None), int) and width % heads == 0:
                return heads
    return own * width


def _split(module: Any, pages: torch.Tensor, key_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    backend = module.get_attn_backend().get_name()
    if backend in _PLAIN_BACKENDS:
        return pages[..., :key_dim], pages[..., key_dim:]
    if backend == "CPU_MLA":
        raise UnsupportedError(
            "latent attention on a CPU", "vLLM has no prefix caching there, and its answers change after a hit"
        )
    if backend != "CPU_ATTN":
        raise UnsupportedError(f"the attention backend {backend}", f"it knows {', '.join(sorted(_PLAIN_BACKENDS))}")
    if module.isa not in ("vec", "vec16") or pages.element_size() == 1:
        raise UnsupportedError(
            f"CPU pages packed for {module.isa} in {pages.dtype}", "on x86, use --dtype float16 or float32, without fp8"
        )
    # The shape does not describe these bytes: each head has all its keys, transposed, and then all its values.
    count, heads, tokens, _ = pages.shape
    keys, values = pages.view(count, heads, 2, tokens * key_dim).unbind(2)
    return keys.view(count, heads, key_dim, tokens).transpose(2, 3), values.view(count, heads, tokens, key_dim)
