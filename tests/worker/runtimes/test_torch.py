"""The pytorch backend on the CPU: each format, Triton's naming rules, and stacked batches."""

import re
import shutil
import warnings
import zipfile
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from tritonclient.utils import InferenceServerException

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.torch import formats
from tests.support.clients import floats, infer, infer_later
from tests.support.models import X_TO_Y, inp, out, parameter, step
from tests.support.programs import require

FLAGS = ["--exit-on-error=false"]
GROUP = parameter("inferlane.worker_group", "torch")
NEVER_IDLE = "max_sequence_idle_microseconds: 600000000"  # the default is one second
FOUR_AT_ONCE = (
    "max_batch_size: 8\n"
    "dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 60000000 }\n"
)


class Difference(torch.nn.Module):
    def forward(self, a, b):
        return a - b, a + b


class FromDict(torch.nn.Module):
    def forward(self, inputs: dict[str, torch.Tensor]):
        return {"sum": inputs["p"] + inputs["q"], "first": inputs["p"]}


class Words(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words]


class Scale(torch.nn.Module):
    def forward(self, x, by: torch.Tensor | None = None):
        return x * 2 if by is None else x * by


class SeesBatch(torch.nn.Module):
    def forward(self, x):
        if bool((x < 0).any()):
            raise ValueError("negative")
        return x * 2, torch.full([x.size(0), 1], x.size(0))


class LosesRows(torch.nn.Module):
    def forward(self, x):
        return x[:1]


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        self.count.add_(x)
        return self.count


class Strided(torch.nn.Module):
    def forward(self, x):
        return x.t()


class Keyword(torch.nn.Module):
    def forward(self, x, times, *, shift):
        return {"scaled": x * times + shift}


class Capitals(torch.nn.Module):
    def forward(self, A, B):
        return A - B


class NestedArguments(torch.nn.Module):
    def forward(self, Pair, left, right):
        return Pair[0] - Pair[1] + (left["ids"] - right["ids"]) * left["Mask"]


class Keyed(torch.nn.Module):
    def forward(self, x):
        return {"hidden": [x + 1, x + 2], "logits": [x + 100]}


class NeedsMask(torch.nn.Module):
    def forward(self, x, mask: torch.Tensor | None):
        return x if mask is None else x * mask


class Imaginary(torch.nn.Module):
    def forward(self, x):
        return torch.view_as_complex(x).conj().imag


class ListFirst(torch.nn.Module):
    def forward(self, x):
        return [x + n for n in range(int(x[0]))], x + 100


class Split(torch.nn.Module):
    def forward(self, words: list[str]):
        return " ".join(words).split(" ")


class ReturnsWeights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(1))
        self.dropout = torch.nn.Dropout()

    def forward(self, X):
        return self.dropout(self.weights).type_as(X)


class ReturnsZero(torch.nn.Module):
    def forward(self, X):
        return torch.zeros(1)


class Controlled(torch.nn.Module):
    def forward(self, x, start, end):
        return x + 10 * start + 100 * end


class Accumulates(torch.nn.Module):
    def forward(self, x, total):
        return total + 0, x - total, x + total


class Pair(NamedTuple):
    minus: torch.Tensor
    plus: torch.Tensor


class NamedDifference(torch.nn.Module):
    def forward(self, a, b):
        return Pair(a - b, a + b)


class Paths(torch.nn.Module):
    def forward(self, times, pair, *, left, right):
        return {"low": pair["a"] - pair["b"], "high": [left * times, left - right]}


class Compiled(torch.nn.Module):
    def forward(self, a, b, fixed, turned, *, shift, longer):
        return a - b, {
            "longer": -longer,
            "sum": a + b,
            "fixed": fixed + shift,
            "turned": turned + 1,
        }


class Bomb:
    def __reduce__(self):
        return (print, ("the pickle ran",))


