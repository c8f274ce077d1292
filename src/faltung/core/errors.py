"""The library's errors."""


class FaltungError(Exception):
    """Base of all of the library's errors."""


class ShapeError(FaltungError, ValueError):
    """Shapes or options do not fit."""


class DTypeError(FaltungError, TypeError):
    """A type or a kind of array that is not taken."""


class OutOfRangeError(FaltungError, IndexError):
    """An index that a network was given, or has computed, lies outside its axis; or an integer divisor is 0."""


class UnsupportedError(FaltungError):
    """A forced algorithm, or a device, cannot take this problem."""
