"""Which folders are transformers models. No worker starts, so the weights are only names."""

import json

import pytest
from click.testing import CliRunner

from inferlane.cli.main import main
from inferlane.core.errors import LoadError
from inferlane.server.repository.config.defaults import Hardware
from inferlane.server.repository.discovery.fingerprint import fingerprint
from inferlane.server.repository.discovery.folders import find_models
from inferlane.server.repository.discovery.source import LoadOptions, read_source
from inferlane.testing import LocalModel
from inferlane_client import ModelError
from tests.cli.test_check import assert_found, check
from tests.support.models import ADD_ONE, inp, out, parameter, step

CONFIG = {"config.json": '{"model_type": "bert"}'}
CHECKPOINT = CONFIG | {"model.safetensors": ""}
NAMED = {"config.pbtxt": 'backend: "transformers"'}
SCRIPT = "import litserve\nlitserve.LitServer(api).run()"
REMOTE_CODE = {"config.json": '{"auto_map": {"AutoModel": "model.Net"}}', "model.py": ""}
TRUST = "inferlane.trust_remote_code"


def inside(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(name, folder, **options):
    return read_source(name, folder, LoadOptions(Hardware(0, False), **options), None)


def found(path):
    """The backend of each model, and its file below the model's folder."""
    models = {}
    for name, [folder] in find_models([path], None).items():
        source = read(name, folder)
        spec = source.placement(source.versions[-1])
        models[name] = (spec.backend, str(spec.file.relative_to(folder)))
    return models


OLD_STAGES = {
    "modules.json": json.dumps([{"path": "0_BERT"}, {"path": "1_Pooling"}]),
    "config.json": '{"__version__": "0.3"}',
    "1_Pooling/config.json": "{}",
    **inside("0_BERT", CONFIG | {"pytorch_model.bin": ""}),
}
CLUTTERED = {
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}]),
    **dict.fromkeys(["1_Pooling/config.json", "onnx/model.onnx", "model.onnx", "model.py"], ""),
    **inside("checkpoint-500", CHECKPOINT),
}


@pytest.mark.parametrize(
    ("files", "backend", "file"),
    [
        (CHECKPOINT, "transformers", "config.json"),
        (CHECKPOINT | NAMED, "transformers", "config.json"),
        (CHECKPOINT | {"config.pbtxt": "max_batch_size: 8"}, "transformers", "config.json"),
        (CHECKPOINT | CLUTTERED, "transformers", "config.json"),
        (CONFIG | {"model.safetensors.index.json": ""}, "transformers", "config.json"),
        (inside("1", CHECKPOINT), "transformers", "1/config.json"),
        (inside("1", CHECKPOINT) | inside("2", CHECKPOINT), "transformers", "2/config.json"),
        (inside("1", CHECKPOINT | REMOTE_CODE), "transformers", "1/config.json"),
        (inside("1", CHECKPOINT | CLUTTERED) | NAMED, "transformers", "1/config.json"),
        (OLD_STAGES, "transformers", "modules.json"),
        (
            OLD_STAGES | {"modules.json": "\ufeff" + OLD_STAGES["modules.json"]},
            "transformers",
            "modules.json",
        ),
        (inside("1", OLD_STAGES) | NAMED, "transformers", "1/modules.json"),
        (inside("1", CHECKPOINT | {"model.py": ADD_ONE}), "python", "1/model.py"),
        (inside("1", CHECKPOINT | {"model.py": "from net import *"}), "python", "1/model.py"),
        (CHECKPOINT | {"1/model.py": ADD_ONE}, "python", "1/model.py"),
        (inside("1", CHECKPOINT | {"model.onnx": ""}), "onnxruntime", "1/model.onnx"),
        (inside("1", CONFIG | {"model.pt": ""}), "pytorch", "1/model.pt"),
        (CHECKPOINT | {"server.py": SCRIPT}, "litserve", "server.py"),
        (inside("weights", CHECKPOINT) | {"server.py": SCRIPT}, "litserve", "server.py"),
        (inside("1", CHECKPOINT | {"server.py": SCRIPT}), "litserve", "1/server.py"),
    ],
)
def test_a_folder_has_one_backend_alone_or_in_a_repository(repository, files, backend, file):
    folder = write(repository.path / "m", files)
    repository.add("other")
    assert found(folder) == {"m": (backend, file)}
    assert found(repository.path) == {"m": (backend, file), "other": ("python", "1/model.py")}


@pytest.mark.parametrize("stray", [CONFIG, CHECKPOINT, {"config.json": "{"}])
def test_a_checkpoint_among_models_does_not_make_their_repository_a_model(repository, stray):
    repository.add("add", config=None)
    assert found(write(repository.path, stray)) == {"add": ("python", "1/model.py")}


