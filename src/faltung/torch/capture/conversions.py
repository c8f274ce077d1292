"""Letting `int(size)`, `float(size)` and `len(tensor)` give a traced number.

Python insists that these built-ins return plain numbers, which would pin a trace to one size. So for the length of a
rehearsal, the functions that call them get a copy of their code that calls a stand-in. On anything but a traced number
a stand-in is the built-in, so another thread can run that copy as well as the original.
"""

import builtins
import dis
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

from faltung.torch.status import tracing

_BUILTINS: dict[str, Callable[..., Any]] = {"int": int, "float": float, "len": len}
# The argument of LOAD_GLOBAL is twice the name's index, plus 1 if it is called. It has to stay within one byte.
_MOST_NAMES = 128 - len(_BUILTINS)


def _stand_in(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        observer = tracing.observer
        converted = observer.convert(builtin, *args) if observer and len(args) == 1 and not kwargs else None
        return builtin(*args, **kwargs) if converted is None else converted

    return convert


_STAND_INS = {f"__faltung_{name}__": _stand_in(builtin) for name, builtin in _BUILTINS.items()}


# Each by the `id` of the other, which the two together keep alive.
_copies: dict[int, CodeType] = {}
_originals: dict[int, CodeType] = {}


def original_code(code: CodeType) -> CodeType:
    """The code that a function has while no thread is rehearsing it."""
    return _originals.get(id(code), code)


def _redirected(code: CodeType) -> CodeType:
    """The code, with its calls of those built-ins going to the stand-ins."""
    if id(code) in _copies:
        return _copies[id(code)]
    constants = tuple(_redirected(each) if type(each) is CodeType else each for each in code.co_consts)
    bytecode, count = bytearray(code.co_code), len(code.co_names)
    if _BUILTINS.keys() & code.co_names and count <= _MOST_NAMES:
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL" and step.argval in _BUILTINS and step.arg and step.arg & 1:
                bytecode[step.offset + 1] = 2 * (count + list(_BUILTINS).index(step.argval)) + 1
    if bytecode == code.co_code and all(a is b for a, b in zip(constants, code.co_consts, strict=True)):
        return code
    copy = code.replace(co_code=bytes(bytecode), co_consts=constants, co_names=(*code.co_names, *_STAND_INS))
    copy = _copies.setdefault(id(code), copy)
    _originals[id(copy)] = code
    return copy


@contextmanager
def traced_conversions(functions: Iterable[FunctionType]) -> Iterator[None]:
    vars(builtins).update(_STAND_INS)
    plain = (each for each in functions if _BUILTINS.keys().isdisjoint(each.__globals__))
    own = (each for each in plain if not str(each.__globals__.get("__name__")).startswith("faltung."))
    codes = [(each, each.__code__, _redirected(each.__code__)) for each in own]
    codes = [(function, code, copy) for function, code, copy in codes if copy is not code]
    for function, _, copy in codes:
        function.__code__ = copy
    try:
        yield
    finally:
        for function, code, copy in codes:
            if function.__code__ is copy:
                function.__code__ = code
