"""Which outputs each node of a network owes after any number of samples, and what it must keep for the next ones."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.symbolic import Index, maximum, minimum, where
from faltung.graph.ir import Value
from faltung.graph.streaming.lengths import AnyLength
from faltung.graph.streaming.members import Membership, refusal
from faltung.graph.streaming.pulses import Excerpt, Pulse, Recurring

# The network is described for about this length, which the usual strides divide.
_LONG = 2**8 * 3**2 * 5**2 * 7
# Where lengths up to this take other branches of the model, so many of those are looked at before the stream starts.
_LONGEST_PROBE, _PROBED_BRANCHES = 1 << 21, 6


class _Counts(np.ndarray):
    """A count for each number of samples, which `minimum` and its kin take."""

    def select(self, a: Any, b: Any) -> Any:
        return np.where(self, a, b).view(_Counts)


class StreamSchedule:
    """A network's streaming values, with the sizes of a long input, and their halos.

    It refuses a network that computes anything else at another length. It probes lengths when it is made, and
    `check_whole` settles the length that an input turns out to have.
    """

    def __init__(self, build: Callable[..., Sequence[Any]], shape: Sequence[int], axis: int, algorithm: str) -> None:
        self._axis, self._network = axis, AnyLength(build, shape, axis, algorithm)
        self._length = self._network.taken_from(_LONG)
        result = self._network.result_at(self._length)
        try:
            self._longer = self._network.result_at(self._network.taken_from(2 * self._length))
        except ShapeError:
            raise UnsupportedError("this network cannot stream: it takes only one length") from None
        self.graph = Membership(result, self._longer, axis)
        self.members = self.graph.members
        self.period = self._period()
        self.warm_up = self._measure_halos()
        """From this many samples on, everything repeats with the period."""
        self.short = 2 * (self.warm_up + self.period) + 2
        """Up to this length a network may take other branches, as where a padding is wider than its input."""
        self._probe()

    def check_whole(self, samples: int) -> None:
        """Raise unless the stream computes what the network does for a whole input of this length."""
        other = Membership(self._network.result_at(samples), self._longer, self._axis)
        for node, mine, theirs in itertools.zip_longest(self.graph.nodes, self.graph.outline(), other.outline()):
            if mine != theirs:
                raise refusal(node or other.result.node, "what it does depends on the input's whole length")
        # A stream pads only what has samples, whereas a short input may be cropped to nothing and then padded.
        for (value, count), whole in zip(self.counts(samples, ended=True).items(), other.members, strict=True):
            if count != whole.shape[self.members[value].axis]:
                raise refusal(value.node, "its outputs do not keep pace with the samples")

    def counts(self, samples: Index, ended: bool = False) -> dict[Value, Index]:
        """The outputs of each streaming value that are final after this many samples."""
        counts: dict[Value, Index] = {}
        for value, member in self.members.items():
            counts[value] = samples
            for number, (_, source, pulse) in enumerate(member.inputs):
                count = had = counts[source]
                if type(pulse) not in (Pulse, Recurring):
                    count = where(had > 0, maximum(pulse.total(had) if ended else pulse.final(had), 0), 0)
                counts[value] = minimum(counts[value], count) if number else count
            for excerpt in member.awaited:
                counts[value] = counts[value] * minimum(counts[excerpt], 1)
        return counts

    def _probe(self) -> None:
        """Compare the network at lengths of every residue and magnitude, and at some that fail its guards."""
        turns = (2**power // self.period for power in range(3, _LONGEST_PROBE.bit_length(), 2))
        shortest = self.short + 1 + (self._length - self.short - 1) % self.period
        near = (self._length + more for more in (1, 2, 3, 5, self.period, 3 * self.period))
        for length in {shortest, *(shortest + turn * self.period for turn in turns), *near}:
            with suppress(ShapeError):
                self.check_whole(length)
        spread = np.geomspace(shortest, max(_LONGEST_PROBE, shortest), 1 << 10).astype(np.int64)
        lengths = np.union1d(spread + (shortest - spread) % self.period, shortest + np.arange(1 << 12))
        for _ in range(_PROBED_BRANCHES):
            if len(lengths := self._network.undescribed(lengths)):
                with suppress(ShapeError):
                    self.check_whole(int(lengths[-1]))

    def _period(self) -> int:
        rates: dict[Value, Fraction] = {}
        for value, member in self.members.items():
            rates[value] = next((rates[source] * pulse.rate for _, source, pulse in member.inputs), Fraction(1))
        return math.lcm(*(rate.denominator for rate in rates.values()))

    def _measure_halos(self) -> int:
        """Set each member's halo, and return the warm-up."""
        warm_up, reach = 0, 64
        while True:
            samples: Any = np.arange(reach).view(_Counts)
            counts = self.counts(samples)
            for value, member in self.members.items():
                for position, source, pulse in member.inputs:
                    first, kept = pulse.first(counts[value], counts[source]), self.members[source]
                    if position is not None:
                        kept.halo = max(kept.halo, int(np.max(counts[source] - maximum(first, 0))))
                    is_due = not (isinstance(pulse, Excerpt) and pulse.start < 0)
                    is_early = (first < 0) | ((counts[value] == 0) & is_due) | (counts[source] < pulse.least)
                    warm_up = max(warm_up, int(np.sum(is_early)))
                if member.is_excerpt:
                    member.halo = value.shape[member.axis]
            if warm_up + 2 * self.period < reach:
                return warm_up
            if reach > 4 * _LONGEST_PROBE:
                raise UnsupportedError(f"this network cannot stream: it gives no steady output within {reach} samples")
            reach *= 4
