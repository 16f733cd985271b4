"""Where a node's settings come from, what it logs, and how it stops."""

import json
import os
import resource
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack

import numpy as np
import pytest
from made_up import MadeUpModel
from support import series, wait_until

from kvtrie import _native
from kvtrie.node_process import PROGRAM, NodeProcess, free_addresses


def own_report(address):
    return json.loads(subprocess.check_output([PROGRAM, "status", address, "--json"]))["nodes"][0]


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    [own], config = free_addresses(1), tmp_path / "node.toml"
    text = f'name = "file"\n\nWeight = 2.5\nmove_rate = "1MiB"\npeers = ["{own}"]\nreplicas = 1\ndata-dir = "data"\n'
    config.write_text(text + "allow-anonymous = true", encoding="utf-8-sig", newline="\r\n")

    def name(*flags):
        with NodeProcess(*flags, listen=own) as node:
            report = own_report(node.address)
        assert report["weight"] == 2.5
        return report["name"]

    assert name("--config", config) == "file"
    assert (tmp_path / "data").is_dir()
    monkeypatch.setenv("KVTRIE_SERVE_CONFIG", str(config))
    monkeypatch.setenv("KVTRIE_SERVE_NAME", "environment")
    assert name() == "environment"
    assert name("--name", "flag") == "flag"


def test_a_file_lists_drives_and_a_key_and_the_node_needs_them_all_again(tmp_path):
    config = tmp_path / "node.toml"
    config.write_text('data-dir = ["a,b", "c"]\ndisk-key = "key"')
    (tmp_path / "key").write_text("aB" * 32 + "\n\n", encoding="utf-8-sig", newline="\r\n")
    with NodeProcess("--config", config) as node:
        MadeUpModel(node.address).put(0, 2048)

    key, first, second = (("--disk-key", tmp_path / "key"), *(("--data-dir", tmp_path / one) for one in ("a,b", "c")))
    with pytest.raises(OSError, match="name its key with --disk-key"):
        NodeProcess(*first, *second)
    with pytest.raises(OSError, match="1 of the node's 2 drives is missing"):
        NodeProcess(*key, *first)
    with NodeProcess(*key, *second, *first) as node:
        assert MadeUpModel(node.address).get(0, 2048) == 2048


def test_a_node_without_descriptors_is_not_ready_until_callers_leave(tmp_path):
    [metrics] = free_addresses(1)

    def value(name):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{metrics}/metrics") as reply:
            return series(reply.read().decode(), name)

    with NodeProcess("--data-dir", tmp_path, "--metrics-listen", metrics) as node:
        resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (200, 200))
        host, port = node.address.split(":")
        with ExitStack() as callers:
            for _ in range(200):
                callers.enter_context(socket.create_connection((host, int(port))))
            wait_until(lambda: value("kvtrie_ready") == 0 and value("kvtrie_refused_connections_total") > 0)
        wait_until(lambda: value("kvtrie_ready") == 1)
        model = MadeUpModel(node.address)
        model.put(0)
        assert model.get(0) == 256


@pytest.mark.parametrize(
    ("text", "variables", "cause"),
    [
        ('\nmemroy = "1GiB"', {}, "node.toml, line 2: there is no setting 'memroy'"),
        ('memory = "lots"', {}, "node.toml, line 1: --memory"),
        ("memory = 1GiB", {}, "node.toml, line 1"),
        ("ttl = 90", {}, "line 1: --ttl"),
        ("replicas = -1", {}, "--replicas"),
        ('allow-anonymous = "perhaps"', {}, "--allow-anonymous"),
        ('data-dir = "a"\ndata_dir = "b"', {}, "is set twice"),
        ('[tls]\ncert = "a"', {}, "there is no setting 'tls'"),
        ('disk = "1GiB"', {}, "--disk requires --data-dir"),
        ('listen = "0.0.0.0:0"\nallow-anonymous = false', {}, "or else --allow-anonymous"),
        ("", {"KVTRIE_SERVE_MEMROY": "1GiB"}, "KVTRIE_SERVE_MEMROY names no setting"),
        ("", {"KVTRIE_SERVE_LOG_LEVEL": "loud"}, "KVTRIE_SERVE_LOG_LEVEL: --log-level"),
        ("", {"KVTRIE_SERVE_CONFIG": "lost.toml"}, "cannot read lost.toml"),
    ],
)
def test_a_bad_setting_stops_the_node_and_is_named(tmp_path, text, variables, cause):
    config = tmp_path / "node.toml"
    config.write_text(text)
    environment = os.environ | {"KVTRIE_SERVE_CONFIG": str(config)} | variables
    ended = subprocess.run([PROGRAM, "serve"], env=environment, capture_output=True, text=True, timeout=60, check=False)
    assert ended.returncode != 0
    assert cause in ended.stderr


def test_the_log_is_json_and_holds_nothing_of_a_prompt():
    [own] = free_addresses(1)
    flags = "--listen", own, "--peers", own, "--replicas", "1", "--name", 'a"b\\', "--log-format", "JSON"
    with subprocess.Popen(
        [PROGRAM, "serve", *flags, "--log-level", "debug"], stderr=subprocess.PIPE, text=True
    ) as node:
        lines = [node.stderr.readline()]
        MadeUpModel(own).put(7654321, salt="a-private-salt")
        node.terminate()
        lines += node.stderr.readlines()
    entries = [json.loads(line) for line in lines]
    assert {tuple(entry) for entry in entries} == {("time", "level", "node", "message")}
    assert (entries[-1]["node"], entries[-1]["message"]) == ('a"b\\', "stopped")
    assert not any(secret in line for line in lines for secret in ("7654321", "a-private-salt"))


def test_a_stop_refuses_new_transfers_and_lets_a_hand_off_end(tmp_path):
    with NodeProcess("--data-dir", tmp_path, "--stop-grace", "60s") as node:
        writer, other = MadeUpModel(node.address), MadeUpModel(node.address)
        exact, tokens = _native.Provenance("exact", 0), writer.tokens(1, 256)
        kv = [tuple(np.ascontiguousarray(writer.kv(1, 256)))]
        hand_off = writer.client.hand_off(tokens, "", kv, exact, 60)
        assert hand_off.announced()

        node.process.send_signal(signal.SIGTERM)
        salts = map(str, range(10**6))
        wait_until(lambda: other.client.put(tokens, next(salts), kv, exact, 60).reason == "unavailable")
        assert own_report(node.address)["series"]["kvtrie_ready"] == 0
        # Longer than a stop would wait by itself.
        time.sleep(1.5)
        hand_off.layer_ready(0)
        assert hand_off.wait().tokens == 256
        assert node.process.wait() == 0
    with NodeProcess("--data-dir", tmp_path) as node:
        assert MadeUpModel(node.address).get(1) == 256
