"""Decides after which tokens to store a request's state: what its recurrent layers and opaque windows hold there."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kvtrie import _native
from kvtrie.vllm.held_blocks import HeldBlocks
from kvtrie.vllm.jobs import Jobs
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.messages import Result, StateSave
from kvtrie.vllm.tracked import Tracked

_Blocks = dict[tuple[int, int], Any]  # By group and position. None stands for one that the state does without.


class StateSaves:
    """States are stored near the end of a prompt and of a reply, where vLLM offers one, and for windows at a branch."""

    def __init__(
        self, kv_layout: KVCacheLayout, manager: Any, held: HeldBlocks, jobs: Jobs, counts: Counter[str]
    ) -> None:
        self._kv_layout, self._manager, self._held, self._jobs, self._counts = kv_layout, manager, held, jobs, counts
        self._ordered: list[StateSave] = []
        self._kept_length: dict[Tracked, int] = {}

    def advance(self, tracked: Tracked, begin: int, end: int) -> None:
        """This step computes the request's tokens [begin, end)."""
        request, kv_layout = tracked.request, self._kv_layout
        last = kv_layout.longest(request.num_prompt_tokens - 1, request.num_prompt_tokens, kv_layout.state_tokens)
        if kv_layout.recurrent_groups:
            # vLLM offers no state that it has merely hit, and it may offer only one that is too fine for a page.
            is_at_hand = last == end or (tracked.params.hands_off and last == begin == tracked.local_tokens)
            lengths = [last] if is_at_hand and last % kv_layout.boundary_tokens == 0 else []
        else:
            lengths = [length for length in (tracked.branch_tokens, last) if begin <= length <= end]
        for length in lengths:
            self._save(tracked, length, self._blocks_at(tracked, length))
        tracked.settled_tokens = request.num_computed_tokens - request.num_in_flight_tokens
        reached = self._last_boundary(tracked, tracked.settled_tokens)
        if not self._held.may_keep:
            self.forget(tracked)
        elif reached > self._kept_length.get(tracked, 0) and (blocks := self._blocks_at(tracked, reached)):
            self.forget(tracked)
            self._kept_length[tracked] = reached
            for place, block in blocks.items():
                if block is not None:
                    self._held.keep((self, tracked), place, block)

    def take_offers(self, tracked: Tracked, offers: Iterable[tuple[int, int, int]]) -> None:
        """Each offer is a recurrent group, the block that has its state, and the tokens that the state sums up."""
        by_length: dict[int, _Blocks] = {}
        for group, block, length in offers:
            by_length.setdefault(length, {})[group, 0] = self._manager.block_pool.blocks[block]
        for length, offered in sorted(by_length.items()):
            is_whole = len(offered) == len(self._kv_layout.recurrent_groups)
            windows = self._blocks_at(tracked, length, recurrent=False) if is_whole else None
            self._save(tracked, length, None if windows is None else windows | offered)

    def finish(self, tracked: Tracked, computed: int) -> None:
        if self._kv_layout.copies_states_late:
            computed = min(computed, tracked.settled_tokens)
        if length := self._last_boundary(tracked, computed):
            self._save(tracked, length, self._blocks_at(tracked, length))

    def forget(self, tracked: Tracked) -> None:
        self._kept_length.pop(tracked, None)
        self._held.let_go((self, tracked))

    def take(self) -> list[StateSave]:
        ordered, self._ordered = self._ordered, []
        return ordered

    def _last_boundary(self, tracked: Tracked, computed: int) -> int:
        """Zero unless decoding has passed it: a prefill leaves a recurrent block with the state of its chunk's end."""
        request, kv_layout = tracked.request, self._kv_layout
        length = kv_layout.longest(min(computed, request.num_tokens - 1), request.num_tokens, kv_layout.boundary_tokens)
        return length if length > tracked.prefill_tokens else 0

    def _blocks_at(self, tracked: Tracked, length: int, recurrent: bool = True) -> _Blocks | None:
        """None if vLLM has freed one."""
        own, kept = self._manager.get_blocks(tracked.request.request_id).blocks, self._held.kept((self, tracked))
        blocks: _Blocks = {}
        trimmable = self._kv_layout.trimmable_blocks(length, tracked.request.num_tokens)
        for number in self._kv_layout.state_groups:
            group = self._kv_layout.groups[number]
            positions = group.state_positions(length)
            first_needed = (length - length % group.window) // group.block_tokens if group.is_chunked else 0
            if group.is_lazy:
                first_needed = positions.start + trimmable
            for index in positions if recurrent or not group.recurrent else ():
                blocks[number, index] = kept.get((number, index)) if own[number][index].is_null else own[number][index]
                if blocks[number, index] is None and index >= first_needed:
                    return None
        return blocks

    def _save(self, tracked: Tracked, length: int, blocks: _Blocks | None) -> None:
        kv_layout, params = self._kv_layout, tracked.params
        if (
            length <= max(tracked.sent_state, tracked.dropped_state)
            or length + kv_layout.lookahead > params.most_stored
        ):
            return
        held = [block for block in (blocks or {}).values() if block is not None]
        can_hit = length == kv_layout.longest(length, tracked.request.num_tokens, kv_layout.state_tokens)
        if blocks is None or not can_hit or not self._held.has_room(tracked, len(held), params.hands_off):
            self._counts["dropped_states"] += 1
            tracked.dropped_state = length
            return

        def on_end(result: Result) -> None:
            self._counts.update(saves=1, saved_bytes=result.bytes, failed_saves=int(result.reason != "ok"))
            self._counts.update(saved_states=int(result.reason == "ok"), saved_state_bytes=result.bytes)
            self._held.release(result.job)

        tables: dict[int, list[int]] = {group: [] for group in kv_layout.state_groups}
        trimmed = 0
        for (group, _), block in blocks.items():
            tables[group].append(_native.NO_PAGE if block is None else block.block_id)
            if block is None and kv_layout.groups[group].is_lazy:
                trimmed = max(trimmed, len(tables[group]))
        prompt = replace(tracked.prompt(length), trimmed_blocks=trimmed)
        job = self._jobs.begin(on_end)
        self._held.hold(job, tracked, held)
        tracked.sent_state = length
        self._ordered.append(StateSave(job, prompt, tables, params.hands_off))
