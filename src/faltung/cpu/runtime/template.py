"""A program's words as a function of the sizes: the planners' symbolic arithmetic, replayed natively."""

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.arrays import numpy_address
from faltung.core.dtypes import INT64
from faltung.core.symbolic import Index, ShapeEnv, SymArray, SymInt, SymOp
from faltung.cpu.runtime.native import replayer
from faltung.cpu.runtime.records import FAILED, FIRST_INPUT, LIMIT, SCALE


class Template:
    """A program's words, some of them symbolic. `add` appends them until `close`; then `fill` computes them."""

    def __init__(self, shape_env: ShapeEnv | None) -> None:
        self._shape_env = shape_env
        self._inputs = len(shape_env.inputs) if shape_env else 0
        self._words: list[int] = [0] * (FIRST_INPUT + self._inputs)
        self._sized: list[tuple[int, SymInt, Any]] = []
        """Where a size goes; or where a run starts, to which it adds its multiples of some constants."""

    def add(self, words: Sequence[Index] | SymArray) -> int:
        """Append words, and return the place of the first."""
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
        self.bytes = self._image.nbytes + self._tape.nbytes
        del self._words, self._sized, self._shape_env

    def __getstate__(self) -> tuple[int, builtins.bytes, builtins.bytes]:
        """Give bytes, which a saved plan's own checksum covers: the tape is replayed before its arrays are checked."""
        return self._inputs, self._image.tobytes(), self._tape.tobytes()

    def __setstate__(self, state: tuple[int, builtins.bytes, builtins.bytes]) -> None:
        self._inputs, self._image, self._tape = state[0], np.frombuffer(state[1], INT64), np.frombuffer(state[2], INT64)
        self.bytes = self._image.nbytes + self._tape.nbytes

    def _assemble(self, shape_env: ShapeEnv) -> list[int]:
        """Return the tape of the arithmetic that a guard or a word needs."""
        needed, kept = {size.number for _, size, _ in self._sized}, []
        for entry in reversed(shape_env.tape):
            if entry[3] is None or entry[3].number in needed:
                needed.update(operand.number for operand in entry[1:3] if type(operand) is SymInt)
                kept.append(entry)
        places: dict[Any, int] = {(number,): FIRST_INPUT + number for number in range(self._inputs)}

        def place(operand: Index) -> int:
            key = (operand.number,) if type(operand) is SymInt else operand
            if key not in places:
                places[key] = len(self._words)
                self._words.append(0 if type(operand) is SymInt else min(max(operand, -LIMIT), LIMIT))
            return places[key]

        tape: list[int] = []
        for op, a, b, result in reversed(kept):
            tape += op, FAILED if result is None else place(result), place(a), place(b)
        for start, size, factors in self._sized:
            if factors is None:
                tape += SymOp.ADD, start, place(size), place(0)
            else:
                tape += SCALE, start, place(size), len(factors), *factors.tolist()
        is_huge = any(type(key) is int and abs(key) > LIMIT for key in places)
        return [SymOp.GUARD, FAILED, place(0), place(1)] if is_huge else tape

    def fill(self, values: Sequence[int]) -> np.ndarray | None:
        """Return the words for these values of the symbolic inputs, or None if they fail a guard."""
        if not len(self._tape):
            return self._image
        words = self._image.copy()
        words[FIRST_INPUT : FIRST_INPUT + self._inputs] = values
        replayer()(numpy_address(self._tape), len(self._tape), numpy_address(words))
        return None if words[FAILED] else words
