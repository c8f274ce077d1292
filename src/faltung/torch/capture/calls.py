"""What kind of call a function of PyTorch's is: its name, what it writes, and what it tells the Python."""

import inspect
from typing import Any

from torch import Tensor

from faltung.torch.capture.trace import leaves

FIXED_QUERIES = frozenset(
    {"dtype", "device", "layout", "ndim", "dim", "ndimension", "requires_grad", "grad_fn", "itemsize", "element_size"}
    | {"is_cpu", "is_cuda", "is_mps", "is_xpu", "is_meta", "is_nested", "is_sparse", "is_quantized", "is_mkldnn"}
    | {"is_floating_point", "is_complex", "get_device", "type", "result_type", "_set_grad_enabled", "is_signed"}
)
"""Their answers follow from the types and ranks of a trace's inputs."""
SIZE_QUERIES = frozenset({"shape", "size", "numel", "nelement", "len"})
LAYOUT_QUERIES = frozenset({"stride", "is_contiguous"})
VALUE_QUERIES = frozenset(
    {"item", "tolist", "bool", "int", "float", "index", "equal", "allclose", "is_nonzero", "contains"}
)
AUTOGRAD = frozenset({"backward", "grad", "retain_grad", "register_hook"})
"""They reach into autograd's graph, in which a region is a single node."""

_OPERATORS_IN_PLACE = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
) | {"__ilshift__", "__irshift__", "__setitem__", "__set__"}
_NORMS = {"batch_norm": "training", "instance_norm": "use_input_stats"}
_SIZED_BY_VALUES = frozenset({"nonzero", "argwhere", "unique", "unique_consecutive", "where", "arange", "range"})
_SIZED_BY_SHAPES = frozenset({"embedding", "masked_fill", "gather", "index_select", "to", "add", "sub", "mul", "div"})


def name_of(function: Any) -> str:
    """A function's name without the underscores of an operator or a write: `__iadd__` and `add_` are both `add`."""
    name = _full_name(function)
    if name in _OPERATORS_IN_PLACE and name.startswith("__i"):
        return name[3:-2]
    return name[2:-2] if name.startswith("__") else name.removesuffix("_")


def _full_name(function: Any) -> str:
    name = str(getattr(function, "__name__", function))
    if name == "__get__":
        descriptor = function.__self__
        return str(getattr(descriptor, "fget", descriptor).__name__)
    return name


def is_foreign(function: Any) -> bool:
    """Whether a function is not one of PyTorch's own, so that its name says nothing of what it does."""
    module = getattr(function, "__module__", None) or "torch"
    return module.partition(".")[0] != "torch" or module.startswith(("torch._ops", "torch.ops", "torch.distributed"))


def written(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands that a call may change in place."""
    name = _full_name(function)
    if is_foreign(function):
        targets: Any = args, kwargs
    elif name in _OPERATORS_IN_PLACE or (name.endswith("_") and not name.endswith("__")) or _is_in_place(name, kwargs):
        targets = args[:1] or list(kwargs.values())[:1]
    elif "batch_norm" in name or "instance_norm" in name:
        # Only the functions in Python name their arguments. The others may update any operand but the first.
        is_named = name in _NORMS and inspect.isfunction(function)
        targets = (args[1:], kwargs) if not is_named else _statistics(args, kwargs) if kwargs[_NORMS[name]] else ()
    elif name.startswith("embedding") and kwargs.get("max_norm") is not None:
        targets = args[1]
    else:
        targets = kwargs.get("out")
    return [leaf for leaf in leaves(targets) if isinstance(leaf, Tensor)]


def _is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("inplace")) and ("dropout" not in name or kwargs.get("training", True))


def _statistics(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")


def may_size_by_values(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the shape of a call's result may depend on the values in a tensor, as under a mask."""
    name, tensors = name_of(function), [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if is_foreign(function) or (name in _SIZED_BY_VALUES and bool(tensors) and (name, len(args)) != ("where", 3)):
        return True
    return name not in _SIZED_BY_SHAPES and not all(tensor.is_floating_point() for tensor in tensors)
