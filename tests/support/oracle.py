"""PyTorch as a second opinion on a case: its own convolutions and its autograd, in float64."""

import numpy as np
import torch
from torch.nn import functional

from support import definition


def _forward(case, x, w):
    geometry = {name: value for name, value in case.options.items() if name not in ("groups", "padding_mode")}
    axes = definition.windows(case.transposed, case.x, case.w, **geometry)
    options = {"stride": [axis.stride for axis in axes], "dilation": [axis.dilation for axis in axes]}
    options["groups"], mode = case.options.get("groups", 1), case.options.get("padding_mode", "zeros")
    widths = [(axis.before, len(axis.sources("zeros")) - axis.before - axis.size) for axis in reversed(axes)]
    if not case.transposed:
        padded = functional.pad(x, [width for pair in widths for width in pair], mode.replace("zeros", "constant"))
        return getattr(functional, f"conv{len(axes)}d")(padded, w, **options)
    whole = getattr(functional, f"conv_transpose{len(axes)}d")(x, w, **options)
    for number, axis in enumerate(axes, 2):
        extended = functional.pad(whole.movedim(number, -1), (0, axis.before + axis.size))
        whole = extended[..., axis.before : axis.before + axis.size].movedim(-1, number)
    return whole


def has(case):
    return len(case.x) <= 5 and case.options.get("padding_mode") != "symmetric"


def sums(case):
    """The case's result without bias, residual and activation."""
    known = {role: torch.from_numpy(case.values[i].astype(np.float64)) for i, role in enumerate(case.roles[:2])}
    if case.roles[2] == "y":
        return _forward(case, known["x"], known["w"]).numpy()
    wanted = known[case.roles[2]] = torch.zeros(getattr(case, case.roles[2]), dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(_forward(case, known["x"], known["w"]), wanted, known["y"])[0].numpy()
