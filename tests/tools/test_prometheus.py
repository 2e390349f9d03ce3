"""A real Prometheus scrapes the metrics port."""

import functools
import json
import re
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import pytest

from tests.deploy.test_monitoring import EXPRESSIONS, FOLDER, RULES
from tests.support.clients import floats, infer
from tests.support.models import X_TO_Y
from tests.support.programs import require
from tests.support.server import PATIENCE, eventually

pytestmark = pytest.mark.external

REQUESTS = 7
AWKWARD = 'a "quote", a \\ and a\nnew line in Köln'

INSTRUMENTED = f"""
class TritonPythonModel:
    def initialize(self, args):
        self.family = pb_utils.MetricFamily("values", {AWKWARD!r}, pb_utils.MetricFamily.HISTOGRAM)
        self.values = self.family.Metric({{"text": {AWKWARD!r}}}, [1, 10])

    def execute(self, requests):
        self.values.observe(get(requests[0], "X")[0])
        return [reply(Y=get(requests[0], "X"))]
"""


def build(repository):
    repository.add("model", INSTRUMENTED, X_TO_Y + "response_cache { enable: true }")


@pytest.fixture
def query(server, tmp_path):
    """Gives the labels and the value of each series that a PromQL expression selects."""
    job = {"job_name": "inferlane", "static_configs": [{"targets": [server.metrics_address]}]}
    config, log = tmp_path / "prometheus.yml", tmp_path / "log"
    settings = {"global": {"scrape_interval": "1s"}, "rule_files": [str(FOLDER / "alerts.yaml")]}
    config.write_text(json.dumps({**settings, "scrape_configs": [job]}))
    command = [
        *(require("prometheus"), f"--config.file={config}"),
        *(f"--storage.tsdb.path={tmp_path / 'data'}", "--web.listen-address=127.0.0.1:0"),
    ]

    def ask(expression, at=""):
        fields = urllib.parse.urlencode({"query": expression, "time": at})
        url = f"http://{address}/api/v1/query?{fields}"
        with urllib.request.urlopen(url, timeout=PATIENCE) as response:
            found = json.load(response)["data"]["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            eventually(lambda: "Server is ready" in log.read_text() or process.poll() is not None)
            listening = re.compile(r'"Listening on".* address=(\S+)\s')  # it may be logged later
            address = eventually(lambda: listening.search(log.read_text()), "its address")[1]
            yield ask
        finally:
            process.kill()
            print(log.read_text())


def at_next_scrape(query):
    """A `query` as of the next good scrape. A later one may time out, which hides every series."""
    scraped = f"timestamp(up) > {time.time()} and up == 1"

    def look():
        time.sleep(0.1)  # it announces no scrape, so it is polled
        return query(scraped)

    [(_, at)] = eventually(look, "a scrape")
    return functools.partial(query, at=at)


def test_a_query_gives_the_number_of_requests_sent(client, query):
    for value in range(REQUESTS):
        infer(client, "model", {"X": floats(value)})
    query = at_next_scrape(query)
    [(labels, value)] = query("nv_inference_request_success")
    assert (labels["model"], labels["version"], value) == ("model", "1", REQUESTS)
    [(_, median)] = query("histogram_quantile(0.5, inferlane_request_duration_seconds_bucket)")
    assert 0 < median < PATIENCE
    [(labels, value)] = query("values_sum")
    assert (labels["text"], value) == (AWKWARD, sum(range(REQUESTS)))


def test_the_dashboards_queries_run_and_no_alert_holds_for_a_healthy_server(query):
    query = at_next_scrape(query)
    answers = {
        expression: query(expression.replace("$__rate_interval", "1m").replace("$model", ".*"))
        for expression in EXPRESSIONS
    }
    assert [rule["alert"] for rule in RULES if answers[rule["expr"]]] == []
    assert answers["nv_cpu_utilization"]