LINEAR = """
import torch
from layers import SIZE

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(SIZE, 1, bias=False)

    def forward(self, x):
        return self.layer(x)
"""
FORWARD = """
import torch

class Net(torch.nn.Module):
    def forward(self, {}):
        return {}
"""
IN_PLACE = """
class TritonPythonModel:
    def execute(self, requests):
        x = get(requests[0], "X")
        x += 1
        return [reply(Y=x)]
"""
KEEPERS = {
    "script_weights": lambda: script(ReturnsWeights()),
    "export_weights": lambda: export(ReturnsWeights().eval(), torch.ones(1)),
    "script_constant": lambda: script(ReturnsZero()),
}


def add(repository, name, save, config=None, file="model.pt", grouped=True):
    folder = repository.path / name / "1"
    folder.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):
        save(folder / file)
    if config is not None:
        # One worker for all of them, since each would spend seconds importing torch.
        group = GROUP if grouped else ""
        (folder.parent / "config.pbtxt").write_text(config + group)
    return folder


def script(module):
    return lambda path: torch.jit.save(torch.jit.script(module), path)


def export(module, *args, dynamic=None, **kwargs):
    def save(path):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
        with path.open("wb") as file:
            torch.export.save(program, file)

    return save


def forward(arguments, result):
    return lambda path: path.write_text(FORWARD.format(arguments, result))


def build(repository):
    build_formats(repository)
    build_signatures(repository)
    build_stated_places(repository)
    build_weights(repository)
    repository.add("in_place", IN_PLACE, X_TO_Y + GROUP)
    for name, save in KEEPERS.items():
        add(repository, name, save(), X_TO_Y)
        steps = step(name, {"X": "X"}, {"Y": "t"}), step("in_place", {"X": "t"}, {"Y": "Y"})
        repository.add_ensemble(f"after_{name}", X_TO_Y, *steps)
    for count in (3, 5):
        config = 'backend: "pytorch"\n' + X_TO_Y + parameter("INTRA_OP_THREAD_COUNT", count)
        save = forward("X", "X * torch.get_num_threads()")
        add(repository, f"threads_{count}", save, config, "model.py")


def build_signatures(repository):
    def one():
        return torch.ones(1)

    x, y, optional = inp("x"), out("y"), "optional: true"
    text = inp("words", "BYTES") + out("y", "BYTES")
    capitals = export(Capitals(), one(), one())
    nested = (one(), one()), {"ids": one(), "Mask": one()}, {"ids": one()}
    up_to_four = ({0: torch.export.Dim("batch", max=4)},)
    bounded = export(Capitals(), torch.ones(3, 1), torch.ones(3, 1), dynamic=up_to_four * 2)
    for name, save, config in [
        ("capitals", capitals, inp("B") + inp("A") + y),
        ("nested_arguments", export(NestedArguments(), *nested), ""),
        ("keyed", export(Keyed(), one()), x + out("logits_0")),
        ("export_typo", export(Keyed(), one()), x + out("logit_0")),
        ("script_typo", script(FromDict()), inp("p") + inp("q") + out("FIRST")),
        ("bounded", bounded, "max_batch_size: 5\n"),
        ("within_bounds", bounded, "max_batch_size: 4\n"),
        ("needs_mask", script(NeedsMask()), x + inp("mask", extra=optional) + y),
        ("not_optional", capitals, inp("A") + inp("B", extra=optional) + y),
        ("imaginary", script(Imaginary()), inp("x", dims=[1, 2]) + y),
        ("list_first", script(ListFirst()), x + out("OUTPUT__0") + out("OUTPUT__1")),
        ("split", script(Split()), "max_batch_size: 4\n" + text),
    ]:
        add(repository, name, save, config)
    for name, save, inputs in [
        ("star", forward("a, *rest", "a - rest[0] * rest[1]"), ["c__2", "a__0", "b__1"]),
        ("stars", forward("a, /, **rest", "a - rest['b'] * rest['c']"), ["c", "a", "b"]),
    ]:
        config = 'backend: "pytorch"\n' + "".join(map(inp, inputs)) + y
        add(repository, name, save, config, "model.py")


def controls(**kinds):
    entries = (
        f'control_input {{ name: "{name}" '
        f"control {{ kind: CONTROL_SEQUENCE_{kind} fp32_false_true: [0, 1] }} }}"
        for name, kind in kinds.items()
    )
    return f"sequence_batching {{ {NEVER_IDLE} {' '.join(entries)} }}\n"


