"""What `triton_python_backend_utils` and a model's surroundings look like from inside `execute`.

Metrics and model control are left out: now and then, a model's call to them brings Triton down.
"""

import pytest

from tests.differential.models import evaluating
from tests.differential.peer import reported

pytestmark = pytest.mark.external

TENSOR = "pb_utils.Tensor('t', {})"
REQUEST = "pb_utils.InferenceRequest(model_name='m', requested_output_names=[], {})"
REFUSED = "TritonModelException"

# Code, and the repr of its last line or the type of what it raises.
CASES = [
    (TENSOR.format("np.zeros((2, 0))") + ".shape()", "[2, 0]"),
    (TENSOR.format("np.array(1)") + ".shape()", "[]"),
    (TENSOR.format("X") + ".__dlpack_device__()", "(1, 0)"),
    (TENSOR.format("[1]"), "TypeError"),
    (TENSOR.format("np.float32(1)"), "TypeError"),
    (TENSOR.format("np.array(['a'])"), REFUSED),
    (TENSOR.format("np.array([1j])"), REFUSED),
    (TENSOR.format("np.array([b'a'], object)") + ".to_dlpack()", REFUSED),
    ("pb_utils.Tensor('', X)", REFUSED),
    ("pb_utils.Tensor.from_dlpack('t', np.ones((2, 2)).T)", REFUSED),
    ("X.flags.writeable, X is get(request, 'X')", "(True, True)"),
    (f"np.shares_memory({TENSOR.format('X')}.as_numpy(), X)", "True"),
    (REQUEST.format("inputs=[None]"), REFUSED),
    (REQUEST.format("inputs=None"), "TypeError"),
    (REQUEST.format("inputs=[], parameters={'a': []}"), REFUSED),
    (REQUEST.format("inputs=[]") + ".parameters()", "'{}'"),
    ("setattr(request, 'mine', 1)", "AttributeError"),
    ("request.requested_output_names(), request.correlation_id()", "({'Y'}, 0)"),
    ("request.trace().get_context(), request.is_cancelled()", "(None, False)"),
    ("pb_utils.get_input_tensor_by_name(request, 'Z')", "None"),
    ("pb_utils.InferenceResponse(()).error()", "None"),
    ("pb_utils.InferenceResponse([None])", REFUSED),
    ("pb_utils.InferenceResponse(error='text')", "TypeError"),
    ("send()", REFUSED),
    ("send(None, FINAL)", REFUSED),
    ("int(pb_utils.TritonError('no').code()), int(pb_utils.TritonError.CANCELLED)", "(1, 7)"),
    ("pb_utils.Logger.log(1)", "TypeError"),
    ("int(pb_utils.Logger.VERBOSE), FINAL", "(3, 1)"),
    ("pb_utils.triton_string_to_numpy('TYPE_BOOL')", "<class 'bool'>"),
    ("pb_utils.numpy_to_triton_type(np.float16)", "10"),
    ("pb_utils.deserialize_bytes_tensor(b'\\1\\0\\0\\0a').tolist()", "[b'a']"),
    ("pb_utils.get_model_dir() == str(HERE)", "True"),
    ("__name__, __package__, sys.argv", "('1.model', '1', [''])"),
    ("sys.path[-3:-1] == [str(HERE), str(HERE.parent)]", "True"),
    ("threading.current_thread() is threading.main_thread()", "True"),
]


@pytest.mark.parametrize(("code", "value"), CASES)
def test_inside_execute(agree, via, code, value):
    assert agree(lambda peer: reported(peer.infer(evaluating(code), via), "Y")) == value
