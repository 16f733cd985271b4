"""Stands in for the kubelet and the cluster's DNS: it runs the nodes and the test pod from the chart's manifests."""

import json
import re
import secrets
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

from chart import NAMESPACE, pod_of, selects
from container import Container
from tools import CHECKOUT, TOOLS, attempt, eventually, run


def expand(text, variables):
    """As Kubernetes does in commands, arguments and variables."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]), text
    )


def example_secrets(folder):
    """Those that the examples ask for, with the name that docs/kubernetes.md says."""
    made = {"kvtrie-tokens": {key: secrets.token_urlsafe() for key in ("support", "helm-test", "operator")}}
    made["kvtrie-disk"] = {"disk.key": secrets.token_hex() + "\n"}
    for secret, name in (("kvtrie-tls", f"cache-kvtrie.{NAMESPACE}.svc"), ("vllm-tls", "engines.example")):
        run(CHECKOUT / "tests/support/certify.sh", folder, "ca", secret, f"DNS:{name}")
        files = {"ca.crt": "ca.pem", "tls.crt": f"{secret}.pem", "tls.key": f"{secret}.key"}
        made[secret] = {key: (folder / file).read_text() for key, file in files.items()}
    return made


class Release(ExitStack):
    def __init__(self, manifests, network, folder):
        super().__init__()
        self.manifests, self._network, self._folder = manifests, network, folder
        self.secrets = example_secrets(folder)
        self._set = manifests.one("StatefulSet", "node")
        self.node_container = manifests.container("StatefulSet", "node")
        self.grace_seconds = pod_of(self._set)["spec"]["terminationGracePeriodSeconds"]
        self._hosts = [network.add_host() for _ in range(self._set["spec"]["replicas"])]
        self.nodes = {}

    def install(self):
        self._publish()
        for number in range(len(self._hosts)):
            self._start_node(number)
        self.await_cluster()
        return self

    def replace_node(self, number):
        """One that has stopped gets a new pod, with another address and the same claim."""
        self._hosts[number] = self._network.add_host()
        self._publish()
        self._start_node(number)
        self.await_cluster()

    def await_cluster(self):
        for node in self.nodes.values():
            eventually(lambda node=node: self.passes(node, "startupProbe"))
            eventually(lambda node=node: self.passes(node, "readinessProbe"))
            eventually(lambda node=node: f"\nkvtrie_members {len(self.nodes)}\n" in self.metrics(node))

    def passes(self, node, probe):
        if tcp := self.node_container[probe].get("tcpSocket"):
            with socket.socket() as caller:
                return caller.connect_ex((node.host, tcp["port"])) == 0
        grpc = self.node_container[probe]["grpc"]
        request = json.dumps({"service": grpc.get("service", "")})
        address = f"{node.host}:{grpc['port']}"
        flags = ["-plaintext", "-max-time=3", f"-import-path={Path(__file__).parent}", "-proto=health.proto"]
        answer = attempt(TOOLS / "grpcurl", *flags, "-d", request, address, "grpc.health.v1.Health/Check")
        return answer.returncode == 0 and json.loads(answer.stdout)["status"] == "SERVING"

    def port(self, name):
        return next(port["containerPort"] for port in self.node_container["ports"] if port["name"] == name)

    def metrics(self, node):
        with urlopen(f"http://{node.host}:{self.port('metrics')}/metrics", timeout=10) as page:
            return page.read().decode()

    def test_pod(self, arguments=None, host=None):
        """The pod of `helm test`, not yet started, with other arguments if they are given."""
        spec = self.manifests.one("Pod", "test")["spec"]
        return self._container("test", spec, host or self._network.add_host(), arguments)

    def bench(self, *flags, host=None):
        return self.test_pod([*self.manifests.container("Pod", "test")["args"][:2], "--timeout=30s", *flags], host)

    def in_node(self, number, *arguments):
        """As `kubectl exec POD -- kvtrie ARGUMENTS`, not yet started."""
        name = f"{self._set['metadata']['name']}-{number}"
        return self._container(name, pod_of(self._set)["spec"], self._hosts[number], arguments)

    def services(self):
        """Those that lead to the nodes."""
        return [one for one in self.manifests.all("Service") if selects(one["spec"]["selector"], pod_of(self._set))]

    def _publish(self):
        records = {}
        for service in self.services():
            assert all(port["port"] == self.port(port["targetPort"]) for port in service["spec"]["ports"]), (
                "no NAT here"
            )
            name = f"{service['metadata']['name']}.{NAMESPACE}.svc.cluster.local"
            headless = service["spec"].get("clusterIP") == "None"
            assert not headless or service["spec"]["publishNotReadyAddresses"], "readiness is not followed here"
            records[name] = self._hosts if headless else [self._network.add_alias(self._hosts[0])]
        self._network.publish(records)

    def _start_node(self, number):
        name = f"{self._set['metadata']['name']}-{number}"
        self.nodes[number] = self.enter_context(self._container(name, pod_of(self._set)["spec"], self._hosts[number]))

    def _container(self, name, spec, host, arguments=None):
        (container,) = spec["containers"]
        fields, variables = {"metadata.name": name, "status.podIP": host}, {}
        fields |= {"spec.nodeName": f"machine-of-{name}", "metadata.labels['topology.kubernetes.io/zone']": ""}
        for variable in container["env"]:
            source = variable.get("valueFrom")
            value = fields[source["fieldRef"]["fieldPath"]] if source else expand(variable["value"], variables)
            variables[variable["name"]] = value
        words = [*container.get("command", ["kvtrie"]), *(arguments or container["args"])]
        volumes = {volume["name"]: self._volume(volume) for volume in spec["volumes"]}
        for claim in self._set["spec"].get("volumeClaimTemplates", []) if name != "test" else []:
            volumes[claim["metadata"]["name"]] = folder = self._folder / f"{claim['metadata']['name']}-{name}"
            (folder / "lost+found").mkdir(parents=True, exist_ok=True)
        mounts = {one["mountPath"]: (volumes[one["name"]], one.get("readOnly")) for one in container["volumeMounts"]}
        return Container(self._folder, host, [expand(word, variables) for word in words], variables, mounts)

    def _volume(self, volume):
        match volume:
            case {"configMap": {"name": name}}:
                (files,) = (one["data"] for one in self.manifests.all("ConfigMap") if one["metadata"]["name"] == name)
            case {"secret": {"secretName": name}}:
                files = self.secrets[name]
            case _:
                parts = [source["secret"] for source in volume["projected"]["sources"]]
                files = {item["path"]: self.secrets[one["name"]][item["key"]] for one in parts for item in one["items"]}
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        project(folder, files)
        return folder


def project(folder, files):
    """Fills or updates a volume as the kubelet does: through one link, which changes at once."""
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")
