import io

import numpy as np
from PIL import Image, ImageOps

import triton_python_backend_utils as pb_utils

SIZE = 224
CROP = 0.95  # the share of the shorter side that the model was evaluated on
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def decode(data: bytes) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    half, x, y = min(image.size) * CROP / 2, image.width / 2, image.height / 2
    box = (x - half, y - half, x + half, y + half)
    pixels = np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box), np.float32)
    return ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        files = pb_utils.get_input_tensor_by_name(request, "JPEG").as_numpy()[:, 0]
        try:
            pixels = np.stack([decode(data) for data in files])
        except OSError as error:
            code = pb_utils.TritonError.INVALID_ARG
            failure = pb_utils.TritonError(f"cannot decode the image: {error}", code)
            return pb_utils.InferenceResponse(error=failure)
        return pb_utils.InferenceResponse([pb_utils.Tensor("PIXELS", pixels)])
