"""The connector's half in vLLM's scheduler: follows each request, and gives the workers their transfers."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from kvtrie.engine.containment import Containment
from kvtrie.engine.wrapping import wrap
from kvtrie.vllm.admission import Admission
from kvtrie.vllm.announcer import Announcer
from kvtrie.vllm.audits import Audits
from kvtrie.vllm.costs import Costs
from kvtrie.vllm.held_blocks import HeldBlocks
from kvtrie.vllm.inheritance import Inheritance
from kvtrie.vllm.jobs import Jobs
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.loads import Loads
from kvtrie.vllm.local_hits import leave_last_tokens
from kvtrie.vllm.lookups import Lookups
from kvtrie.vllm.messages import Report, Step
from kvtrie.vllm.request_params import RequestParams
from kvtrie.vllm.retentions import Retentions
from kvtrie.vllm.saves import Saves
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.state_saves import StateSaves
from kvtrie.vllm.trace import Trace
from kvtrie.vllm.tracing import traced
from kvtrie.vllm.tracked import FirstAdmission, Tracked
from kvtrie.vllm.usage import Usage
from kvtrie.vllm.versions import Versions


class SchedulerSide:
    """No call waits or raises. It has no model of its own, and learns the kv_layout from the workers' first report."""

    def __init__(
        self,
        settings: ConnectorSettings,
        hidden_size: int,
        manager: Any,
        new_arguments: Mapping[str, Any],
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.is_traced = False
        self._rises: list[dict[str, float]] = []
        self._settings, self._manager = settings, manager
        self._is_off = settings.mode == "off"
        # After a surprise, nothing says what vLLM's blocks hold. The transfers under way still end as usual.
        self._guard = Containment("kvtrie has failed, and is off until vLLM is restarted", self._turn_off)
        self._request_guard = Containment("kvtrie leaves a request out")
        self._counting = Containment("kvtrie has lost a metric")
        self._admission = Admission(settings, new_arguments, settings.loads_lossy_kv)
        self._costs = Costs(hidden_size, settings.timeout)
        self._trace = Trace(settings.trace) if settings.trace else None
        self._kv_layout: KVCacheLayout | None = None
        self._requests: dict[str, Tracked] = {}
        self._running: set[Tracked] = set()
        self._unordered_loads: list[str] = []
        self._unordered_blocks: list[int] = []
        self._steps = itertools.count(1)
        self._retentions = Retentions(settings, self.counts)

    @property
    def has_work(self) -> bool:
        """Whether an idle engine must go on stepping."""
        return not self._is_off if self._kv_layout is None else len(self._jobs) + len(self._retentions) > 0

    @property
    def will_free_blocks(self) -> bool:
        return self._kv_layout is not None and self._held.will_free_blocks

    def add(self, request: Any) -> None:
        with self._guard:
            salt = request.cache_salt or ""
            params = RequestParams.of(request) if self._is_off else self._admission.admit(request)
            tracked = self._requests[request.request_id] = Tracked(request, params, salt)
            if self.is_traced and not self._is_off:
                tracked.spans = traced(request)
            self._retentions.begin(tracked)
            self._look_up(tracked)

    def awaits_hand_off(self, request: Any) -> bool:
        tracked = self._requests.get(request.request_id)
        return tracked is not None and tracked.promised_tokens > 0

    def loads_layerwise(self, request: Any) -> bool:
        """Whether the load that `match` has offered runs inside the request's first step."""
        tracked = self._requests.get(request.request_id)
        return tracked is not None and tracked.loads_layerwise

    def match(self, request: Any, local_tokens: int) -> int | None:
        with self._guard:
            if self._kv_layout is not None and self._loads.layerwise.could_be_hit_by(request):
                return None
            if self._is_off:
                return 0
            if self._kv_layout is None or not self._versions.may_admit():
                return None
            tracked = self._requests[request.request_id]
            tracked.local_tokens, tracked.is_being_admitted = local_tokens, True
            # A request that is put off loses a step, which takes time only if others are running.
            return self._loads.offer(tracked, self._costs.step_seconds if self._running else 0.0)
        return 0

    def admit(self, request: Any, blocks: Any, external_tokens: int) -> None:
        """vLLM calls this once more after a load, with the blocks for the rest of the prompt."""
        with self._guard:
            if self._kv_layout is None or (tracked := self._requests.get(request.request_id)) is None:
                return
            if not self._is_off:
                self._inheritance.admit(tracked, external_tokens if tracked.is_being_admitted else None)
            if tracked.is_being_admitted:
                tracked.is_being_admitted, tracked.prefill_tokens = False, request.num_tokens
                self._hear_lookup(tracked)
                if external_tokens > 0:
                    self._loads.order(tracked, blocks, external_tokens)
                tracked.first = tracked.first or FirstAdmission(
                    tracked.lookup, tracked.local_tokens, tracked.loadable_tokens, external_tokens, tracked.cut
                )
            return
        if external_tokens > 0 and self.loads_layerwise(request):
            self._unordered_blocks += blocks.get_block_ids()[0]
            self._manager.evict_blocks(set(self._unordered_blocks))
        elif external_tokens > 0:
            self._unordered_loads.append(request.request_id)

    def plan(self, scheduled: Any) -> Step:
        """Takes a SchedulerOutput, whose tokens the requests do not count as computed yet."""
        if self._kv_layout is None:
            return Step()
        step = Step(next(self._steps), weights=self._versions.weights, heard=self._versions.heard)
        with self._guard:
            if not self._is_off:
                ranges = self._follow(scheduled, self._kv_layout)
                # A step that waits for loads says nothing of what computing costs.
                self._costs.step_began(step.number, [] if self._loads.layerwise else ranges)
        step.checks_weights = self._versions.orders_check(step.number)
        step.loads, step.comparisons = self._loads.take(), self._audits.take()
        if not self._versions.is_in_doubt:  # The workers would refuse them now.
            step.saves, step.state_saves = self._saves.take(), self._state_saves.take()
        step.has_team_work = len(self._jobs if self._settings.is_predictive else self._loads) > 0
        step.unordered_loads, self._unordered_loads = self._unordered_loads, []
        step.unordered_blocks, self._unordered_blocks = self._unordered_blocks, []
        return step

    def hear(self, report: Report | None) -> None:
        """At the end of a step. Its report may have come with an earlier one."""
        report = report or Report()
        with self._guard:
            self._is_off |= report.is_off
            if self._kv_layout is None and report.kv_layout is not None:
                self._connect(report.kv_layout)
            self._rises += report.rises
            if self._kv_layout is not None:
                if self._versions.hear(report):
                    self._take_up_new_weights()
                self._costs.step_ended(self._versions.heard)
        for result in report.results:
            with self._guard:
                self._jobs.hear(result)
        with self._request_guard:
            self._retentions.advance()

    def take_counts(self) -> dict[str, float]:
        """How much the connector's counters and its clients' have risen since the last call."""
        if self._kv_layout is None or not (self.counts or self._rises):
            return {}
        taken: dict[str, float] = dict(self.counts)
        for rises in (*self._rises, self._lookups.counters.take()):
            taken |= {name: taken.get(name, 0) + rise for name, rise in rises.items()}
        self.counts.clear()
        self._rises.clear()
        return taken

    def take_offers(self, request_id: str, offers: list[tuple[int, int, int]]) -> None:
        """Of recurrent states, each as a group, its block and the tokens that it sums up."""
        with self._guard:
            tracked = self._requests.get(request_id)
            if tracked is not None and self._kv_layout is not None and self._stores(tracked):
                self._state_saves.take_offers(tracked, offers)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Before vLLM frees the request's blocks. Returns the reply's `kv_transfer_params`."""
        if (tracked := self._requests.pop(request.request_id, None)) is None:
            return None
        with self._request_guard:
            if self._trace is not None and tracked.params.loads:
                self._trace.record(tracked)
        if self._kv_layout is None:
            self._retentions.finish(tracked)
            return None
        with self._guard:
            # vLLM takes no token from a step whose load has failed, and ends requests before it passes on the report.
            if request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"):
                tracked.loaded_tokens += tracked.unconfirmed_tokens
                tracked.is_first_load_open &= not tracked.unconfirmed_tokens
                tracked.unconfirmed_tokens = 0
            if tracked in self._running and self._stores(tracked) and request.status.name != "FINISHED_ERROR":
                computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
                self._saves.finish(tracked, computed)
                if self._kv_layout.states:
                    self._state_saves.finish(tracked, computed)
        with self._guard:
            self._forget(tracked)
            self._held.leave(tracked)
        self._running.discard(tracked)
        reply: dict[str, Any] = {"kvtrie_quality": self._settings.quality}
        reply["kvtrie_loaded_tokens"] = tracked.loaded_tokens
        with self._counting:
            reply |= {} if self._is_off else self._usage.count(tracked)
        tracked.spans.end(reply)
        self._announcer.note_adapter(tracked)
        warned = {"kvtrie_warnings": warnings} if (warnings := self._retentions.finish(tracked)) else {}
        tracked.lookup = tracked.first = None  # With their leases.
        if not request.kv_transfer_params:
            return warned or None
        return reply | warned | self._hand_off_of(tracked, self._kv_layout)

    def close(self) -> None:
        if self._trace is not None:
            self._trace.close()
        if self._kv_layout is not None:
            self._lookups.close()
            self._announcer.close()
        self._retentions.close()

    def _turn_off(self) -> None:
        self._is_off = True

    def _connect(self, kv_layout: KVCacheLayout) -> None:
        sizes = [manager.block_size for manager in self._manager.coordinator.single_type_managers]
        if sizes != [group.block_tokens for group in kv_layout.groups]:
            raise ValueError(f"vLLM's scheduler has blocks of {sizes} tokens, and its workers have others")
        self._jobs, self._versions = Jobs(kv_layout.workers), Versions(kv_layout.workers, kv_layout.model.name)
        self._inheritance = Inheritance(kv_layout, self._manager, is_lossy=self._settings.quality != "exact")
        self._lookups = Lookups(self._settings, kv_layout)
        self._audits = Audits(self._settings, kv_layout, self._manager, self._jobs, self.counts)
        self._loads = Loads(
            self._settings, kv_layout, self._manager, self._lookups, self._costs, self._audits, self._jobs, self.counts
        )
        self._usage = Usage(self._settings, kv_layout, self._lookups, self._costs, self.counts)
        self._held = HeldBlocks(self._manager.block_pool)
        shared = kv_layout, self._manager, self._held, self._jobs, self.counts
        self._saves, self._state_saves = Saves(self._settings, *shared), StateSaves(*shared)
        wrap(self._manager, "reset_prefix_cache", self._resetting)
        if self._settings.loads_lossy_kv and kv_layout.leaves_last_tokens(self._settings):
            leave_last_tokens(self._manager.coordinator, self._inheritance.decoded_tokens)
        self._retentions.connect(kv_layout, self._jobs)
        self._announcer = Announcer(
            self._settings, kv_layout, self._lookups.client, lambda: None if self._is_off else self._versions.weights
        )
        self._kv_layout, settings = kv_layout, self._settings
        logging.getLogger("vllm.kvtrie").info(
            "kvtrie uses the cluster at %s in the mode %s, at the quality %s, with the model id %s",
            *(settings.address, settings.mode, settings.quality, self._lookups.model_id),
        )
        for tracked in self._requests.values():
            self._look_up(tracked)

    @contextmanager
    def _resetting(self) -> Iterator[None]:
        """Whoever changes the weights, in whatever way, must reset the prefix cache too."""
        self._versions.doubt()
        with self._held.returned():
            yield

    def _take_up_new_weights(self) -> None:
        self._inheritance.disown_all()
        self._announcer.renew()
        for request_id, tracked in self._requests.items():
            if tracked in self._running or tracked.has_tried:
                tracked.params = replace(tracked.params, loads=False, stores=False)
                tracked.lineage = tracked.lineage._replace(is_foreign=True)
                self._forget(tracked)
            else:
                self._requests[request_id] = Tracked(tracked.request, tracked.params, tracked.salt, spans=tracked.spans)
                self._look_up(self._requests[request_id])

    def _follow(self, scheduled: Any, kv_layout: KVCacheLayout) -> list[tuple[int, int]]:
        """Orders the step's saves, and returns the ranges of tokens that it computes."""
        for tracked in filter(None, map(self._requests.get, scheduled.preempted_req_ids or ())):
            tracked.lookup = tracked.asked_at = None
            tracked.has_tried = False
            self._running.discard(tracked)
            self._forget(tracked)
        self._inheritance.follow(scheduled.scheduled_cached_reqs, self._requests)
        for request_id, offers in scheduled.kv_connector_block_state.boundary_state_offloads.items():
            self.take_offers(request_id, offers)
        ranges = []
        for request_id, count in scheduled.num_scheduled_tokens.items():
            tracked = self._requests[request_id]
            self._running.add(tracked)
            begin = tracked.request.num_computed_tokens
            ranges.append((begin, begin + count))
            if tracked.audited:
                self._audits.advance(tracked, begin, begin + count)
            if self._stores(tracked):
                # Drafted tokens, and those that a step under way is still to sample, are not in the request yet.
                end = min(begin + count, tracked.request.num_tokens)
                self._saves.advance(tracked, end)
                if kv_layout.states:
                    self._state_saves.advance(tracked, begin, end)
        return ranges

    def _forget(self, tracked: Tracked) -> None:
        self._saves.forget(tracked)
        self._state_saves.forget(tracked)

    def _look_up(self, tracked: Tracked) -> None:
        if self._kv_layout is None or self._is_off or not tracked.params.loads:
            return
        tracked.weights, tracked.media_settings = self._versions.weights, self._kv_layout.media_settings
        tracked.lookahead, tracked.is_keyed = self._kv_layout.lookahead, tracked.request.lora_request is None
        tracked.mismatch = self._usage.mismatch_of(tracked)
        tracked.promised_tokens = self._loads.promised_tokens(tracked)
        with self._request_guard:
            tracked.lookup = self._lookups.start(tracked)
            return
        tracked.params = replace(tracked.params, loads=False, stores=False)

    def _hear_lookup(self, tracked: Tracked) -> None:
        if tracked.lookup is not None and tracked.lookup.done() and not tracked.has_tried:
            found = tracked.lookup.result()
            tracked.stored_tokens = tracked.sent_tokens = tracked.branch_tokens = found.rows
            tracked.sent_state = found.tokens

    def _stores(self, tracked: Tracked) -> bool:
        may = self._settings.stores and tracked.params.stores and not self._is_off
        may = may and not self._audits.has_failed  # Its prefix cache may hold wrong KV, or it may be the odd one out.
        return may and tracked.is_keyed and not tracked.lineage.is_foreign and not tracked.unconfirmed_tokens

    def _hand_off_of(self, tracked: Tracked, kv_layout: KVCacheLayout) -> dict[str, Any]:
        reply: dict[str, Any] = {}
        if tracked.params.hands_off:
            reply |= tracked.params.opt_out
            reply["kvtrie_model"] = self._usage.model_of(tracked)
            reply["kvtrie_tokens"] = tracked.sent_state if kv_layout.states else tracked.sent_tokens
            if self._is_off or self._audits.has_failed or not self._settings.stores:
                reply["kvtrie_error"] = "the connector stores nothing"
            elif tracked.is_saving and self._saves.hand_off_error:
                reply["kvtrie_error"] = f"its last hand-offs were not stored: {self._saves.hand_off_error}"
            # MultiConnector fails on a key that two of its connectors give.
            if not kv_layout.shares_engine:
                reply |= {"do_remote_prefill": True, "do_remote_decode": False}
        return reply
