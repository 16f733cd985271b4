"""A network namespace that has only loopback, for benchmarks that listen widely or make devices."""

import os
import subprocess
import sys

_MARK = "KVTRIE_BENCHMARK_ISOLATED"


def isolate():
    """Starts this program again in one, unless it is there."""
    if _MARK not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {_MARK: "1"})
    ip("link set lo up")


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)
