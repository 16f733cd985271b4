"""Whole gets of raw KV that a node reads from disk, against a plain read of a file. docs/performance.md has figures."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from brevity import size

from kvtrie import _native
from kvtrie.node_process import NodeProcess

LAYERS, HEADS, TOKENS, DIM = 4, 8, 2048, 64
PROMPTS = [list(range(first, first + TOKENS)) for first in range(12)]
ROUNDS = size(15, 1)


def drop_page_cache(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill_page_cache(folder):
    for path in folder.rglob("*.region"):
        path.read_bytes()


def main(folder, node):
    kv = np.random.default_rng(0).random((LAYERS, 2, HEADS, TOKENS, DIM), np.float32)
    loaded = np.zeros_like(kv)
    geometry = _native.Geometry("float32", [_native.LayerGeometry(HEADS, DIM, DIM, [], False, 1.0)] * LAYERS)
    identity = _native.ModelIdentity("made-up", "", "", geometry)
    client = _native.Client(_native.ClientOptions(node.address, identity, "exact", "raw"))
    for prompt in PROMPTS:
        client.put(prompt, "", list(map(tuple, kv)), _native.Provenance("exact", 0), 60)
    (folder / "plain").write_bytes(kv.tobytes() * len(PROMPTS))
    time.sleep(3)  # For the node's last flush.

    def read_plain():
        with (folder / "plain").open("rb", buffering=0) as file:
            while file.readinto(loaded):
                pass

    def get():
        for prompt in PROMPTS:
            found = client.lookup(prompt, "", 60)
            assert client.get(prompt, "", list(map(tuple, loaded)), found, 60).tokens == TOKENS

    def rate(read, cold):
        if cold:
            drop_page_cache(folder)
        loaded.fill(0)
        start = time.perf_counter()
        read()
        seconds = time.perf_counter() - start
        assert np.array_equal(loaded, kv)
        return len(PROMPTS) * kv.nbytes / 1e9 / seconds

    print("| Page cache | Plain read, GB/s | Get, GB/s | Ratio |")
    for cold in (True, False):
        fill_page_cache(folder)
        plain, ours = np.transpose([(rate(read_plain, cold), rate(get, cold)) for _ in range(ROUNDS)])
        ratios = "{:.2f} ({:.2f} to {:.2f})".format(*np.percentile(ours / plain, [50, 25, 75]))
        print(f"| {'cold' if cold else 'warm'} | {np.median(plain):.1f} | {np.median(ours):.1f} | {ratios} |")


if __name__ == "__main__":
    # Memory holds a quarter of the prompts, and they are read in turn, so it serves none.
    with tempfile.TemporaryDirectory() as name, NodeProcess("--data-dir", f"{name}/node", "--memory", "128MiB") as node:
        main(Path(name), node)
