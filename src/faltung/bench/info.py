"""Show the processor, its measured peak, the threads and the cache."""

import argparse
import json
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import faltung
from faltung.core.dtypes import FLOAT32, FLOAT64

_PACKAGES = ("numpy", "llvmlite", "torch", "triton", "onnxruntime", "openvino", "ncnn")


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def machine() -> dict[str, Any]:
    """Return the facts of this machine that a published figure has to name."""
    # The command line loads the CPU's back end only for work on the CPU, so that a GPU needs no LLVM.
    from faltung.bench.peak import peak_flops
    from faltung.cpu.jit import current_target

    target, versions = current_target(), {"faltung": faltung.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "processor": _processor(),
        "target": target.cpu,
        "vector_bits": 8 * target.vector_bytes,
        "vector_registers": target.registers,
        "threads": faltung.get_num_threads(),
        "peak_gflops": {dtype.name: peak_flops(dtype) / 1e9 for dtype in (FLOAT32, FLOAT64)},
        "versions": versions,
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _cache() -> dict[str, Any]:
    from faltung.core import disk_cache, model_cache
    from faltung.cpu.target import current_target

    sizes, models = [status.st_size for _, status in disk_cache.files()], model_cache.folders()
    return {
        "folder": disk_cache.describe_folder(),
        "kernels": len(sizes),
        "bytes": sum(sizes),
        "limit_bytes": disk_cache.LIMIT_BYTES,
        "models": len(models),
        "model_bytes": sum(models.values()),
        "model_limit_bytes": model_cache.limit_bytes(),
        "ignored": disk_cache.why_unused(current_target().label),
    }


def run(arguments: argparse.Namespace) -> int:
    # Measuring the peak compiles, which changes the cache.
    cache, facts = _cache(), machine()
    if arguments.json:
        print(json.dumps(facts | {"cache": cache}, indent=2))
        return 0
    filled = f"{cache['bytes'] / 2**20:.1f} of {cache['limit_bytes'] >> 20} MiB"
    lines = {
        "processor": f"{facts['processor']} (kernels for {facts['target']})",
        "vectors": f"{facts['vector_bits']} bits, {facts['vector_registers']} registers",
        "threads": facts["threads"],
        "FMA peak": ", ".join(f"{peak:.0f} GFLOP/s in {name}" for name, peak in facts["peak_gflops"].items()),
        "cache": f"{cache['folder']}: {cache['kernels']} kernels, {filled}",
        "models": f"{cache['models']}, {cache['model_bytes'] / 2**20:.1f} of {cache['model_limit_bytes'] >> 20} MiB",
        "ignored": "; ".join(cache["ignored"]),
        "versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
    }
    print("\n".join(f"{name:11}{text}" for name, text in lines.items() if text))
    return 0
