"""Which outputs of a sliding window the samples so far settle. Streams of layers and of networks share these counts."""

from dataclasses import dataclass
from fractions import Fraction

from faltung.core.symbolic import Index, minimum, where


@dataclass(frozen=True)
class WindowCounts:
    """Output p needs the `extent` samples from `p * stride - before` on. `after` more pad the end."""

    extent: int
    stride: int
    before: int
    after: int
    reflects: bool

    @property
    def rate(self) -> Fraction:
        """The outputs for each sample, in the long run."""
        return Fraction(1, self.stride)

    @property
    def least(self) -> int:
        """The samples that a whole input must have."""
        return max(self.before, self.after) + 1 if self.reflects else 1

    def total(self, samples: Index) -> Index:
        """The outputs of an input that ends here."""
        return (samples + self.before + self.after - self.extent) // self.stride + 1

    def final(self, samples: Index) -> Index:
        """The outputs that no later sample changes. There is at least one sample."""
        count = self.total(samples - max(self.after, 0))
        return where(samples > self.before, count, 0) if self.reflects else count

    def first(self, output: Index, samples: Index) -> Index:
        """The first sample that is needed from this output on. It is negative in the padding."""
        return minimum(output * self.stride - self.before, samples - 1 - self.after * self.reflects)


@dataclass(frozen=True)
class ScatterCounts:
    """Sample p adds to the `extent` outputs from `p * stride - before` on. `after` are cropped from the end.

    Its methods are those of `WindowCounts`.
    """

    extent: int
    stride: int
    before: int
    after: int

    @property
    def rate(self) -> Fraction:
        return Fraction(self.stride)

    def total(self, samples: Index) -> Index:
        return (samples - 1) * self.stride + self.extent - self.before - self.after

    def final(self, samples: Index) -> Index:
        return minimum(self.total(samples), samples * self.stride - self.before)

    def first(self, output: Index, samples: Index) -> Index:
        return minimum((output + self.before - max(self.extent - self.stride, 0)) // self.stride, samples - 1)

    def crop(self, first_sample: Index, samples: Index, first_output: Index, outputs: Index) -> tuple[Index, Index]:
        """What to crop before and after, so that just these samples give just these outputs."""
        before = first_output + self.before - first_sample * self.stride
        return before, (samples - 1) * self.stride + self.extent - before - outputs
