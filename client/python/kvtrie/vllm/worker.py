"""The connector's half in each of vLLM's workers: carries out the transfers beside the model's steps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from kvtrie import _native
from kvtrie.engine.containment import Containment
from kvtrie.metrics import CounterTap
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.messages import Load, Prompt, Report, Result, Save, StateSave, Step
from kvtrie.vllm.pages import RowPages, StatePages
from kvtrie.vllm.weights import WeightWatch

_Order = TypeVar("_Order", Load, Save, StateSave)


@dataclass
class _Transfer:
    calls: list[_native.Call]
    wanted_calls: int  # Those that it lacks were refused.
    tokens: int
    load: Load | None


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
        rows: RowPages | None,
        states: StatePages | None,
        watch: WeightWatch,
    ) -> None:
        self._number, self._kv_layout, self._rows, self._states, self._weights = number, kv_layout, rows, states, watch
        self._is_introduced = False
        self._has_team = rows is not None and rows.needs_team
        self._guard = Containment("a transfer of kvtrie's has failed")
        self._step = Step()
        self._filling: list[_native.Call] = []  # The hand-offs whose layers this step computes.
        self._under_way: dict[int, _Transfer] = {}
        self._unordered_loads: set[str] = set()
        self._results: list[Result] = []
        self._counters = CounterTap(pages.client for pages in (rows, states) if pages is not None)
        self._reported_updates = 0
        self._first_trusted = 0  # The scheduler knows the weights once it has every worker's report on this step.
        watch.on_doubt = self._distrust

    def begin_step(self, step: Step) -> None:
        """Before the model runs, so that loads overlap it and a hand-off is announced before its reply leaves."""
        self.abandon_step()
        if step.checks_weights or self._weights.needs_check:
            self._weights.check()
        self._step = step
        self._unordered_loads.update(step.unordered_loads)
        for load in step.loads:
            self._start(load, [pages.load for pages in (self._rows, self._states) if pages is not None])
        for save in step.saves:
            if save.hands_off:
                calls = self._start(save, [self._rows.save] if self._rows else [])
                if save.awaits_step:
                    self._filling += calls
                else:
                    self._release(calls)

    def layer_computed(self, name: str) -> None:
        if self._filling and self._rows is not None and name in self._rows.number_of:
            for call in self._filling:
                with self._guard:
                    call.layer_ready(self._rows.number_of[name])

    def end_step(self) -> None:
        self._release(self._filling)
        for save in self._step.saves:
            if not save.hands_off:
                self._start(save, [self._rows.save] if self._rows else [])
        for state in self._step.state_saves:
            self._start(state, [self._states.save] if self._states else [])
        if self._step.has_team_work and self._has_team and self._rows is not None:
            self._has_team = False
            with Containment("kvtrie's ranks go on without their team"):
                self._rows.client.step(self._rows.stream())
                self._has_team = True
        self._filling, self._step = [], replace(self._step, saves=[], state_saves=[])

    def abandon_step(self) -> None:
        """Of a step that has not ended: the model has failed, so its KV is not to be trusted."""
        self._cancel_filling()
        unsent = [save.job for save in self._step.saves if not save.hands_off]
        unsent += [state.job for state in self._step.state_saves]
        self._results += [Result(job, 0, 0, 0.0, "abandoned") for job in unsent]
        self._step = replace(self._step, saves=[], state_saves=[])

    def collect(self) -> Arrivals:
        arrivals = Arrivals(set(self._unordered_loads), self._unordered_loads)
        self._unordered_loads = set()
        for job in [job for job, transfer in self._under_way.items() if all(call.done for call in transfer.calls)]:
            transfer = self._under_way.pop(job)
            outcomes, load = self._wait_for(transfer), transfer.load
            seconds = max((one.seconds for one in outcomes if one), default=0.0)
            result = Result(job, transfer.tokens, 0, seconds, "ok")
            for one in outcomes:
                ended = (one.tokens, one.bytes, seconds, one.reason) if one else (0, 0, seconds, "refused")
                result = result.joined(Result(job, *ended))
            self._results.append(result if load is None else self._conclude(load, result, outcomes, arrivals))
        with self._guard:
            for pages in (self._rows, self._states):
                if pages is not None:
                    pages.forward_log()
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
        self._results, self._is_introduced, self._reported_updates = [], True, self._weights.updates
        return report

    def close(self) -> None:
        self.abandon_step()
        for transfer in self._under_way.values():
            self._wait_for(transfer)

    def _distrust(self) -> None:
        self._first_trusted = self._step.number + 1
        self._cancel_filling()

    def _computes_kv_of(self, prompt: Prompt) -> bool:
        """Whether the prompt's keys name the weights that this worker holds."""
        is_current = self._step.heard >= self._first_trusted and prompt.weights == self._step.weights
        return is_current and (prompt.adapter is None or self._weights.holds(prompt.adapter))

    def _start(self, order: _Order, starts: list[Callable[[_Order], _native.Call]]) -> list[_native.Call]:
        calls = []
        with self._guard:
            for start in starts if self._computes_kv_of(order.prompt) else ():
                calls.append(start(order))
        load = order if isinstance(order, Load) else None
        self._under_way[order.job] = _Transfer(calls, len(starts), len(order.prompt.tokens), load)
        return calls

    def _wait_for(self, transfer: _Transfer) -> list[_native.Outcome | None]:
        outcomes: list[_native.Outcome | None] = [None] * transfer.wanted_calls
        for index, call in enumerate(transfer.calls):
            with self._guard:
                outcomes[index] = call.wait()
        return outcomes

    def _release(self, calls: list[_native.Call]) -> None:
        for call in calls:
            with self._guard:
                call.all_ready()

    def _cancel_filling(self) -> None:
        for call in self._filling:
            call.cancel()
        self._filling = []

    def _conclude(
        self, load: Load, result: Result, outcomes: list[_native.Outcome | None], arrivals: Arrivals
    ) -> Result:
        wanted = len(load.prompt.tokens)
        if not self._computes_kv_of(load.prompt):
            result = replace(result, tokens=0, reason="refused")
        if self._states and result.tokens == wanted and not self._places_state(self._states, load, outcomes[-1]):
            result = replace(result, tokens=0, reason="damaged")
        arrivals.request_ids.add(load.request_id)
        if result.tokens < wanted and self._kv_layout.resumes_loads:
            first = result.tokens // self._kv_layout.groups[0].block_tokens
            arrivals.failed_blocks |= set(load.tables[0][first:]) - {_native.NO_PAGE}
        elif result.tokens < wanted:
            arrivals.failed_request_ids.add(load.request_id)
        return result

    def _places_state(self, states: StatePages, load: Load, outcome: _native.Outcome | None) -> bool:
        with self._guard:
            return outcome is not None and states.place(load, outcome)
        return False
