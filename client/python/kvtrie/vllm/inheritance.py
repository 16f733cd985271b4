"""Gives each request the lineage of the blocks that it hits, and its new blocks that of the request."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.lineage import Lineage, Lineages
from kvtrie.vllm.tracked import Tracked


class Inheritance:
    def __init__(self, kv_layout: KVCacheLayout, manager: Any, is_lossy: bool) -> None:
        self._kv_layout, self._manager, self._is_lossy = kv_layout, manager, is_lossy
        self._lineages = Lineages(manager.block_pool.num_gpu_blocks)
        self._is_needed = is_lossy or kv_layout.shares_engine
        self._admitted: list[tuple[Tracked, int | None]] = []

    def admit(self, tracked: Tracked, loaded_tokens: int | None) -> None:
        """`loaded_tokens` is None when the request goes on after its load."""
        self._admitted.append((tracked, loaded_tokens))

    def decoded_tokens(self, block_ids: Sequence[int], tokens: int) -> int:
        return self._lineages.worst(block_ids, tokens).decoded_tokens

    def disown_all(self) -> None:
        """For new weights. vLLM would still give old KV to new requests."""
        blocks = range(self._manager.block_pool.num_gpu_blocks)
        self._lineages.mark(blocks, Lineage(is_foreign=True))
        self._is_needed = True
        self._manager.evict_blocks(set(blocks))

    def follow(self, cached: Any, requests: Mapping[str, Tracked]) -> None:
        """In vLLM's own order, since a request may hit the blocks that an earlier one of the same step got."""
        admitted, self._admitted = self._admitted, []
        if not self._is_needed:
            return
        resumed = {tracked.request.request_id for tracked, _ in admitted}  # Their new blocks may be shared ones.
        for request_id, new in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if new and request_id not in resumed:
                self._lineages.mark(itertools.chain(*new), requests[request_id].lineage)
        for tracked, external in admitted:
            if external is not None:
                local, request = tracked.local_tokens, tracked.request
                inherited = self._lineages.worst(self._blocks_of(tracked, shared=True), local)
                unexplained = request.num_computed_tokens > local + external and self._kv_layout.shares_engine
                decoded = local + external if external and self._is_lossy else inherited.decoded_tokens
                tracked.lineage = Lineage(decoded, inherited.is_foreign or unexplained)
            self._lineages.mark(self._blocks_of(tracked, shared=False), tracked.lineage)

    def _blocks_of(self, tracked: Tracked, shared: bool) -> list[int]:
        """Those of vLLM's own hit, or the others."""
        chosen = []
        blocks = self._manager.get_blocks(tracked.request.request_id).blocks
        for group, own in zip(self._kv_layout.groups, blocks, strict=True):
            cut = tracked.local_tokens // group.block_tokens
            chosen += own[:cut] if shared else own[cut:]
        return [block.block_id for block in chosen if not block.is_null]
