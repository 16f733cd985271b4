"""Says where a layer's keys and values lie, if its layout is one that kvtrie understands."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from kvtrie import _native
from kvtrie.vllm.caches import LATENT_MODULES, PLAIN_MODULES, Cache
from kvtrie.vllm.kv_layout import Layer
from kvtrie.vllm.support import has_context_parallelism

# Each token's keys are followed by its values, or its latent by its rotated part. Others may shuffle a page's bytes.
_PLAIN_BACKENDS = frozenset(
    {"FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN", "TRITON_ATTN_DIFFKV"}
    | {"TRITON_FLASH_ATTN", "TRITON_FLASHINFER"}
    | {"TOKENSPEED_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"}
    | {"FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE"}
)

_FLOAT8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class RowFacts:
    """What the other pipeline stages must know of a layer."""

    layer: Layer
    order: tuple[int, ...]
    dtype: str
    is_draft: bool
    scales: tuple[float, float]  # As the layer has them. A latent uses only the first.
    has_scale_per_head: bool
    variant: str  # Not empty for a module with kernels of its own, which may order the dimensions otherwise.


@dataclass(frozen=True)
class Rows:
    facts: RowFacts
    keys: torch.Tensor  # [page, head, token, dim]
    values: torch.Tensor


def rows_of(config: Any, cache: Cache, is_predictive: bool) -> Rows | str:
    """Or why the layer has none that kvtrie understands."""
    module, spec, pages, parallel = cache.module, cache.spec, cache.pages, config.parallel_config
    if cache.group.recurrent:
        return "it is recurrent"
    if has_context_parallelism(config):
        return "context parallelism deals its tokens out"
    if (kind := type(module).__name__) not in (*PLAIN_MODULES, *LATENT_MODULES):
        return f"it is a {kind}"
    if cache.group.window and (cache.group.is_lazy or _native.BLOCK_TOKENS % cache.group.block_tokens):
        return f"a load could not fill the window's blocks of {cache.group.block_tokens} tokens"
    if spec.kv_quant_mode.name == "FP8_PER_TENSOR" and config.cache_config.cache_dtype in _FLOAT8:
        pages = pages.view(_FLOAT8[config.cache_config.cache_dtype]) if pages.element_size() == 1 else pages
    elif spec.kv_quant_mode.name != "NONE" or not pages.is_floating_point():
        return f"its dtype is {config.cache_config.cache_dtype}"
    latent = module.kv_lora_rank if kind in LATENT_MODULES else 0
    key_dim, value_dim = (latent, spec.head_size - latent) if latent else (spec.head_size, spec.head_size_v)
    tokens = cache.group.block_tokens // cache.pages_per_block
    if pages.shape[1:] != (spec.num_kv_heads, tokens, key_dim + value_dim):
        return f"its pages are packed as {list(pages.shape[1:])}"
    if isinstance(halves := _split(module, pages, key_dim), str):
        return halves

    is_fp8 = pages.element_size() == 1
    scales = (module._k_scale_float, module._v_scale_float) if is_fp8 else (1.0, 1.0)
    heads = 1 if latent else heads_of(cache.parent, spec.num_kv_heads, parallel.tensor_parallel_size)
    used_scales = (scales[0], scales[0]) if latent else scales
    layer = Layer(cache.name, cache.group_number, heads, key_dim, value_dim, cache.group.window, used_scales)
    if latent and is_predictive and not cache.is_draft and (rotary := _rotary_of(cache)) is not None:
        # The codec undoes RoPE on keys alone, so a profile has a latent's rotated part there.
        layer = replace(layer, key_dim=value_dim, value_dim=key_dim, pairs_neighbours=not rotary.is_neox_style)
        halves = halves[::-1]
    facts = RowFacts(
        layer,
        (bool(cache.group.window or getattr(module, "sliding_window", None)), *cache.order),
        str(pages.dtype).removeprefix("torch."),
        cache.is_draft,
        scales,
        is_fp8 and module._k_scale.numel() > 1,
        kind if kind == "DeepseekV32Attention" else "",
    )
    return Rows(facts, *halves)


def heads_of(parent: Any, own: int, width: int) -> int:
    """Of the whole layer. Ranks that have one head each are taken for copies only on the layer's own word."""
    if own == 1:
        for owner in (getattr(parent, "qkv_proj", None), parent):
            if isinstance(heads := getattr(owner, "total_num_kv_heads", None), int) and width % heads == 0:
                return heads
    return own * width


def _rotary_of(cache: Cache) -> Any:
    """Of a latent layer. A wrong answer gives a geometry that no profile fits."""
    modules = dict(cache.parent.named_children()) | dict(cache.module.named_children())
    return modules.get("rotary_emb")


def _split(module: Any, pages: torch.Tensor, key_dim: int) -> tuple[torch.Tensor, torch.Tensor] | str:
    backend = module.get_attn_backend().get_name()
    if backend in _PLAIN_BACKENDS:
        return pages[..., :key_dim], pages[..., key_dim:]
    if backend != "CPU_ATTN":
        return f"its backend is {backend}"
    if module.isa not in ("vec", "vec16") or pages.element_size() == 1:
        return f"its pages are packed for {module.isa} in {pages.dtype}"
    # The shape does not describe these bytes: each head has all its keys, transposed, and then all its values.
    count, heads, tokens, _ = pages.shape
    keys, values = pages.view(count, heads, 2, tokens * key_dim).unbind(2)
    return keys.view(count, heads, key_dim, tokens).transpose(2, 3), values.view(count, heads, tokens, key_dim)
