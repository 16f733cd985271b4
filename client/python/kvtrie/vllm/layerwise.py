"""Follows the loads that run inside the step that uses them, until the workers have said how they ended."""

import logging
from dataclasses import dataclass
from typing import Any

from kvtrie.vllm.messages import Result
from kvtrie.vllm.tracked import Tracked


@dataclass(frozen=True)
class _Unconfirmed:
    tracked: Tracked
    prefix: list[int]  # A request that begins so could hit one of the blocks.
    blocks: list[int]  # All of the request's, by position.
    end: int


class LayerwiseLoads:
    """vLLM caches such a load's blocks at once, and recovers from its failure only for requests that still run."""

    def __init__(self, is_on: bool, manager: Any, block_tokens: int) -> None:
        self.is_on, self._manager, self._block_tokens = is_on, manager, block_tokens
        self._unconfirmed: dict[int, _Unconfirmed] = {}

    def __len__(self) -> int:
        return len(self._unconfirmed)

    def could_be_hit_by(self, request: Any) -> bool:
        return any(request.all_token_ids[: len(one.prefix)] == one.prefix for one in self._unconfirmed.values())

    def begin(self, job: int, tracked: Tracked, blocks: list[int], tokens: int) -> None:
        prefix = tracked.request.all_token_ids[: tracked.local_tokens + self._manager.block_pool.hash_block_size]
        self._unconfirmed[job] = _Unconfirmed(tracked, prefix, blocks, tracked.local_tokens + tokens)
        tracked.unconfirmed_tokens = tokens

    def end(self, result: Result) -> None:
        if (load := self._unconfirmed.get(result.job)) is None:
            return
        if result.tokens < load.end:
            first = max(result.tokens, load.tracked.local_tokens) // self._block_tokens
            self._manager.evict_blocks(set(load.blocks[first:]))
        if result.reason == "unsupported" and self.is_on:
            self.is_on = False
            logging.getLogger("vllm.kvtrie").warning("this model does not wait for each layer, so layerwise is off")
        del self._unconfirmed[result.job]
        load.tracked.unconfirmed_tokens = 0
