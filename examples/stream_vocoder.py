"""Stream a HiFi-GAN eight frames at a time, and compare that with one whole run.

    pip install ".[torch]" transformers
    python examples/stream_vocoder.py [microsoft/speecht5_hifigan]

Without the name of a model on the Hugging Face hub, its weights are random. Its input is a gliding tone.
"""

import sys
import time

import torch
from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

import faltung.torch

FRAMES, CHUNK, RATE = 256, 8, 16_000


def timed_parts(stream, spectrogram):
    start = time.perf_counter()
    for chunk in spectrogram.split(CHUNK, 1):
        yield stream.push(chunk), time.perf_counter() - start
    yield stream.flush(), time.perf_counter() - start


@torch.inference_mode()
def main():
    model = (
        SpeechT5HifiGan.from_pretrained(sys.argv[1]) if sys.argv[1:] else SpeechT5HifiGan(SpeechT5HifiGanConfig())
    ).eval()
    distance = torch.arange(80) - torch.linspace(10, 40, FRAMES)[:, None]
    spectrogram = (4 * torch.exp(-distance.square() / 4) - 4.5)[None]
    stream = faltung.torch.stream(model, spectrogram[:, :32], axis=1)
    faltung.torch.compile(model)
    for _ in range(3):  # The first round plans and compiles.
        parts = list(timed_parts(stream, spectrogram))
        start = time.perf_counter()
        whole = model(spectrogram)
        at_once = time.perf_counter() - start
    first = next(number for number, (audio, _) in enumerate(parts) if audio.numel())
    print(f"First audio after {(first + 1) * CHUNK} frames and {parts[first][1] * 1e3:.0f} ms.")
    print(
        f"{whole.numel() / RATE:.1f} s of audio: {parts[-1][1] * 1e3:.0f} ms in chunks, {at_once * 1e3:.0f} ms at once."
    )
    print(f"The samples differ by at most {(torch.cat([audio for audio, _ in parts], 1) - whole).abs().max():.0e}.")


if __name__ == "__main__":
    main()
