"""The native interpreter of a template's tape, which sizes a program in microseconds."""

from faltung.core.dtypes import FLOAT64, INT64
from faltung.core.symbolic import Index, SymOp
from faltung.cpu.jit import Kernel, Pointer, Value, convert, maximum, minimum, routine, where
from faltung.cpu.runtime.records import FAILED, LIMIT, SCALE


def _floor_divide(a: Value, b: Value) -> Index:
    quotient = a // b
    return where((quotient * b != a) & ((a ^ b) < 0), quotient - 1, quotient)


@routine
def replay(k: Kernel, tape: Pointer, length: Index, words: Pointer) -> None:
    """Fill in the words that follow the sizes.

    An entry of the tape is an operation, the place of its result, and those of its operands.
    """
    at = k.variable(0)
    for again in k.loop():
        entry, failed = tape + at.value, k.variable(False)
        op, target, a = entry[0], words + entry[1], words[entry[2]]
        at.value += 4
        for scales in k.cases(op == SCALE, True):
            if scales == 0:
                for number in k.range(entry[3]):
                    target[number] += a * entry[4 + number]
                at.value += entry[3]
                continue
            b = words[entry[3]]
            for case in map(SymOp, k.cases(*(op == each.value for each in list(SymOp)[:-1]), True)):
                match case:
                    case SymOp.ADD | SymOp.SUBTRACT:
                        target[0] = total = a + b if case is SymOp.ADD else a - b
                        failed.value = abs(total) >= LIMIT
                    case SymOp.MULTIPLY:
                        target[0] = a * b
                        failed.value = abs(convert(a, FLOAT64) * convert(b, FLOAT64)) >= float(LIMIT)
                    case SymOp.DIVIDE:
                        target[0], failed.value = _floor_divide(a, where(b == 0, 1, b)), b == 0
                    case SymOp.MINIMUM | SymOp.MAXIMUM:
                        target[0] = minimum(a, b) if case is SymOp.MINIMUM else maximum(a, b)
                    case SymOp.LESS | SymOp.EQUAL:
                        target[0] = convert(a < b if case is SymOp.LESS else a == b, INT64)
                    case SymOp.GUARD:
                        failed.value = a != b
        words[FAILED] = convert(failed.value, INT64)
        again.value = ~failed.value & (at.value < length)
