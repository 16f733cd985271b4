"""`kvtrie proxy` as a process, between the official client and mock engines."""

import asyncio
import gzip
import http.client
import json
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from aiohttp import web
from mock_engine import HAND_OFF, PIECES, MockEngine, answer_well, event, open_stream
from proxy_process import all_answer, held_until, seen_by, started, with_status
from support import wait_until

from kvtrie.__main__ import main
from kvtrie.proxy.bodies import GENERATING_ROUTES

# The official client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TEXT = "".join(PIECES)
MESSAGES = [{"role": "user", "content": "hé"}]


@pytest.fixture(scope="module")
def engines():
    with ExitStack() as stack:
        yield [stack.enter_context(MockEngine()) for _ in range(3)]


@pytest.fixture(scope="module")
def shared_proxy(engines):
    with started(engines, "--health-interval", "0.03", "--max-body-mib", "2") as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def _well_again(engines):
    for engine in engines:
        engine.reset()


@pytest.fixture
def proxy(shared_proxy):
    wait_until(lambda: shared_proxy.healthy() == [1, 2])
    return shared_proxy


@pytest.fixture
def prefill(engines):
    return engines[0]


@pytest.fixture
def decoders(engines):
    return engines[1:]


def dying_after(sent):
    async def answer(request, body):
        response = await open_stream(request)
        await response.write(sent)
        await asyncio.sleep(0.02)
        request.transport.close()
        return response

    return answer


async def hang(request, body):
    await asyncio.Event().wait()


async def answer_in_html(request, body):
    return web.Response(text="<html>")


def test_a_completion_goes_through_prefill_and_then_decode(proxy, prefill, decoders):
    with proxy.counting("prefills", "done"), proxy.counting("requests", "2xx"):
        assert proxy.complete([5, 6, 7], max_tokens=9, n=2, extra_body={"cache_salt": "s"}).choices[0].text == TEXT
    (first,), (second,) = prefill.seen, seen_by(decoders)
    common = {"model": "m", "prompt": [5, 6, 7], "cache_salt": "s"}
    convention = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    convention |= {"do_remote_decode": True, "do_remote_prefill": False}
    assert first.body == common | {"max_tokens": 1, "stream": False, "kv_transfer_params": convention}
    assert second.body == common | {"max_tokens": 9, "n": 2, "kv_transfer_params": HAND_OFF}
    assert first.headers["x-request-id"] == second.headers["x-request-id"]


def test_a_chat_streams_as_it_is_made_and_prefill_makes_one_token(proxy, prefill, decoders):
    all_answer(decoders, held_until(released := threading.Event()))
    output = {"max_completion_tokens": 50, "stream": True, "stream_options": {"include_usage": True}}
    stream = proxy.client.chat.completions.create(model="m", messages=MESSAGES, extra_body={"min_tokens": 5}, **output)
    assert next(stream).choices[0].delta.content == PIECES[0]
    released.set()
    assert [chunk.choices[0].delta.content for chunk in stream] == PIECES[1:]
    (first,), (second,) = prefill.seen, seen_by(decoders)
    assert first.path == second.path == "/v1/chat/completions"
    assert first.body.keys() == {"model", "messages", "max_tokens", "stream", "kv_transfer_params"}
    assert second.body == {"model": "m", "messages": MESSAGES, "min_tokens": 5, "kv_transfer_params": HAND_OFF} | output


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": ["a", "b"]},
        {"prompt": [[1], [2]]},
        {"prompt_logprobs": 0},
        {"echo": True, "logprobs": 0},
        {"use_beam_search": True},
        {"truncate_prompt_tokens": -1},
    ],
)
def test_a_request_that_cannot_use_a_hand_off_goes_to_decode_alone(proxy, prefill, decoders, change):
    with proxy.counting("prefills", "skipped"):
        assert proxy.complete(extra_body=change).choices[0].text == TEXT
    assert [seen.body for seen in seen_by([prefill, *decoders])] == [{"model": "m", "prompt": "hello"} | change]


