"""Which server `kvtrie proxy` chooses, how it finds its servers, and TLS on both of its sides."""

import json
import shutil
import ssl
import subprocess
import threading
import urllib.request
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from aiohttp import web
from mock_engine import HAND_OFF, PIECES, MockEngine, answer_well, event
from proxy_process import all_answer, held_until, launched, seen_by, started, with_status
from support import wait_until

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "Be brief. " * 1000}
ANSWER = {"role": "assistant", "content": "So."}
MARK = {"cache_control": {"type": "ephemeral"}}
# The proxy resolves the name `pool` by a file, which holds its addresses or the name of an error.
RESOLVER = """
import socket
from pathlib import Path
def resolve(host, *rest, usual=socket.getaddrinfo, **more):
    hosts = Path({file!r}).read_text().split() if host == "pool" else [host]
    if hosts[0].startswith("EAI_"):
        raise socket.gaierror(getattr(socket, hosts[0]), hosts[0])
    return [found for each in hosts for found in usual(each, *rest, **more)]
socket.getaddrinfo = resolve
"""


@pytest.fixture(scope="module")
def engines():
    with ExitStack() as stack:
        yield [stack.enter_context(MockEngine()) for _ in range(5)]


@pytest.fixture(scope="module")
def replicas(engines):
    """Two proxies of two prefill and three decode servers, which they list in different orders."""

    def replica(prefill, decode):
        urls = (",".join(engine.url for engine in pool) for pool in (prefill, decode))
        return launched("--prefill", next(urls), "--decode", next(urls), "--health-interval", "0.05")

    with replica(engines[:2], engines[2:]) as one, replica(engines[1::-1], engines[:1:-1]) as other:
        yield one, other


@pytest.fixture(autouse=True)
def _well_again(engines):
    for engine in engines:
        engine.reset()


def user(content):
    return {"role": "user", "content": content}


def servers_of(engines, proxy, path, body, headers=None):
    before = [len(engine.seen) for engine in engines]
    assert proxy.post(path, body, headers)[0] == 200
    return tuple(engine for engine, count in zip(engines, before, strict=True) if len(engine.seen) > count)


def chat_turns(text):
    return CHAT, {"messages": [SYSTEM, user(text)]}, {"messages": [SYSTEM, user(text), ANSWER, user("And?")]}


def anthropic_turns(text):
    def system():
        return [{"type": "text", "text": part} for part in (f"x-anthropic-billing-header: {uuid.uuid4()}", "Be brief.")]

    first = [user([{"type": "text", "text": text} | MARK])]
    later = [user(text), ANSWER, user([{"type": "text", "text": "And?"} | MARK])]
    return "/v1/messages", {"system": system(), "messages": first}, {"system": system(), "messages": later}


def response_turns(text):
    call = {"type": "function_call", "name": "f"}
    return "/v1/responses", {"input": text}, {"input": [user(text), call, user("And?")]}


def prompt_turns(text):
    return "/v1/completions", {"prompt": text * 5000}, {"prompt": text * 5000 + "And?"}


def token_turns(text):
    return "/inference/v1/generate", {"token_ids": [int(text)] * 1024}, {"token_ids": [int(text)] * 1024 + [5]}


def session_turns(text):
    return CHAT, {"session_id": text, "messages": [user(text)]}, {"vllm_xargs": {"session_id": text}, "messages": []}


@pytest.mark.parametrize(
    "turns", [chat_turns, anthropic_turns, response_turns, prompt_turns, token_turns, session_turns]
)
def test_a_conversation_keeps_its_servers_on_any_replica_and_conversations_spread(engines, replicas, turns):
    for number in range(40):
        path, first, later = turns(str(number))
        assert servers_of(engines, replicas[0], path, first) == servers_of(engines, replicas[1], path, later)
    assert all(engine.seen for engine in engines)


def test_one_start_for_all_requests_does_not_pile_them_on_one_server(engines, replicas):
    all_answer(engines[2:], held_until(threading.Event()))
    with ExitStack() as clients:
        for _ in range(30):
            connection = clients.enter_context(replicas[0].send(CHAT, "{}", {"X-Session-ID": "same"}))
            assert clients.enter_context(connection.getresponse()).status == 200
    assert sorted(len(engine.seen) for engine in engines[:2]) == [0, 30]  # These were never busy.
    assert max(len(engine.seen) for engine in engines[2:]) <= 1.25 * 10 + 3
    wait_until(lambda: all(seen.cancelled for seen in seen_by(engines[2:])))


