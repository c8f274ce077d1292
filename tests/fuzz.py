"""Hold every operation and algorithm to its definition on random cases, with operands against guard pages.

    python tests/fuzz.py --cases 500 --seed 1 --algorithm direct --function conv conv_transpose
    python tests/fuzz.py --algorithm direct --replay "Case(function='conv', x=(1, 3, 9), w=(4, 3, 2))"

A failure, or a crash, prints the command that repeats it.
"""

import argparse
import collections
import faulthandler
import itertools
import multiprocessing
import random
import sys
import time
import traceback
from contextlib import nullcontext
from dataclasses import replace

import faltung
from support import windows
from support.cases import ALGORITHMS, FUNCTIONS, Case
from support.choices import random_choices
from support.filters import FilterCase, random_filter_case
from support.generator import PRODUCTS, random_case, resized, with_realistic_data
from support.quantized import QuantizedCase, random_quantized_case

# `generic` takes seconds on the largest cases, and has no blocks whose edges they would try.
_GENERIC_PRODUCTS = 5_000_000
_OTHERS = (*windows.FUNCTIONS, "ndimage", "conv_quantized")
_KINDS = (Case, FilterCase, QuantizedCase, windows.WindowCase)


def family(source, arguments):
    """A case, and variants of it with other sizes, strides and values, which mostly reuse its kernels."""
    function, variants = source.choice(arguments.function), range(arguments.variants)
    if function == "ndimage":
        case = random_filter_case(source)
        return [case, *(replace(case, seed=source.randrange(10**6)) for _ in variants)]
    if function == "conv_quantized":
        case = random_quantized_case(source, "large" if source.random() < arguments.large else "small")
        return [case, *(replace(case, seed=source.randrange(10**6)) for _ in variants)]
    if function in windows.FUNCTIONS:
        case = windows.random_window_case(function, source.randrange(10**6))
        return [case, *(replace(case, x=(1 + n % 3, *case.x[1:]), seed=source.randrange(10**6)) for n in variants)]
    size = "odd" if source.random() < arguments.odd else "large" if source.random() < arguments.large else "small"
    case = random_case(source, size, [function])
    cases = [case, *(resized(source, case) for _ in variants if case.products <= PRODUCTS["small"])]
    return [with_realistic_data(source, each) if source.random() < arguments.realistic else each for each in cases]


def attempts(arguments):
    """Pairs of a case and an algorithm (None unless it is a convolution), without end unless one is replayed."""
    sources = (random.Random(f"{arguments.seed}/{number}") for number in itertools.count())
    cases = itertools.chain.from_iterable(family(source, arguments) for source in sources)
    if arguments.replay:
        cases = [eval(arguments.replay, {kind.__name__: kind for kind in _KINDS})]
    for case in cases:
        for algorithm in (
            arguments.algorithm or ("auto", *ALGORITHMS) if isinstance(case, (Case, QuantizedCase)) else [None]
        ):
            if algorithm != "generic" or case.products <= _GENERIC_PRODUCTS:
                yield case, algorithm


def fuzz(arguments, current):
    faulthandler.enable()
    faltung.set_num_threads(arguments.threads)
    passed, failed, deadline = collections.Counter(), 0, time.monotonic() + arguments.seconds
    for case, algorithm in attempts(arguments):
        if passed.total() + failed >= arguments.cases or failed >= arguments.failures or time.monotonic() > deadline:
            break
        forced = f" --algorithm {algorithm}" if algorithm else ""
        is_by_lot = random.Random(case.seed).random() < arguments.by_lot
        current.value = f'python tests/fuzz.py{forced} --by-lot {is_by_lot:d} --replay "{case}"'.encode()
        try:
            if algorithm:
                with random_choices(case.seed) if is_by_lot else nullcontext():
                    passed[algorithm] += case.check(algorithm, may_decline=True)
            else:
                case.check()
                passed[case.function] += 1
        except Exception as error:
            failed += 1
            detail = error if isinstance(error, AssertionError) and error.args else traceback.format_exc(-4)
            print(f"FAILED {current.value.decode()}\n  {detail}\n", flush=True)
    print(f"{passed.total()} passed, {failed} failed: {dict(passed)}")
    sys.exit(bool(failed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=200, help="checks to make; a declined case does not count")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--failures", type=int, default=5, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--algorithm", nargs="+", choices=(*ALGORITHMS, "auto", "exact"), help="default: auto and each one"
    )
    parser.add_argument("--function", nargs="+", choices=FUNCTIONS + _OTHERS, help="default: all that apply")
    parser.add_argument("--large", type=float, default=0.25, help="the share of cases that span many blocks")
    parser.add_argument("--odd", type=float, default=0.3, help="the share with long strides or few windows")
    parser.add_argument("--realistic", type=float, default=0.5, help="the share with masks, holes and wide ranges")
    parser.add_argument("--by-lot", type=float, default=0.5, help="the share with random schedules, tiles and blocks")
    parser.add_argument("--variants", type=int, default=0, help="repeat each small case at this many other sizes")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--replay", help="a case as a failure prints it")
    arguments = parser.parse_args()
    arguments.function = arguments.function or (FUNCTIONS if arguments.algorithm else 2 * FUNCTIONS + _OTHERS)
    current = multiprocessing.RawArray("c", 4096)
    child = multiprocessing.Process(target=fuzz, args=(arguments, current), daemon=True)
    child.start()
    child.join()
    if child.exitcode < 0:
        print(f"CRASHED with signal {-child.exitcode}: {current.value.decode()}")
    sys.exit(bool(child.exitcode))


if __name__ == "__main__":
    main()
