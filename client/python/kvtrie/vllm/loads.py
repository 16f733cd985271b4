"""Decides what of a request to load, and orders that from the workers."""

import math
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from kvtrie import _native
from kvtrie.vllm.audits import Audits
from kvtrie.vllm.costs import Costs
from kvtrie.vllm.jobs import MOST_JOBS, Jobs
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.layerwise import LayerwiseLoads
from kvtrie.vllm.lookups import HAND_OFF_SECONDS, Lookups
from kvtrie.vllm.messages import Load, Result
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import Tracked


class Loads:
    def __init__(
        self,
        settings: ConnectorSettings,
        kv_layout: KVCacheLayout,
        manager: Any,
        lookups: Lookups,
        costs: Costs,
        audits: Audits,
        jobs: Jobs,
        counts: Counter[str],
    ) -> None:
        self._settings, self._kv_layout, self._manager = settings, kv_layout, manager
        self._lookups, self._costs, self._jobs, self._counts = lookups, costs, jobs, counts
        self._audits = audits
        self.layerwise = LayerwiseLoads(settings.layerwise, manager, kv_layout.groups[0].block_tokens)
        self._under_way: dict[int, int] = {}  # The tokens of each job.
        self._ordered: list[Load] = []

    def __len__(self) -> int:
        return len(self._under_way)

    def promised_tokens(self, tracked: Tracked) -> int:
        """Some routers tell a decode server only that there was a prefill, and not what that replied."""
        params, kv_layout = tracked.params, self._kv_layout
        if not self._settings.loads or self._audits.has_failed or tracked.mismatch:
            return 0
        if params.awaited_tokens is not None or not params.is_decode or kv_layout.shares_engine:
            return min(params.awaited_tokens or 0, params.most_loaded)
        tokens: int = tracked.request.num_prompt_tokens
        return kv_layout.hand_off_tokens(tokens) if tokens - 1 <= params.most_loaded else 0

    def offer(self, tracked: Tracked, step_seconds: float) -> int | None:
        """How many tokens to load beyond vLLM's own hit, or None while it is worth waiting to know."""
        begin, last = tracked.local_tokens, min(tracked.request.num_tokens - 1, tracked.params.most_loaded)
        limit = "request" if last < tracked.request.num_tokens - 1 else "too_short"
        leaves_last = self._settings.loads_lossy_kv and self._kv_layout.leaves_last_tokens(self._settings)
        if leaves_last and (loadable := _native.loadable_tokens(tracked.request.num_tokens)) < last:
            last, limit = loadable, "last_tokens"
        insists = _insists(tracked)
        tracked.loadable_tokens, tracked.cut = last, ""

        def cut(end: int, shorter: int, cause: str) -> int:
            tracked.cut = cause if shorter < end else tracked.cut
            return shorter

        def decline(cause: str) -> int:
            tracked.cut = cause
            return 0

        if not tracked.params.loads or tracked.has_tried:
            return 0
        if not self._settings.loads or self._audits.has_failed:
            return decline("audit_failed" if self._audits.has_failed else "shadow")
        if last - begin < (1 if insists else _native.LINK_TOKENS):
            return decline(limit)
        tracked.lookup = tracked.lookup or self._lookups.start(tracked)
        if not tracked.lookup.done():
            tracked.asked_at = tracked.asked_at or time.monotonic()
            patience = HAND_OFF_SECONDS if insists else self._costs.lookup_patience(begin, last, step_seconds)
            return None if time.monotonic() - tracked.asked_at < patience else decline("slow_lookup")
        found, kv_layout = tracked.lookup.result(), self._kv_layout
        end = found.tokens
        # The request may ask for less, and another connector may have shortened its prompt.
        if end > kv_layout.longest(last, tracked.request.num_tokens):
            end = 0 if kv_layout.states else kv_layout.longest(last, tracked.request.num_tokens, _native.LINK_TOKENS)
            tracked.cut = limit
        if found.trimmed_blocks > kv_layout.trimmable_blocks(end, tracked.request.num_tokens):
            return decline("window")
        if kv_layout.shares_engine and tracked.params.is_decode and end < tracked.request.num_tokens - 1:
            return decline("other_connector")  # vLLM takes the first connector's hit, and another has the whole prompt.
        if end > begin and not insists:
            unit = None if kv_layout.states else kv_layout.link_tokens
            backlog = sum(self._under_way.values())
            if (end := cut(end, self._extensible(end), "window")) > begin:
                worth = self._costs.worth_loading(begin, end, backlog, step_seconds, unit)
                end = cut(end, worth, "timeout" if worth > begin else "cheaper_to_compute")
        if end <= begin:
            return 0
        if not tracked.params.measures:
            end = cut(end, self._audits.shortened(begin, end, found.rows), "audit")
        # The whole step waits for such a load, so it needs a short deadline. An audit must not judge one that failed.
        is_bounded = not insists and self._costs.prefill_seconds(begin, end) < math.inf
        tracked.loads_layerwise = self.layerwise.is_on and is_bounded and not self._audits.is_due
        return end - begin if len(self._under_way) < MOST_JOBS else None

    def order(self, tracked: Tracked, blocks: Any, tokens: int) -> None:
        """`blocks` are the request's KVCacheBlocks. Those of vLLM's own hit are shared, and must not be written."""
        begin, end = tracked.local_tokens, tracked.local_tokens + tokens
        trimmed = tracked.lookup.result().trimmed_blocks if tracked.lookup else 0
        self._audits.note_load(tracked, end, tracked.lookup.result().rows if tracked.lookup else 0)
        if trimmed:
            self._free_trimmed_blocks(tracked, end, trimmed)
            blocks = self._manager.get_blocks(tracked.request.request_id)
        tables = tuple(
            [
                _native.NO_PAGE if block.is_null or index < begin // group.block_tokens else block.block_id
                for index, block in enumerate(own[: -(-end // group.block_tokens)] if group.is_cached else ())
            ]
            for group, own in zip(self._kv_layout.groups, blocks.blocks, strict=True)
        )
        backlog, awaits = sum(self._under_way.values()), tracked.promised_tokens > 0
        is_first = tracked.first is None
        tracked.is_first_load_open |= is_first

        def on_end(result: Result) -> None:
            del self._under_way[result.job]
            tracked.spans.record_load(result)
            if is_first:
                tracked.is_first_load_open = False
                tracked.load_failure = result.reason if result.tokens < end else ""
            self.layerwise.end(result)
            arrived = max(result.tokens - begin, 0)
            if not awaits and result.reason in ("ok", "deadline_exceeded"):
                self._costs.load_ended(backlog + arrived, result.seconds)
            if result.tokens < end:
                tracked.stored_tokens = min(tracked.stored_tokens, result.tokens)
                tracked.sent_tokens = min(tracked.sent_tokens, result.tokens)
                tracked.sent_state = 0
                tracked.lineage = tracked.lineage._replace(
                    decoded_tokens=min(tracked.lineage.decoded_tokens, max(begin, result.tokens))
                )
                self._counts["failed_loads"] += 1
                block = self._kv_layout.groups[0].block_tokens
                arrived = arrived // block * block if self._kv_layout.resumes_loads else 0
            tracked.loaded_tokens += arrived
            self._counts.update(loads=1, loaded_tokens=arrived, loaded_bytes=result.bytes)
            self._counts["load_microseconds"] += round(result.seconds * 1e6)

        prompt = replace(tracked.prompt(end), trimmed_blocks=trimmed)
        steps = 2 if self._kv_layout.workers > 1 else 1  # A team gathers in one, and agrees on the hit in the next.
        seconds = self._settings.timeout if _insists(tracked) else self._costs.deadline(begin, end, steps)
        job = self._jobs.begin(on_end)
        self._under_way[job] = tokens
        tracked.has_tried = True
        if tracked.loads_layerwise:
            self.layerwise.begin(job, tracked, blocks.get_block_ids()[0], tokens)
        request_id = tracked.request.request_id
        self._ordered.append(Load(job, request_id, prompt, tables, seconds, awaits, tracked.loads_layerwise))

    def take(self) -> list[Load]:
        ordered, self._ordered = self._ordered, []
        return ordered

    def _free_trimmed_blocks(self, tracked: Tracked, end: int, count: int) -> None:
        """vLLM would cache them after the load, and give them to a shorter prompt."""
        for group, manager in zip(self._kv_layout.groups, self._manager.coordinator.single_type_managers, strict=True):
            if group.is_lazy:
                first = (group.state_positions(end).start + count) * group.block_tokens
                manager.remove_skipped_blocks(tracked.request.request_id, first + group.window - 1)

    def _extensible(self, end: int) -> int:
        """Ranks extend a stored block from its start, so they need its windowed rows from there."""
        kv_layout = self._kv_layout
        windows = [kv_layout.groups[index].window for index in kv_layout.windowed_groups]
        lacks_rows = kv_layout.workers > 1 and min(windows, default=end + 1) <= end % _native.BLOCK_TOKENS
        return (
            end - end % math.lcm(_native.BLOCK_TOKENS, kv_layout.hit_tokens)
            if lacks_rows and not kv_layout.states
            else end
        )


def _insists(tracked: Tracked) -> bool:
    """A decode server is spared prefills for the sake of its other requests, so a hand-off is always loaded."""
    return tracked.params.measures or tracked.promised_tokens > 0
