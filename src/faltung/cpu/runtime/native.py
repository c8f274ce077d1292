"""The runtime's own machine code, which every program needs. It is cached as one image, which loads without LLVM."""

import ctypes
import marshal
from collections.abc import Callable
from functools import cache

from faltung.core import disk_cache
from faltung.core.settings import state
from faltung.cpu.loader import Image, LoadedImage
from faltung.cpu.target import code_fingerprint, current_target


@cache
def _loaded() -> LoadedImage:
    target = current_target()
    name = f"runtime_{code_fingerprint(target).hex()[:32]}"
    if stored := disk_cache.read(name, target.label):
        image = Image(*marshal.loads(stored))
        state.loaded_from_disk += 1
    else:
        image = _compile()
        disk_cache.write(name, target.label, marshal.dumps(tuple(image)))
    loaded = LoadedImage(image)
    # Workers may still spin in it while the interpreter frees its objects.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))
    return loaded


def _compile() -> Image:
    from faltung.cpu.jit import compiler
    from faltung.cpu.runtime import replay, scheduler
    from faltung.cpu.runtime.memory import table

    words = table([])
    with compiler.batch():
        codes = {
            "launch": scheduler.launch.compile(words),
            "attend": scheduler.attend.compile(words),
            "serve": scheduler.serve.compile(words, 0),
            "fork": scheduler.fork.compile(0, words),
            "microtask": scheduler.microtask.compile(0, 0, words),
            "replay": replay.replay.compile(words, 0, words),
        }
    image = compiler.link(codes.values())
    return image._replace(entries={name: image.entries[code.symbol] for name, code in codes.items()})


def address(name: str) -> int:
    """Return where one of the routines of `scheduler` or `replay` starts."""
    return _loaded().addresses[name]


@cache
def launcher() -> Callable[[bytes], None]:
    """Return `scheduler.launch`, which takes the bytes of a frame. Like the next, it runs without the GIL."""
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address("launch"))


@cache
def replayer() -> Callable[[int, int, int], None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address("replay"))
