"""Other engines, set up to run a convolution layer or an ONNX model. Each is imported only when it races."""

import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from faltung.bench.case import Run
from faltung.bench.layer import Layer
from faltung.core.arrays import ArrayLike
from faltung.core.errors import FaltungError, UnsupportedError
from faltung.core.settings import get_num_threads

# The packages that each peer needs; two of them take the layer as an ONNX model.
PEERS = {"torch": ["torch"], "onnxruntime": ["onnxruntime", "onnx"], "openvino": ["openvino", "onnx"], "ncnn": ["ncnn"]}


def is_installed(peer: str) -> bool:
    return all(importlib.util.find_spec(package) for package in PEERS[peer])


def _import(name: str) -> Any:
    """Import an engine without the telemetry that ONNX Runtime and OpenVINO send by default."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    return importlib.import_module(name)


def pytorch(layer: Layer, wanted: str, x: ArrayLike, w: ArrayLike, y: ArrayLike) -> Run:
    """Computes the one of "x", "w" and "y" that is `wanted`, from tensors."""
    torch, options = _import("torch"), layer.options
    torch.set_num_threads(get_num_threads())
    geometry = [options["stride"], options["padding"], options["dilation"], layer.transposed]
    geometry += [options.get("output_padding", [0] * (x.ndim - 2)), layer.groups]
    if wanted == "y":
        return lambda: torch.convolution(x, w, None, *geometry)
    mask, backward = [wanted == "x", wanted == "w", False], torch.ops.aten.convolution_backward.default
    return lambda: backward(y, x, w, None, *geometry, mask)[wanted == "w"]


def _onnx_model(layer: Layer, w: ArrayLike) -> bytes:
    onnx, options = _import("onnx"), layer.options
    attributes = {"strides": options["stride"], "pads": 2 * options["padding"], "dilations": options["dilation"]}
    if layer.transposed:
        attributes["output_padding"] = options["output_padding"]
    operator = "ConvTranspose" if layer.transposed else "Conv"
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, ["x", "w"], ["y"], group=layer.groups, **attributes)],
        "layer",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, layer.input)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, layer.output)],
        [onnx.numpy_helper.from_array(w, "w")],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
    return bytes(model.SerializeToString())


def onnxruntime_session(model: str | bytes) -> Any:
    runtime = _import("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    options.log_severity_level = 3
    with blaming_onnxruntime():
        return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime_model(model: str | bytes, feed: dict[str, np.ndarray]) -> Run:
    return partial(onnxruntime_session(model).run, None, feed)


@contextmanager
def blaming_onnxruntime() -> Iterator[None]:
    try:
        yield
    except FaltungError:
        raise
    except Exception as error:  # Its errors share no other base.
        raise UnsupportedError(f"ONNX Runtime, which is the reference, fails: {error}") from error


def openvino_model(model: str | bytes, feed: dict[str, ArrayLike], rounds: bool = False) -> Run:
    """If it `rounds`, it has its default precision, which is bfloat16 on a processor that has that."""
    core = _import("openvino").Core()
    # Left alone it would pin threads that the other contenders share.
    options = {"ENABLE_CPU_PINNING": False, **({} if rounds else {"INFERENCE_PRECISION_HINT": "f32"})}
    engine = core.compile_model(core.read_model(model), "CPU", options | {"INFERENCE_NUM_THREADS": get_num_threads()})
    request = engine.create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def _as_model(engine: Callable[..., Run], layer: Layer, x: ArrayLike, w: ArrayLike) -> Run:
    run = engine(_onnx_model(layer, w), {"x": x})
    return lambda: run()[0]


def ncnn(layer: Layer, x: ArrayLike, w: ArrayLike) -> Run | None:
    """Set up ncnn, which has no batch axis, and races only on 2-D layers that are not transposed."""
    if x.ndim != 4 or layer.transposed:
        return None
    library, options = _import("ncnn"), layer.options
    parameters = {0: layer.out_channels, 6: w.size, 7: layer.groups}
    for number, pair in enumerate([w.shape[2:], options["dilation"], options["stride"], options["padding"]], 1):
        parameters[number + 10], parameters[number] = pair
    operator = "Convolution" if layer.groups == 1 else "ConvolutionDepthWise"
    lines = ["7767517", "2 2", "Input x 0 1 x", f"{operator} y 1 1 x y "]
    net = library.Net()
    net.opt.num_threads = get_num_threads()
    for option in ("use_vulkan_compute", "use_fp16_storage", "use_fp16_packed", "use_bf16_storage"):
        setattr(net.opt, option, False)
    with tempfile.TemporaryDirectory() as folder:
        graph, weights = Path(folder, "layer.param"), Path(folder, "layer.bin")
        graph.write_text("\n".join(lines) + " ".join(f"{key}={value}" for key, value in parameters.items()) + "\n")
        # A tag of zero announces float32.
        weights.write_bytes(bytes(4) + w.tobytes())
        net.load_param(str(graph))
        net.load_model(str(weights))
    images = [library.Mat(image).clone() for image in x]

    def convolve(image: Any) -> Any:
        extractor = net.create_extractor()
        extractor.input("x", image)
        return extractor.extract("y")[1]

    return lambda: list(map(convolve, images))


ENGINES: dict[str, Callable[[Layer, ArrayLike, ArrayLike], Run | None]] = {
    "onnxruntime": partial(_as_model, onnxruntime_model),
    "openvino": partial(_as_model, openvino_model),
    "ncnn": ncnn,
}
