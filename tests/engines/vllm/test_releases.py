"""Every tested release of vLLM has what the connector reads, and a later one is served or left alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import vllm
from connector_cases import _slow_model  # noqa: F401
from engine_support import prompt
from vllm.v1.request import Request

import kvtrie.vllm
from kvtrie.vllm import connector, releases

_PROBE = """
from kvtrie.vllm import connector, frontend, releases
frontend.install()
print(releases.version(), releases.probe(), releases.new_request_arguments())
"""


@pytest.mark.parametrize("minor", range(releases.OLDEST[1], releases.NEWEST[1] + 1))
def test_a_tested_release_has_every_attribute(minor):
    folder = Path(sys.prefix, "releases", f"0.{minor}.0")
    install = [os.environ["KVTRIE_UV"], "pip", "install", "--quiet", "--python", sys.executable, "--no-deps"]
    subprocess.run([*install, "--target", folder, f"vllm=={folder.name}"], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path[1:]])}
    probed = subprocess.run([sys.executable, "-c", _PROBE], env=environment, stdout=subprocess.PIPE, text=True)
    assert probed.stdout.splitlines()[-1] == f"{folder.name} [] {{}}"


def test_the_newest_tested_release_is_the_one_that_these_tests_run():
    assert releases.release() == releases.NEWEST


class TestALaterRelease:
    @pytest.fixture(autouse=True)
    def _later(self, monkeypatch):
        monkeypatch.setattr(vllm, "__version__", "0.99.0")

    @pytest.fixture
    def warnings(self, monkeypatch):
        logged = []
        monkeypatch.setattr(releases, "describe_refusal", lambda reason: logged.append(str(reason)))
        return logged

    def test_is_served_under_keys_of_its_own(self, start, node, monkeypatch):
        engine = start(node.address)
        assert [engine.ask(prompt(100)).computed for _ in range(2)] == [100, 4]
        monkeypatch.setattr(vllm, "__version__", "0.98.0")
        assert start(node.address).ask(prompt(100)).computed == 100

    def test_is_left_alone_if_it_lacks_an_attribute(self, start, node, monkeypatch, warnings):
        monkeypatch.setitem(releases._READS, "config:SchedulerConfig", "renamed")
        assert kvtrie.vllm.KVTrieConnector.__name__ == "IdleConnector"
        engine = start(node.address)
        assert [engine.ask(prompt(100)).computed for _ in range(2)] == [100, 100]
        assert "it has no vllm.config:SchedulerConfig.renamed" in warnings

    def test_is_left_alone_if_the_connector_cannot_start(self, start, node, monkeypatch, warnings):
        monkeypatch.setattr(connector, "start_worker", lambda *_: 1 / 0)
        engine = start(node.address)
        assert [engine.ask(prompt(100)).computed for _ in range(2)] == [100, 100]
        assert warnings == ["division by zero"]

    def test_has_a_request_left_out_that_sets_a_new_argument(self, start, node, monkeypatch):
        monkeypatch.setattr(releases, "_KNOWN_ARGUMENTS", releases._KNOWN_ARGUMENTS - {"cache_salt"})
        engine = start(node.address)
        assert [engine.ask(prompt(100), salt=salt).computed for salt in ("a", "a", None, None)] == [100, 100, 100, 4]

    def test_is_not_served_if_its_requests_hide_a_new_argument(self, monkeypatch):
        monkeypatch.setattr(Request, "__init__", lambda self, steering=None: None)
        assert releases.probe() == ["its requests take steering, which may change their KV, and do not show it"]


def test_kv_offloading_size_is_named_as_the_cause():
    with pytest.raises(ValueError, match=r"--kv-offloading-size.*MultiConnector"):
        kvtrie.vllm.OffloadingConnector  # noqa: B018
