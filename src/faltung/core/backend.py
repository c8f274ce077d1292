"""What the layers above ask of a device: the modules `faltung.cpu` and `faltung.cuda` follow these protocols."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from faltung.core.algorithm import Explanation, PackedWeights, Problem
from faltung.core.symbolic import Index, ShapeEnv

if TYPE_CHECKING:
    from faltung.core.buffers import BufferView


class Executable(Protocol):
    """A plan for one set of sizes, ready to run any number of times and from any thread."""

    @property
    def workspace_bytes(self) -> int: ...

    @property
    def bytes(self) -> int:
        """The memory that it holds beyond its plan's."""

    @property
    def facts(self) -> Sequence[int]:
        """The values, at these sizes, of the symbolic integers that were given when it was planned."""

    def run(self, arrays: Sequence[Any], packed: PackedWeights | None) -> None:
        """Compute the results, which come last in `arrays`.

        Each entry is None, a NumPy array or a tensor. Only its address counts: the problem has its shape and
        strides. `packed` is given if and only if the problem is prepared.
        """


class DevicePlan(Protocol):
    """A problem solved for all the sizes that pass the guards of its shape environment."""

    @property
    def bytes(self) -> int: ...

    def sized(self, values: Sequence[int]) -> Executable | None:
        """Bind the shape environment's inputs to `values`. None if those fail a guard."""


class BoundProblem(NamedTuple):
    """A problem, and where each of its `arrays` lies."""

    problem: Problem
    views: Sequence["BufferView | None"]


class Lowered(NamedTuple):
    """The stages that solve one problem, or several that run depth first, and the algorithm of each problem."""

    stages: range
    choices: Sequence[Explanation]


class ProgramBuilder(Protocol):
    """Joins the problems of a graph into one plan."""

    def lower(self, line: Sequence[BoundProblem], algorithm: str) -> Iterator[Lowered]:
        """Add a line of problems, in which only the next reads each one's result, as its first operand."""

    def compiling(self) -> AbstractContextManager[object]:
        """Within, other threads finish what `compile_ahead` starts."""

    def compile_ahead(self) -> None:
        """Start to compile the problems so far, for a plan that is sure to run."""

    def program(self, facts: Sequence[Index]) -> Any:
        """The plan that runs all the problems in order."""


class Backend(Protocol):
    """A device that solves single problems."""

    FOLLOWS_SIZES: bool
    """Whether it takes problems with a `SymInt` in place of any size or stride of their data."""
    FEEDS: bool
    """Whether it takes a `FedProblem`."""

    def plan(
        self, problem: Any, algorithm: str, device: str, shape_env: ShapeEnv | None, facts: Sequence[Index]
    ) -> tuple[DevicePlan, Explanation]: ...

    def workspace_bytes(self) -> int: ...

    def release_workspace(self) -> None: ...


class GraphBackend(Backend, Protocol):
    """A device that also runs whole graphs."""

    def program_builder(self, shape_env: ShapeEnv | None) -> ProgramBuilder: ...

    def gains_by_bfloat16(self) -> bool:
        """Whether it multiplies bfloat16 faster than float32."""

    def plan_fingerprint(self) -> bytes:
        """A digest of all that its plans depend on, beside their graphs."""


def backend_for(device: str) -> Backend:
    """The back end of a device such as "cpu" or "cuda:0", imported on first use."""
    return importlib.import_module("faltung." + device.partition(":")[0])


def graph_backend() -> GraphBackend:
    """The back end that graphs run on."""
    return importlib.import_module("faltung.cpu")