def build_stated_places(repository):
    def one():
        return torch.ones(1)

    def tensors(inputs, outputs):
        return "".join([*map(inp, inputs.split()), *map(out, outputs.split())])

    exported, scripted = export(Difference(), one(), one()), script(Difference())
    nested = export(Paths(), 2, {"a": one(), "b": one()}, left=one(), right=one())
    paths = "KWARGS[right] ARGS[1][b] KWARGS[left] ARGS[1][a]", "RESULT[high][1] RESULT[low]"
    swapped = tensors("ARGS[1] ARGS[0]", "RESULT[1] RESULT[0]")
    controlled, by_index = script(Controlled()), controls(END__2="END", START__1="START")
    state = f"""sequence_batching {{ {NEVER_IDLE} state {{
        input_name: "total__1" output_name: "total__2" data_type: TYPE_FP32 dims: 1
        initial_state {{ data_type: TYPE_FP32 dims: 1 zero_data: true }} }} }}
    """
    for name, save, config in [
        ("second_result", exported, tensors("a b", "RESULT[1]")),
        ("export_paths", exported, swapped),
        ("script_paths", scripted, swapped),
        ("nested_paths", nested, tensors(*paths)),
        ("no_such_path", exported, tensors("a b", "RESULT[2]")),
        ("half_indexed", scripted, tensors("p__1 q", "y")),
        ("other_field", script(NamedDifference()), tensors("a b", "plus")),
        ("control_and_name", controlled, tensors("x", "y") + by_index),
        ("control_and_order", controlled, tensors("p", "y") + by_index),
        ("control_and_index", controlled, tensors("p__0", "y") + by_index),
        ("control_clash", controlled, tensors("p q", "y") + controls(START__1="START")),
        ("control_order", controlled, tensors("p", "y") + controls(END="END", START="START")),
        ("state_index", script(Accumulates()), tensors("x", "y") + state),
    ]:
        add(repository, name, save, config)
    config = 'backend: "pytorch"\n' + tensors("KWARGS[c] ARGS[1] ARGS[0]", "RESULT[0]")
    add(
        repository, "source_paths", forward("a, b, **more", "a - b * more['c']"), config, "model.py"
    )
    folder = add(repository, "both_files", exported, 'platform: "torch_aoti"\n', "model.pt2")
    export(Capitals(), one(), one())(folder / "model.pt")


def build_weights(repository):
    config = 'backend: "pytorch" default_model_filename: "net.py"\n' + inp("x") + out("y")
    for name, files in [
        ("own_weights", {"net.pt": 2}),
        ("both_weights", {"net.pt": 2, "model.pt": 3}),
        ("default_weights", {"model.pt": 3}),
        ("no_weights", {}),
        ("lost_weights", {}),
    ]:
        folder = add(repository, name, lambda path: path.write_text(LINEAR), config, "net.py")
        (folder / "layers.py").write_text("SIZE = 1")
        for file, value in files.items():
            torch.save({"layer.weight": torch.ones(1, 1) * value}, folder / file)
    (folder / "net.pt").symlink_to("nowhere")


