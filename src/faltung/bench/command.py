"""Check real layers or your ONNX models, then time them beside the peers that are installed.

    faltung bench model.onnx                       against ONNX Runtime, step by step, and from a new process
    faltung bench model.onnx --size width=64:512   also on requests of changing size
    faltung bench                                  every convolution layer, with prepared weights
    faltung bench resnet depthwise --mode call     by family or part of a name, as one-shot calls
    faltung bench --input 1,64,56,56 --out-channels 64 --kernel 3 --padding 1 --mode grad_weight

Every contender gets the same operands and thread count. They take turns for several rounds, and each
keeps the median of its best round. ONNX Runtime, OpenVINO and ncnn race only prepared, channels-first
float32 layers. GFLOP/s counts direct summation, so Winograd and FFT can pass 100% of the peak.

The peers' telemetry is turned off. ONNX Runtime and OpenVINO also need the package onnx. The exit status is 1 if one of
our results is wrong.
"""

import argparse
import importlib.util
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TextIO

import faltung
from faltung.bench import conv_cases, feeds, info, peers, report, serving, window_cases
from faltung.bench.case import MODES, OURS, Case, Settings
from faltung.bench.layer import Layer
from faltung.bench.model import ModelCase
from faltung.bench.race import TOLERANCE, Outcome, race
from faltung.core.allocation import check_fits
from faltung.core.dtypes import BY_NAME, FLOAT64
from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.precision import Numerics

SUITES: dict[str, Sequence[Case]] = {"conv": conv_cases.CASES, "windows": window_cases.CASES}

_SIZE_HELP = "for each free axis of a model, the sizes of its requests"


