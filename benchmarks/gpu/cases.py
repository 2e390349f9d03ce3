"""What is compared with what. A rehearsal runs the same steps at tiny sizes."""

import functools
import os
from collections.abc import Callable, Sequence
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import grpc
import numpy as np
import torch

from benchmarks.gpu import answers, networks
from benchmarks.gpu.answers import Array
from benchmarks.gpu.bench import ON_GPU, Bench
from benchmarks.gpu.sides import Comparison, direct, served
from benchmarks.servers import Server
from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.support import text_models
from tests.support.models import inp, out, parameter, step

REQUESTS = 7  # different ones, sent in turn; a prime, so that no pool of buffers keeps in step
PARTS = 4  # the requests in a full batch
_TF32_TOLERANCE = 0.02  # cuDNN rounds to TF32, and picks its algorithm by the size of the batch
_TORCH = 'backend: "pytorch"\n'


def resnet(bench: Bench) -> list[Comparison]:
    rows, side = (2, 16) if bench.is_rehearsal else (8, 224)
    network = networks.ResNet((1, 1), 4) if bench.is_rehearsal else networks.ResNet()
    tensors = inp("X", "UINT8", [3, side, side]) + out("Y", dims=[1000])
    folder = bench.add("resnet", _TORCH + tensors + _full_batches(rows) + bench.placement)
    model = networks.save(network, folder / "model.pt", bench.device)
    server = bench.serve("--allow-client-shm")

    inputs = _images(rows, side)
    batches = [torch.from_numpy(batch) for batch in _batches(inputs)]
    if not bench.is_rehearsal:
        batches = [batch.pin_memory() for batch in batches]
    calls = [functools.partial(_call, model, batch, bench.device) for batch in batches]
    expected = [call()[:rows] for call in calls]
    inline = [answers.request("resnet", "X", each) for each in inputs]
    ways = {"in the request": inline, "in shared memory": _shared(bench, server, inline)}
    baseline = direct(calls, _TF32_TOLERANCE)

    def compare(way: str) -> Comparison:
        traffic = answers.traffic(ways[way], expected, _TF32_TOLERANCE, 6 * PARTS)
        ours = served(server, "resnet", traffic, rows)
        return Comparison(f"ResNet-50, images {way} / direct", 0.9, ours, baseline)

    return list(map(compare, ways))


def embedder(bench: Bench) -> list[Comparison]:
    from transformers import AutoModel, AutoTokenizer, logging

    logging.disable_progress_bar()
    rows, tokens = (2, 16) if bench.is_rehearsal else (32, 128)
    minilm = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    sizes = {} if bench.is_rehearsal else {**minilm, "num_hidden_layers": 6}
    config = 'backend: "transformers"\n' + _full_batches(rows) + bench.placement
    folder = bench.add("embedder", config)
    text_models.write_embedder(folder, initializer_range=0.02, **sizes)
    server = bench.serve()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder).to(bench.device)

    @torch.inference_mode()
    def embed(batch: Array) -> Array:
        encoded = tokenizer([text.decode() for text in batch.ravel()])
        # Through numpy, which takes a fraction of the time of the tokenizer's own conversion.
        tensors = {k: torch.from_numpy(np.array(v)).to(bench.device) for k, v in encoded.items()}
        return model(**tensors).last_hidden_state.mean(1).cpu().numpy()

    # Each letter is a token, and two more mark the ends. Equal lengths need no padding.
    letters = np.random.default_rng(0).integers(97, 123, (REQUESTS, rows, tokens - 2), np.uint8)
    inputs = [np.array([[text.tobytes()] for text in texts], object) for texts in letters]
    calls = [functools.partial(embed, batch) for batch in _batches(inputs)]
    requests = [answers.request("embedder", "TEXT", each) for each in inputs]
    traffic = answers.traffic(requests, [call()[:rows] for call in calls], 0.005, 4 * PARTS)
    ours = served(server, "embedder", traffic, rows)
    return [Comparison("Embedder / direct", 0.9, ours, direct(calls, 0.005))]


def ipc(bench: Bench) -> list[Comparison]:
    """The request and its answer are small, so only the tensors between the steps are timed."""
    width, copies = 1000, 2 if bench.is_rehearsal else 6250  # 25 MB of float32
    tensors = "max_batch_size: 1\n" + inp("X") + out("Y")
    steps = {"spread": networks.Spread(copies), "add": networks.AddOne()}
    steps["fold"] = networks.Fold(copies)
    inputs = list(np.random.default_rng(0).integers(0, 1000, (REQUESTS, 1, width)).astype("f4"))
    expected = inputs
    for name, module in steps.items():
        group = parameter("inferlane.worker_group", name)
        file = bench.add(name, _TORCH + tensors + ON_GPU + group) / "model.pt"
        model = networks.save(module, file, bench.device)
        expected = [_call(model, torch.from_numpy(each), bench.device) for each in expected]
        if bench.is_rehearsal:
            _save_stand_in(file)
    links = zip(steps, "Xab", "abY", strict=True)
    chain = "".join(step(name, {"X": x}, {"Y": y}) for name, x, y in links)
    bench.add("chain", f'platform: "ensemble"\n{tensors}ensemble_scheduling {{ {chain} }}')
    requests = [answers.request("chain", "X", each) for each in inputs]
    traffic = answers.traffic(requests, expected, 0, 4)
    sides = [
        served(bench.serve(f"--cuda-ipc={value}", can_simulate=True), "add", traffic, 1)
        for value in ("true", "false")
    ]
    return [Comparison("Three workers, 25 MB, CUDA IPC / host", 2, *sides)]


