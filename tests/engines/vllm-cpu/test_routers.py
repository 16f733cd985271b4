"""A prefill and a decode server with a real model, behind `kvtrie proxy` and behind vllm-router."""

import itertools
import json
import sys
import urllib.request
from contextlib import ExitStack, contextmanager

import anthropic
import openai
import pytest
from engine_support import connector
from huggingface_hub import snapshot_download
from servers import NAME, Server

from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = "http://127.0.0.1:3000"
_NUMBERS = itertools.count(1)


def question():
    """One that no server has seen."""
    return f"Question {next(_NUMBERS)}. What is the capital of France?"


def chat():
    return [{"role": "user", "content": question()}]


def fetch(url, body=None, **more):
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"} | more.pop("headers", {})
    with urllib.request.urlopen(urllib.request.Request(url, data, headers, **more)) as reply:
        return reply.read().decode(), reply.headers


class Pair:
    def __init__(self, stack, model):
        self.node = stack.enter_context(NodeProcess())
        flags = "--max-model-len", "512", "--enable-scale-out", "--allowed-origins", json.dumps([PAGE])
        self.prefill, self.decode = (
            stack.enter_context(Server.vllm(model, connector(self.node.address, role), *flags))
            for role in ("kv_producer", "kv_consumer")
        )
        self.prefill.ready()
        self.decode.ready()

    def proxy(self):
        (address,) = free_addresses(1)
        pools = "--prefill", self.prefill.url, "--decode", self.decode.url
        return Server([PROGRAM, "proxy", "--listen", address, *pools, "--trial-interval", "0.1"], address)

    @contextmanager
    def handing_off(self):
        """Decode must compute the prompt's last token, and no other."""

        def counts():
            computed = self.decode.count("prompt_tokens_by_source", 'source="local_compute"')
            return computed, self.prefill.count("generation_tokens")

        before = counts()
        yield
        assert counts() == (before[0] + 1, before[1] + 1)


@pytest.fixture(scope="module")
def pair():
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
        yield Pair(stack, model)


@pytest.fixture(scope="module")
def proxy(pair):
    with pair.proxy() as server:
        yield server.ready()


def test_messages_are_handed_off(pair, proxy):
    client = anthropic.Anthropic(base_url=proxy.url, auth_token="none", max_retries=0)
    options = {"model": NAME, "system": "Answer briefly.", "max_tokens": 12, "extra_body": {"temperature": 0}}
    with pair.handing_off():
        assert "Paris" in client.messages.create(messages=chat(), **options).content[0].text
    with pair.handing_off(), client.messages.stream(messages=chat(), **options) as stream:
        assert "Paris" in stream.get_final_text()


def test_responses_are_handed_off_and_another_proxy_finds_them(pair, proxy):
    options = {"model": NAME, "max_output_tokens": 12, "temperature": 0}
    with pair.handing_off():
        first = proxy.client.responses.create(input=question(), **options)
    assert "Paris" in first.output_text
    with pair.handing_off():
        *_, last = proxy.client.responses.create(input=question(), stream=True, **options)
    with pair.proxy() as other:
        responses = other.ready().client.responses
        assert responses.retrieve(first.id).output_text == first.output_text
        assert "Paris" in responses.retrieve(last.response.id).output_text
        second = responses.create(input="And of Spain?", previous_response_id=first.id, **options)
        assert second.usage.input_tokens > first.usage.total_tokens
        long = {"max_output_tokens": 400, "extra_body": {"ignore_eos": True}}
        queued = proxy.client.responses.create(model=NAME, input=question(), background=True, **long)
        assert responses.cancel(queued.id).status == "cancelled"
        with pytest.raises(openai.NotFoundError):
            responses.retrieve("resp_none")
    with pytest.raises(openai.NotFoundError):
        pair.prefill.client.responses.retrieve(first.id)


def test_tokens_are_handed_off(pair, proxy):
    def generate(server, tokens, **more):
        sampling = {"max_tokens": 6, "min_tokens": 6, "temperature": 0, "extra_args": more}
        text, _ = fetch(f"{server.url}/inference/v1/generate", {"token_ids": tokens, "sampling_params": sampling})
        return json.loads(text)["choices"][0]["token_ids"]

    tokens = json.loads(fetch(f"{proxy.url}/tokenize", {"messages": chat()})[0])["tokens"]
    with pair.handing_off():
        handed = generate(proxy, tokens)
    before = pair.prefill.count("prompt_tokens"), pair.decode.count("kvtrie_loaded_tokens")
    assert generate(proxy, tokens, kvtrie="off") == handed
    assert (pair.prefill.count("prompt_tokens"), pair.decode.count("kvtrie_loaded_tokens")) == before


def test_a_preflight_gets_the_servers_answer(proxy):
    asked = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    asked["Access-Control-Request-Headers"] = "authorization"
    _, headers = fetch(f"{proxy.url}/v1/messages", method="OPTIONS", headers=asked)
    assert (headers["Access-Control-Allow-Origin"], headers["Access-Control-Allow-Headers"]) == (PAGE, "authorization")


def test_vllm_router_hands_off_and_passes_an_opt_out_on(pair):
    address, metrics = free_addresses(2)
    command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation", "--kv-connector", "nixl"]
    command += ["--prefill", pair.prefill.url, "--decode", pair.decode.url, "--host", "127.0.0.1"]
    command += ["--port", address.split(":")[1], "--prometheus-port", metrics.split(":")[1]]
    with Server(command, address) as router:
        create = router.ready().client.chat.completions.create
        options = {"model": NAME, "max_tokens": 12, "temperature": 0}
        with pair.handing_off():
            assert "Paris" in create(messages=chat(), **options).choices[0].message.content
        with pair.handing_off():
            chunks = create(messages=chat(), stream=True, **options)
            assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        with pair.handing_off():
            router.complete(question(), 4)
        before = pair.prefill.count("kvtrie_saves"), pair.decode.count("kvtrie_loaded_tokens")
        create(messages=chat(), extra_body={"vllm_xargs": {"kvtrie": "off"}}, **options)
        assert (pair.prefill.count("kvtrie_saves"), pair.decode.count("kvtrie_loaded_tokens")) == before


def test_prefills_stop_while_every_node_is_dead(pair, proxy):
    def complete_until(is_paused):
        for _ in range(100):
            assert proxy.complete(question(), 2).usage.completion_tokens == 2
            if ("paused" in (state := json.loads(fetch(f"{proxy.url}/health")[0])["prefill"])) == is_paused:
                return
        pytest.fail(f"the state is still {state}")

    pair.node.process.kill()
    pair.node.process.wait()
    complete_until(is_paused=True)
    with NodeProcess(listen=pair.node.address):
        complete_until(is_paused=False)
        # The decode server may take longer to connect again.
        before = pair.decode.count("kvtrie_loaded_tokens")
        assert any(
            proxy.complete(question(), 2) and pair.decode.count("kvtrie_loaded_tokens") > before for _ in range(100)
        )
