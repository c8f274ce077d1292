"""Taking back a recording's side effects, so that a trace can make the first call too, with the same rounding."""

from collections.abc import Iterable

import torch
from torch import Tensor

# A loop that writes to a large cache would have it copied in every step.
_MOST_ELEMENTS = 1 << 24


class Rollback:
    """Keeps what a call overwrites in its arguments and its state, and where PyTorch's generator stood."""

    def __init__(self) -> None:
        self.is_possible = True
        """False once the call has had an effect of another kind."""
        self._room = _MOST_ELEMENTS
        self._copies: list[tuple[Tensor, tuple[int, ...], Tensor]] = []
        self._generator: tuple[Tensor, Tensor] | None = None
        """Its state before the first draw, and after the latest."""

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Copy tensors that are about to be written to."""
        for tensor in tensors:
            self._room -= tensor.numel()
            self.is_possible &= self._room >= 0
            if self.is_possible:
                self.add(tensor, tensor.detach().clone())

    def add(self, tensor: Tensor, copy: Tensor) -> None:
        self._copies.append((tensor, _geometry(tensor), copy))

    def note_draw(self, before: Tensor, after: Tensor) -> None:
        """A draw by another thread in between must not be taken back, or that thread would get its numbers twice."""
        first, latest = self._generator or (before, before)
        self._generator, self.is_possible = (first, after), self.is_possible and latest.equal(before)

    def run(self) -> bool:
        """Take back all effects and return True, or else none."""
        is_latest = self._generator is None or self._generator[1].equal(torch.default_generator.get_state())
        are_plain = all(
            _geometry(tensor) == geometry and not tensor.requires_grad and 0 not in tensor.stride()
            for tensor, geometry, _ in self._copies
        )
        if not (self.is_possible and is_latest and are_plain):
            return False
        if self._generator:
            torch.default_generator.set_state(self._generator[0])
        for tensor, _, copy in reversed(self._copies):
            tensor.data.copy_(copy)
        return True


def _geometry(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *tensor.shape, *tensor.stride()
