"""The inner loops that other cores get, and by `llvm-mca` the share of their time that the multiply-adds alone take."""

import multiprocessing
import re
import subprocess
import sys

import numpy as np

import faltung
from faltung.cpu.machine import current_machine
from support import foreign

CORES = {
    **dict.fromkeys(("skylake-avx512", "sapphirerapids", "znver4"), "avx512"),
    **dict.fromkeys(("neoverse-n1", "neoverse-v2", "apple-m1"), "neon"),
}
_LEAST_SHARE = 0.6


def multiply_adds(loop):
    return [line for line in loop if re.search("vfmadd|fmla", line)]


def cycles(program, target, instructions):
    command = [program, f"-mtriple={target.triple}", f"-mcpu={target.cpu}"]
    report = subprocess.run(command, input="\n".join(instructions), text=True, capture_output=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1])


def shares(program, cpu):
    listings = foreign.collect_assembly(CORES[cpu], cpu=cpu)
    machine, found = current_machine(), []
    for layout, taps in (("NHWC", 1), ("NCHW", 3)):
        listings.clear()
        x = np.ones((1, 56, 56, 192) if layout == "NHWC" else (1, 192, 56, 56), np.float32)
        faltung.conv(x, np.ones((192, 192, taps, taps), np.float32), layout=layout, algorithm="direct")
        loops = [loop for listing in listings for loop in foreign.innermost_loops(listing)]
        loop = max(loops, key=lambda loop: len(multiply_adds(loop)))[1:-1]
        found.append(cycles(program, machine.target, multiply_adds(loop)) / cycles(program, machine.target, loop))
    return found


if __name__ == "__main__":
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        results = {cpu: pool.apply(shares, (sys.argv[1], cpu)) for cpu in CORES}
    for cpu, (along_channels, along_positions) in results.items():
        print(f"{cpu:16}along channels {along_channels:.0%}, along positions {along_positions:.0%}")
    sys.exit(min(map(max, results.values())) < _LEAST_SHARE)
