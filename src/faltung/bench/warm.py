"""Fill the cache for an ONNX model, so that serving it neither plans nor compiles.

    FALTUNG_CACHE_DIR=/opt/faltung faltung warm model.onnx --size batch=1:8 --size height=128:1024:32 --size width=640

Each free axis needs a size or a range LOW:HIGH[:STEP]. It has the name that the model gives it, or else INPUT.AXIS, as
in x.2. All combinations are tried if they are few. Otherwise the corners are, and then sizes at random until a long
run of them has needed no new plan.

Inputs are zeros, or ones if they are integers. Give those whose values matter with --feed.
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
from faltung.core import disk_cache, model_cache
from faltung.core.errors import FaltungError, ShapeError
from faltung.core.model_cache import ModelFolder
from faltung.graph.serialize import PLAN_SUFFIX

# How many sizes in a row must need nothing new: for a model of one graph, and for one that must run to tell.
_PATIENCE = {True: 5000, False: 100}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path)
    parser.add_argument("--size", type=feeds.named_range, action="append", default=[], metavar="NAME=LOW:HIGH[:STEP]")
    parser.add_argument(
        "--feed", type=Path, metavar="FILE", help="inputs whose values matter, as numpy.savez writes them"
    )
    parser.add_argument("--algorithm", choices=("auto", "exact"), default="auto", help="as the session will have it")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32", help="likewise")


def _combinations(ranges: Sequence[range], most: int) -> Iterator[tuple[int, ...]]:
    """Yield sizes without end, unless there are at `most` so many.

    Small sizes come more often, since their buckets are narrow.
    """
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
    session = feeds.open_session(arguments.model, arguments.algorithm, arguments.precision)
    inputs = [each for each in session.get_inputs() if each.name not in given]
    feeds.check_named(inputs, ranges)
    importlib.import_module("faltung.cpu.runtime.native").launcher()
    folder, route = getattr(session._model, "folder", None), getattr(session._model, "route", None)
    is_one_graph = route is not None and len(route.regions or ()) == 1

    def contents() -> tuple[int, int]:
        return sum(faltung.cache_info()[:2]), len(folder.names(PLAN_SUFFIX)) if folder else 0

    tried, refusals, quiet, patience = 0, list[str](), 0, _PATIENCE[is_one_graph]
    for sizes in _combinations(list(ranges.values()), 4 * patience):
        before = contents()
        try:
            session.compile(given | feeds.sized_feed(inputs, dict(zip(ranges, sizes, strict=True)), _zeros))
        except FaltungError as error:
            refusals.append(str(error))
        tried, quiet = tried + 1, quiet + 1 if contents() == before else 0
        if quiet >= patience and math.prod(map(len, ranges.values())) > 4 * patience:
            break
    if len(refusals) == tried:
        raise ShapeError(f"the model refuses all these sizes: {refusals[0]}")
    print(f"Tried {tried} sizes. {_publish(folder, arguments.model)}")
    if refusals:
        print(f"The model refuses {len(refusals)} of the sizes, the first because {refusals[0]}")
    return 0


def _publish(folder: ModelFolder | None, model: Path) -> str:
    """Let other users read what was saved, the weights only if they may read the model. Return a summary."""
    disk_cache.publish()
    kernels = [status.st_size for _, status in disk_cache.files()]
    summary = f"{disk_cache.folder()} holds {len(kernels)} kernels ({sum(kernels) / 1e6:.1f} MB)"
    if folder is None:
        return f"{summary}, but no plans of this model."
    folder.publish(model.stat().st_mode)
    size = model_cache.folders().get(folder.name, 0)
    summary += f", and {len(folder.names(PLAN_SUFFIX))} plans of this model with their weights ({size / 1e6:.1f} MB)."
    return summary + " Others did not fit; see FALTUNG_MODEL_CACHE_MIB." * (not folder.takes_more)
