"""Downloads timm's ResNet-18 and writes it, with its labels, into this repository."""

import argparse
import json
from pathlib import Path

import torch
from torch import nn

WEIGHTS = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # its config names the same 1000 ImageNet classes


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (residual + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """With timm's names for the weights, so that neither timm nor torchvision is needed."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
            for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(pixels)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained() -> ResNet18:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download(WEIGHTS, "model.safetensors")))
    return model.eval()


def labels() -> list[str]:
    from huggingface_hub import hf_hub_download

    by_index = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_text())["id2label"]
    return [by_index[str(index)] for index in range(1000)]


def save(model: nn.Module, folder: Path, file_format: str) -> None:
    folder.mkdir(exist_ok=True)
    for name in ("model.pt", "model.pt2"):
        (folder / name).unlink(missing_ok=True)
    if file_format == "torchscript":
        torch.jit.save(torch.jit.script(model), folder / "model.pt")
        return
    example = (torch.zeros(2, 3, 224, 224),)  # with one row, export would fix the batch size
    batch = {0: torch.export.Dim("batch", max=1024)}
    program = torch.export.export(model, example, dynamic_shapes=(batch,))
    torch.export.save(program, folder / "model.pt2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=("torchscript", "pt2"), default="torchscript")
    chosen, here = parser.parse_args().format, Path(__file__).parent
    save(pretrained(), here / "resnet" / "1", chosen)
    (here / "top_k" / "1" / "labels.txt").write_text("\n".join(labels()), encoding="utf-8")
