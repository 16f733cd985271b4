"""`lmcache server`, with kvtrie's adapter."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from kvtrie.node_process import free_addresses

LMCACHE = Path(sys.executable).with_name("lmcache")


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def lmcache_server(parameters):
    port, http_port = (address.split(":")[1] for address in free_addresses(2))
    adapter = {"type": "plugin", "module_path": "kvtrie.lmcache", "class_name": "KvtrieAdapter"}
    command = [LMCACHE, "server", "--host", "127.0.0.1", "--port", port, "--http-port", http_port]
    command += ["--disable-observability", "--supported-transfer-mode", "engine_driven"]
    command += ["--l1-size-gb", "0.25", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
    with subprocess.Popen([*command, "--l2-adapter", json.dumps(adapter | {"adapter_params": parameters})]) as server:
        try:
            deadline = time.monotonic() + 120
            while not listens(http_port):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield f"tcp://127.0.0.1:{port}"
        finally:
            server.terminate()
