"""The Grafana dashboard and the alert rules use only metrics and labels that the server has."""

import json
import re

import pytest
import yaml

from tests.support import text_models
from tests.support.control import answer
from tests.support.examples import ROOT
from tests.support.metrics import page

FLAGS = ["--model-control-mode=on-demand"]
FOLDER = ROOT / "deploy/monitoring"
[RULES] = [
    group["rules"] for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
]
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
EXPRESSIONS = [
    *(rule["expr"] for rule in RULES),
    *(target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]),
]
_GROUPING = r"\bby \(([^)]*)\)"


def build(repository):
    repository.add("plain")
    text_models.write_generator(repository.path / "chat")


@pytest.fixture(scope="module")
def series(server):
    """The values that each label of each metric has on the page."""
    answer(server.client(), "plain")
    server.client().load_model("chat")
    found = {"up": {"job": {"inferlane"}}}  # which Prometheus adds
    for name, labels in re.findall(r"^([^#{ ]+)(\{.*\})? ", page(server), re.MULTILINE):
        found.setdefault(name, {})
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            found[name].setdefault(label, set()).add(value)
    return found


def selectors(expression):
    """Each metric's name and matchers. A name is any word that is no function, number or `by`."""
    bare = re.sub(rf"{_GROUPING}|\[[^]]*\]", "", expression)
    return re.findall(r"(?<![\w.])([a-z_]\w*+)(?!\s*\()(\{[^}]*\})?", bare)


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=range(len(EXPRESSIONS)))
def test_each_metric_and_label_exists(series, expression):
    used = selectors(expression)
    assert used
    grouped = set(re.findall(r"\w+", " ".join(re.findall(_GROUPING, expression))))
    for name, matchers in used:
        assert grouped <= series[name].keys()
        for label, values in re.findall(r'(\w+)=~?"([^"]*)"', matchers):
            assert set(values.split("|")) - {"$model"} <= series[name][label]


def test_the_dashboards_list_of_models_has_a_source(series):
    variable = DASHBOARD["templating"]["list"][-1]
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert series[name][label] == {"plain", "chat"}
