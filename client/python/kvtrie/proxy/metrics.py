"""The proxy's Prometheus series."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvtrie.proxy.pool import Pool

_PREFIX = "kvtrie_proxy"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, prefillers: Pool, decoders: Pool) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._by_outcome("requests", "Requests for the servers", "2xx 4xx 5xx cancelled broken")
        self.prefills = self._by_outcome(
            "prefills", "Completions", "done skipped no_server paused not_stored refused failed timeout"
        )
        self.retries = Counter(f"{_PREFIX}_retries", "Requests sent to another decode server", registry=self.registry)
        self.prefill_seconds = self._histogram("prefill_seconds", "The time of a prefill that succeeded")
        self.first_byte_seconds = self._histogram("first_byte_seconds", "From a completion's body to its reply's start")
        self.registry.register(_Servers(prefillers, decoders))

    def _by_outcome(self, name: str, meaning: str, outcomes: str) -> dict[str, Counter]:
        counter = Counter(f"{_PREFIX}_{name}", f"{meaning}, by outcome", ["outcome"], registry=self.registry)
        return {outcome: counter.labels(outcome) for outcome in outcomes.split()}

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"{_PREFIX}_{name}", meaning, buckets=_SECONDS, registry=self.registry)


class _Servers(Collector):
    """Read at each scrape, so that a server's series leave with it."""

    def __init__(self, prefillers: Pool, decoders: Pool) -> None:
        self._prefillers, self._decoders = prefillers, decoders

    def collect(self) -> Iterator[GaugeMetricFamily]:
        healthy, open_requests, paused = (
            GaugeMetricFamily(f"{_PREFIX}_server_{name}", meaning, labels=["role", "url"])
            for name, meaning in [
                ("healthy", "1 while a server gets requests"),
                ("open_requests", "Requests that a server is working on"),
                ("paused", "1 while a prefill server cannot hand off"),
            ]
        )
        for engine in self._prefillers.engines + self._decoders.engines:
            healthy.add_metric([engine.role, engine.url], engine.healthy)
            open_requests.add_metric([engine.role, engine.url], engine.open_requests)
        for engine in self._prefillers.engines:
            paused.add_metric([engine.role, engine.url], engine.hand_off_error is not None)
        yield from (healthy, open_requests, paused)
