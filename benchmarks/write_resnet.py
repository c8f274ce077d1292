"""Write ResNet-18 with random weights as an ONNX model, for `faltung bench`.

python benchmarks/write_resnet.py resnet-18.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

rng, nodes, weights = np.random.default_rng(0), [], []


def add(operator, *inputs, **attributes):
    nodes.append(helper.make_node(operator, inputs, [f"{operator.lower()}{len(nodes)}"], **attributes))
    return nodes[-1].output[0]


def weight(*shape):
    values = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    weights.append(numpy_helper.from_array(values.astype(np.float32), f"weight{len(weights)}"))
    return weights[-1].name


def conv(x, channels, filters, taps, stride):
    operands = weight(filters, channels, taps, taps), weight(filters)
    return add("Conv", x, *operands, strides=[stride] * 2, pads=[taps // 2] * 4)


def block(x, channels, filters):
    stride = filters // channels
    y = conv(add("Relu", conv(x, channels, filters, 3, stride)), filters, filters, 3, 1)
    return add("Relu", add("Add", y, x if stride == 1 else conv(x, channels, filters, 1, stride)))


def resnet():
    x = add("MaxPool", add("Relu", conv("image", 3, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for channels, filters in ((64, 64), (64, 128), (128, 256), (256, 512)):
        x = block(block(x, channels, filters), filters, filters)
    logits = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), weight(1000, 512), weight(1000), transB=1)
    inputs = [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, (1, 3, 224, 224))]
    outputs = [helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, (1, 1000))]
    graph = helper.make_graph(nodes, "resnet-18", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(resnet(), path)
