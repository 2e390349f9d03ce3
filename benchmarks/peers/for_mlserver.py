"""The model `add` on MLServer, which runs it in the server's own process."""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Add(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        y = NumpyCodec.decode_input(payload.inputs[0]) + 1
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("Y", y)])
