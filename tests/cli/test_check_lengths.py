"""The settings of batching by length, as `inferlane check` and a load both see them."""

import pytest

from tests.cli.test_check import assert_found, check
from tests.support.models import DECOUPLED, inp, out, parameter

BATCHED = "max_batch_size: 8\n"
TENSORS = (
    inp("ids", "UINT8")
    + inp("mask", "BOOL")
    + inp("audio", "FP16", [2, -1])
    + out("pooled", dims=[4])
)
FIRST_LINE = 7  # of the settings, after the backend, BATCHED and TENSORS


def lines(**settings):
    return "".join(parameter(f"inferlane.{key}", value) for key, value in settings.items())


def errors(repository):
    return [finding for finding in check(repository.path) if finding["severity"] != "speed"]


@pytest.mark.parametrize(
    "settings",
    [
        {"length_axis": "1"},
        {"length_axis": " ids = 1, mask=1, audio=2, ", "pad_value": "0"},
        {"length_axis": "1, audio=2", "pad_value": "ids=255, mask=True, audio=-INF"},
        {"length_axis": "2", "pad_value": "-1.5", "max_batch_tokens": "1000000"},
        {"length_axis": "1, mask=None", "pad_value": "7", "isolate_failures": "true"},
    ],
)
def test_sound_settings_have_no_findings(repository, settings):
    repository.add("m", config=BATCHED + TENSORS + lines(**settings))
    assert_found(check(repository.path))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"length_axis": ""}, "names no axis"),
        ({"length_axis": "0"}, "0 is the batch"),
        ({"length_axis": "-1"}, "give a number from 1"),
        ({"length_axis": "1, 2"}, "two values without a name"),
        ({"length_axis": "ids=1, ids=1"}, "names 'ids' twice"),
        ({"length_axis": "3"}, "finds no input with -1 on that axis"),
        ({"length_axis": "audio=1"}, "needs -1 on axis 1 of input 'audio', which is [-1,2,-1]"),
        ({"length_axis": "idz=1"}, "did you mean 'ids'?"),
        ({"pad_value": "ids=256"}, "UINT8 cannot hold"),
        ({"pad_value": "ids=-1"}, "UINT8 cannot hold"),
        ({"pad_value": "ids=0.5"}, "UINT8 cannot hold"),
        ({"pad_value": "mask=2"}, "BOOL cannot hold"),
        ({"pad_value": "audio=1e6"}, "FP16 cannot hold"),
        ({"pad_value": "audio=1e999"}, "FP16 cannot hold"),
        ({"pad_value": "pooled=0"}, "names 'pooled', which is not padded"),
        ({"pad_value": "1"}, 'name the inputs that it is for, as in "ids=1"'),
        ({"output_length_axis": "1"}, "must name each output"),
        ({"output_length_axis": "pooled=1"}, "needs -1 on axis 1 of output 'pooled'"),
        ({"output_length_axis": "ids=1"}, "names 'ids', which is no output"),
        ({"max_batch_tokens": "0"}, "a whole number above 0"),
    ],
)
def test_a_bad_setting_is_an_error_at_its_line(repository, settings, problem):
    settings = settings | {"length_axis": "1, audio=2"} | settings
    repository.add("m", config=BATCHED + TENSORS + lines(**settings))
    assert_found(errors(repository), ("m", "error", FIRST_LINE, problem))


@pytest.mark.parametrize(
    ("rest", "problem"),
    [
        (BATCHED + "sequence_batching {}", "a sequence model has its own state"),
        (BATCHED + DECOUPLED, "a decoupled model cannot be split"),
        ("", "unless max_batch_size is above 0"),
        (BATCHED + lines(merge_requests="false"), "inferlane.merge_requests is false"),
        (BATCHED + out("Y", dims=[3, -1]), '"Y=2" to the parameter inferlane.output_length_axis'),
    ],
)
def test_a_model_that_cannot_be_padded_is_refused(repository, rest, problem):
    repository.add("m", config=lines(length_axis=1, pad_value=0) + TENSORS + rest)
    assert_found(errors(repository), ("m", "error", 2, problem))


def test_settings_that_do_nothing_are_warned_of(repository):
    settings = lines(pad_value=0, max_batch_tokens=64, dtype="float16")
    repository.add("m", config=BATCHED + TENSORS + settings)
    assert_found(
        errors(repository),
        ("m", "warning", FIRST_LINE, "no effect without inferlane.length_axis"),
        ("m", "warning", FIRST_LINE + 1, "no effect without inferlane.length_axis"),
        ("m", "warning", FIRST_LINE + 2, "no effect unless the backend is transformers"),
    )


def test_a_text_model_needs_no_axis(repository):
    (repository.path / "m" / "1").mkdir(parents=True)
    (repository.path / "m" / "1" / "config.json").write_text('{"model_type": "bert"}')
    (repository.path / "m" / "1" / "model.safetensors").write_bytes(bytes(16))
    config = 'backend: "transformers"\n' + lines(length_axis=1, max_batch_tokens=64, task="embed")
    (repository.path / "m" / "config.pbtxt").write_text(config + BATCHED)
    assert_found(check(repository.path), ("m", "warning", 2, "pads its own tokens"))


def test_tensors_that_the_file_will_add_are_not_missed(repository):
    (repository.path / "m" / "1").mkdir(parents=True)
    (repository.path / "m" / "1" / "model.onnx").write_bytes(b"\x08\x0a")
    settings = lines(length_axis=1, pad_value="ids=1", output_length_axis="states=1")
    (repository.path / "m" / "config.pbtxt").write_text(BATCHED + settings)
    assert_found(check(repository.path))
