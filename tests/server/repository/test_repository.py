"""Finding models and their versions, and what happens when one does not load."""

import os
import re
import sys

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import floats, infer
from tests.support.models import X_TO_Y, Repository, step
from tests.support.server import Server, eventually

FLAGS = ("--exit-on-error=false",)
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ON_GPU = X_TO_Y + "instance_group { kind: KIND_GPU }\n"
PASS_ON = {"X": "X"}, {"Y": "Y"}
TELLS_VERSION = """
class TritonPythonModel:
    def initialize(self, args):
        self.version = np.array([args["model_version"]], np.float32)

    def execute(self, requests):
        return [reply(Y=self.version) for _ in requests]
"""
BAD_INITIALIZE = """
def read_weights():
    raise FileNotFoundError("weights.bin")

class TritonPythonModel:
    def initialize(self, args):
        read_weights()
"""
POLICIES = {
    "newest": ("", [2, 10], ["10"]),
    "latest_two": ("version_policy { latest { num_versions: 2 } }", [1, 2, 3], ["2", "3"]),
    "every": ("version_policy { all {} }", [0, 1], ["0", "1"]),
    "specific": ("version_policy { specific { versions: [1, 7] } }", [1, 2], ["1"]),
}


def build(repository):
    path = repository.path
    for name, (policy, versions, _) in POLICIES.items():
        for version in versions:
            repository.add(name, TELLS_VERSION, X_TO_Y + policy, version=version)
    for ignored in ("newest/old", "newest/011", ".git", "__pycache__"):
        (path / ignored).mkdir()
    for stray in ("README.md", "config.pbtxt"):
        (path / stray).touch()

    repository.add("bad_initialize", BAD_INITIALIZE)
    repository.add("bad_import", "import no_such_package")
    repository.add("bad_syntax", "def execute(:")
    repository.add("bad_text", r'raise ValueError("caf\udce9")')
    repository.add("no_class", "")
    repository.add("exits", "os._exit(3)")
    repository.add_ensemble("of_a_failed_model", X_TO_Y, step("bad_import", *PASS_ON))
    repository.add_ensemble("of_a_typo", X_TO_Y, step("newst", *PASS_ON))
    repository.add_ensemble("ping", X_TO_Y, step("pong", *PASS_ON))
    repository.add_ensemble("pong", X_TO_Y, step("ping", *PASS_ON))

    repository.add("no_such_version", config="version_policy { specific { versions: 2 } }")
    repository.add("named_version", version="v1")
    (repository.add("no_file") / "model.py").unlink()
    (repository.add("flat") / "model.py").rename(path / "flat/model.py")
    (path / "flat/1").rmdir()
    Repository(path / "nested").add("inner")
    repository.add("misnamed_config")
    (path / "misnamed_config/config.pbtxt").rename(path / "misnamed_config/config.pbtxt.txt")


def index(client):
    return client.get_model_repository_index().models


def reason(client, name):
    [model] = (model for model in index(client) if model.name == name)
    assert model.state == "UNAVAILABLE"
    return model.reason


def answer(client, model, version=""):
    return infer(client, model, {"X": floats(1)}, model_version=version)["Y"].item()


@pytest.mark.parametrize("name", POLICIES)
def test_version_policies(client, name):
    served = POLICIES[name][2]
    assert [model.version for model in index(client) if model.name == name] == served
    assert client.get_model_metadata(name).versions == served
    assert [answer(client, name, version) for version in served] == list(map(int, served))
    assert answer(client, name) == int(served[-1])


def test_a_version_that_the_policy_leaves_out_is_not_found(client):
    assert not client.is_model_ready("newest", "2")
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*version 2 .* it serves 10"):
        answer(client, "newest", "2")


def test_clutter_is_not_taken_for_models(client):
    names = {model.name for model in index(client)}
    assert "newest" in names
    assert not names & {".git", "__pycache__", "README.md", "config.pbtxt"}


def test_a_load_error_has_its_traceback_in_the_log_and_the_index(server, client):
    text = reason(client, "bad_initialize")
    assert "FileNotFoundError: weights.bin" in text.partition("\n")[0]
    assert re.search(r'bad_initialize/1/model.py", line \d+, in read_weights', text)
    server.wait_for_log(r'ERROR +\[bad_initialize\] .*model.py", line \d+, in read_weights')


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("bad_import", "No module named 'no_such_package'"),
        ("bad_syntax", r"SyntaxError(?s:.*)def execute\(:"),
        ("bad_text", r"ValueError: caf\\udce9"),
        ("no_class", "TritonPythonModel"),
        ("exits", r"\b3\b"),
        ("of_a_failed_model", r"config.pbtxt:\d+: .*depends on 'bad_import'"),
        ("of_a_typo", r"config.pbtxt:\d+: .*'newst'.*did you mean 'newest'"),
        ("ping", "ping -> pong -> ping"),
        ("no_such_version", r"config.pbtxt:2: .*version_policy takes none of \[1\]"),
        ("named_version", r"rename \S+/named_version/v1 to \S+/named_version/1"),
        ("no_file", "no_file/1/model.py does not exist"),
        ("flat", r"move model.py into \S+/flat/1"),
        ("nested", r"the repository to serve may be \S+/nested$"),
    ],
)
def test_the_index_says_why_a_model_did_not_load(client, name, pattern):
    assert re.search(pattern, reason(client, name))