def build_formats(repository):
    difference, pair = script(Difference()), (torch.ones(2, 3), torch.ones(2, 3))
    batch = {0: torch.export.Dim("batch")}
    exported = export(Difference(), *pair, dynamic=(batch, batch))
    torch_ = 'platform: "pytorch_libtorch"\n'
    x_to_y = inp("x") + out("y")
    sees = FOUR_AT_ONCE + x_to_y + out("rows", "INT64", [1])
    for name, save, config in [
        ("by_name", difference, torch_ + inp("b") + inp("a") + out("minus") + out("plus")),
        ("by_index", difference, inp("q__1") + inp("p__0") + out("plus__1") + out("minus__0")),
        ("by_order", difference, 'backend: "pytorch"\n' + inp("p") + inp("q") + out("minus")),
        ("by_dict", script(FromDict()), inp("p") + inp("q") + out("first") + out("sum")),
        ("words", script(Words()), inp("words", "BYTES") + out("loud", "BYTES")),
        ("optional", script(Scale()), x_to_y + inp("by", extra="optional: true")),
        ("half", script(Scale()), inp("x", "BF16") + out("y", "BF16")),
        ("strided", script(Strided()), inp("x", dims=[-1, -1]) + out("y", dims=[-1, -1])),
        ("stacked", script(SeesBatch()), sees),
        ("isolating", script(SeesBatch()), sees + parameter("inferlane.isolate_failures", "true")),
        ("loses_rows", script(LosesRows()), FOUR_AT_ONCE + x_to_y),
        ("counter", script(Counter()), x_to_y + "instance_group { count: 2 kind: KIND_CPU }\n"),
        ("batched_export", exported, FOUR_AT_ONCE),
        ("keyword", export(Keyword(), torch.ones(2), 3, shift=torch.ones(2)), ""),
        ("no_config", difference, ""),
        ("too_few", difference, inp("a") + out("y")),
        ("past_the_end", difference, inp("p__0") + inp("q__2") + out("y")),
        ("half_named", difference, inp("b") + inp("other") + out("y")),
        ("wrong_type", exported, inp("a", "INT32", [-1, 3]) + inp("b", dims=[-1, 3])),
        ("fixed_batch", export(Difference(), *pair), "max_batch_size: 4\n"),
        ("state_dict", lambda path: torch.save({"w": torch.ones(1)}, path), x_to_y),
        ("pointer", lambda path: path.write_text("version https://git-lfs.github.com/"), x_to_y),
        ("garbage", lambda path: path.write_text("hello"), x_to_y),
        ("ragged", difference, "max_batch_size: 2\n" + inp("a", extra="allow_ragged_batch: true")),
    ]:
        add(repository, name, save, config)
    add(repository, "bare_export", exported, file="model.pt2")
    for name, weights in [("eager", {"layer.weight": torch.ones(1, 2)}), ("pickled", Bomb())]:
        folder = add(repository, name, lambda path, w=weights: torch.save(w, path), x_to_y)
        (folder / "model.py").write_text(LINEAR)
        (folder / "layers.py").write_text("SIZE = 2")


def answers(client, model, **arrays):
    return {name: array.tolist() for name, array in infer(client, model, arrays).items()}


def test_inputs_match_by_argument_name_by_index_or_by_order(client):
    five, two = floats(5), floats(2)
    assert answers(client, "by_name", a=five, b=two) == {"minus": [3], "plus": [7]}
    assert answers(client, "by_index", p__0=five, q__1=two) == {"minus__0": [3], "plus__1": [7]}
    assert answers(client, "by_order", q=two, p=five) == {"minus": [3]}


def test_a_path_states_its_own_place(client):
    ten, three = floats(10), floats(3)
    assert answers(client, "second_result", a=ten, b=three) == {"RESULT[1]": [13]}
    inputs = {"ARGS[0]": ten, "ARGS[1]": three}
    for model in ("export_paths", "script_paths"):
        assert answers(client, model, **inputs) == {"RESULT[0]": [7], "RESULT[1]": [13]}
    inputs["KWARGS[c]"] = floats(2)
    assert answers(client, "source_paths", **inputs) == {"RESULT[0]": [4]}
    inputs = {"ARGS[1][a]": ten, "ARGS[1][b]": three, "KWARGS[left]": three, "KWARGS[right]": ten}
    assert answers(client, "nested_paths", **inputs) == {
        "RESULT[low]": [7],
        "RESULT[high][1]": [-7],
    }


@pytest.mark.parametrize(("rule", "name"), [("name", "x"), ("order", "p"), ("index", "p__0")])
def test_a_control_is_placed_by_its_index(client, rule, name):
    model, inputs = f"control_and_{rule}", {name: floats(1)}
    assert infer(client, model, inputs, sequence_id=1, sequence_start=True)["y"] == 11
    assert infer(client, model, inputs, sequence_id=1, sequence_end=True)["y"] == 101


def test_a_state_is_placed_by_its_index(server, client):
    infer(client, "state_index", {"x": floats(1)}, sequence_id=1, sequence_start=True)
    infer(client, "state_index", {"x": floats(2)}, sequence_id=1)
    assert (
        infer(client, "state_index", {"x": floats(4)}, sequence_id=1, sequence_end=True)["y"] == 3
    )