def test_a_client_sets_only_its_opt_out_and_hints(proxy, prefill, decoders):
    own = {"max_offload_tokens": 16, "max_load_tokens": 32, "kv_hints": {"actions": []}}
    params = own | {"do_remote_decode": False, "do_remote_prefill": True, "kvtrie_tokens": 99, "prompt_token_ids": [1]}
    extra = {"kv_transfer_params": params, "vllm_xargs": {"kv_transfer_params": "x", "other": 1}}
    proxy.complete(extra_body=extra)
    sent = prefill.seen[0].body["kv_transfer_params"]
    assert {name: value for name, value in sent.items() if value} == own | {"do_remote_decode": True}
    assert seen_by(decoders)[0].body["kv_transfer_params"] == HAND_OFF | own

    prefill.answer = with_status(500)
    for path in ("/v1/completions", "/v1/messages"):
        for decoder in decoders:
            decoder.reset()
        proxy.fetch(path, json.dumps(extra))
        assert seen_by(decoders)[0].body == {"kv_transfer_params": own, "vllm_xargs": {"other": 1}}


@pytest.mark.parametrize(
    ("fields", "opt_out"),
    [
        ({"kv_transfer_params": {"kvtrie": "off"}}, {"kvtrie": "off"}),
        ({"kv_transfer_params": {"max_offload_tokens": 0}}, {"max_offload_tokens": 0}),
        (
            {"kv_transfer_params": {"max_load_tokens": 9}, "vllm_xargs": {"max_load_tokens": 0.0}},
            {"max_load_tokens": 0},
        ),
        ({"kv_transfer_params": {"kvtrie": "on"}, "vllm_xargs": {"kvtrie": "Read_Only"}}, {"kvtrie": "read_only"}),
        ({"kv_transfer_params": {"kvtrie": "measure"}, "vllm_xargs": {"kvtrie": "read_only"}}, {"kvtrie": "off"}),
        ({"sampling_params": {"extra_args": {"kvtrie": "off"}}}, {"kvtrie": "off"}),
        ({"sampling_params": {"extra_args": {"kv_transfer_params": {"kvtrie": "off"}}}}, {"kvtrie": "off"}),
    ],
)
def test_an_opt_out_skips_the_prefill_and_is_refused_where_vllm_would_drop_it(
    proxy, prefill, decoders, fields, opt_out
):
    with pytest.raises(openai.BadRequestError, match="use_beam_search cannot be combined"):
        proxy.complete(extra_body=fields | {"use_beam_search": True})
    for path in GENERATING_ROUTES:
        with proxy.counting("prefills", "skipped"):
            assert proxy.post(path, fields)[0] == 200
    assert not prefill.seen
    assert [seen.body["kv_transfer_params"] for seen in seen_by(decoders)] == [opt_out] * len(GENERATING_ROUTES)


@pytest.mark.parametrize(
    ("path", "prompt", "output", "one_token"),
    [
        ("/v1/messages", {"messages": MESSAGES}, {"max_tokens": 9, "min_tokens": 2}, {"max_tokens": 1}),
        (
            "/v1/responses",
            {"input": "a", "truncation": "disabled", "request_id": "own"},
            {"max_output_tokens": 9, "background": True},
            {"max_output_tokens": 1, "background": False, "store": False},
        ),
        (
            "/inference/v1/generate",
            {"token_ids": [1, 2]},
            {"sampling_params": {"seed": 3, "max_tokens": 9, "min_tokens": 2, "n": 2}},
            {"sampling_params": {"seed": 3, "max_tokens": 1}},
        ),
    ],
)
def test_each_routes_prefill_makes_one_token_in_the_clients_trace(
    proxy, prefill, decoders, path, prompt, output, one_token
):
    trace = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "tracestate": "a=b"}
    assert proxy.post(path, prompt | output, trace)[0] == 200
    (first,), (second,) = prefill.seen, seen_by(decoders)
    assert first.body.pop("kv_transfer_params")["do_remote_decode"]
    assert (first.path, first.body) == (path, prompt | one_token | {"stream": False})
    assert (second.path, second.body) == (path, prompt | output | {"kv_transfer_params": HAND_OFF})
    assert trace.items() <= first.headers.items() & second.headers.items()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"previous_response_id": "resp_1"}),
        ("/v1/responses", {"truncation": "auto"}),
        ("/inference/v1/generate", {"sampling_params": {"prompt_logprobs": 0}}),
        ("/inference/v1/generate", {"sampling_params": {"skip_reading_prefix_cache": True}}),
    ],
)
def test_other_routes_have_requests_that_skip_the_prefill_too(proxy, prefill, path, body):
    assert proxy.post(path, body)[0] == 200
    assert not prefill.seen


