"""Nodes that run with just the commands, variables and files that the chart renders."""

import json
import os
import re
import signal
import subprocess

import pytest
from chart import EXAMPLES, Manifests, pod_of
from release import Release, project
from tools import eventually

SMALL = ["--prompts=12", "--tokens=256", "--layers=1", "--concurrency=1", "--salt=kept", "--json"]


def finish(pod):
    with pod:
        assert pod.wait() == 0
        return pod.logged()


def total(release, series):
    pages = "".join(release.metrics(node) for node in release.nodes.values())
    return sum(map(float, re.findall(rf"^{series} (\S+)$", pages, re.MULTILINE)))


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_examples_nodes_form_a_cluster_and_pass_their_probes_and_helm_test(network, tmp_path, example):
    with Release(Manifests(example, {"rdma": {"enabled": False}}), network, tmp_path) as release:
        release.install()
        for node in release.nodes.values():
            assert release.passes(node, "readinessProbe")
            assert release.passes(node, "livenessProbe")
        assert "0 wrong reads" in finish(release.test_pod())
        assert total(release, "kvtrie_segments") == 4 * min(2, len(release.nodes))


def test_a_client_in_another_pod_goes_by_tcp(network, tmp_path):
    with Release(Manifests("one-node"), network, tmp_path) as release:
        release.install()
        logged = finish(release.bench(*SMALL, "--duration=100ms", "--transport=tcp"))
        assert total(release, re.escape('kvtrie_direct_transfers_total{lane="tcp"}')) > 0, logged


def test_a_node_spreads_encrypted_blocks_over_its_claims_and_has_them_after_a_restart(network, tmp_path):
    values = {"persistence": {"enabled": True, "drives": 3, "keySecret": "kvtrie-disk"}}
    with Release(Manifests("one-node", values), network, tmp_path) as release:
        release.install()
        finish(release.bench(*SMALL, "--duration=1ms"))
        os.kill(release.nodes[0].pid(), signal.SIGTERM)
        assert release.nodes[0].wait(release.grace_seconds) == 0
        drives = {region.parent for region in tmp_path.glob("data*/data/*/*.region")}
        assert len(drives) == 3
        assert not any(drive.name.endswith(".0") for drive in drives)  # That stands for no key.
        release.replace_node(0)
        eventually(lambda: total(release, "kvtrie_segments") == 12)


def test_a_node_that_may_not_lock_its_memory_for_rdma_does_not_start():
    node = Manifests("replicated-nvme-rdma").container("StatefulSet", "node")
    command = ["prlimit", "--memlock=65536", *node["command"], *node.get("args", [])]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 1
    assert "RDMA cannot work" in json.loads(ended.stderr)["message"]


def test_an_engine_only_reads_and_writes_and_a_nodes_pod_has_an_operators_rights(network, tmp_path):
    manifests = Manifests("vllm-pools", {"replicaCount": 2, "test": {"credentials": {"tlsSecret": "vllm-tls"}}})
    (credentials,) = manifests.one("Pod", "test")["spec"]["volumes"]
    assert credentials in pod_of(manifests.one("StatefulSet", "decode"))["spec"]["volumes"]
    with Release(manifests, network, tmp_path) as release:
        release.install()
        finish(release.test_pod())
        address = f"{release.nodes[0].host}:7420"
        for command in (["drop", address, "--tenant=default"], ["drain", address]):
            with release.test_pod(command) as pod:
                assert pod.wait() == 1
                assert "may not" in pod.logged()
        assert total(release, "kvtrie_segments") == 8

        finish(release.in_node(0, "drop", "127.0.0.1:7420", "--tenant=default"))
        assert total(release, "kvtrie_segments") == 0
        finish(release.in_node(1, "drain", "127.0.0.1:7420"))


def test_helm_test_fails_when_the_nodes_refuse_its_token_and_passes_once_they_are_given_it(network, tmp_path):
    with Release(Manifests("replicated-nvme-tenants", {"replicaCount": 1}), network, tmp_path) as release:
        release.install()
        tokens = release.secrets["kvtrie-tokens"]
        tokens["helm-test"] = tokens["helm-test"][::-1]
        with release.test_pod() as pod:
            assert pod.wait() == 1
            assert "token" in pod.logged()

        def passes():
            with release.test_pod() as pod:
                return pod.wait() == 0

        project(release.nodes[0].mounts["/etc/kvtrie/tokens"][0], tokens)
        eventually(passes)


def test_a_pod_without_a_disk_hands_its_blocks_over_and_is_live_but_not_ready_meanwhile(network, tmp_path):
    values = {"replicaCount": 3, "cache": {"copies": 1}}
    with Release(Manifests("one-node", values), network, tmp_path) as release:
        release.install()
        finish(release.bench(*SMALL, "--duration=1ms"))
        leaving, taker = release.nodes[2], release.nodes[1]
        os.kill(taker.pid(), signal.SIGSTOP)  # So that the hand-over lasts.
        os.kill(leaving.pid(), signal.SIGTERM)
        eventually(lambda: not release.passes(leaving, "readinessProbe"))
        assert release.passes(leaving, "livenessProbe")
        os.kill(taker.pid(), signal.SIGCONT)
        assert leaving.wait(release.grace_seconds) == 0

        release.replace_node(2)
        eventually(lambda: total(release, "kvtrie_segments") == 12 and total(release, "kvtrie_rebalancing") == 0)
        report = finish(release.bench(*SMALL, "--duration=200ms", "--read-only"))
        assert json.loads(report[report.index("{\n") :])["get"]["hit_rate"] == 1
