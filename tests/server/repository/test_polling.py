"""The control mode `poll`."""

import itertools
import shutil

import pytest

from tests.support.control import (
    BROKEN,
    PASS_ON,
    Traffic,
    answer,
    constant,
    pid,
    staged,
    states,
    write,
)
from tests.support.models import PRELUDE, X_TO_Y, step
from tests.support.server import eventually

FLAGS = ("--model-control-mode=poll", "--repository-poll-secs=0.05")
LITTER = (
    *("1/__pycache__/model.cpython-312.pyc", "1/.model.py.swp", "1/model.py~", "1/#model.py#"),
    *("1/4913", "1/.ipynb_checkpoints/model-checkpoint.py", ".DS_Store", "Thumbs.db", "run.log"),
    *(".git/index", "1/.cache/hub/blob", "1/weights.bin.part", "lost+found/#12"),
)

_numbers = itertools.count(1)


def build(repository):
    repository.add_ensemble("clock", X_TO_Y, step("first", *PASS_ON))
    repository.add("first")


@pytest.fixture
def models(server):
    return server.repository


def loaded(server, name, count=1):
    server.wait_for_log(rf"\[{name}\] loaded in", count)


def wait_for_a_poll(server):
    """For one that has acted on every change made so far."""
    for _ in range(2):
        count = server.log.count("[clock] loaded in")
        (server.repository.path / "clock/time").write_text(str(next(_numbers)))
        loaded(server, "clock", count + 1)


def test_models_come_change_and_go_without_losing_a_request(server, client, models):
    write(models, "m", constant(1))
    with staged(models) as staging:
        staging.add_ensemble("of_m", X_TO_Y, step("m", *PASS_ON))
    loaded(server, "of_m")
    with Traffic(server, lambda c: answer(c, "m"), lambda c: answer(c, "of_m")) as traffic:
        traffic.wait_for(1)
        write(models, "m", constant(2))
        traffic.wait_for(2)
        write(models, "m", BROKEN, version=2)
        server.wait_for_log(r"\[m\] failed to reload, and serves on as it was")
        assert client.is_server_ready()
        write(models, "m", constant(3), version=2)
        traffic.wait_for(3)
        shutil.rmtree(models.path / "m/2")
        traffic.wait_for(2)
    assert set(traffic.outcomes) == {1, 2, 3}
    for name in ("of_m", "m"):
        shutil.rmtree(models.path / name)
    eventually(lambda: states(client, "m") == states(client, "of_m") == {})
    assert client.is_server_ready()


def test_caches_and_editor_files_cause_no_reload(server, client, models):
    folder = write(models, "littered", constant(1))
    loaded(server, "littered")
    worker = pid(client, "littered")
    for name in LITTER:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    (folder / "1/loop").symlink_to("nowhere")
    wait_for_a_poll(server)
    assert "[littered] reloading" not in server.log
    (folder / "1/weights.bin.part").rename(folder / "1/weights.bin")
    loaded(server, "littered", 2)
    assert pid(client, "littered") != worker


def test_a_model_that_failed_loads_once_it_is_mended(server, client, models):
    write(models, "mended", BROKEN)
    server.wait_for_log(r"\[mended\] failed to load")
    assert not client.is_server_ready()
    write(models, "mended", constant(1))
    loaded(server, "mended")
    assert answer(client, "mended") == 1
    assert client.is_server_ready()


def test_a_failure_with_an_outside_cause_is_tried_again(server, client, models, tmp_path):
    weights = tmp_path / "weights"
    write(models, "needy", f"VALUE = open({str(weights)!r}).read()" + constant("VALUE"))
    server.wait_for_log(r"\[needy\] failed to load")
    (whole := tmp_path / "whole").write_text("4")  # a retry must not read it half written
    whole.rename(weights)
    loaded(server, "needy")
    assert answer(client, "needy") == 4


def test_deleting_a_failed_model_makes_the_server_ready_again(server, client, models):
    folder = write(models, "hopeless", BROKEN)
    server.wait_for_log(r"\[hopeless\] failed to load")
    shutil.rmtree(folder)
    eventually(client.is_server_ready)
    assert states(client, "hopeless") == {}


def test_an_ensemble_follows_a_member_that_comes_late_goes_and_returns(server, client, models):
    with staged(models) as staging:
        staging.add_ensemble("early", X_TO_Y, step("late", *PASS_ON))
    server.wait_for_log(r"\[early\] failed to load: .*not in the repository")
    folder = write(models, "late", constant(1))
    loaded(server, "early")
    shutil.rmtree(folder)
    server.wait_for_log(r"\[early\] unloading")
    write(models, "late", constant(2))
    loaded(server, "early", 2)
    assert answer(client, "early") == 2


def test_a_repository_that_is_away_unloads_nothing(server, client, models, tmp_path):
    away = models.path.rename(tmp_path / "away")
    server.wait_for_log("the models stay as they are: cannot read the model repository")
    assert answer(client, "first") == 2
    away.rename(models.path)
    wait_for_a_poll(server)
    assert server.log.count("[first] loaded in") == 1


def test_a_kubernetes_volume_is_followed_when_its_data_link_moves(server, client, models):
    def publish(volume, value):
        data = volume / f"..2030_01_0{value}"
        (data / "1").mkdir(parents=True)
        (data / "config.pbtxt").write_text(X_TO_Y)
        (data / "1/model.py").write_text(PRELUDE + constant(value))
        (volume / "..data_tmp").symlink_to(data.name)
        (volume / "..data_tmp").replace(volume / "..data")

    with staged(models) as staging:
        publish(staging.path / "mounted", 1)
        for name in ("1", "config.pbtxt"):
            (staging.path / "mounted" / name).symlink_to(f"..data/{name}")
    loaded(server, "mounted")
    assert answer(client, "mounted") == 1
    publish(models.path / "mounted", 2)
    shutil.rmtree(models.path / "mounted/..2030_01_01")
    loaded(server, "mounted", 2)
    assert answer(client, "mounted") == 2