def graphs(bench: Bench) -> list[Comparison]:
    """A narrow ResNet-26 on small images, whose time goes into launching its kernels."""
    side = 16 if bench.is_rehearsal else 64
    network = networks.ResNet((1, 1), 4) if bench.is_rehearsal else networks.ResNet((2,) * 4, 32)
    inputs = [each.astype(np.float32) for each in _images(1, side)]
    shape = [3, side, side]
    tensors = inp("X", dims=shape) + out("Y", dims=shape if bench.is_rehearsal else [1000])
    settings = {"with": "optimization { cuda { graphs: true } }\n", "without": ""}
    for name, setting in settings.items():
        file = (
            bench.add(name, f"{_TORCH}max_batch_size: 1\n{tensors}{ON_GPU}{setting}") / "model.pt"
        )
        model = networks.save(network, file, bench.device)
        expected = [_call(model, torch.from_numpy(each), bench.device) for each in inputs]
        if bench.is_rehearsal:
            _save_stand_in(file)
            expected = [each + 1 for each in inputs]
    server, sides = bench.serve(can_simulate=True), []
    tolerance = 0 if bench.is_rehearsal else _TF32_TOLERANCE
    for name in settings:
        requests = [answers.request(name, "X", each) for each in inputs]
        sides.append(served(server, name, answers.traffic(requests, expected, tolerance, 4), 1))
    return [Comparison("Small model, batch 1, graphs / none", 1.5, *sides)]


CASES: dict[str, Callable[[Bench], list[Comparison]]] = {
    case.__name__: case for case in (resnet, embedder, ipc, graphs)
}


def _full_batches(rows: int) -> str:
    batching = "dynamic_batching { max_queue_delay_microseconds: 20000 }"
    return f"max_batch_size: {PARTS * rows}\n{batching}\n"


def _batches(inputs: Sequence[Array]) -> list[Array]:
    """The full batch that begins with each request."""
    return [np.concatenate([*inputs, *inputs][at : at + PARTS]) for at in range(len(inputs))]


def _images(rows: int, side: int) -> list[Array]:
    """Noise around a colour of its own, since a network averages plain noise away."""
    random = np.random.default_rng(0)
    colours = random.integers(0, 192, (REQUESTS, rows, 3, 1, 1), np.uint8)
    return list(colours + random.integers(0, 64, (REQUESTS, rows, 3, side, side), np.uint8))


@torch.inference_mode()
def _call(model: torch.nn.Module, batch: torch.Tensor, device: str) -> Array:
    return model(batch.to(device, non_blocking=True)).cpu().numpy()


def _save_stand_in(file: Path) -> None:
    """The simulated device runs no torch code. Its one model adds a number."""
    from tests.worker.devices import kernels_simulated

    kernels_simulated.save_module(file, 1, False)


def _shared(
    bench: Bench, server: Server, requests: Sequence[pb.ModelInferRequest]
) -> list[pb.ModelInferRequest]:
    """The same requests, with their input in a registered region of system shared memory."""
    data = b"".join(each.raw_input_contents[0] for each in requests)
    memory = SharedMemory(f"inferlane-bench-{os.getpid()}", create=True, size=len(data))
    bench.callback(memory.unlink)
    memory.buf[: len(data)] = data
    memory.close()
    region = pb.SystemSharedMemoryRegisterRequest(
        name="x", key=f"/{memory.name}", byte_size=len(data)
    )
    with grpc.insecure_channel(
        f"127.0.0.1:{server.grpc}", [("grpc.enable_http_proxy", 0)]
    ) as channel:
        GRPCInferenceServiceStub(channel).SystemSharedMemoryRegister(region, timeout=60)
    shared, size = [], len(data) // len(requests)
    for index, each in enumerate(requests):
        shared.append(pb.ModelInferRequest(model_name=each.model_name, inputs=each.inputs))
        parameters = shared[-1].inputs[0].parameters
        parameters["shared_memory_region"].string_param = "x"
        parameters["shared_memory_offset"].int64_param = index * size
        parameters["shared_memory_byte_size"].int64_param = size
    return shared
