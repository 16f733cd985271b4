"""The node's image, as deploy/Dockerfile makes it. scripts/test-image runs this."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from dockerfile import Builder

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    assert os.geteuid() == 0, "these tests need root"
    folder = tmp_path_factory.mktemp("image")
    try:
        yield Builder(CHECKOUT / "deploy/Dockerfile", CHECKOUT, folder, {"JOBS": os.environ.get("JOBS", "")}).build()
    finally:
        shutil.rmtree(folder)


def output(command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_it_is_small_and_has_no_compiler(image):
    mebibytes = int(output(["du", "--summarize", "--block-size=1M", image.root]).split()[0])
    print(f"\nThe root takes {mebibytes} MiB.")
    assert mebibytes < 200
    assert not [name for name in ("cc", "cmake", "g++", "python3") if os.path.lexists(image.path(f"/usr/bin/{name}"))]
    assert not image.path("/src").exists()


@contextmanager
def serving(image, *variables):
    """Yields the process of the entry point, in a network of its own, where the default port is free."""
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*alone, *image.command(*image.entrypoint, *image.cmd, variables=variables)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as node:
        try:
            assert any("listening on 127.0.0.1:7420" in line for line in node.stderr)
            yield node
        finally:
            node.terminate()
        assert node.wait(30) == 0


def beside(node, image, *words):
    return ["nsenter", f"--target={node.pid}", "--net", *image.command(*image.entrypoint, *words)]


def assert_serves(node, image, transport):
    load = [f"--transport={transport}", "--prompts=2", "--duration=100ms", "--timeout=60s", "--json"]
    assert json.loads(output(beside(node, image, "bench", "127.0.0.1:7420", *load)))["get"]["hit_rate"] == 1


def has_loaded_ucx(node):
    return "libucp" in Path(f"/proc/{node.pid}/maps").read_text()


def test_its_entry_point_serves_only_its_own_user_without_root_and_stops_cleanly(image):
    with serving(image, "KVTRIE_SERVE_DATA_DIR=/var/lib/kvtrie/data") as node:
        assert Path(f"/proc/{node.pid}").stat().st_uid == 10001
        assert_serves(node, image, "auto")
        assert not has_loaded_ucx(node)
        status = ["status", "127.0.0.1:7420", "--json"]
        assert json.loads(output(beside(node, image, *status)))["nodes"][0]["state"] == "up"
        stranger = beside(node, replace(image, user="65534:65534"), *status)
        refused = subprocess.run(stranger, capture_output=True, text=True)
        assert "only the user that runs the node" in refused.stdout + refused.stderr
    data = image.path("/var/lib/kvtrie/data")
    assert any(data.iterdir())
    assert data.stat().st_mode & 0o777 == 0o700


def test_it_serves_by_ucx_when_it_is_asked_to(image):
    with serving(image, "KVTRIE_SERVE_UCX_TRANSPORTS=sysv") as node:
        assert_serves(node, image, "ucx")
        assert has_loaded_ucx(node)


def test_it_has_what_composes_script_for_certificates_needs(image):
    script = (CHECKOUT / "deploy/make-certificates.sh").read_text()
    folder = image.path("/tls")
    folder.mkdir()
    output(replace(image, user="0:0").command("sh", "-c", script, "sh", "/tls", "nodes.example"))
    assert {(folder / name).stat().st_uid for name in ("ca.crt", "tls.crt", "tls.key")} == {10001}


def test_it_has_what_the_charts_script_for_rdma_needs(image):
    script = (CHECKOUT / "charts/kvtrie/files/start-with-rdma.sh").read_text()
    command = ["prlimit", "--memlock=1048576", *image.command("sh", "-c", script, "sh", "1", "rc", "a", "--version")]
    finished = subprocess.run(command, check=True, capture_output=True, text=True)
    assert (finished.stdout.split()[0], finished.stderr) == ("kvtrie", "")
