"""`inferlane infer`, `models` and `graph`."""

import json
import signal
import socket
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from inferlane.cli.main import main
from tests.support.certificates import Authority
from tests.support.clients import infer_later
from tests.support.examples import EXAMPLES
from tests.support.gates import GATE, GATE_CONFIG, ONE, Held
from tests.support.models import DECOUPLED, X_TO_Y, inp, out, step
from tests.support.server import COMMAND, eventually
from tests.worker.runtimes.hosted.scripts import add_script, script

FLAGS = ["--exit-on-error=false"]

ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        tensor = pb_utils.Tensor("Y", get(request, "X"))
        return [pb_utils.InferenceResponse([tensor], parameters=json.loads(request.parameters()))]
"""
STREAM = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        sender.send(reply(Y=get(requests[0], "X")))
        wait_for_file("go")
        sender.send(reply(Y=get(requests[0], "X") + 1))
        sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("ran dry")), FINAL)
"""
SQUARE = """
class Api(ls.LitAPI):
    def predict(self, request):
        return {"square": request["n"] ** 2, "word": request["word"]}
"""
TYPED = """
class In(BaseModel):
    text: str = ""
    texts: list[str] = []
    number: int = 0
    table: dict = {}
    either: str | dict = ""

class Api(ls.LitAPI):
    def decode_request(self, request: In):
        return request

    def predict(self, request):
        return {"got": repr(request.model_dump(exclude_unset=True))}
"""
ECHOES = {
    "floats": ("FP32", [-1]),
    "small": ("UINT8", [-1]),
    "text": ("BYTES", [1]),
    "planes": ("FP32", [3, 2, 4]),
    "pixels": ("UINT8", [-1, -1, 3]),
}


def build(repository):
    for name, tensor in ECHOES.items():
        repository.add(name, ECHO, "max_batch_size: 4\n" + inp("X", *tensor) + out("Y", *tensor))
    repository.add("stream", STREAM, X_TO_Y + DECOUPLED)
    repository.add("gate", GATE, GATE_CONFIG)
    repository.add("broken", "1 / 0")
    repository.add_ensemble("chain", X_TO_Y, step("gate", {"X": "X"}, {"Y": "Y"}))
    add_script(repository, "square", script(SQUARE))
    add_script(repository, "typed", script(TYPED))


