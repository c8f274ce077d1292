"""From a kernel to loaded machine code, by way of the caches in memory and on disk."""

import ctypes
import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from faltung.core.cache import BoundedCache
from faltung.core.settings import state
from faltung.cpu.jit import disk_cache
from faltung.cpu.jit.kernel import Kernel
from faltung.cpu.jit.target import Target, current_target


class Code:
    """A compiled function. It is unloaded once neither a plan nor other code refers to it."""

    def __init__(self, symbol: str, image: bytes, callees: list["Code"], target: Target) -> None:
        self.symbol, self.image, self.callees = symbol, image, callees
        self.address = 0
        if target == current_target():
            library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(symbol)
            for callee in callees:
                library.import_symbol(callee.symbol, callee.address)
            tracker = library.link(_engine(), f"library{next(_library_numbers)}")
            self.address = tracker[symbol]
            # A finalizer can run anywhere, and workers may be in this code at exit: only `obtain` unloads.
            weakref.finalize(self, _unused.append, tracker).atexit = False

    def as_function(self, *parameters: Any) -> Callable[..., None]:
        """For Python to call, without the GIL. The parameters are ctypes' types."""
        function: Any = ctypes.CFUNCTYPE(None, *parameters)(self.address)
        function.code = self
        return function  # type: ignore[no-any-return]


# LLVM's context is not thread-safe, and a child must not inherit it half changed.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=lambda: _renew_lock()
    )

_recent: BoundedCache[Hashable, Code] = BoundedCache(1024)
_loaded: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_unused: list[Any] = []
_library_numbers = itertools.count()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


@cache
def machine(target: Target, optimise: bool = True) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2 * optimise, reloc="pic", codemodel="small")


@cache
def _engine() -> Any:
    return llvm.create_lljit_compiler(machine(current_target()))


@cache
def _fingerprint(target: Target) -> bytes:
    """Changes with the emitting code, LLVM and the processor."""
    digest = hashlib.sha256(repr((llvm.llvm_version_info, target)).encode())
    package = Path(__file__).parents[2]
    for folder, folders, names in itertools.chain(*(os.walk(package / part) for part in ("core", "cpu"))):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.digest()


def obtain(name: str, key: Hashable, target: Target, build: Callable[[str], Kernel]) -> Code:
    """The code that `key` identifies. Only if no cache has it is `build` called, with the symbol to define."""
    if code := _recent.get((key, target)):
        return code
    with _lock:
        while _unused:
            _unused.pop().close()
        symbol = f"{name}_{hashlib.sha256(_fingerprint(target) + repr(key).encode()).hexdigest()[:32]}"
        return _recent.remember((key, target), _find(symbol, target) or _compile(symbol, build(symbol)))


def _find(symbol: str, target: Target) -> Code | None:
    if code := _loaded.get(symbol):
        return code
    if (stored := disk_cache.read(symbol)) is None:
        return None
    names, _, image = stored.partition(b"\n")
    callees = []
    for name in names.decode().split():
        if (callee := _find(name, target)) is None:
            return None
        callees.append(callee)
    code = _loaded[symbol] = Code(symbol, image, callees, target)
    state.loaded_from_disk += 1
    return code


def _compile(symbol: str, k: Kernel) -> Code:
    module = k.builder.module
    module.triple = k.target.triple
    k.builder.function.attributes.add("nounwind")
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        image = machine(k.target, k.optimise).emit_object(parsed)
    disk_cache.write(symbol, " ".join(k.callees).encode() + b"\n" + image)
    code = _loaded[symbol] = Code(symbol, image, list(k.callees.values()), k.target)
    state.compiled += 1
    return code