def test_a_server_that_goes_down_moves_only_its_own_conversations(engines, replicas):
    def decoders():
        return [servers_of(engines[2:], replicas[0], CHAT, {"session_id": f"s{number}"}) for number in range(40)]

    before, engines[2].health = decoders(), 503
    wait_until(lambda: replicas[0].healthy() == [2, 2])
    assert [old != new for old, new in zip(before, decoders(), strict=True)] == [old == (engines[2],) for old in before]
    engines[2].health = 200
    wait_until(lambda: all(proxy.healthy() == [2, 3] for proxy in replicas))
    assert decoders() == before


def storing():
    made = set()

    async def answer(request, body):
        wanted = request.path.split("/")[3] if body is None else body.get("previous_response_id")
        if wanted is not None and wanted not in made:
            return web.json_response({"error": "not found"}, status=404)
        made.add(name := wanted if body is None else body["request_id"])
        return web.json_response({"id": name})

    return answer


@pytest.mark.parametrize("names_its_own", [False, True])
def test_a_stored_response_is_found_by_any_replica(engines, replicas, names_its_own):
    one, other = replicas
    for engine in engines[2:]:
        engine.answer = storing()
    for number in range(6):
        own = {"request_id": f"own-{number}"} if names_its_own else {}
        name = one.post("/v1/responses", {"input": str(number)} | own)[1]["id"]
        assert name == own.get("request_id", name)
        following = other.post("/v1/responses", {"input": "And?", "previous_response_id": name})[1]["id"]
        assert other.fetch(f"/v1/responses/{name}?stream=false")[:2] == (200, json.dumps({"id": name}))
        assert one.fetch(f"/v1/responses/{following}/cancel", b"")[:2] == (200, json.dumps({"id": following}))
    assert len(seen_by(engines[:2])) == 6
    if not names_its_own:
        assert len(seen_by(engines[2:])) == 6 * 4
    assert one.fetch("/v1/responses/resp_none")[:2] == (404, '{"error": "not found"}')


def test_a_response_whose_server_is_down_is_not_called_unknown(engines, replicas):
    for engine in engines[2:]:
        engine.answer = storing()
    name = replicas[0].post("/v1/responses", {"input": "a"})[1]["id"]
    (holder,) = (engine for engine in engines[2:] if engine.seen)
    holder.health = 503
    wait_until(lambda: replicas[0].healthy() == [2, 2])
    assert replicas[0].fetch(f"/v1/responses/{name}")[0] == 503
    holder.health = 200
    wait_until(lambda: all(proxy.healthy() == [2, 3] for proxy in replicas))
    assert replicas[0].fetch(f"/v1/responses/{name}")[0] == 200


def handing_off(**changes):
    async def answer(request, body):
        return web.json_response({"kv_transfer_params": HAND_OFF | changes})

    return answer


def paused(proxy):
    return json.loads(proxy.fetch("/health")[1])["prefill"].get("paused", {})


def test_a_server_that_cannot_hand_off_is_paused_but_not_for_a_requests_own_reason(engines):
    dead, off, decode = engines[:3]
    with started([dead, decode], "--prefill", off.url, "--trial-interval", "1000") as proxy:
        all_answer([dead, off], handing_off(kvtrie_tokens=0))
        for _ in range(8):
            with proxy.counting("prefills", "not_stored"):
                proxy.post(CHAT, {})
        assert not paused(proxy)

        dead.answer, off.answer = handing_off(kvtrie_error="no node"), with_status(200)
        assert [proxy.post(CHAT, {})[0] for _ in range(10)] == [200] * 10
        assert (len(dead.seen), len(off.seen)) == (4 + 3, 4 + 3)
        assert proxy.metric('prefills_total{outcome="paused"}') == 4
        assert proxy.metric(f'server_paused{{role="prefill",url="{dead.url}"}}') == 1
        assert paused(proxy)[dead.url] == "no node"
        assert "its connector is missing or off" in paused(proxy)[off.url]
        assert proxy.fetch("/health")[0] == 200


