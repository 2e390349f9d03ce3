"""Sends a 16-bit WAV file a second at a time, and prints the text as it takes shape."""

import argparse
import uuid
import wave

import numpy as np

from inferlane_client import RemoteModel

RATE = 16_000


def read(path):
    """The samples as the model takes them: one channel at 16 kHz, from -1 to 1."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} must have 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        samples = frames.reshape(-1, file.getnchannels()).mean(axis=1) / 32768
        positions = np.arange(0, len(samples), file.getframerate() / RATE)
    return np.interp(positions, np.arange(len(samples)), samples).astype(np.float32)


def main(arguments):
    audio, sequence_id, settled = read(arguments.file), uuid.uuid4().hex, []
    with RemoteModel(f"grpc://{arguments.address}/whisper") as model, model.session() as session:
        for start in range(0, len(audio), RATE):
            flags = {"sequence_start": start == 0, "sequence_end": start + RATE >= len(audio)}
            piece = audio[np.newaxis, start : start + RATE]
            session.submit({"AUDIO": piece}, {"sequence_id": sequence_id, **flags})
            final, partial = (text.item().decode() for text in next(session))
            settled += final.split()
            print("final:" if flags["sequence_end"] else "partial:", *settled, *partial.split())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--address", default="localhost:8001")
main(parser.parse_args())
