"""Train a small network to remove noise from pictures of blocks, in plain PyTorch and after `accelerate(model)`.

python examples/train_denoiser.py
"""

import copy
import time

import torch
from torch import nn

import faltung.torch

STEPS = 60


def network():
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.SiLU(),
        nn.AvgPool2d(2),
        nn.Conv2d(32, 32, 7, padding=3, groups=32),
        nn.Conv2d(32, 32, 1),
        nn.SiLU(),
        nn.ConvTranspose2d(32, 1, 4, stride=2, padding=1),
    )


def train(model):
    """Return the loss of each step, and the median seconds of one."""
    generator = torch.Generator().manual_seed(1)
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses, seconds = [], []
    for _ in range(STEPS):
        clean = torch.randn(8, 1, 8, 8, generator=generator).kron(torch.ones(8, 8))
        noisy = clean + 0.5 * torch.randn(clean.shape, generator=generator)
        start = time.perf_counter()
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(noisy), clean)
        loss.backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return torch.tensor(losses), torch.tensor(seconds).median()


if __name__ == "__main__":
    torch.manual_seed(0)
    plain = network()
    models = {"PyTorch": plain, "faltung": faltung.torch.accelerate(copy.deepcopy(plain))}
    curves = []
    for label, model in models.items():
        losses, seconds = train(model)
        curves.append(losses)
        print(f"{label:8} {seconds * 1e3:5.1f} ms a step  losses", *(f"{loss:.5f}" for loss in losses[:: STEPS // 6]))
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
