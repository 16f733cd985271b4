"""What an operator sees of real vLLM servers behind `kvtrie proxy`: in `status`, the series, the log and the traces."""

import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from connector_cases import status_once
from engine_support import cluster, connector, prompt, save_model
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from servers import Server
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

TRACE, PARENT = "12" * 16, "34" * 8


@pytest.fixture(scope="module")
def receiver():
    """Of OTLP over HTTP."""
    spans = []

    class Export(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for one in request.resource_spans for scope in one.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Export) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1/traces", spans=spans)
        server.shutdown()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, receiver):
    """The tests run in order, and each goes on from the counts of the last."""
    model = save_model(tmp_path_factory.mktemp("model"))
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(320)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model)
    with ExitStack() as stack:
        nodes = stack.enter_context(cluster())
        traced = "--otlp-traces-endpoint", receiver.url
        prefill, decode, lossy = (
            stack.enter_context(Server.vllm(model, transfer, *flags))
            for transfer, flags in [
                (connector(nodes[0].address, "kv_producer"), traced),
                (connector(nodes[1].address, "kv_consumer"), traced),
                (connector(nodes[2].address, "kv_producer", quality="high"), ()),
            ]
        )
        proxy, mismatched = (
            stack.enter_context(Server.proxy(one.ready(), decode.ready())).ready() for one in (prefill, lossy)
        )
        yield SimpleNamespace(node=nodes[0], prefill=prefill, decode=decode, proxy=proxy, mismatched=mismatched)


def test_prompts_that_nobody_has_seen_show_no_saving(fleet):
    for seed in range(3):
        assert "kvtrie_cause" not in fleet.proxy.complete(prompt(300, seed), 2).kv_transfer_params
    usage = {"prompt_tokens": 900, "reused_tokens": 0, "saved_prefill_seconds": 0}
    shown = status_once(fleet.node, **usage, hand_off_tokens=897, missed_hand_offs=0)
    assert shown["hit_rate"] == 0
    for name in ("found_tokens", "reused_tokens", "saved_prefill_microseconds", "missed_hand_offs"):
        assert fleet.prefill.count(f"kvtrie_{name}") == fleet.decode.count(f"kvtrie_{name}") == 0
    assert (fleet.prefill.count("kvtrie_prompt_tokens"), fleet.decode.count("kvtrie_prompt_tokens")) == (900, 0)
    assert (fleet.decode.count("kvtrie_hand_offs"), fleet.decode.count("kvtrie_hand_off_tokens")) == (3, 897)
    (model,) = shown["models"]
    assert f"at the quality exact, with the model id {model['id']}" in fleet.decode.log()


def test_the_saving_is_what_vllm_itself_did_not_compute_in_prefill(fleet):
    def has_hit(seed):
        """A lookup may be too slow to wait for."""
        fleet.proxy.complete(prompt(300) + prompt(100, seed), 2)
        return fleet.prefill.count("kvtrie_reused_tokens") > 0

    assert any(map(has_hit, range(10, 30)))
    asked = fleet.prefill.count("prompt_tokens")
    spared = asked - fleet.prefill.count("prompt_tokens_by_source", 'source="local_compute"')
    assert status_once(fleet.node, prompt_tokens=asked, reused_tokens=spared)["usage"]["saved_prefill_seconds"] > 0
    assert fleet.decode.count("kvtrie_reused_tokens") == 0


def test_a_mismatch_of_quality_is_counted_logged_and_in_the_reply(fleet):
    assert fleet.mismatched.complete(prompt(300, 40), 2).kv_transfer_params["kvtrie_cause"] == "quality"
    assert fleet.decode.count("kvtrie_missed_hand_offs", 'cause="quality"') == 1
    assert "prefill has 'high', and decode has 'exact'" in fleet.decode.log()
    status_once(fleet.node, missed_hand_offs=1)


def trace_once(receiver, is_wanted, names):
    """The spans of the one trace whose `llm_request` is wanted, once they have these names."""
    give_up = time.monotonic() + 60
    while True:
        traces = {span.trace_id for span in receiver.spans if span.name == "llm_request" and is_wanted(span)}
        spans = [span for span in receiver.spans if span.trace_id in traces]
        if sorted(span.name for span in spans) == sorted(names):
            return spans
        assert time.monotonic() < give_up, [span.name for span in spans]
        time.sleep(0.05)


def test_the_spans_of_both_stages_join_the_callers_trace(fleet, receiver):
    fleet.proxy.complete(prompt(300, 50), 2, extra_headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    of_each = ["llm_request", "kvtrie.request", "kvtrie.lookup"]
    names = [*of_each, "kvtrie.save", *of_each, "kvtrie.load", "kvtrie.transfer", "kvtrie.decode"]
    spans = trace_once(receiver, lambda span: span.trace_id.hex() == TRACE, names)
    by_id, by_name = {span.span_id: span for span in spans}, {span.name: span for span in spans}
    assert {span.name for span in spans if span.parent_span_id.hex() == PARENT} == {"llm_request", "kvtrie.request"}
    load = by_name["kvtrie.load"]
    assert {one.key: one.value.int_value for one in load.attributes}["kvtrie.tokens"] == 299
    for span in (by_name[f"kvtrie.{name}"] for name in ("load", "transfer", "decode")):
        parent = by_id[span.parent_span_id]
        assert parent.name == ("kvtrie.request" if span is load else "kvtrie.load")
        assert parent.start_time_unix_nano <= span.start_time_unix_nano < span.end_time_unix_nano
        assert span.end_time_unix_nano <= parent.end_time_unix_nano


@pytest.mark.parametrize(("length", "headers"), [(77, {}), (78, {"traceparent": "nonsense"})])
def test_without_a_trace_of_the_callers_they_share_one_with_vllms_span(fleet, receiver, length, headers):
    fleet.prefill.complete(prompt(length, length), extra_headers=headers)

    def is_wanted(span):
        return any(one.key == "gen_ai.usage.prompt_tokens" and one.value.int_value == length for one in span.attributes)

    trace_once(receiver, is_wanted, ["llm_request", "kvtrie.request", "kvtrie.lookup", "kvtrie.save"])
