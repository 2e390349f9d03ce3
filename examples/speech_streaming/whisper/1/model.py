"""Transcribes speech while it arrives, by running Whisper again on all that is not yet settled."""

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import triton_python_backend_utils as pb_utils

CHECKPOINT = "openai/whisper-tiny"
RATE = 16_000
MAX_PIECE = 10 * RATE
# Whisper hears 30 s at most. Past this much, the audio up to its quietest late moment is settled.
MAX_UNSETTLED = 20 * RATE
SILENCE = 1e-3  # Whisper invents words for silence, so quieter audio is not shown to it


class TritonPythonModel:
    def initialize(self, args):
        on_gpu = args["model_instance_kind"] == "GPU"
        self.device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
        self.processor = WhisperProcessor.from_pretrained(CHECKPOINT)
        self.model = WhisperForConditionalGeneration.from_pretrained(CHECKPOINT).to(self.device)
        self.unsettled = {}  # each open sequence's audio

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def on_sequence_abort(self, sequence_id, reason):
        """The server calls this when a sequence ends without END."""
        self.unsettled.pop(sequence_id, None)
        pb_utils.Logger.log_info(f"a speaker left ({reason}), and {len(self.unsettled)} remain")

    def answer(self, request):
        [piece] = pb_utils.get_input_tensor_by_name(request, "AUDIO").as_numpy()
        sequence_id = request.correlation_id()
        is_last = request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END
        audio = self.unsettled.pop(sequence_id, piece[:0])
        is_valid = len(piece) <= MAX_PIECE and np.isfinite(piece).all()
        if is_valid:
            audio = np.concatenate([audio, piece])
        cut = len(audio) if is_last else find_pause(audio)
        if not is_last:
            self.unsettled[sequence_id] = audio[cut:]
        if not is_valid:
            message = f"AUDIO must have at most {MAX_PIECE} samples, all of them finite"
            error = pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        texts = {"FINAL": self.transcribe(audio[:cut]), "PARTIAL": self.transcribe(audio[cut:])}
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, np.array([[text]], object)) for name, text in texts.items()]
        )

    @torch.inference_mode()
    def transcribe(self, audio):
        if np.abs(audio).max(initial=0) < SILENCE:
            return ""
        features = self.processor(audio, sampling_rate=RATE, return_tensors="pt").input_features
        [tokens] = self.model.generate(features.to(self.device), language="en", max_new_tokens=160)
        return self.processor.decode(tokens, skip_special_tokens=True).strip()


def find_pause(audio):
    """Where to settle: nowhere yet, or in the quietest tenth of a second of the last five."""
    if len(audio) <= MAX_UNSETTLED:
        return 0
    tenths = audio[MAX_UNSETTLED - 5 * RATE : MAX_UNSETTLED].reshape(50, -1)
    return MAX_UNSETTLED - 5 * RATE + int((np.abs(tenths).mean(axis=1).argmin() + 0.5) * RATE / 10)
