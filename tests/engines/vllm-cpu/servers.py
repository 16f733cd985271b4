"""vLLM's OpenAI server and `kvtrie proxy`, as processes on loopback."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import engine_support
import openai

from kvtrie.node_process import PROGRAM, free_addresses

NAME = "model"


class Server:
    """It starts in the background. `ready` waits for it."""

    def __init__(self, command, address):
        self.url = f"http://{address}"
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | engine_support.ENVIRONMENT | {"TORCHDYNAMO_DISABLE": "1"}
        self._process = subprocess.Popen(command, stdout=self._log, stderr=subprocess.STDOUT, env=environment)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @classmethod
    def vllm(cls, model, connector=None, *flags):
        (address,) = free_addresses(1)
        # This build's `vllm serve` looks for a distribution of another name.
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--enforce-eager"]
        command += ["--host", "127.0.0.1", "--port", address.split(":")[1], "--served-model-name", NAME]
        command += ["--dtype", "float32", "--kv-cache-memory-bytes", str(256 << 20), "--max-num-seqs", "8"]
        command += ["--enable-prompt-tokens-details", "--no-enable-prefix-caching", *flags]
        return cls(command + (["--kv-transfer-config", json.dumps(connector)] if connector else []), address)

    @classmethod
    def proxy(cls, prefill, decode):
        (address,) = free_addresses(1)
        return cls([PROGRAM, "proxy", "--listen", address, "--prefill", prefill.url, "--decode", decode.url], address)

    def ready(self):
        while self._process.poll() is None:
            with suppress(OSError):
                urllib.request.urlopen(f"{self.url}/health").close()
                return self
            time.sleep(0.2)
        raise RuntimeError(self.log()[-6000:])

    def log(self):
        return Path(self._log.name).read_text()

    def count(self, name, label=""):
        with urllib.request.urlopen(f"{self.url}/metrics") as page:
            return sum(
                map(float, re.findall(rf"^vllm:{name}_total{{.*{label}.*}} (\S+)$", page.read().decode(), re.MULTILINE))
            )

    def complete(self, prompt, tokens=1, wish=None, **more):
        extra = {"ignore_eos": True} | ({"kv_transfer_params": {"kvtrie": wish}} if wish else {})
        return self.client.completions.create(
            model=NAME, prompt=prompt, max_tokens=tokens, temperature=0, extra_body=extra, **more
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()
        self._log.close()
