"""How close algorithm="auto" comes to the best forced algorithm, over random realistic layers.

    python benchmarks/selection.py --layers 100 --mode prepared --seed 0

The targets are 1.10 in geometric mean and 1.5 at worst. Run it on an idle machine.
"""

import argparse
import math
import random
import statistics
import sys
import timeit
from dataclasses import fields

from faltung.bench.case import MODES, Settings
from faltung.bench.conv_cases import ConvCase, OurCall
from faltung.bench.layer import Layer
from faltung.cpu.conv import CONVOLUTIONS

WIDTHS = (16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024)
FLOPS = (5e6, 2e9)
MOST_ELEMENTS = 8_000_000
# Each algorithm keeps its best time. Where "auto" seems behind after two rounds, more tell a loss from a slow spell.
MOST_ROUNDS = 10


def draw_layer(source):
    pick, rank = source.choice, source.choices([1, 2, 3], [3, 6, 1])[0]
    side = pick(
        [(100, 250, 500, 1000, 3000, 8000, 24000), (7, 14, 20, 28, 32, 56, 64, 112, 224), (8, 16, 24)][rank - 1]
    )
    inputs, groups, dilation, stride = pick(WIDTHS), 1, 1, pick([1, 1, 1, 2])
    outputs = pick([inputs, inputs, 2 * inputs, inputs // 2, pick(WIDTHS)])
    kernel = pick([(3, 3, 5, 7, 9, 11), (3, 3, 3, 3, 5), (3,)][rank - 1])
    kind = pick(["dense"] * 4 + ["pointwise", "dilated", "stem", "head", "grouped", "depthwise", "up", "filter"])
    if kind == "pointwise":
        kernel = 1
    elif kind == "dilated":
        dilation, stride = pick([2, 3, 4, 6]), 1
    elif kind == "stem":
        inputs, outputs, kernel = pick([1, 3, 4]), pick(WIDTHS[:7]), pick([3, 5, 7])
    elif kind == "head":
        outputs, stride = pick([1, 2, 3]), 1
    elif kind == "grouped":
        groups = pick([2, 4, 8, 32])
    elif kind == "depthwise":
        groups, outputs, kernel = inputs, inputs, pick([3, 3, 5, 7] + [4, 15, 31] * (rank < 3))
    elif kind == "filter":
        inputs, outputs, stride, side = 1, pick([1, 1, 4]), 1, side * (16, 4, 4)[rank - 1]
        kernel = pick([(15, 63, 255, 1023), (3, 5, 11, 21, 41), (3, 5, 9)][rank - 1])
    shape = (pick([1, 1, 1, 2, 4, 8]), inputs, *[side] * rank)
    if kind == "up":
        stride = pick([2, 2, 4, 8] if rank == 1 else [2])
        kernel = stride * pick([1, 2])
        return Layer(shape, pick([outputs, outputs, 3]), kernel, stride, (kernel - stride) // 2, transposed=True)
    return Layer(shape, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups)


def realistic_layer(source):
    while True:
        layer = draw_layer(source)
        if layer.input[1] % layer.groups or layer.out_channels % layer.groups:
            continue
        if FLOPS[0] <= layer.flops <= FLOPS[1] and max(map(math.prod, (layer.input, layer.output))) <= MOST_ELEMENTS:
            return layer


def measure(layer, settings, hopeless, slot):
    """The algorithm that "auto" picks, each one's estimated cost, and the seconds of those worth timing."""
    operands = ConvCase("", "", layer).operands(settings)
    auto = OurCall(layer, settings.mode, "auto", *operands)
    problem, chosen, costs = auto.problem(), auto.chosen(), {}
    for algorithm in CONVOLUTIONS:
        if not algorithm.why_unsupported(problem):
            costs[algorithm.name] = min(algorithm.cost(problem), costs.get(algorithm.name, math.inf))
    hopeful = [name for name, cost in costs.items() if cost <= hopeless * min(costs.values())]
    runs = {name: OurCall(layer, settings.mode, name, *operands)() for name in hopeful}
    for run in runs.values():
        run()
    seconds = {name: timeit.timeit(run, number=1) for name, run in runs.items()}
    for number in range(MOST_ROUNDS):
        if number >= 2 and seconds[chosen] < 1.1 * min(seconds.values()):
            break
        for name, run in runs.items():
            repeat = max(2, min(200, int(slot / seconds[name])))
            seconds[name] = min(seconds[name], *timeit.repeat(run, number=1, repeat=repeat))
    return chosen, costs, seconds


def as_flags(layer):
    given = {field.name: value for field in fields(layer) if (value := getattr(layer, field.name)) != field.default}
    text = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in given.items())
    return text.replace(" True", "").replace(", ", ",").replace("(", "").replace(")", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=100)
    parser.add_argument("--mode", choices=MODES, default="prepared")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hopeless", type=float, default=4, help="skip algorithms estimated this many times the best")
    parser.add_argument("--slot", type=float, default=0.03, help="seconds for each algorithm in each round")
    parser.add_argument("--worst", type=int, default=12, help="layers to show")
    arguments = parser.parse_args()
    source, rows = random.Random(arguments.seed), []
    settings = Settings(arguments.mode, channels_last=arguments.channels_last)
    for _ in range(arguments.layers):
        layer = realistic_layer(source)
        chosen, costs, seconds = measure(layer, settings, arguments.hopeless, arguments.slot)
        rows.append((seconds[chosen] / min(seconds.values()), layer, chosen, costs, seconds))
        print(".", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    rows.sort(key=lambda row: -row[0])
    for ratio, layer, chosen, costs, seconds in rows[: arguments.worst]:
        print(f"{ratio:.2f}x  {as_flags(layer)}")
        for name in sorted(costs, key=costs.get):
            timed = f"{seconds[name] * 1e3:8.3f} ms" if name in seconds else "not timed"
            print(
                f"    {name:10}{timed:>12}, estimated cost {costs[name] / 1e6:9.2f} M{'  <- auto' * (name == chosen)}"
            )
    mean, skipped = statistics.geometric_mean(row[0] for row in rows), sum(len(r[3]) - len(r[4]) for r in rows)
    print(f"auto over the best timed algorithm, {len(rows)} layers: geometric mean {mean:.3f}, worst {rows[0][0]:.2f}")
    print(f"Not timed: {skipped} candidates whose estimated cost is over {arguments.hopeless:g} times the lowest.")
    sys.exit(mean > 1.1 or rows[0][0] > 1.5)


if __name__ == "__main__":
    main()
