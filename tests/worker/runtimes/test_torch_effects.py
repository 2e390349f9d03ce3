"""Which torch files a CUDA graph may stand in for. The answer needs no GPU."""

import pytest
import torch

from inferlane.worker.runtimes.torch import formats
from tests.worker.devices import test_graphs

pytestmark = pytest.mark.filterwarnings("ignore")


class Layers(torch.nn.Module):
    """Each of these can be random or stateful in training."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)
        self.dropout = torch.nn.Dropout()
        self.lstm = torch.nn.LSTM(4, 4)

    def forward(self, x):
        x = self.lstm(self.dropout(self.norm(x)))[0].to(torch.float64)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


class Random(torch.nn.Module):
    def forward(self, x):
        return x + torch.rand(())  # on the host, so a capture would keep one value


class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return x + self.calls.add_(1)


class Copies(torch.nn.Module):
    def forward(self, x):
        return x + torch.arange(4).to(x.device, torch.float32, non_blocking=True)


class Prints(torch.nn.Module):
    def forward(self, x):
        print("called")
        return x


def obstacle(tmp_path, module, how):
    file, example = tmp_path / "model.pt", (torch.ones(2, 4),)
    if how == "export":
        with file.open("wb") as stream:
            torch.export.save(torch.export.export(module.eval(), example), stream)
    elif how == "trace":
        torch.jit.trace(module.eval(), example, check_trace=False).save(file)
    else:
        torch.jit.script(module.eval()).save(file)
    return formats.load(file, None).why_not_capturable()


@pytest.mark.parametrize("how", ["script", "trace", pytest.param("export", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Layers, None),
        (Random, "it draws random numbers with aten::rand"),
        (Counts, "it may change its own attributes or buffers"),
        (Copies, "it copies a tensor with non_blocking=True"),
    ],
)
def test_what_a_replay_would_get_wrong_is_found(tmp_path, module, reason, how):
    assert obstacle(tmp_path, module(), how) == reason


def test_printing_is_found(tmp_path):
    assert "prim::Print" in obstacle(tmp_path, Prints(), "script")


def test_python_code_is_never_replayed(tmp_path):
    file = tmp_path / "model.py"
    file.write_text("import torch\nclass Net(torch.nn.Module):\n  def forward(self, x): return x")
    assert "Python code of model.py" in formats.load(file, None).why_not_capturable()


@pytest.mark.parametrize("trait", test_graphs.FORWARD)
def test_the_models_of_the_gpu_tests_are_judged_as_their_simulations_are(tmp_path, trait):
    test_graphs.save_script(tmp_path / "model.pt", trait)
    reason = formats.load(tmp_path / "model.pt", None).why_not_capturable()
    assert (reason is not None) == (trait == "counts")
