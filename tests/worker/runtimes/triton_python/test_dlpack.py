"""Tensors cross a served model by DLPack, with numpy alone and with torch."""

import sys

import ml_dtypes
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import triton_python_backend_utils as pb_utils
from tests.support.clients import floats, infer
from tests.support.inside import call, get, summary
from tests.support.models import inp, out
from tests.support.scripted import add_scripted, evaluate, script

NUMERIC = [
    *map(np.dtype, ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]),
    np.dtype(ml_dtypes.bfloat16),
]


def build(repository):
    config = ""
    for name in [*map(np_to_triton_dtype, NUMERIC), "BYTES"]:
        config += inp(name, name, [-1, -1], "optional: true") + out(f"{name}_OUT", name, [-1, -1])
    add_scripted(repository, "numpy", config)
    add_scripted(repository, "torch", config)
    repository.add("add_one")


def through(client, model, execute, array):
    name = np_to_triton_dtype(array.dtype)
    return infer(client, model, {name: array}, parameters=script(execute))[f"{name}_OUT"]


def by_capsule(request):
    (tensor,) = request.inputs()
    assert tensor.is_cpu()
    output = pb_utils.Tensor.from_dlpack(tensor.name() + "_OUT", tensor.to_dlpack())
    assert "torch" not in sys.modules
    return [pb_utils.InferenceResponse([output])]


def by_torch_capsule(request):
    from torch.utils.dlpack import from_dlpack, to_dlpack

    (tensor,) = request.inputs()
    capsule = to_dlpack(from_dlpack(tensor.to_dlpack()).cpu())
    return [pb_utils.InferenceResponse([tensor.from_dlpack(tensor.name() + "_OUT", capsule)])]


def by_torch_object(request):
    import torch

    (tensor,) = request.inputs()
    output = pb_utils.Tensor.from_dlpack(tensor.name() + "_OUT", torch.from_dlpack(tensor).clone())
    return [pb_utils.InferenceResponse([output])]


@pytest.mark.parametrize(
    ("model", "execute"),
    [("numpy", by_capsule), ("torch", by_torch_capsule), ("torch", by_torch_object)],
)
@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_every_numeric_type_crosses_at_every_size(client, model, execute, dtype):
    for shape in [(2, 3), (0, 3), (200, 200)]:
        sent = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
        received = through(client, model, execute, sent)
        assert (received.dtype, received.shape) == (dtype, shape)
        assert received.tobytes() == sent.tobytes()


def test_text_is_refused(client):
    with pytest.raises(InferenceServerException, match="DLPack does not have support for string"):
        through(client, "numpy", by_capsule, np.array([[b"a"]], np.object_))


def test_torch_computes_in_bfloat16(client):
    def execute(request):
        import torch

        values = torch.from_dlpack(request.inputs()[0].to_dlpack())
        assert values.dtype == torch.bfloat16
        return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("BF16_OUT", values * 1.5)])]

    sent = np.array([[1, -4]], ml_dtypes.bfloat16)
    assert through(client, "torch", execute, sent).tolist() == [[1.5, -6]]


@pytest.mark.parametrize("size", [2, 100_000])
def test_torch_writes_into_the_input_itself(client, size):
    def overwrite(request):
        import torch

        torch.from_dlpack(request.inputs()[0]).mul_(3)
        return set(get(request, "X").tolist())

    arrays = {"X": np.ones(size, np.float32)}
    assert evaluate(client, overwrite, model="torch", arrays=arrays) == {3}


def test_a_torch_view_outlives_its_request(client):
    def keep(request):
        import torch

        kept = sys.__dict__.setdefault("kept_views", [])
        kept.append(torch.from_dlpack(request.inputs()[0].to_dlpack()))
        return [view.unique().tolist() for view in kept]

    for number in range(4):
        arrays = {"X": np.full(100_000, number, np.float32)}
        seen = evaluate(client, keep, model="torch", arrays=arrays)
    assert seen == [[0], [1], [2], [3]]


