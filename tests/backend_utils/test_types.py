import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient import utils as reference

import triton_python_backend_utils as pb_utils

NAMES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING".split()  # noqa: SIM905


@pytest.mark.parametrize(("number", "name"), list(enumerate(NAMES, start=1)))
def test_names_numbers_and_numpy_types_agree(number, name):
    expected = np.dtype(reference.triton_to_np_dtype(name.replace("STRING", "BYTES")))
    assert np.dtype(pb_utils.triton_string_to_numpy(f"TYPE_{name}")) == expected
    assert pb_utils.triton_to_numpy_type(number) is expected.type
    assert pb_utils.numpy_to_triton_type(expected) == number
    assert pb_utils.numpy_to_triton_type(expected.type) == number


def test_the_table_has_tritons_oddities():
    assert list(pb_utils.TRITON_STRING_TO_NUMPY) == [f"TYPE_{name}" for name in NAMES]
    assert pb_utils.triton_string_to_numpy("TYPE_BOOL") is bool
    with pytest.raises(KeyError):
        pb_utils.triton_string_to_numpy("TYPE_BF16")


@pytest.mark.parametrize("unknown", [None, "FP32", np.str_, np.complex64, 99])
def test_an_unknown_type_gives_none(unknown):
    assert pb_utils.numpy_to_triton_type(unknown) is None
    assert pb_utils.triton_to_numpy_type(unknown) is None


@given(st.lists(st.binary(), min_size=1))
def test_strings_have_the_clients_wire_form(elements):
    array = np.array(elements, np.object_)
    encoded = pb_utils.serialize_byte_tensor(input_tensor=array)
    assert encoded == reference.serialize_byte_tensor(array).item()
    decoded = pb_utils.deserialize_bytes_tensor(encoded_tensor=encoded)
    assert (decoded.dtype, decoded.tolist()) == (object, elements)


def test_strings_are_serialized_in_row_order_and_numbers_not_at_all():
    encoded = pb_utils.serialize_byte_tensor(np.array([[b"a", 1], ["é", b""]], np.object_).T)
    assert pb_utils.deserialize_bytes_tensor(encoded).tolist() == [b"a", "é".encode(), b"1", b""]
    assert pb_utils.serialize_byte_tensor(np.zeros(1)) is None