def test_fields_of_the_wrong_type_are_left_to_the_server(proxy):
    names = "messages input system prompt token_ids session_id sampling_params vllm_xargs previous_response_id"
    for value in (7, "", [[]], [{"role": [], "content": [{"text": 1}, None]}, 2], {"extra_args": 1}, "\ud800"):
        for path in ("/v1/responses", "/inference/v1/generate"):
            assert {proxy.post(path, {name: value})[0] for name in names.split()} == {200}


def test_no_depth_of_nesting_is_an_internal_error(proxy, engines):
    all_answer(engines, with_status(400))
    for depth in range(960, 1000):
        text = proxy.fetch("/v1/completions", '{"session_id": %s}' % ("[" * depth + "]" * depth))[1]
        assert "kvtrie proxy" in text or "as the engine put it" in text


def test_a_server_answers_a_preflight_and_a_page_can_read_the_proxys_errors(engines, prefill, decoders):
    asked = {"Origin": "http://page", "Access-Control-Request-Method": "POST"}
    with started(engines, "--api-key", "secret") as proxy:
        for path in (*GENERATING_ROUTES, "/v1/models", "/v1/responses/resp_1/cancel"):
            status, _, headers = proxy.fetch(path, b"{}", asked, "OPTIONS")
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, "http://page")
        assert proxy.fetch("/reset_prefix_cache", None, asked, "OPTIONS")[0] == 404
        status, text, headers = proxy.fetch("/v1/messages", "{}", asked)
        assert (status, headers["Access-Control-Allow-Origin"], json.loads(text)["type"]) == (401, "*", "error")
    assert not prefill.seen
    assert [seen.body for seen in seen_by(decoders)] == [None] * 7


def test_the_key_is_checked_before_the_body_is_read(engines, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    with started(engines) as proxy:
        for authorization in (None, "Bearer wrong", "Bearer ", "Basic secret", "secret", "Bearer \xe9"):
            headers = {"Authorization": authorization} if authorization else {}
            for path in ("/v1/completions", "/tokenize"):
                # The body never comes, so a proxy that read it would not answer.
                status, text, replied = proxy.fetch(path, b"", headers | {"Content-Length": "1000"})
                assert (status, replied["WWW-Authenticate"]) == (401, "Bearer")
                assert "API key" in json.loads(text)["error"]["message"]
            assert proxy.fetch("/v1/models", None, headers)[0] == 401
        assert not seen_by(engines)
        assert [proxy.fetch(path)[0] for path in ("/health", "/metrics")] == [200, 200]
        assert proxy.complete().choices[0].text == TEXT
        assert [seen.headers["authorization"] for seen in seen_by(engines)] == ["Bearer secret"] * 2


def test_the_keys_of_the_flag_replace_that_of_the_variable(engines, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "unused")
    with started(engines, "--api-key", "old", "new") as proxy:
        replies = [
            proxy.fetch("/v1/models", None, {"Authorization": f"bearer {key}"}) for key in ("old", "new", "unused")
        ]
        assert [status for status, *_ in replies] == [200, 200, 401]


def test_only_end_to_end_headers_cross(proxy, prefill, decoders):
    all_answer(decoders, with_status(429, headers={"Retry-After": "3", "Keep-Alive": "timeout=5"}))
    kept = {"authorization": "Bearer k", "x-request-id": "r1", "traceparent": "t"}
    dropped = {"connection": "X-Hop", "x-hop": "1", "te": "trailers", "proxy-authorization": "p"}
    dropped["content-encoding"] = "gzip"
    _, _, headers = proxy.fetch("/v1/completions?a=b%20c", gzip.compress(b'{"prompt": "a"}'), kept | dropped)
    assert (headers["Retry-After"], headers["X-Request-Id"], headers["Keep-Alive"]) == ("3", "r1", None)
    (first,), (second,) = prefill.seen, seen_by(decoders)
    for seen in (first, second):
        assert (seen.path, seen.body["prompt"]) == ("/v1/completions?a=b%20c", "a")
        assert kept.items() <= seen.headers.items()
        assert not dropped.keys() & seen.headers.keys()


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (with_status(500), "failed"),
        (with_status(404), "refused"),
        (with_status(200), "failed"),  # As an engine with no connector.
        (answer_in_html, "failed"),
        (dying_after(b"{"), "failed"),
    ],
)
def test_decode_serves_alone_if_prefill_fails(proxy, prefill, decoders, answer, outcome):
    prefill.answer = answer
    with proxy.counting("prefills", outcome):
        assert proxy.complete().choices[0].text == TEXT
    assert [seen.body for seen in seen_by(decoders)] == [{"model": "m", "prompt": "hello"}]


