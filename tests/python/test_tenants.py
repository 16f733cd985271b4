"""TLS, tenants and quotas, on real nodes."""

import json
import random
import shutil
import subprocess
import urllib.request
from contextlib import ExitStack
from importlib.metadata import version

import pytest
from authority import NODES, Authority, flags_of
from made_up import MadeUpModel
from support import get_whole, prefill, prompt, series, wait_until

from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses
from kvtrie.transformers import connect


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def start():
    with ExitStack() as held:
        yield lambda *flags, **options: held.enter_context(NodeProcess(*flags, **options))


def run(command, address, caller, *flags):
    words = [PROGRAM, command, address, *flags_of(caller), *flags]
    return subprocess.run(words, capture_output=True, text=True, timeout=60, check=False)


def status(address, caller):
    return json.loads(run("status", address, caller, "--json").stdout)


def page(address):
    with urllib.request.urlopen(f"http://{address}/metrics") as response:
        return response.read().decode()


def reason(reader, number=1):
    return reader.client.lookup(reader.tokens(number, 256), "", 60).reason


def await_members(address, caller, count):
    wait_until(lambda: [node["state"] for node in status(address, caller)["nodes"]] == ["up"] * count)


def test_a_profile_is_published_only_with_the_right_and_only_for_its_tenant(authority, start, profile):
    authority.admit(a=None, b=None)
    writer = '[tenants.c]\ncallers = [{ token_file = "c", rights = ["read", "write"] }]\n'
    callers = {name: authority.token(name) for name in "abc"}
    authority.tenants.write_text(authority.tenants.read_text() + writer)
    node = start(*authority.node_flags())
    assert run("profiles", node.address, callers["a"], "--publish", profile).returncode == 0
    refused = run("profiles", node.address, callers["c"], "--publish", profile)
    assert (refused.returncode, "admin" in refused.stderr) == (1, True)
    assert [len(json.loads(run("profiles", node.address, x, "--json").stdout)) for x in callers.values()] == [1, 0, 0]


def test_another_tenant_finds_nothing_even_with_the_same_keys(authority, start, model, profile):
    authority.admit(a=None, b=None)
    node = start(*authority.node_flags())
    own, other = (
        connect(node.address, model, "high", profile, near_duplicates=True, **authority.token(name)) for name in "ab"
    )
    tokens = prompt(512)
    edited = [7, 8, 9, *tokens[3:]]
    assert own.put(tokens, prefill(model, tokens)).tokens == get_whole(own, tokens).tokens == 512
    assert own.nearest(edited, log_probs="estimate").near_duplicates

    assert (other.get(tokens).tokens, other.pin(tokens).tokens) == (0, 0)
    for asked in (tokens, edited):
        nearness = other.nearest(asked, log_probs="estimate")
        assert (nearness.prefixes, nearness.near_duplicates, nearness.reason) == ((), (), "ok")
    assert other.explain(tokens).cause == "never_stored"
    assert status(node.address, authority.token("b"))["models"] == []
    assert other.put(edited, prefill(model, edited)).tokens == 512
    assert series(other.metrics(), "kvtrie_client_residual_frames_total") == 0


def test_blocks_keep_their_tenant_as_they_move_and_through_a_restart(authority, start, tmp_path):
    authority.admit(a=None, b=None)
    addresses = free_addresses(2)
    flags = [*authority.node_flags(), "--peers", ",".join(addresses), "--replicas", "1", "--member-timeout", "10s"]
    flags += ["--weight", "1"]  # Or the node without a disk might get none of so few blocks.
    leaving = start(*flags, "--stop-hand-over", "60s", listen=addresses[0])
    staying = start(*flags, "--data-dir", tmp_path / "data", listen=addresses[1])
    await_members(addresses[0], authority.token("ops"), 2)
    a, b = (MadeUpModel(addresses[1], **authority.token(name)) for name in "ab")
    for number in range(20):
        (a if number % 2 else b).put(number)
    assert all(node["series"]["kvtrie_segments"] for node in status(addresses[0], authority.token("ops"))["nodes"])

    assert leaving.stop() == staying.stop() == 0
    start(*authority.node_flags(), "--data-dir", tmp_path / "data", listen=addresses[1])
    a, b = (MadeUpModel(addresses[1], **authority.token(name)) for name in "ab")
    assert [(a.get(number), b.get(number)) for number in range(20)] == [(0, 256), (256, 0)] * 10


def test_an_admin_drops_only_its_own_tenant_and_an_operator_any(authority, start):
    authority.admit(a=None, b=None)
    node = start(*authority.node_flags())
    a, b = (MadeUpModel(node.address, **authority.token(name)) for name in "ab")
    a.put(1), b.put(1)
    assert {use["tenant"] for use in status(node.address, authority.token("ops"))["models"]} == {"a", "b"}
    assert "may not drop what another" in run("drop", node.address, authority.token("a"), "--tenant", "b").stderr
    assert "without the right operator" in run("drain", node.address, authority.token("a")).stderr
    assert run("drop", node.address, authority.token("a"), "--model", "made-up").returncode == 0
    assert (a.get(1), b.get(1)) == (0, 256)
    assert run("drop", node.address, authority.token("ops"), "--tenant", "b").returncode == 0
    assert b.get(1) == 0


