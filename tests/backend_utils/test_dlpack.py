"""DLPack in host memory, with numpy as the other party."""

import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from triton_python_backend_utils import Tensor, TritonModelException

NO_STRINGS = "DLPack does not have support for string tensors."
NOT_CONTIGUOUS = (
    "DLPack tensor is not contiguous. Only contiguous DLPack tensors that are stored in C-Order "
    "are supported."
)
DTYPES = (
    arrays.boolean_dtypes()
    | arrays.integer_dtypes(endianness="=")
    | arrays.unsigned_integer_dtypes(endianness="=")
    | arrays.floating_dtypes(endianness="=")
)


class OldProducer:
    """Like numpy 1.26, it takes no `max_version`."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()

    def __dlpack_device__(self):
        return (1, 0)


ROUTES = {
    "array": lambda array: array,
    "capsule": lambda array: array.__dlpack__(),
    "object": OldProducer,
    "tensor": lambda array: Tensor("source", array),
    "tensor's capsule": lambda array: Tensor("source", array).to_dlpack(),
}
by_every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def refusal(function, *arguments):
    with pytest.raises(TritonModelException) as caught:
        function(*arguments)
    return str(caught.value)


@by_every_route
@given(array=arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_any_array_crosses_both_ways_in_place(route, array):
    tensor = Tensor.from_dlpack("T", route(array))
    assert tensor.as_numpy().flags.writeable
    for seen in (tensor.as_numpy(), np.from_dlpack(tensor)):
        assert (seen.dtype, seen.shape) == (array.dtype, array.shape)
        assert seen.ctypes.data == array.ctypes.data or array.size == 0


@by_every_route
@pytest.mark.parametrize("last_holder", [Tensor.as_numpy, Tensor.to_dlpack, np.from_dlpack])
def test_memory_lives_exactly_as_long_as_its_last_holder(route, last_holder):
    array = np.arange(3)
    alive = weakref.ref(array)
    holder = last_holder(Tensor.from_dlpack("T", route(array)))
    del array
    assert alive() is not None
    del holder
    assert alive() is None


def test_a_read_only_array_crosses():
    array = np.frombuffer(b"\1\2", np.uint8)
    for source in (array, Tensor("T", array).to_dlpack()):
        assert Tensor.from_dlpack("T", source).as_numpy().tolist() == [1, 2]


def test_bfloat16_keeps_its_type_and_is_freed():
    array = np.ones(2, ml_dtypes.bfloat16)
    alive = weakref.ref(array)
    tensor = Tensor.from_dlpack("T", Tensor.from_dlpack("T", array).to_dlpack())
    assert (tensor.triton_dtype(), tensor.shape()) == (14, [2])
    del array, tensor
    assert alive() is None


def test_a_reversed_array_is_exported_with_forward_strides():
    exported = np.from_dlpack(Tensor("T", np.arange(3, dtype=np.int8)[::-1]))
    assert (exported.tolist(), exported.strides) == ([2, 1, 0], (1,))


@pytest.mark.parametrize(
    "source",
    [
        np.ones((2, 2)).T,
        np.ones((2, 2)).T.__dlpack__(),
        OldProducer(np.ones(3)[::-1]),
        np.broadcast_to(np.ones(1), 3),
        np.ones(4, ml_dtypes.bfloat16)[::2],
    ],
)
def test_strided_data_is_refused(source):
    assert refusal(Tensor.from_dlpack, "T", source) == NOT_CONTIGUOUS


@pytest.mark.parametrize("dtype", [object, bytes])
def test_text_is_refused(dtype):
    array = np.array([b"a"], dtype)
    assert refusal(Tensor("T", array).to_dlpack) == NO_STRINGS
    assert refusal(Tensor.from_dlpack, "T", array) == NO_STRINGS
    assert refusal(Tensor.from_dlpack, "T", Tensor("T", array)) == NO_STRINGS


def test_types_that_the_protocol_lacks_are_refused():
    assert "no Triton datatype" in refusal(Tensor.from_dlpack, "T", OldProducer(np.ones(1, "c8")))
    assert "not supported" in refusal(Tensor.from_dlpack, "T", np.ones(1, ">f4"))


def test_a_capsule_is_good_for_one_use():
    capsule = Tensor("T", np.ones(1)).to_dlpack()
    Tensor.from_dlpack("T", capsule)
    assert "only once" in refusal(Tensor.from_dlpack, "T", capsule)


@pytest.mark.parametrize("source", [None, [1], b"a"])
def test_other_objects_are_refused(source):
    assert "expected an unused DLPack capsule" in refusal(Tensor.from_dlpack, "T", source)


@pytest.mark.parametrize("options", [{"copy": True}, {"dl_device": (2, 0)}])
def test_an_export_cannot_copy(options):
    with pytest.raises(BufferError):
        Tensor("T", np.ones(1)).__dlpack__(**options)
