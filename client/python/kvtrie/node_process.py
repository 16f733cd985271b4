"""Runs `kvtrie serve` as a child process, for the demo, the benchmarks and the tests."""

import re
import socket
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Self

from kvtrie.launcher import BUNDLED_PROGRAM

PROGRAM = BUNDLED_PROGRAM if BUNDLED_PROGRAM.exists() else Path(sysconfig.get_path("scripts")) / "kvtrie"

_reserved: list[socket.socket] = []


def free_addresses(count: int) -> list[str]:
    """For the nodes of a cluster, which must know each other's addresses before they start.

    A server may listen on each, but the kernel gives the port to nobody else for as long as this process lives.
    """
    holders = [socket.socket() for _ in range(count)]
    for holder in holders:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
    _reserved.extend(holders)
    return [f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders]


class NodeProcess:
    """Listening once it is made. Leaving its `with` block stops it."""

    def __init__(self, *arguments: str | Path, listen: str = "127.0.0.1:0") -> None:
        self._log = tempfile.NamedTemporaryFile(prefix="kvtrie-node-")  # noqa: SIM115 - `stop` closes it.
        self.process = subprocess.Popen([PROGRAM, "serve", "--listen", listen, *arguments], stderr=self._log)
        while not (listening := re.search(r"listening on (\S+)\n", self.logged())):
            if self.process.poll() is not None:
                with self._log:
                    raise OSError(self.logged().strip())
            time.sleep(0.02)
        self.address = listening[1]

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        with self._log:
            return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._log.closed:
            self.stop()

    def logged(self) -> str:
        return Path(self._log.name).read_text()
