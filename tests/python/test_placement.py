"""Real nodes and a real client place blocks as docs/formats.md says."""

import json
import subprocess
from collections import Counter
from contextlib import ExitStack

import pytest
from made_up import MadeUpModel
from spec_decoder import placement
from spec_decoder.dtypes import DTYPES
from spec_decoder.geometry import Geometry, Layer, Rope
from spec_decoder.placement import Node
from spec_decoder.prompt import Prompt
from support import wait_until

from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses

GEOMETRY = Geometry(
    next(dtype for dtype in DTYPES if dtype.name == "float32"), [Layer(1, 64, 64, Rope(0, 1.0, []), 0)], False
)


@pytest.mark.parametrize(
    "nodes",
    [
        [Node("a", 1), Node("b", 1), Node("c", 2), Node("d", 1)],
        [Node("a", 1, "x", "1"), Node("b", 3, "x", "1"), Node("c", 1, "x", "2"), Node("d", 1, "y", "1"), Node("e", 2)],
        [Node("a", 1, "x", "1"), Node("b", 1, "x", "1"), Node("c", 1, "x", "2"), Node("d", 1, "x"), Node("e", 1, "x")],
    ],
    ids=["plain", "zones", "hosts"],
)
def test_each_node_holds_the_blocks_that_the_specification_gives_it(nodes):
    addresses, expected = free_addresses(len(nodes)), Counter()

    def status():
        asked = subprocess.run([PROGRAM, "status", addresses[0], "--json"], capture_output=True, check=False)
        return json.loads(asked.stdout)["nodes"]

    with ExitStack() as running:
        for node, address in zip(nodes, addresses, strict=True):
            own = ["--name", node.name, "--weight", str(node.weight), "--zone", node.zone, "--host", node.host]
            process = NodeProcess(*own, "--peers", ",".join(addresses), "--replicas", "3", listen=address)
            running.enter_context(process)
            running.callback(process.process.kill)
        wait_until(lambda: [one["state"] for one in status()] == ["up"] * len(nodes))
        model = MadeUpModel(addresses[0])
        for number in range(100):
            model.put(number, 16)
            chain = Prompt(GEOMETRY, model.tokens(number, 16), weights="made-up").chain()
            expected.update(node.name for node in placement.owners(placement.home(chain, 0, 16), nodes, 3))
        wait_until(lambda: {one["name"]: one.get("segments") for one in status()} == expected)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--host", "127.0.0.1"], "--listen sets the address"),
        (["--peers", "127.0.0.1:0", "--host", "0.0.0.0"], "--listen sets the address"),
        (["--peers", "127.0.0.1:0", "--zone", "a b"], "--zone takes 1 to 253"),
    ],
)
def test_a_bad_zone_or_host_is_refused(flags, complaint):
    with pytest.raises(OSError, match=complaint):
        NodeProcess(*flags)
