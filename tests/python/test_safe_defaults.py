"""What a node and a client expose with default settings."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import h2.connection
import h2.exceptions
import psutil
import pytest
from made_up import MadeUpModel

from kvtrie import checkpoint
from kvtrie.files import cache_folder
from kvtrie.node_process import PROGRAM, NodeProcess

AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]

FORKING = """
import os, signal, sys
from made_up import MadeUpModel
from kvtrie import _native
parent = MadeUpModel(sys.argv[1])
if sys.argv[2] == "used":
    parent.put(0)
    found = parent.client.lookup(parent.tokens(0, 256), "", 60)
if (child := os.fork()) == 0:
    signal.alarm(30)
    for model in (parent, MadeUpModel(sys.argv[1])):
        tokens, kv, exact = model.tokens(1, 16), [tuple(model.kv(1, 16))], _native.Provenance("exact", 0)
        hand_off = model.client.hand_off(tokens, "", kv, exact, 60)
        hand_off.announced(), hand_off.all_ready()
        outcomes = hand_off.wait(), model.client.put(tokens, "", kv, exact, 60), model.client.lookup(tokens, "", 60)
        print(*{outcome.reason for outcome in outcomes}, flush=True)
    sys.exit()  # With the destructors.
assert os.waitpid(child, 0)[1] == 0
parent.put(2)
assert parent.get(2) == 256
"""


def listening_ports(process):
    return {one.laddr.port for one in psutil.Process(process).net_connections() if one.status == psutil.CONN_LISTEN}


@pytest.fixture
def as_another_user():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        program = [*(["sudo"] if os.geteuid() else []), *AS_NOBODY, shutil.copy(PROGRAM, folder)]
        yield lambda *words: subprocess.run([*program, *words], capture_output=True, text=True)


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "127.0.0.7:0", "localhost:0", "[::1]:0"])
def test_on_loopback_only_the_nodes_own_user_may_call(as_another_user, listen):
    with NodeProcess(listen=listen) as node:
        model = MadeUpModel(node.address)
        model.put(0)
        for command in (["status"], ["drop", "--model", "made-up"]):
            refused = as_another_user(*command, node.address)
            assert refused.returncode != 0
            assert "only the user that runs the node" in refused.stdout + refused.stderr
        assert model.get(0) == 256


def test_allow_anonymous_lets_other_users_in(as_another_user):
    with NodeProcess("--allow-anonymous") as node:
        assert as_another_user("status", node.address).returncode == 0


@pytest.mark.parametrize(("flags", "transport"), [([], "auto"), ([], "ucx"), (["--ucx-transports", "sysv"], "ucx")])
def test_a_node_has_one_port_and_a_client_none(flags, transport):
    before = listening_ports(os.getpid())
    with NodeProcess(*flags) as node:
        ports = listening_ports(node.process.pid)
        model = MadeUpModel(node.address, transport=transport)
        for number in range(3):
            model.put(number)
        assert listening_ports(node.process.pid) == ports
        assert len(ports) == 1
        assert listening_ports(os.getpid()) == before


def test_nothing_in_a_data_folder_is_open_to_other_users(tmp_path):
    with NodeProcess("--data-dir", tmp_path / "new" / "data") as node:
        MadeUpModel(node.address).put(0)
    paths = list(tmp_path.rglob("*"))
    assert any(path.suffix == ".region" for path in paths)
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_the_cache_is_private_and_what_others_could_have_written_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setenv("KVTRIE_CACHE_DIR", str(tmp_path / "cache"))
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(b"weights")
    digest = checkpoint.files_digest([weights])
    [remembered] = cache_folder("digests").iterdir()
    assert [path.stat().st_mode & 0o777 for path in remembered.parents[:2]] == [0o700, 0o700]

    remembered.write_bytes(bytes(32))
    remembered.parent.chmod(0o777)
    assert checkpoint.files_digest([weights]) == digest
    assert remembered.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("before_fork", "reason"), [("used", "unavailable"), ("unused", "ok")])
def test_a_forked_child_harms_neither_itself_nor_its_parent(node, before_fork, reason):
    command = [sys.executable, "-c", FORKING, node.address, before_fork]
    ended = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout.split()) == (0, [reason, reason]), ended.stderr


def test_messages_that_never_end_take_bounded_memory_and_streams():
    """Each is 8 MiB, less one byte, so gRPC holds it and no handler sees it."""
    size = 8 << 20
    headers = {":method": "POST", ":scheme": "http", ":path": "/kvtrie.v1.CacheService/Lookup", ":authority": "node"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    with NodeProcess() as node:
        host, port = node.address.rsplit(":", 1)
        with socket.create_connection((host, port), timeout=2) as line:
            http = h2.connection.H2Connection()
            http.initiate_connection()
            line.sendall(http.data_to_send())
            http.receive_data(line.recv(65536))
            assert http.remote_settings.max_concurrent_streams == 8192
            with contextlib.suppress(OSError):  # The node stops reading, or hangs up.
                for stream in range(1, 2 * 160, 2):
                    http.send_headers(stream, list(headers.items()))
                    http.send_data(stream, b"\0" + size.to_bytes(4))
                    with contextlib.suppress(h2.exceptions.ProtocolError):  # It has ended the call.
                        send_zeros(line, http, stream, size - 1)
        peak = Path(f"/proc/{node.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        assert int(peak) < 512 * 1024
        MadeUpModel(node.address).put(0)


def send_zeros(line, http, stream, left):
    while left > 0:
        window = max(http.local_flow_control_window(stream), 0)  # A node that is short of memory shrinks it.
        if piece := min(left, window, http.max_outbound_frame_size):
            http.send_data(stream, bytes(piece))
            left -= piece
        line.sendall(http.data_to_send())
        if not piece:
            if not (received := line.recv(65536)):
                raise ConnectionResetError
            http.receive_data(received)
