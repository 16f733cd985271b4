"""Decides when to store a request's KV, and keeps its blocks from reuse until the workers have read them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kvtrie import _native
from kvtrie.vllm.jobs import MOST_JOBS, Jobs
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.messages import Result, Save, StateSave
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import Tracked

# Saves hold no more of vLLM's blocks than this share, unless it is one save. Hand-offs may take twice as much.
_MOST_HELD = 0.25

# vLLM waits this long for the blocks of a finished request, before it preempts another for want of them.
_PATIENCE_SECONDS = 0.25


class Saves:
    def __init__(
        self,
        settings: ConnectorSettings,
        kv_layout: KVCacheLayout,
        manager: Any,
        jobs: Jobs,
        counts: Counter[str],
        on_stored: Callable[[Any, int, int], None],
    ) -> None:
        """`manager` is vLLM's KVCacheManager. `on_stored` hears of a request's tokens that the cluster has taken."""
        self._kv_layout, self._manager, self._pool = kv_layout, manager, manager.block_pool
        self._jobs, self._counts, self._on_stored = jobs, counts, on_stored
        self._is_predictive = settings.is_predictive
        self._under_way = 0
        self._held: dict[int, list[Any]] = {}  # The blocks of each job.
        self._finished_at: dict[Tracked, float] = {}  # Of the requests whose saves hold blocks that they have left.
        self._ordered: list[Save] = []
        self._ordered_states: list[StateSave] = []
        self._last_of: dict[Tracked, Save] = {}  # Of a finished request, until the one before it has ended.
        # By group and position, the windowed blocks that vLLM would free before they are saved.
        self._kept: dict[Tracked, dict[tuple[int, int], Any]] = {}

    @property
    def will_free_blocks(self) -> bool:
        return any(time.monotonic() - moment < _PATIENCE_SECONDS for moment in self._finished_at.values())

    def advance(self, tracked: Tracked, end: int) -> None:
        """After this step the request has KV for `end` tokens. A request has one save under way at most."""
        request = tracked.request
        if self._kv_layout.windowed_groups:
            # vLLM admitted the request with room for its windows alone.
            if request.num_preemptions > 0 or self._pool.get_num_free_blocks() < _MOST_HELD * self._pool.num_gpu_blocks:
                self.forget(tracked)
            else:
                self._keep_windowed(tracked)
        goal = _floor(end, _native.BLOCK_TOKENS)
        if end >= (prompt := _goal_of_prompt(tracked)):
            is_due = self._kv_layout.windowed_groups and prompt <= tracked.sent_tokens
            goal = max(prompt, goal) if is_due else prompt
        goal = _capped(goal, tracked)
        if goal > tracked.sent_tokens and not tracked.is_saving and self._has_room(tracked, goal):
            # Even the blocks of its hit may be ones that another request is computing in this step.
            self._send(tracked, self._prepare(tracked, goal, awaits_step=True))
        if tracked in self._kept:
            self._let_go(tracked, _floor(tracked.sent_tokens, _native.BLOCK_TOKENS))

    def finish(self, tracked: Tracked, computed: int) -> None:
        prompt = _goal_of_prompt(tracked)
        goal = prompt if tracked.params.hands_off and computed >= prompt else _floor(computed, _native.LINK_TOKENS)
        goal = _capped(goal, tracked)
        if goal > (tracked.sent_tokens if tracked.is_saving else tracked.stored_tokens):
            if not self._has_room(tracked, goal):
                self._counts["dropped_saves"] += 1
            elif tracked.is_saving:
                self._last_of[tracked] = self._prepare(tracked, goal, awaits_step=False)
            else:
                self._send(tracked, self._prepare(tracked, goal, awaits_step=False))

    def save_states(self, tracked: Tracked, offers: Iterable[tuple[int, int, int]]) -> None:
        """Each offer is a group, the block that has its state, and the tokens that the state sums up."""
        by_length: dict[int, dict[int, int]] = {}
        for group, block, length in offers:
            if length % self._kv_layout.groups[group].block_tokens == 0 and length <= tracked.params.most_stored:
                by_length.setdefault(length, {})[group] = block
        for length, blocks in sorted(by_length.items()):
            if len(blocks) < len(self._kv_layout.recurrent_groups) or length <= tracked.sent_state:
                continue
            if self._under_way >= MOST_JOBS:
                self._counts["dropped_saves"] += 1
                continue
            prompt = tracked.prompt(length)
            self._under_way += 1
            tracked.sent_state = length
            self._ordered_states.append(StateSave(self._jobs.begin(self._count), prompt, blocks))

    def forget(self, tracked: Tracked) -> None:
        """Keeps none of the request's blocks but those that a save holds."""
        self._pool.free_blocks(reversed(self._kept.pop(tracked, {}).values()))

    def leave(self, tracked: Tracked) -> None:
        """vLLM frees the request's own blocks next."""
        self.forget(tracked)
        if tracked.is_saving:
            self._finished_at[tracked] = time.monotonic()

    @contextmanager
    def blocks_returned(self) -> Iterator[None]:
        """vLLM resets its prefix cache only while no block is in use. That leaves their contents as they are."""
        lists = [*self._held.values(), *(list(kept.values()) for kept in self._kept.values())]
        for blocks in lists:
            self._pool.free_blocks(blocks)
        try:
            yield
        finally:
            for blocks in lists:
                self._pool.touch(blocks)

    def take(self) -> list[Save]:
        ordered, self._ordered = self._ordered, []
        return ordered

    def take_states(self) -> list[StateSave]:
        ordered, self._ordered_states = self._ordered_states, []
        return ordered

    def _has_room(self, tracked: Tracked, goal: int) -> bool:
        if not self._kv_layout.layers or self._under_way >= MOST_JOBS:
            return False
        tokens = goal - _floor(tracked.stored_tokens, _native.BLOCK_TOKENS)
        blocks = sum(tokens // group.block_tokens for group in self._kv_layout.groups if not group.recurrent)
        share = _MOST_HELD * (2 if tracked.params.hands_off else 1)
        held = sum(map(len, self._held.values()))
        return held == 0 or bool(held + blocks <= share * self._pool.num_gpu_blocks)

    def _prepare(self, tracked: Tracked, length: int, awaits_step: bool) -> Save:
        begin, kept = _floor(tracked.stored_tokens, _native.BLOCK_TOKENS), self._kept.get(tracked, {})
        held, tables = [], []
        for number, own in enumerate(self._manager.get_blocks(tracked.request.request_id).blocks):
            group = self._kv_layout.groups[number]
            tables.append([] if group.recurrent else [_native.NO_PAGE] * -(-length // group.block_tokens))
            for index in range(begin // group.block_tokens, len(tables[-1])):
                if (block := kept.get((number, index)) if own[index].is_null else own[index]) is not None:
                    tables[-1][index] = block.block_id
                    held.append(block)

        def on_end(result: Result) -> None:
            self._count(result)
            self._pool.free_blocks(reversed(self._held.pop(result.job)))
            before, tracked.stored_tokens, tracked.is_saving = tracked.stored_tokens, result.tokens, False
            if (last := self._last_of.pop(tracked, None)) is not None:
                self._send(tracked, last)
            else:
                self._finished_at.pop(tracked, None)
            if result.tokens > before:
                self._counts["saved_tokens"] += result.tokens - before
                self._on_stored(tracked.request, before, result.tokens)

        prompt = tracked.prompt(length)
        # The profile is of the first weights, so the KV of later ones goes exactly, as decoded tokens do.
        is_foreign_to_profile = self._is_predictive and tracked.weights.version
        decoded = length if is_foreign_to_profile else tracked.lineage.decoded_tokens
        job = self._jobs.begin(on_end)
        self._pool.touch(held)
        self._held[job] = held
        self._under_way += 1
        tracked.sent_tokens = length
        return Save(job, prompt, tuple(tables), decoded, tracked.params.hands_off, awaits_step)

    def _send(self, tracked: Tracked, save: Save) -> None:
        tracked.is_saving = True
        self._ordered.append(save)

    def _count(self, result: Result) -> None:
        self._under_way -= 1
        self._counts.update(saves=1, saved_bytes=result.bytes, failed_saves=int(result.reason != "ok"))

    def _keep_windowed(self, tracked: Tracked) -> None:
        kept = self._kept.setdefault(tracked, {})
        blocks = self._manager.get_blocks(tracked.request.request_id).blocks
        for number in self._kv_layout.windowed_groups:
            first = _floor(tracked.sent_tokens, _native.BLOCK_TOKENS) // self._kv_layout.groups[number].block_tokens
            for index in reversed(range(first, len(blocks[number]))):
                if (number, index) in kept or blocks[number][index].is_null:
                    break
                kept[number, index] = blocks[number][index]
                self._pool.touch([kept[number, index]])

    def _let_go(self, tracked: Tracked, end: int) -> None:
        kept, groups = self._kept[tracked], self._kv_layout.groups
        passed = [(number, index) for number, index in kept if (index + 1) * groups[number].block_tokens <= end]
        self._pool.free_blocks([kept.pop(place) for place in passed])


def _goal_of_prompt(tracked: Tracked) -> int:
    """A decode server computes the last token itself. Any other reader is likely to have a longer prompt."""
    tokens: int = tracked.request.num_prompt_tokens
    return tokens - 1 if tracked.params.hands_off else _floor(tokens, _native.LINK_TOKENS)


def _capped(goal: int, tracked: Tracked) -> int:
    return goal if goal <= tracked.params.most_stored else _floor(tracked.params.most_stored, _native.LINK_TOKENS)


def _floor(tokens: int, step: int) -> int:
    return tokens - tokens % step
