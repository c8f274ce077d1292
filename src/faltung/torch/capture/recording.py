"""Recording one real call of a `forward`. PyTorch computes it, so it is right whether or not a trace comes of it."""

import dataclasses
import logging
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from faltung.ops.stored import Stored
from faltung.torch import functional, internals, operands
from faltung.torch.capture import calls, hooks, rules
from faltung.torch.capture.arguments import Arguments
from faltung.torch.capture.audit import Audit, collector_paused, may_catch, profiling
from faltung.torch.capture.dataflow import memories
from faltung.torch.capture.guard import StateGuard
from faltung.torch.capture.rollback import Rollback
from faltung.torch.capture.snapshot import ABSENT, Binding, Snapshot, is_plain, native_base, slotted_classes
from faltung.torch.capture.trace import (
    Instance,
    StoredTensor,
    TensorExample,
    Trace,
    TracedCall,
    TraceVariable,
    Untraceable,
    expect,
    leaves,
    map_leaves,
    variables_in,
)
from faltung.torch.status import tracing

# Beyond these, Python loops over time or over values, and planning would take longer than it could save.
_MOST_CALLS, _MOST_ANSWERS = 20_000, 64
_SMALL_BUFFER = 4096


class Event(NamedTuple):
    """A call that the Python made. A query is one that told it something other than a tensor."""

    call: TracedCall
    query: Literal["fixed", "size", "layout", "value"] | None
    answer: Any = None


