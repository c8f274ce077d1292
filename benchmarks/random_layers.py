"""Race random layers against PyTorch in all three passes, and show where we lose. Every third layer has an odd shape.

python benchmarks/random_layers.py --layers 200 --seed 0
"""

import argparse
import random
import statistics
import timeit

from selection import FLOPS, as_flags, realistic_layer

from faltung.bench import peers
from faltung.bench.case import Settings
from faltung.bench.conv_cases import ConvCase, OurCall
from faltung.bench.layer import Layer

PASSES = {"call": "y", "grad_input": "x", "grad_weight": "w"}


def odd_layer(source):
    pick = source.choice
    batch, wide, few, side = pick([1, 4, 32]), pick([64, 100, 256, 513]), pick([1, 2, 3]), pick([4, 7, 12, 30])
    hop, width = pick([16, 64, 160, 256]), pick([40, 120, 300])
    return pick(
        [
            Layer((batch, 1, 50, width), wide, (pick([2, 3, 5]), width)),  # a text classifier
            Layer((batch, 1, 50, width), wide, (3, width - few)),
            Layer((batch, wide, side, side), wide, side),  # a linear layer
            Layer((batch, wide, few, few), wide, 4, transposed=True),  # a generator's first
            Layer((batch, wide, pick([50, 400])), 1, hop * pick([1, 2, 4]), hop, transposed=True),  # overlap-add
            Layer((batch, 1, 16000), wide, hop * pick([1, 2, 4]), hop),  # a spectrogram
            Layer((batch, wide, pick([200, 900]), few), wide, (5, 1), (pick([1, 3]), 1), (2, 0)),  # a discriminator
            Layer((batch, wide, side, side), wide, 3, 1, 12, 12),
            Layer((batch, wide, few, few), wide, 3, 1, 1),
            Layer((batch, 64, side * 4, side * 4), 64, pick([(1, 7), (7, 1)]), groups=pick([1, 64])),
        ]
    )


def speedup(layer, mode):
    settings = Settings(mode, peers=("torch",))
    operands = list(map(settings.operand, ConvCase("", "", layer).operands(settings)))
    ours = OurCall(layer, mode, "auto", *operands)
    runs, best = [ours(), peers.pytorch(layer, PASSES[mode], *operands)], [1e9, 1e9]
    for number, run in list(enumerate(runs)) * 3:
        repeat = max(1, min(20, int(0.01 / best[number])))
        best[number] = min(best[number], *timeit.repeat(run, number=1, repeat=repeat))
    return best[1] / best[0], best[0], ours.chosen()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    source, layers = random.Random(arguments.seed), []
    while len(layers) < arguments.layers:
        layer = realistic_layer(source) if len(layers) % 3 else odd_layer(source)
        layers += [layer] * (FLOPS[0] <= layer.flops <= FLOPS[1])
    for mode in PASSES:
        rows = sorted((*speedup(layer, mode), as_flags(layer)) for layer in layers)
        losses = [row for row in rows if row[0] < 0.9]
        mean = statistics.geometric_mean(row[0] for row in rows)
        print(f"{mode}: geometric mean {mean:.2f}, {len(losses)} of {len(rows)} layers below 0.9", flush=True)
        for ratio, seconds, algorithm, flags in losses:
            print(f"  {ratio:.2f}x {seconds * 1e3:7.2f} ms  {algorithm:9} {flags}")


if __name__ == "__main__":
    main()
