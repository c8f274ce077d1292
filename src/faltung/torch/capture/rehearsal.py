"""Finding how the numbers in a recording follow from sizes, so that its trace serves other sizes too.

The recording has shown that the Python has no side effect, so it may run once more. This time each call is answered
from the recording and computes nothing, and each size is an object that records its arithmetic. Wherever the Python
needs a plain number or branches, the trace gets a guard. If anything goes otherwise than recorded, the trace is pinned.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.torch.capture import hooks
from faltung.torch.capture.audit import Audit
from faltung.torch.capture.conversions import traced_conversions
from faltung.torch.capture.recording import Event, Observer, Recording
from faltung.torch.capture.snapshot import Binding, is_same
from faltung.torch.capture.trace import (
    Instance,
    Trace,
    TracedCall,
    TraceVariable,
    Untraceable,
    expect,
    leaves,
    map_leaves,
)


class _Diverged(BaseException):
    """It passes through the `except Exception` of a model's own code."""


class _TracedNumber:
    """An int or a float that records what is done with it. PyTorch's functions take it as they do their own symbols."""

    def __init__(self, rehearsal: "Rehearsal", variable: TraceVariable) -> None:
        self.rehearsal, self.variable = rehearsal, variable

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.variable.example)

    def plain(self) -> Any:
        self.rehearsal.calls.append(TracedCall(expect, "expect", (self.variable, self.variable.example), {}, None))
        return self.variable.example

    def __bool__(self) -> bool:
        return bool(self.rehearsal.compute(operator.ne, (self, 0)))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __getattr__(self, name: str) -> Any:
        getattr(self.variable.example, name)  # To ask for what a number lacks takes no guard.
        return getattr(self.plain(), name)

    def __deepcopy__(self, memo: Any) -> Any:
        return self


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: _TracedNumber, *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented if not others or isinstance(others[0], Tensor) else _plainly(self, *others)
        return self.rehearsal.compute(function, (*others, self) if reflected else (self, *others))

    def _plainly(self: _TracedNumber, other: Any) -> Any:
        return function(other, self.plain()) if reflected else function(self.plain(), other)

    return method


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: function(self.plain(), *arguments)


_BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"
_METHODS: dict[str, Any] = {
    **{f"__{name}__": _arithmetic(getattr(operator, f"__{name}__")) for name in _BINARY},
    **{f"__r{name}__": _arithmetic(getattr(operator, f"__{name}__"), reflected=True) for name in _BINARY},
    **{f"__{name}__": _arithmetic(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{f"__{name}__": _arithmetic(getattr(operator, name)) for name in ("neg", "pos", "abs")},
    **{f"__{name}__": _arithmetic(getattr(math, name)) for name in ("ceil", "floor", "trunc")},
    **{
        f"__{each.__name__}__": _conversion(each)
        for each in (int, float, round, hash, repr, str, format, operator.index)
    },
}
_TracedInt = type("_TracedInt", (_TracedNumber, torch.SymInt), _METHODS)
_TracedFloat = type("_TracedFloat", (_TracedNumber, torch.SymFloat), _METHODS)


def _is_traced(thing: Any) -> bool:
    return issubclass(type(thing), _TracedNumber)


class Rehearsal(Observer):
    def __init__(self, recording: Recording) -> None:
        self._recording, self._events = recording, iter(recording.events)
        self.audit = Audit(recording.snapshot, self._diverge)
        self.calls: list[TracedCall] = []
        self._may_trace_answer = False
        given = zip(recording.inputs, recording.arguments.inputs, strict=True)
        stored = ((store.variable, tensor) for store, tensor in recording.stores.values())
        real = (*given, *recording.state.items(), *stored)
        self._tensors = {variable.example.identity: tensor for variable, tensor in real if variable.is_tensor}
        self._state = {variable.example.identity for variable in recording.state}

    def trace(self) -> Trace | None:
        """Rehearse, once, and return the trace for all sizes, or None if it has to be pinned."""
        try:
            return self._rehearse()
        finally:
            vars(self).clear()

    def _rehearse(self) -> Trace | None:
        recording = self._recording
        if any(event.query == "layout" and not self._reads_state(event.call) for event in recording.events):
            return None
        numbers = (self._number(variable) for variable in recording.inputs if not variable.is_tensor)
        args, kwargs = recording.arguments.with_numbers(numbers)
        with recording.state_as_before():
            try:
                with traced_conversions(recording.snapshot.functions):
                    result = self.observe(recording.noting, recording.function, (recording.root, *args), kwargs)
                result = self._matched(recording.result, recording.described(result, lambda leaf: leaf))
                self._check_state()
            except (_Diverged, Exception):
                return None
            finally:
                recording.snapshot.undo()
        return None if next(self._events, None) else recording.trace_of(self.calls, result, is_pinned=False)

    def compute(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Record arithmetic on numbers. A comparison is answered at once, under a guard."""
        value = function(*(each.variable.example if _is_traced(each) else each for each in operands))
        variable = self._recording.new_variable(value)
        args = tuple(each.variable if _is_traced(each) else each for each in operands)
        self.calls.append(TracedCall(function, function.__name__.rstrip("_"), args, {}, variable))
        return self._number(variable) if type(value) in (int, float) else _TracedNumber(self, variable).plain()

    def convert(self, builtin: Any, thing: Any) -> Any:
        if _is_traced(thing) and builtin is not len:
            return thing if builtin is type(thing.variable.example) else self.compute(builtin, (thing,))
        if not isinstance(thing, Tensor):
            return None
        self._may_trace_answer = True
        return self.__torch_function__(getattr(Tensor, f"__{builtin.__name__}__"), (), (thing,))

    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        event, may_trace_answer, self._may_trace_answer = self._next(function), self._may_trace_answer, False
        recorded = event.call
        given = self._matched((recorded.args, recorded.kwargs), map_leaves(lambda leaf: leaf, (args, kwargs)))
        call = TracedCall(
            function, recorded.name, given[0], given[1], recorded.result, recorded.writes, recorded.has_effect
        )
        call.layer, call.may_be_caught = recorded.layer, recorded.may_be_caught
        if event.query:
            return self._answer(event, call, may_trace_answer or call.name not in ("len", "int", "float", "index"))
        self.calls.append(call)
        if call.name == "squeeze":
            rank = self._next(Tensor.dim)
            self._answer(rank, rank.call, False)
        result = map_leaves(lambda variable: variable and self._tensor(variable), call.result)
        if issubclass(event.answer, tuple) and event.answer is not tuple:
            return event.answer(*result) if hasattr(event.answer, "_fields") else event.answer(result)
        return result

    def on_hook(self, hook: Any, arguments: tuple[Any, ...]) -> None:
        recorded = self._next(hook).call
        given = self._recording.described(hooks.needed_arguments(hook, arguments), lambda leaf: leaf)
        self.calls.append(TracedCall(hook, "hook", self._matched(recorded.args, given), {}, None, has_effect=True))

    def _diverge(self, reason: Untraceable) -> None:
        raise _Diverged

    def _next(self, function: Any) -> Event:
        event = next(self._events, None)
        if event is None or event.call.function != function:
            raise _Diverged
        return event

    def _reads_state(self, call: TracedCall) -> bool:
        return all(each.is_tensor and each.example.identity in self._state for each in call.reads)

    def _answer(self, event: Event, call: TracedCall, may_be_traced: bool) -> Any:
        if event.query in ("fixed", "layout") or (event.query == "size" and self._reads_state(call)):
            return event.answer
        is_number = all(type(leaf) in (int, float) for leaf in leaves(event.answer))
        if not (is_number and may_be_traced):
            self.calls += self._recording.guarded(call, event.answer)
            return event.answer
        self.calls.append(call := self._recording.answered(call, event.answer))
        numbers = map_leaves(self._number, call.result)
        return torch.Size(numbers) if type(event.answer) is torch.Size else numbers

    def _number(self, variable: TraceVariable) -> Any:
        return (_TracedInt if type(variable.example) is int else _TracedFloat)(self, variable)

    def _tensor(self, variable: TraceVariable) -> Tensor:
        """A stand-in with the shape and the type of a variable, and the memory of one element."""
        example = variable.example
        if example.identity not in self._tensors:
            self._tensors[example.identity] = torch.zeros((), dtype=example.dtype).expand(example.shape)
        return self._tensors[example.identity]

    def _matched(self, recorded: Any, given: Any) -> Any:
        """What was recorded, with a variable in the place of each number that is now traced."""
        kind = type(recorded)
        if _is_traced(given) and is_same(recorded, given.variable.example):
            return given.variable
        if kind is TraceVariable and given is self._tensors.get(recorded.example.identity):
            return recorded
        if kind is not type(given):
            raise _Diverged
        if kind in (tuple, list) and len(recorded) == len(given):
            return kind(map(self._matched, recorded, given))
        if kind is dict and list(recorded) == list(given):
            return {key: self._matched(part, given[key]) for key, part in recorded.items()}
        if kind is slice:
            return slice(*self._matched(*((each.start, each.stop, each.step) for each in (recorded, given))))
        if kind is Instance:
            return Instance(*self._matched(tuple(recorded), tuple(given)))
        if is_same(recorded, given) or (kind.__module__ == "numpy" and repr(recorded) == repr(given)):
            return recorded
        raise _Diverged

    def _check_state(self) -> None:
        """Python that keeps a size in an attribute has written the same int as before, but now writes a traced one."""
        for change in self._recording.snapshot.changes():
            if type(change) is not Binding or (id(change.mapping), change.key) not in self._recording.stores:
                raise _Diverged