def test_a_snapshot_of_the_hubs_cache_has_its_models_name_and_follows_its_links(tmp_path):
    cached = write(tmp_path / "models--acme--net-v2", inside("blobs", CHECKPOINT))
    snapshot = cached / "snapshots/0123abcd"
    snapshot.mkdir(parents=True)
    for name in CHECKPOINT:
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    assert found(snapshot) == {"net-v2": ("transformers", "config.json")}
    before = fingerprint([snapshot])
    write(cached, {"blobs/model.safetensors": "newer"})
    assert fingerprint([snapshot]) != before


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (CONFIG | {"onnx/model.onnx": ""}, "has a config.json, but no weights that transformers"),
        (inside("1", CONFIG) | NAMED, "has a config.json, but no weights that transformers"),
        (OLD_STAGES | {"modules.json": "[{},]"}, "modules.json is not a JSON list of stages"),
        (NAMED, "config.json does not exist"),
        (CONFIG | {"model.onnx": ""}, "move model.onnx into"),
        (CHECKPOINT | {"model.py": ADD_ONE}, "move model.py into"),
        (inside("v1", CHECKPOINT), "v1 is a transformers model, so serve that folder, or rename"),
        ({"1/config.json": "{}"}, "cannot tell which backend to use"),
        (
            CHECKPOINT | {"config.pbtxt": "\nsequence_batching { }"},
            "config.pbtxt:2: sequence_batching is not supported by the transformers backend",
        ),
    ],
)
def test_a_mistake_is_named(repository, files, message):
    write(repository.path / "m", files)
    with pytest.raises(LoadError, match=message):
        found(repository.path)


def test_the_flags_fill_in_only_what_a_transformers_config_lacks(repository):
    flags = {"inferlane.dtype": "bfloat16", "inferlane.task": "embed"}
    config = {"config.pbtxt": parameter("inferlane.dtype", "float32")}
    text = read("m", write(repository.path / "m", CHECKPOINT | config), transformers_settings=flags)
    values = {key: value.string_value for key, value in text.config.parameters.items()}
    assert values == {"inferlane.dtype": "float32", "inferlane.task": "embed"}
    assert not read("a", repository.add("a").parent, transformers_settings=flags).config.parameters


def test_a_model_named_by_a_number_may_keep_a_checkpoint_beside_its_versions(tmp_path):
    write(tmp_path / "7", CHECKPOINT | {"1/model.py": ADD_ONE})
    assert found(tmp_path) == {"7": ("python", "1/model.py")}


def test_only_the_operator_can_trust_remote_code(tmp_path):
    folder = write(tmp_path / "m", CHECKPOINT | {"config.pbtxt": parameter(TRUST, "True")})
    for options in ({}, {"hub_paths": (tmp_path,), "transformers_settings": {TRUST: "true"}}):
        assert TRUST in read("m", folder, **options).config.parameters
    for flags in ({}, {TRUST: "false"}):
        with pytest.raises(LoadError, match="give --trust-remote-code"):
            read("m", folder, hub_paths=(tmp_path,), transformers_settings=flags)


@pytest.mark.parametrize("command", ["serve", "check"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("dtype", "give KEY=VALUE"),
        ("dtyp=float16", "did you mean 'inferlane.dtype'"),
        ("dtype=int8", "must be one of float32"),
        ("kv_cache_bytes=0", "inferlane.kv_cache_bytes"),
        ("trust-remote-code=maybe", "must be true or false"),
    ],
)
def test_a_wrong_flag_is_refused(tmp_path, command, setting, message):
    result = CliRunner().invoke(main, [command, f"--transformers-setting={setting}", str(tmp_path)])
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.parametrize(("path", "is_hub_name"), [("acme/net-1.5", True), ("models/net", False)])
def test_a_hub_name_without_its_scheme_is_pointed_out(tmp_path, monkeypatch, path, is_hub_name):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["serve", path])
    assert (result.exit_code, f"'{path}' does not exist" in result.output) == (2, True)
    assert (f"give hf://{path}" in result.output) == is_hub_name


def test_check_reads_checkpoints_without_loading_them(repository):
    write(repository.path / "fine", CHECKPOINT | {"config.pbtxt": "max_batch_size: 8"})
    write(repository.path / "torn", CHECKPOINT | {"config.json": '{\n"model_type": '})
    write(repository.path / "weightless", CONFIG)
    embed = step("fine", {"TEXT": "TEXT"}, {"EMBEDDING": "Y"})
    repository.add_ensemble("search", inp("TEXT", "BYTES", [1]) + out("Y"), embed)
    assert_found(
        check(repository.path),
        ("search", "note", 5, "the tensors of 'fine' are known once it loads"),
        ("torn", "error", 2, "it is not JSON"),
        ("weightless", "error", None, "no weights that transformers reads"),
    )


def test_a_local_model_points_to_a_server(tmp_path):
    with pytest.raises(ModelError, match="is a transformers model, so it needs a LocalServer"):
        LocalModel(write(tmp_path, CHECKPOINT))
