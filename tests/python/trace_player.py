"""Plays a trace through real nodes, with tiny frames. As a program, it compares them with `kvtrie replay`."""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from kvtrie import _native
from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses

BLOCK_TOKENS = 256
_DIM = 4
_SECONDS = 60


def kvtrie_json(*arguments):
    return json.loads(subprocess.check_output([PROGRAM, *map(str, arguments), "--json"]))


def sizing_flags():
    return "--layers", 1, "--heads", 1, "--head-dim", _DIM, "--value-bytes", 4, "--block-tokens", BLOCK_TOKENS


def await_cluster(addresses):
    while [node["state"] for node in kvtrie_json("status", addresses[0])["nodes"]] != ["up"] * len(addresses):
        time.sleep(0.1)


class Player:
    """Each of a trace's blocks becomes one of a node's."""

    def __init__(self, address):
        geometry = _native.Geometry("float32", [_native.LayerGeometry(1, _DIM, _DIM, [], False, 1.0)])
        identity = _native.ModelIdentity("trace", "", "", geometry)
        self._client = _native.Client(_native.ClientOptions(address, identity, "exact", "raw"))
        self._numbers = {}

    def serve(self, ids):
        """Gets what is stored, checks it, and puts the rest. Returns the blocks that hit."""
        column = np.repeat([self._numbers.setdefault(id_, len(self._numbers)) for id_ in ids], BLOCK_TOKENS)
        tokens = column.tolist()
        kv = np.broadcast_to(column[:, None], (2, 1, len(tokens), _DIM)).astype(np.float32, order="C")
        loaded = np.zeros_like(kv)
        hit = self._client.get(tokens, "", [tuple(loaded)], None, _SECONDS).tokens
        assert np.array_equal(loaded[:, :, :hit], kv[:, :, :hit])
        sent = self._client.put(tokens, "", [tuple(kv)], _native.Provenance("exact", 0), _SECONDS)
        assert (sent.tokens, sent.reason) == (len(tokens), "ok")
        return hit // BLOCK_TOKENS


def compare(trace, blocks, nodes=1, policy="reuse", replicas=1):
    """Runs nodes with the disk that `replay` advises for that many blocks, and replays what they turn out to hold."""
    lines = sorted(map(json.loads, Path(trace).read_text().splitlines()), key=lambda line: line["timestamp"])
    advice = kvtrie_json("replay", trace, "--capacity-blocks", blocks, "--policy", "lru", *sizing_flags())
    addresses = free_addresses(nodes)
    flags = ["--disk", str(advice["disk_bytes"] * replicas // nodes), "--policy", policy]
    flags += ["--peers", ",".join(addresses), "--replicas", str(replicas)] if nodes > 1 else []
    with ExitStack() as held:
        for address in addresses:
            folder = held.enter_context(tempfile.TemporaryDirectory())
            held.enter_context(NodeProcess("--data-dir", folder, *flags, listen=address))
        await_cluster(addresses)
        player = Player(addresses[0])
        hits = sum(player.serve(line["hash_ids"]) for line in lines)
        reports = kvtrie_json("status", addresses[0])["nodes"]

    def total(name):
        return sum(node["series"][f"kvtrie_{name}"] for node in reports)

    stored = int(total("segments")) // replicas
    replayed = kvtrie_json("replay", trace, "--capacity-blocks", stored, "--nodes", nodes, "--policy", policy)
    return {
        "blocks": stored,
        "real": hits / replayed["requested_blocks"],
        "replay": replayed["hit_ratio"],
        "lru": replayed["lru_hit_ratio"],
        "unwritten": total("unwritten_bytes_total") / total("received_bytes_total"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("blocks", type=int, nargs="+")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--policy", default="reuse")
    options = parser.parse_args()
    for capacity in options.blocks:
        print(compare(options.trace, capacity, options.nodes, options.policy, options.replicas), flush=True)
