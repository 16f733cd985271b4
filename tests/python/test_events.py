"""`kvtrie events`, on real nodes and real ZeroMQ sockets."""

import json
import signal
import stat
import subprocess
import threading
from array import array
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zmq
from authority import Authority, flags_of
from engine_support import make_clients_patient
from event_subscriber import Events, Subscriber
from support import wait_until

from kvtrie import _native, credentials
from kvtrie.events import batches
from kvtrie.events.indexer_feed import IndexerFeed
from kvtrie.events.publisher import Publisher
from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses
from kvtrie.vllm.events import block_hashes_of


def hashes(*numbers, length=256):
    """Of each 16 tokens of these prompts."""
    return {(number + 1) << 40 | block for number in numbers for block in range(length // 16)}


class Engine:
    """Its prompts go by numbers, and it has 8 bytes of KV for each token and `dim`."""

    def __init__(self, address, name="model", weights="first", dim=2, **caller):
        geometry = _native.Geometry("float32", [_native.LayerGeometry(1, dim, dim, [], False, 1.0)])
        options = _native.ClientOptions(
            address, _native.ModelIdentity(f"{name}/{weights}", "", "", geometry), "exact", "raw"
        )
        options.model_name, options.credentials = name, credentials.of(**caller)
        self._client = _native.PagedClient(options)
        page = np.zeros((1, 1, 16, dim), np.float32)
        self._pages = _native.Pages(self._client, [(page, page)], [0], 1)

    def put(self, *numbers, length=256, ttl=0.0, hashed=True):
        for number in numbers:
            prompt = _native.Prompt(np.full(length, number, np.uint32))
            if hashed:
                prompt.set_block_hashes(sorted(hashes(number, length=length)), 16)
            table, exact = np.zeros(-(-length // 16), np.uint32), _native.Provenance("exact", 0)
            assert self._client.put(prompt, self._pages, table, exact, 120, ttl).wait().reason == "ok"

    def stored(self, numbers):
        """The hashes of what lookups find of these prompts."""
        found = self._client.lookup_each([_native.Prompt(np.full(256, one, np.uint32)) for one in numbers], 60)
        return set().union(*(hashes(one, length=hit.tokens) for one, hit in zip(numbers, found, strict=True)))


@pytest.fixture
def held(monkeypatch):
    make_clients_patient(monkeypatch)
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def follow(held, tmp_path_factory):
    def start(address, *flags):
        events = held(Events(address, tmp_path_factory.mktemp("e"), "model", *flags))
        return events, held(Subscriber(*events.endpoints))

    return start


def run(*words):
    return subprocess.run([PROGRAM, *words], capture_output=True, text=True, timeout=60, check=False)


def await_members(address, count):
    def states():
        return [node["state"] for node in json.loads(run("status", address, "--json").stdout)["nodes"]]

    wait_until(lambda: states() == ["up"] * count)


def test_the_index_equals_the_store_through_evictions_gaps_and_a_drop(held, follow, tmp_path):
    addresses = free_addresses(3)
    for address in addresses:
        held(NodeProcess("--peers", ",".join(addresses), "--memory", "8MiB", listen=address))
    await_members(addresses[0], 3)
    engine, endpoint = Engine(addresses[0], dim=128), f"ipc://{tmp_path}/indexer"
    engine.put(0, 1, 2)
    indexer = held(Subscriber(endpoint))
    _, subscriber = follow(addresses[1], "--indexer", endpoint)
    for one in (subscriber, indexer):
        one.wait_for(hashes(0, 1, 2))
        assert one.topics == {"kv@SHARED_STORAGE@model"}
        one.disconnect()

    engine.put(*range(3, 80))
    stored = engine.stored(range(80))
    assert 10 * 16 < len(stored) < 60 * 16
    for one in (subscriber, indexer):
        one.connect()
        one.wait_for(stored)
    assert (subscriber.snapshots, indexer.snapshots) == (1, 2)

    assert run("drop", addresses[2], "--model", "model").returncode == 0
    for one in (subscriber, indexer):
        one.wait_for(set())


def test_hashes_follow_their_segments_and_their_model(held, follow, tmp_path):
    node = held(NodeProcess())
    engine = Engine(node.address)
    events, subscriber = follow(node.address)
    Engine(node.address, "another").put(1)
    engine.put(2, hashed=False)
    engine.put(3, length=40)
    subscriber.wait_for(hashes(3, length=32))
    engine.put(3, length=600)
    subscriber.wait_for(hashes(3, length=592))
    engine.put(4, ttl=1.0)
    wait_until(lambda: not engine.stored([4]))
    engine.put(5)
    subscriber.wait_for(hashes(3, length=592) | hashes(5))

    for endpoint in events.endpoints:
        assert stat.S_IMODE(Path(endpoint.removeprefix("ipc://")).stat().st_mode) == 0o700
    refused = run("events", node.address, "--model", "model", "--listen", f"ipc://{tmp_path}/a", "--max-blocks", "9")
    assert (refused.returncode, "over 9 blocks: raise --max-blocks" in refused.stderr) == (1, True)
    events.process.terminate()
    assert events.process.wait() == 0


def test_a_block_goes_with_its_last_replica_and_returns_from_a_disk(held, follow, tmp_path):
    addresses = free_addresses(2)
    flags = "--peers", ",".join(addresses), "--data-dir"
    first = held(NodeProcess(*flags, tmp_path / "first", listen=addresses[0]))
    engine = Engine(addresses[0])
    engine.put(*range(8))
    events, subscriber = follow(addresses[0], "--node-timeout", "3")
    subscriber.wait_for(hashes(*range(8)))

    second = held(NodeProcess(*flags, tmp_path / "second", listen=addresses[1]))
    wait_until(lambda: f"following {addresses[1]}" in events.logged())
    await_members(addresses[1], 2)
    assert run("drain", addresses[0]).returncode == 0
    first.process.kill()
    wait_until(lambda: f"no blocks are counted for {addresses[0]}" in events.logged())
    Engine(addresses[1], weights="second").put(8)  # Its removal comes after any that the loss has caused.
    subscriber.wait_for(hashes(*range(9)))
    run("drop", addresses[1], "--model", "model/second")
    subscriber.wait_until(lambda: subscriber.removed)
    assert (subscriber.index, subscriber.removed) == (hashes(*range(8)), hashes(8))

    second.stop()
    subscriber.wait_for(set())
    held(NodeProcess(*flags, tmp_path / "second", listen=addresses[1]))
    subscriber.wait_for(hashes(*range(8)))


def test_a_command_and_a_subscriber_that_are_too_far_behind_get_snapshots(held, follow):
    node = held(NodeProcess("--memory", "16MiB"))  # Its journal has under 2,048 changes.
    engine, length = Engine(node.address, dim=1), 2200 * 256
    engine.put(0)
    Engine(node.address, "another").put(1)
    events, subscriber = follow(node.address, "--buffer-mib", "0.01")
    subscriber.wait_for(hashes(0))
    subscriber.disconnect()
    events.process.send_signal(signal.SIGSTOP)
    assert run("drop", node.address, "--model", "model").returncode == 0
    engine.put(2, length=length)
    events.process.send_signal(signal.SIGCONT)
    held(Subscriber(*events.endpoints)).wait_for(hashes(2, length=length))
    assert "which has 2200 segments" in events.logged()
    subscriber.connect()
    subscriber.wait_for(hashes(2, length=length))
    assert subscriber.snapshots > 1


def test_a_tenant_hears_only_of_its_own_blocks_and_only_with_the_right_to_read(held, follow, tmp_path):
    authority = Authority(tmp_path)
    authority.admit(a=None, b=None)
    node = held(NodeProcess(*authority.node_flags()))
    own, other = (Engine(node.address, **authority.token(name)) for name in "ab")
    own.put(1), other.put(1, 2)
    _, subscriber = follow(node.address, *flags_of(authority.token("a")))
    subscriber.wait_for(hashes(1))
    other.put(3), own.put(4)
    subscriber.wait_for(hashes(1, 4))
    assert run("drop", node.address, "--model", "model", *flags_of(authority.token("a"))).returncode == 0
    subscriber.wait_for(set())
    assert subscriber.removed == hashes(1, 4)

    for caller, cause in (("ops", "read"), ("stranger", "token")):
        flags = "--model", "model", "--listen", f"ipc://{tmp_path}/refused", *flags_of(authority.token(caller))
        refused = run("events", node.address, *flags)
        assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "--indexer or --listen"),
        (("--listen", "tcp://127.0.0.1:0"), "--allow-anonymous"),
        (("--listen", "ipc://@kvtrie-test"), "--allow-anonymous"),
        (("--listen", "ipc://{}/a", "--replay-listen", "tcp://127.0.0.1:0"), "--allow-anonymous"),
        (("--replay-listen", "ipc://{}/a"), "needs --listen"),
        (("--listen", "127.0.0.1:0"), "write tcp://HOST:PORT"),
        (("--listen", "ipc://{}/no/folder"), "/no/folder: No such file"),
        (("--listen", "ipc://{}/notes"), "would delete it"),
        (("--listen", "ipc://{}/a", "--node-timeout", "nan"), "1 to 3600"),
    ],
)
def test_bad_flags_are_refused_with_their_cause(address, tmp_path, flags, cause):
    (tmp_path / "notes").touch()
    refused = run("events", address, "--model", "model", *(flag.format(tmp_path) for flag in flags))
    assert (refused.returncode != 0, cause in refused.stderr) == (True, True), refused.stderr


def packed(numbers):
    return array("Q", numbers).tobytes()


def test_a_small_hash_still_takes_64_bits():
    (batch,) = batches.changes(b"", packed([7]))
    assert b"\x91\xcf" + (7).to_bytes(8) in batch


@pytest.fixture
def context():
    made = zmq.Context()
    yield made
    made.destroy(linger=0)


def test_a_replay_survives_bad_requests_and_the_numbers_starting_over(context, tmp_path):
    endpoints, index, stop = [f"ipc://{tmp_path}/{name}" for name in "ab"], [], threading.Event()
    sockets = context.socket(zmq.PUB), context.socket(zmq.ROUTER)
    for socket, endpoint in zip(sockets, endpoints, strict=True):
        socket.bind(endpoint)
    stranger = context.socket(zmq.DEALER)
    stranger.connect(endpoints[1])
    for request in ([b"x"], [b"", b"short"], [b"", bytes(8), b""], [b"", b"\xff" * 8]):
        stranger.send_multipart(request)
    publisher = Publisher(*sockets, b"kv@", lambda: packed(index), buffer_bytes=500, longest_run=30)

    def publish():
        while not stop.wait(0.002):
            index.append(len(index))
            publisher.publish(packed(index[-1:]) if index[-1] < 200 else b"", b"")
            del index[200:]
            publisher.serve()

    thread = threading.Thread(target=publish)
    thread.start()
    try:
        wait_until(lambda: len(index) >= 200)
        with Subscriber(*endpoints) as subscriber:
            subscriber.wait_for(set(range(200)))
            assert subscriber._next < 60
    finally:
        stop.set()
        thread.join()


def test_an_indexer_that_does_not_read_gets_a_snapshot_in_place_of_a_backlog(context, tmp_path):
    endpoint, index = f"ipc://{tmp_path}/indexer", range(0)
    with Subscriber(endpoint) as indexer:
        feed = IndexerFeed(context.socket(zmq.XPUB), endpoint, b"kv@", lambda: packed(index), buffer_bytes=1 << 16)
        indexer.wait_until(lambda: not feed.serve() and indexer.snapshots == 1)
        for number in range(20_000):
            index = range(number + 1)
            feed.publish(packed([number]), b"")
            feed.serve()
        indexer.wait_until(lambda: not feed.serve() and indexer.index == set(index))
        assert indexer.snapshots > 1


@pytest.mark.parametrize(
    ("tokens", "rows", "kept", "block_rows"), [(1, 1, [0, 1, 2, 3, 4], 32), (64, 16, [1, 3], 16)], ids=["rows", "pages"]
)
def test_the_connector_names_each_block_as_vllms_events_do(tokens, rows, kept, block_rows):
    request = SimpleNamespace(block_hashes=[b"\xff" * 24 + (1 << 63 | number).to_bytes(8) for number in range(9)])
    layout = SimpleNamespace(paged=[SimpleNamespace(path="rows", tokens=tokens, rows=rows)])
    pool = SimpleNamespace(enable_kv_cache_events=True, hash_block_size=32)
    named = block_hashes_of(request, 176, pool, layout)
    assert (named.hashes.tolist(), named.block_rows) == ([1 << 63 | number for number in kept], block_rows)
    assert block_hashes_of(request, 16, pool, layout) is None
    pool.enable_kv_cache_events = False
    assert block_hashes_of(request, 176, pool, layout) is None