def test_a_trial_prefill_ends_the_pause(engines):
    prefill = engines[0]
    prefill.answer = handing_off(kvtrie_error="no node")
    with started(engines[:2], "--trial-interval", "0.05") as proxy:
        wait_until(lambda: proxy.post(CHAT, {}) and len(prefill.seen) > 4)
        assert paused(proxy)
        prefill.answer = answer_well
        wait_until(lambda: proxy.post(CHAT, {}) and not paused(proxy))
        with proxy.counting("prefills", "done"):
            proxy.post(CHAT, {})


@pytest.fixture
def dns(tmp_path):
    def answer(text):
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(tmp_path / "hosts")

    return answer, RESOLVER.format(file=str(tmp_path / "hosts"))


def test_a_pool_follows_dns(engines, dns):
    answer, resolver = dns
    answer("EAI_NONAME")
    with ExitStack() as stack:
        old = stack.enter_context(MockEngine("127.0.0.2"))
        new = stack.enter_context(MockEngine("127.0.0.3", old.port))
        pools = "--prefill", engines[0].url, "--decode", f"dns+http://pool:{old.port}/v1"
        proxy = stack.enter_context(launched(*pools, "--health-interval", "0.03", prelude=resolver))
        assert proxy.post(CHAT, {})[0] == 503

        answer("127.0.0.2")
        wait_until(lambda: proxy.healthy() == [1, 1])
        old.answer = held_until(released := threading.Event())
        reply = stack.enter_context(proxy.send(CHAT, "{}")).getresponse()
        answer("127.0.0.2 127.0.0.3")
        wait_until(lambda: proxy.healthy() == [1, 2])
        answer("127.0.0.3")
        wait_until(lambda: old.url not in proxy.fetch("/metrics")[1])
        released.set()
        assert reply.read() == b"".join(map(event, PIECES))

        answer("EAI_AGAIN")
        next(line for line in proxy.process.stderr if "EAI_AGAIN" in line)
        assert proxy.post(CHAT, {})[0] == 200
        assert [seen.headers["host"] for seen in new.seen] == [f"pool:{old.port}"]
        answer("EAI_NONAME")
        wait_until(lambda: proxy.healthy() == [1, 0])


def certify(folder, authority, stem, name):
    subprocess.run([Path(__file__).parents[1] / "support/certify.sh", folder, authority, stem, name], check=True)
    return folder / f"{stem}.pem", folder / f"{stem}.key"


def test_servers_are_checked_against_the_authority_and_their_name(tmp_path, dns):
    answer, resolver = dns
    answer("127.0.0.1")
    with ExitStack() as stack:
        servers = []
        for stem, authority, name in [("good", "ca", "pool"), ("misnamed", "ca", "x"), ("foreign", "other", "pool")]:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*certify(tmp_path, authority, stem, f"DNS:{name}"))
            servers.append(stack.enter_context(MockEngine(tls=context)))
        pools = "--prefill", f"https://pool:{servers[0].port}", "--decode"
        decoders = ",".join(f"dns+https://pool:{server.port}" for server in servers)
        with launched(*pools, decoders, "--server-ca", tmp_path / "ca.pem", prelude=resolver) as proxy:
            assert proxy.healthy() == [1, 1]
            assert proxy.post(CHAT, {})[0] == 200
        assert [len(server.seen) for server in servers] == [2, 0, 0]


def test_clients_get_tls_and_a_renewed_certificate(engines, tmp_path):
    def is_served(authority):
        context = ssl.create_default_context(cafile=tmp_path / f"{authority}.pem")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        with suppress(urllib.error.URLError), opener.open(f"https://{proxy.address}{CHAT}", b"{}") as reply:
            return reply.status == 200
        return False

    chain, key = certify(tmp_path, "old", "proxy", "IP:127.0.0.1")
    chain.write_bytes(b"\xef\xbb\xbf" + chain.read_bytes().replace(b"\n", b"\r\n"))
    renewed = certify(tmp_path, "new", "renewed", "IP:127.0.0.1")
    with started(engines, "--tls-cert", chain, "--tls-key", key, "--health-interval", "0.03") as proxy:
        with pytest.raises(ConnectionError):
            proxy.fetch("/health")
        shutil.copy(renewed[0], chain)
        next(line for line in proxy.process.stderr if "the old certificate stays" in line)
        assert (is_served("old"), is_served("new")) == (True, False)
        shutil.copy(renewed[1], key)
        wait_until(lambda: is_served("new"))
