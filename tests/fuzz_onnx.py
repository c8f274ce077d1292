"""Open and run damaged ONNX models, under a cap on memory and time. Each must give a clear error or the right result.

    python tests/fuzz_onnx.py --models 20000 --seed 1
    python tests/fuzz_onnx.py --models 1 --seed 1 --first 1234    # repeats one
    python tests/fuzz_onnx.py --models 20000 --nodes              # single nodes of any type and shape, undamaged

ONNX Runtime is the oracle, and the reference evaluator has the last word where the two disagree.
"""

import argparse
import collections
import copy
import faulthandler
import multiprocessing
import random
import resource
import sys
import traceback
import warnings

import numpy as np
import onnx

import faltung
from faltung.onnx import InferenceSession
from support.onnx_contrib import CONTRIB, blockable_model, contrib_model, optimised
from support.onnx_models import RandomGraph, assert_same, by_reference, by_runtime, normal, parse
from support.onnx_nodes import check_node

_MEMORY_BYTES, _SECONDS = 6 << 30, 30
_NUMBERS = (-(2**63), -(2**31), -2, -1, 0, 0, 1, 1, 2, 3, 5, 64, 2**16, 2**31, 2**40, 2**63 - 1)
_QUANTIZED = """model (float[1, 4, 6, 6] x) => (float[1, 4, 6, 6] y) {
    q = QuantizeLinear(x, scale, zero)
    real = DequantizeLinear(q, scale, zero)
    weight = DequantizeLinear <axis = 0> (w, scales)
    sums = Conv <pads = [1, 1, 1, 1], strides = [1, 1], group = 1> (real, weight)
    p = MaxPool <kernel_shape = [1, 1]> (q)
    whole = ConvInteger <pads = [1, 1, 1, 1]> (p, w, zero)
    cast = Cast <to = 1> (whole)
    y = Add(sums, cast)
}"""


def originals():
    graphs = [RandomGraph(seed, 3) for seed in range(24)]
    numbers = {"scale": np.float32(1 / 16), "zero": np.uint8(99), "scales": np.float32([1, 2, 4, 8]) / 64}
    quantized = parse(_QUANTIZED, w=(normal(4, 4, 3, 3) * 9).astype(np.int8), **numbers), {"x": normal(1, 4, 6, 6)}
    plain, feed = blockable_model()
    own = [*map(contrib_model, CONTRIB), *[(optimised(plain), feed)] * 4]
    return [*((graph.model, graph.feed()) for graph in graphs), *[quantized] * 4, *own]


def _messages(message):
    yield message
    for field, value in message.ListFields():
        for each in (value if field.is_repeated else [value]) if field.message_type else ():
            yield from _messages(each)


def _other(source, field, words):
    if field.type == field.TYPE_BYTES:
        return source.choice([b"", b"\xff" * 8, b"linear", b"edge", b"SAME_LOWER", source.randbytes(16)])
    if field.type == field.TYPE_STRING:
        return source.choice(words)
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return source.choice([0.0, -1.0, 0.5, 1e30, float("inf"), float("nan")])
    return source.randrange(24) if field.type in (field.TYPE_ENUM, field.TYPE_INT32) else source.choice(_NUMBERS)


def _change_a_field(source, model):
    messages = [each for each in _messages(model) if each.ListFields()]
    words = [
        "",
        "Pad",
        "Resize",
        "Gemm",
        "Split",
        *(word for node in model.graph.node for word in (node.op_type, *node.input)),
    ]
    message = source.choice(messages)
    field, value = source.choice(message.ListFields())
    if field.name == "raw_data" and message.data_type == onnx.TensorProto.INT64 and len(value) >= 8:
        numbers = np.frombuffer(value, np.int64).copy()
        numbers[source.randrange(len(numbers))] = source.choice(_NUMBERS)
        message.raw_data = numbers.tobytes()
    elif field.is_repeated:
        at, action = source.randrange(len(value)), source.randrange(4)
        if action == 0:
            del value[at]
        elif action == 1 or field.message_type:
            value.insert(source.randrange(len(value)), value[at])
        else:
            value[at] = _other(source, field, words)
    elif field.message_type or source.random() < 0.15:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, _other(source, field, words))


