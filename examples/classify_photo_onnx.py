"""Classify a photo with a pretrained ResNet-50 as an ONNX model, in ONNX Runtime and in `faltung.onnx`.

    pip install ".[onnx,torch]" transformers scikit-image
    python examples/classify_photo_onnx.py [photo.jpg]

The first run downloads `microsoft/resnet-50`, which PyTorch exports. Without a path, the photo is the cat that
scikit-image ships.
"""

import io
import sys
import timeit
import warnings

import numpy as np
import onnxruntime
import skimage
import torch
from classify_photo import prepared
from transformers import ResNetForImageClassification

import faltung.onnx


def exported(model, batch):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (batch,), file, input_names=["pixels"], dynamo=False)
    return file.getvalue()


def classify(label, session, feed, names):
    (logits,) = session.run(None, feed)[0]
    seconds = min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=10))
    probability = 1 / np.exp(logits - logits.max()).sum()
    print(f"{label:13} {seconds * 1e3:6.1f} ms  {names[int(logits.argmax())]} ({probability:.1%})")
    return logits


if __name__ == "__main__":
    batch = prepared(skimage.io.imread(sys.argv[1]) if sys.argv[1:] else skimage.data.chelsea())
    network = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    model, feed, names = exported(network, batch), {"pixels": batch.numpy()}, network.config.id2label
    expected = classify("ONNX Runtime", onnxruntime.InferenceSession(model), feed, names)
    logits = classify("faltung", faltung.onnx.InferenceSession(model), feed, names)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    print(f"The logits differ by at most {np.abs(logits - expected).max():.0e}.")
