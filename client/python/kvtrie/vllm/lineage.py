"""Remembers where the KV in each of vLLM's blocks came from, since its prefix cache hands them to other requests."""

from collections.abc import Iterable
from typing import NamedTuple


class Lineage(NamedTuple):
    decoded_tokens: int = 0  # The leading tokens that came out of a lossy read, and must not be coded again.
    is_foreign: bool = False  # It, or what it was computed on, is from another connector or of earlier weights.


class Lineages:
    def __init__(self, blocks: int) -> None:
        self._of_block = [Lineage()] * blocks

    def mark(self, block_ids: Iterable[int], lineage: Lineage) -> None:
        for block_id in block_ids:
            self._of_block[block_id] = lineage

    def worst(self, block_ids: Iterable[int], tokens: int) -> Lineage:
        """Of a hit of this length."""
        found = {Lineage(), *(self._of_block[block_id] for block_id in block_ids)}
        return Lineage(min(tokens, max(one.decoded_tokens for one in found)), any(one.is_foreign for one in found))