def mutated(source, original):
    model = onnx.ModelProto()
    model.CopyFrom(original)
    if source.random() < 0.25:
        data = bytearray(model.SerializeToString())
        for _ in range(source.choice([1, 1, 2, 8])):
            data[source.randrange(min(len(data), source.choice([400, len(data)])))] = source.randrange(256)
        return bytes(data[: source.randrange(len(data))] if source.random() < 0.1 else data)
    for _ in range(source.choice([1, 1, 2, 3])):
        try:
            _change_a_field(source, model)
        except ValueError:  # The field has no such value.
            continue
    return model.SerializeToString()


def _nudged(model, feed):
    """The model and the feed with all floats but the smallest tensors, which may be scales, off by a few roundings."""

    def nudge(x):
        return x * np.float32(1 + 2e-6) if x.dtype == np.float32 and x.size > 8 else x

    model = copy.deepcopy(model)
    for each in model.graph.initializer:
        each.CopyFrom(onnx.numpy_helper.from_array(nudge(onnx.numpy_helper.to_array(each)), each.name))
    return model, {name: nudge(x) for name, x in feed.items()}


def verdict(data, feed, stage):
    stage.value = b"ours"
    try:
        results = InferenceSession(data, algorithm="exact").run(None, feed)
    except faltung.FaltungError:
        return "refused"
    except MemoryError:
        return "needs more than the cap"
    stage.value, model, doubt = b"oracle", onnx.ModelProto.FromString(data), None
    # The reference evaluator gives Softmax its meaning of opset 13 in earlier ones too.
    is_recent = all(each.version >= 13 for each in model.opset_import)
    for oracle in (by_runtime, by_reference)[: 1 + is_recent]:
        try:
            expected = oracle(model, feed)
        except Exception:
            continue
        arrays = *expected, *map(onnx.numpy_helper.to_array, model.graph.initializer)
        if not all(np.abs(each).max(initial=0) < 1e15 for each in arrays if each.dtype.kind == "f"):
            return "overflows"
        try:
            assert_same(results, expected, 1e-3)
            return "right"
        except AssertionError as error:
            doubt = error
        try:
            assert_same(oracle(*_nudged(model, feed)), expected, 1e-3)
        except AssertionError:
            return "magnifies rounding"
    if doubt:
        raise doubt
    return "only ours runs it"


def work(arguments, number, stage, reports):
    """From `number` on, which it counts up."""
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES,) * 2)
    faltung.set_num_threads(1)
    warnings.simplefilter("ignore")
    models = originals()
    while number.value < arguments.first + arguments.models:
        faulthandler.dump_traceback_later(_SECONDS, exit=True)
        source = random.Random(f"{arguments.seed}/{number.value}")
        model, feed = source.choice(models)
        try:
            if arguments.nodes:
                stage.value = b"ours"
                reports.send("right" if check_node([arguments.seed, number.value]) else "ONNX Runtime refuses it")
            else:
                reports.send(verdict(mutated(source, model), feed, stage))
        except Exception:
            print(f"FAILED --first {number.value}\n{traceback.format_exc(-3)[-900:]}", flush=True)
            reports.send("failed")
        number.value += 1
    faulthandler.cancel_dump_traceback_later()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--nodes", action="store_true")
    arguments, counts = parser.parse_args(), collections.Counter()
    number, stage = multiprocessing.RawValue("q", arguments.first), multiprocessing.RawArray("c", 16)
    while number.value < arguments.first + arguments.models:
        ours, theirs = multiprocessing.Pipe(False)
        child = multiprocessing.Process(target=work, args=(arguments, number, stage, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            while True:
                counts[ours.recv()] += 1
        except EOFError:
            child.join()
        if child.exitcode:
            outcome = "failed" if stage.value == b"ours" else "the oracle crashes"
            print(f"{outcome.upper()}: status {child.exitcode} at --first {number.value}", flush=True)
            counts[outcome] += 1
            number.value += 1
    print(dict(counts))
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
