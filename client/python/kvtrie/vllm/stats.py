"""The connector's counters, in vLLM's log and on its /metrics."""

import functools
import re
from dataclasses import dataclass
from typing import Any, Self

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvtrie.engine import audit
from kvtrie.engine.containment import Containment
from kvtrie.vllm.usage import DECLINE_CAUSES, MISS_CAUSES

_guard = Containment("kvtrie has lost a metric")

_COUNTERS = {
    "prompt_tokens": "Tokens that were to be prefilled here. Those that follow a prefill elsewhere are not.",
    "reused_tokens": "Those that were loaded in place of being computed.",
    "saved_prefill_microseconds": "What computing them would have taken, by the times of recent prefills.",
    "hand_offs": "Requests that followed a prefill elsewhere.",
    "hand_off_tokens": "The tokens that they loaded.",
    "asked_tokens": "Prompt tokens beyond vLLM's own hit, of requests that were looked up. Hand-offs are apart.",
    "found_tokens": "Those that the cluster had.",
    "loaded_tokens": "All tokens that were loaded: reused, handed off, or after a preemption.",
    "loaded_bytes": "Bytes of the frames that were fetched.",
    "loads": "Loads that have ended.",
    "load_microseconds": "The time that they took.",
    "failed_loads": "Loads that fell short, so that tokens were recomputed.",
    "saved_tokens": "Tokens that the cluster took.",
    "saved_bytes": "Bytes of the frames that were sent, to each replica.",
    "saves": "Saves that have ended.",
    "failed_saves": "Saves that fell short.",
    "dropped_saves": "Saves that were not begun, because too many were under way.",
    "dropped_windows": "Requests whose windowed rows were given up, after a preemption or for want of free blocks.",
    "saved_states": "States that the cluster took.",
    "saved_state_bytes": "Their part of the bytes that were sent.",
    "dropped_states": "States that were given up, for want of their blocks or of room, or as too fine for a page.",
    "stateless_tokens": "Prompt tokens that the cluster had, but past the last state, so that they could not hit.",
    "applied_hints": "KV hints that were carried out.",
    "ignored_hints": "KV hints that are unknown or malformed, or that do not apply to their request.",
    "failed_hints": "KV hints that the cluster refused, or did not answer.",
    "unknown_wishes": "Values of the request fields kvtrie, max_load_tokens and max_offload_tokens that mean nothing.",
    **audit.COUNTERS,
}
_BY_CAUSE = {
    "declined_tokens": ("Tokens that were found, and not loaded.", DECLINE_CAUSES),
    "missed_hand_offs": ("Hand-offs that did not arrive in full.", MISS_CAUSES),
}


@dataclass
class Stats(KVConnectorStats):  # type: ignore[misc]
    data: dict[str, float]  # The keys of _COUNTERS, those of _BY_CAUSE with a label, and the series of the clients.

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        self.data = self.data | {name: self.data.get(name, 0) + count for name, count in other.data.items()}
        return self

    def reduce(self) -> dict[str, float]:
        return {name: count for name, count in self.data.items() if count and not name.startswith("kvtrie_client_")}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, config: Any, types: dict[Any, Any], names: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(config, types, names, engines)
        self._make_counter, self._label_names, self._engines = types[prometheus_client.Counter], names, engines
        self._series = {}
        for name, meaning in _COUNTERS.items():
            counter = self._make_counter(f"vllm:kvtrie_{name}", meaning, names)
            self._series[name] = {engine: counter.labels(*labels) for engine, labels in engines.items()}
        for name, (meaning, causes) in _BY_CAUSE.items():
            counter = self._make_counter(f"vllm:kvtrie_{name}", meaning, [*names, "cause"])
            for cause in causes:
                self._series[f'{name}{{cause="{cause}"}}'] = {
                    engine: counter.labels(*labels, cause) for engine, labels in engines.items()
                }

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        with _guard:
            self._add(transfer_stats_data, engine_idx)

    def _add(self, rises: dict[str, float], engine_idx: int) -> None:
        for name, count in rises.items():
            if name not in self._series:
                own = dict(re.findall(r'(\w+)="(\w+)"', name))
                counter = _client_counter(self._make_counter, name.partition("{")[0], (*self._label_names, *own))
                self._series[name] = {
                    one: counter.labels(*labels, *own.values()) for one, labels in self._engines.items()
                }
            self._series[name][engine_idx].inc(count)


@functools.cache
def _client_counter(make: Any, name: str, label_names: tuple[str, ...]) -> Any:
    """A name can be registered only once."""
    return make(name, "The sum over the kvtrie clients of the scheduler and its workers.", label_names)
