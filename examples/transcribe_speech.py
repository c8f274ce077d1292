"""Transcribe speech with a pretrained wav2vec 2.0, in plain PyTorch and after `accelerate(model, freeze=True)`.

    pip install transformers scipy
    python examples/transcribe_speech.py [speech.wav]

The first run downloads `facebook/wav2vec2-base-960h`. Without a path, the program espeak-ng speaks a sentence.
"""

import shutil
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

import faltung.torch

NAME, RATE = "facebook/wav2vec2-base-960h", 16_000
SENTENCE = "The little house by the river has been empty for many years."


def read(path):
    rate, samples = wavfile.read(path)
    return resample_poly(samples.reshape(len(samples), -1).mean(1), RATE, rate)


def speak(sentence):
    if not shutil.which("espeak-ng"):
        sys.exit("Give the path of a WAV file, or install espeak-ng.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, sentence], check=True)
        return read(path)


@torch.inference_mode()
def transcribe(label, model, processor, audio):
    batch = processor(audio, sampling_rate=RATE, return_tensors="pt").input_values
    (text,) = processor.batch_decode(model(batch).logits.argmax(-1))
    seconds = min(timeit.repeat(lambda: model(batch), number=1, repeat=3))
    print(f"{label:8} {seconds * 1e3:6.0f} ms  {text}")
    return text


if __name__ == "__main__":
    audio = read(sys.argv[1]) if sys.argv[1:] else speak(SENTENCE)
    model, processor = Wav2Vec2ForCTC.from_pretrained(NAME), Wav2Vec2Processor.from_pretrained(NAME)
    expected = transcribe("PyTorch", model, processor, audio)
    if transcribe("faltung", faltung.torch.accelerate(model, freeze=True), processor, audio) != expected:
        sys.exit("The transcripts differ.")
