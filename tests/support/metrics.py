"""Reads a server's metrics and statistics."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients import infer_later
from tests.support.server import PATIENCE, eventually


def page(server):
    url = f"http://{server.metrics_address}/metrics"
    with urllib.request.urlopen(url, timeout=PATIENCE) as response:
        return response.read().decode()


def samples(server, name, **labels):
    """Those that have this name and at least these labels."""
    # Told that a metric is a counter, the parser would rename it.
    lines = "".join(f"{line}\n" for line in page(server).split("\n") if line.startswith(name))
    return [
        sample
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def metric(server, name, **labels):
    [sample] = samples(server, name, **labels)
    return sample.value


def pending(server, model):
    return metric(server, "nv_inference_pending_request_count", model=model)


def wait_for_pending(server, model, count):
    eventually(lambda: pending(server, model) == count, f"{count} requests to wait for {model}")


def enqueue(server, model, arrays, **options):
    """`infer_later` for a request that cannot run yet. Returns once it is in the queue."""
    before = pending(server, model)
    future = infer_later(server.client(), model, arrays, **options)
    wait_for_pending(server, model, before + 1)
    return future


def statistics(client, model, version=""):
    [entry] = client.get_inference_statistics(model, version).model_stats
    return entry


def counts(client, model):
    """The counts of `inference_stats` that are not zero."""
    durations = statistics(client, model).inference_stats.ListFields()
    return {field.name: duration.count for field, duration in durations if duration.count}
