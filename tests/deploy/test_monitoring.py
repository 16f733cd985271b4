"""The alerts and the dashboard, in a real Prometheus that scrapes the chart's nodes."""

import json
import math
import re
from contextlib import contextmanager

import yaml
from chart import CHART, NAMESPACE, Manifests, selects
from prometheus import Prometheus
from release import Release
from tools import CHECKOUT, TOOLS, background, eventually, run

RULES = (CHART / "files/alerts.yaml").read_text()
UNIT_TESTS = CHECKOUT / "deploy/prometheus/alerts_test.yaml"
# Small enough for a short load to fill it. It has TLS, tenants and a disk.
SMALL = {
    "cache": {"memory": "16Mi"},
    "persistence": {"size": "64Mi"},
    "extraConfig": {"member-timeout": "10s"},
    "monitoring": {"serviceMonitor": {"interval": "250ms"}},
}


def scrape_configs(release):
    """As the Prometheus Operator makes them of the ServiceMonitor."""
    monitor = release.manifests.one("ServiceMonitor", "monitoring")["spec"]
    for service in release.services():
        for port, endpoint in (
            (port, endpoint) for port in service["spec"]["ports"] for endpoint in monitor["endpoints"]
        ):
            if selects(monitor["selector"]["matchLabels"], service) and port["name"] == endpoint["port"]:
                targets = [f"{node.host}:{release.port(port['targetPort'])}" for node in release.nodes.values()]
                yield {
                    "job_name": service["metadata"]["name"],
                    "scrape_interval": endpoint["interval"],
                    "static_configs": [{"targets": targets, "labels": {"namespace": NAMESPACE}}],
                }


