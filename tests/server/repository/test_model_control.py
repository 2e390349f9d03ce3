"""The control mode `explicit`: load, unload and the index."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.server.repository.giving_up import give_up_on_load
from tests.support.control import (
    BROKEN,
    CONSTANT_CONFIG,
    EXPLICIT,
    PASS_ON,
    answer,
    constant,
    pid,
    reason,
    states,
    write,
)
from tests.support.gates import failure, is_gone
from tests.support.models import X_TO_Y, Repository, inp, out, step
from tests.support.server import eventually

FLAGS = (EXPLICIT, "--load-model=at_start")
READY, UNLOADED = ("READY", ""), ("UNAVAILABLE", "unloaded")
SLOW = """
class TritonPythonModel:
    def initialize(self, args):
        print("initializing")
        wait_for_file(".go")

    def execute(self, requests):
        return [reply(Y=get(request, "X")) for request in requests]
"""


def build(repository):
    for name in ("at_start", "never"):
        repository.add(name)


@pytest.fixture
def models(server):
    return server.repository


def add_ensemble(models, name, member):
    shutil.rmtree(models.path / name, ignore_errors=True)
    return models.add_ensemble(name, X_TO_Y, step(member, *PASS_ON))


def test_only_the_named_models_load_at_the_start(client):
    assert client.is_server_ready()
    assert states(client, "at_start") == {"1": READY}
    assert states(client, "never") == {"": ("", "")}
    status, message = failure(answer, client, "never")
    assert status == "NOT_FOUND"
    assert "it has not been loaded" in message


def test_a_model_is_loaded_unloaded_and_loaded_again(server, client, models):
    write(models, "m", constant(1))
    client.load_model("m")
    worker = psutil.Process(pid(client, "m"))
    client.unload_model("m")
    assert not client.is_model_ready("m")
    assert client.is_server_ready()
    assert states(client, "m") == {"1": UNLOADED}
    assert failure(answer, client, "m")[0] == "NOT_FOUND"
    server.wait_for_log(r"\[m\] finalized 1")
    eventually(lambda: is_gone(worker))
    client.load_model("m")
    assert answer(client, "m") == 1


def test_an_unknown_model_cannot_be_loaded_and_is_already_unloaded(client):
    status, message = failure(client.load_model, "at_strat")
    assert status == "NOT_FOUND"
    assert re.search("failed to poll from model repository.*did you mean 'at_start'", message)
    client.unload_model("at_strat")
    assert states(client, "at_strat") == {}


def test_a_deleted_model_serves_until_it_is_unloaded_and_then_leaves_the_index(client, models):
    folder = write(models, "deleted", constant(1))
    client.load_model("deleted")
    shutil.rmtree(folder)
    assert failure(client.load_model, "deleted")[0] == "NOT_FOUND"
    assert answer(client, "deleted") == 1
    assert states(client, "deleted") == {"1": READY}
    client.unload_model("deleted")
    assert states(client, "deleted") == {}


def test_an_unchanged_load_keeps_the_worker_and_empties_the_cache(client, models):
    write(models, "same", constant(1), CONSTANT_CONFIG + "response_cache { enable: true }")
    client.load_model("same")
    worker = pid(client, "same")
    assert pid(client, "same") == worker
    client.load_model("same")
    assert pid(client, "same") == worker
    [counts] = client.get_inference_statistics("same").model_stats
    assert (counts.execution_count, counts.inference_stats.cache_hit.count) == (2, 1)


def test_a_load_sees_an_edit_of_the_same_size_in_an_imported_file(client, models):
    code = "import helper\n" + constant("helper.VALUE")
    folder = write(models, "edited", code, files={"helper.py": ""})
    for value in (1, 2, 3):
        (folder / "1/helper.py").write_text(f"VALUE = {value}")
        client.load_model("edited")
        assert answer(client, "edited") == value


def test_a_failed_load_says_why_leaves_the_server_ready_and_can_be_repeated(client, models):
    write(models, "mended", BROKEN)
    status, message = failure(client.load_model, "mended")
    assert status == "INVALID_ARGUMENT"
    assert re.fullmatch("load failed for model 'mended': .*the weights are bad", message)
    assert "in initialize" in reason(client, "mended")
    assert client.is_server_ready()
    write(models, "mended", constant(1))
    client.load_model("mended")
    assert states(client, "mended") == {"1": READY}


def test_a_new_version_replaces_the_old_only_if_it_loads(server, client, models):
    write(models, "versions", constant(1))
    client.load_model("versions")
    write(models, "versions", BROKEN, version=2)
    assert "the weights are bad" in failure(client.load_model, "versions")[1]
    assert answer(client, "versions") == 1
    assert states(client, "versions")["1"] == READY
    assert "the weights are bad" in reason(client, "versions", "2")

    psutil.Process(pid(client, "versions")).kill()
    server.wait_for_log(r"\[versions\] restarted")
    assert answer(client, "versions") == 1
    write(models, "versions", constant(2), version=2)
    client.load_model("versions")
    assert answer(client, "versions") == 2
    assert states(client, "versions") == {"1": UNLOADED, "2": READY}


def test_a_broken_config_leaves_the_model_serving(client, models):
    folder = write(models, "typo", constant(1))
    client.load_model("typo")
    (folder / "config.pbtxt").write_text("max_batch_sise: 1")
    for _ in range(2):
        assert "config.pbtxt:1: " in failure(client.load_model, "typo")[1]
    assert answer(client, "typo") == 1
    assert re.match("a reload failed: .*max_batch_sise", reason(client, "typo"))


def test_loads_at_once_share_one_start_which_outlasts_a_caller_who_gives_up(server, client, models):
    write(models, "slow", SLOW, X_TO_Y)
    give_up_on_load(server, "slow", "initializing")
    assert failure(client.load_model, "slow", client_timeout=0.4)[0] == "DEADLINE_EXCEEDED"
    assert states(client, "slow") == {"1": ("LOADING", "")}
    assert failure(answer, client, "slow")[0] == "UNAVAILABLE"
    assert client.is_server_ready()
    with ThreadPoolExecutor() as threads:
        loads = [threads.submit(client.load_model, "slow") for _ in range(3)]
        write(models, "quick", constant(1))
        client.load_model("quick")
        models.touch("slow", ".go")
    assert [load.exception() for load in loads] == [None] * 3
    assert server.log.count("[slow] initializing") == 1


def test_an_ensemble_loads_its_members_and_goes_when_one_does(client, models):
    write(models, "leaf", constant(1))
    add_ensemble(models, "inner", "leaf")
    add_ensemble(models, "outer", "inner")
    client.load_model("outer")
    assert answer(client, "outer") == 1
    client.unload_model("leaf")
    assert states(client, "inner") == states(client, "outer") == {"1": UNLOADED}


def test_unload_dependents_spares_the_members_that_are_still_wanted(client, models):
    members = ("its_own", "asked_for", "shared")
    for name in members:
        models.add(name)
    wires = ("X", "a", "b", "Y")
    steps = [step(name, {"X": wires[n]}, {"Y": wires[n + 1]}) for n, name in enumerate(members)]
    models.add_ensemble("three", X_TO_Y, *steps)
    add_ensemble(models, "sharer", "shared")
    for name in ("three", "sharer", "asked_for"):
        client.load_model(name)
    client.unload_model("three")
    assert all(map(client.is_model_ready, members))
    client.load_model("three")
    client.unload_model("three", unload_dependents=True)
    assert [client.is_model_ready(name) for name in members] == [False, True, True]


def test_an_ensembles_failed_load_gives_its_members_cause(client, models):
    write(models, "culprit", BROKEN)
    add_ensemble(models, "victim", "culprit")
    message = failure(client.load_model, "victim")[1]
    assert re.search("its member 'culprit' failed: .*the weights are bad", message)


def test_an_ensemble_keeps_its_old_member_while_the_new_one_does_not_fit(client, models):
    write(models, "part", constant(1))
    add_ensemble(models, "whole", "part")
    client.load_model("whole")
    write(models, "part", constant(2), inp("X", "INT32") + out("Y"))
    for _ in range(2):
        assert "INT32" in failure(client.load_model, "whole")[1]
    assert answer(client, "whole") == 1
    assert "INT32" in reason(client, "whole")
    write(models, "part", constant(3))
    client.load_model("part")
    assert answer(client, "whole") == 3
    assert states(client, "whole") == {"1": READY}


def test_a_members_reload_does_not_hide_its_ensembles_broken_config(client, models):
    write(models, "step", constant(1))
    config = add_ensemble(models, "chain", "step") / "config.pbtxt"
    client.load_model("chain")
    config.write_text("oops")
    assert "oops" in failure(client.load_model, "chain")[1]
    write(models, "step", constant(2))
    client.load_model("step")
    assert answer(client, "chain") == 2
    assert "oops" in failure(client.load_model, "chain")[1]


@pytest.mark.parametrize("overridden", [False, True])
def test_a_reload_cannot_make_ensembles_contain_each_other(client, models, overridden):
    top, middle = f"top_{overridden}", f"middle_{overridden}"
    add_ensemble(models, middle, "at_start")
    add_ensemble(models, top, middle)
    client.load_model(top)
    if overridden:
        client.load_model(
            top, config=json.dumps(client.get_model_config(top, as_json=True)["config"])
        )
    add_ensemble(models, middle, top)
    assert "ensembles contain each other" in failure(client.load_model, middle)[1]
    assert answer(client, top) == 2


def test_the_index_can_list_only_the_ready_models(server):
    with grpc.insecure_channel(server.address) as channel:
        index = service_pb2_grpc.GRPCInferenceServiceStub(channel).RepositoryIndex
        models = index(service_pb2.RepositoryIndexRequest(ready=True)).models
    assert "at_start" in {model.name for model in models}
    assert {model.state for model in models} == {"READY"}


def test_models_load_from_several_repositories_unless_two_have_the_name(
    repository, serve, tmp_path
):
    other = Repository(tmp_path / "other")
    write(repository, "member", constant(1))
    add_ensemble(other, "chain", "member")
    client = serve(f"--model-repository={other.path}", EXPLICIT, "--load-model=*").client()
    write(other, "member", constant(2))
    assert "two or more repositories" in failure(client.load_model, "member")[1]
    assert answer(client, "chain") == 1
    shutil.rmtree(repository.path / "member")
    client.load_model("member")
    assert answer(client, "chain") == 2


def test_an_unknown_model_on_the_command_line_stops_the_server(repository, serve):
    repository.add("model")
    server = serve(EXPLICIT, "--load-model=modle", wait=False)
    assert server.wait() == 1
    assert "did you mean 'model'" in server.log


@pytest.mark.parametrize("mode", ["none", "poll"])
def test_the_other_modes_refuse_load_and_unload(repository, serve, mode):
    repository.add("m")
    client = serve(f"--model-control-mode={mode}").client()
    for call in (client.load_model, client.unload_model):
        status, message = failure(call, "m")
        assert status == "UNAVAILABLE"
        assert message.startswith("explicit model load / unload is not allowed if polling is")
    assert answer(client, "m") == 2
