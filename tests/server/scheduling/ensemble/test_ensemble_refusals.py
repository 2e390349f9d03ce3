"""Wiring that is refused at load, with the file and the line."""

import re

import pytest

from tests.support.clients import infer
from tests.support.gates import ONE, add_ping
from tests.support.models import X_TO_Y, inp, out, step

FLAGS = ("--exit-on-error=false",)
HERE = "# here\n"


def link(source, target, model="add", **options):
    return step(model, {"X": source}, {"Y": target}, **options)


def here(line):
    return line.rstrip("\n") + HERE


def reshape(*dims):
    return f"reshape {{ shape: {list(dims)} }}"


STRAIGHT = link("X", "Y")
BATCHES = "max_batch_size: 4 "

# name: (what the reason says, config, steps). The reason points at a line that is marked.
CASES = {
    "unused_input": ("input 'U' is not used", X_TO_Y + here(inp("U")), [STRAIGHT]),
    "input_for_no_step": (
        "input 'U' is not used",
        X_TO_Y + here(inp("U")) + out("U"),
        [STRAIGHT],
    ),
    "unused_tensor": ("tensor 'u' is unused", X_TO_Y, [STRAIGHT, here(link("X", "u"))]),
    "unwritten_output": ("'Z' is not written", X_TO_Y + here(out("Z")), [STRAIGHT]),
    "misspelt_tensor": (
        "did you mean 'tokens'?",
        X_TO_Y,
        [link("X", "tokens"), here(link("token", "Y"))],
    ),
    "two_writers": ("'Y' has two sources", X_TO_Y, [STRAIGHT, here(STRAIGHT)]),
    "overwritten_input": ("'X' has two sources", X_TO_Y, [here(link("X", "X")), STRAIGHT]),
    "cycle": ("form a cycle", X_TO_Y, [STRAIGHT, here(link("a", "b")), here(link("b", "a"))]),
    "missing_member": ("did you mean 'add'?", X_TO_Y, [here(link("X", "Y", "addd"))]),
    "missing_version": ("version 9 is not found", X_TO_Y, [here(link("X", "Y", version=9))]),
    "failed_member": ("depends on 'cycle'", X_TO_Y, [here(link("X", "Y", "cycle"))]),
    "swapped_map": ("has no input 'I'", inp("I") + out("Y"), [here(step("add", {"I": "X"}, {}))]),
    "unknown_output": ("has no output 'Q'", X_TO_Y, [here(step("add", {"X": "X"}, {"Q": "Y"}))]),
    "unmapped_input": ("'X' of model 'add' is not mapped", X_TO_Y, [here(step("add", {}, {}))]),
    "no_output_map": ("no output_map", X_TO_Y, [STRAIGHT, here(step("add", {"X": "X"}, {}))]),
    "input_type": ("inconsistent data type: INT32", inp("X", "INT32") + out("Y"), [here(STRAIGHT)]),
    "output_type": ("inconsistent data type", inp("X") + here(out("Y", "INT32")), [STRAIGHT]),
    "shape": ("inconsistent shape: [2,2,2]", inp("X", dims=(2, 2, 2)) + out("Y"), [here(STRAIGHT)]),
    "input_reshape": (
        "[-1] in 'input_reshape' (by its reshape, in batches of up to 4), but [-1,1] in 'scalar'",
        BATCHES + inp("X", dims=(1,), extra=reshape()) + out("Y"),
        [here(link("X", "Y", "scalar"))],
    ),
    "input_like_a_member_inside": (
        "inconsistent shape: [2,2]",
        inp("X", dims=(2, 2)) + out("Y"),
        [here(link("X", "Y", "square"))],
    ),
    "output_like_a_member_inside": (
        "inconsistent shape: [6] in 'square', but [2,3] in 'grid'",
        X_TO_Y,
        [link("X", "t", "square"), here(link("t", "Y", "grid"))],
    ),
    "too_many_rows": (
        "[5,3] in 'too_many_rows', but [-1,-1] in 'add' (in batches of up to 4)",
        inp("X", dims=(5, 3)) + out("Y"),
        [here(STRAIGHT)],
    ),
    "too_few_rows": (
        "(in batches of up to 1), but [2,3] in 'grid'",
        "max_batch_size: 1 " + inp("X", dims=(3,)) + out("Y"),
        [here(link("X", "Y", "grid"))],
    ),
    "batch_size": ("only allows 4", here("max_batch_size: 5") + X_TO_Y, [STRAIGHT]),
    "mixed_outputs": (
        "originated from different decoupled models",
        inp("X") + here(out("Y")) + out("Z"),
        [STRAIGHT, link("X", "Z", "ping")],
    ),
    "mixed_inputs": (
        "originated from different decoupled models",
        X_TO_Y,
        [link("X", "t", "ping"), here(step("add", {"X": "t", "B": "X"}, {"Y": "Y"}))],
    ),
    "instances": ("has no instances", X_TO_Y + here("instance_group { count: 2 }"), [STRAIGHT]),
}


def build(repository):
    add_ping(repository)
    repository.add("add", config="max_batch_size: 4 " + X_TO_Y + inp("B", extra="optional: true"))
    repository.add("scalar", config=BATCHES + inp("X", dims=(1,), extra=reshape()) + out("Y"))
    square = inp("X", dims=(4,), extra=reshape(2, 2)) + out("Y", dims=(6,), extra=reshape(2, 3))
    repository.add("square", config=square)
    repository.add("grid", config=inp("X", dims=(2, 3)) + out("Y"))
    for name, (_, config, steps) in CASES.items():
        repository.add_ensemble(name, config, *steps)
    repository.add_ensemble("hen", X_TO_Y, link("X", "Y", "egg"))
    repository.add_ensemble("egg", X_TO_Y, link("X", "Y", "hen"))
    repository.add_ensemble("sound", X_TO_Y, STRAIGHT)


def reason_for(client, name):
    (model,) = [m for m in client.get_model_repository_index().models if m.name == name]
    assert model.state == "UNAVAILABLE"
    return model.reason


@pytest.mark.parametrize("name", CASES)
def test_the_reason_gives_the_mistake_and_its_line(server, client, name):
    reason, file = reason_for(client, name), server.repository.path / name / "config.pbtxt"
    assert CASES[name][0] in reason
    line = int(re.match(rf"{re.escape(str(file))}:(\d+):", reason)[1])
    assert file.read_text().splitlines(keepends=True)[line - 1].endswith(HERE)


def test_ensembles_cannot_contain_each_other(client):
    assert "config.pbtxt:4: ensembles contain each other: hen -> egg -> hen" in reason_for(
        client, "hen"
    )


def test_a_sound_ensemble_is_served_beside_them(client):
    assert infer(client, "sound", ONE)["Y"].tolist() == [2]
