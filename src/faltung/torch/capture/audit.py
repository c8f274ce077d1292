"""Watching Python run, through the interpreter's profiling hook, for anything that a trace would leave out."""

import cProfile
import dis
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import nn
from torch.overrides import handle_torch_function

from faltung.torch.capture.purity import is_pure, module_of
from faltung.torch.capture.snapshot import Snapshot
from faltung.torch.capture.trace import Untraceable

_COMPUTED_NAMES = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars", "dir"})
# These tell of a tensor's type or of the tracer, or switch what the recorder checks at every call.
_HARMLESS_IN_TORCH = frozenset(
    {"_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic", "_log_api_usage_once"}
    | {"set_autocast_enabled", "set_autocast_dtype", "set_autocast_cache_enabled", "clear_autocast_cache"}
    | {"autocast_increment_nesting", "autocast_decrement_nesting", "is_autocast_enabled", "get_autocast_dtype"}
    | {"_is_autocast_available", "_len_torch_function_stack", "_get_function_stack_at", "numel"}
)
_QUESTIONS = "is_", "_is_", "get_", "_get_", "_len_", "_are_"
_OWN_PACKAGE = "faltung.torch"
# By this a function of PyTorch's that is written in Python reaches the recorder.
_HAND_OVER = handle_torch_function.__code__
# Under a function mode it leaves padded positions as they come out, and otherwise it zeroes them.
_ENCODER = nn.TransformerEncoder.forward.__code__


@contextmanager
def profiling(hook: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """A profiler that is running on this thread pauses meanwhile."""
    previous: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if isinstance(previous, cProfile.Profile):
            previous.enable()


@contextmanager
def collector_paused() -> Iterator[None]:
    """A collection runs finalizers and callbacks in the midst of any code, which an audit would blame for them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def may_catch(frame: FrameType | None, outermost: CodeType) -> bool:
    """Whether a frame, or one of its callers within `outermost`, handles exceptions. PyTorch's own pass them on."""
    while frame is not None and frame.f_code is not outermost:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "faltung") and _has_except_clause(frame.f_code):
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _has_except_clause(code: CodeType) -> bool:
    steps = [step.opname for step in dis.get_instructions(code)]
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in pairwise(steps)
    return is_bare or "CHECK_EXC_MATCH" in steps or "suppress" in code.co_names


def is_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_OWN_PACKAGE)


class Audit:
    """Grows a snapshot as functions start, and objects to a call into C that may do or read anything else."""

    def __init__(self, snapshot: Snapshot, refuse: Callable[[Untraceable], None]) -> None:
        self.snapshot, self._refuse = snapshot, refuse
        self.is_paused = True
        self.unseen: Any = None
        """A function of PyTorch's that has been called, and has not reached the recorder."""
        self._handing_over = 0
        self._questions: dict[Any, None] = {}
        self._revealed: set[tuple[int | str, ...]] = set()

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if frame.f_code is _HAND_OVER:
            self._handing_over += (event == "call") - (event == "return")
        if self.is_paused or self._handing_over or event == "return" or is_own(frame):
            return
        try:
            if event == "call":
                self._enter(frame)
            elif event == "c_call":
                self._check(frame, function)
            elif function is self.unseen:
                raise Untraceable(f"it calls {function.__name__}, which PyTorch does not show to a tracer")
        except Exception as error:  # Whatever goes wrong here must not reach the code that is running.
            self._refuse(Untraceable.of(error))

    def ask_questions(self) -> None:
        """Add to the snapshot the settings of PyTorch that the code has read. Its own switches are undone by now."""
        for question in self._questions:
            self.snapshot.queries.append((question, question()))

    def _enter(self, frame: FrameType) -> None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("faltung.", "torch._dynamo.eval_frame", "torch._higher_order_ops")):
            raise Untraceable(f"it calls {module}.{frame.f_code.co_name}")
        is_masked_encoder = frame.f_code is _ENCODER and frame.f_locals.get("src_key_padding_mask") is not None
        if is_masked_encoder and getattr(frame.f_locals["self"], "use_nested_tensor", False):
            raise Untraceable("TransformerEncoder skips padding with nested tensors")
        self.snapshot.enter(frame)
        if not (module.startswith("torch.") or {"__dict__", "attrgetter"}.isdisjoint(frame.f_code.co_names)):
            self._reveal(frame)

    def _reveal(self, frame: FrameType) -> None:
        near = (each for each in frame.f_locals.values() if type(each) is str or self.snapshot.has(each))
        key = tuple(each if type(each) is str else id(each) for each in near)
        if key not in self._revealed:
            self._revealed.add(key)
            self.snapshot.reveal(frame)

    def _check(self, frame: FrameType, function: Any) -> None:
        name, module = function.__name__, module_of(function)
        if module.partition(".")[0] == "torch":
            if name not in _HARMLESS_IN_TORCH and not self._is_question(function):
                self.unseen = function
        elif module == "builtins" and name in _COMPUTED_NAMES:
            self._reveal(frame)
        elif name == "warn" and str(frame.f_globals.get("__name__")).startswith("torch."):
            return  # That `F.upsample` is deprecated need not be said in every call.
        elif not is_pure(module, name):
            raise Untraceable(f"it calls {name if module == 'builtins' else f'{module}.{name}'}")

    def _is_question(self, function: Any) -> bool:
        is_free = function.__self__ is None or isinstance(function.__self__, ModuleType) or function.__module__
        if is_free and function.__name__.startswith(_QUESTIONS) and function not in self._questions:
            with suppress(TypeError):  # It needs arguments.
                function()
                self._questions[function] = None
        return bool(is_free) and function in self._questions
