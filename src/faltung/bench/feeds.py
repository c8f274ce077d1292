"""The inputs of a user's ONNX model, as the command line gives them: by sizes, or in a file."""

import argparse
import importlib
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from faltung.core.allocation import check_fits
from faltung.core.dtypes import DType, is_float
from faltung.core.errors import ShapeError, UnsupportedError

MOST_SIZE = 2**31
_NUMPY_NAMES = {"float": "float32", "double": "float64"}

Feed = dict[str, np.ndarray]


def open_session(path: Path, algorithm: str, precision: str = "float32") -> Any:
    try:
        front_end = importlib.import_module("faltung.onnx")
    except ImportError as error:
        raise UnsupportedError(str(error)) from error
    return front_end.InferenceSession(path, algorithm=algorithm, precision=precision)


def named_range(text: str) -> tuple[str, range]:
    """Parse the value of --size."""
    name, _, numbers = text.rpartition("=")
    parts = [int(part) if part.isdecimal() else 0 for part in numbers.split(":")]
    low, high, step = (*parts, 1)[:3] if len(parts) > 1 else (parts[0], parts[0], 1)
    if not (name and len(parts) <= 3 and 0 < low <= high <= MOST_SIZE and step):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE or NAME=LOW:HIGH[:STEP], from 1 to {MOST_SIZE}")
    return name, range(low, high + 1, step)


def read_feed(path: Path | None) -> Feed:
    if path is None:
        return {}
    advice = "write it with numpy.savez(file, name=array), naming each input"
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ShapeError(f"--feed {path} is not an .npz file; {advice}")
    try:
        with np.load(path) as archive:
            feed = dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ShapeError(f"--feed {path} cannot be read ({error}); {advice}") from error
    if not all(isinstance(value, np.ndarray) for value in feed.values()):
        raise ShapeError(f"--feed {path} holds files that are not arrays; {advice}")
    return feed


def element_type(declared: Any) -> DType:
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype(_NUMPY_NAMES.get(name, name))
    except (TypeError, ValueError, SyntaxError):
        raise ShapeError(f"input {declared.name!r} is a {declared.type}; give it with --feed") from None


def axes_of(declared: Any) -> list[int | str]:
    """Return each axis's size, or the name by which --size gives it."""
    return [f"{declared.name}.{axis}" if size is None else size for axis, size in enumerate(declared.shape)]


def check_named(inputs: Sequence[Any], names: Collection[str]) -> None:
    free = {axis for each in inputs for axis in axes_of(each) if isinstance(axis, str)}
    if free != set(names):
        raise ShapeError(f"--size names the axes {sorted(names)}, but the model's free axes are {sorted(free)}")


def noise(shape: Sequence[int]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def made_up(declared: Any, shape: Sequence[int], floats: Callable[[Sequence[int]], np.ndarray] = noise) -> np.ndarray:
    """Return a value for an input. Integers are ones, which most models take as a token, a length or a mask."""
    dtype = element_type(declared)
    check_fits(f"input {declared.name!r}", shape, dtype)
    return floats(shape).astype(dtype, copy=False) if is_float(dtype) else np.ones(shape, dtype)


def sized_feed(
    inputs: Sequence[Any], sizes: Mapping[Any, int], floats: Callable[[Sequence[int]], np.ndarray] = noise
) -> Feed:
    """Return values for these inputs, whose free axes have `sizes`."""
    shapes = [[sizes[axis] if isinstance(axis, str) else axis for axis in axes_of(each)] for each in inputs]
    return {each.name: made_up(each, shape, floats) for each, shape in zip(inputs, shapes, strict=True)}
