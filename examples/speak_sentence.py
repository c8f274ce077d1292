"""Speak a sentence with a Piper voice, in ONNX Runtime and in `faltung.onnx`, and write it to speech.wav.

    pip install ".[onnx]" huggingface_hub
    python examples/speak_sentence.py ["Your own sentence."]

The first run downloads a voice from `rhasspy/piper-voices`. Your own sentence needs the program espeak-ng.
"""

import json
import shutil
import subprocess
import sys
import timeit
import wave
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import faltung.onnx

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "The little house by the river has been empty for many years."
PHONEMES = "ðə lˈɪɾəl hˈaʊs baɪ ðə ɹˈɪvɚ hˈæzbiːn ˈɛmpti fɔːɹ mˈɛni jˈɪɹz."  # noqa: RUF001


def phonemes_of(sentence):
    if not shutil.which("espeak-ng"):
        sys.exit("Install espeak-ng, or leave the sentence out.")
    command = ["espeak-ng", "-q", "--ipa", "-v", "en-us", "--stdin"]
    clauses = subprocess.run(command, input=sentence, capture_output=True, encoding="utf-8", check=True).stdout
    return ", ".join(clause.strip() for clause in clauses.splitlines() if clause.strip()) + "."


def feed_of(phonemes, table, noise, duration_noise):
    """The voice takes a blank after each phoneme, and marks for the start and the end."""
    ids = [number for symbol in f"^{phonemes}" if symbol in table for number in table[symbol] + table["_"]] + table["$"]
    scales = np.array([noise, 1, duration_noise], np.float32)
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def speak(label, session, feed, rate):
    audio = session.run(None, feed)[0].ravel()
    seconds = min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=5))
    print(f"{label:13} {seconds * 1e3:6.0f} ms for {len(audio) / rate:.1f} s of speech")
    return audio


if __name__ == "__main__":
    phonemes = phonemes_of(sys.argv[1]) if sys.argv[1:] else PHONEMES
    path = hf_hub_download(REPOSITORY, VOICE)
    voice = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_bytes())
    table, rate, session = voice["phoneme_id_map"], voice["audio"]["sample_rate"], faltung.onnx.InferenceSession(path)

    # Without its noise, the voice says the same every time.
    steady = feed_of(phonemes, table, 0, 0)
    expected = speak("ONNX Runtime", onnxruntime.InferenceSession(path), steady, rate)
    audio = speak("faltung", session, steady, rate)
    np.testing.assert_allclose(audio, expected, rtol=0, atol=1e-3)
    print(f"The samples differ by at most {np.abs(audio - expected).max():.0e}.")

    (audio,) = session.run(
        None, feed_of(phonemes, table, voice["inference"]["noise_scale"], voice["inference"]["noise_w"])
    )
    with wave.open("speech.wav", "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((audio / np.abs(audio).max() * 32000).astype(np.int16).tobytes())
    print("Wrote speech.wav.")
