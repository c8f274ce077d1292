"""What `accelerate` puts in a module's `forward` attribute. The class, its hooks and its state stay as they are."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import nn

from faltung.core.precision import Numerics
from faltung.ops.stored import Stored
from faltung.torch import internals
from faltung.torch.capture.cache import TraceCache
from faltung.torch.capture.description import FLOATS
from faltung.torch.status import tracing

_STOCK_MODULES = frozenset(
    [f"torch.nn.modules.{name}" for name in ("conv", "pooling", "upsampling")]
    + ["faltung.torch.modules", "faltung.torch.internals"]
)
_ATTRIBUTES = "forward", "__reduce_ex__", internals.REPLICATE


@dataclass(frozen=True)
class OverrideSettings:
    freeze: bool = False
    cuda: bool = False
    algorithm: str = "auto"
    precision: str = "float32"


class _Attached(Stored):
    """An object among a module's attributes. It refers to the module weakly, so that a model is freed at once.

    Its state lies in slots, since `functools.update_wrapper` copies a `__dict__` into the wrapper.
    """

    __slots__ = ("_module",)

    def __init__(self, module: Any) -> None:
        self._module: Callable[[], Any] = weakref.ref(module)

    @property
    def module(self) -> Any:
        return self._module()

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _Attached.__init__(self, state["module"])


class Override(_Attached):
    """A module's own `forward`, which passes for a bound method."""

    __slots__ = "_attributes", "settings"

    def __init__(self, module: Any, settings: OverrideSettings) -> None:
        self.settings, self._module = settings, weakref.ref(module, _bequest(weakref.ref(self), type(module)))
        self._attributes = vars(module)

    def install(self) -> None:
        module = self.module
        vars(module).update(zip(_ATTRIBUTES, (self, _Reducer(module), _Replicator(module)), strict=True))

    def forget(self) -> None:
        """Drop whatever refers to the module's attributes."""

    def original(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        return type(module).forward(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """The signature of the class's `forward`, from which libraries read the arguments that a model takes."""
        return inspect.signature(type(self.module).forward.__get__(self.module))

    @property
    def __self__(self) -> Any:
        return self.module

    @property
    def __func__(self) -> Any:
        """The override as a plain function, for a wrapper that unbinds `forward` and binds its own in its place."""

        @wraps(type(self.module).forward)
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            is_own = module is self.module
            return self(*args, **kwargs) if is_own else type(module).forward(module, *args, **kwargs)  # type: ignore[operator]

        return forward

    def __getattr__(self, name: str) -> Any:
        if name not in ("__code__", "__name__"):  # `torch.export` and profilers take `forward` for a function.
            raise AttributeError(f"an accelerated forward has no {name}; call faltung.torch.restore(model) first")
        return getattr(type(self.module).forward, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "settings": vars(self.settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["module"], OverrideSettings(**state["settings"]))
        self.install()


def _bequest(owner: Callable[[], Override | None], kind: type[nn.Module]) -> Callable[[object], None]:
    """Return a callback that moves a dying module's attributes to an heir, as `forward` may outlive the module."""

    def bequeath(_: object) -> None:
        if (override := owner()) is not None:
            heir = object.__new__(kind)
            vars(heir).update(item for item in override._attributes.items() if item[0] not in _ATTRIBUTES)
            override._module, override._attributes = lambda: heir, {}
            override.forget()

    return bequeath


class _Reducer(_Attached, kind="torch.Reducer"):
    """A module's `__reduce_ex__`, which gives a copy, even a shallow one, a `forward` of its own."""

    def __call__(self, protocol: int) -> Any:
        module = self.module
        reduced, override = type(module).__reduce_ex__(module, protocol), installed(module)  # type: ignore[call-arg]
        if override is None or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        state = {name: value for name, value in reduced[2].items() if name not in _ATTRIBUTES}
        blank = {"maker": reduced[:2], "kind": override.kind(), "settings": vars(override.settings)}
        return *_Blank.reduced(blank), state, *reduced[3:]


class _Blank(Stored, kind="torch.Blank"):
    """A module that has only its override so far."""

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Any:
        module = state["maker"][0](*state["maker"][1])
        Stored.named(state["kind"]).restored({"module": module, "settings": state["settings"]})
        return module


class _Replicator(_Attached, kind="torch.Replicator"):
    """Copies a module for `DataParallel`, so that the copy's `forward` does not read the original's weights."""

    def __call__(self) -> nn.Module:
        replica: nn.Module = getattr(type(self.module), internals.REPLICATE)(self.module)
        override = installed(replica)
        if override is not None:
            type(override)(replica, override.settings).install()
        return replica


def installed(module: nn.Module) -> Override | None:
    override = vars(module).get("forward")
    return override if isinstance(override, Override) else None


def uninstall(module: nn.Module) -> None:
    for name in _ATTRIBUTES:
        if isinstance(vars(module).get(name), _Attached):
            del vars(module)[name]


def is_stock(method: Any) -> bool:
    """Whether PyTorch or we wrote a method. A patch can take its place and name, but has globals of its own."""
    return getattr(method, "__globals__", {}).get("__name__") in _STOCK_MODULES


class Scope(Override, kind="torch.Scope"):
    """The `forward` of a module that runs as a trace, or else leaves that to the modules within it."""

    __slots__ = ("traces",)

    def __init__(self, module: Any, settings: OverrideSettings) -> None:
        super().__init__(module, settings)
        self.forget()

    def forget(self) -> None:
        numerics = Numerics(self.settings.algorithm, self.settings.precision)
        self.traces = TraceCache(_forward, _why_untraceable, self.settings.freeze, numerics)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or tracing.observer is not None:
            return self.original(*args, **kwargs)
        return self.traces(self.module, args, kwargs)


def _why_untraceable(module: nn.Module) -> str | None:
    weight = next((each for each in module.parameters() if not nn.parameter.is_lazy(each) and each.ndim > 1), None)
    if weight is not None and not (weight.is_cpu and weight.dtype in FLOATS):
        return f"graphs take float32, float16 and bfloat16 on the CPU, not {weight.dtype} on {weight.device}"
    return None


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)
