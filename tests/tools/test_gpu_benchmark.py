"""The GPU benchmark runs in a rehearsal, and neither a wrong answer nor a slow side passes."""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.gpu import answers
from benchmarks.gpu.sides import Comparison, Sample, measure
from benchmarks.measure import Schedule
from inferlane_protocol import inference_pb2 as pb
from tests.support.examples import ROOT

RIGHT = [np.array([[1, 2], [3, 4]], np.float32), np.array([[1, 2], [4, 3]], np.float32)]
REQUESTS = [answers.request("model", "X", each) for each in RIGHT]


@pytest.mark.slow
def test_a_rehearsal_measures_each_comparison(tmp_path):
    options = ["--simulated", "--rounds=1", "--seconds=0.01", f"--records={tmp_path / 'records'}"]
    cases = ["resnet", "ipc", "graphs"]  # the embedder alone would take as long as these
    subprocess.run([sys.executable, ROOT / "scripts/bench-gpu", *cases, *options], check=True)
    records = map(json.loads, (tmp_path / "records").read_text().splitlines())
    figures = [record["figure"] for record in records if "figure" in record]
    assert [figure["Target"] for figure in figures] == ["0.9", "0.9", "2", "1.5"]
    assert all("rehearsal" in figure["Verdict"] for figure in figures)


@pytest.mark.parametrize("wrong", [RIGHT[1], RIGHT[0][:1], RIGHT[0] * np.float32("nan")])
def test_a_wrong_answer_is_noticed(wrong):
    def response(values):
        return pb.ModelInferResponse(raw_output_contents=[values.tobytes()]).SerializeToString()

    first, _ = answers.traffic(REQUESTS, RIGHT, 0.02, 1)
    first.check(response(RIGHT[0] * np.float32(1.01)))
    with pytest.raises(answers.WrongAnswer):
        first.check(response(wrong))


def test_a_tolerance_that_would_pass_another_requests_answer_is_refused():
    with pytest.raises(ValueError, match="too alike"):
        answers.traffic(REQUESTS, RIGHT, 0.2, 1)


@pytest.mark.parametrize(
    ("rate", "client_cores", "outcome"),
    [(90, 0.2, "passed"), (89, 0.2, "missed"), (99, 1, "failed")],
)
def test_a_figure_is_judged_by_its_target_and_its_client(rate, client_cores, outcome):
    turns = []

    def side(name, sample):
        return lambda seconds: turns.append(name) or sample

    sides = side("a", Sample(rate, 1, client_cores)), side("b", Sample(100, 1))
    figure = measure(Comparison("", 0.9, *sides), Schedule(3, 1))
    assert figure.judged(is_rehearsal=False)["outcome"] == outcome
    assert "".join(turns).endswith("abbaab")
