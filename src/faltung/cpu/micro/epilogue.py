"""What happens to a finished sum on its way to the result, or to a sample on its way to a patch."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from faltung.core.chain import Chain, Ref, Step, Table
from faltung.core.dtypes import BFLOAT16, BYTES, FLOAT32, INT32, DType
from faltung.core.functions import is_plain_power
from faltung.cpu.jit import Pointer, Value, convert, join
from faltung.cpu.jit.convert import truncate_bounded
from faltung.cpu.jit.narrow import flushed_bfloat16, saturated, spread_table
from faltung.cpu.micro.functions import Parameter, evaluate
from faltung.cpu.runtime.memory import table


class Epilogue(NamedTuple):
    chain: Chain
    accumulator: DType
    """The chain's working type. Registers may be wider, so an integer sum first wraps to it."""
    bounded: bool = False
    """Whether its result is a float that is sure to fit 32 bits, on its way to an integer."""
    numbers: Pointer | None = None
    """A quantised chain's float32 numbers and tables. Every layer has other scales, so they are not compiled in."""
    flushes: bool = False
    """Whether it rounds to bfloat16 with the processor's instruction, which turns subnormal numbers into zero."""

    @staticmethod
    def to_bfloat16(chain: Chain) -> "Epilogue":
        return (Epilogue.of(chain, FLOAT32) or Epilogue(chain, FLOAT32))._replace(flushes=True)

    @staticmethod
    def of(chain: Chain, accumulator: DType) -> "Epilogue | None":
        if not chain.is_quantized:
            return Epilogue(chain, accumulator) if chain.steps else None
        words = bytearray()

        def stored(step: Step, position: int, value: Any) -> Any:
            is_code = is_plain_power(step) or (step.function, position, value) == ("quantize", 1, 1)
            if isinstance(value, Ref) or is_code or step.compute_type(FLOAT32) != FLOAT32:
                return value
            offset = len(words) // FLOAT32.itemsize
            words.extend(spread_table(value.entries) if isinstance(value, Table) else np.float32(value).tobytes())
            return Parameter(offset)

        steps = [
            replace(step, arguments=tuple(stored(step, *each) for each in enumerate(step.arguments)))
            for step in chain.steps
        ]
        numbers = table(np.frombuffer(bytes(words) or bytes(4), FLOAT32), FLOAT32)
        return Epilogue(Chain(chain.inputs, tuple(steps)), accumulator, numbers=numbers)


def finish(total: Value, epilogue: Epilogue | None, dtype: DType, operands: Sequence[Value] = ()) -> Value:
    """Apply the chain, and round to the result's type."""
    if not epilogue:
        return convert(total, dtype)
    with total.k.rounding_each_step() if epilogue.numbers else nullcontext():
        total = evaluate(epilogue.chain, [total, *operands], epilogue.accumulator, epilogue.numbers)
    if epilogue.flushes and dtype == BFLOAT16:
        return flushed_bfloat16(convert(total, FLOAT32))
    if epilogue.numbers and dtype in BYTES and total.dtype == INT32:
        return saturated(total, dtype)
    return convert(truncate_bounded(total) if epilogue.bounded else total, dtype)


def finish_together(blocks: Sequence[Sequence[Value]], epilogue: Epilogue | None, dtype: DType) -> list[Value]:
    """`finish` several totals as one wide vector, which hides a long chain's latency and fills vectors of bytes."""
    count, lanes = len(blocks[0]), blocks[0][0].lanes
    if 1 in (count, lanes):
        return [finish(total, epilogue, dtype, others) for total, *others in zip(*blocks, strict=True)]
    total, *others = map(join, blocks)
    whole = finish(total, epilogue, dtype, others)
    return [whole.shuffle(range(start, start + lanes)) for start in range(0, count * lanes, lanes)]
