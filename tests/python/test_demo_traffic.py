"""The demo as deploy/compose.yaml runs it: on a node that is running, and without end."""

import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import urlopen

from kvtrie.node_process import free_addresses


def test_the_demo_keeps_going_on_a_given_node_and_serves_its_series(model_folder, node, tmp_path):
    (tmp_path / "document.txt").write_text("w5 w6 w7 w8 " * 50)
    (metrics,) = free_addresses(1)
    flags = [f"--address={node.address}", "--keep-going", f"--metrics-listen={metrics}", "--quality=exact"]
    command = [sys.executable, "-m", "kvtrie.demo", "--model", model_folder, "--prompt", tmp_path / "document.txt"]

    def served(operation):
        with suppress(OSError), urlopen(f"http://{metrics}/metrics") as page:
            series = rf'kvtrie_client_served_tokens_total{{operation="{operation}"}} (\S+)'
            return float(re.search(series, page.read().decode())[1])
        return 0

    # A shell's background job ignores SIGINT, and so would the demo.
    interruptible = ["env", "--default-signal=INT"]
    with subprocess.Popen([*interruptible, *command, *flags], stdout=subprocess.PIPE, text=True) as demo:
        try:
            deadline = time.monotonic() + 300
            while not (served("get") and served("put")):
                assert demo.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            demo.send_signal(signal.SIGINT)
            assert f"The node is at {node.address}." in demo.communicate(timeout=60)[0]
            assert demo.returncode == 0
        finally:
            demo.kill()