def test_the_matching_is_logged_at_load(server):
    for line in [
        r"I.*\[by_name\] inputs: 'b' is b by name, 'a' is a by name",
        r"I.*\[by_index\] outputs: 'plus__1' is item 1 by index, 'minus__0' is item 0 by index",
        r"I.*\[second_result\] outputs: 'RESULT\[1\]' is RESULT\[1\] by path",
        r"W.*\[by_order\] inputs: 'p' is a by order, 'q' is b by order",
        r"W.*\[half_indexed\] inputs: 'p__1' is a by order \(its index counts only if every",
        r"I.*\[own_weights\] Net of net.py has the weights in net.pt",
        r"W.*\[no_weights\] there is no net.pt, so Net of net.py is untrained",
    ]:
        server.wait_for_log(line)


@pytest.mark.parametrize(("model", "y"), [("own", 2), ("both", 2), ("default", 3)])
def test_a_class_takes_the_weights_that_have_its_files_name(client, model, y):
    assert answers(client, f"{model}_weights", x=floats(1)) == {"y": [y]}


def test_the_platform_chooses_between_two_files(client):
    assert answers(client, "both_files", a=floats(10), b=floats(3))["OUTPUT__1"] == [13]


@pytest.mark.parametrize(
    ("member", "version", "lowest"),
    [("m/archive_format", "2.5.1", "2.6"), ("m/data/aotinductor/model/m.so", "2.7.1+cpu", "2.8")],
)
def test_a_format_that_needs_a_later_torch_says_so(tmp_path, monkeypatch, member, version, lowest):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr(member, "")
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(LoadError, match=f"needs torch {lowest} or later, but this is torch 2"):
        formats.load(tmp_path / "model.pt2", None)


def test_dicts_go_in_and_come_out_by_key(client):
    assert answers(client, "by_dict", p=floats(5), q=floats(2)) == {"first": [5], "sum": [7]}


def test_a_requested_output_keeps_its_position(client):
    answer = infer(client, "by_name", {"a": floats(5), "b": floats(2)}, outputs=["plus"])
    assert {name: array.tolist() for name, array in answer.items()} == {"plus": [7]}


def test_strings_are_lists(client):
    words = np.array(["añ", "b"], object)
    assert answers(client, "words", words=words) == {"loud": ["añ!".encode(), b"b!"]}


def test_an_optional_input_falls_back_to_its_default(client):
    assert answers(client, "optional", x=floats(3)) == {"y": [6]}
    assert answers(client, "optional", x=floats(3), by=floats(5)) == {"y": [15]}


def test_bfloat16_empty_and_strided_tensors_cross(client):
    assert answers(client, "half", x=np.array([1.5], ml_dtypes.bfloat16)) == {"y": [3]}
    assert answers(client, "optional", x=floats()) == {"y": []}
    assert answers(client, "strided", x=floats([1, 2], [3, 4])) == {"y": [[1, 3], [2, 4]]}


def send_together(client, model, inputs):
    return [infer_later(client, model, {"x": x}) for x in inputs]


def test_a_batch_is_stacked_and_split_by_each_requests_rows(client):
    inputs = [floats([1]), floats([2], [3]), floats([4])]
    for x, future in zip(inputs, send_together(client, "stacked", inputs), strict=True):
        answer = future.result(60)
        assert answer["y"].tolist() == (x * 2).tolist()
        assert answer["rows"].tolist() == [[4]] * len(x)


def test_requests_for_different_outputs_share_a_batch(client):
    first = infer_later(client, "stacked", {"x": floats([1], [2])}, outputs=["y"])
    second = infer_later(client, "stacked", {"x": floats([3], [4])}, outputs=["rows"])
    assert list(first.result(60)) == ["y"]
    assert {k: v.tolist() for k, v in second.result(60).items()} == {"rows": [[4], [4]]}


def test_a_failure_takes_its_batch_with_it_unless_isolated(client):
    inputs = [floats([1]), floats([2]), floats([-1]), floats([4])]
    assert all("negative" in str(f.exception(60)) for f in send_together(client, "stacked", inputs))
    futures = send_together(client, "isolating", inputs)
    assert "negative" in str(futures.pop(2).exception(60))
    assert [future.result(60)["y"].item() for future in futures] == [2, 4, 8]


