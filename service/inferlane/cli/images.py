"""Turns an image file into the pixels that a model's input describes."""

import io
import mimetypes
from pathlib import Path
from typing import Any

import numpy as np

from inferlane_client import TensorMetadata

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")


def is_image(path: Path, data: bytes) -> bool:
    kind = mimetypes.guess_type(path.name)[0] or ""
    return kind.startswith("image/") or data.startswith(_SIGNATURES)


def pixels(data: bytes, tensor: TensorMetadata) -> np.ndarray[Any, Any]:
    """Resized where the shape is fixed, and from 0 to 1 for floats. Raises ValueError."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ValueError("decoding an image needs Pillow: pip install pillow") from None
    shape = tensor.shape[-3:]
    if len(shape) < 2:
        raise ValueError(f"an image does not fit the shape {list(tensor.shape)}")
    if len(shape) == 2 or (len(tensor.shape) == 3 and shape[0] == -1 and shape[2] > 4):
        layout, channels, (height, width) = "HW", 1, shape[-2:]
    elif shape[0] in _MODES and shape[2] not in (1, 3):
        layout, (channels, height, width) = "CHW", shape
    else:
        layout, (height, width, channels) = "HWC", shape
    try:
        opened = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        image = opened.convert(_MODES.get(channels, "RGB"))
    except (OSError, Image.DecompressionBombError):
        raise ValueError("the file is not an image that Pillow can read") from None
    size = (image.width if width < 0 else width, image.height if height < 0 else height)
    array: np.ndarray[Any, Any] = np.asarray(image.resize(size))
    if layout != "HW":
        array = np.atleast_3d(array).transpose((2, 0, 1) if layout == "CHW" else (0, 1, 2))
    return array / 255 if tensor.datatype.startswith(("FP", "BF")) else array
