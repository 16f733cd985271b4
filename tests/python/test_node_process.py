"""`kvtrie serve` as a process, among processes that die."""

import contextlib
import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from made_up import MadeUpModel
from support import prefill, prompt, same_bits, series, values, wait_until

from kvtrie import _native
from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses
from kvtrie.transformers import connect

# One segment of 64 MiB, in 64 frames.
WRITER = """
import sys, numpy as np
from kvtrie import _native as n
geometry = n.Geometry("float32", [n.LayerGeometry(8, 64, 64, [], False, 1.0)] * 64)
options = n.ClientOptions(sys.argv[1], n.ModelIdentity("w", "", "", geometry), "exact", "raw")
options.set_transport("grpc")
client = n.Client(options)
plane, tokens = np.ones((8, 256, 64), np.float32), list(range(256))
print(client.lookup(tokens, "", 60).tokens, flush=True)
print(client.put(tokens, "", [(plane, plane)] * 64, n.Provenance("exact", 0), 60).tokens)
"""

# Announces a hand-off with an hour to go, and sends nothing.
IDLE_WRITER = """
import sys, numpy as np
from kvtrie import _native as n
geometry = n.Geometry("float32", [n.LayerGeometry(1, 64, 64, [], False, 1.0)])
options = n.ClientOptions(sys.argv[1], n.ModelIdentity("w", "", "", geometry), "exact", "raw")
options.set_transport(sys.argv[2])
client, plane = n.Client(options), np.ones((1, 256, 64), np.float32)
arguments = list(range(256)), [(plane, plane)], n.Provenance("exact", 0), 3600
for salt in sys.stdin:
    client.put(arguments[0], salt, *arguments[1:])
hand_off = client.hand_off(arguments[0], "", *arguments[1:])
hand_off.wait()
"""

# Makes a small put for each line of its input. Then it hands off a segment of 16 MiB, and sends some of its 16 layers.
LAYER_WRITER = """
import sys, numpy as np
from kvtrie import _native as n
geometry = n.Geometry("float32", [n.LayerGeometry(8, 64, 64, [], False, 1.0)] * 16)
options = n.ClientOptions(sys.argv[1], n.ModelIdentity("w", "", "", geometry), "exact", "raw")
options.set_transport(sys.argv[2])
client, plane, tokens = n.Client(options), np.ones((8, 256, 64), np.float32), list(range(256))
for salt in sys.stdin:
    client.put(tokens[:16], salt, [(plane[:, :16], plane[:, :16])] * 16, n.Provenance("exact", 0), 60)
    print(flush=True)
hand_off = client.hand_off(tokens, "", [(plane, plane)] * 16, n.Provenance("exact", 0), 3600)
for layer in range(int(sys.argv[3])):
    hand_off.layer_ready(layer)
print(hand_off.wait().tokens)
"""

# Keeps every answer, and with it the lease. It goes on looking, so that leases are live when it is killed.
LOOKER = """
import itertools, sys
from made_up import MadeUpModel
model, answers = MadeUpModel(sys.argv[1]), []
for count in itertools.count(1):
    answers.append(model.client.lookup(model.tokens(count % 8, 256), "", 60))
    if count == 10_000:
        print(sum(answer.tokens == 256 for answer in answers), flush=True)
"""