def test_a_wrong_number_of_rows_is_an_error(client):
    for future in send_together(client, "loses_rows", [floats([1], [2]), floats([3], [4])]):
        assert "was given 4 rows but returned output 'y' with the shape [1,1]" in str(
            future.exception(60)
        )


def test_instances_of_a_module_with_state_do_not_share_it(client):
    assert [answers(client, "counter", x=floats(1))["y"][0] for _ in range(4)] == [1, 1, 2, 2]


def test_an_exported_program_needs_no_config(client):
    metadata = client.get_model_metadata("bare_export")
    assert metadata.platform == "pytorch_libtorch"
    assert [(t.name, t.datatype, t.shape[:]) for t in (*metadata.inputs, *metadata.outputs)] == [
        (name, "FP32", [-1, 3]) for name in ("a", "b", "OUTPUT__0", "OUTPUT__1")
    ]
    for count in (1, 5):
        ones = np.ones((count, 3), np.float32)
        assert answers(client, "bare_export", a=ones * 5, b=ones)["OUTPUT__0"] == [[4] * 3] * count


def test_a_config_may_ask_only_for_batching(client):
    assert client.get_model_config("batched_export").config.input[0].dims == [3]
    ones = np.ones((2, 3), np.float32)
    futures = [infer_later(client, "batched_export", {"a": ones * n, "b": ones}) for n in (2, 3)]
    assert [future.result(60)["OUTPUT__1"][0, 0] for future in futures] == [3, 4]


def test_an_export_keeps_its_keywords_constants_and_result_keys(client):
    assert answers(client, "keyword", x=floats(1, 2), shift=floats(1, 1)) == {"scaled": [4, 7]}


def test_an_export_has_the_names_that_its_author_gave(client):
    assert answers(client, "capitals", A=floats(10), B=floats(1)) == {"y": [9]}
    inputs = {"Pair_0": 10, "Pair_1": 1, "left_ids": 5, "Mask": 100, "right_ids": 3}
    arrays = {name: floats(value) for name, value in inputs.items()}
    assert answers(client, "nested_arguments", **arrays) == {"OUTPUT__0": [209]}
    assert answers(client, "keyed", x=floats(1)) == {"logits_0": [101]}


def test_a_batch_may_be_as_large_as_an_exports_bound(client):
    ones = np.ones((4, 1), np.float32)
    assert answers(client, "within_bounds", A=ones, B=ones) == {"OUTPUT__0": [[0]] * 4}


def test_forward_may_take_any_number_of_arguments(client):
    a, b, c = floats(10), floats(2), floats(3)
    assert answers(client, "star", a__0=a, b__1=b, c__2=c) == {"y": [4]}
    assert answers(client, "stars", a=a, b=b, c=c) == {"y": [4]}


def test_an_optional_input_with_no_default_is_none(client):
    assert answers(client, "needs_mask", x=floats(3)) == {"y": [3]}
    assert answers(client, "needs_mask", x=floats(3), mask=floats(2)) == {"y": [6]}


def test_a_sign_that_torch_has_put_off_is_applied(client):
    assert answers(client, "imaginary", x=floats([1, 2])) == {"y": [-2]}


@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_list_in_the_result_does_not_move_what_follows_it(client, length):
    answer = infer(client, "list_first", {"x": floats(length)}, outputs=["OUTPUT__1"])
    assert answer["OUTPUT__1"].tolist() == [100 + length]


def test_a_list_of_strings_is_divided_among_the_rows(client):
    words = np.array([["a b"], ["c d"]], object)
    assert answers(client, "split", words=words) == {"y": [[b"a", b"b"], [b"c", b"d"]]}


