"""A program's words as a function of the sizes: a trace's arithmetic, replayed natively."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from faltung.core.arrays import Array, numpy_address
from faltung.core.dtypes import FLOAT64, INT64
from faltung.core.symbolic import Index, ShapeEnv, SymArray, SymInt, SymOp
from faltung.cpu.jit import Kernel, Pointer, Value, convert, maximum, minimum, routine, where
from faltung.cpu.runtime.memory import table

# Adds a multiple of some constants to a run of words. The constants follow it on the tape.
_SCALE = len(SymOp)
# Word 0 is set where the sizes fail a guard, or the arithmetic outgrows 64 bits. The inputs come next.
_FAILED, _INPUTS = 0, 1
_LIMIT = 2**62


def _floor_divide(a: Value, b: Value) -> Index:
    quotient = a // b
    return where((quotient * b != a) & ((a ^ b) < 0), quotient - 1, quotient)


@routine
def _replay(k: Kernel, tape: Pointer, length: Index, words: Pointer) -> None:
    """An entry of the tape is an operation, the place of its result, and those of its operands."""
    at = k.variable(0)
    for again in k.loop():
        entry, failed = tape + at.value, k.variable(False)
        op, target, a = entry[0], words + entry[1], words[entry[2]]
        at.value += 4
        for scales in k.cases(op == _SCALE, True):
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
                        failed.value = abs(total) >= _LIMIT
                    case SymOp.MULTIPLY:
                        target[0] = a * b
                        failed.value = abs(convert(a, FLOAT64) * convert(b, FLOAT64)) >= float(_LIMIT)
                    case SymOp.DIVIDE:
                        target[0], failed.value = _floor_divide(a, where(b == 0, 1, b)), b == 0
                    case SymOp.MINIMUM | SymOp.MAXIMUM:
                        target[0] = minimum(a, b) if case is SymOp.MINIMUM else maximum(a, b)
                    case SymOp.LESS | SymOp.EQUAL:
                        target[0] = convert(a < b if case is SymOp.LESS else a == b, INT64)
                    case SymOp.GUARD:
                        failed.value = a != b
        words[_FAILED] = convert(failed.value, INT64)
        again.value = ~failed.value & (at.value < length)


@cache
def replayer() -> Callable[[int, int, int], None]:
    return _replay.compile(table([]), 0, table([])).as_function(*[ctypes.c_int64] * 3)


class Template:
    """Words are added one run after another, and `close` ends that. Then `fill` makes them for any sizes."""

    def __init__(self, shape_env: ShapeEnv | None) -> None:
        self._shape_env = shape_env
        self._inputs = len(shape_env.inputs) if shape_env else 0
        self._words: list[int] = [0] * (_INPUTS + self._inputs)
        self._sized: list[tuple[int, SymInt, Any]] = []
        """Where a size goes; or where a run starts, to which it adds its multiples of some constants."""

    def add(self, words: Sequence[Index] | SymArray) -> int:
        """Return the place of the first."""
        start = len(self._words)
        if isinstance(words, SymArray):
            self._words += words.constant.ravel().tolist()
            self._sized += [(start, size, factors.ravel()) for size, factors in words.terms.values()]
            return start
        for place, word in enumerate(words, start):
            if type(word) is SymInt:
                self._sized.append((place, word, None))
        # Strides that overflow belong to axes of one element, or to samples in the padding: none is followed.
        self._words += [0 if type(word) is SymInt else (word + 2**63) % 2**64 - 2**63 for word in words]
        return start

    def close(self) -> None:
        tape = self._assemble(self._shape_env) if self._shape_env else []
        self._image, self._tape = np.array(self._words, INT64), np.array(tape, INT64)
        self._arguments = numpy_address(self._tape), len(tape)
        self.bytes = self._image.nbytes + self._tape.nbytes
        del self._words, self._sized, self._shape_env

    def _assemble(self, shape_env: ShapeEnv) -> list[int]:
        """Only the arithmetic that a guard or a word needs is kept."""
        needed, kept = {size.number for _, size, _ in self._sized}, []
        for entry in reversed(shape_env.tape):
            if entry[3] is None or entry[3].number in needed:
                needed.update(operand.number for operand in entry[1:3] if type(operand) is SymInt)
                kept.append(entry)
        places: dict[Any, int] = {(number,): _INPUTS + number for number in range(self._inputs)}

        def place(operand: Index) -> int:
            key = (operand.number,) if type(operand) is SymInt else operand
            if key not in places:
                places[key] = len(self._words)
                self._words.append(0 if type(operand) is SymInt else min(max(operand, -_LIMIT), _LIMIT))
            return places[key]

        tape: list[int] = []
        for op, a, b, result in reversed(kept):
            tape += op, _FAILED if result is None else place(result), place(a), place(b)
        for start, size, factors in self._sized:
            if factors is None:
                tape += SymOp.ADD, start, place(size), place(0)
            else:
                tape += _SCALE, start, place(size), len(factors), *factors.tolist()
        is_huge = any(type(key) is int and abs(key) > _LIMIT for key in places)
        return [SymOp.GUARD, _FAILED, place(0), place(1)] if is_huge else tape

    def fill(self, values: Sequence[int]) -> Array | None:
        """The words for these values of the trace's inputs, or None if it does not serve them."""
        if not self._arguments[1]:
            return self._image
        words = self._image.copy()
        words[_INPUTS : _INPUTS + self._inputs] = values
        replayer()(*self._arguments, numpy_address(words))
        return None if words[_FAILED] else words