def test_servers_that_hang_are_given_up(engines, prefill, decoders):
    all_answer(engines, hang)
    with started(engines, "--prefill-timeout", "0.1", "--decode-timeout", "0.1") as proxy:
        with proxy.counting("prefills", "timeout"):
            assert proxy.fetch("/v1/completions", "{}")[0] == 504
        wait_until(lambda: [seen.cancelled for seen in seen_by(engines)] == [True] * 3)
    assert [seen.body for seen in seen_by(decoders)] == [{}, {}]


def test_health_checks_take_servers_out_and_bring_them_back(proxy, prefill, decoders):
    prefill.health = decoders[0].health = 503
    wait_until(lambda: proxy.healthy() == [0, 1])
    for _ in range(2):
        with proxy.counting("prefills", "no_server"):
            assert proxy.complete().choices[0].text == TEXT
    assert [len(engine.seen) for engine in (prefill, *decoders)] == [0, 0, 2]
    assert proxy.fetch("/health")[0] == 200
    assert proxy.metric(f'server_healthy{{role="prefill",url="{prefill.url}"}}') == 0

    prefill.health, decoders[1].health = 200, 503
    wait_until(lambda: proxy.healthy() == [1, 0])
    assert proxy.fetch("/health")[0] == 503
    with pytest.raises(openai.InternalServerError, match="no decode server is healthy"):
        proxy.complete()
    assert not prefill.seen


def test_a_server_that_refuses_connections_is_out_before_its_next_check(engines):
    with started(engines, "--health-interval", "1000") as proxy, ExitStack() as stopped:
        for engine in engines[:2]:
            engine.stop()
            stopped.callback(engine.start)
        assert proxy.complete().choices[0].text == TEXT
        assert proxy.healthy() == [0, 1]


@pytest.mark.parametrize("answer", [with_status(500), dying_after(b"")])
def test_another_decoder_takes_over_before_the_first_byte(proxy, decoders, answer):
    decoders[0].answer = answer
    before = proxy.metric("retries_total")
    for _ in range(2):
        assert [chunk.choices[0].text for chunk in proxy.complete(stream=True)] == PIECES
    assert proxy.metric("retries_total") - before == len(decoders[0].seen) > 0
    assert [seen.body["kv_transfer_params"] for seen in decoders[1].seen] == [HAND_OFF] * 2


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (401, 1), (500, 2)])
def test_an_engines_error_reaches_the_client_as_it_is(proxy, engines, decoders, status, attempts):
    all_answer(engines, with_status(status))
    with pytest.raises(openai.APIStatusError) as caught:
        proxy.complete(stream=True)
    assert (caught.value.status_code, caught.value.body) == (status, {"message": "as the engine put it"})
    assert len(seen_by(decoders)) == attempts


def test_a_stream_that_breaks_off_is_an_error_and_is_not_repeated(proxy, decoders):
    all_answer(decoders, dying_after(event("one")))
    with proxy.counting("requests", "broken"), pytest.raises(http.client.IncompleteRead) as caught:
        proxy.fetch("/v1/completions", '{"stream": true}')
    assert caught.value.partial == event("one")
    assert len(seen_by(decoders)) == 1


@pytest.mark.parametrize("stage", ["prefill", "decode", "stream"])
def test_a_client_that_leaves_cancels_its_request(proxy, prefill, decoders, stage):
    busy = [prefill] if stage == "prefill" else decoders
    all_answer(busy, held_until(threading.Event()) if stage == "stream" else hang)
    with proxy.counting("requests", "cancelled"):
        with proxy.send("/v1/completions", "{}") as connection:
            wait_until(lambda: seen_by(busy))
            if stage == "stream":
                assert connection.getresponse().readline().startswith(b"data: ")
        wait_until(lambda: seen_by(busy)[0].cancelled)
    assert len(seen_by(decoders)) == (stage != "prefill")
    assert re.findall(r"open_requests{.*} (\S+)", proxy.fetch("/metrics")[1]) == ["0.0"] * 3