def command(*arguments, status=0, **options):
    """In this process, since each start of Python would take longer than its test."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def call(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFERLANE_URL", server.address)
    return command


def echoed(call, model, value, **options):
    return json.loads(call("infer", model, f"X={value}", "--json", **options))["outputs"]["Y"]


@pytest.mark.parametrize(
    ("model", "value", "expected"),
    [
        ("floats", "[0.1, 2]", [[0.1, 2]]),
        ("floats/1", "[[1], [NaN]]", [[1], ["NaN"]]),
        ("small", "7", [[7]]),
        ("text", "a=b ü", "a=b ü"),
        ("text", "12", "12"),
        ("text", '{"k": [1]}', '{"k": [1]}'),
        ("text", '["a", "b"]', ["a", "b"]),
        ("text", "@@home", "@home"),
    ],
)
def test_values_on_the_command_line(call, model, value, expected):
    assert echoed(call, model, value) == expected


def test_values_in_files(call, tmp_path):
    np.save("x.npy", np.arange(3.0))
    (tmp_path / "x.json").write_text("[[4, 5]]")
    (tmp_path / "x.bin").write_bytes(b"\xff\x00")
    assert echoed(call, "floats", "@x.npy") == echoed(call, "small", "@x.npy") == [[0, 1, 2]]
    assert echoed(call, "floats", "@x.json") == [[4, 5]]
    assert echoed(call, "floats", "@-", input="[6]\n") == [[6]]
    assert echoed(call, "text", "@x.bin") == {"b64": "/wA="}
    assert call("infer", "text", "X=@x.bin") == 'Y: "<2 bytes>"\n'


def test_an_image_takes_the_form_of_its_input(call, tmp_path):
    Image.new("RGB", (6, 5), (255, 0, 51)).save("cat.png")
    planes = np.array(echoed(call, "planes", "@cat.png"))
    assert planes.shape == (1, 3, 2, 4)
    assert planes[0, :, 0, 0].tolist() == [1, 0, 0.2]
    assert echoed(call, "pixels", "@cat.png") == [[[[255, 0, 51]] * 6] * 5]
    assert bytes(echoed(call, "small", "@cat.png")[0]) == (tmp_path / "cat.png").read_bytes()


def test_tensors_and_parameters_are_printed_for_reading(call, server):
    printed = call("infer", "floats", "X=[1.5]", "-p", "k=3", "-p", "word=hi", "-o", "Y")
    assert sorted(printed.splitlines()) == ["(k = 3)", '(word = "hi")', "Y (float32, 1x1): [[1.5]]"]
    assert call("infer", "chain", "X=1") == "Y (float32, 1): [2.]\n"
    assert call("infer", "text", "X=hi", f"--url=http://{server.http_address}") == 'Y: "hi"\n'


def test_a_hosted_model_takes_any_names(call):
    outputs = json.loads(call("infer", "square", "n=3", "word=hi", "--json"))["outputs"]
    assert outputs == {"square": [9], "word": "hi"}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        *(("text", each, each) for each in ("hi", "123", "1.10", "true", "null", "NaN")),
        *(("text", each, each) for each in ('{"k":  1}', "[1, 2]")),
        ("texts", "123", ["123"]),
        ("texts", '["a", "b"]', ["a", "b"]),
        ("number", "123", 123),
        ("table", '{"k": 1}', {"k": 1}),
        ("either", '{"k": 1}', {"k": 1}),
    ],
)
def test_a_hosted_model_gets_the_type_that_it_declares(call, name, value, expected):
    outputs = json.loads(call("infer", "typed", f"{name}={value}", "--json"))["outputs"]
    assert np.ravel(outputs["got"]).tolist() == [repr({name: expected})]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("infer flots X=1", 1, "did you mean 'floats'?"),
        ("infer floats x=1", 1, "has no input 'x'; did you mean 'X'?"),
        ("infer floats", 1, "Error: expected 1 inputs but got 0"),
        ("infer floats 1", 2, "expected NAME=VALUE"),
        ("infer floats X=1 X=2", 2, "X is given twice"),
        ("infer floats X=one", 1, "expected FP32 as JSON"),
        ("infer floats X=[[1],[2,3]]", 1, "input 'X'"),
        ("infer floats X=[null]", 1, "input 'X'"),
        ("infer small X=300", 1, "UINT8 holds only 0 to 255"),
        ("infer small X=@half.npy", 1, "do not all fit in UINT8"),
        ("infer small X=@objects.npy", 1, "allow_pickle"),
        ("infer floats X=@absent", 1, "cannot read absent: No such file"),
        ("infer planes X=@empty.jpg", 1, "not an image"),
        ("models flots", 1, "did you mean 'floats'?"),
        ("models --url=http://localhost:0", 1, "needs the server's gRPC port"),
        ("graph floats", 1, "is not an ensemble"),
        ("graph no/where", 1, "there is no no/where/config.pbtxt"),
    ],
)
def test_mistakes_are_explained(call, tmp_path, arguments, status, message):
    np.save("half.npy", [0.5])
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "empty.jpg").touch()
    assert message in call(*arguments.split(), status=status)


@pytest.mark.parametrize("arguments", ["infer m", "models", "graph m"])
def test_a_server_that_is_not_there(arguments):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"--url=127.0.0.1:{unheard.getsockname()[1]}"
        assert "is the server running?" in command(*arguments.split(), url, status=1)


def start(server, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *arguments, f"--url={server.address}"], text=True, **pipes)


def test_a_stream_is_shown_as_it_arrives(server):
    with start(server, "infer", "stream", "X=1") as process:
        assert process.stdout.readline() == "Y (float32, 1): [1.]\n"
        server.repository.touch("stream", "go")
        assert process.communicate() == ("Y (float32, 1): [2.]\n", "Error: ran dry\n")
    assert process.returncode == 1


def test_models_shows_state_signature_and_figures(call):
    call("infer", "planes", f"X={np.zeros((2, 3, 2, 4)).tolist()}")
    rows = {row["name"]: row for row in json.loads(call("models", "--json"))}
    assert rows["planes"]["inputs"] == [{"name": "X", "datatype": "FP32", "shape": [-1, 3, 2, 4]}]
    assert rows["planes"]["batch_sizes"]["2"] == 1
    assert rows["planes"]["latency_ms"] > rows["planes"]["queue_ms"] > 0
    assert (rows["stream"]["streams"], rows["broken"]["state"]) == (True, "UNAVAILABLE")
    table = call("models", "planes", "broken")
    for text in ("X FP32[-1,3,2,4]", "max 2", "broken/1: ZeroDivisionError"):
        assert text in table
    assert "floats" not in table


def test_models_counts_the_requests_that_wait(call, server):
    held = Held(server, server.repository, "gate")
    waiting = [infer_later(server.client(), "gate", ONE) for _ in range(2)]
    eventually(lambda: json.loads(call("models", "gate", "--json"))[0]["waiting"] == 2)
    held.release()
    assert [len(answer.result()) for answer in waiting] == [3, 3]


def test_watching_shows_each_interval_until_it_is_interrupted(call, server):
    with start(server, "models", "text", "--watch", "--json", "--interval=0.05") as process:
        looks = (json.loads(line)[0] for line in process.stdout)
        before = next(looks)["requests"]
        call("infer", "text", 'X=["a", "b", "c"]')
        busy = next(look for look in looks if look["requests"] > before)
        assert (busy["batch_sizes"], next(looks)["batch_sizes"]) == ({"3": 1}, {})
        assert busy["requests_per_second"] > 0
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == ("", 0)


def test_graph_draws_a_folder_or_a_served_ensemble(call):
    assert call("graph", EXAMPLES / "quickstart/word_lengths").splitlines() == [
        "flowchart LR",
        '  input0(["TEXT"])',
        '  step1["split_words"]',
        '  step2["count_letters"]',
        '  output3(["LETTERS"])',
        "  input0 --> step1",
        '  step1 -->|"word"| step2',
        "  step2 --> output3",
    ]
    assert json.loads(call("graph", "chain", "--json"))["edges"] == [
        {"from": "input0", "to": "step1", "tensor": "X"},
        {"from": "step1", "to": "output2", "tensor": "Y"},
    ]


def test_graph_shows_where_the_wiring_is_broken(repository):
    folder = repository.add_ensemble("e", X_TO_Y, step("a]b", {"X": "typo"}, {"Y": "Y"}))
    drawing = command("graph", folder)
    for text in ('step1["a#93;b"]', 'missing3{{"no source"}}', 'missing3 -->|"typo"| step1'):
        assert text in drawing


def test_tokens_and_mutual_tls(repository, serve, tmp_path):
    repository.add("m")
    authority = Authority(tmp_path, "ours")
    pair, ours = authority.issue("server"), authority.issue("client")
    flags = [f"--grpc-server-cert={pair.cert}", f"--grpc-server-key={pair.key}"]
    flags += ["--grpc-use-ssl-mutual", f"--grpc-root-cert={authority.file}"]
    server = serve(*flags, env={"INFERLANE_AUTH_TOKEN": "secret"})
    secure = ["--url", server.address, "--ca-file", authority.file]
    secure += ["--cert-file", ours.cert, "--key-file", ours.key]
    assert "[2.]" in command("infer", "m", "X=1", *secure, "--token=secret")
    assert "READY" in command("models", *secure, env={"INFERLANE_AUTH_TOKEN": "secret"})
    assert "token" in command("models", *secure, status=1)


@pytest.mark.parametrize("name", main.commands)
def test_help_has_an_example(name):
    assert f"  inferlane {name}" in command(name, "--help").partition("Example")[2]