def test_a_config_under_another_name_is_pointed_out(server):
    [warning] = re.findall(r"WARNING (.* is not read.*)", server.log)
    assert re.match(r"\[misnamed_config\] \S+pbtxt.txt .* must be at \S+/config.pbtxt$", warning)


def test_a_failed_model_is_not_found_and_keeps_the_server_from_being_ready(client):
    assert client.is_server_live()
    assert not client.is_server_ready()
    assert not client.is_model_ready("bad_import")
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*failed to load"):
        answer(client, "bad_import")


def test_without_strict_readiness_it_is_ready_and_a_failed_model_has_no_worker(repository, serve):
    repository.add("good")
    repository.add("bad", BAD_INITIALIZE)
    server = serve("--exit-on-error=false", "--strict-readiness=false")
    assert server.client().is_server_ready()
    assert len(eventually(server.workers)) == 1


def test_by_default_a_failed_model_ends_the_server_and_the_others_finalize(repository, serve):
    repository.add("good", "class TritonPythonModel:\n    def finalize(self): print('tidied')")
    repository.add("bad", BAD_INITIALIZE)
    server = serve(wait=False)
    assert server.wait() == 1
    assert "[good] tidied" in server.log
    assert re.search(r"Error: failed to load bad;.*--exit-on-error=false", server.log)


def test_kind_gpu_without_a_gpu_names_the_way_out(repository, serve):
    repository.add("m", config=ON_GPU)
    server = serve(wait=False, env=NO_GPU)
    assert server.wait() == 1
    assert re.search(r"config.pbtxt:4: .*KIND_GPU.*--cpu-fallback", server.log)


def test_cpu_fallback_runs_it_on_the_cpu_and_says_so(repository, serve):
    repository.add("m", config=ON_GPU)
    server = serve("--cpu-fallback", env=NO_GPU)
    client = server.client()
    assert answer(client, "m") == 2
    [group] = client.get_model_config("m").config.instance_group
    assert group.kind == group.KIND_CPU
    server.wait_for_log(r"WARNING \[m\] .*KIND_GPU runs on the CPU")


def test_several_repositories_are_served_together_but_not_a_name_in_two(repository, tmp_path):
    other = Repository(tmp_path / "other")
    repository.add("member")
    other.add_ensemble("chain", X_TO_Y, step("member", *PASS_ON))
    repository.add("twice")
    other.add("twice")
    repeated = [f"--model-repository={path}" for path in (other.path, other.path / "../other")]
    with Server(repository.path, *repeated, *FLAGS) as server:
        client = server.ready().client()
        assert answer(client, "chain") == 2
        assert re.search(r"two or more .*models/twice and .*other/twice", reason(client, "twice"))


def test_a_lone_model_is_named_after_its_folder(repository):
    with Server(".", cwd=repository.add("lone").parent) as server:
        assert answer(server.ready().client(), "lone") == 2


def test_a_lone_model_behind_a_link_is_named_after_the_link(repository, tmp_path):
    (tmp_path / "current").symlink_to(repository.add("build-17", config=None).parent)
    with Server(tmp_path / "current") as server:
        assert server.ready().client().is_model_ready("current")


def test_model_name_renames_a_lone_model_whatever_its_config_says(repository):
    folder = repository.add("lone", config=X_TO_Y + 'name: "lone"').parent
    with Server(folder, "--model-name=chosen") as server:
        client = server.ready().client()
        assert answer(client, "chosen") == 2
        assert [model.name for model in index(client)] == ["chosen"]


@pytest.mark.parametrize(
    ("path", "flags", "message"),
    [
        ("m/1", [], "looks like a version folder"),
        ("m/config.pbtxt", [], "is a file"),
        (".", ["--model-name=x"], "--model-name needs one model's folder"),
    ],
)
def test_a_path_at_the_wrong_level_is_explained(repository, path, flags, message):
    repository.add("m")
    with Server(repository.path / path, *flags) as server:
        assert server.wait() == 1
        assert re.fullmatch(f"Error: .*{message}.*\n", server.log)


def test_an_empty_repository_is_served_and_said_to_be_empty(serve):
    server = serve()
    assert "The repository has no models." in server.log
    assert server.client().is_server_ready()


def test_an_unforeseen_error_fails_only_its_model(repository, serve):
    repository.add("good")
    repository.add("bad")
    faulty = """
import inferlane.server.repository.discovery.source as source
real = source.placement_spec
source.placement_spec = lambda c, *a, **k: 1 / 0 if c.name == "bad" else real(c, *a, **k)
from inferlane.cli.main import main
main()
"""
    client = serve(*FLAGS, command=[sys.executable, "-c", faulty]).client()
    assert re.match(r"ZeroDivisionError: .*\nTraceback", reason(client, "bad"))
    assert answer(client, "good") == 2


def test_a_folder_whose_name_is_not_utf8_harms_no_other_model(repository, serve):
    try:
        repository.add(os.fsdecode(b"caf\xe9"), config="oops")
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    repository.add("good")
    client = serve(*FLAGS).client()
    assert "unknown field 'oops'" in reason(client, r"caf\udce9")
    assert answer(client, "good") == 2
