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
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import faltung
from faltung.bench import feeds
from faltung.core import disk_cache
from faltung.core.errors import FaltungError, ShapeError

# How many sizes in a row must need nothing new: where planning tells that, and where it takes a run of the model.
_PATIENCE = {False: 5000, True: 100}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path)
    parser.add_argument("--size", type=feeds.named_range, action="append", default=[], metavar="NAME=LOW:HIGH[:STEP]")
    parser.add_argument(
        "--feed", type=Path, metavar="FILE", help="inputs whose values matter, as numpy.savez writes them"
    )
    parser.add_argument("--algorithm", choices=("auto", "exact"), default="auto", help="as the session will have it")


def _combinations(ranges: Sequence[range], most: int) -> Iterator[tuple[int, ...]]:
    """Without end, unless there are at `most` so many. Small sizes come more often, since their families are narrow."""
    if math.prod(map(len, ranges)) <= most:
        yield from itertools.product(*ranges)
        return
    yield from itertools.product(*((each[0], each[-1]) for each in ranges))
    source = random.Random(0)
    while True:
        yield tuple(each[int((len(each) + 1) ** source.random() ** source.choice([0.3, 1])) - 1] for each in ranges)


def _zeros(shape: Sequence[int]) -> np.ndarray:
    """Their pages are not touched unless the model runs."""
    return np.zeros(shape, np.float32)


def run(arguments: argparse.Namespace) -> int:
    given, ranges = feeds.read_feed(arguments.feed), dict(arguments.size)
    disk_cache.create_for_all()
    session = feeds.open_session(arguments.model, arguments.algorithm)
    inputs = [each for each in session.get_inputs() if each.name not in given]
    feeds.check_named(inputs, ranges)
    importlib.import_module("faltung.cpu.runtime.native").launcher()
    tried, refusals, quiet, runs = 0, list[str](), 0, bool(session.report().delegated)
    for sizes in _combinations(list(ranges.values()), 4 * _PATIENCE[runs]):
        kernels = sum(faltung.cache_info()[:2])
        try:
            session.compile(given | feeds.sized_feed(inputs, dict(zip(ranges, sizes, strict=True)), _zeros))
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
