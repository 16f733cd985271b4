"""Decides when to store a request's rows and opaque pages."""

from collections import Counter
from typing import Any

from kvtrie import _native
from kvtrie.vllm.events import block_hashes_of
from kvtrie.vllm.held_blocks import HeldBlocks
from kvtrie.vllm.jobs import Jobs
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.messages import Result, Save
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import Tracked

_FAILED_HAND_OFFS = 3  # In a row, before replies tell routers of it.


class Saves:
    def __init__(
        self,
        settings: ConnectorSettings,
        kv_layout: KVCacheLayout,
        manager: Any,
        held: HeldBlocks,
        jobs: Jobs,
        counts: Counter[str],
    ) -> None:
        """`manager` is vLLM's KVCacheManager."""
        self._kv_layout, self._manager, self._held = kv_layout, manager, held
        self._jobs, self._counts = jobs, counts
        self._is_predictive = settings.is_predictive
        self._ordered: list[Save] = []
        self._last_of: dict[Tracked, Save] = {}  # Of a finished request, until the one before it has ended.
        self._failed_hand_offs: set[str] = set()  # Their requests, since the last that was stored.
        self.hand_off_error: str | None = None

    def advance(self, tracked: Tracked, end: int) -> None:
        """After this step the request has KV for `end` tokens. A request has one save under way at most."""
        request, kv_layout = tracked.request, self._kv_layout
        if kv_layout.windowed_groups:
            if request.num_preemptions == 0 and self._held.may_keep:
                self._keep_windowed(tracked)
            else:
                self._counts["dropped_windows"] += not tracked.has_dropped_window
                tracked.has_dropped_window = True
                self.forget(tracked)
        goal = _floor(end, _native.BLOCK_TOKENS)
        if end >= (prompt := self._goal_of_prompt(tracked)):
            is_due = kv_layout.windowed_groups and self._capped(prompt, tracked) <= tracked.sent_tokens
            goal = max(prompt, goal) if is_due else prompt
        goal = self._capped(goal, tracked)
        if goal > tracked.sent_tokens and not tracked.is_saving and self._has_room(tracked, goal):
            # Even the blocks of its hit may be ones that another request is computing in this step.
            self._send(tracked, self._prepare(tracked, goal, awaits_step=True))
        sent, groups = _floor(tracked.sent_tokens, _native.BLOCK_TOKENS), kv_layout.groups
        kept = self._held.kept(tracked)
        self._held.let_go(tracked, [(group, at) for group, at in kept if (at + 1) * groups[group].block_tokens <= sent])

    def finish(self, tracked: Tracked, computed: int) -> None:
        prompt = self._goal_of_prompt(tracked)
        goal = prompt if tracked.params.hands_off and computed >= prompt else _floor(computed, _native.LINK_TOKENS)
        goal = self._capped(goal, tracked)
        if self._kv_layout.paged and goal > (tracked.sent_tokens if tracked.is_saving else tracked.stored_tokens):
            if not self._has_room(tracked, goal):
                self._counts["dropped_saves"] += 1
            elif tracked.is_saving:
                self._last_of[tracked] = self._prepare(tracked, goal, awaits_step=False)
            else:
                self._send(tracked, self._prepare(tracked, goal, awaits_step=False))

    def forget(self, tracked: Tracked) -> None:
        """Keeps none of the request's blocks but those that a save holds."""
        self._held.let_go(tracked)

    def take(self) -> list[Save]:
        ordered, self._ordered = self._ordered, []
        return ordered

    def _goal_of_prompt(self, tracked: Tracked) -> int:
        """A decode server computes the last token itself. Any other reader is likely to have a longer prompt."""
        tokens: int = tracked.request.num_prompt_tokens
        if tracked.params.hands_off:
            return self._kv_layout.longest(tokens - 1, tokens)
        return self._kv_layout.longest(tokens, tokens, _native.LINK_TOKENS)

    def _capped(self, goal: int, tracked: Tracked) -> int:
        most = min(tracked.params.most_stored, tracked.request.num_tokens)
        is_whole = goal + self._kv_layout.lookahead <= most
        return self._kv_layout.longest(goal, most, 1 if is_whole else _native.LINK_TOKENS)

    def _has_room(self, tracked: Tracked, goal: int) -> bool:
        kv_layout = self._kv_layout
        blocks = sum(
            (goal - kv_layout.first_rewritten(group, tracked.stored_tokens)) // kv_layout.groups[group].block_tokens
            for group in kv_layout.paged_groups
        )
        return bool(kv_layout.paged) and self._held.has_room(tracked, blocks, tracked.params.hands_off)

    def _prepare(self, tracked: Tracked, length: int, awaits_step: bool) -> Save:
        kv_layout, kept = self._kv_layout, self._held.kept(tracked)
        blocks = self._manager.get_blocks(tracked.request.request_id).blocks
        held, tables = [], tuple[list[int], ...]([] for _ in blocks)
        for group in kv_layout.paged_groups:
            size, own = kv_layout.groups[group].block_tokens, blocks[group]
            tables[group].extend([_native.NO_PAGE] * -(-length // size))
            for index in range(kv_layout.first_rewritten(group, tracked.stored_tokens) // size, len(tables[group])):
                if (block := kept.get((group, index)) if own[index].is_null else own[index]) is not None:
                    tables[group][index] = block.block_id
                    held.append(block)

        def on_end(result: Result) -> None:
            self._counts.update(saves=1, saved_bytes=result.bytes, failed_saves=int(result.reason != "ok"))
            self._held.release(result.job)
            tracked.spans.record_save(result)
            before, tracked.stored_tokens, tracked.is_saving = tracked.stored_tokens, result.tokens, False
            if tracked.params.hands_off:
                if result.reason == "ok" or result.tokens > before:
                    self._failed_hand_offs.clear()
                elif len(self._failed_hand_offs) < _FAILED_HAND_OFFS:
                    self._failed_hand_offs.add(tracked.request.request_id)
                self.hand_off_error = result.reason if len(self._failed_hand_offs) == _FAILED_HAND_OFFS else None
            if (last := self._last_of.pop(tracked, None)) is not None:
                self._send(tracked, last)
            if result.tokens > before:
                self._counts["saved_tokens"] += result.tokens - before

        prompt = tracked.prompt(length)
        # The profile is of the first weights, so the KV of later ones goes exactly, as decoded tokens do.
        is_foreign_to_profile = self._is_predictive and tracked.weights.version
        decoded = length if is_foreign_to_profile else tracked.lineage.decoded_tokens
        hashes = block_hashes_of(tracked.request, length, self._manager.block_pool, kv_layout)
        job = self._jobs.begin(on_end)
        self._held.hold(job, tracked, held)
        tracked.sent_tokens = length
        return Save(job, prompt, tables, decoded, tracked.params.hands_off, awaits_step, hashes)

    def _send(self, tracked: Tracked, save: Save) -> None:
        tracked.is_saving = True
        self._ordered.append(save)

    def _keep_windowed(self, tracked: Tracked) -> None:
        """The blocks that vLLM would free before they are saved."""
        blocks = self._manager.get_blocks(tracked.request.request_id).blocks
        for group in self._kv_layout.windowed_groups:
            first = _floor(tracked.sent_tokens, _native.BLOCK_TOKENS) // self._kv_layout.groups[group].block_tokens
            for index in reversed(range(first, len(blocks[group]))):
                if (group, index) in self._held.kept(tracked) or blocks[group][index].is_null:
                    break
                self._held.keep(tracked, (group, index), blocks[group][index])


def _floor(tokens: int, step: int) -> int:
    return tokens - tokens % step
