"""The traces of one function: finding the one that serves a call, making a new one, or giving up."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from faltung.core.cache import BoundedCache
from faltung.core.precision import Numerics
from faltung.ops.dispatch import needs_gradient
from faltung.torch import internals, operands
from faltung.torch.capture.arguments import Arguments
from faltung.torch.capture.recording import Recording
from faltung.torch.capture.rehearsal import Rehearsal
from faltung.torch.capture.replay import Delegation, Failed, Replay, StaleTrace
from faltung.torch.capture.trace import Mismatch, Untraceable

# Each trace has weights of its own, and Python that branches on sizes could ask for hundreds.
MOST_TRACES = 8
# After this many calls that traces have served, the oldest may make room for another.
_CALLS_PER_TRACE = 64
_KNOWN_SIZES, _MOST_REFUSALS = 256, 2
# A thread that waits for another's trace may be one that the traced Python waits for.
_PATIENCE_SECONDS = 20

Attempt: TypeAlias = tuple[Any] | str
"""A call's result in a tuple, or the reason why its Python has to run."""


class _Entry:
    """A trace, with what a call must have in common with the one that was traced."""

    def __init__(self, recording: Recording, freeze: bool, numerics: Numerics) -> None:
        arguments, state = recording.arguments, list(recording.state.values())
        self.guard, self.form, self.units = recording.guard, arguments.form, arguments.units
        self.verdicts: BoundedCache[Hashable, bool] = BoundedCache(_KNOWN_SIZES)
        """By the arguments' sizes, whether the trace has served them or has not."""
        self.sizes = arguments.sizes
        self.verdicts.remember(self.sizes, True)
        if trace := Rehearsal(recording).trace():
            with suppress(Untraceable):
                self.replay = Replay(trace, arguments.inputs, state, freeze, numerics)
                return
        self.replay = Replay(recording.pinned_trace(), arguments.inputs, state, freeze, numerics)

    def fits(self, arguments: Arguments) -> bool:
        if arguments.form != self.form or not self.verdicts.get(arguments.sizes, True):
            return False
        if self.replay.trace.is_pinned:
            return arguments.sizes == self.sizes
        return arguments.units == self.units or self.replay.serves(self.units, arguments.units)