@pytest.mark.parametrize("flood_tokens", [256, 1], ids=["of bytes", "of index"])
def test_a_flood_takes_nothing_from_a_tenant_within_its_quota(authority, start, tmp_path, flood_tokens):
    authority.admit(quiet="40%", loud=None)
    [metrics] = free_addresses(1)
    sizes = "--memory", "4MiB", "--disk", "16MiB", "--data-dir", tmp_path / "data"
    node = start(*authority.node_flags(), *sizes, "--metrics-listen", metrics)
    quiet, loud = (MadeUpModel(node.address, **authority.token(name)) for name in ("quiet", "loud"))
    generator, floods = random.Random(0), iter(range(10**6))

    def evictions(tenant):
        return series(page(metrics), f'kvtrie_tenant_evictions_total{{tenant="{tenant}"}}')

    def flood(count):
        for _ in range(count):
            loud.put(next(floods), flood_tokens)

    # The flood first borrows all that is free, and then has to give it back.
    while evictions("loud") == 0:
        flood(50)
    for number in range(30):
        quiet.put(number)
        flood(5)
    for _ in range(30):
        flood(10)
        assert quiet.get(generator.randrange(30)) == 256
    assert evictions("quiet") == 0
    assert evictions("loud") > 400


def test_pins_hold_no_more_than_a_quarter_of_a_quota(authority, start):
    authority.admit(small="10%", large=None)
    node = start(*authority.node_flags(), "--memory", "16MiB")
    pinned = {}
    for name in ("small", "large"):
        tenant = MadeUpModel(node.address, **authority.token(name))
        for number in range(8):
            tenant.put(number)
        pinned[name] = [tenant.client.pin(tenant.tokens(number, 256), "", 60).reason for number in range(8)].count("ok")
    assert pinned == {"small": 2, "large": 8}


def test_tenants_and_tokens_change_without_a_restart(authority, start):
    authority.admit(a=None)
    [metrics] = free_addresses(1)
    node = start(*authority.node_flags(), "--metrics-listen", metrics, "--log-format", "text")
    a, b = (MadeUpModel(node.address, **authority.token(name)) for name in "ab")
    a.put(1)
    assert reason(b) == "unauthenticated"
    assert "the token is not that of any tenant" in b.client.take_log()[-1][1]

    authority.tenants.write_text("[tenants.a\n")
    wait_until(lambda: series(page(metrics), "kvtrie_tenants_file_valid") == 0)
    assert a.get(1) == 256

    old = authority.folder / "old"
    (authority.folder / "a").rename(old)
    authority.admit(a=None, b="25%")
    wait_until(lambda: reason(b) == "not_found")
    assert [a.get(1) for _ in range(5)] == [256] * 5
    a.put(2)
    assert reason(MadeUpModel(node.address, **authority.token("old"))) == "unauthenticated"
    shown = page(metrics)
    quota = series(shown, 'kvtrie_tenant_quota_bytes{tenant="b"}')
    assert quota == pytest.approx(series(shown, "kvtrie_capacity_bytes") / 4, abs=1)
    for name in ("a", "b", "old"):
        assert (authority.folder / name).read_text().strip() not in node.logged() + shown


def test_a_cluster_changes_its_authority_without_a_restart(authority, start):
    addresses = free_addresses(3)
    flags = [*authority.node_flags(), "--peers", ",".join(addresses[:2]), "--member-timeout", "1s"]
    for address in addresses[:2]:
        start(*flags, listen=address)
    caller = authority.certify("engine", "engine.example")
    await_members(addresses[0], caller, 2)
    engine = MadeUpModel(addresses[0], **caller)
    engine.put(1)
    assert "needs a client certificate" in run("status", addresses[0], authority.anonymous()).stderr

    retired = {
        name: shutil.copy(value, f"{value}.old") if name in ("tls_cert", "tls_key") else value
        for name, value in caller.items()
    }
    authority.certify("node", NODES, "next")
    authority.certify("engine", "engine.example", "next")
    shutil.copy(authority.folder / "next.pem", authority.folder / "ca.pem")
    wait_until(lambda: run("status", addresses[0], caller).returncode == 0)
    assert run("status", addresses[0], retired).returncode != 0

    # A newcomer has only the new files, so all who reach it have taken them up.
    start(*authority.node_flags(), "--peers", ",".join(addresses), "--member-timeout", "1s", listen=addresses[2])
    await_members(addresses[0], caller, 3)
    for number in range(2, 20):
        engine.put(number)
    assert [engine.get(number) for number in range(1, 20)] == [256] * 19
    assert series(engine.client.metrics(), 'kvtrie_client_failures_total{cause="unavailable"}') == 0


