"""facebook/wav2vec2-base-960h, with dynamic shapes. Needs transformers, soundfile and soxr.

opgraft export export/wav2vec2.py:make -o wav2vec2.onnx
python export/wav2vec2.py wav2vec2.onnx speech.wav
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import transformers
from numpy.typing import NDArray

import opgraft

NAME = "facebook/wav2vec2-base-960h"
SAMPLE_RATE = 16000
SHORTEST = 400  # samples under the first output frame


def _normalised(sound: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray((sound - sound.mean()) / np.sqrt(sound.var() + 1e-7), np.float32)[None]


def _syllables() -> NDArray[np.float32]:
    """Two seconds of made-up vowels, with silence between them."""
    time, sound = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE, []
    for pitch, formants in [
        (120, (730, 1090)),
        (140, (270, 2290)),
        (110, (570, 840)),
        (130, (530, 1840)),
    ]:
        harmonics = pitch * np.arange(1, 30)[:, None]
        strengths = sum(1 / (1 + ((harmonics - formant) / 90) ** 2) for formant in formants)
        vowel = (strengths * np.sin(2 * np.pi * harmonics * time * (1 - time / 4))).sum(axis=0)
        sound += [vowel * np.hanning(len(time)), np.zeros_like(time)]
    return _normalised(np.concatenate(sound))


def make() -> tuple[torch.nn.Module, Any, Any, Any]:
    model = transformers.Wav2Vec2ForCTC.from_pretrained(NAME)
    example = torch.randn(2, SAMPLE_RATE, generator=torch.Generator().manual_seed(0))
    # On speech, the last layer's attention scores pass 10,000, which noise does not show. With a
    # sample like it, an export in fp16 finds that this layer needs float32.
    checks = [{"input_values": torch.from_numpy(_syllables())}]
    return model, {"input_values": example}, {"input_values": {0: "batch", 1: "samples"}}, checks


def read_speech(path: Path) -> NDArray[np.float32]:
    """Return (1, samples) at 16 kHz, normalised as the model was trained."""
    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    speech = soxr.resample(channels.mean(axis=1), rate, SAMPLE_RATE)
    if len(speech) < SHORTEST:
        raise opgraft.ArgumentError(f"{path} is shorter than 25 ms; record more")
    return _normalised(speech)


def decode(logits: NDArray[Any]) -> str:
    return str(transformers.Wav2Vec2CTCTokenizer.from_pretrained(NAME).decode(logits[0].argmax(-1)))


def transcribe(model_path: Path, wav: Path) -> str:
    with opgraft.load(model_path) as model:
        return decode(model.run({"input_values": read_speech(wav)})["logits"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Transcribe a WAV file.")
    parser.add_argument("model", type=Path, help="the exported model, or its engine")
    parser.add_argument("wav", type=Path)
    arguments = parser.parse_args()
    try:
        print(transcribe(arguments.model, arguments.wav))
    except (opgraft.OpgraftError, soundfile.SoundFileError) as error:
        sys.exit(f"error: {error}")
