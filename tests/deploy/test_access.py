"""Whom the chart lets in, and to what."""

import json

import pytest
from chart import EXAMPLES, Manifests, component_of, pod_of, selects

OPEN = {"allowAnonymous": True}
POOLS = OPEN | {"vllm": {"enabled": True, "model": "m", "apiKeySecret": "key"}}
RDMA = {"rdma": {"enabled": True, "resource": "rdma/hca", "devices": "mlx5_0:1"}}
STRANGER = {"metadata": {"labels": {}}}
EPHEMERAL_PORT = 40000


def matches(selector, pod):
    expressions = selector.get("matchExpressions", [])
    assert all(one["operator"] == "In" for one in expressions)
    return selects(selector.get("matchLabels", {}), pod) and all(
        pod["metadata"]["labels"].get(one["key"]) in one["values"] for one in expressions
    )


def admits(manifests, source, target, port, namespace=None):
    """As a network plugin reads the NetworkPolicies. `namespace` is the source's, unless that is the release's."""

    def is_source(peer):
        if "namespaceSelector" not in peer:
            return namespace is None and matches(peer["podSelector"], source)
        its_namespace = {"metadata": {"labels": {"kubernetes.io/metadata.name": namespace}}}
        return matches(peer["namespaceSelector"], its_namespace) and matches(peer.get("podSelector", {}), source)

    policies = [one["spec"] for one in manifests.all("NetworkPolicy") if matches(one["spec"]["podSelector"], target)]
    return not policies or any(
        any(map(is_source, rule["from"]))
        and any(one["port"] <= port <= one.get("endPort", one["port"]) for one in rule["ports"])
        for policy in policies
        for rule in policy["ingress"]
    )


def pods(manifests):
    kinds = ("StatefulSet", "Deployment", "Job", "Pod")
    return {component_of(one): pod_of(one) for kind in kinds for one in manifests.all(kind)}


def connector_settings(manifests, role):
    words = manifests.container("StatefulSet", role)["args"]
    return json.loads(words[words.index("--kv-transfer-config") + 1])["kv_connector_extra_config"]


def test_by_default_only_the_releases_own_pods_reach_the_nodes_and_the_servers():
    manifests = Manifests(values=POOLS | {"vllm": POOLS["vllm"] | {"calibration": {"enabled": True}}})
    own = pods(manifests)

    def callers(target, port):
        everyone = own | {"stranger": STRANGER}
        return {name for name, pod in everyone.items() if admits(manifests, pod, own[target], port)}

    assert callers("node", 7420) == {"node", "prefill", "decode", "calibration", "test"}
    assert callers("prefill", 8000) == callers("decode", 8000) == {"proxy"}
    assert callers("node", 7421) == callers("node", 9420) == set()  # No policy holds the kubelet's probes back.
    assert "stranger" in callers("proxy", 8080)


@pytest.mark.parametrize("example", [name for name in EXAMPLES if name != "one-node"])
def test_prometheus_reaches_all_that_the_service_monitor_names_and_no_kv(example):
    manifests = Manifests(example)
    own, monitor = pods(manifests), manifests.one("ServiceMonitor", "monitoring")["spec"]
    scraped = {endpoint["port"] for endpoint in monitor["endpoints"]}
    targets = [
        (pod, port["containerPort"])
        for pod in own.values()
        for port in pod["spec"]["containers"][0].get("ports", [])
        if port["name"] in scraped
    ]
    assert {admits(manifests, STRANGER, pod, port, "monitoring") for pod, port in targets} == {True}
    assert not admits(manifests, STRANGER, own["node"], 7420, "monitoring")


@pytest.mark.parametrize(("values", "transport"), [({}, None), (RDMA, "ucx")])
def test_engines_take_rdma_only_if_it_is_asked_for_and_it_opens_no_port(values, transport):
    manifests = Manifests(values=POOLS | values)
    own = pods(manifests)
    for role in ("prefill", "decode"):
        assert connector_settings(manifests, role).get("transport") == transport
        assert not admits(manifests, own[role], own["node"], EPHEMERAL_PORT)
        assert not admits(manifests, own["node"], own[role], EPHEMERAL_PORT)
        assert not admits(manifests, STRANGER, own[role], EPHEMERAL_PORT)
    assert not admits(manifests, STRANGER, own["node"], EPHEMERAL_PORT)


def test_the_proxy_and_the_servers_are_given_the_api_key():
    manifests = Manifests("vllm-pools")
    key = {"name": "VLLM_API_KEY", "valueFrom": {"secretKeyRef": {"name": "vllm-api-key", "key": "api-key"}}}
    given = {name for name, pod in pods(manifests).items() if key in pod["spec"]["containers"][0]["env"]}
    assert given == {"proxy", "prefill", "decode"}
    assert "--allow-anonymous" not in manifests.container("Deployment", "proxy")["args"]

    anonymous = Manifests("vllm-pools", {"vllm": {"apiKeySecret": "", "proxy": {"allowAnonymous": True}}})
    proxy = anonymous.container("Deployment", "proxy")
    assert (proxy["args"][-1], proxy["env"]) == ("--allow-anonymous", [])


@pytest.mark.parametrize(
    ("claim", "volume"), [("", {"emptyDir": {}}), ("work", {"persistentVolumeClaim": {"claimName": "work"}})]
)
def test_the_servers_see_neither_the_calibrations_text_nor_its_kv(claim, volume):
    file = "llama.kvprofile"
    pinned = {"existingClaim": "profiles", "file": file}
    own = pods(Manifests("vllm-pools", {"vllm": {"profile": pinned, "calibration": {"existingClaim": claim}}}))

    def mounts(component):
        spec = own[component]["spec"]
        volumes = {one["name"]: one for one in spec["volumes"]}
        return [mount | volumes[mount["name"]] for mount in spec["containers"][0]["volumeMounts"]]

    variables = {one["name"]: one.get("value") for one in own["calibration"]["spec"]["containers"][0]["env"]}
    cache = variables.get("KVTRIE_CACHE_DIR", variables["HOME"])
    (holder,) = (mount for mount in mounts("calibration") if cache.startswith(mount["mountPath"]))
    assert volume.items() <= holder.items()
    for role in ("prefill", "decode"):
        (shared,) = (mount for mount in mounts(role) if "persistentVolumeClaim" in mount)
        assert (shared["subPath"], shared["mountPath"], shared["readOnly"]) == (file, f"/profiles/{file}", True)


def test_kv_does_not_outlast_an_uninstall():
    nodes = Manifests(values=OPEN | {"persistence": {"enabled": True}}).one("StatefulSet", "node")
    assert nodes["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete"
