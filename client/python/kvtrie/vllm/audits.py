"""Chooses the hits to audit, and orders that from the workers."""

import logging
from collections import Counter
from typing import Any

from kvtrie import _native
from kvtrie.engine import audit
from kvtrie.engine.settings import Settings
from kvtrie.vllm.jobs import Jobs
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.messages import Comparison, Result
from kvtrie.vllm.tracked import Tracked


class Audits:
    def __init__(
        self, settings: Settings, kv_layout: KVCacheLayout, manager: Any, jobs: Jobs, counts: Counter[str]
    ) -> None:
        self._kv_layout, self._manager, self._jobs = kv_layout, manager, jobs
        self._audit = audit.Audit(settings, counts, logging.getLogger("vllm.kvtrie"))
        self._has_rows = any(section.path == "rows" for section in kv_layout.sections)
        self._ordered: list[Comparison] = []

    @property
    def has_failed(self) -> bool:
        return bool(self._audit.trouble)

    @property
    def is_due(self) -> bool:
        return self._audit.is_due

    def shortened(self, begin: int, end: int, stored: int) -> int:
        """The end of a load, so that vLLM computes some of the `stored` rows if an audit is due."""
        if not (self._audit.is_due and self._has_rows) or self._kv_layout.states:
            return end
        shorter = self._kv_layout.longest(min(end, stored - audit.LEAST_ROWS), stored, _native.LINK_TOKENS)
        return shorter if shorter > begin and self._rows_between(end, stored) < audit.LEAST_ROWS else end

    def note_load(self, tracked: Tracked, end: int, stored: int) -> None:
        is_audited = self._audit.is_due and self._has_rows and self._rows_between(end, stored) >= audit.LEAST_ROWS
        self._audit.note_hit(is_audited)
        tracked.audited = range(end, stored) if is_audited else range(0)

    def advance(self, tracked: Tracked, begin: int, end: int) -> None:
        """This step computes the request's tokens from `begin` to `end`."""
        first = -(-max(begin, tracked.audited.start) // _native.LINK_TOKENS) * _native.LINK_TOKENS
        rows = min(self._rows_between(first, min(end, tracked.audited.stop)), audit.MOST_ROWS)
        if rows < audit.LEAST_ROWS or tracked.lineage.is_foreign or not tracked.params.loads:
            return
        tracked.audited = range(0)
        blocks = self._manager.get_blocks(tracked.request.request_id).blocks
        tables = tuple([_native.NO_PAGE if block.is_null else block.block_id for block in own] for own in blocks)

        def on_end(result: Result) -> None:
            if result.error is not None:
                self._audit.judge(result.error, first)

        self._ordered.append(Comparison(self._jobs.begin(on_end), tracked.prompt(first + rows), tables, first))

    def take(self) -> list[Comparison]:
        ordered, self._ordered = self._ordered, []
        return ordered

    @staticmethod
    def _rows_between(begin: int, end: int) -> int:
        """In whole links, since a read ends at one."""
        return (end // _native.LINK_TOKENS + -begin // _native.LINK_TOKENS) * _native.LINK_TOKENS
