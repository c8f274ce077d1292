"""The traces of one function: finding the one that serves a call, making a new one, or giving up."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from faltung.core.cache import BoundedCache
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


class _Entry:
    """A trace, with what a call must have in common with the one that was traced."""

    def __init__(self, recording: Recording, freeze: bool, algorithm: str) -> None:
        arguments, state = recording.arguments, list(recording.state.values())
        self.guard, self.form, self.units = recording.guard, arguments.form, arguments.units
        self.verdicts: BoundedCache[Hashable, bool] = BoundedCache(_KNOWN_SIZES)
        """By the arguments' sizes, whether the trace has served them or has not."""
        self.sizes = arguments.sizes
        if trace := Rehearsal(recording).trace():
            with suppress(Untraceable):
                self.replay = Replay(trace, arguments.inputs, state, freeze, algorithm)
                return
        self.replay = Replay(recording.pinned_trace(), arguments.inputs, state, freeze, algorithm)

    def fits(self, arguments: Arguments) -> bool:
        if arguments.form != self.form or not self.verdicts.get(arguments.sizes, True):
            return False
        if self.replay.trace.is_pinned:
            return arguments.sizes == self.sizes
        return arguments.units == self.units or self.replay.serves(self.units, arguments.units)


class TraceCache:
    """Calls `function(root, ...)`, or a trace in its place. It does not keep the root alive."""

    def __init__(self, function: Callable[..., Any], freeze: bool, algorithm: str) -> None:
        self._function, self._options = function, (freeze, algorithm)
        self.entries: list[_Entry] = []
        self._lock = threading.RLock()
        self._failures: dict[bool, str] = {}
        self._refusals = {False: 0, True: 0}
        """Both by whether gradients are on, since a model's Python often does more in training."""
        self._calls_served = 0
        self.reason: str | None = None
        """Why the latest call ran its Python, unless that was to record it."""
        self.delegation: Delegation | None = None
        """Of the latest call, if a trace served it."""

    @property
    def _failure(self) -> str | None:
        return self._failures.get(torch.is_grad_enabled())

    def __call__(
        self, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any], objection: Callable[[], str | None]
    ) -> Any:
        """`objection` may give a reason not to trace."""
        reason = self._failure or _ambient_objection()
        try:
            arguments = None if reason else Arguments(args, kwargs)
        except Untraceable as refusal:
            arguments, reason = None, str(refusal)
        if arguments:
            entries = self.entries
            outcome = self._replay(root, arguments)
            if outcome is None and self._lock.acquire(timeout=_PATIENCE_SECONDS):
                try:
                    outcome = None if self.entries is entries else self._replay(root, arguments)
                    outcome = outcome or self._failure or objection() or self._room() or self._trace(root, arguments)
                finally:
                    self._lock.release()
            if isinstance(outcome, tuple):
                return outcome[0]
            reason = outcome or "another thread is tracing it"
        self.reason, self.delegation = reason, None
        return self._function(root, *args, **kwargs)

    def _replay(self, root: Any, arguments: Arguments) -> tuple[Any] | str | None:
        """The result in a tuple, or why the Python must run, or None if no trace fits."""
        for entry in self.entries:
            state = entry.guard.tensors(root) if entry.fits(arguments) else None
            if state is not None and (outcome := self._run(entry, arguments, state)):
                return outcome
        return None

    def _run(self, entry: _Entry, arguments: Arguments, state: list[Tensor]) -> tuple[Any] | str | None:
        if needs_gradient([*arguments.inputs, *state]) != entry.replay.needs_gradient:
            return None
        try:
            result, self.delegation = entry.replay.run(arguments.inputs, state)
        except StaleTrace:
            self.entries = [each for each in self.entries if each is not entry]
            return None
        except Mismatch as mismatch:
            if arguments.sizes not in entry.verdicts:
                if not isinstance(mismatch, Failed):
                    entry.verdicts.remember(arguments.sizes, False)
                return None
            if isinstance(mismatch, Failed):
                return f"a call raised: {mismatch}"
            return self._give_up("its Python branches on a value that changes")
        if arguments.sizes not in entry.verdicts:
            entry.verdicts.remember(arguments.sizes, True)
        self.reason, self._calls_served = None, self._calls_served + 1
        return (result,)

    def _room(self) -> str | None:
        """Make room for one more trace, or say why there is none."""
        if len(self.entries) >= MOST_TRACES:
            if self._calls_served < _CALLS_PER_TRACE:
                return f"it has {MOST_TRACES} traces, and its Python still takes new paths"
            self.entries, self._calls_served = self.entries[:-1], 0
        return None

    def _trace(self, root: Any, arguments: Arguments) -> tuple[Any] | str:
        # A recording's result is as a rule only an example, and not worth compiling kernels for.
        algorithm = self._options[1] if self._refusals[torch.is_grad_enabled()] else None
        try:
            recording = Recording(self._function, root, arguments, algorithm)
        except Untraceable as refusal:
            return str(refusal)
        try:
            result = recording.run()
            entry, state = self._entry_of(recording), list(recording.state.values())
        finally:
            recording.close()
        if entry is None or entry.replay.has_effects:
            return (result,)
        # Later calls have our rounding, and so this one does too.
        outcome = self._run(entry, arguments, state)
        return outcome if isinstance(outcome, tuple) else (result,)

    def _entry_of(self, recording: Recording) -> _Entry | None:
        self.reason = self.delegation = None
        refusal, mode = recording.refusal, torch.is_grad_enabled()
        if refusal is None:
            try:
                entry = _Entry(recording, *self._options)
            except (Untraceable, Mismatch) as error:
                refusal = Untraceable(str(error))
            else:
                self.entries, self._refusals[mode] = [entry, *self.entries], 0
                return entry
        # A first call may fill caches, install hooks and warn, and later ones not.
        self.reason, self._refusals[mode] = str(refusal), self._refusals[mode] + 1
        if self._refusals[mode] >= _MOST_REFUSALS:
            self._give_up(self.reason)
        return None

    def _give_up(self, reason: str) -> str:
        self._failures[torch.is_grad_enabled()], self.entries = reason, []
        return reason


def _ambient_objection() -> str | None:
    if torch.is_grad_enabled() and internals.may_hook_saved_tensors():
        return "checkpointing or another hook expects the tensors that PyTorch saves"
    if operands.is_traced() or internals.is_watched() or operands.is_autocasting():
        return "autocast, a tracer, a transform or a mode is at work"
    return None
