import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import wait_for
from tests.support.provider import Scripted

DASHBOARD = json.loads((Path(__file__).parents[3] / "deploy" / "grafana-dashboard.json").read_text())


def test_every_query_names_real_metrics_and_labels(gateway, provider):
    provider.answer = lambda _: "Open the app and choose a new password."
    for text in ("How do I reset my password?", "Please, what is the way to reset my password?"):
        gateway.ask(text)
    gateway.post("/v1/files", b"")
    wait_for(lambda: gateway.stats()["money_overhead"] and gateway.stats()["semantic"]["audits"])
    provider.script.append(Scripted({"error": {"message": "down"}}, 502))
    gateway.ask("Is anybody there?")
    families = text_string_to_metric_families(gateway.admin("metrics").text)
    samples = [sample for family in families for sample in family.samples]

    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert len(targets) > 20
    for variable in DASHBOARD["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((\w+).*, (\w+)\)", variable["query"]).groups()
        assert any(s.name == name and label in (*s.labels, "instance") for s in samples), variable
    assert any("by (model)" in target["expr"] for target in targets)
    for target in targets:
        selectors = re.findall(r"(rehit_\w+)\{(.*?)\}", target["expr"])
        assert selectors
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"])))
        shown = re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
        for name, filters in selectors:
            wanted = dict(re.findall(r'(\w+)="(\w+)"', filters.replace('"wrong"', '"right"')))
            matching = [s for s in samples if s.name == name and wanted.items() <= s.labels.items()]
            assert matching, f"{name} {wanted}"
            filtered = set(re.findall(r'(\w+)[=!~]+"', filters)) - {"instance"}
            assert {*grouped, *shown, *filtered} <= matching[0].labels.keys(), target["expr"]
