"""Dynamo's own front end, prefill worker and decode worker, with a real model and no NIXL."""

import json
import socket
import sys
import time
from contextlib import ExitStack, suppress

import openai
from engine_support import connector
from huggingface_hub import snapshot_download
from servers import NAME, Server

from kvtrie.node_process import NodeProcess

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def low_addresses():
    """Dynamo takes no system port past 32767, and the kernel gives out only such ones."""
    for port in range(20000, 32768):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield f"127.0.0.1:{port}"


def worker(model, node, mode, role, address):
    command = ["env", f"DYN_SYSTEM_PORT={address.split(':')[1]}", sys.executable, "-m", "dynamo.vllm"]
    command += ["--model", model, "--served-model-name", NAME, "--disaggregation-mode", mode]
    command += ["--kv-transfer-config", json.dumps(connector(node.address, role))]
    command += ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", str(256 << 20)]
    return Server([*command, "--max-num-seqs", "8", "--max-model-len", "512", "--no-enable-prefix-caching"], address)


def test_dynamos_decode_worker_loads_what_its_prefill_worker_stores(tmp_path, monkeypatch):
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    # With these it needs neither etcd nor NATS, and stays on loopback.
    planes = {"DISCOVERY_BACKEND": "file", "FILE_KV": str(tmp_path), "REQUEST_PLANE": "tcp", "EVENT_PLANE": "zmq"}
    hosts = {
        f"{part}_HOST": "127.0.0.1" for part in ("HTTP", "SYSTEM", "TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE")
    }
    for name, value in (planes | hosts).items():
        monkeypatch.setenv(f"DYN_{name}", value)
    addresses = low_addresses()
    address = next(addresses)
    with ExitStack() as stack:
        node = stack.enter_context(NodeProcess())
        prefill = stack.enter_context(worker(model, node, "prefill", "kv_producer", next(addresses)))
        decode = stack.enter_context(worker(model, node, "decode", "kv_consumer", next(addresses)))
        command = [sys.executable, "-m", "dynamo.frontend", "--http-port", address.split(":")[1]]
        front = stack.enter_context(Server(command, address))
        for server in (prefill, decode, front):
            server.ready()

        def ask(number, **more):
            messages = [{"role": "user", "content": f"Question {number}. What is the capital of France?"}]
            create = front.client.chat.completions.create
            return create(model=NAME, messages=messages, max_tokens=12, temperature=0, **more)

        # The front end hears of each worker a moment after that is ready.
        for attempt in range(1, 100):
            try:
                if ask(attempt) and prefill.count("prompt_tokens"):
                    break
            except (openai.NotFoundError, openai.InternalServerError):
                time.sleep(0.5)

        def counts():
            return [decode.count("kvtrie_loaded_tokens"), decode.count("prompt_tokens_by_source", "local_compute")]

        before, answer = counts(), ask(0)
        assert "Paris" in answer.choices[0].message.content
        assert counts() == [before[0] + answer.usage.prompt_tokens - 1, before[1] + 1]
        before, answer = counts(), ask(0, extra_body={"vllm_xargs": {"kvtrie": "off"}})
        assert counts() == [before[0], before[1] + answer.usage.prompt_tokens]
