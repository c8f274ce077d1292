"""Classify a photo with a pretrained ResNet-50, in plain PyTorch and after `accelerate(model, freeze=True)`.

    pip install transformers scikit-image
    python examples/classify_photo.py [photo.jpg]

The first run downloads `microsoft/resnet-50`. Without a path, the photo is the cat that scikit-image ships.
"""

import sys
import timeit

import skimage
import torch
from torch.nn import functional
from transformers import ResNetForImageClassification

import faltung.torch

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def prepared(photo):
    """The central 224 by 224 pixels of the photo at 256 pixels on its shorter side, normalised as in training."""
    pixels = (torch.from_numpy(photo[..., :3]) / 255 - MEAN) / DEVIATION
    batch = pixels.permute(2, 0, 1)[None].contiguous()
    batch = functional.interpolate(batch, scale_factor=256 / min(photo.shape[:2]), mode="bicubic", antialias=True)
    top, left = ((size - 224) // 2 for size in batch.shape[2:])
    return batch[..., top : top + 224, left : left + 224].contiguous()


@torch.inference_mode()
def classify(label, model, batch):
    logits = model(batch).logits[0]
    seconds = min(timeit.repeat(lambda: model(batch), number=1, repeat=10))
    probability, index = logits.softmax(0).max(0)
    print(f"{label:8} {seconds * 1e3:6.1f} ms  {model.config.id2label[int(index)]} ({probability:.1%})")
    return logits


if __name__ == "__main__":
    batch = prepared(skimage.io.imread(sys.argv[1]) if sys.argv[1:] else skimage.data.chelsea())
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    expected = classify("PyTorch", model, batch)
    logits = classify("faltung", faltung.torch.accelerate(model, freeze=True), batch)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)
    print(f"The logits differ by at most {(logits - expected).abs().max():.0e}.")
