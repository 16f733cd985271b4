"""A real SGLang server on a CPU, with kvtrie behind its HiCache."""

import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests
from launching import extra_config

from kvtrie.node_process import free_addresses

# Nothing may ask the Hub, or look for an address of this machine.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}
FLAGS = """
    --device cpu --attention-backend torch_native --grammar-backend none --disable-overlap-schedule --dtype float32
    --skip-server-warmup --skip-tokenizer-init --max-total-tokens 4096 --max-running-requests 4 --page-size 16
    --enable-hierarchical-cache --hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout page_first_direct
    --hicache-storage-backend dynamic --hicache-storage-prefetch-policy wait_complete
"""


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[float]
    cached: int
    loaded: int  # Of those, the tokens that came from the storage backend.
    details: dict


class Server:
    def __init__(self, address, admin_key):
        self._url = f"http://{address}"
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.headers["Authorization"] = f"Bearer {admin_key}"

    def post(self, path, **body):
        reply = self._session.post(self._url + path, json=body, timeout=600)
        assert reply.ok, reply.text
        return reply

    def is_up(self):
        with suppress(requests.ConnectionError):
            return self._session.get(f"{self._url}/model_info", timeout=60).ok
        return False

    def generate(self, tokens, new_tokens=8, **more):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        reply = self.post("/generate", input_ids=tokens, sampling_params=sampling, return_logprob=True, **more).json()
        details = reply["meta_info"]
        logprobs = [logprob for logprob, *_ in details["output_token_logprobs"]]
        loaded = (details.get("cached_tokens_details") or {}).get("storage", 0)
        return Answer(reply["output_ids"], logprobs, details["cached_tokens"], loaded, details)

    def flush(self):
        """SGLang first waits until it is idle, which includes its writes to the backend."""
        self.post("/flush_cache?timeout=120")


@contextmanager
def sglang_server(model, node, *flags, **settings):
    (address,), admin_key = free_addresses(1), secrets.token_hex()
    command = [sys.executable, Path(__file__).with_name("cpu_server.py"), "--model-path", model, *FLAGS.split(), *flags]
    command += ["--host", "127.0.0.1", "--port", address.split(":")[1], "--admin-api-key", admin_key]
    command += [
        "--hicache-storage-backend-extra-config",
        extra_config(node.address, settings, extra={"prefetch_threshold": 16}),
    ]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True) as process:
        try:
            server, deadline = Server(address, admin_key), time.monotonic() + 600
            while not server.is_up():
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
