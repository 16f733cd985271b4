"""The wheel by itself, and beside the engines."""

import json
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from environment import CHECKOUT, run

# What every manylinux host has, and rdma-core, which UCX takes where it is installed.
OF_THE_HOST = r"(ld-linux.*|lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+|z|ibverbs|mlx5|nl-3|nl-route-3|.*-rdmav\d+))\.so"


@pytest.fixture(scope="module")
def bare(install, wheel):
    return install(wheel)


@pytest.fixture(scope="module")
def with_vllm(install, wheel, pytestconfig, tmp_path_factory):
    """As deploy/Dockerfile.vllm makes it, with vLLM from the index in place of its image."""
    environment = install(wheel)
    if borrowed := pytestconfig.getoption("vllm_from"):
        environment.borrow(borrowed)
    else:
        release = re.search(r"vllm-openai:v(\S+)", (CHECKOUT / "deploy/Dockerfile.vllm").read_text())[1]
        environment.pip("install", f"vllm=={release}")
    dist = tmp_path_factory.mktemp("dist")
    shutil.copy(wheel, dist)
    variables = environment.variables | {"PATH": f"{environment.folder}/bin:{environment.variables['PATH']}"}
    run("sh", CHECKOUT / "deploy/install-beside-vllm.sh", dist, cwd=environment.folder, env=variables)
    return environment


@pytest.fixture
def metrics():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def node(bare, metrics, tmp_path):
    log, data = tmp_path / "log", tmp_path / "data"
    command = [bare.command, "serve", "--listen", "127.0.0.1:0", "--metrics-listen", metrics, "--data-dir", data]
    command += ["--ucx-transports", "sysv"]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, env={}) as process:
        while not (listening := re.search(r"listening on (\S+)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        yield process, listening[1]
        process.kill()


def test_the_command_becomes_the_node_and_stops_cleanly(bare, node):
    process, _ = node
    assert Path(f"/proc/{process.pid}/exe").readlink() == bare.site_packages / "kvtrie/bin/kvtrie"
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0


def test_a_node_that_serves_by_ucx_maps_only_bundled_libraries(bare, node, metrics):
    process, address = node
    load = ["--prompts", "2", "--duration", "100ms", "--timeout", "60s"]
    report = json.loads(bare.kvtrie("bench", address, "--transport", "ucx", *load, "--json"))
    assert (report["get"]["hit_rate"], report["wrong_reads"]) == (1, 0)
    with build_opener(ProxyHandler({})).open(f"http://{metrics}/metrics") as page:
        assert re.search(rb'kvtrie_direct_transfers_total\{lane="sysv"\} [1-9]', page.read())  # UCX names its lane.

    libraries = {Path(path) for path in re.findall(r"/.*\.so\b.*", Path(f"/proc/{process.pid}/maps").read_text())}
    bundled = {path for path in libraries if path.is_relative_to(bare.site_packages)}
    assert [path for path in libraries - bundled if not re.match(OF_THE_HOST, path.name)] == []
    assert "libuct_ib" in {path.name.split(".")[0] for path in bundled}


def test_the_command_finds_its_python_wherever_it_is_installed(bare, wheel, tmp_path):
    assert "--max-tokens" in bare.kvtrie("calibrate", "--help")
    bare.pip("install", "--target", tmp_path, wheel)
    moved = {"PATH": "/nonexistent", "PYTHONPATH": str(tmp_path)}
    assert "--max-tokens" in run(tmp_path / "bin/kvtrie", "calibrate", "--help", env=moved)


def test_it_needs_no_python_package_and_has_its_types(bare):
    assert re.search(r"^Requires: *$", bare.pip("show", "kvtrie"), re.MULTILINE)
    assert (bare.site_packages / "kvtrie/py.typed").exists()
    assert "class Client(" in (bare.site_packages / "kvtrie/_native.pyi").read_text()


def test_no_binary_searches_a_folder_of_the_build_machine(bare):
    binaries = [*bare.site_packages.glob("kvtrie*/**/*.so*"), bare.site_packages / "kvtrie/bin/kvtrie"]
    searched = re.findall(r"Library r(?:un)?path: \[(.*)\]", run("readelf", "--dynamic", *binaries))
    assert {folder.split("/")[0] for path in searched for folder in path.split(":")} == {"$ORIGIN"}


def test_it_carries_the_licences_of_what_it_bundles(bare):
    (folder,) = bare.site_packages.glob("kvtrie-*.dist-info/licenses/bundled")
    names = " ".join(path.stem for path in folder.rglob("*.txt"))
    for part in ("Apache-2.0", "cli11", "cuda-runtime", "grpc", "nanobind", "rocksdb", "ssl", "ucx"):
        assert part in names


def test_the_proxy_and_the_calibration_load_beside_vllm(with_vllm):
    modules = ["kvtrie.proxy.command", "kvtrie.calibration.procedure", "kvtrie.transformers"]
    with_vllm.python("-c", f"import {', '.join(modules)}")


@pytest.mark.parametrize(
    "steps",
    [
        "import_kvtrie store_and_load import_engines store_and_load",
        "import_kvtrie load_cuda_part_alone import_engines store_and_load",
        "import_engines import_kvtrie store_and_load",
    ],
)
def test_it_works_before_and_after_torch_grpcio_and_vllm(with_vllm, steps):
    script = Path(__file__).with_name("beside_engines.py")
    with_vllm.python(script, *steps.split(), "use_grpcio", "load_connector", "load_cuda_part")
