"""Which files of an hf:// URL are downloaded."""

import json
import sys

import pytest
from huggingface_hub import constants

from inferlane.core.errors import StartupError
from inferlane.server.repository.storage import hub as selection
from tests.server.repository.storage.packing import answer, contents
from tests.support.hub import Hub
from tests.support.models import parameter

CONFIG = {"config.json": '{"model_type": "bert"}'}
CHECKPOINT = CONFIG | {"model.safetensors": "weights", "tokenizer.json": "{}"}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
EXTRAS = [
    *("README.md", ".gitattributes", "logo.png", "model.onnx", "net.Q4_K_M.gguf", "tf_model.h5"),
    *("flax_model.msgpack", "rust_model.ot", "model.fp16.safetensors", "consolidated.safetensors"),
    *("optimizer.pt", "training_args.bin", "trainer_state.json", "all_results.json"),
    *("adapter_config.json", "adapter_model.safetensors", "original/tokenizer.model"),
    *("onnx/model.onnx", "onnx/config.json", "openvino/openvino_model.bin"),
    *("coreml/net.mlpackage/Manifest.json", "checkpoint-5/model.safetensors", "runs/a/events"),
]


def named(*names):
    return {name: f"# {name}" for name in names}


def index(*shards):
    return json.dumps({"weight_map": {f"layer{n}": shard for n, shard in enumerate(shards)}})


def modules(*paths):
    return {"modules.json": json.dumps([{"path": path} for path in paths])}


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        # The library has read the environment already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield hub


