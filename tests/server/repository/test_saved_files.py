"""Label files and repositories as editors, git and volumes leave them."""

import os
import sys

import pytest
import tritonclient.grpc as triton

from tests.support.clients import floats, to_inputs
from tests.support.control import answer, constant, reason
from tests.support.models import ADD_ONE, PRELUDE, X_TO_Y, inp, out, parameter
from tests.support.server import COMMAND

FLAGS = ("--exit-on-error=false",)
LABELS = ["cat", "crème brûlée", "", "a\tb\u2028c"]
TEXT = "\n".join(LABELS) + "\n"
SAVED_AS = {
    "plain": TEXT.encode(),
    "no_last_newline": TEXT[:-1].encode(),
    "notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "excel_for_mac": TEXT.replace("\n", "\r").encode(),
}
LABEL_FILES = {**SAVED_AS, "latin1": "cat\ncrème".encode("latin-1")}
JUNK = (".ipynb_checkpoints", "__pycache__", ".git", "lost+found", "__MACOSX", "@eaDir")

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
SAMPLE = 'key: "X" value { data_type: TYPE_FP32 dims: 1 input_data_file: "x" }'
STATE = """sequence_batching { state { input_name: "I" output_name: "O" data_type: TYPE_FP32 dims: 1
    initial_state { name: "s" data_type: TYPE_FP32 dims: 1 data_file: "x" } } }"""
# The file that is a pointer, and the rest of the model's config.
POINTERS = {
    "source": ("1/model.py", X_TO_Y),
    "weights": ("1/weights/w.npy", X_TO_Y),
    "torchscript": ("1/model.pt", X_TO_Y + 'backend: "pytorch"'),
    "exported": ("1/model.pt2", X_TO_Y + 'backend: "pytorch"'),
    "onnx": ("1/model.onnx", X_TO_Y + 'backend: "onnxruntime"'),
    "label_file": ("l.txt", inp("X") + out("Y", extra='label_filename: "l.txt"')),
    "warmup": ("warmup/x", X_TO_Y + f"model_warmup {{ inputs {{ {SAMPLE} }} }}"),
    "state": ("initial_state/x", X_TO_Y + STATE),
    "archive": (
        "e.tgz",
        X_TO_Y + parameter("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/e.tgz"),
    ),
}
ECHOES = f"""
class TritonPythonModel:
    def execute(self, requests):
        return [reply(**dict.fromkeys({list(LABEL_FILES)}, get(requests[0], "X")))]
"""
# Root ignores permissions, unless it gives up CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH.
OBEYING_PERMISSIONS = """
import ctypes, os, sys
PR_CAPBSET_DROP = 24
for capability in (1, 2):
    ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, capability)
os.execv(sys.argv[1], sys.argv[1:])
"""


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def build(repository):
    path = repository.path
    outputs = "".join(out(name, extra=f'label_filename: "{name}.txt"') for name in LABEL_FILES)
    repository.add("labelled", ECHOES, inp("X") + outputs)
    for name, content in LABEL_FILES.items():
        (path / f"labelled/{name}.txt").write_bytes(content)

    version = repository.add("junk", config=X_TO_Y + "version_policy { all {} }")
    (version / "model.py").write_text(PRELUDE + ADD_ONE + "# café", "utf-8-sig", newline="\r\n")
    for folder in (path, version.parent, version):
        put(folder / ".DS_Store", "x")
        for name in JUNK:
            put(folder / name / "1/model.py", "x")

    repository.add("..2030_01_01/mounted")
    (path / "..data").symlink_to("..2030_01_01")
    (path / "mounted").symlink_to("..data/mounted")

    for name, (file, config) in POINTERS.items():
        if not file.startswith("1/model"):
            reads = 'np.load(HERE / "weights/w.npy")' if name == "weights" else ""
            repository.add(name, reads + ADD_ONE)
        put(path / name / "config.pbtxt", config + ('backend: "python"' * (name == "source")))
        put(path / name / file, POINTER)
    repository.add("unread", version=2, files={"vocab.txt": POINTER})
    put(path / "unread/1/old.bin", POINTER)


def labels(client, output):
    wanted = [triton.InferRequestedOutput(output, class_count=4)]
    result = client.infer("labelled", to_inputs({"X": floats(4, 3, 2, 1)}), outputs=wanted)
    return [b"".join(element.split(b":")[2:]) for element in result.as_numpy(output)]


@pytest.mark.parametrize("name", SAVED_AS)
def test_labels_are_the_same_however_they_were_saved(client, name):
    assert labels(client, name) == [label.encode() for label in LABELS]


def test_labels_in_an_unknown_encoding_reach_the_client_as_they_are(client):
    assert labels(client, "latin1")[:2] == [b"cat", b"cr\xe8me"]


def test_junk_is_neither_a_model_nor_a_version(client):
    index = [(model.name, model.version) for model in client.get_model_repository_index().models]
    assert {name for name, _ in index} == {"labelled", "junk", "mounted", "unread", *POINTERS}
    assert [version for name, version in index if name == "junk"] == ["1"]
    assert answer(client, "junk") == answer(client, "mounted") == 2


@pytest.mark.parametrize("name", POINTERS)
def test_a_git_lfs_pointer_is_named_as_such(client, name):
    summary = reason(client, name).partition("\n")[0]
    assert f"{name}/{POINTERS[name][0]} is a Git LFS pointer" in summary
    assert summary.count("git lfs pull") == 1


def test_a_pointer_that_does_not_stop_the_load_is_a_warning(server, client):
    assert answer(client, "unread") == 2
    server.wait_for_log(r"WARNING \[unread\] \S+/2/vocab.txt is a Git LFS pointer")


def test_a_read_only_repository_is_served_and_reloaded(repository, serve):
    code = "import helper" + constant("os.access(HERE, os.W_OK, effective_ids=True)")
    repository.add("m", code, files={"helper.py": ""})
    (repository.path / "lost+found").mkdir()
    paths = [repository.path, *repository.path.rglob("*")]
    for path in paths:
        path.chmod(0 if path.name == "lost+found" else 0o555)
    prefix = (sys.executable, "-c", OBEYING_PERMISSIONS) if os.geteuid() == 0 else ()
    try:
        client = serve("--model-control-mode=explicit", command=(*prefix, *COMMAND)).client()
        for _ in range(2):
            client.load_model("m")
            assert answer(client, "m") == 0
            client.unload_model("m")
    finally:
        for path in paths:
            path.chmod(0o755)
