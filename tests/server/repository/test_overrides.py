"""Loads that bring their own config or files."""

import json

import pytest

from tests.support.control import BROKEN, EXPLICIT, answer, constant, states, upload, write
from tests.support.gates import failure
from tests.support.models import Repository, out, parameter
from tests.support.server import Server, eventually

TENSOR = {"data_type": "TYPE_FP32", "dims": [-1]}
CONFIG = {
    "backend": "python",
    "input": [{"name": "X", **TENSOR}],
    "output": [{"name": "Y", **TENSOR}],
}
TELLS_PARAMETER = """
class TritonPythonModel:
    def initialize(self, args):
        self.value = json.loads(args["model_config"])["parameters"]["value"]["string_value"]

    def execute(self, requests):
        return [reply(Y=np.float32([self.value])) for _ in requests]
"""


def config(**fields):
    return json.dumps({**CONFIG, **fields})


def setting(key, value):
    return {"parameters": {key: {"string_value": value}}}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="module")
def server(tmp_path_factory, scratch):
    repository = Repository(tmp_path_factory.mktemp("models"))
    write(repository, "stored", constant(1))
    flags = (EXPLICIT, "--load-model=stored", "--allow-model-upload")
    with Server(repository.path, *flags, env={"TMPDIR": str(scratch)}) as server:
        server.repository = repository
        yield server.ready()


def refusal(client, name, **options):
    status, message = failure(client.load_model, name, **options)
    assert status == "INVALID_ARGUMENT"
    return message


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
def test_a_config_holds_until_a_load_without_one(server, client, prefix):
    folder = write(server.repository, "tuned", TELLS_PARAMETER)
    with (folder / "config.pbtxt").open("a") as file:
        file.write(parameter("value", 1))
    client.load_model("tuned", config=prefix + config(**setting("value", "2")))
    assert answer(client, "tuned") == 2
    assert client.get_model_config("tuned").config.parameters["value"].string_value == "2"
    client.load_model("tuned")
    assert answer(client, "tuned") == 1


def test_the_config_that_the_server_gives_can_be_sent_back(client):
    given = client.get_model_config("stored", as_json=True)["config"]
    given["instance_group"][0]["count"] = 2
    client.load_model("stored", config=json.dumps(given))
    assert client.get_model_config("stored", as_json=True)["config"] == given


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_batch_size: 1", "not a config in JSON"),
        ("[]", "not a config in JSON"),
        ("null", "not a config in JSON"),
        ('""', "not a config in JSON"),
        pytest.param("[" * 100_000, "not a config in JSON", id="deep"),
        (config(max_batch_sise=1), "max_batch_sise"),
        (config(max_batch_size="many"), "max_batch_size"),
        (config(input=[7]), "input"),
        (config(max_batch_size=-1), "cannot be negative"),
        (config(name="another"), "names the model 'another'"),
    ],
)
def test_a_bad_config_is_refused_and_the_model_serves_on(client, text, cause):
    assert cause in refusal(client, "stored", config=text)
    assert answer(client, "stored") == 1


def paths(path):
    state = {"input_name": "I", "output_name": "O", "initial_state": [{"data_file": path}]}
    return {
        "default_model_filename": {"default_model_filename": path},
        "label_filename": {"output": [{"name": "Y", **TENSOR, "label_filename": path}]},
        "input_data_file": {"model_warmup": [{"inputs": {"X": {"input_data_file": path}}}]},
        "data_file": {"sequence_batching": {"state": [state]}},
        "EXECUTION_ENV_PATH": setting("EXECUTION_ENV_PATH", path),
    }


@pytest.mark.parametrize("field", paths(""))
@pytest.mark.parametrize("files", [None, upload(constant(2))], ids=["stored", "uploaded"])
def test_a_config_cannot_name_a_file_outside_the_folder(client, tmp_path, field, files):
    for path in (str(tmp_path), "../../other/x", "$$TRITON_MODEL_DIRECTORY/../other"):
        message = refusal(client, "stored", config=config(**paths(path)[field]), files=files)
        assert f"{field} in the config override must be inside the model's folder" in message


def test_a_config_may_keep_an_outside_path_that_the_stored_one_has(server, client, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("cat")
    write(server.repository, "kept", constant(1), out("Y", extra=f'label_filename: "{labels}"'))
    client.load_model("kept", config=config(**paths(str(labels))["label_filename"]))
    assert answer(client, "kept") == 1


def test_uploaded_files_are_served_and_kept_only_while_they_are(server, client, scratch):
    def uploads():
        return len(list(scratch.glob("*/fresh")))

    code = "from parts import helper\n" + constant("helper.VALUE")
    for value in (1, 2):
        files = {**upload(code), "file:1/parts/helper.py": f"VALUE = {value}".encode()}
        client.load_model("fresh", config=config(), files=files)
        assert answer(client, "fresh") == value
    assert "the weights are bad" in refusal(client, "fresh", config=config(), files=upload(BROKEN))
    eventually(lambda: uploads() == 1)
    assert answer(client, "fresh") == 2
    assert not (server.repository.path / "fresh").exists()
    client.unload_model("fresh")
    eventually(lambda: uploads() == 0)
    assert states(client, "fresh") == {}


def test_an_upload_hides_a_stored_model_without_changing_it(client):
    client.load_model("stored", config=config(), files=upload(constant(2)))
    assert answer(client, "stored") == 2
    client.load_model("stored")
    assert answer(client, "stored") == 1


def test_files_need_a_config(client):
    assert "'config'" in refusal(client, "bare", files=upload(constant(1)))


@pytest.mark.parametrize(
    "key",
    [
        *("file:../x", "file:1/../../../x", "file:{}/x", "file:", "file:1/", "file:1/a\0b", "1/x"),
        *("file:.", "file:1/model.py/x", pytest.param("file:" + "x" * 300, id="long")),
    ],
)
def test_a_file_with_a_bad_path_is_refused_and_nothing_is_left(client, scratch, key):
    before = set(scratch.iterdir())
    files = {**upload(constant(1)), key.format(scratch): b"x"}
    refusal(client, "bad_path", config=config(), files=files)
    eventually(lambda: set(scratch.iterdir()) <= before)
    assert states(client, "bad_path") == {}


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "stored/1", "a\\b", "a\0", "a\nb"])
def test_a_name_cannot_be_a_path(client, name):
    for options in ({}, {"config": config(), "files": upload(constant(1))}):
        assert "a model's name is that of a folder" in refusal(client, name, **options)


def test_uploads_are_off_by_default_but_configs_are_not(repository, serve):
    write(repository, "m", constant(1))
    client = serve(EXPLICIT).client()
    message = refusal(client, "m", config=config(), files=upload(constant(2)))
    assert "--allow-model-upload" in message
    client.load_model("m", config=config())
    assert answer(client, "m") == 1
