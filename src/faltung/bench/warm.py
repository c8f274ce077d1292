"""Fill the kernel cache for an ONNX model, so that serving it compiles nothing.

    FALTUNG_CACHE_DIR=/opt/kernels faltung warm model.onnx --size batch=1:8 --size height=128:1024:32 --size width=640

Each free axis needs a size or a range LOW:HIGH[:STEP]. It has the name that the model gives it, or else INPUT.AXIS, as
in x.2. All combinations are tried if they are few. Otherwise the corners are, and then sizes at random until a long
run of them has needed no new kernel.
"""

import argparse
import importlib
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import faltung
from faltung.bench.model import element_type
from faltung.core import disk_cache
from faltung.core.arrays import Array
from faltung.core.errors import FaltungError, ShapeError

# How many sizes in a row must need nothing new: where planning tells that, and where it takes a run of the model.
_PATIENCE = {False: 5000, True: 100}


def _named_range(text: str) -> tuple[str, range]:
    name, _, numbers = text.rpartition("=")
    parts = [int(part) if part.isdecimal() else 0 for part in numbers.split(":")]
    low, high, step = (*parts, 1)[:3] if len(parts) > 1 else (parts[0], parts[0], 1)
    if not (name and len(parts) <= 3 and 0 < low <= high and step):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE or NAME=LOW:HIGH[:STEP]")
    return name, range(low, high + 1, step)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path)
    parser.add_argument("--size", type=_named_range, action="append", default=[], metavar="NAME=LOW:HIGH[:STEP]")
    parser.add_argument(
        "--feed", type=Path, metavar="FILE", help="inputs whose values matter, as numpy.savez writes them"
    )
    parser.add_argument("--algorithm", choices=("auto", "exact"), default="auto", help="as the session will have it")


def _axes(declared: Any) -> list[int | str]:
    return [f"{declared.name}.{axis}" if size is None else size for axis, size in enumerate(declared.shape)]


def _combinations(ranges: Sequence[range], most: int) -> Iterator[tuple[int, ...]]:
    """Without end, unless there are at `most` so many. Small sizes come more often, since their families are narrow."""
    if math.prod(map(len, ranges)) <= most:
        yield from itertools.product(*ranges)
        return
    yield from itertools.product(*((each[0], each[-1]) for each in ranges))
    source = random.Random(0)
    while True:
        yield tuple(each[int((len(each) + 1) ** source.random() ** source.choice([0.3, 1])) - 1] for each in ranges)


def _feed(inputs: Sequence[Any], sizes: Mapping[Any, int]) -> dict[str, Array]:
    """Floats are zeros, whose pages are not touched unless the model runs. Integers are ones, which serve as tokens."""
    types = map(element_type, inputs)
    return {
        each.name: (np.zeros if dtype.kind == "f" else np.ones)([sizes.get(axis, axis) for axis in _axes(each)], dtype)
        for each, dtype in zip(inputs, types, strict=True)
    }


def run(arguments: argparse.Namespace) -> int:
    disk_cache.create_for_all()
    session = importlib.import_module("faltung.onnx").InferenceSession(arguments.model, algorithm=arguments.algorithm)
    given, ranges = dict(np.load(arguments.feed)) if arguments.feed else {}, dict(arguments.size)
    inputs = [each for each in session.get_inputs() if each.name not in given]
    free = {axis for each in inputs for axis in _axes(each) if isinstance(axis, str)}
    if free != ranges.keys():
        raise ShapeError(f"--size names the axes {sorted(ranges)}, but the model's free axes are {sorted(free)}")
    importlib.import_module("faltung.cpu.runtime.native").launcher()
    tried, refusals, quiet, runs = 0, list[str](), 0, bool(session.report().delegated)
    for sizes in _combinations(list(ranges.values()), 4 * _PATIENCE[runs]):
        kernels = sum(faltung.cache_info()[:2])
        try:
            session.compile(given | _feed(inputs, dict(zip(ranges, sizes, strict=True))))
        except FaltungError as error:
            refusals.append(str(error))
        tried, quiet = tried + 1, quiet + 1 if kernels == sum(faltung.cache_info()[:2]) else 0
        if quiet >= _PATIENCE[runs] and math.prod(map(len, ranges.values())) > 4 * _PATIENCE[runs]:
            break
    if len(refusals) == tried:
        raise ShapeError(f"the model refuses all these sizes: {refusals[0]}")
    disk_cache.publish()
    sizes = [status.st_size for _, status in disk_cache.files()]
    print(f"Tried {tried} sizes. {disk_cache.folder()} holds {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB.")
    if refusals:
        print(f"The model refuses {len(refusals)} of the sizes, the first because {refusals[0]}")
    return 0
