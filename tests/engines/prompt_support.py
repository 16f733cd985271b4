"""The commands that work on an engine's prompts, as a user runs them."""

import contextlib
import io
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

from kvtrie.__main__ import main
from kvtrie.node_process import PROGRAM
from kvtrie.prompts.servers import Model, UnknownModelError
from kvtrie.vllm.settings import ConnectorSettings

TOOLS = [
    {"function": {"parameters": {"type": "object", "properties": {"z": {}, "a": {}}}, "name": "w7"}, "type": "function"}
]

_CALL = {"id": "1", "type": "function", "function": {"name": "w7", "arguments": '{"z": 1,   "a": "é"}'}}
CHAT = {
    "tools": TOOLS,
    "chat_template_kwargs": {"tone": "dry"},
    "messages": [
        {"role": "system", "content": "Answer from the manual."},
        {"role": "user", "content": [{"type": "text", "text": "Which pump?"}, {"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "reasoning": "I should look.", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "The left one."},
        {"role": "developer", "content": "Give one sentence."},
        {"role": "user", "content": "And why?", "name": "Ann"},
    ],
}
TOOL_TEMPLATE = (
    "{{ tone }} {{ (tools or []) | tojson }}"
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.name }}\n"
    "{{ message.reasoning_content }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant' if add_generation_prompt }}"
)


def command(name, address, model, prompt, *flags):
    """Returns the output. `prompt` is a list of token ids, text, a list of messages or a request."""
    is_ids = isinstance(prompt, list) and all(isinstance(one, int) for one in prompt)
    flag = "--prompt" if isinstance(prompt, str) else "--tokens" if is_ids else "--messages"
    with tempfile.NamedTemporaryFile("w") as file, contextlib.redirect_stdout(io.StringIO()) as output:
        file.write(prompt if isinstance(prompt, str) else json.dumps(prompt))
        file.flush()
        with mock.patch.object(sys, "argv", ["kvtrie", name, address, model, flag, file.name, *map(str, flags)]):
            main()
    return output.getvalue()


def explain(address, model, prompt, *flags):
    return json.loads(command("explain", address, model, prompt, "--json", "--engine", "vllm", *flags))


def await_servers(address, name, count=1, **caller):
    """Until so many that differ have described themselves."""
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(UnknownModelError):
            if len(Model(ConnectorSettings(address=address, **caller), name).servers()) >= count:
                return
        assert time.monotonic() < deadline
        time.sleep(0.02)


def hints(*actions, message_id="m"):
    """An envelope of (type, payload)."""
    listed = [
        {"action_id": str(number), "action_type": kind, "action_version": "1.0", "payload": payload}
        for number, (kind, payload) in enumerate(actions)
    ]
    return {"protocol_version": "0.1", "message_id": message_id, "actions": listed}


class LookupProcess:
    """`kvtrie lookup`, by HTTP and gRPC."""

    def __init__(self, address, *flags, environment=None, context=None):
        self._log, self._context = tempfile.NamedTemporaryFile(), context  # noqa: SIM115
        words = [PROGRAM, "lookup", address, "--listen", "127.0.0.1:0", "--grpc-listen", "127.0.0.1:0", *flags]
        self._process = subprocess.Popen(words, stderr=self._log, env=environment)
        while len(found := dict(re.findall(r"listening for (\w+) on (\S+)\n", self.logged()))) < 2:
            assert self._process.poll() is None, self.logged()
            time.sleep(0.02)
        self.url, self.grpc_address = f"http{'s' if context else ''}://{found['HTTP']}", found["gRPC"]

    def logged(self):
        return Path(self._log.name).read_text()

    def post(self, body, **headers):
        """The status and the answer."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._context)
        try:
            response = urllib.request.build_opener(*handlers).open(
                urllib.request.Request(f"{self.url}/v1/lookup", data, headers)
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def ask(self, body):
        status, answer = self.post(body)
        assert status == 200, answer
        return answer

    def call(self, credentials=None, metadata=(), **fields):
        """By gRPC, with messages that protoc makes of the published file."""
        import grpc
        from google.protobuf import descriptor_pb2, message_factory

        with tempfile.NamedTemporaryFile() as file:
            folder = Path(__file__).parents[2] / "proto"
            subprocess.run(["protoc", "-I", folder, "-o", file.name, "kvtrie/v1/prompts.proto"], check=True)
            types = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(file.read()).file)
        request, response = (types[f"kvtrie.v1.LookupPrompt{kind}"] for kind in ("Request", "Response"))
        address, options = self.grpc_address, [("grpc.enable_http_proxy", 0)]
        with (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        ) as channel:
            method = "/kvtrie.v1.PromptService/LookupPrompt"
            stub = channel.unary_unary(method, request.SerializeToString, response.FromString)
            return stub(request(**fields), timeout=60, metadata=metadata)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._process.terminate()
        with self._log:
            assert self._process.wait() == 0 or failure, self.logged()
