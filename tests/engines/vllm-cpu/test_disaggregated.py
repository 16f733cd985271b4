"""Two vLLM servers with a real model behind `kvtrie proxy`, over three nodes, for the official client."""

import json
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from engine_process import Engine
from engine_support import cluster, connector
from huggingface_hub import snapshot_download
from servers import NAME, Server
from transformers import AutoTokenizer

from kvtrie.node_process import PROGRAM, NodeProcess

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[3] / "LICENSE"
RAW_BYTES_OF_TOKEN = 30 * 3 * 128 * 4


@pytest.fixture(scope="module")
def model():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def tokens(model):
    return AutoTokenizer.from_pretrained(model)(" ".join(TEXT.read_text().split())).input_ids


@contextmanager
def pair(model, **settings):
    with ExitStack() as stack:
        nodes = stack.enter_context(cluster())
        flags = "--max-model-len", "2048", "--enable-prefix-caching"
        prefill = stack.enter_context(
            Server.vllm(model, connector(nodes[0].address, "kv_producer", **settings), *flags)
        )
        decode = stack.enter_context(Server.vllm(model, connector(nodes[1].address, "kv_consumer", **settings), *flags))
        yield nodes, prefill, decode, stack.enter_context(Server.proxy(prefill.ready(), decode.ready())).ready()


class TestExact:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, model):
        with pair(model) as started:
            yield started

    def test_the_answer_is_that_of_one_server_with_a_hit_of_the_same_length(self, servers, tokens):
        _, prefill, decode, proxy = servers
        prompt = tokens[:513]
        answer = proxy.complete(prompt, 24, logprobs=0)
        assert decode.count("kvtrie_loaded_tokens") == 512
        assert decode.count("prompt_tokens_by_source", 'source="local_compute"') == 1
        alone = prefill.complete(prompt, 24, "off", logprobs=0)
        assert alone.usage.prompt_tokens_details.cached_tokens == 512
        assert answer.choices[0].text == alone.choices[0].text
        assert answer.choices[0].logprobs.token_logprobs == alone.choices[0].logprobs.token_logprobs

    def test_a_chat_streams_and_decode_computes_one_token_of_it(self, servers):
        _, _, decode, proxy = servers
        before = decode.count("kvtrie_loaded_tokens")
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, "max_tokens": 12}
        *chunks, last = proxy.client.chat.completions.create(model=NAME, messages=messages, **options)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert decode.count("kvtrie_loaded_tokens") - before == last.usage.prompt_tokens - 1

    def test_killing_every_node_fails_no_request(self, servers, tokens):
        nodes, _, decode, proxy = servers
        prompts = [tokens[600 + 20 * number :][:150] for number in range(10)]
        loads = decode.count("kvtrie_loads")

        def kill_after_a_load():
            while decode.count("kvtrie_loads") == loads:
                time.sleep(0.01)
            for node in nodes:
                node.process.kill()

        killer = threading.Thread(target=kill_after_a_load, daemon=True)
        killer.start()
        with ThreadPoolExecutor(3) as clients:
            answers = list(clients.map(lambda prompt: proxy.complete(prompt, 4), prompts))
        assert not killer.is_alive()
        assert 0 < decode.count("kvtrie_loads") - loads < len(prompts)
        expected = [decode.complete(prompt, 4, "off").choices[0].text for prompt in prompts]
        assert [answer.choices[0].text for answer in answers] == expected


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return tmp_path_factory.mktemp("profile") / "model.kvprofile"


def calibrate(model, profile, *flags):
    text = profile.with_name("text.txt")
    text.write_text("\n\n".join(page.read_text() for page in sorted((TEXT.parent / "docs").glob("*.md"))))
    command = [PROGRAM, "calibrate", model, "--output", profile, "--text", text, "--max-tokens", "14000", *flags]
    subprocess.run(command, check=True)


def test_running_servers_go_from_exact_to_high_by_one_command(model, tokens, profile, tmp_path):
    with pair(model, quality="high") as (nodes, prefill, decode, proxy):

        def ratio_of_a_hand_off(first):
            before = [decode.count(f"kvtrie_loaded_{unit}") for unit in ("tokens", "bytes")]
            proxy.complete(tokens[first : first + 800], 2)
            assert decode.count("kvtrie_loaded_tokens") - before[0] == 736
            return 799 * RAW_BYTES_OF_TOKEN / (decode.count("kvtrie_loaded_bytes") - before[1])

        assert ratio_of_a_hand_off(0) < 2
        calibrate(model, profile, "--publish", nodes[2].address)
        # With keys in the wrong order, the guard would send them exactly.
        ratio = next(ratio for ratio in map(ratio_of_a_hand_off, range(1, 20)) if ratio > 15)

        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chat = proxy.client.chat.completions.create(model=NAME, messages=messages, temperature=0, max_tokens=12)
        assert "Paris" in chat.choices[0].message.content

        text = shutil.copy(TEXT, tmp_path / "scored.txt")
        evaluate = [PROGRAM, "evaluate", NAME, "--endpoint", prefill.url, "--text", text, "--documents", "2"]
        scored = subprocess.run([*evaluate, "--max-kl", "0.03", "--json", tmp_path / "score.json"])
        print(f"{ratio:.1f}x smaller than float32", json.loads((tmp_path / "score.json").read_text()), file=sys.stderr)
        assert scored.returncode == 0


def test_ranks_with_one_kv_head_each_store_by_predictive(model, tokens, profile):
    """The prompt repeats itself, so its next tokens are copied from KV that lies 500 tokens back."""
    if not profile.exists():
        calibrate(model, profile)
    options, text = {"quality": "high", "profile": str(profile)}, tokens[100:600] + tokens[100:400]
    with NodeProcess() as node:
        with Engine(model, connector(node.address, **options), tensor_parallel_size=3) as ranks:
            handed = ranks.generate(text, {"do_remote_decode": True}, new_tokens=1).params
        with Engine(model, connector(node.address, **options), disable_log_stats=False, max_model_len=1024) as single:
            hit, local = single.generate(text, handed), single.generate(text, "off")
            assert hit.loaded == 736
            assert 799 * RAW_BYTES_OF_TOKEN / single.counters()["kvtrie_loaded_bytes"] > 15
            assert hit.tokens == local.tokens == tokens[400:408]
