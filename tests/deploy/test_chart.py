"""What the chart renders, and what it refuses."""

import json
import tomllib

import pytest
from chart import EXAMPLES, Manifests, helm, pod_of, template
from release import expand
from tools import run

OPEN = {"allowAnonymous": True}
TLS = {"tls": {"existingSecret": "tls"}, "tokensSecret": "tokens", "test": {"credentials": {"tlsSecret": "test"}}}
RDMA = {"rdma": {"enabled": True, "resource": "rdma/hca", "devices": "a:1"}}
VLLM = {"enabled": True, "model": "m", "apiKeySecret": "key"}
PROFILE = {"profile": {"existingClaim": "shared", "file": "f"}}
AWKWARD = "a \"b\" 'c' $(HOME) $$ `d`; \\ {{ e }} #f: é"


def tenant(quota=None, **caller):
    return {"callers": [caller | {"rights": ["read"]}]} | ({"quota": quota} if quota else {})


def config(manifests, name="serve.toml"):
    return tomllib.loads(manifests.one("ConfigMap", "node")["data"][name])


def assert_refused(values, words):
    rendered = template(values=values)
    assert rendered.returncode != 0
    assert words in rendered.stderr


@pytest.mark.parametrize("example", EXAMPLES)
def test_strict_lint_passes(example):
    linted = helm("lint", "--strict", example=example)
    assert (linted.returncode, linted.stderr) == (0, ""), linted.stdout  # Lint only logs a template's `fail`.


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"cache": {"memory": "8Gi"}, "resources": {"limits": {"memory": "8Gi"}}}, "needs a memory limit of 9568Mi"),
        ({"cache": {"memory": "8Gi"}, "resources": {"limits": {"memory": "9.5G"}}}, "needs a memory limit of 9568Mi"),
        ({"resources": {"limits": {"memory": 2**31}}}, "needs a memory limit of 2400Mi"),
        ({"persistence": {"enabled": True, "size": "1Ti", "limit": "1025Gi"}}, "does not fit a volume of 1Ti"),
        ({"persistence": {"enabled": True, "size": "100G", "limit": "90Gi"}}, "does not fit a volume of 100G"),
        ({"persistence": {"enabled": True, "size": "10Gi"}, "cache": {"memory": "16Gi"}}, "Raise persistence.size"),
    ],
)
def test_a_cache_larger_than_its_volume_or_its_memory_limit_is_refused(values, words):
    assert_refused(OPEN | values, words)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "Set tls.existingSecret, or set allowAnonymous"),
        (OPEN | TLS, "Remove allowAnonymous"),
        (OPEN | {"persistence": {"keySecret": "key"}}, "Set persistence.enabled=true"),
        (OPEN | {"replicas": 3}, "'replicas' not allowed"),
        (OPEN | {"cache": {"memory": "4GB"}}, "/cache/memory"),
        (OPEN | {"cache": {"memory": 4096}}, "Does it lack a unit?"),
        (OPEN | {"cache": {"copies": 2}}, "raise replicaCount"),
        (OPEN | {"fullnameOverride": "1st"}, "must start with a letter"),
        (OPEN | {"extraConfig": {"listen": "127.0.0.1:1"}}, "Remove listen from it"),
        (OPEN | {"extraConfig": {"member-timout": "5s"}}, "Remove member-timout from it"),
        (OPEN | {"tenants": {"a": tenant(certificate="a")}}, "tenants need TLS"),
        (TLS | {"tenants": {"a": tenant()}}, "either a certificate or a tokenKey"),
        (TLS | {"tenants": {"a": tenant(certificate="Cache-kvtrie.serving.svc")}}, "counts as a node"),
        (TLS | {"tenants": {"a": tenant(tokenKey="a"), "b": tenant(tokenKey="a")}}, "Give each its own"),
        (TLS | {"tenants": {"a": tenant("60%", tokenKey="a"), "b": tenant("41%", tokenKey="b")}}, "add up to 101%"),
        (TLS | {"tenants": {"a": tenant("100%", tokenKey="a"), "b": tenant(tokenKey="b")}}, "leave nothing"),
        (TLS | RDMA, "goes around TLS"),
        (OPEN | RDMA | {"cache": {"directConnections": 0}}, "Raise cache.directConnections"),
        (OPEN | {"vllm": VLLM | {"apiKeySecret": ""}}, "Set either vllm.apiKeySecret"),
        (OPEN | {"vllm": VLLM | {"proxy": {"allowAnonymous": True}}}, "Set either vllm.apiKeySecret"),
        (OPEN | {"vllm": VLLM | PROFILE | {"calibration": {"existingClaim": "shared"}}}, "the servers do not mount"),
        (OPEN | {"monitoring": {"serviceMonitor": {"enabled": True}}}, "would keep Prometheus out"),
        (TLS | {"vllm": {"enabled": True, "model": "m"}}, "would refuse the vllm pods"),
        (TLS | {"vllm": {"enabled": True, "model": "m", "credentials": {"tlsSecret": "tls"}}}, "a Secret of its own"),
        (
            TLS | {"vllm": VLLM | {"credentials": {"tlsSecret": "own"}, "calibration": {"enabled": True}}},
            "would refuse the vllm.calibration pods",
        ),
        (OPEN | {"vllm": VLLM | {"profile": {"file": "f"}}}, "set both"),
        (OPEN | {"vllm": VLLM | {"calibration": {"enabled": True, "text": "t"}}}, "needs a claim"),
        (OPEN | {"monitoring": {"prometheusRule": {"enabled": True}}}, "serviceMonitor.enabled=true"),
    ],
)
def test_a_bad_value_is_refused_with_what_to_change(values, words):
    assert_refused(values, words)


