"""Many hand-offs at once, and a slow node among sound ones. docs/performance.md has figures."""

import itertools
import json
import re
import resource
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from brevity import size

from kvtrie import _native
from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses

TOKENS = 8192
EXACT = _native.Provenance("exact", 0)
SECONDS = 600
_salts = map(str, itertools.count())


def states(address):
    status = json.loads(subprocess.check_output([PROGRAM, "status", address, "--json"]))
    return [node["state"] for node in status["nodes"]]


@contextmanager
def cluster(count, mebibytes):
    addresses = free_addresses(count)
    with ExitStack() as held:
        flags = ("--memory", f"{mebibytes}MiB", "--peers", ",".join(addresses))
        nodes = [held.enter_context(NodeProcess(*flags, listen=address)) for address in addresses]
        while states(addresses[0]) != ["up"] * count:
            time.sleep(0.1)
        yield nodes


def connect(address, layers, dim):
    geometry = _native.Geometry("float16", [_native.LayerGeometry(1, dim, dim, [], False, 1.0)] * layers)
    options = _native.ClientOptions(address, _native.ModelIdentity("benchmark", "", "", geometry), "exact", "raw")
    options.set_transport("tcp")
    return _native.Client(options)


def make_kv(layers, dim, tokens=TOKENS):
    return [tuple(layer) for layer in np.random.default_rng(0).random((layers, 2, 1, tokens, dim)).astype(np.float16)]


def status_of(node, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[1])


def fill(nodes, mebibytes):
    client, kv, tokens = connect(nodes[0].address, 4, 64), make_kv(4, 64), list(range(TOKENS))
    for _ in range(len(nodes) * (mebibytes << 20) * 5 // 8 // np.array(kv).nbytes):  # Each is stored twice.
        assert client.put(tokens, next(_salts), kv, EXACT, SECONDS).tokens == TOKENS


def open_hand_offs():
    """Each has sent one of its two layers when the nodes are looked at. The nodes are full, and evict half for them."""
    count, mebibytes = size(2000, 20), size(1024, 64)
    kv, tokens = make_kv(2, 8), list(range(TOKENS))
    with cluster(4, mebibytes) as nodes:
        fill(nodes, mebibytes)
        clients = [connect(nodes[index % 4].address, 2, 8) for index in range(count // 10)]
        salts = [next(_salts) for _ in range(count)]
        hand_offs = []
        for client, salt in zip(itertools.cycle(clients), salts, strict=False):
            hand_offs.append(client.hand_off(tokens, salt, kv, EXACT, SECONDS))
            assert hand_offs[-1].announced()
            hand_offs[-1].layer_ready(0)
        threads = max(status_of(node, "Threads") for node in nodes)
        for hand_off in hand_offs:
            hand_off.all_ready()
        sent = sum(hand_off.wait().tokens == TOKENS for hand_off in hand_offs)
        threads = max(threads, *(status_of(node, "Threads") for node in nodes))
        loaded = [tuple(map(np.zeros_like, layer)) for layer in kv]
        read = sum(clients[0].get(tokens, salt, loaded, None, SECONDS).tokens == TOKENS for salt in salts)
        assert np.array_equal(loaded, kv)
        peak = max(status_of(node, "VmHWM") for node in nodes) // 1024
    print(f"4 nodes held {count} open hand-offs of {len(clients)} clients. {sent} ended whole, and {read} read back.")
    print(f"A node had at most {threads} threads and {peak} MiB, with --memory {mebibytes}MiB.", flush=True)


def admitted_mebibytes(count):
    """Of hand-offs that the nodes take whole, until they first refuse one."""
    kv, tokens = make_kv(2, 8), list(range(TOKENS))
    with cluster(count, size(256, 8)) as nodes:
        client, hand_offs = connect(nodes[0].address, 2, 8), []
        while (hand_off := client.hand_off(tokens, next(_salts), kv, EXACT, SECONDS)).announced():
            hand_offs.append(hand_off)
        admitted = len(hand_offs) * np.array(kv).nbytes >> 20
        del hand_offs, hand_off
    return admitted


@contextmanager
def mostly_stopped(node):
    done = threading.Event()

    def cycle():
        while not done.is_set():
            node.process.send_signal(signal.SIGSTOP)
            done.wait(0.9)
            node.process.send_signal(signal.SIGCONT)
            done.wait(0.1)

    thread = threading.Thread(target=cycle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def slow_node():
    """Each round has new clients, which know of no slow node. A hand-off counts until its reader has it all."""
    kv, tokens = make_kv(4, 64, 4096), list(range(4096))
    loaded = [tuple(map(np.zeros_like, layer)) for layer in kv]

    def time_calls(address):
        writer, reader = connect(address, 4, 64), connect(address, 4, 64)
        puts, hand_offs = [], []
        for _ in range(size(41, 2)):
            time.sleep(0.023)
            began = time.perf_counter()
            assert writer.put(tokens, next(_salts), kv, EXACT, SECONDS).tokens == len(tokens)
            puts.append(time.perf_counter() - began)
            time.sleep(0.023)
            began, salt = time.perf_counter(), next(_salts)
            hand_off = writer.hand_off(tokens, salt, kv, EXACT, SECONDS)
            assert hand_off.announced()
            hand_off.all_ready()
            found = reader.lookup(tokens, salt, SECONDS, True)
            assert reader.get(tokens, salt, loaded, found, SECONDS).tokens == len(tokens)
            hand_offs.append(time.perf_counter() - began)
            hand_off.wait()
        return np.percentile([puts, hand_offs], [50, 90], axis=1) * 1e3

    healthy, slowed = [], []
    with cluster(6, 256) as nodes:
        time_calls(nodes[0].address)
        for _ in range(size(7, 1)):
            healthy.append(time_calls(nodes[0].address))
            with mostly_stopped(nodes[5]):
                slowed.append(time_calls(nodes[0].address))
                seen = states(nodes[0].address)
            time.sleep(size(3, 0))  # For the repairs.
    print(f"With one of 6 nodes stopped nine tenths of the time, status shows {sorted(seen)}")
    ratios = np.median(np.divide(slowed, healthy), axis=0)
    for (row, measure), (column, call) in itertools.product(
        enumerate(("median", "p90")), enumerate(("put", "hand-off"))
    ):
        before, after = (np.median(times, axis=0)[row, column] for times in (healthy, slowed))
        print(f"{measure} {call} of 4 MiB: {before:.1f} ms healthy, {after:.1f} ms slowed, {ratios[row, column]:.2f}x")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    open_hand_offs()
    print(
        ", ".join(f"{count} nodes admit {admitted_mebibytes(count)} MiB" for count in size((2, 4, 8), (2,))), flush=True
    )
    slow_node()
