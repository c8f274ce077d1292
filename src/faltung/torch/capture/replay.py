"""Running a trace: its regions natively, and the other calls in PyTorch."""

import weakref
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor

from faltung.core.errors import UnsupportedError
from faltung.core.precision import Numerics
from faltung.torch import functional
from faltung.torch.capture import rules
from faltung.torch.capture.dataflow import Dataflow, is_work
from faltung.torch.capture.description import Support
from faltung.torch.capture.folding import Folding
from faltung.torch.capture.partition import TracePartition
from faltung.torch.capture.region import BoundRegion, TraceRegion, run_in_pytorch
from faltung.torch.capture.statistics import with_updates_last
from faltung.torch.capture.trace import Mismatch, Trace, TracedCall, TraceVariable, Untraceable, substitute
from faltung.torch.capture.training import BoundTrainingRegion
from faltung.torch.weights import WeightWatch

# A tensor that differs in this many calls in a row is no constant. Each change costs a new plan.
_MOST_CHANGES = 3
# With one of these in its name, a call has as many results as a size says, and the Python may have counted them.
_SPLITS = "unbind", "split", "chunk", "tolist"


class StaleTrace(Mismatch):
    """A constant has changed on which the Python has branched, or which gave a size."""


class Failed(Mismatch):
    """A call has raised an exception, which the Python may catch or word otherwise."""


class Delegation(NamedTuple):
    """What PyTorch did in one run."""

    names: tuple[str, ...]
    seconds: float
    total_seconds: float


class _Prepared:
    """A trace's steps for one set of weights."""

    def __init__(
        self, flow: Dataflow, given: list[Any], numerics: Numerics, saves_plans: bool, on_release: Any
    ) -> None:
        trace, folding = flow.trace, Folding(flow, given)
        self.constants = folding.values
        steps = TracePartition(flow, Support(flow, folding.arrays), numerics).steps
        regions = [step for step in steps if isinstance(step, TraceRegion)]
        self.is_sensitive_to_units = flow.depends_on_aliasing() or any(map(_has_unusual_result, regions))
        self.is_contiguous = all(list(order) == sorted(order) for region in regions for order in region.orders)
        self.first_effect = _first_effect(flow, steps)
        last_reads = {variable: place for place, step in enumerate(steps) for variable in step.reads}
        # The model holds its state, so dropping that frees nothing.
        kept = {*trace.outputs, *trace.state}
        made = (call for step in steps for call in (step.calls if isinstance(step, TraceRegion) else (step,)))
        self.work = {call for call in made if call.function not in functional.CALLS and is_work(call)}
        """The calls that count as delegated if PyTorch makes them."""
        self.steps = [
            (
                step,
                _bound(step, folding.arrays, saves_plans) if isinstance(step, TraceRegion) else None,
                [e.index for e in (*step.reads, *step.makes) if last_reads.get(e, place) <= place and e not in kept],
            )
            for place, step in enumerate(steps)
        ]
        """Each with its bound region if it is one, and the variables that are of no more use after it."""
        folded = {each for call in flow.calls if flow.is_constant(call) for each in call.reads}
        folded.update(each for region in regions for each in region.constants)
        self.watched = [each for each in trace.state if each in folded]
        self._watched_indices = [each.index for each in self.watched]
        # The model holds these too, and may write to them.
        self.stored = folding.tensors(store.variable for store in trace.stores)
        self.watch = WeightWatch(self.tensors(given), on_release)

    def tensors(self, given: list[Any]) -> list[Tensor]:
        return [*map(given.__getitem__, self._watched_indices), *self.stored]