@pytest.mark.parametrize(
    ("given", "asked", "limit"),
    [
        ({}, "2912Mi", "2912Mi"),
        ({"requests": {"memory": "4Gi"}}, "4Gi", "4Gi"),
        ({"limits": {"memory": "2912Mi"}}, "2912Mi", "2912Mi"),
    ],
)
def test_sizes_follow_from_the_cache_and_the_volume(given, asked, limit):
    values = {"cache": {"memory": "1.5Gi"}, "persistence": {"enabled": True, "size": "10Gi"}, "resources": given}
    manifests = Manifests(values=OPEN | values)
    resources = manifests.container("StatefulSet", "node")["resources"]
    assert (resources["requests"]["memory"], resources["limits"]["memory"]) == (asked, limit)
    assert (config(manifests)["memory"], config(manifests)["disk"]) == ("1536MiB", "9216MiB")


def test_a_setting_rolls_the_pods_and_a_tenant_does_not():
    def pod(**values):
        return pod_of(Manifests("replicated-nvme-tenants", values).one("StatefulSet", "node"))

    before = pod()
    assert pod(tenants={"new": tenant(tokenKey="new")}) == before
    assert pod(cache={"ttl": "1h"}) != before


def test_scaling_rolls_no_pod_and_a_hand_over_has_time_for_all_of_memory():
    one, three = (Manifests(values=OPEN | {"replicaCount": count, "cache": {"memory": "32Gi"}}) for count in (1, 3))
    assert pod_of(one.one("StatefulSet", "node")) == pod_of(three.one("StatefulSet", "node"))
    assert int(config(three)["stop-hand-over"].removesuffix("s")) * 100 > 32 * 1024


@pytest.mark.parametrize(("disk", "copying"), [(False, "stop-hand-over"), (True, "stop-refill")])
def test_a_pods_grace_period_covers_each_step_of_a_stop(disk, copying):
    manifests = Manifests(values=OPEN | {"persistence": {"enabled": disk}, "shutdown": {"flushSeconds": 7}})
    waits = [int(config(manifests)[key].removesuffix("s")) for key in (copying, "stop-grace")]
    assert all(waits)
    assert pod_of(manifests.one("StatefulSet", "node"))["spec"]["terminationGracePeriodSeconds"] == sum(waits) + 7


def test_the_others_wait_for_a_pod_with_a_disk_to_be_replaced():
    disk = OPEN | {"persistence": {"enabled": True}}
    assert config(Manifests(values=disk))["member-timeout"] == "60s"
    assert config(Manifests(values=disk | {"extraConfig": {"member-timeout": "5s"}}))["member-timeout"] == "5s"


