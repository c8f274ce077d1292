"""The library's errors."""


class FaltungError(Exception):
    """Base of all of the library's errors."""


class ShapeError(FaltungError, ValueError):
    """Shapes or options do not fit.

    A stride, dilation, padding or size is at most 2^48, and a result at most 2^62 bytes. A single call's smaller result
    that the machine cannot hold is a `MemoryError`.
    """


class DTypeError(FaltungError, TypeError):
    """A type or a kind of array that is not taken.

    Examples are complex, object, masked, sparse and meta arrays, JAX's tracers, and uint64 with a signed integer.
    """


class OutOfRangeError(FaltungError, IndexError):
    """An index that a network was given, or has computed, lies outside its axis; or an integer divisor is 0.

    The message names the node, and no memory is touched.
    """


class UnsupportedError(FaltungError):
    """A forced algorithm, or a device, cannot take this problem."""
