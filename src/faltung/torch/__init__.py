"""PyTorch's convolution functions and modules, and `compile` and `accelerate` for whole models.

The functions take the arguments of `torch.nn.functional`, and the modules are subclasses of `torch.nn`'s with the same
initialisation and `state_dict`. Results have PyTorch's memory format. Autocast, forward-mode derivatives and
`torch.func` work. `torch.compile` and `torch.export` record the operator `faltung::convolution` with no graph break,
and both ONNX exporters write plain convolutions.

They use our kernels on a GPU too. Complex, meta and sparse tensors, other devices and tensor subclasses go to PyTorch.
A shape error is both a `RuntimeError` and a `faltung.ShapeError`.
"""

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
