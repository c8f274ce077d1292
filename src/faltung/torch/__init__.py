"""PyTorch's convolution functions and modules, and `compile` and `accelerate` for whole models."""

from faltung.torch.acceleration import accelerate, compile, restore
from faltung.torch.functional import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from faltung.torch.modules import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from faltung.torch.reporting import LayerReport, Report, report
from faltung.torch.streaming import stream

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "LayerReport",
    "Report",
    "accelerate",
    "compile",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "report",
    "restore",
    "stream",
]
