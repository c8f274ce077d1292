"""Cutting a trace into regions for our graph and calls for PyTorch, in an order that no one can tell from its own."""

from collections import defaultdict

from faltung.core.precision import Numerics
from faltung.torch.capture import rules
from faltung.torch.capture.dataflow import Dataflow, is_view, is_work
from faltung.torch.capture.description import Support
from faltung.torch.capture.region import TraceRegion
from faltung.torch.capture.trace import TracedCall, TraceVariable

# PyTorch does as well on fewer element-wise steps than these, and compiles nothing for them.
_LEAST_STEPS = 4


def _is_worth_a_graph(calls: list[TracedCall]) -> bool:
    return any(call.name in rules.KERNELS for call in calls) or sum(map(is_work, calls)) >= _LEAST_STEPS


class TracePartition:
    """A view that is needed outside its region is made again there, so that results share memory as PyTorch's do."""

    def __init__(self, flow: Dataflow, support: Support, numerics: Numerics) -> None:
        self.steps: list[TraceRegion | TracedCall] = []
        self._flow, self._support, self._numerics = flow, support, numerics
        self._open: dict[TracedCall, None] = {}
        self._outputs = set(flow.trace.outputs)
        self._readers: defaultdict[TraceVariable, list[TracedCall]] = defaultdict(list)
        calls = [call for call in flow.calls if not flow.is_constant(call)]
        for call in calls:
            for variable in call.reads:
                self._readers[variable].append(call)
        shown = self._outputs.union(*(call.reads for call in calls if call.name == "hook"))
        for call in calls:
            if call in support.calls:
                self._join(call)
                # Whoever gets hold of a tensor may ask for its gradient, which must then flow through autograd.
                if any(each.requires_grad and each in shown and self._readers[each] for each in call.makes):
                    self._close()
                continue
            if call.writes or call.has_effect or any(map(self._is_open, call.reads)):
                self._close()
            self.steps.append(call)
        self._close()

    def _is_open(self, variable: TraceVariable) -> bool:
        return self._flow.producers.get(variable) in self._open

    def _join(self, call: TracedCall) -> None:
        """Only ints enter a region as numbers. Any other function of sizes is computed in each region that needs it."""
        for variable in call.reads:
            if variable in self._support.sizes and type(variable.example) is not int and not self._is_open(variable):
                self._join(self._flow.producers[variable])
        self._open[call] = None

    def _is_repeated(self, call: TracedCall) -> bool:
        """Whether PyTorch makes the call, if its result is needed outside. A region tells its tensors' sizes."""
        if not self._support.sizes.issuperset(call.makes):
            return is_view(call)
        return not any(each not in self._support.sizes and self._is_open(each) for each in call.reads)

    def _close(self) -> None:
        calls = list(self._open)
        repeated: list[TracedCall] = []
        results: list[TraceVariable] = []
        read_outside = set(self._outputs)
        for call in reversed(calls):
            needed = [
                variable
                for variable in call.makes
                if variable in read_outside or any(reader not in self._open for reader in self._readers[variable])
            ]
            if needed and self._is_repeated(call):
                repeated.append(call)
                read_outside.update(call.reads)
            else:
                results += needed
        self._open = {}
        if any(each.is_tensor for each in results) and _is_worth_a_graph(calls):
            self.steps.append(TraceRegion(calls, results[::-1], self._flow.constants, self._numerics))
            self.steps += reversed(repeated)
        else:
            self.steps += calls
