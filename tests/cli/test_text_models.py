"""The commands, on transformers models that have no config."""

import json
import shlex

import pytest

from inferlane.testing import LocalServer
from tests.cli.test_check import assert_found, check_loaded
from tests.server.repository.storage.packing import contents
from tests.support.commands import run
from tests.support.hub import Hub
from tests.support.server import Server
from tests.support.text_models import HIDDEN, write_embedder, write_generator, write_reranker
from tests.support.web import Web

pytestmark = pytest.mark.slow

FLAGS = ["--transformers-setting=dtype=float32"]
REMOTE_CODE = """
from transformers import BertForSequenceClassification

class Net(BertForSequenceClassification):
    print("the model's own code runs", flush=True)
"""


def build(repository):
    write_generator(repository.path / "chat")
    write_embedder(repository.path / "minilm/1")


def responses(server, *arguments):
    printed = run("infer", *arguments, "--json", "--url", server.address).stdout
    return [json.loads(line) for line in printed.splitlines()]


def banners_call(server):
    """What it prints."""
    return run(*shlex.split(server.wait_for_log(r"Try   inferlane (.*)")[1])).stdout


def test_the_banner_names_the_tasks_and_a_call_that_works(server):
    assert "text_output: " in banners_call(server)
    server.wait_for_log(r"chat .* transformers, generate, 1 on CPU")
    server.wait_for_log(r"minilm .* transformers, embed, 1 on CPU")
    server.wait_for_log(f"API   http://{server.http_address}/v1 ")


def test_infer_embeds_one_text_or_several(server):
    [one] = responses(server, "minilm", "TEXT=hello")
    [two] = responses(server, "minilm", 'TEXT=[["hello"], ["you"]]')
    [vector], [same, other] = one["outputs"]["EMBEDDING"], two["outputs"]["EMBEDDING"]
    assert len(vector) == HIDDEN
    assert same == pytest.approx(vector, abs=1e-4) != other


def test_infer_generates_at_once_or_as_a_stream(server):
    sampling = 'sampling_parameters={"max_tokens": 20, "temperature": 0, "ignore_eos": true}'
    [whole] = responses(server, "chat", "text_input=hello", sampling)
    parts = responses(server, "chat", "text_input=hello", sampling, "stream=true")
    assert whole["parameters"]["completion_tokens"] == 20
    assert len(parts) > 1
    streamed = "".join(part["outputs"]["text_output"] for part in parts)
    assert streamed == whole["outputs"]["text_output"]


def test_models_and_graph_know_them(server):
    rows = json.loads(run("models", "--json", "--url", server.address).stdout)
    assert [(row["platform"], row["streams"], row["inputs"][0]["name"]) for row in rows] == [
        ("transformers", True, "text_input"),
        ("transformers", False, "TEXT"),
    ]
    assert "not an ensemble" in run("graph", "chat", "--url", server.address, status=1).stderr


def test_a_flag_becomes_a_setting(server):
    config = Web(server.http_address).get("/v2/models/minilm/config").json()
    assert config["parameters"]["inferlane.dtype"] == {"string_value": "float32"}


def test_check_gives_its_flags_to_a_trial_load(server):
    folder = server.repository.path / "minilm"
    assert check_loaded(folder, status=0) == []
    findings = check_loaded(folder, "--transformers-setting=task=rerank")
    assert_found(findings, ("minilm", "error", None, "BertForSequenceClassification"))


def test_a_name_on_the_hub_is_served_and_the_flag_lets_its_code_run(tmp_path):
    auto_map = {"AutoModelForSequenceClassification": "net.Net"}
    files = contents(write_reranker(tmp_path / "model", auto_map=auto_map))
    flags = ("--model-name=m", "--trust-remote-code", f"--download-dir={tmp_path}")
    with Hub() as hub:
        url = hub.publish(files | {"net.py": REMOTE_CODE})
        with Server(url, *flags, env=hub.env | {"HF_HOME": str(tmp_path)}) as server:
            assert "SCORE (float32, 1x1)" in banners_call(server)
            server.wait_for_log("the model's own code runs")


@pytest.mark.external
def test_a_real_model_is_served_by_its_name(tmp_path):
    url = "hf://sentence-transformers/all-MiniLM-L6-v2"
    with LocalServer(url, f"--download-dir={tmp_path}") as server:
        cat, kitten, tax = server.model("all-MiniLM-L6-v2")(TEXT=[["cat"], ["kitten"], ["tax"]])
    assert cat @ kitten > 0.7 > 0.5 > cat @ tax
    assert not list(tmp_path.rglob("README.md"))
