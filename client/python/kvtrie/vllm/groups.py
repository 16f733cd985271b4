"""Reads how vLLM keeps the blocks of each cache group."""

from collections.abc import Iterator
from typing import Any

from kvtrie.vllm.kv_layout import Group
from kvtrie.vllm.support import UnsupportedError

# Up to release 0.34 a group's spec says how its blocks are kept, and later its manager does.
_FULL = ("FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager")
_SLIDING = ("SlidingWindowSpec", "SlidingWindowMLASpec", "SlidingWindowManager", "DFlashSlidingWindowManager")
_CHUNKED = ("ChunkedLocalAttentionSpec", "ChunkedLocalAttentionManager")
_RECURRENT = ("MambaSpec", "MambaManager")
_RINGS = ("CircularBufferSpec", "CircularBufferManager")


def read_groups(config: Any, cache_config: Any) -> list[Group]:
    """Takes a VllmConfig and a worker's KVCacheConfig."""
    groups = [_group_of(config, group) for group in cache_config.kv_cache_groups]
    if any(group.recurrent for group in groups):
        if not config.cache_config.enable_prefix_caching:
            raise UnsupportedError("recurrent layers without --enable-prefix-caching", "vLLM then keeps no states")
        if config.parallel_config.prefill_context_parallel_size > 1:
            raise UnsupportedError("recurrent layers with prefill context parallelism", "no one rank has their state")
    return groups


def specs_of(group: Any) -> Iterator[tuple[str, Any]]:
    own = getattr(getattr(group, "kv_cache_spec", group), "kv_cache_specs", None)
    for name in group.layer_names:
        if own is None or name in own:  # A layer that shares another's KV may have no spec.
            yield name, group.kv_cache_spec if own is None else own[name]


def _group_of(config: Any, group: Any) -> Group:
    if hasattr(group, "manager_config"):
        kind, policy, facts = group.manager_cls.__name__, group.manager_config.params, group
    else:
        policy = facts = next(iter(getattr(group.kv_cache_spec, "kv_cache_specs", {"": group.kv_cache_spec}).values()))
        kind = type(policy).__name__
    if kind not in (*_FULL, *_SLIDING, *_CHUNKED, *_RECURRENT, *_RINGS) or not group.enable_kv_transfer:
        raise UnsupportedError(f"layers with a {kind}", "it does not know which of their blocks a hit needs")
    window = policy.attention_chunk_size if kind in _CHUNKED else 0
    if kind in _SLIDING:
        window = policy.sliding_window + policy.extra_retained_tokens
    return Group(
        facts.block_size * (config.parallel_config.decode_context_parallel_size if facts.dcp_sharded else 1),
        window,
        recurrent=kind in _RECURRENT,
        is_cached=facts.prefix_cacheable,
        is_chunked=kind in _CHUNKED,
        is_lazy=kind == "DFlashSlidingWindowManager",
    )
