"""What happens to a finished sum on its way to the result, or to a sample on its way to a patch."""

from collections.abc import Sequence
from dataclasses import dataclass

from faltung.core.chain import Chain
from faltung.core.dtypes import DType
from faltung.cpu.jit import Value, convert
from faltung.cpu.jit.convert import truncate_bounded
from faltung.cpu.micro.functions import evaluate


@dataclass(frozen=True)
class Epilogue:
    chain: Chain
    accumulator: DType
    """The type that the chain computes in. Registers may be wider, so an integer sum first wraps to it."""
    bounded: bool = False
    """Whether its result is a float that is sure to fit 32 bits, on its way to an integer."""

    @staticmethod
    def of(chain: Chain, accumulator: DType) -> "Epilogue | None":
        return Epilogue(chain, accumulator) if chain.steps else None


def finish(total: Value, epilogue: Epilogue | None, dtype: DType, operands: Sequence[Value] = ()) -> Value:
    """Apply the chain, and round to the result's type."""
    if epilogue:
        total = evaluate(epilogue.chain, [convert(value, epilogue.accumulator) for value in (total, *operands)])
    return convert(truncate_bounded(total) if epilogue and epilogue.bounded else total, dtype)