class Observer(TorchFunctionMode):
    """Runs Python under an audit, and sees each of its calls on tensors and each hook that takes notes."""

    audit: Audit

    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_hook(self, hook: Any, arguments: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def convert(self, builtin: Any, thing: Any) -> Any:
        """What `int`, `float` or `len` makes of a thing, or None to leave that to the built-in."""
        return None

    def observe(self, noting: list[Binding], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, tracing.observer, self._thread = tracing.observer, self, threading.get_ident()
        try:
            with (
                collector_paused(),
                hooks.diverted(noting, self._divert),
                ExitStack() as self._mode,
                profiling(self.audit),
            ):
                self._mode.enter_context(self)
                self.audit.is_paused = False
                try:
                    return function(*args, **kwargs)
                finally:
                    self.audit.is_paused = True
        finally:
            tracing.observer = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        audit, hook = self.audit, sys.getprofile()
        is_audited = hook is audit or type(hook) is hooks.HookAudit
        was_paused, audit.is_paused, audit.unseen = audit.is_paused, True, None
        if is_audited:
            sys.setprofile(None)
        try:
            return self.on_call(func, args, kwargs or {})
        finally:
            if is_audited:
                sys.setprofile(hook)
            audit.is_paused = was_paused or tracing.observer is not self

    def _divert(self, hook: Any, *arguments: Any) -> Any:
        if threading.get_ident() != self._thread or tracing.observer is not self:
            return hook(*arguments)
        was_paused, self.audit.is_paused = self.audit.is_paused, True
        try:
            return self.on_hook(hook, arguments)
        finally:
            self.audit.is_paused = was_paused or tracing.observer is not self


class Recording(Observer):
    def __init__(
        self, function: Callable[..., Any], root: Any, arguments: Arguments, algorithm: str | None = None
    ) -> None:
        """For a call of `function(root, ...)`. With an `algorithm`, its convolutions run on our kernels."""
        self._algorithm = algorithm
        self.function, self.root, self.arguments = function, root, arguments
        self.noting = hooks.noting_hooks(root)
        self.snapshot = Snapshot(self._is_opaque)
        self.audit = Audit(self.snapshot, self.refuse)
        self.refusal: Untraceable | None = None
        self.events: list[Event] = []
        self.rollback = Rollback()
        self.variable_count = 0
        self.state: dict[TraceVariable, Tensor] = {}
        self.stores: dict[tuple[int, Any], tuple[StoredTensor, Tensor]] = {}
        self.sized_by_values: set[TraceVariable] = set()
        self._variables: dict[int, tuple[weakref.ref[Tensor], TraceVariable]] = {}
        self._memories: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._hook_audits: dict[int, hooks.HookAudit] = {}
        self._is_in_hook, self._inference = False, torch.is_inference_mode_enabled()
        self._has_gradients = torch.is_grad_enabled()
        self._autocast = operands.cpu_autocast_type()
        self.inputs = [
            self._define(each) if isinstance(each, Tensor) else self.new_variable(each) for each in arguments.inputs
        ]

    def run(self) -> Any:
        """Return what the function does. Unless `refusal` is set then, `trace` and `guard` can stand in for it."""
        self._attempt(self.snapshot.add, self.root, self.function, Tensor, *(table for table, _, _ in self.noting))
        ambient = torch.is_grad_enabled(), operands.is_autocasting(), self._autocast
        result = self.observe(self.noting, self.function, (self.root, *self.arguments.args), self.arguments.kwargs)
        if ambient != (torch.is_grad_enabled(), operands.is_autocasting(), operands.cpu_autocast_type()):
            self.refuse(Untraceable("it leaves gradients or autocast switched"))
        if not self.refusal:
            self._attempt(self._finish, result)
        self._variables.clear()
        return result

    def close(self) -> None:
        """Let go of the model at once. The audit and the snapshot refer back to the recording."""
        vars(self.snapshot).clear()
        vars(self).clear()

    def refuse(self, reason: Untraceable) -> None:
        """From here on the call runs unobserved, and the modules within it may be captured by themselves."""
        self.refusal, self.audit.is_paused = self.refusal or reason, True
        if tracing.observer is self:
            tracing.observer = None
        if internals.is_innermost_mode(self):
            self._mode.close()

    def pinned_trace(self) -> Trace:
        """The trace for just the sizes and numbers of this call."""
        kept: list[TracedCall] = []
        for event in self.events:
            is_open = event.query == "size" and not self.sized_by_values.isdisjoint(event.call.reads)
            if event.query == "value" or is_open:
                kept += self.guarded(event.call, event.answer)
            elif event.query is None:
                kept.append(event.call)
        return self.trace_of(kept, self.result, is_pinned=True)

    def trace_of(self, kept: list[TracedCall], result: Any, is_pinned: bool) -> Trace:
        stores = [store for store, _ in self.stores.values()]
        count, sized = self.variable_count, self.sized_by_values
        return Trace(self.inputs, list(self.state), kept, result, stores, count, is_pinned, sized)

    def answered(self, query: TracedCall, answer: Any) -> TracedCall:
        """The query, with a new variable for each number in its answer."""
        return TracedCall(query.function, query.name, query.args, query.kwargs, map_leaves(self.new_variable, answer))

    def guarded(self, query: TracedCall, answer: Any) -> list[TracedCall]:
        """The query, and a guard on each number in its answer."""
        call = self.answered(query, answer)
        return [call, *(TracedCall(expect, "expect", (each, each.example), {}, None) for each in call.makes)]

    def new_variable(self, example: Any) -> TraceVariable:
        self.variable_count += 1
        return TraceVariable(self.variable_count - 1, example)

    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_in_hook and calls.written(function, args, kwargs):
            self.refuse(Untraceable("a hook both has a side effect and writes to a tensor"))
        given = None if self.refusal or self._is_in_hook else self._attempt(map_leaves, self._operand, (args, kwargs))
        if given is None:
            return function(*args, **kwargs)
        name, targets = calls.name_of(function), calls.written(function, args, kwargs)
        before = [] if rules.has_rule(name) or name in calls.FIXED_QUERIES else self._copies_of_state(given)
        self.rollback.keep(filter(self._is_visible, targets))
        random_state = torch.default_generator.get_state()
        try:
            if self._algorithm:
                result = functional.call(function, args, kwargs, self._algorithm, tracing.layer)
            else:
                result = function(*args, **kwargs)
        except BaseException:
            self.refuse(Untraceable(f"{name} raised an exception"))
            raise
        for tensor, copy in before:
            if not tensor.equal(copy):
                targets.append(tensor)
                self.rollback.add(tensor, copy)
        writes = tuple(map(self._operand, targets))
        if has_effect := kwargs.get("generator") is not None or calls.is_foreign(function):
            self.rollback.is_possible = False
        elif has_effect := not random_state.equal(drawn := torch.default_generator.get_state()):
            self.rollback.note_draw(random_state, drawn)
        call = TracedCall(function, name, given[0], given[1], None, writes, has_effect, tracing.layer)
        call.may_be_caught = may_catch(sys._getframe(), Observer.observe.__code__)
        made = args[0] if name == "setitem" else result
        self._attempt(self._record, call, made, calls.may_size_by_values(function, args, kwargs))
        return result

    def on_hook(self, hook: Any, arguments: tuple[Any, ...]) -> Any:
        needed = hooks.needed_arguments(hook, arguments)
        self._is_in_hook, self.rollback.is_possible = True, False
        try:
            given = self._attempt(self.described, needed, self._shown)
            audit = self._hook_audits.setdefault(id(hook), hooks.HookAudit(_is_plumbing))
            result = audit.run(hook, arguments)
        except BaseException:
            self.refuse(Untraceable("a hook raised an exception"))
            raise
        finally:
            self._is_in_hook = False
        if audit.objection:
            self.refuse(audit.objection)
        self.events.append(Event(TracedCall(hook, "hook", given, {}, None, has_effect=True), None))
        return result

    def described(self, thing: Any, leaf: Callable[[Any], Any]) -> Any:
        """How to make an object again that the Python has made. `leaf` describes tensors and all that has no parts."""
        kind = type(thing)
        if issubclass(kind, (Tensor, torch.SymInt, torch.SymFloat, type, torch.nn.Module)):
            return leaf(thing)
        if self.snapshot.has(thing) and kind is not tuple:
            if issubclass(kind, (tuple, list)) or kind is dict:
                raise Untraceable(f"it returns a {kind.__name__} that it also keeps")
            return thing
        if kind is tuple or kind is list:
            return kind([self.described(part, leaf) for part in thing])
        if kind is dict:
            return {key: self.described(part, leaf) for key, part in thing.items()}
        if (is_plain(thing) and kind is not torch.Size) or isinstance(thing, np.float64):
            return leaf(thing)
        base = native_base(kind)
        if issubclass(base, tuple) or base is list:
            items: Any = list(thing)
        elif base is dict or base is OrderedDict:
            items = dict(thing.items())
        elif base is object and kind is not object and not slotted_classes(kind):
            items = None
        else:
            raise Untraceable(f"it returns a {kind.__name__}")
        attributes = dict(getattr(thing, "__dict__", {}))
        return Instance(kind, base, self.described(items, leaf), self.described(attributes, leaf))

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # The call that is being recorded must go on.
            self.refuse(Untraceable.of(error))
        return None

    def _copies_of_state(self, operands: Any) -> list[tuple[Tensor, Tensor]]:
        """Some operators update small buffers, though neither their names nor their arguments say so."""
        tensors = [self.state[each] for each in variables_in(operands) if each in self.state]
        return [(each, each.clone()) for each in tensors if each.numel() <= _SMALL_BUFFER]

    def _is_visible(self, tensor: Tensor) -> bool:
        """Whether a tensor lies in the memory of an argument or of the state."""
        return self._operand(tensor).example.memory in memories((*self.inputs, *self.state))

    def _is_opaque(self, thing: Any) -> bool:
        return _is_plumbing(thing) or any(thing is hook for _, _, hook in self.noting)

    def _known(self, tensor: Tensor) -> TraceVariable | None:
        reference, variable = self._variables.get(id(tensor), (None, None))
        return variable if reference is not None and reference() is tensor else None

    def _operand(self, thing: Any) -> Any:
        if not isinstance(thing, Tensor):
            if callable(thing) and not (isinstance(thing, type) or self.snapshot.has(thing) or self._is_in_hook):
                raise Untraceable("it hands a function to an operator")
            return thing
        if known := self._known(thing):
            return known
        if id(thing) not in self.snapshot.tensors:
            raise Untraceable("it makes a tensor in a way that PyTorch does not show to a tracer")
        self.state[variable := self._define(thing)] = thing
        return variable

    def _shown(self, thing: Any) -> Any:
        """The operand for something that leaves the trace: a result, a stored tensor, or an argument of a hook."""
        variable = self._operand(thing)
        is_made = isinstance(thing, Tensor) and not self.snapshot.has(thing)
        if is_made and vars(thing) and not any(thing is each for each in self.arguments.inputs):
            raise Untraceable("it sets an attribute of a tensor")
        return variable

    def _define(self, tensor: Tensor) -> TraceVariable:
        earlier, variable = self._known(tensor), self.new_variable(None)
        example = TensorExample.of(tensor, earlier.example.identity if earlier else variable.index, variable.index)
        storage = tensor.untyped_storage()
        reference, memory = self._memories.get(id(storage), (None, variable.index))
        if reference is None or reference() is not storage:
            self._memories[id(storage)] = weakref.ref(storage), (memory := variable.index)
        variable.example = example._replace(memory=memory, requires_grad=tensor.requires_grad and self._has_gradients)
        self._variables[id(tensor)] = weakref.ref(tensor), variable
        return variable

    def _record(self, call: TracedCall, result: Any, is_sized_by_values: bool) -> None:
        if operands.cpu_autocast_type() != self._autocast or torch.is_inference_mode_enabled() != self._inference:
            raise Untraceable("it switches autocast or inference mode")
        if len(self.events) > _MOST_CALLS:
            raise Untraceable(f"it makes more than {_MOST_CALLS} calls")
        parts = list(leaves(result))
        tensors = [part for part in parts if isinstance(part, Tensor)]
        if len(parts) - len(tensors) > _MOST_ANSWERS:
            raise Untraceable(f"it reads {len(parts)} values of a tensor")
        if not tensors and (query := _kind_of_query(call, result)):
            self.events.append(Event(call, query, result))
            return
        if call.name == "set" or len(tensors) + sum(part is None for part in parts) < len(parts):
            raise Untraceable(f"it calls {call.name}, which a trace cannot follow")
        self._check_autograd(call, tensors)
        if not all(tensor.is_cpu for tensor in tensors):
            raise Untraceable("it uses a device other than the CPU")
        call.result = map_leaves(lambda part: None if part is None else self._define(part), result)
        call.__post_init__()
        if is_sized_by_values or not self.sized_by_values.isdisjoint(call.reads):
            self.sized_by_values.update(call.makes)
        self.events.append(Event(call, None, type(result)))
        if call.name == "squeeze":
            self.events.append(Event(TracedCall(Tensor.dim, "rank", (call.result,), {}, None), "size", result.ndim))

    def _check_autograd(self, call: TracedCall, results: list[Tensor]) -> None:
        """A trace follows gradients only from its arguments and its state, in the mode of its caller."""
        if call.name in calls.AUTOGRAD:
            raise Untraceable(f"it calls {call.name}, which needs autograd's own graph")
        is_followed = any(each.requires_grad for each in call.reads)
        if not torch.is_grad_enabled():
            if self._has_gradients and is_followed:
                raise Untraceable("it switches gradients off")
        elif any(tensor.requires_grad for tensor in results) and not (is_followed and self._has_gradients):
            raise Untraceable("it starts a gradient of its own")

    def _finish(self, result: Any) -> None:
        if not self.arguments.is_unchanged():
            raise Untraceable("it changes a list or a dictionary among its arguments")
        if self.snapshot.has_drawn():
            raise Untraceable("it draws random numbers with Python")
        self.result = self.described(result, self._shown)
        for change in self.snapshot.changes():
            new = change.mapping.get(change.key, ABSENT) if type(change) is Binding else ABSENT
            if not (isinstance(new, Tensor) and isinstance(change.value, Tensor)):
                what = repr(change.key) if type(change) is Binding else f"a {type(change).__name__}"
                raise Untraceable(f"it changes {what}")
            previous = next((variable for variable, tensor in self.state.items() if tensor is change.value), None)
            store = StoredTensor(change.mapping, change.key, self._shown(new), previous)
            self.stores[id(change.mapping), change.key] = store, new
        self._check_hooks()
        given = [each for each in self.arguments.inputs if isinstance(each, Tensor)]
        if any(id(tensor) in self.snapshot.tensors for tensor in given):
            raise Untraceable("one of its arguments is also part of its state")
        if not all(self.snapshot.names.isdisjoint(vars(tensor)) for tensor in given):
            raise Untraceable("it may read an attribute that has been set on an argument")
        self.audit.ask_questions()
        self.snapshot.ask(torch.get_default_dtype)
        with self.state_as_before():
            self.guard = StateGuard(self.snapshot, self.root, list(self.state.values()))

    @contextmanager
    def state_as_before(self) -> Iterator[None]:
        """Meanwhile the tensors that the call has replaced are back in their places."""
        self.snapshot.undo()
        try:
            yield
        finally:
            for store, tensor in self.stores.values():
                store.mapping[store.key] = tensor

    def _check_hooks(self) -> None:
        if any(audit.reaches(place) for audit in self._hook_audits.values() for place in self.stores):
            raise Untraceable("a hook may read a tensor that the model stores")
        containers = {id(container) for container, _ in self.snapshot.containers}
        for change in (change for audit in self._hook_audits.values() for change in audit.changes()):
            if type(change) is not Binding:
                is_read = id(change) in containers
            else:
                is_named = change.key in self.snapshot.names and self.snapshot.has(change.mapping)
                is_read = is_named or id(change.mapping) in containers
                is_read |= (id(change.mapping), change.key) in self.snapshot.bindings
            if is_read:
                raise Untraceable("a hook writes to something that the model may read")


def _is_plumbing(thing: Any) -> bool:
    """Our own overrides, the fields of dataclasses, and what loggers write to. A message is seen as a side effect."""
    return issubclass(type(thing), (Stored, dataclasses.Field, logging.Manager, logging.Handler))


def _kind_of_query(call: TracedCall, answer: Any) -> Literal["fixed", "size", "layout", "value"] | None:
    if call.name in calls.SIZE_QUERIES:
        return "size"
    if call.name in calls.VALUE_QUERIES:
        return "value"
    return "layout" if call.name in calls.LAYOUT_QUERIES else "fixed" if call.name in calls.FIXED_QUERIES else None