@pytest.mark.parametrize("damage", ["empty", "another key"])
def test_a_node_serves_on_while_its_key_is_unsound(authority, start, damage):
    node, caller = start(*authority.node_flags()), authority.certify("engine", "engine.example")
    (authority.folder / "node.key").write_text("" if damage == "empty" else caller["tls_key"].read_text())
    wait_until(lambda: "keeping the previous certificate" in node.logged())
    assert run("status", node.address, caller).returncode == 0


def test_a_tenant_that_has_left_gives_up_even_its_pins(authority, start):
    authority.admit(a=None, b=None)
    node = start(*authority.node_flags(), "--memory", "4MiB")
    a, b = (MadeUpModel(node.address, **authority.token(name)) for name in "ab")
    a.put(1)
    assert a.client.pin(a.tokens(1, 256), "", 60).reason == "ok"
    authority.admit(b=None)
    wait_until(lambda: reason(a, 2) == "unauthenticated")  # A hit would leave a lease that it can no longer release.
    for number in range(40):
        b.put(number)
    assert [use["tenant"] for use in status(node.address, authority.token("ops"))["models"]] == ["b"]


def test_a_client_takes_its_credentials_from_the_environment_and_serves_its_series(
    authority, start, model, monkeypatch
):
    authority.admit(a=None)
    node, tokens, [metrics] = start(*authority.node_flags()), prompt(40), free_addresses(1)
    assert connect(node.address, model).get(tokens).reason == "unavailable"
    with pytest.raises(ValueError, match="needs TLS"):
        connect(node.address, model, token_file=authority.folder / "a")
    for name, value in authority.token("a").items():
        monkeypatch.setenv(f"KVTRIE_{name.upper()}", str(value))
    assert run("bench", node.address, {}, "--prompts", "1", "--tokens", "16", "--duration", "1ms").returncode == 0

    store = connect(node.address, model, metrics_listen=metrics)
    cache = prefill(model, tokens)
    assert store.put(tokens, cache).tokens == store.get(tokens).tokens == 40
    assert series(page(metrics), "kvtrie_client_loaded_kv_bytes_total") == sum(
        layer.keys.nbytes + layer.values.nbytes for layer in cache.layers
    )
    assert f'kvtrie_client_build_info{{version="{version("kvtrie")}"}} 1' in page(metrics)


READS = 'callers = [{ certificate = "a", rights = ["read"] }]'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no table such as"),
        (f"[tenant.a]\n{READS}", "line 1: the key 'tenant'"),
        (f"[tenants.Search]\n{READS}", "lower-case"),
        (f"[tenants.a]\n{READS}\nquota = 40", "line 3: a quota is a percentage"),
        (f'[tenants.a]\n{READS}\nquota = "60%"\n[tenants.b]\ncallers = []\nquota = "41%"', "more than 100%"),
        (f'[tenants.a]\n{READS}\nquota = "100%"\n[tenants.b]\ncallers = []', "leave nothing"),
        (f"[tenants.a]\n{READS}\n[tenants.b]\n{READS}", "line 4: the name a is also"),
        (f'[tenants.a]\ncallers = [{{ certificate = "{NODES}", rights = ["read"] }}]', "or of the nodes"),
        ('[tenants.a]\ncallers = [{ certificate = "a", rights = ["root"] }]', "read or write or admin or operator"),
        ('[tenants.a]\ncallers = [{ token_file = "lost", rights = ["read"] }]', "lost: No such file"),
        ('[tenants.a]\ncallers = [{ token_file = "ca.pem", rights = ["read"] }]', "must hold one token"),
        ('[tenants.a]\ncallers = [{ token = "sesame", rights = ["read"] }]', "the key 'token'"),
    ],
)
def test_a_bad_file_of_tenants_stops_the_node_and_is_explained(authority, text, cause):
    authority.tenants.write_text(text)
    with pytest.raises(OSError, match=cause):
        NodeProcess(*authority.node_flags())


def test_credentials_as_an_editor_on_windows_saves_them_work(authority, start):
    authority.admit(a=None)
    for name in ("tenants.toml", "a", "ca.pem", "node.pem", "node.key"):
        path = authority.folder / name
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    MadeUpModel(start(*authority.node_flags()).address, **authority.token("a")).put(1)


def test_settings_that_would_not_protect_are_refused(authority):
    other_key = authority.certify("other", "other.example")["tls_key"]
    tls = authority.node_flags()
    authority.admit(a=None)
    for flags, cause in [
        (["--tenants", authority.tenants], "--tenants needs TLS"),
        (["--tls-ca", authority.folder / "ca.pem"], "TLS needs all of"),
        ([*tls[:-1], other_key], "other.key is not the key of"),
        ([*tls, "--ucx-transports", "rc,tcp"], "needs --allow-plaintext-ucx"),
        ([*authority.node_flags(), "--allow-anonymous"], "cannot be combined"),
    ]:
        with pytest.raises(OSError, match=cause):
            NodeProcess(*flags)
    # It is refused before it binds.
    with pytest.raises(OSError, match="or else --allow-anonymous"):
        NodeProcess(listen="0.0.0.0:0")