@pytest.mark.parametrize(
    ("pieces", "outcome"),
    [
        ([b"data: {}\n\ndata: [DO", b"NE]\n\n"], "2xx"),
        ([b"event: message_stop\ndata: {}\n\n"], "2xx"),
        ([b"event: response.completed\ndata: " + b"1" * 99, b"\n\n"], "2xx"),
        ([b"event: response.incomplete\ndata: {}\n\n"], "2xx"),
        ([event("\ndata: [DONE]\n")], "cancelled"),
    ],
)
def test_a_client_that_leaves_at_the_last_event_has_not_cancelled(proxy, decoders, pieces, outcome):
    async def never_ending(request, body):
        response = await open_stream(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0.02)
        await hang(request, body)

    all_answer(decoders, never_ending)
    with proxy.counting("requests", outcome):
        with proxy.send("/v1/completions", "{}") as connection, connection.getresponse() as reply:
            assert reply.read(sum(map(len, pieces))) == b"".join(pieces)
        wait_until(lambda: seen_by(decoders)[0].cancelled)


def test_a_slow_client_holds_the_engine_back(proxy, decoders):
    piece, pieces, written = bytes(1 << 20), 96, []

    async def flood(request, body):
        response = await open_stream(request)
        for _ in range(pieces):
            await response.write(piece)
            written.append(time.monotonic())
        return response

    all_answer(decoders, flood)
    with proxy.send("/v1/completions", "{}") as connection:
        reply = connection.getresponse()
        wait_until(lambda: written and time.monotonic() - written[-1] > 0.2)
        assert len(written) < pieces
        assert sum(map(len, iter(lambda: reply.read(len(piece)), b""))) == pieces * len(piece)


def test_the_least_busy_decoder_is_chosen_and_equals_take_turns(proxy, decoders):
    for _ in range(4):
        proxy.complete()
    assert [len(decoder.seen) for decoder in decoders] == [2, 2]
    all_answer(decoders, held_until(threading.Event()))
    with proxy.complete(stream=True):
        all_answer(decoders, answer_well)
        for _ in range(3):
            proxy.complete()
    assert sorted(len(decoder.seen) for decoder in decoders) == [3, 5]


def test_more_requests_than_a_default_connection_pool_run_at_once(proxy, decoders):
    all_answer(decoders, hang)
    with ExitStack() as clients:
        for _ in range(110):
            clients.enter_context(proxy.send("/tokenize", "{}"))
        wait_until(lambda: len(seen_by(decoders)) == 110)
    wait_until(lambda: all(seen.cancelled for seen in seen_by(decoders)))


def test_other_routes_go_to_decode_but_not_those_that_change_a_server(proxy, prefill, decoders):
    assert [model.id for model in proxy.client.models.list()] == ["m"]
    assert proxy.fetch("/tokenize", "{}")[0] == 200
    for path in ("/reset_prefix_cache", "/v1/load_lora_adapter", "/completions", "/v1/responses/../cancel"):
        status, text, _ = proxy.fetch(path, "{}")
        assert (status, f"{path} is not served" in json.loads(text)["error"]["message"]) == (404, True)
    status, _, headers = proxy.fetch("/v1/completions")
    assert (status, headers["Allow"]) == (405, "POST")
    assert sorted(seen.path for seen in seen_by([prefill, *decoders])) == ["/tokenize", "/v1/models"]


