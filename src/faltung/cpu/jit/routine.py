"""Routines: Python functions that emit a native function, compiled once for each set of constants.

One rule tells a routine's constants from its run-time arguments. Tuples, named ones too, are looked into. Every
int, `SymInt`, `Value` and `Pointer` found that way is passed at run time. All else (None, bools, strings, types, enums,
`Known` ints, and frozen dataclasses whatever they hold) is a constant, and must have a `repr` that tells it apart.
"""

import hashlib
import linecache
import marshal
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, Generic, ParamSpec

from faltung.core.cache import cached_property
from faltung.core.dtypes import BY_NAME
from faltung.core.symbolic import SymInt
from faltung.cpu.jit import compiler
from faltung.cpu.jit.assembly import POINTER, VOID, FunctionWriter
from faltung.cpu.jit.kernel import Kernel
from faltung.cpu.jit.values import Pointer, Value, ir_type
from faltung.cpu.target import Target, current_target

P = ParamSpec("P")

# A form names its types, since the `repr` of a NumPy type takes 10 µs and a form can have hundreds.
_NAMES = {dtype: name for name, dtype in BY_NAME.items()}
_INDEX = "value", "int64", 1


class Known(int):
    """An int that is compiled in, where a plain one would be a run-time argument."""


def known_if_one(number: int) -> int:
    """Return a count or a step, compiled in if it is 1, which spares a loop or a division."""
    return Known(1) if number == 1 else number


def flatten(tree: object, leaves: list[Any]) -> Hashable:
    """Move the run-time arguments to `leaves`, and return the form that is left."""
    if type(tree) is int or type(tree) is SymInt:
        leaves.append(tree)
        return _INDEX
    if isinstance(tree, tuple):
        return type(tree), *[flatten(branch, leaves) for branch in tree]
    if isinstance(tree, Value):
        leaves.append(tree)
        return "value", _NAMES[tree.dtype], tree.lanes
    if isinstance(tree, Pointer):
        leaves.append(tree)
        return "pointer", _NAMES[tree.dtype]
    return tree


def unflatten(form: Any, leaf: Callable[..., Any]) -> Any:
    """Rebuild a tree, with `leaf(Value, dtype, lanes)` or `leaf(Pointer, dtype)` for each run-time argument in turn."""
    if not isinstance(form, tuple):
        return form
    if isinstance(form[0], str):
        return leaf(Value if form[0] == "value" else Pointer, BY_NAME[form[1]], *form[2:])
    return tuple.__new__(form[0], [unflatten(branch, leaf) for branch in form[1:]])


def _leaf_types(form: Any) -> list[str]:
    types: list[str] = []
    unflatten(form, lambda kind, *element: types.append(POINTER if kind is Pointer else ir_type(*element)))
    return types


class Routine(Generic[P]):
    """A native function, given as the Python function that emits it. Calling it from a kernel emits a call."""

    def __init__(self, emit: Callable[Concatenate[Kernel, P], None]) -> None:
        self.emit: Callable[..., None] = emit
        self.name = emit.__name__
        self.__doc__ = emit.__doc__

    def __repr__(self) -> str:
        return self._identity

    @cached_property
    def _identity(self) -> str:
        """The disk cache's key covers the source of `faltung.cpu`; a routine from elsewhere adds its own."""
        name, code = f"{self.emit.__module__}.{self.name}", self.emit.__code__
        if name.startswith("faltung.cpu."):
            return name
        source = "".join(linecache.getlines(code.co_filename)).encode() or marshal.dumps(code)
        return f"{name}.{hashlib.sha256(source).hexdigest()}"

    def __call__(self, k: Kernel, /, *arguments: P.args, **keywords: P.kwargs) -> None:
        leaves: list[Any] = []
        code = self.code(flatten((arguments, tuple(keywords.items())), leaves), k.target)
        k.callees[code.symbol] = code
        values = [(k.index(leaf) if type(leaf) is int else leaf).ir for leaf in leaves]
        k.builder.call(code.symbol, VOID, *values)

    def compile(self, *arguments: Any) -> compiler.Code:
        """Return the C function that takes the run-time arguments among these examples, in order."""
        return self.code(flatten((arguments, ()), []), current_target())

    def code(self, form: Hashable, target: Target) -> compiler.Code:
        def build(symbol: str) -> Kernel:
            k = Kernel(FunctionWriter(symbol, _leaf_types(form)), target)
            parameters = iter(k.builder.parameters)
            arguments, keywords = unflatten(form, lambda kind, *element: kind(k, next(parameters), *element))
            self.emit(k, *arguments, **dict(keywords))
            return k

        return compiler.obtain(self.name, (self, form), target, build)


routine = Routine
