"""Keeps vLLM's own prefix cache from ending a prompt in KV that came out of a lossy read."""

from collections.abc import Callable, Sequence
from typing import Any

from kvtrie import _native


def leave_last_tokens(coordinator: Any, decoded_tokens: Callable[[Sequence[int], int], int]) -> None:
    """`decoded_tokens` takes the blocks and the length of a hit, and says how many of its leading tokens are such."""
    find = coordinator.find_longest_cache_hit

    def find_shorter(block_hashes: Any, longest: int, *rest: Any, **options: Any) -> Any:
        found = find(block_hashes, longest, *rest, **options)
        groups, tokens = found[:2]
        loadable = _native.loadable_tokens(longest + 1)  # vLLM has left the last token out.
        if tokens > loadable and decoded_tokens([block.block_id for own in groups for block in own], tokens) > loadable:
            return find(block_hashes, loadable, *rest, **options)
        return found

    coordinator.find_longest_cache_hit = find_shorter