def _sizes(text: str) -> tuple[int, ...]:
    try:
        sizes = tuple(map(int, text.replace("x", ",").split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of integers such as 3,3") from None
    if not all(0 <= size <= feeds.MOST_SIZE for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} has a number outside 0 to {feeds.MOST_SIZE}")
    return sizes


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds such as 0.1")
    return float(text)


def _per_axis(text: str) -> int | tuple[int, ...]:
    sizes = _sizes(text)
    return sizes[0] if len(sizes) == 1 else sizes


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= feeds.MOST_SIZE):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {feeds.MOST_SIZE}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", help="ONNX files, or families or parts of names (default: the whole suite)")
    add("--suite", choices=SUITES, default="conv", help="the kind of operation (default: conv)")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--sweep", action="store_true", help="with --device cuda: time each block shape of direct")
    add("--tf32", action="store_true", help="with --device cuda: let float32 use the tensor cores")
    add("--list", action="store_true", help="name the cases, and run nothing")
    add("--mode", choices=MODES, default="prepared", help="a layer object, a one-shot call, or a gradient")
    add("--dtype", choices=TOLERANCE, default="float32")
    add("--channels-last", action="store_true", help="lay every operand out with its channels innermost")
    add("--algorithm", choices=("auto", "exact", *faltung.algorithms()), default="auto")
    add(
        "--precision",
        choices=("float32", "bfloat16"),
        default="float32",
        help="for a model; bfloat16 frees OpenVINO too",
    )
    add("--peers", nargs="*", choices=peers.PEERS, help="whom to race; nobody if left empty (default: all installed)")
    add("--threads", type=_count, help="for every contender (default: all cores)")
    add("--rounds", type=_count, default=3)
    add("--slot", type=_seconds, default=0.08, metavar="SECONDS", help="for each contender in each round")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or print it instead of the table")
    add("--plot", type=Path, metavar="FILE", help="draw a chart, such as chart.png or chart.svg; needs matplotlib")
    add = parser.add_argument_group("a model or a layer of your own").add_argument
    add("--input", type=_sizes, metavar="N,C,...", help="the input's shape")
    add("--feed", type=Path, metavar="FILE", help="a model's inputs by name, as numpy.savez writes them")
    add("--size", type=feeds.named_range, action="append", default=[], metavar="NAME=LOW:HIGH[:STEP]", help=_SIZE_HELP)
    add("--requests", type=_count, default=24, metavar="N", help="of changing size (default: 24)")
    add("--startup", action=argparse.BooleanOptionalAction, default=True, help="time a model's first answer")
    add("--out-channels", type=_count, metavar="N")
    for name in ("kernel", "stride", "padding", "dilation", "output-padding"):
        add(f"--{name}", type=_per_axis, metavar="N[,N...]")
    add("--groups", type=_count, metavar="N")
    add("--transposed", action="store_true", default=None)


def _own_layer(arguments: argparse.Namespace) -> Layer | None:
    given = {field.name: value for field in fields(Layer) if (value := getattr(arguments, field.name)) is not None}
    if not given:
        return None
    if not {"input", "out_channels", "kernel"} <= given.keys() or len(given["input"]) < 3:
        raise ShapeError("a layer needs --input N,C,SIZE[,SIZE...], --out-channels and --kernel")
    if "output_padding" in given and "transposed" not in given:
        raise ShapeError("--output-padding needs --transposed")
    layer = Layer(**given)
    if layer.input[1] % layer.groups or layer.out_channels % layer.groups:
        raise ShapeError(f"--groups {layer.groups} must divide the input's channels and --out-channels")
    if not layer.flops:
        raise ShapeError("--input has an empty batch, which leaves nothing to time")
    for name, shape in (("the input", layer.input), ("the weight", layer.weight), ("the result", layer.output)):
        check_fits(name, shape, FLOAT64)
    return layer


def _names_models(arguments: argparse.Namespace) -> bool:
    return bool(arguments.names) and all(name.lower().endswith(".onnx") for name in arguments.names)


def _cases(arguments: argparse.Namespace) -> list[Case]:
    if _names_models(arguments):
        options = arguments.input, arguments.feed, Numerics(arguments.algorithm, arguments.precision)
        return [ModelCase(Path(name), *options, ranges=tuple(arguments.size)) for name in arguments.names]
    if arguments.feed or arguments.size or arguments.precision != "float32":
        raise ShapeError("--feed, --size and --precision are for models, whose files must end in .onnx")
    suite, names, layer = SUITES[arguments.suite], arguments.names, _own_layer(arguments)
    chosen = {name: [case for case in suite if name == case.family or name in case.name] for name in names}
    for name, matches in chosen.items():
        if not matches:
            raise ShapeError(f"no case of the suite {arguments.suite} matches {name!r}; --list names them")
    cases = [case for case in suite if any(case in matches for matches in chosen.values()) or not (names or layer)]
    return [*cases, conv_cases.ConvCase("custom", "custom", layer)] if layer else cases


def _settings(arguments: argparse.Namespace) -> Settings:
    inference = arguments.mode == "prepared" and arguments.dtype == "float32" and not arguments.channels_last
    wanted = ["torch"] if arguments.device == "cuda" else arguments.peers
    if wanted is None and _names_models(arguments):
        wanted = filter(peers.is_installed, ["onnxruntime", "openvino"])
    elif wanted is None:
        wanted = filter(peers.is_installed, peers.PEERS if inference and arguments.suite == "conv" else ["torch"])
    elif missing := [package for peer in wanted if not peers.is_installed(peer) for package in peers.PEERS[peer]]:
        raise UnsupportedError(f"those peers need the packages {', '.join(missing)}; install them, or name others")
    dtype = BY_NAME[arguments.dtype]
    return Settings(arguments.mode, dtype, arguments.channels_last, arguments.algorithm, (*wanted,), arguments.tf32)


def _check_flags(arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    if _names_models(arguments) and not peers.is_installed("onnxruntime"):
        raise UnsupportedError("a model needs the packages onnx and onnxruntime; install the extra `onnx`")
    layer_flags = arguments.mode, arguments.dtype, arguments.device, arguments.channels_last, arguments.kernel
    if _names_models(arguments) and layer_flags != ("prepared", "float32", "cpu", False, None):
        raise UnsupportedError("a model runs as its file says, on the CPU; leave the options of layers away")
    if (arguments.sweep or arguments.tf32) and arguments.device != "cuda":
        raise UnsupportedError(f"--{'sweep' if arguments.sweep else 'tf32'} needs --device cuda")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise UnsupportedError("--plot needs matplotlib; install it, or the extra `plot`")
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ShapeError(f"--plot is {arguments.plot} but must end in .png, .svg or .pdf")
    for path in (arguments.plot, arguments.json):
        if path and Path(path).is_dir():
            raise IsADirectoryError(f"{path} is a folder; name a file to write to")
        if path and not Path(path).parent.is_dir():
            raise FileNotFoundError(f"there is no folder {Path(path).parent} to write {Path(path).name} to")


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def _serve(case: ModelCase, arguments: argparse.Namespace, stream: TextIO) -> dict[str, Any]:
    """Measure and print a model's start and its changing sizes, and return the figures."""
    figures: dict[str, Any] = {}
    if arguments.startup:
        starts = serving.measure_starts(case)
        print("", case.name, serving.tabulate_starts(starts), sep="\n", file=stream)
        figures["start"] = {name: each._asdict() for name, each in starts.items()}
    if case.ranges:
        requests = serving.measure_requests(case, arguments.requests)
        print("", case.name, serving.tabulate_requests(requests), sep="\n", file=stream)
        figures["changing_sizes"] = {name: each._asdict() for name, each in requests.items()}
    return figures


def run(arguments: argparse.Namespace) -> int:
    cases = _cases(arguments)
    if arguments.list:
        print("\n".join(f"{case.name:24}{case.family}" for case in cases))
        return 0
    _check_flags(arguments)
    settings = _settings(arguments)
    faltung.set_num_threads(arguments.threads or faltung.get_num_threads())
    stream = sys.stderr if arguments.json == "-" else sys.stdout
    title = f"{settings.mode}, {settings.dtype}, channels-{'last' if settings.channels_last else 'first'}; "
    title, reference = ("", "ONNX Runtime") if _names_models(arguments) else (title, "float64")
    if arguments.device == "cuda":
        cuda_cases = importlib.import_module("faltung.bench.cuda_cases")
        machine, peak = cuda_cases.machine(), None
        cases, title = cuda_cases.cases(cases, settings, arguments.sweep), title + machine["processor"]
    else:
        machine = info.machine()
        peak = machine["peak_gflops"]["float64" if arguments.dtype == "float64" else "float32"]
        title += f"{machine['processor']}, {machine['threads']} threads, FMA peak {peak:.0f} GFLOP/s"
    table = report.TimesTable((OURS, *settings.peers), peak)
    print(title, table.header(), sep="\n", file=stream)
    outcomes: list[Outcome] = []
    for number, case in enumerate(cases, 1):
        _show_progress(f"[{number}/{len(cases)}] {case.name}")
        outcome = race(case, settings, arguments.rounds, arguments.slot)
        _show_progress("")
        if outcome:
            outcomes.append(outcome)
            print(table.row(outcome), file=stream, flush=True)
            if arguments.precision != "float32":
                print(report.errors(outcome), file=stream, flush=True)
    if not outcomes:
        raise UnsupportedError(f"none of these cases has the mode {settings.mode}")
    print(report.summary(outcomes, reference), file=stream)
    if arguments.sweep:
        print(cuda_cases.fitted_blocks(list(zip(cases, outcomes, strict=True)), settings), file=stream)
    if len(cases) == 1 and isinstance(cases[0], ModelCase) and peak:
        print("", cases[0].steps(peak * 1e9), sep="\n", file=stream)
    served = {case.name: _serve(case, arguments, stream) for case in cases if isinstance(case, ModelCase)}
    if arguments.json:
        names = ("suite", "device", "mode", "dtype", "channels_last", "algorithm", "precision", "rounds", "slot")
        record = {"machine": machine, "settings": {name: getattr(arguments, name) for name in names}}
        text = json.dumps(record | report.as_json(outcomes) | {"serving": served}, indent=2) + "\n"
        (sys.stdout.write if arguments.json == "-" else Path(arguments.json).write_text)(text)
    if arguments.plot:
        report.plot(outcomes, title, arguments.plot)
    return int(any(OURS not in outcome.seconds for outcome in outcomes))