class Relay:
    """Passes one connection on to a node, until the client has sent `limit` bytes."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.settimeout(60)
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"

    def pass_on(self, address, limit):
        host, port = address.split(":")
        self.client, self.node = self.listener.accept()[0], socket.create_connection((host, int(port)))
        while limit > 0:
            readable = select.select([self.client, self.node], [], [], 60)[0]
            assert readable
            for source in readable:
                data = source.recv(1 << 16)
                assert data
                (self.node if source is self.client else self.client).sendall(data)
                limit -= len(data) if source is self.client else 0

    def close(self):
        for open_socket in (self.listener, self.client, self.node):
            open_socket.close()


@pytest.fixture
def watched(tmp_path):
    """A node, and a function that reads one of its series."""
    [metrics] = free_addresses(1)

    def gauge(name):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{metrics}/metrics") as reply:
            page = reply.read().decode()
        return series(page, name) if name in page or "sysv" not in name else 0  # UCX's lanes show at their first use.

    with NodeProcess("--data-dir", tmp_path, "--metrics-listen", metrics, "--ucx-transports", "sysv") as node:
        yield node, gauge


@pytest.mark.parametrize(("transport", "lane"), [("auto", "shared_memory"), ("tcp", "tcp"), ("ucx", "sysv")])
def test_a_writer_killed_on_a_direct_connection_leaves_nothing(watched, transport, lane):
    node, gauge = watched
    with subprocess.Popen(
        [sys.executable, "-c", IDLE_WRITER, node.address, transport], stdin=subprocess.PIPE
    ) as writer:

        def a_put_goes_directly():
            os.write(writer.stdin.fileno(), f"{time.time_ns()}\n".encode())
            return gauge(f'kvtrie_direct_transfers_total{{lane="{lane}"}}') > 0

        try:
            wait_until(a_put_goes_directly)
            writer.stdin.close()
            wait_until(lambda: gauge("kvtrie_arriving_entries") == 1)
        finally:
            writer.kill()
    wait_until(lambda: gauge("kvtrie_arriving_entries") == gauge("kvtrie_direct_connections") == 0)


def test_a_writer_killed_halfway_leaves_nothing(watched):
    node, gauge = watched
    relay = Relay()
    with subprocess.Popen([sys.executable, "-c", WRITER, relay.address], stdout=subprocess.DEVNULL) as writer:
        relay.pass_on(node.address, 32 << 20)
        wait_until(lambda: gauge("kvtrie_stored_bytes") > 16 << 20)
        writer.kill()
    relay.close()

    wait_until(lambda: gauge("kvtrie_stored_bytes") == gauge("kvtrie_memory_bytes") == 0)
    assert gauge("kvtrie_abandoned_writes_total") == 1
    for found_before in (b"0", b"256"):
        printed = subprocess.check_output([sys.executable, "-c", WRITER, node.address])
        assert printed.split() == [found_before, b"256"]


@pytest.mark.parametrize(("transport", "lane"), [("auto", "shared_memory"), ("tcp", "tcp"), ("ucx", "sysv")])
def test_a_writer_killed_halfway_on_a_direct_connection_is_missed_and_replaced(watched, transport, lane):
    node, gauge = watched
    geometry = _native.Geometry("float32", [_native.LayerGeometry(8, 64, 64, [], False, 1.0)] * 16)
    identity, tokens = _native.ModelIdentity("w", "", "", geometry), list(range(256))
    reader = _native.Client(_native.ClientOptions(node.address, identity, "exact", "raw"))

    def direct_transfers():
        return gauge(f'kvtrie_direct_transfers_total{{lane="{lane}"}}')

    @contextlib.contextmanager
    def direct_writer(layers):
        """Its hand-off starts when its input is closed."""
        command = [sys.executable, "-c", LAYER_WRITER, node.address, transport, str(layers)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as writer:

            def a_put_goes_directly():
                before = direct_transfers()
                writer.stdin.write(f"{time.time_ns()}\n".encode())
                assert writer.stdout.readline()
                return direct_transfers() > before

            try:
                wait_until(a_put_goes_directly)
                yield writer
            finally:
                writer.kill()

    with direct_writer(layers=8) as writer:
        stored, memory, transfers = gauge("kvtrie_stored_bytes"), gauge("kvtrie_memory_bytes"), direct_transfers()
        writer.stdin.close()
        wait_until(lambda: gauge("kvtrie_stored_bytes") >= stored + (8 << 20))
        wait_until(lambda: direct_transfers() > transfers)
        assert reader.lookup(tokens, "", 60).tokens == 0
    wait_until(lambda: gauge("kvtrie_stored_bytes") == stored and gauge("kvtrie_memory_bytes") <= memory)
    assert (gauge("kvtrie_abandoned_writes_total"), gauge("kvtrie_arriving_entries")) == (1, 0)
    assert reader.lookup(tokens, "", 60, wait=True).tokens == 0

    with direct_writer(layers=16) as writer:
        writer.stdin.close()
        assert int(writer.stdout.readline()) == 256
    loaded = np.zeros((16, 2, 8, 256, 64), np.float32)
    assert reader.get(tokens, "", [tuple(layer) for layer in loaded], None, 60).tokens == 256
    assert (loaded == 1).all()


def test_a_client_killed_after_many_lookups_leaves_nothing_leased(watched):
    node, gauge = watched
    model = MadeUpModel(node.address)
    for number in range(8):
        model.put(number)
    command = [sys.executable, "-c", LOOKER, node.address]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE) as looker:
        try:
            assert int(looker.stdout.readline()) == 10_000
            assert gauge("kvtrie_leased_bytes") >= 8 * 256 * 512
        finally:
            looker.kill()
    wait_until(lambda: gauge("kvtrie_leased_bytes") == 0)
    assert gauge("kvtrie_pinned_bytes") == 0


def test_sigterm_stops_a_node_cleanly_and_it_keeps_its_contents(tmp_path, model):
    tokens = prompt(600)
    cache = prefill(model, tokens)
    with NodeProcess("--data-dir", tmp_path, "--memory", "16MiB", "--disk", "1gb") as node:
        store = connect(node.address, model)
        store.put(tokens, cache)
        assert node.stop() == 0
    with NodeProcess("--data-dir", tmp_path, listen=node.address):
        assert same_bits(values(store.get(tokens).cache), values(cache))


def test_a_crash_keeps_what_had_reached_the_disk(tmp_path, model):
    tokens = prompt(200)
    cache = prefill(model, tokens)
    with NodeProcess("--data-dir", tmp_path) as node:
        store = connect(node.address, model)
        sent = store.put(tokens, cache).bytes
        wait_until(lambda: counter(node, "kvtrie_disk_written_bytes_total") > sent)  # The record comes last.
        node.process.kill()
    with NodeProcess("--data-dir", tmp_path, listen=node.address):
        assert same_bits(values(store.get(tokens).cache), values(cache))


def folder_bytes(folder):
    total = 0
    for file in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def counter(node, name):
    return json.loads(subprocess.check_output([PROGRAM, "status", node.address, "--json"]))["nodes"][0]["series"][name]


def sync(node):
    """A drop returns once all earlier writes would outlast a crash."""
    subprocess.check_output([PROGRAM, "drop", node.address, "--model", "no such model", "--timeout", "60s"])


def test_a_full_disk_tier_outlasts_a_crash_and_stays_inside_its_limit(tmp_path):
    limit, kept = 16 << 20, range(8)
    flags = ("--data-dir", tmp_path, "--memory", "4MiB", "--disk", str(limit))

    def write(numbers):
        """Three times the limit. The blocks in use stay, so garbage has to be collected around them."""
        for number in numbers:
            model.put(number)
            assert model.get(kept[number % len(kept)]) == 256
            assert folder_bytes(tmp_path) <= limit
        assert counter(node, "kvtrie_disk_write_failures_total") == 0

    with NodeProcess(*flags) as node:
        model = MadeUpModel(node.address, heads=2)
        for number in kept:
            model.put(number)
        write(range(8, 200))
        sync(node)
        for number in range(200, 204):
            model.put(number)
        node.process.kill()
    with NodeProcess(*flags, listen=node.address) as node:
        model = MadeUpModel(node.address, heads=2)
        assert {model.get(number) for number in range(180, 200)} == {256}
        # A last write may outlast the crash beside its victim. The start then evicts what was written first.
        lost = [number for number in kept if model.get(number) < 256]
        assert len(lost) <= counter(node, "kvtrie_evictions_total") <= 4
        for number in lost:
            model.put(number)
        assert folder_bytes(tmp_path) > limit * 0.6
        write(range(300, 492))


@pytest.fixture
def small_file_system(tmp_path):
    """16 MiB that a child has mounted for itself alone."""
    script = 'mount -t tmpfs -o size=16m none "$0" && echo mounted && read -r _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n", "this test needs user namespaces"
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def test_a_full_file_system_costs_hits_and_not_the_process(small_file_system):
    flags, ballast = ("--data-dir", small_file_system / "data", "--memory", "4MiB"), small_file_system / "ballast"
    with NodeProcess(*flags) as node:
        model = MadeUpModel(node.address)
        model.put(0)
        sync(node)
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            ballast.write_bytes(bytes(16 << 20))
        for number in range(1, 60):
            model.put(number)
            assert model.get(number) == 256
        assert counter(node, "kvtrie_disk_write_failures_total") > 0
        assert (model.get(0), min(model.get(number) for number in range(1, 60))) == (256, 0)
        assert node.logged().count("the disk tier refuses writes") == 1
        assert node.stop() == 0
    with NodeProcess(*flags, listen=node.address) as node:
        model = MadeUpModel(node.address)
        model.put(100)
        assert (model.get(0), model.get(100)) == (256, 256)


def test_a_frozen_node_costs_a_miss_and_not_a_hang(node, model):
    tokens = prompt(40)
    cache, store = prefill(model, tokens), connect(node.address, model, timeout=1)
    wait_until(lambda: store.put(tokens, cache).tokens == 40)
    node.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(node.process.pid, os.WUNTRACED)
        assert (store.get(tokens).reason, store.put(tokens, cache).reason) == ("deadline_exceeded",) * 2
    finally:
        node.process.send_signal(signal.SIGCONT)
    wait_until(lambda: store.get(tokens).tokens == 40)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_misses_and_can_drop_its_store(node, model):
    tokens = prompt(40)
    stores = [connect(node.address, model)]
    stores[0].put(tokens, prefill(model, tokens))
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            os._exit(stores.pop().get(tokens).reason != "stale")
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert stores[0].get(tokens).tokens == 40


def test_a_folder_in_use_is_refused(node, tmp_path):
    with pytest.raises(OSError, match="in use by another node"):
        NodeProcess("--data-dir", tmp_path / "data")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--listen", "7420"], "HOST:PORT"),
        (["--memory", "lots"], "--memory"),
        (["--memory", "-1"], "--memory: write a whole, positive size"),
        (["--memory", "1.5GiB"], "such as 1536MiB"),
        (["--data-dir", ""], "name is empty"),
        (["--memory", "1KiB"], "--memory must be at least 4MiB"),
        (["--disk", "1GiB"], "requires --data-dir"),
        (["--peers", "{own},nowhere"], "--peers: 'nowhere' is not an address: write HOST:PORT"),
        (["--peers", "{own},{other}", "--replicas", "3"], "--replicas 3 is more than the 2 nodes of --peers"),
        (["--replicas", "2"], "more than this one node"),
        (["--peers", "{other}"], "--peers must list every node"),
        (["--ttl", "90"], "--ttl"),
    ],
)
def test_a_bad_flag_stops_the_node_and_is_named(arguments, cause):
    own, other = free_addresses(2)
    flags = [flag.format(own=own, other=other) for flag in arguments]
    command = [PROGRAM, "serve", *flags, *([] if "--listen" in flags else ["--listen", own])]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert finished.returncode != 0
    assert cause in finished.stderr


def test_the_extension_exports_one_symbol_and_does_not_link_rocksdb():
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "--format=just-symbols", _native.__file__])
    assert exported.split() == [b"PyInit__native"]
    libraries = subprocess.check_output(["ldd", _native.__file__])
    assert b"grpc" in libraries
    assert b"rocksdb" not in libraries
