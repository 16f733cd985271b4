"""Runs `lmcache server`, with LMCache's own benchmark in the place of an engine."""

import re
import subprocess

from lmcache_process import LMCACHE, lmcache_server


def request_twice(url):
    """Returns the first request's hits, and the checksum of the pages that the second loaded."""
    command = [LMCACHE, "bench", "server", "--rpc-url", url, "--url", "", "--mode", "cpu", "--end", "1"]
    command += ["--kvcache-shape-spec", "(2,128,16,2,64):float16:3", "--num-blocks", "128"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120, check=False).stdout
    return re.search(r"cold\] LOOKUP: (\S+)", printed)[1], re.search(r"warm\] CHECKSUM: (\w+)", printed)[1]


def test_a_new_server_gives_the_engine_the_pages_that_another_stored(node, checkpoint):
    parameters = {"address": node.address, "model": "test-model", "checkpoint": str(checkpoint)}
    parameters |= {"trust_engines": True, "engine": "bench"}
    with lmcache_server(parameters) as url:
        hits, checksum = request_twice(url)
        assert hits == "0/2"
    with lmcache_server(parameters) as url:
        assert request_twice(url) == ("2/2", checksum)
