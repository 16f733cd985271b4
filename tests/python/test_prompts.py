"""`kvtrie lookup`, `pin`, `unpin` and `explain` on the prompts of the connector for vLLM, against real nodes."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import urllib.request
from unittest.mock import Mock

import grpc
import pytest
from authority import Authority, flags_of
from connector_cases import HAND_OFF, _slow_model  # noqa: F401
from engine_support import cluster, prompt
from hint_cases import flood, loaded, small_node  # noqa: F401
from mini_vllm import MiniVllm
from promise_cases import LOSSY, save_adapter
from prompt_support import TOOLS, LookupProcess, await_servers, command, explain, hints
from support import WORDS, wait_until
from transformers import AutoTokenizer

from kvtrie import _native
from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses
from kvtrie.prompts import socket_owner
from kvtrie.prompts.servers import Model
from kvtrie.prompts.tokenizers import Tokenizers
from kvtrie.vllm import announcer
from kvtrie.vllm.kv_layout import Frontend
from kvtrie.vllm.settings import ConnectorSettings

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}w1 {{ message.content }} {% endfor %}{{ 'w2' if add_generation_prompt }}"
)


def words(count, seed=0):
    return " ".join(WORDS[token % len(WORDS)] for token in prompt(count, seed))


@pytest.fixture
def name(model_folder, tmp_path):
    """The served name, which is also the folder of the weights and the tokenizer."""
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@pytest.fixture
def start(name):
    engines = []

    def start_engine(address, **options):
        engines.append(MiniVllm(name, address, **options))
        engines[-1].drain()
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.close()


@pytest.fixture(scope="module")
def served():
    with cluster(memory="256MiB") as nodes, LookupProcess(nodes[1].address) as service:
        yield nodes[0].address, service


@pytest.mark.parametrize(
    "options",
    [
        {},
        LOSSY,
        {"model": "windows", "width": 2},
        {"model": "hybrid"},
        {"has_draft": True},
        {"backend": "NEW"},
        {"mode": "shadow"},
    ],
    ids=str,
)
def test_a_lookup_equals_what_the_engine_then_loads(start, name, served, options):
    address, service = served
    engine = start(address, **options)
    await_servers(address, name)
    reply = engine.ask(prompt(600), new_tokens=60).conversation
    engine.ask(prompt(333, 1), params=HAND_OFF)
    prompts = [reply + prompt(90, 2), prompt(600), prompt(513), prompt(512), prompt(400) + prompt(99, 3)]
    prompts += [prompt(333, 1), prompt(340, 1), prompt(17), prompt(16), prompt(1), prompt(300, 4)]
    answers = [service.ask({"model": name, "tokens": tokens}) for tokens in prompts]
    assert [one["loadable_tokens"] for one in answers] == [loaded(engine, tokens) for tokens in prompts]
    assert (answers[0]["cached_tokens"] >= 576, answers[0]["complete"], answers[-1]["cached_tokens"]) == (True, True, 0)
    for wish in {"max_load_tokens": 200}, {"kvtrie": "off"}, {"steer": 1}:
        answer = service.ask({"model": name, "prompt": prompt(600), "vllm_xargs": wish})
        assert answer["loadable_tokens"] == loaded(engine, prompt(600), xargs=wish) < 512


def test_text_messages_salts_and_adapters_are_looked_up_by_http_and_grpc(start, name, served, tmp_path):
    address, service = served
    engine, lora = start(address), ("tuned", 1, save_adapter(tmp_path / "tuned", b"a"))
    chat = {"model": name, "messages": [{"role": "user", "content": words(100)}], "tools": TOOLS}
    text = f"w7 w1 {words(100)} w2"
    tokens = AutoTokenizer.from_pretrained(name).encode(text)
    engine.ask(tokens, salt="ours")
    engine.ask(tokens[:50], lora=lora)
    await_servers(address, "tuned")

    bodies = [chat, {"model": name, "prompt": text}, {"model": name, "tokens": tokens}]
    assert [service.ask(body | {"cache_salt": "ours"})["cached_tokens"] for body in bodies] == [96] * 3
    assert [service.ask(body)["cached_tokens"] for body in (chat, chat | {"model": "tuned"})] == [0, 48]
    fields = [{"request_json": json.dumps(chat)}, {"text": text}, {"tokens": tokens}]
    answers = [service.call(model=name, cache_salt="ours", **one) for one in fields]
    assert {(one.prompt_tokens, one.loadable_tokens, one.servers[0].facts["dtype"]) for one in answers} == {
        (103, 96, "bfloat16")
    }
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        service.call(model="another", tokens=tokens)


def test_bad_requests_are_refused_with_their_cause(start, name, served):
    address, service = served
    start(address)
    await_servers(address, name)
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for body, cause in [
        (b"\xff", "not JSON"),
        ([], "JSON object"),
        ({"tokens": [1]}, "name a model"),
        ({"model": name, "tokens": [1], "prompt": "w1"}, "exactly one"),
        ({"model": name, "tokens": [-1]}, "token ids from 0"),
        ({"model": name, "tokens": []}, "1 to 4000000 tokens"),
        ({"model": name, "prompt": ["w1", "w2"]}, "one string"),
        ({"model": name, "messages": picture}, "not text"),
        ({"model": name, "messages": [{"role": "user"}], "tools": [7]}, "each tool"),
        ({"model": name, "messages": [{"role": "user"}], "chat_template": "{{ 1 }}"}, "chat_template"),
    ]:
        status, answer = service.post(body)
        assert (status, cause in answer["error"]["message"]) == (400, True), answer
    assert service.post({"model": "\ud800", "tokens": [1]})[0] == 400
    assert service.post({"model": "another", "tokens": [1]})[0] == 404
    for headers in {"Origin": "http://page.example"}, {"Host": "page.example"}:
        assert service.post({"model": name, "tokens": [1]}, **headers)[0] == 403


def test_looking_changes_neither_the_hit_rate_nor_what_is_evicted(start, name):
    (metrics,) = free_addresses(1)

    def lookups():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{metrics}/metrics") as page:
            return [line for line in page.read().decode().splitlines() if "_tokens_total" in line or "leased" in line]

    with NodeProcess("--memory", "4MiB", "--policy", "lru", "--metrics-listen", metrics) as node:
        engine = start(node.address)
        await_servers(node.address, name)
        engine.ask(prompt(1000))
        wait_until(lambda: "kvtrie_leased_bytes 0" in lookups())
        before = lookups()
        assert explain(node.address, name, prompt(1000))["cause"] == "none"
        assert lookups() == before
        for seed in range(1, 40):
            engine.ask(prompt(1000, seed))
            if (cause := explain(node.address, name, prompt(1000))["cause"]) != "none":
                break
        assert cause == "evicted"


def test_explain_names_a_hit_a_miss_and_a_mismatch(start, name, node):
    address, engine = node.address, start(node.address)
    await_servers(address, name)
    assert explain(address, name, words(100))["cause"] == "never_stored"
    assert json.loads(subprocess.check_output([PROGRAM, "status", address, "--json"]))["models"] == []
    engine.ask(AutoTokenizer.from_pretrained(name).encode(words(100)))
    assert command("explain", address, name, words(100)).startswith("none: 96 of 100 tokens are stored")
    said = command("explain", address, name, f"{words(40)} {words(60, 1)}")
    assert said.startswith("tokens: 32 of 100 tokens are stored")
    assert f"Shared:   {' '.join(words(32).split()[16:])!r}" in said
    assert explain(address, name, words(100), "--salt", "other")["cause"] == "salt"
    assert explain(address, name, words(9))["cause"] == "too_short"

    start(address, **LOSSY)
    await_servers(address, name, 2)
    said = explain(address, name, words(100))
    assert (said["cause"], said["fields"], said["loadable_tokens"]) == ("mismatch", ["quality", "codec"], 0)
    assert "quality (exact there, high here)" in said["text"]
    assert sorted(one["cause"] for one in said["servers"]) == ["mismatch", "none"]
    node.stop()
    assert explain(address, name, words(100))["cause"] == "unreachable"


def test_explain_names_a_missing_state(start, name, node):
    start(node.address, model="hybrid").ask(prompt(600))
    await_servers(node.address, name)
    assert [explain(node.address, name, prompt(length))["cause"] for length in (600, 200)] == ["none", "state"]


def test_a_description_follows_new_weights_and_outlasts_the_nodes(start, name, tmp_path, monkeypatch):
    monkeypatch.setattr(announcer, "LIFE_SECONDS", 1.0)
    monkeypatch.setattr(announcer, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(announcer, "_RETRY_SECONDS", 0.5)
    (address,) = free_addresses(1)
    with NodeProcess(listen=address):
        engine = start(address)
        await_servers(address, name)
    (tmp_path / "model.safetensors").write_text("retrained")
    with NodeProcess(listen=address):
        await_servers(address, name)
        engine.ask(prompt(300))
        engine.worker.reload_weights(weights_path=str(tmp_path))
        engine.reset()
        engine.ask(prompt(300, 1), weights="new")

        def has_only_new_weights():
            await_servers(address, name)
            return all(
                one.description.weights.version for one in Model(ConnectorSettings(address=address), name).servers()
            )

        wait_until(has_only_new_weights)
        assert [explain(address, name, prompt(300, seed))["tokens"] for seed in (0, 1)] == [0, 288]


def test_a_description_that_cannot_be_read_is_an_error_unless_another_can(start, name, node):
    model = Model(ConnectorSettings(address=node.address), "later")
    assert _native.put_description(model.client, "later", '{"format": 2}', 60, 60)[0] == "ok"
    with pytest.raises(SystemExit, match=r"cannot read a server's description.*format 2"):
        explain(node.address, "later", [1])
    start(node.address).ask(prompt(300))
    await_servers(node.address, name)
    assert _native.put_description(model.client, name, '{"format": 2}', 60, 60)[0] == "ok"
    assert explain(node.address, name, prompt(300))["cause"] == "none"


def test_nothing_is_downloaded_for_a_name_that_a_server_gave(monkeypatch):
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", load := Mock())
    for sources in ({}, {"model": "own/choice"}):
        Tokenizers(sources, None, trusts_servers=True).of(
            ["model"], Frontend(tokenizer="any/name", tokenizer_mode="auto")
        )
    assert [call.kwargs["local_files_only"] for call in load.call_args_list] == [True, False]


def test_a_read_only_server_that_may_not_write_is_refused_only_once(start, tmp_path, monkeypatch):
    monkeypatch.setattr(announcer, "RENEWAL_SECONDS", 0.01)
    authority = Authority(tmp_path)
    reader = {key: str(value) for key, value in authority.token("c").items()}
    authority.tenants.write_text('[tenants.c]\ncallers = [{ token_file = "c", rights = ["read"] }]\n')
    monkeypatch.setattr(_native, "put_description", put := Mock(wraps=_native.put_description))
    with NodeProcess(*authority.node_flags()) as node:
        start(node.address, mode="read_only", **reader)
        wait_until(lambda: put.called and "kvtrie-announcer" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("model", ["full", "hybrid"])
def test_a_pin_keeps_a_chat_until_it_is_taken_away(start, name, small_node, model):  # noqa: F811
    address, messages = small_node.address, [{"role": "system", "content": words(300)}]
    engine, tokens = start(address, model=model), AutoTokenizer.from_pretrained(name).encode(f"w1 {words(300)} w2")
    await_servers(address, name)
    with pytest.raises(SystemExit, match="nothing of this prompt is stored"):
        command("pin", address, name, messages, "--salt", "s")
    engine.ask(tokens, salt="s")
    assert command("pin", address, name, messages, "--salt", "s") == "288 of 302 tokens are pinned.\n"
    command("unpin", address, name, messages)
    flood(address, 0)
    assert loaded(engine, tokens, salt="s") == 288
    command("unpin", address, name, {"messages": messages, "cache_salt": "s"})
    flood(address, 1)
    assert loaded(engine, tokens, salt="s") == 0


def test_the_commands_need_neither_pytorch_nor_the_weights(start, name, node, tmp_path):
    start(node.address).ask(AutoTokenizer.from_pretrained(name).encode(f"w1 {words(100)} w2"))
    await_servers(node.address, name)
    (tmp_path / "model/model.safetensors").unlink()
    code = "import sys; sys.modules['torch'] = None; from kvtrie.__main__ import main; main()"
    messages = b"\xef\xbb\xbf\r\n" + json.dumps([{"role": "user", "content": words(100)}]).encode()
    arguments = [sys.executable, "-c", code, "explain", node.address, name, "--messages", "-"]
    assert subprocess.check_output(arguments, input=messages).startswith(b"none: 96 of 102")


def test_the_callers_own_token_decides_and_never_the_services(start, name, tmp_path):
    authority = Authority(tmp_path)
    authority.admit(a=None, b=None)
    callers = {tenant: authority.token(tenant) for tenant in "abc"}
    writer = '[tenants.c]\ncallers = [{ token_file = "c", rights = ["write"] }]\n'
    authority.tenants.write_text(authority.tenants.read_text() + writer)
    authority.certify("service", "localhost,IP:127.0.0.1")
    flags = [*flags_of(authority.anonymous()), "--listen-cert", tmp_path / "service.pem"]
    flags += ["--listen-key", tmp_path / "service.key"]
    own = {"KVTRIE_TOKEN_FILE": tmp_path / "a", "KVTRIE_TLS_CERT": tmp_path / "node.pem"}
    own = os.environ | own | {"KVTRIE_TLS_KEY": tmp_path / "node.key"}
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    body, bearer = {"model": name, "tokens": prompt(300)}, {}
    with (
        NodeProcess(*authority.node_flags()) as node,
        LookupProcess(node.address, *flags, environment=own, context=context) as service,
    ):
        for tenant, caller in callers.items():
            bearer[tenant] = f"Bearer {caller['token_file'].read_text().strip()}"
        as_text = {tenant: {key: str(value) for key, value in caller.items()} for tenant, caller in callers.items()}
        start(node.address, **as_text["a"]).ask(prompt(300))
        await_servers(node.address, name, **as_text["a"])
        assert service.post(body, Authorization=bearer["a"])[1]["cached_tokens"] == 288
        assert service.post(body, Authorization=bearer["b"])[0] == 404
        assert [service.post(body)[0], service.post(body, Authorization="Bearer " + "x" * 20)[0]] == [401, 401]
        assert "--tokenizer" in str(service.post({"model": name, "prompt": "w1"}, Authorization=bearer["a"]))
        assert [service.post([], **headers)[0] for headers in ({}, {"Authorization": bearer["a"]})] == [401, 400]

        start(node.address, **as_text["b"])
        start(node.address, **as_text["c"]).ask(prompt(300))
        await_servers(node.address, name, **as_text["b"])
        assert service.post(body, Authorization=bearer["b"])[1]["cached_tokens"] == 0
        wait_until(lambda: service.post(body, Authorization=bearer["c"])[0] == 403)
        channel = grpc.ssl_channel_credentials((tmp_path / "ca.pem").read_bytes())
        assert service.call(channel, [("authorization", bearer["a"])], **body).cached_tokens == 288
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            service.call(channel, **body)
        assert explain(node.address, name, prompt(300), *flags_of(callers["a"]))["cause"] == "none"

        authority.admit(b=None)
        wait_until(lambda: service.post(body, Authorization=bearer["a"])[0] == 401)


def test_a_retention_is_its_tenants_own_and_needs_the_right_to_write(start, name, tmp_path):
    authority = Authority(tmp_path)
    authority.admit(a=None, b=None)
    callers = {tenant: {key: str(value) for key, value in authority.token(tenant).items()} for tenant in "abc"}
    reader = '[tenants.c]\ncallers = [{ token_file = "c", rights = ["read"] }]\n'
    authority.tenants.write_text(authority.tenants.read_text() + reader)
    retain, invalidate = ({"kv_hints": hints((f"cpu.{verb}", {"lease_id": "x"}))} for verb in ("retain", "invalidate"))
    with NodeProcess(*authority.node_flags()) as node:
        engines = [start(node.address, **caller) for caller in callers.values()]
        engines[0].ask(prompt(300), params=retain)
        for engine, left in zip(reversed(engines), (288, 288, 0), strict=True):
            engine.ask(prompt(5), params=invalidate)
            assert loaded(engines[0], prompt(300)) == left
        assert [engine.counts["failed_hints"] for engine in engines] == [0, 0, 1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "0.0.0.0:0"], "--allow-anonymous"),
        (["--grpc-listen", "0.0.0.0:0", "--tls-ca", "ca.pem"], "in the clear"),
        (["--allow-anonymous", "--tls-ca", "ca.pem"], "without TLS"),
    ],
)
def test_the_service_does_not_open_itself_unasked(node, flags, cause):
    refused = subprocess.run([PROGRAM, "lookup", node.address, *flags], capture_output=True, text=True, timeout=60)
    assert (refused.returncode, cause in refused.stderr) == (1, True)


def test_without_tls_only_its_own_user_is_a_caller(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as caller:
        ends, other = (caller.getsockname(), listener.getsockname()), os.geteuid() + 1
        assert socket_owner.is_own_user(*ends)
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: other)
            assert not socket_owner.is_own_user(*ends)
        caller.close()
        assert not socket_owner.is_own_user(*ends)
