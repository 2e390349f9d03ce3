import ml_dtypes
import numpy as np
import pytest

from triton_python_backend_utils import Tensor, TritonModelException


def test_wraps_a_contiguous_array_without_a_copy():
    array = np.zeros((2, 3), np.float32)
    tensor = Tensor("T", array)
    assert tensor.as_numpy() is array
    assert (tensor.name(), tensor.shape(), tensor.triton_dtype()) == ("T", [2, 3], 11)
    assert tensor.is_cpu()
    assert tensor.__dlpack_device__() == (1, 0)


@pytest.mark.parametrize("view", [np.transpose, np.flip, np.asfortranarray, lambda a: a[:, ::2]])
def test_a_strided_array_is_made_contiguous(view):
    array = view(np.arange(6).reshape(2, 3))
    held = Tensor("T", array).as_numpy()
    assert held.flags.c_contiguous
    assert held.tolist() == array.tolist()


def test_a_scalar_array_keeps_its_shape():
    assert Tensor("T", np.array(3)).shape() == []


@pytest.mark.parametrize("name", [np.str_("T"), b"T"])
def test_a_name_becomes_a_plain_string(name):
    held = Tensor(name, np.zeros(1)).name()
    assert (type(held), held) == (str, "T")


@pytest.mark.parametrize(
    ("name", "data"), [("T", [1]), ("T", None), ("T", np.float32(1)), (None, np.zeros(1))]
)
def test_arguments_of_the_wrong_type(name, data):
    with pytest.raises(TypeError):
        Tensor(name, data)


@pytest.mark.parametrize("dtype", ["U1", "c8", ">f4", "M8[s]", "V3"])
def test_types_that_the_protocol_lacks(dtype):
    with pytest.raises(TritonModelException, match="NumPy dtype is not supported"):
        Tensor("T", np.zeros(1, dtype))


def test_a_name_cannot_be_empty():
    with pytest.raises(TritonModelException, match="cannot be an empty string"):
        Tensor("", np.zeros(1))
    with pytest.raises(TritonModelException, match="cannot be an empty string"):
        Tensor.from_dlpack("", np.zeros(1))


def test_bfloat16_has_no_numpy_form():
    tensor = Tensor("T", np.ones(2, ml_dtypes.bfloat16))
    assert tensor.triton_dtype() == 14
    with pytest.raises(TritonModelException, match="Use DLPack"):
        tensor.as_numpy()