def test_awkward_torch_tensors_cross_or_are_refused(client):
    def attempt(request):
        import torch
        from torch.utils.dlpack import to_dlpack

        def adopt(source):
            try:
                return pb_utils.Tensor.from_dlpack("T", source).as_numpy().tolist()
            except (pb_utils.TritonModelException, BufferError) as error:
                return type(error).__name__

        grid = torch.arange(6).reshape(2, 3)
        learned = torch.ones(1, requires_grad=True)
        reverse = pb_utils.Tensor("T", np.arange(3)[::-1])
        return {
            "scalar": adopt(torch.tensor(4)),
            "scalar out": torch.from_dlpack(pb_utils.Tensor("T", np.array(4))).shape == (),
            "offset": adopt(to_dlpack(grid[1])),
            "one row": adopt(grid[:1].T),
            "reverse out": torch.from_dlpack(reverse).tolist(),
            "transposed": adopt(to_dlpack(grid.T)),
            "expanded": adopt(torch.ones(1).expand(3)),
            "complex": adopt(torch.ones(1, dtype=torch.complex64)),
            "grad capsule": adopt(to_dlpack(learned)),
            "grad object": adopt(learned),
        }

    assert evaluate(client, attempt, model="torch") == {
        "scalar": 4,
        "scalar out": True,
        "offset": [3, 4, 5],
        "one row": [[0], [1], [2]],
        "reverse out": [2, 1, 0],
        "transposed": "TritonModelException",
        "expanded": "TritonModelException",
        "complex": "TritonModelException",
        "grad capsule": [1],
        "grad object": "BufferError",
    }


def test_a_torch_tensor_goes_to_another_model_and_back(client):
    def caller(request):
        import torch

        tensor = pb_utils.Tensor.from_dlpack("X", torch.arange(3.0))
        wish = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU)
        response = call("add_one", inputs=[tensor], preferred_memory=wish).exec()
        return summary(response), torch.from_dlpack(response.output_tensors()[0]).tolist()

    assert evaluate(client, caller, model="torch") == ([1, 2, 3], [1, 2, 3])


def test_a_feature_extractor_decodes_bytes_and_hands_over_a_capsule(client):
    def execute(request):
        import torch

        clips = [np.frombuffer(row.tobytes(), np.int16) for row in get(request, "UINT8")]
        energy = torch.Tensor(np.array(clips)).square()
        output = pb_utils.Tensor.from_dlpack("FP32_OUT", torch.utils.dlpack.to_dlpack(energy))
        return [pb_utils.InferenceResponse([output])]

    arrays = {"UINT8": np.array([[1, -2], [300, 4]], np.int16).view(np.uint8)}
    outputs = infer(client, "torch", arrays, parameters=script(execute))
    assert outputs["FP32_OUT"].tolist() == [[1, 4], [90_000, 16]]


def test_a_classifier_takes_token_ids_and_a_mask(client):
    def execute(request):
        import torch

        ids, mask = (
            torch.from_dlpack(pb_utils.get_input_tensor_by_name(request, name).to_dlpack()).long()
            for name in ("INT32", "BOOL")
        )
        with torch.no_grad():
            scores = torch.nn.Embedding.from_pretrained(torch.eye(3))(ids) * mask[..., None]
        best = scores.sum(1).argmax(1, keepdim=True).int()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("INT32_OUT", best.numpy())])]

    ids = np.array([[2, 0, 0], [1, 1, 0]], np.int32)
    mask = np.array([[1, 0, 0], [1, 1, 1]], bool)
    outputs = infer(client, "torch", {"INT32": ids, "BOOL": mask}, parameters=script(execute))
    assert outputs["INT32_OUT"].tolist() == [[2], [1]]


def test_a_module_runs_on_a_copy_of_the_input(client):
    def execute(request):
        import torch

        layer = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.constant_(layer.weight, 2)
        result = layer(torch.tensor(get(request, "X")))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", result.detach().numpy())])]

    assert infer(client, "torch", {"X": floats(1, 2)}, parameters=script(execute)) == {"Y": 6}
