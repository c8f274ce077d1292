"""Models with ONNX Runtime's own operators: written out, and as its optimiser saves them."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from support.onnx_models import branching, normal, parse

f32, i32 = np.float32, np.int32


def codes(*shape):
    return (normal(*shape) * 30).astype(np.int8)


CONSTANTS = {
    "m": normal(8, 8),
    "v": normal(8),
    "qkv": normal(8, 24) / 3,
    "b24": normal(24),
    "q": codes(8, 8),
    "q24": codes(8, 24),
    "scale": f32(0.01),
    "scales": np.abs(normal(8)),
    "zero": np.int8(3),
    "ends": i32([3, 5]),
    "bounds": i32([4, 5, 1, 0]),
    "mask": i32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]]),
    "bias": normal(1, 2, 5, 5),
    "past": normal(2, 2, 2, 3, 4),
    "cache": normal(2, 2, 3, 4),
    "gates": codes(1, 8, 32),
    "scale1": f32([0.01]),
    "zero1": np.int8([0]),
}
BYTES = "a, s, z = DynamicQuantizeLinear(x) "
CONTRIB = [
    "y = QuickGelu(x)",
    "y = BiasGelu(x, v)",
    "y = FastGelu(x, v)",
    "y = FusedMatMul <transB = 1, alpha = 0.5> (x, x)",
    "y = FusedMatMul <transA = 1, transBatchA = 1, transBatchB = 1> (x, x)",
    'f = Flatten <axis = 2> (x) y = FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3> (f, m, v)',
    "a, , , b = SkipLayerNormalization(x, x, v, scales, v) y = Add(a, b)",
    "y = SkipSimplifiedLayerNormalization(x, x, v)",
    "a, n = EmbedLayerNormalization(mask, mask, m, m, m, v, v, mask) y = Attention <num_heads = 2> (a, qkv, b24, n)",
    "y = Attention <num_heads = 2, scale = 0.3> (x, qkv, b24, bounds)",
    "y = Attention <num_heads = 2, unidirectional = 1> (x, qkv, b24, mask, , bias)",
    "a, p = Attention <num_heads = 2, unidirectional = 1> (x, qkv, b24, , past) s = ReduceMean(p) y = Add(a, s)",
    "y = MultiHeadAttention <num_heads = 2> (x, x, x, b24, ends)",
    "y, k, l = MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, x, x, , , , cache, cache)",
    "y = DynamicQuantizeMatMul(x, q, scales, zero, v)",
    BYTES + "y = MatMulIntegerToFloat(a, q, s, scale, z, zero, v)",
    BYTES + "y = QAttention <num_heads = 2> (a, q24, b24, s, scale, ends, z, zero)",
    "y = DynamicQuantizeLSTM <hidden_size = 8> (x, gates, gates, , , , , , scale1, zero1, scale1, zero1)",
]


def contrib_model(body):
    """Return a model of one of `CONTRIB`, and its feed."""
    model = parse(f"m (float[2, 5, 8] x) => (y) {{ {body} }}", **{k: v for k, v in CONSTANTS.items() if k in body})
    for node in model.graph.node:
        node.domain = "" if onnx.defs.has(node.op_type, 19) else "com.microsoft"
    return model, {"x": normal(2, 5, 8)}


def blockable_model(is_in_a_branch=False):
    """Return a model whose layers the optimiser puts in NCHWc, with padded channels, and its feed."""
    body = """
        a = Conv <pads = [1, 1, 1, 1]> (x, first)
        b = Relu(a)
        c = Conv <pads = [1, 1, 1, 1], group = 20> (b, depthwise)
        d = MaxPool <kernel_shape = [1, 1]> (c)
        p = GlobalAveragePool(d)
        e = Add(d, p)
        f = Conv(e, pointwise, bias)
        g = Add(f, b)
        u = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (g, , scales)
        m = Clip(u, low, high)
        t = Conv(m, pointwise)
        r = Transpose <perm = [0, 2, 3, 1]> (t)
    """
    body = branching("flag", body, "r = Neg(x)") if is_in_a_branch else body + "y = Identity(r)"
    text = f"m (float[1, 3, h, w] x, bool flag) => (y) {{ {body} }}"
    weights = {"first": normal(20, 3, 3, 3), "depthwise": normal(20, 1, 3, 3), "pointwise": normal(20, 20, 1, 1)}
    model = parse(text, bias=normal(20), scales=f32([1, 1, 2, 2]), low=f32(-9), high=f32(9), **weights)
    return model, {"x": normal(1, 3, 6, 7), "flag": np.array(True)}


def optimised(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath, options.log_severity_level = str(Path(folder, "optimised.onnx")), 4
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)
