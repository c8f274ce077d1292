"""What happens to a finished sum on its way to the result."""

from dataclasses import dataclass

from faltung.core.dtypes import DType
from faltung.core.problem import Activation, ConvProblem
from faltung.cpu.jit import Value, convert
from faltung.cpu.micro.activation import activate


@dataclass(frozen=True)
class Epilogue:
    activation: Activation
    accumulator: DType
    """Registers may be wider than this type, so an integer sum wraps to it before its sign is looked at."""

    @staticmethod
    def of(problem: ConvProblem) -> "Epilogue | None":
        return Epilogue(problem.activation, problem.accumulator) if problem.activation else None


def finish(total: Value, epilogue: Epilogue | None, dtype: DType) -> Value:
    """Activate, and round to the result's type."""
    if epilogue:
        total = activate(convert(total, epilogue.accumulator), epilogue.activation)
    return convert(total, dtype)
