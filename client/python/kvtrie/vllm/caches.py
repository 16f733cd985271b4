"""Finds a worker's layers that hold KV, and refuses those whose KV may not follow from the tokens before it."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from kvtrie.vllm.groups import specs_of
from kvtrie.vllm.kv_layout import Group
from kvtrie.vllm.support import UnsupportedError

# Their KV depends on earlier tokens alone. A subclass may be anything, as PrefillPrefixLMAttention is.
PLAIN_MODULES = ("Attention", "ChunkedLocalAttention")
LATENT_MODULES = ("MLAAttention", "MultiHeadLatentAttention", "DeepseekV32Attention")
_CAUSAL_MODULES = frozenset(
    {*PLAIN_MODULES, *LATENT_MODULES, "DeepseekV32IndexerCache", "MiniMaxM3SparseAttention", "MiniMaxM3IndexerCache"}
)


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's, on one worker."""

    name: str
    group_number: int
    group: Group
    spec: Any
    pages: torch.Tensor  # [page, head, token, content]. A block may be several pages.
    pages_per_block: int
    module: Any
    parent: Any  # None in a draft model.

    @property
    def is_draft(self) -> bool:
        return self.parent is None

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.name)))


def read_caches(
    config: Any, cache_config: Any, groups: list[Group], tensors: dict[str, torch.Tensor], model: torch.nn.Module
) -> list[Cache]:
    """Takes a VllmConfig, the worker's KVCacheConfig, what `register_kv_caches` is given, and the target model."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    modules = config.compilation_config.static_forward_context
    caches = []
    for number, (group, own) in enumerate(zip(groups, cache_config.kv_cache_groups, strict=True)):
        for name, spec in specs_of(own) if group.is_cached else ():
            if getattr(modules[name], "kv_sharing_target_layer_name", None):
                continue
            pages, module = tensors[name], modules[name]
            if pages.dim() != 4 or len(pages) % cache_config.num_blocks:
                raise UnsupportedError(f"the layer {name}", f"its pages have the unknown shape {list(pages.shape)}")
            if pages.device.type not in ("cpu", "cuda"):
                raise UnsupportedError(f"KV on {pages.device}", "it knows CPUs and CUDA")
            split = len(pages) // cache_config.num_blocks
            caches.append(Cache(name, number, group, spec, pages, split, module, parents.get(module)))
            if not group.recurrent:
                _check_attention(config, caches[-1])
    return caches


def _check_attention(config: Any, cache: Cache) -> None:
    kind, what = type(cache.module).__name__, f"the layer {cache.name}"
    if cache.module.get_attn_backend().get_name() == "CPU_MLA":
        raise UnsupportedError(
            "latent attention on a CPU", "vLLM has no prefix caching there, and its answers change after a hit"
        )
    if cache.is_draft:
        if config.speculative_config is None:
            raise UnsupportedError(what, "it belongs to no model that kvtrie can name")
    elif kind in PLAIN_MODULES and cache.module.attn_type != "decoder":
        raise UnsupportedError(what, "its attention is not causal")
    # vLLM's own prefix cache relies on the same.
    elif kind not in _CAUSAL_MODULES and not config.cache_config.enable_prefix_caching:
        raise UnsupportedError(what, f"it does not know a {kind} to be causal, unless vLLM's prefix caching is on")
