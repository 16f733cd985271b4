"""Sees a layer's blocks as plain bytes, in their order in memory, and describes all that decides their meaning."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvtrie import _native
from kvtrie.vllm.caches import Cache
from kvtrie.vllm.kv_layout import Layer
from kvtrie.vllm.support import UnsupportedError, has_context_parallelism

# The codec exact finds the exponents of these. Other bytes are mostly fp8 values, and go as they are if they are not.
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2)
_BYTES = torch.float8_e4m3fn


@dataclass(frozen=True)
class BlockFacts:
    """What the other pipeline stages must know of a layer."""

    name: str
    group: int
    block_tokens: int
    heads: int  # The runs of adjacent bytes in a block, over all ranks that hold different ones.
    run_bytes: int
    alignment: int  # Of every run, in bytes.
    dtype: torch.dtype
    is_draft: bool
    description: str


@dataclass(frozen=True)
class Blocks:
    facts: BlockFacts
    runs: torch.Tensor  # [block, run, byte]

    def as_rows(self, layer: Layer, dtype: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values [block, head, row, dim]. The values are empty."""
        keys = self.runs.view(getattr(torch, dtype)).unflatten(2, (-1, layer.key_dim))
        return keys, keys[..., :0]


def blocks_of(config: Any, cache: Cache, ranks: int) -> Blocks:
    """`ranks` is how many hold a share of the layer. A page's padding is left out."""
    runs, parallel = _runs_of(cache), config.parallel_config
    splits_tokens = has_context_parallelism(config)
    is_copy = cache.spec.max_tp_shards == 1 and runs.shape[1] == 1 and not splits_tokens
    settings = {name: vars(cache.module).get(name) for name in ("isa", "_k_scale_float", "_v_scale_float")}
    description = (
        f"{cache.name} {type(cache.module).__name__} {cache.module.get_attn_backend().get_name()} {cache.spec!r} "
        f"{cache.group} {settings} {list(cache.pages.shape[1:])} {_axes_by_stride(cache.pages)} {list(runs.shape[1:])}"
    )
    if splits_tokens:
        description += f" {parallel.decode_context_parallel_size} {parallel.prefill_context_parallel_size}"
        description += f" {parallel.cp_kv_cache_interleave_size}"
    facts = BlockFacts(
        cache.name,
        cache.group_number,
        cache.group.block_tokens,
        1 if is_copy else runs.shape[1] * ranks,
        runs.shape[2],
        math.gcd(runs.storage_offset(), *runs.stride()[:2]),
        cache.pages.dtype,
        cache.is_draft,
        description,
    )
    return Blocks(facts, runs)


def lay_out_pages(layers: Sequence[BlockFacts]) -> tuple[str, int, int, list[Layer]]:
    """The dtype, and how many tokens are stored as how many rows. Those rows lie in one block of the cluster's."""
    dtype = commonest_dtype((one.dtype, one.heads * one.run_bytes // one.block_tokens) for one in layers)
    tokens = math.lcm(*(one.block_tokens for one in layers))
    sizes = [size for size in (256, 128, 64, 32, 16) if size <= max(tokens, _native.LINK_TOKENS)]
    for kind, rows in ((kind, rows) for kind in (dtype, _BYTES) for rows in sizes):
        splits = [divmod(rows * one.block_tokens, tokens) for one in layers]
        if all(
            left == 0 and one.run_bytes % (own * kind.itemsize) == 0 and one.alignment % kind.itemsize == 0
            for one, (own, left) in zip(layers, splits, strict=True)
        ):
            shaped = [
                Layer(one.name, one.group, one.heads, one.run_bytes // (own * kind.itemsize), 0)
                for one, (own, _) in zip(layers, splits, strict=True)
            ]
            return str(kind).removeprefix("torch."), tokens, rows, shaped
    found = sorted({(one.block_tokens, one.run_bytes) for one in layers})
    raise UnsupportedError(f"blocks of these tokens and bytes: {found}", "they do not divide into 16 rows")


def commonest_dtype(sizes: Iterable[tuple[torch.dtype, int]]) -> torch.dtype:
    """As which most of these bytes are best compressed."""
    totals: Counter[torch.dtype] = Counter()
    for dtype, size in sizes:
        totals[dtype if dtype in _FLOATS else _BYTES] += size
    return totals.most_common(1)[0][0]


def _axes_by_stride(pages: torch.Tensor) -> list[int]:
    return sorted((axis for axis in (1, 2, 3) if pages.shape[axis] > 1), key=pages.stride, reverse=True)


def _runs_of(cache: Cache) -> torch.Tensor:
    blocks: torch.Tensor = cache.pages.view(torch.uint8).unflatten(0, (-1, cache.pages_per_block))
    axes = [(stride, size) for stride, size in zip(blocks.stride()[1:], blocks.shape[1:], strict=True) if size > 1]
    merged = [(1, 1)]
    for stride, size in sorted(axes):
        if stride == math.prod(merged[-1]):
            merged[-1] = merged[-1][0], merged[-1][1] * size
        else:
            merged.append((stride, size))
    if len(merged) > 2:
        raise UnsupportedError(f"the layer {cache.name}", f"its blocks are scattered as {merged}")
    (_, run_bytes), (run_stride, count) = merged[0], merged[1] if len(merged) == 2 else (merged[0][1], 1)
    return blocks.as_strided((len(blocks), count, run_bytes), (blocks.stride(0), run_stride, 1))