@pytest.mark.parametrize(
    ("needed", "unneeded"),
    [
        pytest.param(
            CHECKPOINT
            | named("generation_config.json", "vocab.txt", "merges.txt", "spiece.model")
            | named("chat_template.jinja", "additional_chat_templates/tools.jinja", "qwen.tiktoken")
            | named("modeling_net.py", "layers/rotary.py", "config.pbtxt")
            | {"tokenizer.json": " " * 3_000_000},
            named("pytorch_model.bin") | {"corpus.txt": " " * 3_000_000},
            id="one file",
        ),
        pytest.param(
            CONFIG | named(*SHARDS) | {"model.safetensors.index.json": index(*SHARDS, SHARDS[0])},
            named("model-00001-of-00003.safetensors", "pytorch_model.bin.index.json"),
            id="shards",
        ),
        pytest.param(CONFIG | named("pytorch_model.bin"), {}, id="no safetensors"),
        pytest.param(
            CHECKPOINT
            | modules("", "1_Pooling", "2_Dense", "3_Normalize")
            | named("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
            named("2_Dense/pytorch_model.bin", "2_Dense_256/model.safetensors"),
            id="stages",
        ),
        pytest.param(
            modules("0_BERT/", "1_Pooling")
            | named("0_BERT/config.json", "0_BERT/pytorch_model.bin", "1_Pooling/config.json"),
            named("0_BERT/tf_model.h5"),
            id="a transformer in a subfolder",
        ),
    ],
)
def test_only_what_a_checkpoint_needs_is_downloaded_and_only_once(hub, fetch, needed, unneeded):
    url = hub.publish(named(*EXTRAS) | unneeded | needed)
    folder = fetch(url)
    assert folder.name == "net"
    assert contents(folder) == {name: text.encode() for name, text in needed.items()}
    assert fetch(url) == folder
    assert sorted(hub.downloads) == sorted(needed)


@pytest.mark.parametrize(
    "files",
    [
        named("a/config.pbtxt", "a/1/model.py", "a/1/config.json"),
        named("a/config.json", "a/model.safetensors"),
        CHECKPOINT | named("1/model.py"),
        CHECKPOINT | named("net/1/model.onnx"),
        CHECKPOINT | named("model.pt", "net.py"),
        CHECKPOINT | {"server.py": "\ufeffimport litserve"},
        CHECKPOINT | {"app/server.py": "from kserve import Model"},
        CHECKPOINT | {"config.pbtxt": 'default_model_filename: "net.pt"', "net.pt": "weights"},
    ],
)
def test_any_other_model_is_downloaded_whole(hub, fetch, caplog, files):
    whole = files | named("README.md", "net.gguf")
    assert contents(fetch(hub.publish(whole))).keys() == whole.keys()
    assert ("any Python model in it will run" in caplog.text) == ("config.json" in files)


def test_a_model_repository_is_served(hub, start, repository):
    repository.add("add")
    assert answer(start(hub.publish(contents(repository.path))), "add") == 2


def test_a_revision_and_a_folder_can_be_named(hub, fetch):
    hub.publish(CHECKPOINT)
    files = {f"small/{name}": text for name, text in (CHECKPOINT | named("README.md")).items()}
    folder = fetch(hub.publish(files, revision="v2") + "/small")
    assert (folder.name, contents(folder).keys()) == ("small", CHECKPOINT.keys())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (CONFIG | named("onnx/model.onnx"), "no weights that transformers .* has onnx/model.onnx$"),
        (named(*(f"q{n}.gguf" for n in range(5))), "has no config.json.*q2.gguf and 2 more$"),
        (named("adapter_config.json", "adapter_model.safetensors"), "has no config.json"),
        (CONFIG | {"model.safetensors.index.json": index("../a")}, "'../a', which is not there"),
        (CHECKPOINT | {"modules.json": "[{},]"}, "modules.json is not a JSON list of stages"),
        (CONFIG | {"model.safetensors.index.json": "[]"}, "not a JSON object with a weight_map"),
    ],
)
def test_a_model_without_usable_weights_is_refused_at_once(hub, fetch, files, message):
    with pytest.raises(StartupError, match=message):
        fetch(hub.publish(files))
    assert set(hub.downloads) <= {"modules.json", "model.safetensors.index.json"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/nett", "the Hub has no model of that name; check its spelling, or set HF_TOKEN"),
        ("acme/net@v9", "the model has no such branch, tag or commit"),
        ("acme/net", "the model is gated; ask for access on its page, and set HF_TOKEN"),
        ("net", "a model's name starts with its owner"),
    ],
)
def test_a_refusal_by_the_hub_is_explained(hub, fetch, name, message):
    hub.publish(CHECKPOINT)
    hub.gated.add("acme/net")
    with pytest.raises(StartupError, match=f"^cannot fetch hf://{name}: {message}"):
        fetch(f"hf://{name}")


def test_a_missing_extra_is_named_before_the_download(hub, fetch, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(StartupError, match=r"pip install '\.\[transformers\]'"):
        fetch(hub.publish(CHECKPOINT))
    assert not hub.downloads


def test_a_whole_copy_in_the_cache_is_used_and_serves_while_the_hub_is_down(
    hub, fetch, monkeypatch, caplog
):
    url = hub.publish(CHECKPOINT | modules("") | named("README.md"))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(selection, "needed", lambda listing, *_: listing)
        assert "README.md" in contents(fetch(url))
    hub.downloads.clear()
    folder = fetch(url)
    assert ("README.md" in contents(folder), hub.downloads) == (False, [])
    hub.__exit__()
    assert fetch(url) == folder
    assert "cannot be reached, so its last download is served" in caplog.text


@pytest.mark.parametrize(
    ("folder", "key"),
    [
        ("", "inferlane.trust_remote_code"),
        ("m/", "inferlane.trust_remote_code"),
        ("", "EXECUTION_ENV_PATH"),
    ],
)
def test_a_config_from_the_hub_cannot_turn_remote_code_on(hub, start, folder, key):
    files = CHECKPOINT | {"config.pbtxt": parameter(key, "true")}
    server = start(hub.publish({folder + name: text for name, text in files.items()}))
    assert server.wait() == 1
    assert f"config.pbtxt:1: {key} would run code from the Hub" in server.log
    assert "give --trust-remote-code" in server.log
