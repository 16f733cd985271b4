"""The connector's half in each of vLLM's workers: carries out the transfers beside the model's steps."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from kvtrie import _native
from kvtrie.engine.connection import forward_log
from kvtrie.engine.containment import Containment
from kvtrie.metrics import CounterTap
from kvtrie.vllm.copier import CopyCall
from kvtrie.vllm.gathered_pages import GatheredPages
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.messages import Load, Order, Prompt, Report, Result, Step
from kvtrie.vllm.pages import PageCall, SectionPages
from kvtrie.vllm.state_pages import StatePages
from kvtrie.vllm.weights import WeightWatch

logger = logging.getLogger("vllm.kvtrie")

_Call = PageCall | CopyCall


@dataclass
class _Transfer:
    order: Order
    calls: list[_Call] = field(default_factory=list)
    is_refused: bool = True  # Until every section's call has begun.

    @property
    def is_due(self) -> bool:
        """vLLM must hear of a layerwise load with the step that has used it."""
        return (isinstance(self.order, Load) and self.order.is_layerwise) or all(call.done for call in self.calls)


@dataclass
class Arrivals:
    """The loads that have ended, as vLLM wants to hear of them."""

    request_ids: set[str] = field(default_factory=set)
    failed_request_ids: set[str] = field(default_factory=set)  # These start over.
    failed_blocks: set[int] = field(default_factory=set)  # Their requests go on from the first.


class WorkerSide:
    """No call raises: a transfer that fails falls short."""

    def __init__(
        self,
        number: int,
        kv_layout: KVCacheLayout,
        pages: list[SectionPages],
        states: StatePages | None,
        watch: WeightWatch,
    ) -> None:
        self._number, self._kv_layout, self._pages, self._states, self._weights = (
            number,
            kv_layout,
            pages,
            states,
            watch,
        )
        self._sections: list[SectionPages | StatePages] = [*pages, *([states] if states else [])]
        self._rows = next((one for one in pages if one.section.path == "rows"), None)
        self._is_introduced = False
        self._has_team = self._rows is not None and self._rows.needs_team
        self._guard = Containment("a transfer of kvtrie's has failed")
        self._step = Step()
        self._filling: list[PageCall] = []  # The hand-offs whose layers this step computes.
        self._layerwise: list[PageCall] = []  # The loads that this step computes on top of.
        self._unawaited_layers: set[str] = set()  # Of those loads.
        self._unordered_blocks: set[int] = set()
        self._under_way: dict[int, _Transfer] = {}
        self._unordered_loads: set[str] = set()
        self._results: list[Result] = []
        self._counters = CounterTap(client for section in self._sections for client in section.clients)
        self._reported_updates = 0
        self._first_trusted = 0  # The scheduler knows the weights once it has every worker's report on this step.
        watch.on_doubt, watch.on_sleep = self._distrust, self.close

    def begin_step(self, step: Step) -> None:
        """Before the model runs, so that loads overlap it and a hand-off is announced before its reply leaves."""
        self.abandon_step()
        if step.checks_weights or self._weights.needs_check:
            self._weights.check()
        streamed = [save for save in step.saves if save.hands_off and all(one.codes_in_place for one in self._pages)]
        self._step = replace(step, saves=[save for save in step.saves if save not in streamed])
        self._unordered_loads.update(step.unordered_loads)
        self._unordered_blocks.update(step.unordered_blocks)
        for load in step.loads:
            started = self._start(load, [partial(section.load, load) for section in self._sections])
            if load.is_layerwise and self._rows is not None:
                self._layerwise += [call for call in started if isinstance(call, PageCall)]
                self._unawaited_layers = set(self._rows.number_of)
        for save in streamed:
            started = self._start(save, [partial(one.save, save, streams=True) for one in self._pages if one.stores])
            calls = [call for call in started if isinstance(call, PageCall)]
            if save.awaits_step:
                self._filling += calls
            else:
                self._release(calls)

    def wait_for_layer(self, name: str) -> None:
        """The step goes on even if the layer falls short. vLLM then drops what it has computed for those requests."""
        if name in self._unawaited_layers and self._rows is not None:
            with self._guard:
                for call in self._layerwise:
                    call.native.wait_for_layer(self._rows.number_of[name])
                self._unawaited_layers.discard(name)

    def layer_computed(self, name: str) -> None:
        if self._filling and self._rows is not None and name in self._rows.number_of:
            for call in self._filling:
                with self._guard:
                    if call.section is self._rows.section:
                        call.native.layer_ready(self._rows.number_of[name])

    def end_step(self) -> None:
        """After the draft model has run too."""
        self._release(self._filling)
        if self._step.saves and isinstance(self._rows, GatheredPages):
            with self._guard:
                self._rows.gather([save for save in self._step.saves if self._computes_kv_of(save.prompt)])
        for save in self._step.saves:
            self._start(save, [partial(one.save, save) for one in self._pages if one.stores])
        for state in self._step.state_saves:
            self._start(state, [partial(self._states.save, state)] if self._states and self._states.stores else [])
        for comparison in self._step.comparisons:
            self._start(comparison, [partial(self._rows.compare, comparison)] if self._rows else [])
        if self._step.has_team_work and self._has_team and self._rows is not None:
            self._has_team = False
            with Containment("kvtrie's ranks go on without their team"):
                self._rows.client.step(self._rows.stream())
                self._has_team = True
        self._filling, self._step = [], replace(self._step, saves=[], state_saves=[], comparisons=[])

    def abandon_step(self) -> None:
        """Of a step that has not ended: the model has failed, so its KV is not to be trusted."""
        self._cancel_filling()
        unsent: list[Order] = [*self._step.saves, *self._step.state_saves, *self._step.comparisons]
        self._results += [Result(order.job, 0, 0, 0.0, "abandoned") for order in unsent]
        self._step = replace(self._step, saves=[], state_saves=[], comparisons=[])

    def collect(self) -> Arrivals:
        arrivals = Arrivals(set(self._unordered_loads), self._unordered_loads, self._unordered_blocks)
        self._unordered_loads, self._unordered_blocks = set(), set()
        for job in [job for job, transfer in self._under_way.items() if transfer.is_due]:
            transfer = self._under_way.pop(job)
            result, order = self._wait_for(transfer), transfer.order
            self._results.append(self._conclude(order, result, arrivals) if isinstance(order, Load) else result)
        self._layerwise, self._unawaited_layers = [], set()
        with self._guard:
            for client in (client for section in self._sections for client in section.clients):
                forward_log(client, logger)
            for copier in self._rows.profile_copiers if self._rows else ():
                copier.poll()
        return arrivals

    def report(self) -> Report:
        report = Report({self._number: self._step.number}, self._results)
        if self._results or not self._is_introduced:
            with self._guard:
                report.rises = (self._counters.take(),)
        if not self._is_introduced:
            report.kv_layout = self._kv_layout
        if self._reported_updates != self._weights.updates:
            report.versions = {self._number: self._weights.version}
            report.trainer_version = self._weights.trainer_version
        self._results, self._is_introduced, self._reported_updates = [], True, self._weights.updates
        return report

    def close(self) -> None:
        """Afterwards no transfer touches the KV."""
        self.abandon_step()
        for transfer in self._under_way.values():
            self._wait_for(transfer)

    def _distrust(self) -> None:
        self._first_trusted = self._step.number + 1
        self._cancel_filling()

    def _computes_kv_of(self, prompt: Prompt) -> bool:
        """Whether the prompt's keys name the weights that this worker holds."""
        is_current = self._step.heard >= self._first_trusted and prompt.weights == self._step.weights
        return (
            is_current and self._weights.is_resident and (prompt.adapter is None or self._weights.holds(prompt.adapter))
        )

    def _start(self, order: Order, starts: Sequence[Callable[[], _Call]]) -> list[_Call]:
        transfer = self._under_way[order.job] = _Transfer(order)
        with self._guard:
            if self._computes_kv_of(order.prompt):
                for start in starts:
                    transfer.calls.append(start())
                transfer.is_refused = False
        return transfer.calls

    def _wait_for(self, transfer: _Transfer) -> Result:
        job = transfer.order.job
        refused = Result(job, 0, 0, 0.0, "refused")
        results = [refused if transfer.is_refused else Result(job, len(transfer.order.prompt.tokens), 0, 0.0, "ok")]
        for call in transfer.calls:
            results.append(refused)
            with self._guard:
                results[-1] = call.wait()
        return reduce(Result.joined, results)

    def _release(self, calls: list[PageCall]) -> None:
        for call in calls:
            with self._guard:
                call.native.all_ready()

    def _cancel_filling(self) -> None:
        for call in self._filling:
            call.native.cancel()
        self._filling = []

    def _conclude(self, load: Load, result: Result, arrivals: Arrivals) -> Result:
        if not self._computes_kv_of(load.prompt):
            result = replace(result, tokens=0, reason="refused")
        if not load.is_layerwise:
            arrivals.request_ids.add(load.request_id)
        elif self._unawaited_layers:
            result = replace(result, tokens=0, reason="unsupported")
        if result.tokens < len(load.prompt.tokens) and self._kv_layout.resumes_loads:
            first = result.tokens // self._kv_layout.groups[0].block_tokens
            arrivals.failed_blocks |= set(load.tables[0][first:]) - {_native.NO_PAGE}
        elif result.tokens < len(load.prompt.tokens):
            arrivals.failed_request_ids.add(load.request_id)
        return result
