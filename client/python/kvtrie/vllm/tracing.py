"""OpenTelemetry spans of a request, in vLLM's trace. They leave by the exporter that vLLM has set up."""

import time
from typing import Any

from kvtrie.engine.containment import Containment
from kvtrie.vllm.messages import Result

_guard = Containment("kvtrie has lost a span")


class Spans:
    """Of a request that is not traced. Any thread may call, and no call raises."""

    def record(self, name: str, began: float, **attributes: int | str) -> None:
        """Of a span that ends now. `began` is as `time.time` gives it."""

    def record_load(self, result: Result) -> None:
        pass

    def record_save(self, result: Result) -> None:
        pass

    def end(self, attributes: dict[str, int | str]) -> None:
        pass


def traced(request: Any) -> Spans:
    with _guard:
        return _TracedSpans(request)
    return Spans()


class _TracedSpans(Spans):
    def __init__(self, request: Any) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._tracer, self._context_of = trace.get_tracer("kvtrie"), trace.set_span_in_context
        propagator = TraceContextTextMapPropagator()
        parent = propagator.extract(request.trace_headers or {})
        self._span = self._tracer.start_span("kvtrie.request", parent, start_time=_nanoseconds(request.arrival_time))
        # vLLM makes its own span from these headers when the request ends. With none, that would be a trace apart.
        if not trace.get_current_span(parent).get_span_context().is_valid:
            request.trace_headers = {}
            propagator.inject(request.trace_headers, self._context_of(self._span))

    def record(self, name: str, began: float, **attributes: int | str) -> None:
        with _guard:
            self._add(self._span, name, began, time.time(), attributes)

    def record_load(self, result: Result) -> None:
        with _guard:
            load = self._add_job("load", result)
            if result.first_frame_at:
                self._add(load, "transfer", result.began_at, result.last_frame_at, {})
                self._add(load, "decode", result.first_frame_at, result.ended_at, {})

    def record_save(self, result: Result) -> None:
        with _guard:
            self._add_job("save", result)

    def end(self, attributes: dict[str, int | str]) -> None:
        with _guard:
            self._span.set_attributes({name.replace("_", ".", 1): value for name, value in attributes.items()})
            self._span.end()

    def _add_job(self, name: str, result: Result) -> Any:
        attributes: dict[str, int | str] = {"tokens": result.tokens, "bytes": result.bytes, "reason": result.reason}
        began = result.began_at or time.time() - result.seconds
        return self._add(self._span, name, began, result.ended_at or time.time(), attributes)

    def _add(self, parent: Any, name: str, began: float, ended: float, attributes: dict[str, int | str]) -> Any:
        span = self._tracer.start_span(f"kvtrie.{name}", self._context_of(parent), start_time=_nanoseconds(began))
        span.set_attributes({f"kvtrie.{key}": value for key, value in attributes.items()})
        span.end(_nanoseconds(ended))
        return span


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
