"""`kvtrie proxy` as a process in front of mock engines, and ways for those to answer."""

import asyncio
import http.client
import json
import re
import subprocess
import sys
from contextlib import closing, contextmanager

import openai
from aiohttp import web
from mock_engine import PIECES, event, open_stream
from support import series

# The proxy must run where neither of these can be imported.
LAUNCH = (
    "import sys; sys.modules['torch'] = sys.modules['kvtrie._native'] = None; import kvtrie.__main__ as m; m.main()"
)


class Proxy:
    def __init__(self, process):
        self.process = process
        while not (listening := re.search(r"listening on (\S+)", line := process.stderr.readline())):
            assert line, "the proxy ended"
        self.address = listening[1]
        self.client = openai.OpenAI(base_url=f"http://{self.address}/v1", api_key="secret", max_retries=0, timeout=30)

    def complete(self, prompt="hello", **more):
        return self.client.completions.create(model="m", prompt=prompt, **more)

    def send(self, path, body=None, headers=None, method=None):
        connection = http.client.HTTPConnection(self.address, timeout=30)
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        return closing(connection)

    def fetch(self, path, body=None, headers=None, method=None):
        with self.send(path, body, headers, method) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read().decode(), reply.headers

    def post(self, path, body, headers=None):
        status, text, _ = self.fetch(path, json.dumps(body), headers)
        return status, json.loads(text)

    def healthy(self):
        return [pool["healthy"] for pool in json.loads(self.fetch("/health")[1]).values()]

    def metric(self, name):
        return series(self.fetch("/metrics")[1], f"kvtrie_proxy_{name}")

    @contextmanager
    def counting(self, name, outcome):
        name = f'{name}_total{{outcome="{outcome}"}}'
        before = self.metric(name)
        yield
        assert self.metric(name) == before + 1


def started(engines, *flags):
    prefill, *decoders = engines
    return launched("--prefill", f"{prefill.url}/v1/", "--decode", ", ".join(each.url for each in decoders), *flags)


@contextmanager
def launched(*flags, prelude=""):
    command = [sys.executable, "-c", f"{prelude}\n{LAUNCH}", "proxy", "--listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            proxy = Proxy(process)
            with proxy.client:
                yield proxy
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


def seen_by(engines):
    return [seen for engine in engines for seen in engine.seen]


def all_answer(engines, answer):
    for engine in engines:
        engine.answer = answer


def with_status(status, **more):
    async def answer(request, body):
        return web.json_response({"error": {"message": "as the engine put it"}}, status=status, **more)

    return answer


def held_until(released):
    async def answer(request, body):
        response = await open_stream(request)
        await response.write(event(PIECES[0]))
        while not released.is_set():
            await asyncio.sleep(0.005)
        await response.write(b"".join(map(event, PIECES[1:])))
        return response

    return answer
