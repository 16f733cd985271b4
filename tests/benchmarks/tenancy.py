"""What TLS, scrapes and another tenant's flood cost. docs/performance.md has figures."""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import urllib.request
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import numpy as np
from brevity import size

from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses

sys.path.append(str(Path(__file__).parents[1] / "python"))
from authority import Authority, flags_of
from made_up import MadeUpModel

ROUNDS = size(9, 1)
CALLS = ("put", "lookup", "get")


def kvtrie_json(*words):
    return json.loads(subprocess.check_output([PROGRAM, *words, "--json"]))


def spread(ratios):
    return "{:.2f} ({:.2f} to {:.2f})".format(*np.percentile(ratios, [50, 25, 75]))


def bench(address, *flags):
    """Calls a second, each of 8 MiB."""
    calls = kvtrie_json("bench", address, "--codec", "raw", "--duration", size("500ms", "50ms"), *flags)
    return [calls[name]["calls_per_second"] for name in CALLS]


@contextmanager
def repeating(step, pause=0.0):
    stop = threading.Event()

    def repeat():
        while not stop.wait(pause):
            step()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def tls_cost(authority):
    with ExitStack() as held:
        plain = held.enter_context(NodeProcess())
        authority.admit(a=None)
        with_tenants = held.enter_context(NodeProcess(*authority.node_flags()))
        by_token = [with_tenants.address, *flags_of(authority.token("a"))]
        print("| With TLS, over without | Put | Lookup | Get |")
        for name, transport in (("TCP", "tcp"), ("Shared memory", "auto"), ("gRPC", "grpc")):
            flags = ("--transport", transport)
            ratios = [np.divide(bench(*by_token, *flags), bench(plain.address, *flags)) for _ in range(ROUNDS)]
            print(f"| {name} | {' | '.join(map(spread, np.transpose(ratios)))} |", flush=True)


def scrape_cost():
    [metrics] = free_addresses(1)

    def scrape():
        with urllib.request.urlopen(f"http://{metrics}/metrics") as page:
            page.read()

    with NodeProcess("--metrics-listen", metrics) as scraped, NodeProcess() as plain:

        def cpu_seconds():
            ticks = Path(f"/proc/{scraped.process.pid}/stat").read_text().split()[13:15]
            return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

        before = cpu_seconds()
        scrapes = size(1000, 10)
        for _ in range(scrapes):
            scrape()
        print(f"A scrape takes the node {(cpu_seconds() - before) * 1000 / scrapes:.2f} ms of CPU")
        with repeating(scrape, 1.0):
            ratios = [np.divide(bench(scraped.address), bench(plain.address)) for _ in range(3 * ROUNDS)]
    print(f"| Scraped each second, over never | {' | '.join(map(spread, np.transpose(ratios)))} |", flush=True)


def hit_rate(authority, flooded):
    """Of a tenant that keeps to its quota. It gets prompts of 128 KiB by Zipf's law, and puts those that miss."""
    addresses = free_addresses(3)
    flags = [*authority.node_flags(), "--peers", ",".join(addresses), "--memory", "64MiB"]
    with ExitStack() as held:
        for address in addresses:
            held.enter_context(NodeProcess(*flags, listen=address))

        def nodes():
            return kvtrie_json("status", addresses[0], *flags_of(authority.token("ops")))["nodes"]

        while any(node["state"] != "up" for node in nodes()):
            pass
        quiet, loud = (MadeUpModel(addresses[0], **authority.token(name)) for name in ("quiet", "loud"))
        numbers = count()
        for _ in range(4 if flooded else 0):
            held.enter_context(repeating(lambda: loud.put(next(numbers))))
        asked = random.Random(0).choices(range(200), [1 / rank for rank in range(1, 201)], k=size(2000, 50))
        hits = 0
        for number in asked:
            if quiet.get(number):
                hits += 1
            else:
                quiet.put(number)
        received, capacity = (
            sum(node["series"][f"kvtrie_{name}_bytes{end}"] for node in nodes())
            for name, end in (("received", "_total"), ("capacity", ""))
        )
    return f"{hits / len(asked):.2%} hit, while the nodes received {received / capacity:.1f} times their capacity"


def flood_cost(authority):
    authority.admit(quiet="40%", loud=None)
    print("Alone:", hit_rate(authority, flooded=False))
    print("Beside a flood:", hit_rate(authority, flooded=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        signer = Authority(Path(folder))
        tls_cost(signer)
        scrape_cost()
        flood_cost(signer)
