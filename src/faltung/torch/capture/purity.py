"""Which functions in C touch nothing but their arguments."""

from types import ModuleType
from typing import Any

# Of these modules, all functions and all methods of their types, but for the names below.
_PURE_MODULES = frozenset(
    {"builtins", "math", "cmath", "_operator", "operator", "itertools", "_functools", "functools", "numpy"}
    | {"collections", "_collections", "_abc", "re", "_sre", "_contextvars", "_bisect", "_weakref", "_string"}
)
_IMPURE_NAMES = frozenset(
    {"print", "input", "open", "exec", "eval", "breakpoint", "globals", "__import__", "__build_class__"}
    | {"tofile", "dump", "fromfile"}
)
_PURE_FUNCTIONS = frozenset({"sys.intern", "sys.getrecursionlimit", "_thread.__enter__", "_thread.__exit__"})


def module_of(function: Any) -> str:
    """Where a function in C is defined, or for a method its class."""
    owner = function.__self__
    if function.__module__ or owner is None:
        return str(function.__module__ or "builtins")
    if isinstance(owner, ModuleType):
        return owner.__name__
    if type(owner).__name__ == "PyCapsule":
        return "an extension"
    classes = (*owner.__mro__, *type(owner).__mro__) if issubclass(type(owner), type) else type(owner).__mro__
    methods = ((each, vars(each).get(function.__name__)) for each in classes)
    defining = (each for each, method in methods if method is not None and not hasattr(method, "__code__"))
    return next(defining, type(owner)).__module__


def is_pure(module: str, name: str) -> bool:
    if f"{module}.{name}" in _PURE_FUNCTIONS:
        return True
    return module.partition(".")[0] in _PURE_MODULES and name not in _IMPURE_NAMES and "random" not in module