class Replay:
    def __init__(
        self, trace: Trace, inputs: Sequence[Any], state: Sequence[Tensor], freeze: bool, numerics: Numerics
    ) -> None:
        """Raises `Untraceable` if a guard could fail when it is too late to start again."""
        self.trace, self._numerics = with_updates_last(trace) if trace.needs_gradient else trace, numerics
        self.needs_gradient = trace.needs_gradient
        self._given_indices = [each.index for each in (*trace.arguments, *trace.state)]
        self._frozen = set(trace.state) if freeze and not trace.needs_gradient else set()
        self._changes: dict[TraceVariable, int] = {}
        self._prepared: _Prepared | None = None
        prepared = self._prepare(self._given(inputs, state), saves_plans=True)
        self.has_effects = prepared.first_effect < len(prepared.steps)
        self._is_sensitive_to_units, self._is_contiguous = prepared.is_sensitive_to_units, prepared.is_contiguous

    def serves(self, traced: Sequence[bool], given: Sequence[bool]) -> bool:
        """Whether it holds for arguments of which others have a first axis of 1 than in the call that was traced.

        Such an axis can change which calls copy, and can keep PyTorch from seeing that a tensor is channels-last.
        """
        is_shrunk = any(now and not before for before, now in zip(traced, given, strict=True))
        return not self._is_sensitive_to_units and (self._is_contiguous or not is_shrunk)

    def run(self, inputs: Sequence[Any], state: Sequence[Tensor], is_new_size: bool) -> tuple[Any, Delegation]:
        """Raises `Mismatch` if the Python has to run instead. Nothing has happened then."""
        start, values = perf_counter(), self._given(inputs, state)
        prepared = self._current(values)
        deque(map(values.__setitem__, prepared.constants, prepared.constants.values()), maxlen=0)
        delegated, seconds = list[str](), 0.0
        for place, (step, region, unused) in enumerate(prepared.steps):
            try:
                if region is None or not region.run(values, is_new_size and place < prepared.first_effect):
                    for call in step.calls if isinstance(step, TraceRegion) else (step,):
                        seconds += self._delegate(call, values, call in prepared.work, delegated)
            except Exception as error:
                if place >= prepared.first_effect and isinstance(error, Mismatch):
                    raise UnsupportedError(f"a traced call has had a side effect, and cannot go on: {error}") from None
                if place >= prepared.first_effect or isinstance(error, Mismatch):
                    raise
                raise Failed(str(error)) from None
            for index in unused:
                values[index] = None
        for store in self.trace.stores:
            store.mapping[store.key] = values[store.variable.index]
        return substitute(self.trace.result, values), Delegation(tuple(delegated), seconds, perf_counter() - start)

    def _given(self, inputs: Sequence[Any], state: Sequence[Tensor]) -> list[Any]:
        values: list[Any] = [None] * self.trace.variable_count
        deque(map(values.__setitem__, self._given_indices, (*inputs, *state)), maxlen=0)
        return values

    def _current(self, values: list[Any]) -> _Prepared:
        """The steps for the weights as they are now."""
        if (prepared := self._prepared) is not None:
            if not (positions := prepared.watch.changed(prepared.tensors(values))):
                self._changes = {}
                return prepared
            changed = [prepared.watched[position] for position in positions if position < len(prepared.watched)]
            self._changes = {each: self._changes.get(each, 0) + 1 for each in changed}
            self._frozen = self._frozen - {each for each, count in self._changes.items() if count >= _MOST_CHANGES}
        self._prepared = None
        try:
            return self._prepare(values, saves_plans=False)  # Weights that have changed once will change again.
        except Exception as error:
            raise StaleTrace(str(error)) from None

    def _prepare(self, values: list[Any], saves_plans: bool) -> _Prepared:
        owner = weakref.ref(self)

        def release(_: object) -> None:
            if replay := owner():
                replay._prepared = None

        self._prepared = prepared = _Prepared(
            Dataflow(self.trace, self._frozen), values, self._numerics, saves_plans, release
        )
        return prepared

    def _delegate(self, call: TracedCall, values: list[Any], counts: bool, names: list[str]) -> float:
        """Make a call outside any graph, and return the time that PyTorch took."""
        start = perf_counter()
        run_in_pytorch(call, values, self._numerics.algorithm)
        if not counts:
            return 0.0
        if call.layer and call.name in rules.LAYERS:
            call.layer.last = "its graph does not take it"
        names.append(call.name)
        return perf_counter() - start


def _bound(region: TraceRegion, arrays: dict[int, Any], saves_plans: bool) -> BoundRegion:
    if any(each.requires_grad for each in region.makes):
        return BoundTrainingRegion(region, arrays, saves_plans=False)
    return BoundRegion(region, arrays, saves_plans)


def _first_effect(flow: Dataflow, steps: Sequence[TraceRegion | TracedCall]) -> int:
    """The place of the first step that cannot be taken back."""
    effects = (place for place, step in enumerate(steps) if isinstance(step, TracedCall) and flow.has_effect(step))
    first = next(effects, len(steps))
    for step in steps[first:]:
        for call in step.calls if isinstance(step, TraceRegion) else (step,):
            if call.name == "expect" or _may_change_count(call, flow.trace):
                raise Untraceable("it branches on a value after a side effect")
            if call.may_be_caught:
                raise Untraceable("it may catch an exception after a side effect")
    return first


def _may_change_count(call: TracedCall, trace: Trace) -> bool:
    """Whether a call may give another number of results than it did when it was traced."""
    is_split = any(word in call.name for word in _SPLITS) and call.name != "split_with_sizes"
    return is_split and not (trace.is_pinned and trace.sized_by_values.isdisjoint(call.reads))


def _has_unusual_result(region: TraceRegion) -> bool:
    """Whether a result is neither contiguous nor channels-last, so that its order may follow from a size of 1."""
    for order in region.orders:
        axes = list(range(len(order)))
        if list(order) not in (axes, [*axes[:1], *axes[2:], *axes[1:2]]):
            return True
    return False
