"""Which modules may be shared between lanes, and whose outputs must be copied."""

import warnings

import pytest
import torch

from inferlane.worker.runtimes.tensors.files import load_once
from inferlane.worker.runtimes.torch import state, storages


class Base(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.ReLU(inplace=True)
        )
        self.register_buffer("memory", torch.zeros(2))
        self.calls = 0


class Stateless(Base):
    def forward(self, x):
        y = self.layers(x)
        y += self.memory
        return y


class WritesInput(Base):
    def forward(self, x):
        return x.add_(self.memory)


class WritesBuffer(Base):
    def forward(self, x):
        self.memory.add_(x[0])
        return x + self.memory


class WritesView(Base):
    def forward(self, x):
        self.memory[:1].copy_(x[0, :1])
        return x + 1


class ReturnsBuffer(Base):
    def forward(self, x):
        return x + 1, self.memory.view(1, 2)


class WritesThroughCast(Base):
    def forward(self, x):
        return x + self.memory.type_as(x).add_(1)


class WritesThroughEinsum(Base):
    def forward(self, x):
        return x + torch.einsum("i->i", [self.memory]).add_(1)


class WritesOwnResults(Base):
    def forward(self, x):
        return torch.einsum("ij,j->i", [x.type_as(self.memory).add_(1), self.memory]).add_(1)


class ReturnsConstant(Base):
    def forward(self, x):
        return x + 1, (torch.arange(2.0) + 1).type_as(x)


class Holder(Base):
    def __init__(self):
        super().__init__()
        self.layers[0].plain = torch.ones(2)
        self.listed = [torch.ones(2)]

    def forward(self, x):
        plain, listed = self.layers[0].plain[1:], self.listed[0][1:]
        return x + 1, self.memory[1:], self.layers[0].bias, plain, listed


class SetsAttribute(Base):
    def forward(self, x):
        self.calls += 1
        return x + self.calls


class WritesInBranch(Base):
    def forward(self, x):
        target = self.memory if bool(x.sum() > 0) else x[0]
        target.zero_()
        return x + 1


class BranchesOnAttribute(Base):
    def forward(self, x):
        y = x.add_(self.calls) if self.calls > 0 else x + 1
        return y.relu_()


def scripted(module):
    return state.of_script(torch.jit.script(module))


def traced(module):
    return state.of_script(torch.jit.trace(module, torch.ones(3, 2), check_trace=False))


def exported(module):
    return state.of_export(torch.export.export(module, (torch.ones(3, 2),)))


def use_of(analyse, kind):
    with warnings.catch_warnings(action="ignore"):
        return tuple(analyse(kind().eval()))


@pytest.mark.parametrize("analyse", [scripted, traced, exported])
@pytest.mark.parametrize(
    ("kind", "writes_and_exposes"),
    [
        (Stateless, (False, False)),
        (WritesInput, (False, False)),
        (BranchesOnAttribute, (False, False)),
        (WritesBuffer, (True, True)),
        (WritesView, (True, True)),
        (WritesThroughCast, (True, True)),
        (WritesThroughEinsum, (True, True)),
        (WritesOwnResults, (False, False)),
        (ReturnsBuffer, (False, True)),
    ],
)
def test_a_graph_tells_what_it_does_to_its_module(analyse, kind, writes_and_exposes):
    assert use_of(analyse, kind) == writes_and_exposes


@pytest.mark.parametrize("kind", [SetsAttribute, WritesInBranch])
def test_state_that_only_a_script_can_have_is_found(kind):
    assert use_of(scripted, kind) == (True, True)


@pytest.mark.parametrize("analyse", [scripted, traced])
def test_a_result_that_torchscript_computes_only_once_is_copied(analyse):
    assert use_of(analyse, ReturnsConstant) == (False, True)


@pytest.mark.parametrize("form", ["script", "trace", "export"])
def test_a_modules_own_memory_is_told_by_its_address(form):
    module, x = Holder().eval(), torch.ones(3, 2)
    with warnings.catch_warnings(action="ignore"):
        if form == "export":
            module = torch.export.export(module, (x,)).module()
            own = storages.of_module(module)
        else:
            module = torch.jit.script(module) if form == "script" else torch.jit.trace(module, x)
            own = storages.of_script(module)
    assert [storages.address(y) in own for y in module(x)] == [False, True, True, True, True]


def test_a_file_is_loaded_once_for_each_device_while_it_may_be_shared(tmp_path):
    file = tmp_path / "model.pt"
    file.write_text("weights")
    first = load_once(file, "gpu 0", Base, lambda _: True)
    assert load_once(file, "gpu 0", Base, lambda _: True) is first
    assert load_once(file, "gpu 1", Base, lambda _: True) is not first
    assert load_once(file, "gpu 0", Base, lambda _: False) is not first


def test_a_file_is_loaded_again_once_the_weights_beside_it_change(tmp_path):
    file, weights = tmp_path / "net.py", tmp_path / "net.pt"
    file.write_text("code")
    weights.write_text("old")
    first = load_once(file, "gpu 0", Base, lambda _: True)
    weights.write_text("newer")
    assert load_once(file, "gpu 0", Base, lambda _: True) is not first
