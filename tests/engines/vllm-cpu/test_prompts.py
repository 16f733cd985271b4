"""`kvtrie lookup`, `explain` and `pin`, and hints, beside real servers that share one served name."""

import json
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from engine_support import cluster, connector, save_model
from huggingface_hub import snapshot_download
from prompt_support import CHAT, TOOL_TEMPLATE, LookupProcess, await_servers, command, explain, hints
from servers import NAME, Server
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())
FLAGS = "--max-model-len", "2048"


@pytest.fixture(scope="module")
def model():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def tokens(model):
    return AutoTokenizer.from_pretrained(model)(TEXT).input_ids


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "tools.jinja"
    path.write_text(TOOL_TEMPLATE)
    return path


@pytest.fixture(scope="module")
def address():
    with cluster() as nodes:
        yield nodes[0].address


@pytest.fixture(scope="module")
def server(model, address, template):
    flags = "--chat-template", str(template), "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    with Server.vllm(model, connector(address, "kv_producer"), *FLAGS, *flags) as started:
        started.ready()
        await_servers(address, NAME)
        yield started


@pytest.fixture(scope="module")
def service(address, server):
    with LookupProcess(address, "--tokenizer", server.url) as started:
        yield started


def send(server, body, **params):
    """The reply. With the wish `measure`, the machine's load has no say in what is loaded."""
    extra = {name: value for name, value in body.items() if name not in ("model", "prompt", "messages")}
    extra |= {"kv_transfer_params": params or {"kvtrie": "on"}}
    if "messages" in body:
        return server.client.chat.completions.create(
            model=NAME, messages=body["messages"], max_tokens=1, extra_body=extra
        )
    return server.client.completions.create(model=NAME, prompt=body["prompt"], max_tokens=1, extra_body=extra)


def loaded(server, body):
    return send(server, body, kvtrie="measure").kv_transfer_params["kvtrie_loaded_tokens"]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def store(server, service, body, **params):
    length = send(server, body, **params).usage.prompt_tokens
    until(lambda: max(one["cached_tokens"] for one in service.ask(body)["servers"]) >= length - 16)


def counts(server, *names):
    """vLLM passes counters on with a step."""
    send(server, of([5]))
    return [server.count(f"kvtrie_{name}") for name in names]


def of(prompt, **more):
    return {"model": NAME, "prompt": prompt} | more


def test_a_lookup_equals_what_the_server_then_loads(server, service, tokens):
    store(server, service, of(tokens[:700]))
    store(server, service, of(tokens[1000:1333]), do_remote_decode=True)
    until(lambda: service.ask(of(tokens[1000:1333]))["cached_tokens"] == 332)
    bodies = [of(tokens[:length]) for length in (900, 700, 513, 512, 140, 17, 16)]
    bodies += [of(tokens[1000:1333]), of(tokens[1000:1340]), of(tokens[1:300]), of(tokens[:700], cache_salt="s")]
    bodies.append(of(TEXT[:1000]))
    answers = [service.ask(body)["loadable_tokens"] for body in bodies]
    assert answers == [loaded(server, body) for body in bodies]
    assert answers[:-1] == [688, 688, 512, 496, 128, 16, 0, 332, 332, 0, 0]
    assert service.call(model=NAME, text=TEXT[:1000]).loadable_tokens == answers[-1] > 100
    assert send(server, of(tokens[:700])).usage.prompt_tokens_details.cached_tokens == 688


def test_a_chat_with_tools_has_the_servers_tokens_by_either_tokenizer(server, service, address, template):
    chat = CHAT | {"model": NAME, "cache_salt": "chat"}
    store(server, service, chat)
    answer = service.ask(chat)
    assert answer["loadable_tokens"] == loaded(server, chat) == (answer["prompt_tokens"] - 1) // 16 * 16
    said = explain(address, NAME, chat, "--chat-template", template)
    assert (said["cause"], said["prompt_tokens"]) == ("none", answer["prompt_tokens"])
    pinned = json.loads(command("pin", address, NAME, chat, "--tokenizer", server.url, "--json"))
    assert pinned["pinned_tokens"] >= answer["loadable_tokens"]
    assert command("unpin", address, NAME, chat, "--chat-template", template).startswith("No pin")


def test_hints_and_unknown_wishes_go_by_http(server, service, tokens):
    body = of(tokens[:300], cache_salt="hints")
    store(server, service, body, kv_hints=hints(("cpu.retain", {"lease_id": "chat"})))
    until(lambda: counts(server, "applied_hints") == [1])
    ending = {"kv_hints": json.dumps(hints(("cpu.invalidate", {"lease_id": "chat"}), ("cpu.pin", {})))}
    reply = send(server, of(tokens[:5], cache_salt="hints", vllm_xargs=ending | {"kvtrie": "readonly"}))
    wish, hint = reply.kv_transfer_params["kvtrie_warnings"]
    assert ("'readonly'" in wish, "'cpu.pin'" in hint) == (True, True)
    until(lambda: service.ask(body)["cached_tokens"] == 0)
    until(lambda: counts(server, "unknown_wishes", "ignored_hints") == [1, 1])


def test_explain_names_a_hit_a_miss_and_each_mismatch(server, service, address, model, tokens, tmp_path):
    text = TEXT[2000:4000]
    store(server, service, of(text))
    assert command("explain", address, NAME, text).startswith("none: ")
    said = command("explain", address, NAME, text[: (cut := text.index(" ", 1000))] + " Today is Friday." + text[cut:])
    assert (said.startswith("tokens: "), "Today" in said.partition("Parts in:")[2]) == (True, True)
    assert explain(address, NAME, text, "--salt", "other")["cause"] == "salt"

    with ExitStack() as stack:
        lossy = connector(address, "kv_consumer", quality="high", codec="turbo")
        other = save_model(tmp_path, vocab_size=49152), connector(address), "--dtype", "bfloat16", "--tokenizer", model
        lossy, other = (stack.enter_context(Server.vllm(*one, *FLAGS)) for one in ((model, lossy), other))
        lossy.ready()
        other.ready()
        await_servers(address, NAME, 3)
        said = explain(address, NAME, text)
        print(command("explain", address, NAME, text))
        assert (said["cause"], said["loadable_tokens"], loaded(lossy, of(text)), loaded(other, of(text))) == (
            "mismatch",
            0,
            0,
            0,
        )
        by_role = {one["roles"][0]: one for one in said["servers"]}
        assert by_role["kv_producer"]["cause"] == "none"
        assert "differ in quality (exact there, high here)" in by_role["kv_consumer"]["text"]
        assert "differ in weights (" in by_role["kv_both"]["text"]
        assert "dtype (float32 there, bfloat16 here)" in by_role["kv_both"]["text"]

        def lossy_servers(body):
            return next(one for one in service.ask(body)["servers"] if one["roles"] == ["kv_consumer"])

        send(lossy, of(tokens[:700]))
        until(lambda: lossy_servers(of(tokens[:700]))["cached_tokens"] == 688)
        bodies = [of(tokens[:length]) for length in (900, 700, 100, 40)]
        answers = [lossy_servers(body)["loadable_tokens"] for body in bodies]
        assert answers == [loaded(lossy, body) for body in bodies]
        assert answers[0] == 688 > answers[1] > 600
