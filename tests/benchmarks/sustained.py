"""A node whose disk is written ten times over, beside a working set and a pinned prompt."""

import collections
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from brevity import size

from kvtrie import _native
from kvtrie.node_process import PROGRAM, NodeProcess

DISK = size(4 << 30, 128 << 20)
LAYERS, HEADS, DIM, TOKENS = 8, 4, 64, size(2048, 256)
WRITERS = 3
EXACT = _native.Provenance("exact", 0)
PROMPT = list(range(TOKENS))
KV = np.random.default_rng(0).random((LAYERS, 2, HEADS, TOKENS, DIM), np.float32).astype(np.float16)


def connect(address):
    geometry = _native.Geometry("float16", [_native.LayerGeometry(HEADS, DIM, DIM, [], False, 1.0)] * LAYERS)
    return _native.Client(
        _native.ClientOptions(address, _native.ModelIdentity("made-up", "", "", geometry), "exact", "raw")
    )


def series_of(node):
    return json.loads(subprocess.check_output([PROGRAM, "status", node.address, "--json"]))["nodes"][0]["series"]


def plain_rate(folder):
    """Of writing as much as the disk holds to one new file, and syncing that."""
    start = time.perf_counter()
    with (folder / "plain").open("wb", buffering=0) as file:
        for _ in range(DISK // KV.nbytes):
            file.write(KV)
        os.fdatasync(file.fileno())
    seconds = time.perf_counter() - start
    (folder / "plain").unlink()
    return DISK / seconds


class Load:
    """Every third prompt joins the working set, which is half of the disk, and so pushes out its oldest."""

    def __init__(self, address):
        self._address, self._numbers, self._going = address, itertools.count(), False
        self._in_use = collections.deque(maxlen=DISK // 2 // KV.nbytes)
        self.gaps, self.reads, self.failed_puts, self.missed_reads, self.hits = [], [], 0, 0, []
        client = connect(address)
        assert client.put(PROMPT, "pinned", list(map(tuple, KV)), EXACT, 60).tokens == TOKENS
        assert client.pin(PROMPT, "pinned", 60).tokens == TOKENS

    def run(self):
        """Writes as much as the disk holds, and returns the bytes a second that the node took."""
        ends, turns, self._going = [time.perf_counter()], iter(range(DISK // KV.nbytes)), True
        writers = [threading.Thread(target=self._write, args=(turns, ends)) for _ in range(WRITERS)]
        readers = [threading.Thread(target=work) for work in (self._use, self._read_pinned)]
        for thread in writers + readers:
            thread.start()
        for thread in writers:
            thread.join()
        subprocess.check_output([PROGRAM, "drop", self._address, "--model", "none"])  # It returns once all is synced.
        seconds, self._going = time.perf_counter() - ends[0], False
        for thread in readers:
            thread.join()
        self.gaps += np.diff(sorted(ends)).tolist()
        return (len(ends) - 1) * KV.nbytes / seconds

    def _write(self, turns, ends):
        client = connect(self._address)
        for _ in turns:
            number = next(self._numbers)
            if client.put(PROMPT, str(number), list(map(tuple, KV)), EXACT, 60).tokens < TOKENS:
                self.failed_puts += 1
                continue
            ends.append(time.perf_counter())
            if number % 3 == 0:
                self._in_use.append(number)

    def _use(self):
        client = connect(self._address)
        while self._going:
            if self._in_use:
                salt = str(random.choice(self._in_use))
                self.hits.append(client.lookup(PROMPT, salt, 60).tokens / TOKENS)
                if self.hits[-1] < 1:  # As an engine would, after its prefill.
                    client.put(PROMPT, salt, list(map(tuple, KV)), EXACT, 60)
            time.sleep(0.002)

    def _read_pinned(self):
        client, loaded = connect(self._address), np.zeros_like(KV)
        while self._going:
            start = time.perf_counter()
            whole = client.get(PROMPT, "pinned", list(map(tuple, loaded)), None, 2).tokens == TOKENS
            self.reads.append(time.perf_counter() - start)
            self.missed_reads += not whole or not np.array_equal(loaded.view(np.uint64), KV.view(np.uint64))
            time.sleep(0.25)


def main(folder, flags):
    with NodeProcess("--data-dir", folder / "node", "--disk", str(DISK), *flags) as node:
        load = Load(node.address)
        plain, ours = np.transpose([(plain_rate(folder), load.run()) for _ in range(size(10, 2))])
        series = series_of(node)
    written, moved = (series[f"kvtrie_disk_{name}_bytes_total"] for name in ("written", "moved"))
    print(f"intake: {np.median(ours) / 1e9:.2f} GB/s, against {np.median(plain) / 1e9:.2f} for a plain file")
    print("its ratio: {:.2f} ({:.2f} to {:.2f})".format(*np.percentile(ours / plain, [50, 25, 75])))
    print(f"write amplification: {(written + moved) / written:.2f}; files: {series['kvtrie_disk_regions']:.0f}")
    print(
        f"puts: {len(load.gaps)} ended, {load.failed_puts} failed; the longest wait for one was {max(load.gaps):.2f} s"
    )
    print(f"pinned reads: {len(load.reads)}, of which {load.missed_reads} missed; slowest {max(load.reads):.2f} s")
    print(f"working set: {np.mean(load.hits):.0%} of its tokens were found")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), sys.argv[1:])
