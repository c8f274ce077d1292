"""What the benchmark needs to know of an operation: a `Case` turns `Settings` into a `Trial`."""

import importlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from faltung.core.arrays import ArrayLike, as_numpy, as_tensor, is_tensor
from faltung.core.dtypes import FLOAT32, DType

OURS = "faltung"
MODES = ("prepared", "call", "grad_input", "grad_weight")

Run: TypeAlias = Callable[[], Any]
"""One call, which returns its result."""
Contender: TypeAlias = Callable[[], Run | None]
"""Does the set-up that is not timed. None says that it does not have this operation."""


@dataclass(frozen=True)
class Settings:
    mode: str = "prepared"
    dtype: DType = FLOAT32
    channels_last: bool = False
    algorithm: str = "auto"
    peers: tuple[str, ...] = ()
    """The installed peers to race. A trial may offer others; they are left out."""
    tf32: bool = False

    def random(self, shape: tuple[int, ...], seed: int) -> ArrayLike:
        """An ndarray of the wanted type and memory layout."""
        values = np.random.default_rng(seed).standard_normal(shape, np.float32).astype(self.dtype)
        return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if self.channels_last else values

    def operand(self, array: ArrayLike) -> ArrayLike:
        """Beside PyTorch, a tensor over the same memory, so that the two share one team of threads."""
        if "torch" not in self.peers:
            return array
        importlib.import_module("torch")
        return as_tensor(array)


def as_float64(result: Any) -> ArrayLike:
    """A contender's result on the host. A list holds the items of a batch."""
    if isinstance(result, list):
        return np.stack([as_float64(item) for item in result])
    return np.asarray(as_numpy(result.cpu()) if is_tensor(result) else result).astype(np.float64)


def wall_seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@dataclass(frozen=True)
class Trial:
    exact: ArrayLike
    """The right result, as an ndarray."""
    contenders: Mapping[str, Contender]
    """Each engine's set-up, by the name of its package; ours is `OURS`."""
    flops: int = 0
    algorithm: Callable[[], str] = str
    """Names the algorithm that we use."""
    clock: Callable[[Run], float] = wall_seconds
    """The seconds that one call takes."""
    read: Callable[[Any], ArrayLike] = as_float64
    """Makes a contender's result comparable with `exact`."""
    tolerance: float | None = None
    """The relative error that is allowed, if it is not that of the type."""


class Case(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def family(self) -> str: ...

    def trial(self, settings: Settings) -> Trial | None:
        """Make the operands. None says that the operation does not have `settings.mode`."""