@pytest.mark.parametrize(
    ("model", "inputs", "error"),
    [
        ("script_typo", {"p": floats(1), "q": floats(1)}, "'FIRST', but.*did you mean 'first'"),
        ("other_field", {"a": floats(1), "b": floats(1)}, "position to 'minus', but by its name"),
        ("not_optional", {"A": floats(1)}, "INVALID_ARGUMENT.*input 'B' is optional in the config"),
        ("list_first", {"x": floats(2)}, "'OUTPUT__0' must be a tensor or a list of strings"),
        ("words", {"words": np.array([b"\xff"], object)}, "INVALID_ARGUMENT.*must hold UTF-8"),
        ("split", {"words": np.array([["a b"], ["c"]], object)}, "3 strings.*each of 2 rows"),
    ],
)
def test_a_request_that_has_no_right_answer_says_why(client, model, inputs, error):
    with pytest.raises(InferenceServerException, match=error):
        infer(client, model, inputs)


@pytest.mark.parametrize("model", KEEPERS)
def test_the_next_step_cannot_write_to_a_modules_own_memory(client, model):
    assert [answers(client, f"after_{model}", X=floats(0)) for _ in range(4)] == [{"Y": [1]}] * 4


def test_each_model_of_a_worker_has_its_own_thread_count(client):
    for count in (3, 5, 3):
        assert answers(client, f"threads_{count}", X=floats(1)) == {"Y": [count]}


def test_a_class_beside_a_state_dict_is_served(client):
    assert answers(client, "eager", x=floats(3, 4)) == {"y": [7]}


def test_weights_are_loaded_without_running_a_pickle(server, client):
    assert "holds more than weights" in reason_of(client, "pickled")
    assert "the pickle ran" not in server.log


def reason_of(client, model):
    return next(m.reason for m in client.get_model_repository_index().models if m.name == model)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("no_config", "config.pbtxt must list them"),
        ("too_few", "takes the arguments ['b'], which the config lacks"),
        ("past_the_end", "input 'q__2' stands for the model's input number 2"),
        ("half_named", "input 'b' would be matched by its position to 'a'"),
        ("no_such_path", "'RESULT[2]', but the model's outputs are ['RESULT[0]', 'RESULT[1]']"),
        ("control_clash", "same index, 1: 'q' by its order and 'START__1' by its index"),
        ("control_order", "'END' would be matched by its position to 'start', but by its name"),
        ("lost_weights", "net.pt"),
        ("wrong_type", "input 'a' is TYPE_INT32 in the config, but TYPE_FP32 in the model"),
        ("fixed_batch", "has the shape [2,3] in the model, so it cannot be batched"),
        ("bounded", "max_batch_size is 5, but the model takes at most 4 rows of input 'A'"),
        ("export_typo", "['hidden_0', 'hidden_1', 'logits_0']; did you mean 'logits_0'?"),
        ("state_dict", "was written by torch.save"),
        ("pointer", "is a Git LFS pointer"),
        ("garbage", "is not TorchScript, a torch.export file or an AOTInductor package"),
        ("ragged", "config.pbtxt:2: input.allow_ragged_batch is not supported by the pytorch"),
    ],
)
def test_a_model_that_cannot_work_says_why_at_load(client, model, reason):
    assert reason in reason_of(client, model)
    with pytest.raises(InferenceServerException, match="failed to load"):
        infer(client, model, {})


