"""Write one small file of each kind into a folder, with whichever release is imported: python write.py format-N.

Each holds the object, an input, and the result. Files that a release wrote are never written again.
"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import faltung
import faltung.torch


def network():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)
    return nn.Sequential(*layers, nn.ConvTranspose2d(3, 1, 2)).eval()


def objects():
    x, w = torch.randn(1, 2, 8, 8), torch.randn(2, 2, 3, 3)
    yield (
        "conv",
        faltung.Conv(w.numpy(), [1.0, 2.0], padding=[(1, 0), "same"], activation=("leaky_relu", 0.2)),
        x.numpy(),
    )
    yield "conv-transpose", faltung.ConvTranspose(w, stride=2, output_padding=1), x
    for name, layer in ("stream", faltung.Conv), ("transposed-stream", faltung.ConvTranspose):
        stream = layer(w.numpy(), stride=(2, 1), padding=1).stream()
        stream.push(x.numpy()[:, :, :5])
        yield name, stream, x.numpy()
    if hasattr(faltung, "QuantizedConv"):
        yield from later_objects(x.numpy(), w.numpy())
    yield "module", faltung.torch.Conv2d(2, 2, 3), x
    for name, options in {"accelerated": {}, "fused": {"fuse": True}, "frozen": {"freeze": True}}.items():
        yield name, faltung.torch.accelerate(network(), **options), x


def later_objects(x, w):
    import onnx

    from faltung.onnx import InferenceSession

    scales = {"x_scale": 0.1, "x_zero_point": 3, "weight_scale": [0.1, 0.2], "out_scale": 0.5, "out_zero_point": -7}
    yield "quantized", faltung.QuantizedConv((9 * w).astype("i1"), [5, -5], padding=1, **scales), (9 * x).astype("i1")
    text = '<ir_version: 9, opset_import: ["": 19]> m (float[1, 2, 8, 8] x) => (float[1, 2, 6, 6] y) {y = Conv(x, w)}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    yield "session", InferenceSession(model.SerializeToString()), {"x": x}


def answer(stored, x):
    return stored.run(None, x) if isinstance(x, dict) else getattr(stored, "push", stored)(x)


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    folder.mkdir()
    for name, stored, x in objects():
        copy = pickle.loads(pickle.dumps(stored))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((stored, x, answer(copy, x))))
    module, x = faltung.torch.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), torch.randn(1, 2, 8, 8)
    program = torch.export.export(module, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "exported.pt2")
    (folder / "exported.expected").write_bytes(pickle.dumps((x, module(x))))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
