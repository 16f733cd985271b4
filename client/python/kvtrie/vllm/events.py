"""Leaves vLLM's block hashes with what is saved, so that `kvtrie events` can name it to routers.

The connector adds nothing to vLLM's own stream, since a router takes all that is there for that engine's own.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kvtrie import _native
from kvtrie.vllm.kv_layout import KVCacheLayout, Path


@dataclass(frozen=True)
class BlockHashes:
    """They go with one section, which stands for all."""

    path: Path
    hashes: np.typing.NDArray[np.uint64]
    block_rows: int

    def attach(self, path: Path, prompt: _native.Prompt) -> None:
        if path == self.path:
            prompt.set_block_hashes(self.hashes.tolist(), self.block_rows)


def block_hashes_of(request: Any, length: int, pool: Any, kv_layout: KVCacheLayout) -> BlockHashes | None:
    """Of the request's first tokens, if vLLM's KV events are on. `pool` is its BlockPool."""
    if not pool.enable_kv_cache_events:
        return None
    section = kv_layout.paged[0]
    # An opaque page is stored whole, so it goes by its last hash, as it does in vLLM's events.
    step = max(section.tokens // pool.hash_block_size, 1)
    chosen = request.block_hashes[step - 1 : length // pool.hash_block_size : step]
    if not chosen:
        return None
    last_words = np.frombuffer(b"".join(chosen), ">u8").reshape(len(chosen), -1)[:, -1]  # What events have of a hash.
    block_rows = step * pool.hash_block_size * section.rows // section.tokens
    return BlockHashes(section.path, last_words.astype(np.uint64), block_rows)
