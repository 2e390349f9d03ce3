import json

import pytest

import triton_python_backend_utils as pb_utils

X = {"name": "X", "data_type": "TYPE_FP32", "dims": [2]}


def config(**fields):
    return pb_utils.ModelConfig(json.dumps({"max_batch_size": 0, **fields}))


def test_adds_to_an_empty_config():
    made = config()
    made.add_input(input={**X, "optional": True})
    made.add_output(output=X)
    made.set_max_batch_size(max_batch_size=8)
    made.set_dynamic_batching()
    made.set_model_transaction_policy(transaction_policy_dict={"decoupled": True})
    assert made.as_dict() == {
        "max_batch_size": 8,
        "input": [{**X, "optional": True}],
        "output": [X],
        "dynamic_batching": {},
        "model_transaction_policy": {"decoupled": True},
    }


def test_fills_in_what_the_file_leaves_open_and_keeps_the_rest():
    partial = {"name": "X", "data_type": "TYPE_INVALID", "dims": [], "allow_ragged_batch": True}
    made = config(input=[partial], dynamic_batching={"preferred_batch_size": [2]})
    made.add_input(X)
    made.add_input({**X, "dims": (2,)})
    made.set_dynamic_batching()
    assert made.as_dict()["input"] == [{**X, "allow_ragged_batch": True}]
    assert made.as_dict()["dynamic_batching"] == {"preferred_batch_size": [2]}


@pytest.mark.parametrize(
    ("method", "arguments", "phrase"),
    [
        ("set_max_batch_size", [3], "max_batch_size 4"),
        ("set_dynamic_batching", [], "sequence_batching"),
        ("set_model_transaction_policy", [{"decoupled": True}], "decoupled False"),
        ("set_model_transaction_policy", [{"coupled": True}], "coupled"),
        ("add_input", [{**X, "data_type": "TYPE_INT8"}], "data_type TYPE_FP32"),
        ("add_input", [{**X, "dims": [3]}], r"dims \[2\]"),
        ("add_input", [{**X, "optional": True}], "optional False"),
        ("add_input", [{**X, "reshape": {}}], "reshape"),
        ("add_input", [{"name": "Z", "dims": [1]}], "missing"),
        ("add_output", [{**X, "optional": True}], "optional"),
        ("add_output", [{**X, "data_type": "FP32"}], "unknown data_type"),
    ],
)
def test_refuses_contradictions_and_unknown_keys(method, arguments, phrase):
    made = config(
        max_batch_size=4,
        input=[{**X, "optional": False}],
        sequence_batching={},
        model_transaction_policy={"decoupled": False},
    )
    with pytest.raises(ValueError, match=phrase):
        getattr(made, method)(*arguments)


def test_lookups_give_none_for_an_absent_name():
    assert pb_utils.get_input_config_by_name(model_config={"input": [X]}, name="X") is X
    assert pb_utils.get_output_config_by_name(model_config={"output": [X]}, name="X") is X
    assert pb_utils.get_input_config_by_name({"input": [X]}, "Z") is None
    assert pb_utils.get_output_config_by_name({"input": [X]}, "X") is None
    assert not pb_utils.using_decoupled_model_transaction_policy({})
