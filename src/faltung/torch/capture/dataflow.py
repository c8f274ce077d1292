"""What a trace's calls mean to each other: which are constant, which writes can be seen, and which have effects."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from faltung.torch.capture import calls
from faltung.torch.capture.trace import Trace, TracedCall, TraceVariable

# Whether these copy or give a view depends on the strides, and so on which sizes are 1.
_VIEWS_OR_COPIES = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "to"})
_QUERIES = calls.SIZE_QUERIES | {"rank"}


def memories(variables: Iterable[TraceVariable]) -> set[int]:
    """The storages in which the tensors among some variables lie."""
    return {each.example.memory for each in variables if each.is_tensor}


def is_view(call: TracedCall) -> bool:
    """Whether a call writes nothing, and its results lie in the memory of an operand."""
    made = memories(call.makes)
    return bool(made) and not call.writes and made <= memories(call.reads)


def is_work(call: TracedCall) -> bool:
    """Whether a call reads or writes elements, and so is more than a view, a size or a guard."""
    touches_tensors = any(each.is_tensor for each in (*call.reads, *call.makes))
    return touches_tensors and not is_view(call) and call.name not in _QUERIES and call.name != "hook"


class Dataflow:
    def __init__(self, trace: Trace, frozen: Collection[TraceVariable]) -> None:
        """`frozen` are the tensors of the state that may be taken for constants."""
        self.trace, self.calls = trace, _without_unused(trace)
        self.producers = {variable: call for call in self.calls for variable in call.makes}
        self._places = {call: place for place, call in enumerate(self.calls)}
        self._last_read = {variable: place for call, place in self._places.items() for variable in call.reads}
        self._last_read |= dict.fromkeys(trace.outputs, len(self.calls))
        self._last_write = {memory: self._places[call] for call in self.calls for memory in memories(call.writes)}
        self._sharing: defaultdict[int, list[TraceVariable]] = defaultdict(list)
        for variable in (*trace.arguments, *trace.state, *self.producers):
            if variable.is_tensor:
                self._sharing[variable.example.memory].append(variable)
        self._visible_from = dict.fromkeys(memories((*trace.arguments, *trace.state)), -1)
        """For memory that others can reach, the place of the call from which on they can."""
        for call, place in self._places.items():
            for memory in memories(call.reads) if call.has_effect else ():
                self._visible_from.setdefault(memory, place)
        self.constants = self._find_constants(set(frozen) - {store.previous for store in trace.stores})

    def is_constant(self, call: TracedCall) -> bool:
        """Whether a call gives the same in every run, and so is made only once."""
        return not call.has_effect and self.constants.issuperset((*call.reads, *call.makes))

    def has_effect(self, call: TracedCall) -> bool:
        """Whether anything outside the trace could tell that a call has run."""
        place = self._places[call]
        return call.has_effect or any(self._visible_from.get(each, place) < place for each in memories(call.writes))

    def may_be_functional(self, call: TracedCall) -> bool:
        """Whether a call may as well make a new tensor as write to an old one, which nothing reads afterwards."""
        place = self._places[call]
        sharing = (each for memory in memories(call.writes) for each in self._sharing[memory])
        earlier = (each for each in sharing if each not in self.producers or self._places[self.producers[each]] < place)
        return not self.has_effect(call) and all(self._last_read.get(each, -1) <= place for each in earlier)

    def depends_on_aliasing(self) -> bool:
        """Whether a write follows a call that gives a view at some sizes and a copy at others."""
        return any(
            self._last_write.get(memory, -1) > place
            for call, place in self._places.items()
            if call.name in _VIEWS_OR_COPIES
            for memory in memories((*call.reads, *call.makes))
        )

    def _find_constants(self, frozen: set[TraceVariable]) -> set[TraceVariable]:
        """Begin with all that could be constant, and strike out until the rest is consistent."""
        trace = self.trace
        constants = {
            *frozen,
            *self.producers,
            *(each for each in trace.arguments if trace.is_pinned and not each.is_tensor),
        }
        stored = memories(store.variable for store in trace.stores)
        state = memories(trace.state)
        kept = memories(each for each in trace.outputs if each.is_tensor and each.example.memory not in stored - state)
        for memory in kept | self._visible_from.keys() - state:
            constants.difference_update(each for each in self._sharing[memory] if each in self.producers)
        for memory in state & self._last_write.keys():
            constants.difference_update(self._sharing[memory])
        count = -1
        while count != len(constants):
            count = len(constants)
            for call, place in self._places.items():
                if call.has_effect or not constants.issuperset((*call.reads, *call.makes)):
                    constants.difference_update(call.makes)
                    overwritten = {each for each in memories(call.reads) if self._last_write.get(each, -1) >= place}
                    for memory in overwritten:
                        constants.difference_update(self._sharing[memory])
        return constants


def _without_unused(trace: Trace) -> list[TracedCall]:
    """The calls, less the views, sizes and arithmetic on numbers whose results nothing reads."""
    needed, kept = set(trace.outputs), []
    for call in reversed(trace.calls):
        if (
            is_work(call)
            or not call.makes
            or call.has_effect
            or call.may_be_caught
            or not needed.isdisjoint(call.makes)
        ):
            needed.update(call.reads)
            kept.append(call)
    return kept[::-1]