class TraceCache:
    """Calls `function(root, ...)`, or a trace in its place. It does not keep the root alive."""

    def __init__(
        self,
        function: Callable[..., Any],
        why_unsupported: Callable[[Any], str | None],
        freeze: bool,
        numerics: Numerics,
    ) -> None:
        """`why_unsupported(root)` may give a reason not to begin a trace."""
        self._function, self._why_unsupported = function, why_unsupported
        self._freeze, self._numerics = freeze, numerics
        self.entries: list[_Entry] = []
        self._lock = threading.RLock()
        self._refusals: BoundedCache[Hashable, tuple[int, str]] = BoundedCache(_KNOWN_SIZES)
        """For each situation, how many recordings in a row have given no trace, and why the last has not."""
        self._calls_served = 0
        self.reason: str | None = None
        """Why the latest call ran its Python, unless that was to record it."""
        self.delegation: Delegation | None = None
        """What PyTorch did in the latest call, if a trace served it."""

    def __call__(self, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outcome = self._attempt(root, args, kwargs)
        if isinstance(outcome, tuple):
            return outcome[0]
        self.reason, self.delegation = outcome, None
        return self._function(root, *args, **kwargs)

    def _attempt(self, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Attempt:
        if torch.is_grad_enabled() and internals.may_hook_saved_tensors():
            return "checkpointing or another hook expects the tensors that PyTorch saves"
        if operands.is_traced() or internals.is_watched():
            return "a tracer, a transform or a mode is at work"
        try:
            arguments = Arguments(args, kwargs)
        except Untraceable as refusal:
            return str(refusal)
        entries = self.entries
        if outcome := self._replay(root, arguments) or self._given_up(root, arguments) or self._why_unsupported(root):
            return outcome
        if not self._lock.acquire(timeout=_PATIENCE_SECONDS):
            return "another thread is tracing it"
        try:
            outcome = None if self.entries is entries else self._replay(root, arguments)
            return outcome or self._given_up(root, arguments) or self._make_room() or self._trace(root, arguments)
        finally:
            self._lock.release()

    def _replay(self, root: Any, arguments: Arguments) -> Attempt | None:
        """Serve a call from a known trace, or return None if none fits."""
        for entry in self.entries:
            state = entry.guard.tensors(root) if entry.fits(arguments) else None
            if state is not None and (outcome := self._run(entry, root, arguments, state)):
                return outcome
        return None

    def _run(self, entry: _Entry, root: Any, arguments: Arguments, state: list[Tensor]) -> Attempt | None:
        if needs_gradient([*arguments.inputs, *state]) != entry.replay.needs_gradient:
            return None
        is_new_size = arguments.sizes not in entry.verdicts
        try:
            result, self.delegation = entry.replay.run(arguments.inputs, state, is_new_size)
        except StaleTrace:
            self.entries = [each for each in self.entries if each is not entry]
            return None
        except Failed as failure:
            return None if is_new_size else f"a call has raised an exception: {failure}"
        except Mismatch:
            if is_new_size:
                entry.verdicts.remember(arguments.sizes, False)
                return None
            self.entries = [each for each in self.entries if each is not entry]
            verdict = _MOST_REFUSALS, "its Python branches on a value that changes"
            return self._refusals.remember(_situation(root, arguments), verdict)[1]
        if is_new_size:
            entry.verdicts.remember(arguments.sizes, True)
        self.reason, self._calls_served = None, self._calls_served + 1
        return (result,)

    def _make_room(self) -> str | None:
        """Make room for one more trace, or say why there is none."""
        if len(self.entries) >= MOST_TRACES:
            if self._calls_served < _CALLS_PER_TRACE:
                return f"it has {MOST_TRACES} traces, and its Python still takes new paths"
            self.entries, self._calls_served = self.entries[:-1], 0
        return None

    def _given_up(self, root: Any, arguments: Arguments) -> str | None:
        """Why no more is recorded. That takes two refusals, since a first call may fill caches and warn."""
        count, reason = self._refusals.get(_situation(root, arguments), (0, ""))
        return reason if count >= _MOST_REFUSALS else None

    def _trace(self, root: Any, arguments: Arguments) -> Attempt:
        situation = _situation(root, arguments)
        refusals, _ = self._refusals.get(situation, (0, ""))
        try:
            # As a rule a recording's result is only an example, and not worth compiling kernels for.
            recording = Recording(self._function, root, arguments, self._numerics.algorithm if refusals else None)
        except Untraceable as refusal:
            return str(refusal)
        try:
            result = recording.run()
            entry, state, rollback = self._entry_of(recording), list(recording.state.values()), recording.rollback
        finally:
            recording.close()
        self.reason = self.delegation = None
        if isinstance(entry, str):
            _, self.reason = self._refusals.remember(situation, (refusals + 1, entry))
            return (result,)
        self._refusals.forget(situation)
        self.entries = [entry, *self.entries]
        # Later calls have our rounding, and so this one does too if it can be repeated.
        if not entry.replay.has_effects:
            outcome = self._run(entry, root, arguments, state)
            return outcome if isinstance(outcome, tuple) else (result,)
        if entry.replay.trace.stores or not rollback.run():
            return (result,)
        del result, rollback
        return self._run(entry, root, arguments, state) or "its trace does not serve the call that it came from"

    def _entry_of(self, recording: Recording) -> _Entry | str:
        """The entry, or why there is none. The call has been made, so nothing may keep its result from the caller."""
        try:
            return str(recording.refusal) if recording.refusal else _Entry(recording, self._freeze, self._numerics)
        except Exception as error:
            return str(Untraceable.of(error))


def _situation(root: Any, arguments: Arguments) -> Hashable:
    """What a refusal is taken to depend on. A model's Python often does more in training."""
    return torch.is_grad_enabled(), getattr(root, "training", False), arguments.form
