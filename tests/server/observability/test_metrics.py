"""The metrics port: the server's own metrics, and those that models define."""

import re
import socket
from types import SimpleNamespace

import numpy as np
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients import floats, infer
from tests.support.gates import GATE, GATE_CONFIG, Held, failure
from tests.support.metrics import (
    enqueue,
    metric,
    page,
    pending,
    samples,
    statistics,
    wait_for_pending,
)
from tests.support.models import X_TO_Y
from tests.support.scripted import add_scripted, evaluate
from tests.support.server import eventually

FLAGS = ("--model-control-mode=explicit", "--load-model=*")
PHASES = ("queue", "compute_input", "compute_infer", "compute_output")
REASONS = ("BACKEND", "CANCELED", "OTHER", "REJECTED")
COUNTERS = (
    *("nv_inference_request_success", "nv_inference_count", "nv_inference_exec_count"),
    *(f"nv_inference_{phase}_duration_us" for phase in ("request", *PHASES)),
)
AWKWARD = 'a "quote", a \\ and a\nnew line in Köln'

INSTRUMENTED = f"""
Family = pb_utils.MetricFamily

class TritonPythonModel:
    def initialize(self, args):
        self.families = [
            Family("nv_calls", {AWKWARD!r}, Family.COUNTER),
            Family("last_value", "", Family.GAUGE),
            Family("values", "", Family.HISTOGRAM),
        ]
        self.calls = self.families[0].Metric({{"text": {AWKWARD!r}}})
        self.last = self.families[1].Metric()
        self.values = self.families[2].Metric({{"of": "X"}}, [1, 2.5])

    def execute(self, requests):
        x = get(requests[0], "X")[0]
        self.calls.increment(1)
        self.last.set(x)
        if np.isfinite(x):
            self.values.observe(x)
        return [reply(Y=np.float32([self.calls.value(), os.getpid() % 65536]))]
"""
FRAGILE = """
class TritonPythonModel:
    def execute(self, requests):
        if requests[0].request_id() == "die":
            os._exit(1)
        raise ValueError("as always")
"""


def build(repository):
    limited = "dynamic_batching { default_queue_policy { max_queue_size: 2 } }"
    for name in ("counted", "queued"):
        repository.add(name, GATE, f"max_batch_size: 8 {GATE_CONFIG} {limited}")
    repository.add("unbatched", GATE, GATE_CONFIG)
    repository.add("unused")
    repository.add("tagged", config=X_TO_Y + 'metric_tags { key: "cost-centre" value: "a\\"b" }')
    repository.add("fragile", FRAGILE)
    repository.add("instrumented", INSTRUMENTED, X_TO_Y + "instance_group { count: 2 }")
    add_scripted(repository)


def rows(count):
    return {"X": np.ones((count, 1), np.float32)}


def failures(server, model):
    found = samples(server, "nv_inference_request_failure", model=model)
    return {sample.labels["reason"]: sample.value for sample in found if sample.value}


def buckets(server, name, **labels):
    return {s.labels["le"]: s.value for s in samples(server, f"{name}_bucket", **labels)}


def test_triton_s_series_exist_from_the_load_on_and_are_spelled_as_there(server):
    labels = 'model="unused",version="1"'
    expected = {
        *(f"# TYPE {name} counter" for name in (*COUNTERS, "nv_inference_request_failure")),
        *(f"{name}{{{labels}}} 0" for name in (*COUNTERS, "nv_inference_pending_request_count")),
        *(
            f'nv_inference_request_failure{{model="unused",reason="{reason}",version="1"}} 0'
            for reason in REASONS
        ),
        "# TYPE nv_inference_pending_request_count gauge",
        "nv_pinned_memory_pool_used_bytes 0",
    }
    assert expected - set(page(server).splitlines()) == set()
    assert "nv_cache" not in page(server)


def test_the_machine_s_gauges(server):
    assert 0 <= metric(server, "nv_cpu_utilization") <= 1
    used, total = (metric(server, f"nv_cpu_memory_{name}_bytes") for name in ("used", "total"))
    assert 1 << 20 < used < total


def test_counters_and_histograms_agree_with_the_statistics(server, client):
    for count in (1, 3, 3):
        infer(client, "counted", rows(count))
    times = statistics(client, "counted").inference_stats
    microseconds = [getattr(times, name).ns / 1e3 for name in ("success", *PHASES)]
    values = [metric(server, name, model="counted") for name in COUNTERS]
    assert values == pytest.approx([3, 7, 3, *microseconds], abs=0.6)
    sizes = buckets(server, "inferlane_batch_size", model="counted")
    assert [sizes[bound] for bound in ("1", "2", "4", "+Inf")] == [1, 1, 3, 3]
    assert metric(server, "inferlane_batch_size_sum", model="counted") == 7
    latency = "inferlane_request_duration_seconds"
    assert buckets(server, latency, model="counted")["60"] == 3
    assert metric(server, f"{latency}_sum", model="counted") == pytest.approx(
        times.success.ns / 1e9
    )


def test_the_queue_s_gauges_and_its_failures(server, client):
    held = Held(server, server.repository, "queued", rows(1))
    assert pending(server, "queued") == 0
    kept, cancelled = enqueue(server, "queued", rows(2)), enqueue(server, "queued", rows(4))
    assert metric(server, "inferlane_queued_bytes", model="queued") == 7 * 4 + len(held.id)
    failure(infer, client, "queued", rows(1))
    cancelled.call.cancel()
    wait_for_pending(server, "queued", 1)
    held.release()
    kept.result()
    assert failures(server, "queued") == {"REJECTED": 1, "CANCELED": 1}
    assert (
        pending(server, "queued") == metric(server, "inferlane_queued_bytes", model="queued") == 0
    )


