"""Train a small U-Net to remove noise from scikit-image's photos, in plain PyTorch and after `compile(model)`.

    python examples/train_denoiser.py [--steps 600] [--plot losses.png]

It needs `scikit-image` and `matplotlib`. The clock includes all that is traced and compiled in the first steps.
"""

import argparse
import copy
import time

import torch
from matplotlib.figure import Figure
from skimage import data
from torch import nn

import faltung.torch

BATCH, SIDE, NOISE = 8, 64, 0.1


def unit(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(unit(3, 32), unit(32, 32))
        self.coarse = nn.Sequential(unit(32, 64, 2), unit(64, 64), unit(64, 32), nn.Upsample(scale_factor=2))
        self.noise = nn.Sequential(unit(64, 32), nn.Conv2d(32, 3, 3, padding=1))

    def forward(self, x):
        fine = self.fine(x)
        return x - NOISE * self.noise(torch.cat([fine, self.coarse(fine)], 1))


def as_tensor(photo):
    return torch.tensor(photo).permute(2, 0, 1).contiguous() / 255


def random_patch(photo):
    top, left = (int(torch.randint(size - SIDE, ())) for size in photo.shape[1:])
    return photo[:, top : top + SIDE, left : left + SIDE]


def train(model, photos, steps):
    """Return the seconds since the start, and the loss, after each step."""
    torch.manual_seed(1)
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-3)
    start, seconds, losses = time.perf_counter(), [], []
    for _ in range(steps):
        clean = torch.stack([random_patch(photos[item % len(photos)]) for item in range(BATCH)])
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(clean + NOISE * torch.randn(clean.shape)), clean)
        loss.backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return seconds, losses


def decibels(model, photo):
    """The peak signal-to-noise ratio on a photo that the model has not seen."""
    torch.manual_seed(2)
    with torch.no_grad():
        restored = model.eval()(photo[None] + NOISE * torch.randn(photo.shape))
    return -10 * (restored - photo).square().mean().log10()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--plot", default="losses.png")
    arguments = parser.parse_args()
    photos = [as_tensor(load()) for load in (data.astronaut, data.coffee, data.rocket, data.immunohistochemistry)]
    unseen = as_tensor(data.chelsea()[:288, :448])
    torch.manual_seed(0)
    plain, figure = Denoiser(), Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="seconds", ylabel="mean squared error", yscale="log")
    for label, model in {"PyTorch": plain, "faltung": faltung.torch.compile(copy.deepcopy(plain))}.items():
        seconds, losses = train(model, photos, arguments.steps)
        axes.plot(seconds, losses, label=label, linewidth=0.8)
        print(f"{label:8} {seconds[-1]:5.1f} s, last loss {losses[-1]:.5f}, {decibels(model, unseen):.1f} dB unseen")
    axes.legend()
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
