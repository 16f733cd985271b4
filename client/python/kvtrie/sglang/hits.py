"""Finds the prefixes that SGLang can go on from, where a model needs the last pages of some pools."""

from collections.abc import Sequence

from kvtrie.sglang.page_store import CALLS_AT_ONCE
from kvtrie.sglang.pool_store import PoolStore


def restorable_prefixes(keys: Sequence[str], trailing: Sequence[tuple[PoolStore, int]], deadline: float) -> list[int]:
    """Lengths in pages, rising. `trailing` has each such pool, and how many pages it needs at the end of a prefix.

    The search goes back from the end of `keys` and stops soon after the longest, so shorter ones may be left out.
    """
    known: list[dict[int, bool]] = [{} for _ in trailing]
    for longest in range(len(keys), 0, -CALLS_AT_ONCE):
        lengths = list(range(max(0, longest - CALLS_AT_ONCE) + 1, longest + 1))
        for (pool, needed), is_stored in zip(trailing, known, strict=True):
            # Most lengths lack even their last page, which spares asking for their whole window.
            for reach in sorted({1, needed}):
                windows = {length: range(max(0, length - reach), length) for length in lengths}
                pages = sorted({page for window in windows.values() for page in window} - is_stored.keys())
                is_stored.update(zip(pages, pool.find_each([keys[page] for page in pages], deadline), strict=True))
                lengths = [length for length in lengths if all(is_stored[page] for page in windows[length])]
        if lengths:
            return lengths
    return []