def test_a_request_that_waits_in_the_worker_is_pending_too(server):
    held = Held(server, server.repository, "unbatched")
    futures = [enqueue(server, "unbatched", {"X": floats(1)}) for _ in range(2)]
    held.release()
    assert [future.result()["Y"] for future in futures] == [2, 2]
    assert pending(server, "unbatched") == 0


def test_errors_and_deaths_of_a_model(server, client):
    for name in ("raise", "die", "raise"):
        failure(infer, client, "fragile", {"X": floats(1)}, request_id=name)
    assert failures(server, "fragile") == {"BACKEND": 2, "OTHER": 1}
    assert metric(server, "inferlane_worker_restarts_total", model="fragile") == 1


def test_metric_tags_become_labels_and_an_unload_removes_the_series(server, client):
    [sample] = samples(server, "nv_inference_count", model="tagged")
    assert sample.labels == {"_cost_centre": 'a"b', "model": "tagged", "version": "1"}
    client.unload_model("tagged")
    assert "tagged" not in page(server)


def test_the_instances_of_a_model_share_its_metrics_until_it_is_unloaded(server, client):
    answers = [infer(client, "instrumented", {"X": floats(x)})["Y"] for x in (1, 2, 3, 0.5)]
    assert [calls for calls, _ in answers] == [1, 2, 3, 4]
    assert len({pid for _, pid in answers}) == 2
    assert metric(server, "nv_calls", text=AWKWARD) == 4
    assert '# HELP nv_calls a "quote", a \\\\ and a\\nnew line in Köln\n' in page(server)
    assert "\nlast_value 0.5\n" in page(server)
    assert buckets(server, "values", of="X") == {"1": 2, "2.5": 3, "+Inf": 4}
    assert (metric(server, "values_count"), metric(server, "values_sum")) == (4, 6.5)
    for value, text in ((np.nan, "NaN"), (-np.inf, "-Inf")):
        infer(client, "instrumented", {"X": floats(value)})
        assert f"\nlast_value {text}\n" in page(server)
    client.unload_model("instrumented")
    eventually(lambda: "nv_calls" not in page(server), "the family to go")


def test_a_family_leaves_with_its_last_object(server, client):
    def keep(request):
        import sys

        from triton_python_backend_utils import MetricFamily

        sys.kept = MetricFamily("kept", "", MetricFamily.GAUGE)
        sys.kept.Metric().set(3)

    def drop(request):
        import sys

        del sys.kept

    evaluate(client, keep)
    assert metric(server, "kept") == 3
    evaluate(client, drop)
    eventually(lambda: not samples(server, "kept"), "the family to go")


def test_no_update_from_many_threads_is_lost(client):
    def count(request):
        from concurrent.futures import ThreadPoolExecutor

        from triton_python_backend_utils import MetricFamily

        family = MetricFamily("busy", "", MetricFamily.COUNTER)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: family.Metric().increment(1), range(2000)))
        return family.Metric().value()

    assert evaluate(client, count) == 2000


def test_a_model_cannot_take_a_name_that_would_spoil_the_page(server, client):
    def refusals(request, names):
        from triton_python_backend_utils import MetricFamily, TritonModelException

        refused = []
        for name in names:
            try:
                MetricFamily(name, "", MetricFamily.GAUGE)
            except TritonModelException:
                refused.append(name)
        return refused

    names = [
        *re.findall(r"# TYPE ((?:nv_[icp][npi]|inferlane)\S+)", page(server)),
        "a b",
        "1st",
        "",
    ]
    assert len(names) > 15
    assert evaluate(client, refusals, [*names, "nv_inference_tokens"]) == names


def test_cpu_metrics_can_be_turned_off(repository, serve):
    repository.add("model")
    text = page(serve("--allow-cpu-metrics=false"))
    assert ("nv_inference_count" in text, "nv_cpu" in text) == (True, False)


def test_with_metrics_off_the_port_stays_free_and_models_keep_their_values(repository, serve):
    repository.add("instrumented", INSTRUMENTED)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = serve("--allow-metrics=false", f"--metrics-port={taken.getsockname()[1]}")
    assert infer(server.client(), "instrumented", {"X": floats(1)})["Y"][0] == 1
    assert not re.search("for metrics|without metrics", server.log)


def test_prometheus_client_reads_the_whole_page_but_could_not_write_it(server, client):
    client.load_model("instrumented")
    infer(client, "instrumented", {"X": floats(2)})
    text = page(server)
    families = {family.name: family for family in text_string_to_metric_families(text)}
    lines = [line for line in text.split("\n") if line and not line.startswith("#")]
    assert sum(len(family.samples) for family in families.values()) == len(lines)
    assert {family.type for family in families.values()} == {"counter", "gauge", "histogram"}
    assert families["nv_calls"].samples[0].labels == {"text": AWKWARD}
    assert families["nv_calls"].documentation == AWKWARD

    # If this stops holding, the library can take the place of our own exposition.
    counter = prometheus_client.Metric("nv_inference_count", "", "counter")
    counter.add_sample("nv_inference_count", {}, 1)
    written = prometheus_client.generate_latest(SimpleNamespace(collect=lambda: [counter]))
    assert b"# TYPE nv_inference_count_total counter" in written
