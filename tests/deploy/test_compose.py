"""The Compose file as Compose reads it, and the workflow."""

import json
from contextlib import ExitStack
from pathlib import Path

import yaml
from container import Container
from prometheus import Prometheus
from tools import CHECKOUT, PROGRAM, TOOLS, attempt, eventually, run


def services():
    text = run(TOOLS / "docker-compose", "--file", CHECKOUT / "deploy/compose.yaml", "config", "--format=json")
    return json.loads(text)["services"]


def test_the_nodes_form_a_cluster_that_prometheus_scrapes_and_strangers_cannot_call(network, tmp_path):
    described = services()
    hosts = {name: network.add_host() for name in described}
    network.publish({name: [host] for name, host in hosts.items()})

    def container(name, command):
        mounts = {}
        for volume in described[name]["volumes"]:
            source = tmp_path / volume["source"]  # A bound file has an absolute path.
            if volume["type"] == "volume":
                source.mkdir(exist_ok=True)
            mounts[volume["target"]] = source, volume.get("read_only")
        return Container(tmp_path, hosts[name], command, described[name].get("environment", {}), mounts)

    def succeeds(name, command):
        with container(name, command) as started:
            return started.wait() == 0

    certify = described["certificates"]["entrypoint"] + described["certificates"]["command"]
    assert succeeds("certificates", certify)
    keys = {path: path.read_text() for path in tmp_path.rglob("*.key")}
    assert [path.stat().st_mode & 0o777 for path in keys] == [0o600, 0o600]
    assert succeeds("certificates", certify)  # As at each `up`.
    assert {path: path.read_text() for path in keys} == keys

    with ExitStack() as running:
        # Its image's own command, but for the folder.
        flags = ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/dev/shm/series"]
        running.enter_context(container("prometheus", ["prometheus", *flags]))
        nodes = described["demo"]["depends_on"]
        for name in nodes:
            running.enter_context(container(name, ["kvtrie", *described[name]["command"]]))
        for name in nodes:
            eventually(lambda name=name: succeeds(name, described[name]["healthcheck"]["test"][1:]))

        prometheus = Prometheus(f"{hosts['prometheus']}:{described['prometheus']['ports'][0]['target']}")
        eventually(lambda: prometheus.values('kvtrie_members{job="kvtrie-nodes"}') == [3, 3, 3])
        assert len(prometheus.get("rules")["groups"]) == 2
        demo = dict(word.partition("=")[::2] for word in described["demo"]["command"])
        assert succeeds("demo", ["kvtrie", "bench", demo["--address"], "--prompts=2", "--tokens=256", "--duration=1ms"])
        drop = ["kvtrie", "drop", demo["--address"], "--tenant=default"]
        assert not succeeds("demo", drop)
        assert succeeds("node-1", drop)
        assert attempt(PROGRAM, "status", f"{hosts['node-1']}:7420", "--timeout=1s").returncode != 0
        targets = {target["labels"]["instance"] for target in prometheus.get("targets")["activeTargets"]}
        assert demo["--metrics-listen"].replace("0.0.0.0", "demo") in targets


def test_grafana_is_given_the_dashboard_and_only_loopback_is_published():
    described = services()
    files = {volume["target"]: Path(volume["source"]).read_text() for volume in described["grafana"]["volumes"]}
    home = described["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert files[home] == (CHECKOUT / "deploy/grafana/dashboard.json").read_text()
    (provider,) = yaml.safe_load(files["/etc/grafana/provisioning/dashboards/kvtrie.yaml"])["providers"]
    assert provider["options"]["path"] == str(Path(home).parent)
    assert {port["host_ip"] for service in described.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_the_workflow_passes_actionlint():
    run(TOOLS / "actionlint", CHECKOUT / ".github/workflows/ci.yaml")