@pytest.mark.slow
@pytest.mark.external
@pytest.mark.timeout(900)
def test_an_aot_inductor_package_refuses_what_it_was_not_compiled_for(serve, repository, tmp_path):
    """One test, since a package takes over a minute to compile."""
    require("g++")
    batch, package = torch.export.Dim("batch", max=64), tmp_path / "model.pt2"
    example = (torch.ones(2, 3), torch.ones(2, 3), torch.ones(4), torch.ones(3, 2).t())
    keywords = {"shift": torch.ones(()), "longer": torch.ones(5)}
    dynamic = {"a": {0: batch}, "b": {0: batch}, "fixed": None, "turned": None, "shift": None}
    dynamic["longer"] = {0: 2 * batch + 1}
    program = torch.export.export(Compiled(), example, keywords, dynamic_shapes=dynamic)
    torch._inductor.aoti_compile_and_package(program, package_path=str(package))

    def without(lines):
        def save(path):
            with zipfile.ZipFile(package) as whole, zipfile.ZipFile(path, "w") as edited:
                for name in whole.namelist():
                    data = whole.read(name)
                    edited.writestr(name, re.sub(lines, b"", data) if ".cpp" in name else data)

        return save

    rows = floats([1, 2, 3], [4, 5, 6])
    good = {
        "ARGS[1]": rows,
        "ARGS[0]": rows * 5,
        "ARGS[2]": floats(1, 2, 3, 4),
        "ARGS[3]": rows,
        "KWARGS[shift]": floats(10),
        "KWARGS[longer]": np.ones(5, np.float32),
    }
    config = "".join(inp(name, dims=[-1] * array.ndim) for name, array in good.items())
    config += out("RESULT[1][fixed]") + out("turned", dims=[2, 3]) + out("RESULT[0]", dims=[-1, 3])
    config += "instance_group { kind: KIND_CPU }\n"
    doubles = config.replace('"ARGS[2]" data_type: TYPE_FP32', '"ARGS[2]" data_type: TYPE_FP64')
    add(repository, "compiled", lambda path: shutil.copy(package, path), config, "model.pt2")
    add(repository, "doubles", lambda path: shutil.copy(package, path), doubles, "model.pt2")
    add(repository, "stripped", without(b".+"), config, "model.pt2", grouped=False)
    add(repository, "older", without(b"assert_size_stride.*"), config, "model.pt2")
    server = serve()
    client = server.client()

    for count in (0, 1, 2, 64):
        ones = np.ones((count, 3), np.float32)
        longer = np.ones(2 * count + 1, np.float32)
        inputs = good | {"ARGS[0]": ones * 5, "ARGS[1]": ones, "KWARGS[longer]": longer}
        assert answers(client, "compiled", **inputs) == {
            "RESULT[0]": [[4] * 3] * count,
            "RESULT[1][fixed]": [11, 12, 13, 14],
            "turned": (rows + 1).tolist(),
        }
    assert answers(client, "older", **good) == answers(client, "compiled", **good)
    many = np.ones((65, 3), np.float32)
    for model, change, error in [
        ("compiled", {"ARGS[2]": floats(1, 2)}, r"the shape \[4\], got \[2\]"),
        ("compiled", {"ARGS[1]": rows[:1]}, "2 in dimension 0, to go with INPUT__0"),
        ("compiled", {"KWARGS[longer]": np.ones(7, np.float32)}, "5 in dimension 0"),
        ("compiled", {"ARGS[0]": many, "ARGS[1]": many}, "at most 64 in dimension 0"),
        ("older", {"ARGS[1]": rows[:1]}, "2 in dimension 0, to go with INPUT__0"),
        ("doubles", {"ARGS[2]": np.ones(4)}, "FP32, got FP64"),
    ]:
        with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*for {error}"):
            infer(client, model, good | change)
    assert "input 'ARGS[2]' is TYPE_FP64 in the config, but TYPE_FP32 in the model" in server.log
    assert "[stripped] model.pt2 does not list its inputs" in server.log
    with pytest.raises(InferenceServerException):
        infer(client, "stripped", good | {"ARGS[2]": floats(1, 2)})


@pytest.mark.external
@pytest.mark.timeout(900)
def test_an_aot_inductor_package_is_served(serve, repository):
    require("g++")
    batch = {0: torch.export.Dim("batch", max=64)}
    pair = (torch.ones(2, 3), torch.ones(2, 3))
    program = torch.export.export(Difference(), pair, dynamic_shapes=(batch, batch))

    def save(path):
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))

    config = inp("INPUT__1", dims=[3]) + inp("INPUT__0", dims=[3]) + out("OUTPUT__0", dims=[3])
    config += "instance_group { kind: KIND_CPU }\n"
    add(repository, "compiled", save, FOUR_AT_ONCE + config, file="model.pt2", grouped=False)
    client, ones = serve().client(), np.ones((2, 3), np.float32)
    inputs = [{"INPUT__0": ones * n, "INPUT__1": ones} for n in (5, 9)]
    futures = [infer_later(client, "compiled", arrays) for arrays in inputs]
    assert [future.result(60)["OUTPUT__0"].tolist() for future in futures] == [
        [[n] * 3] * 2 for n in (4, 8)
    ]