def test_a_server_of_a_pool_ends_its_replies_and_is_evicted_alone():
    manifests = Manifests("vllm-pools")
    pool = manifests.one("StatefulSet", "decode")
    assert "--shutdown-timeout=120" in manifests.container("StatefulSet", "decode")["args"]
    assert pod_of(pool)["spec"]["terminationGracePeriodSeconds"] > 120
    assert manifests.one("PodDisruptionBudget", "decode")["spec"]["selector"] == pool["spec"]["selector"]


def test_values_stay_text(tmp_path):
    values = {
        "extraConfig": {"member-timeout": AWKWARD},
        "podAnnotations": {"note": AWKWARD},
        "commonLabels": {"team": "true"},
        "vllm": {
            "model": AWKWARD,
            "connector": {"weights_id": AWKWARD},
            "calibration": {"text": AWKWARD, "textClaim": ""},
        },
    }
    values["vllm"] |= PROFILE
    manifests = Manifests("vllm-pools", values)
    assert config(manifests)["member-timeout"] == AWKWARD
    pod = pod_of(manifests.one("StatefulSet", "node"))["metadata"]
    assert (pod["annotations"]["note"], pod["labels"]["team"]) == (AWKWARD, "true")

    def words(kind, component):
        container = manifests.container(kind, component)
        return [expand(word, {"HOME": "/home"}) for word in container["command"] + container["args"]]

    server = words("StatefulSet", "decode")
    transfer = json.loads(server[server.index("--kv-transfer-config") + 1])
    assert (server[2], transfer["kv_connector_extra_config"]["weights_id"]) == (AWKWARD, AWKWARD)

    # The calibration's arguments pass through a shell. This program prints those that arrive.
    (tmp_path / "kvtrie").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "kvtrie").chmod(0o755)
    arrived = run(*words("Job", "calibration"), env={"PATH": f"{tmp_path}:/usr/bin:/bin"}).splitlines()
    assert arrived[-2:] == [AWKWARD, f"--text=/profiles/{AWKWARD}"]


def test_the_calibration_publishes_where_the_servers_read():
    manifests = Manifests("vllm-pools")
    job, words = manifests.container("Job", "calibration"), manifests.container("StatefulSet", "prefill")["args"]
    settings = json.loads(words[words.index("--kv-transfer-config") + 1])["kv_connector_extra_config"]
    assert job["command"] == ["kvtrie", "calibrate", f"--publish={settings['address']}"]
    assert "profile" not in settings
    assert job["args"][1] == "--text=/text/prompts.jsonl"
    assert {"/text", "/etc/kvtrie/client"} <= {mount["mountPath"] for mount in job["volumeMounts"]}
    assert "KVTRIE_TLS_CERT" in {variable["name"] for variable in job["env"]}
    for role in ("prefill", "decode"):
        pod = pod_of(manifests.one("StatefulSet", role))["spec"]
        assert "initContainers" not in pod
        assert not any("persistentVolumeClaim" in volume for volume in pod["volumes"])


def test_the_proxy_is_given_every_server_and_the_servers_a_pinned_profile():
    manifests = Manifests("vllm-pools", {"vllm": PROFILE})
    proxy, output = (
        manifests.container("Deployment", "proxy")["args"],
        manifests.container("Job", "calibration")["command"][-1],
    )
    for role, kv_role in (("prefill", "kv_producer"), ("decode", "kv_consumer")):
        pool, service = manifests.one("StatefulSet", role), manifests.one("Service", role)["metadata"]["name"]
        assert pool["spec"]["serviceName"] == service
        assert [word for word in proxy if word.startswith(f"--{role}=")] == [
            f"--{role}=dns+http://{service}.serving.svc.cluster.local:8000"
        ]
        words = manifests.container("StatefulSet", role)["args"]
        transfer = json.loads(words[words.index("--kv-transfer-config") + 1])
        assert (transfer["kv_role"], transfer["kv_connector_extra_config"]["profile"]) == (kv_role, output)
