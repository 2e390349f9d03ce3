"""The benchmark's torch models. Their weights are seeded, so nothing is downloaded."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.reduce = _convolution(inputs, width, 1)
        self.mix = _convolution(width, width, 3, stride)
        self.expand = _convolution(width, 4 * width, 1)
        is_same = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if is_same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.expand(self.mix(self.reduce(x).relu()).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    """By default ResNet-50. It takes pixels as bytes, which is what an image decoder gives."""

    def __init__(self, depths: Sequence[int] = (3, 4, 6, 3), width: int = 64) -> None:
        super().__init__()
        torch.manual_seed(0)
        layers: list[nn.Module] = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        channels = width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        self.features = nn.Sequential(*layers)
        # With random weights, a bias would drown what tells one image's answer from another's.
        self.classify = nn.Linear(channels, 1000, bias=False)

    def forward(self, X: torch.Tensor) -> torch.Tensor:
        return self.classify(self.features(X.float() / 127.5 - 1).mean((2, 3)))


class Spread(nn.Module):
    """Adds 1 and repeats each row, so that a small request makes a large tensor."""

    def __init__(self, copies: int) -> None:
        super().__init__()
        self.copies = copies

    def forward(self, X: torch.Tensor) -> torch.Tensor:
        return (X + 1).repeat(1, self.copies)


class AddOne(nn.Module):
    def forward(self, X: torch.Tensor) -> torch.Tensor:
        return X + 1


class Fold(Spread):
    """Adds 1 and undoes `Spread`. One wrong element in any copy changes the answer."""

    def forward(self, X: torch.Tensor) -> torch.Tensor:
        copies = X.view(X.size(0), self.copies, -1)
        return (copies.amin(1) + copies.amax(1)) / 2 + 1


def save(module: nn.Module, file: Path, device: str) -> torch.jit.ScriptModule:
    """Returns the model as the server will load it."""
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(module.eval()), file)
        return torch.jit.load(file, device)