@contextmanager
def watched(network, folder, real_delays, engine=None):
    with Release(Manifests("replicated-nvme-tenants", SMALL), network, folder) as release:
        release.install()
        rules = release.manifests.one("PrometheusRule", "monitoring")["spec"]
        for rule in (rule for group in rules["groups"] for rule in group["rules"] if not real_delays):
            rule.pop("for", None)
        jobs = list(scrape_configs(release))
        if engine:
            jobs.append({"job_name": "engine", "scrape_interval": "250ms", "static_configs": [{"targets": [engine]}]})
        config = {"global": {"evaluation_interval": "500ms"}, "rule_files": ["rules.yaml"], "scrape_configs": jobs}
        (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=series", "--web.listen-address=127.0.0.1:9090"]
        with background(folder / "prometheus.log", TOOLS / "prometheus", *flags, cwd=folder):
            prometheus = Prometheus("127.0.0.1:9090")
            eventually(lambda: prometheus.values("kvtrie_ready") == [1, 1, 1])
            yield release, prometheus


def check_queries(folder, series, checks, rules):
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    (folder / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    run(TOOLS / "promtool", "test", "rules", folder / "test.yaml")


def test_the_alerts_pass_their_unit_tests():
    run(TOOLS / "promtool", "check", "rules", UNIT_TESTS.with_name("alerts.yaml"))
    run(TOOLS / "promtool", "test", "rules", UNIT_TESTS)


def test_every_alert_has_a_unit_test_and_advice():
    alerts = re.findall(r"- alert: (\w+)", RULES)
    assert set(re.findall(r"KVTrie\w+", UNIT_TESTS.read_text())) == set(alerts)
    assert re.findall(r"^\| `(KVTrie\w+)`", (CHECKOUT / "docs/monitoring.md").read_text(), re.MULTILINE) == alerts


def test_the_charts_rules_expect_its_own_number_of_nodes(tmp_path):
    rules = Manifests("replicated-nvme-tenants").one("PrometheusRule", "monitoring")["spec"]
    ours = f'job="cache-kvtrie-nodes", namespace="{NAMESPACE}"'
    series = [
        {"series": f'up{{{ours}, instance="a"}}', "values": "1x30"},
        {"series": f'up{{{ours}, instance="b"}}', "values": "1x30"},
        {"series": f'up{{{ours}, instance="c"}}', "values": "1x9 stale"},
        {"series": 'up{job="cache-kvtrie-nodes", namespace="another", instance="d"}', "values": "0x30"},
    ]
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    missing = {"labels": '{alertname="KVTrieNodesMissing"}', "value": 1}
    checks = [{"expr": firing, "eval_time": "9m"}, {"expr": firing, "eval_time": "20m", "exp_samples": [missing]}]
    check_queries(tmp_path, series, checks, rules)


def test_the_dashboard_counts_only_reuse_as_saved(tmp_path):
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = {panel["title"]: panel["targets"][0]["expr"] for panel in panels if "targets" in panel}
    rises = {"prompt_tokens": 100, "reused_tokens": 25, "hand_off_tokens": 99, "saved_prefill_seconds": 2}
    series = [
        {"series": f'kvtrie_{name}_total{{job="nodes", instance="{node}"}}', "values": f"0+{rise}x10"}
        for name, rise in rises.items()
        for node in "ab"
    ]
    checks = [
        {
            "expr": re.sub(r"\$\w+", ".*", queries[title].replace("$__range", "10m").replace("$cluster", "nodes")),
            "eval_time": "10m",
            "exp_samples": [{"value": value}],
        }
        for title, value in {
            "Prompt tokens saved": 500,
            "Prefill seconds saved": 40,
            "Share of prefill saved": 0.25,
        }.items()
    ]
    check_queries(tmp_path, series, checks, {})


def test_every_query_of_the_dashboard_returns_data_under_load(network, tmp_path):
    engine = network.add_host()
    with watched(network, tmp_path, True, f"{engine}:9420") as (release, prometheus):
        load = [
            "--prompts=100",
            "--tokens=256",
            "--concurrency=1",
            "--duration=1500ms",
            "--metrics-listen=0.0.0.0:9420",
        ]
        with release.bench(*load, host=engine) as pod:
            assert pod.wait() == 0
        source = release.manifests.one("ConfigMap", "monitoring")["data"]["kvtrie.json"]
        dashboard = json.loads(source)
        chosen = {"__rate_interval": "5m", "__range": "1h"}

        def filled(query):
            return re.sub(r"\$(\w+)", lambda found: chosen[found[1]], query)

        # As Grafana opens it: with "All" where there is one, and otherwise the first value.
        for variable in (one for one in dashboard["templating"]["list"] if one["type"] == "query"):
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
            assert prometheus.get("series", **{"match[]": series})
            chosen[variable["name"]] = (
                variable.get("allValue") or prometheus.get(f"label/{label}/values", **{"match[]": series})[0]
            )

        answers = {}
        for panel in dashboard["panels"]:
            for target in panel.get("targets", []):
                values = prometheus.values(filled(target["expr"]))
                assert values, target["expr"]
                assert all(map(math.isfinite, values)), target["expr"]
                answers[panel["title"]] = values
        assert answers["Nodes ready"] == [3]
        assert answers["Prompt tokens saved"] == [0]  # A benchmark spares no prefill.
        assert 0 < answers["Hit rate"][0] < 1
        assert 1.2 < answers["Times smaller"][0] < 2

        # An alert on a misspelt series would never fire.
        named = set(re.findall(r"(?<![\w:])kvtrie_\w+", RULES + source))
        of_adapters = {"kvtrie_client_audit_mismatches_total"}  # tests/python/test_audit.py reads it from a store.
        assert named <= {*prometheus.get("label/__name__/values"), *of_adapters}


def test_stopping_a_node_and_corrupting_a_frame_each_fire_their_alert(network, tmp_path, pytestconfig):
    with watched(network, tmp_path, pytestconfig.getoption("real_delays")) as (release, prometheus):
        prompts = ["--prompts=4", "--tokens=256", "--layers=1", "--concurrency=1", "--salt=kept"]
        with release.bench(*prompts, "--duration=1ms") as pod:
            assert pod.wait() == 0

        def trouble(*states):
            """The tests' certificates last two days, so that alert is always there."""
            return {
                key: text for key, text in prometheus.alerts(*states).items() if key[0] != "KVTrieCertificateExpiring"
            }

        eventually(lambda: len(prometheus.alerts("pending", "firing")) == 3 and not trouble("pending", "firing"))

        node = max(
            release.nodes.values(), key=lambda one: float(re.search(r"\nkvtrie_segments (.*)", release.metrics(one))[1])
        )
        instance = f"{node.host}:{release.port('metrics')}"
        assert node.stop(release.grace_seconds) == 0
        assert eventually(lambda: trouble("firing"), 120) == {
            ("KVTrieNodeDown", instance): f"The node {instance} does not answer."
        }

        blobs = max(node.mounts["/var/lib/kvtrie"][0].rglob("*.region"), key=lambda path: path.stat().st_size)
        contents = bytearray(blobs.read_bytes())
        contents[len(contents) // 3 + 1000] ^= 1
        blobs.write_bytes(contents)
        node.start()
        release.await_cluster()
        eventually(lambda: not trouble("pending", "firing"))

        def read_until_it_is_met():
            with release.bench(*prompts, "--duration=200ms", "--read-only") as pod:
                assert pod.wait() == 0  # No read was wrong.
            return "\nkvtrie_integrity_failures_total 1\n" in release.metrics(node)

        eventually(read_until_it_is_met)
        assert list(eventually(lambda: trouble("firing"))) == [("KVTrieIntegrityFailures", instance)]