def test_a_bad_body_is_refused_with_its_cause(proxy, engines):
    for body, expected, cause in [
        (b"", 400, "not JSON"),
        (b'{"prompt": "a",}', 400, "line 1 column"),
        (b'{"prompt": "\xe9"}', 400, "utf-8"),
        (b"[" * 100_000, 400, "not JSON"),
        (b'{"temperature": NaN}', 400, "NaN is not a finite number"),
        (b'{"temperature": 1e999}', 400, "1e999 is not a finite number"),
        (b'["a"]', 400, "must be a JSON object"),
        (b'{"kv_transfer_params": "off"}', 400, "kv_transfer_params must be an object"),
        (b'{"kv_transfer_params": {"kvtrie": false}}', 400, "kvtrie must be a string"),
        (b'{"kv_transfer_params": {"max_offload_tokens": "0"}}', 400, "max_offload_tokens must be a whole number"),
        (b'{"kv_transfer_params": {"max_offload_tokens": false}}', 400, "max_offload_tokens must be a whole number"),
        (b'{"kv_transfer_params": {"max_offload_tokens": -1}}', 400, "max_offload_tokens must be a whole number"),
        (b'{"kv_transfer_params": {"kvtrie": "readonly"}}', 400, """"read_only", "measure", not 'readonly'"""),
        (b'{"vllm_xargs": {"kvtrie": "no"}}', 400, "vllm_xargs.kvtrie must be"),
        (b'{"sampling_params": {"extra_args": {"kvtrie": ""}}}', 400, "sampling_params.extra_args.kvtrie must be"),
        (b'{"vllm_xargs": {"max_load_tokens": 1.5}}', 400, "max_load_tokens must be a whole number"),
        (json.dumps({"prompt": "a" * 2**21}), 413, "2,097,152 bytes (--max-body-mib)"),
    ]:
        status, text, _ = proxy.fetch("/v1/completions", body)
        assert (status, cause in json.loads(text)["error"]["message"]) == (expected, True), text
    assert not seen_by(engines)
    assert proxy.complete("é" * 2**18).choices[0].text == TEXT


def refuses_connections(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) != 0


def test_sigterm_lets_open_requests_finish(engines, prefill, decoders):
    released = threading.Event()

    async def slowly(request, body):
        while not released.is_set():
            await asyncio.sleep(0.005)
        return await answer_well(request, body)

    all_answer(decoders, held_until(released))
    with started(engines) as proxy, ThreadPoolExecutor() as pool:
        streaming = proxy.complete(stream=True)
        prefill.answer = slowly
        prefilling = pool.submit(proxy.complete, stream=True)
        wait_until(lambda: len(prefill.seen) == 2)
        proxy.process.terminate()
        wait_until(lambda: refuses_connections(proxy.address))
        released.set()
        for stream in (streaming, prefilling.result()):
            assert [chunk.choices[0].text for chunk in stream] == PIECES
        assert proxy.process.wait(10) == 0


def test_a_stop_waits_only_so_long(engines, decoders):
    all_answer(decoders, held_until(threading.Event()))
    with started(engines, "--stop-timeout", "0.1") as proxy, proxy.send("/v1/completions", "{}") as connection:
        reply = connection.getresponse()
        proxy.process.terminate()
        assert proxy.process.wait(10) == 0
        with pytest.raises(http.client.IncompleteRead):
            reply.read()


def test_bad_flags_are_refused_with_their_cause(prefill, monkeypatch, capsys):
    for flags, cause in [
        (["--decode", "localhost:8000"], "'localhost:8000' is not a server's URL, such as http://"),
        (["--decode", f"{prefill.url},"], "'' is not a server's URL"),
        (["--prefill", "http://127.0.0.1:99999"], "is not a server's URL"),
        (["--prefill", "http://me:secret@127.0.0.1"], "must not hold a user name"),
        (["--decode", "dns+decode:8000"], "is not a server's URL"),
        (["--decode", "dns+http://a..b"], "is not a server's URL"),
        (["--tls-cert", __file__], "--tls-cert and --tls-key need each other"),
        (["--tls-cert", __file__, "--tls-key", __file__], "must be a PEM certificate and its unencrypted key"),
        (["--server-ca", f"{__file__}.pem"], "is no readable PEM certificate: No such file"),
        (["--listen", "8080"], "'8080' is not HOST:PORT"),
        (["--listen", "127.0.0.1:65536"], "is not HOST:PORT"),
        (["--listen", prefill.url.replace("http://127.0.0.1", "0.0.0.0")], "would let in anyone"),
        (["--api-key", ""], "is empty"),
        (["--api-key", "key\n"], "a newline at an end"),
        (["--api-key", "key", "--allow-anonymous"], "cannot be combined"),
        (["--prefill-timeout", "0"], "'0' is not a number above zero"),
        (["--max-body-mib", "nan"], "is not a number above zero"),
        (["--listen", prefill.url.removeprefix("http://")], "cannot listen on 127.0.0.1"),
    ]:
        monkeypatch.setattr(sys, "argv", ["kvtrie", "proxy", "--prefill", prefill.url, "--decode", prefill.url, *flags])
        with pytest.raises(SystemExit) as caught:
            main()
        assert cause in capsys.readouterr().err + str(caught.value.code)
