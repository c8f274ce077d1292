"""From a kernel to loaded machine code, by way of the caches in memory and on disk."""

import ctypes
import hashlib
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from faltung.core import disk_cache
from faltung.core.cache import BoundedCache
from faltung.core.settings import state
from faltung.cpu.jit.kernel import Kernel
from faltung.cpu.target import Target, current_target

RECENT_BYTES = 32 << 20
"""Of the code that is kept for plans to come."""


class Code:
    """A compiled function. It is unloaded once neither a plan nor other code refers to it."""

    def __init__(self, symbol: str, image: bytes, callees: list["Code"], target: Target) -> None:
        self.symbol, self.image, self.callees = symbol, image, callees
        self.address = 0
        # The image is held here and loaded, with its instructions and its constants on pages of their own.
        self.bytes = 2 * (len(image) + mmap.PAGESIZE)
        if target == current_target():
            tracker = link(symbol, image, {callee.symbol: callee.address for callee in callees})
            self.address = tracker[symbol]
            # A finalizer can run anywhere, and workers may be in this code at exit: only `obtain` unloads.
            weakref.finalize(self, _unused.append, tracker).atexit = False

    def as_function(self, *parameters: Any) -> Callable[..., None]:
        """For Python to call, without the GIL. The parameters are ctypes' types."""
        function = ctypes.CFUNCTYPE(None, *parameters)(self.address)
        vars(function)["code"] = self
        return function


# LLVM's context is not thread-safe, and a child must not inherit it half changed.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=lambda: _renew_lock()
    )

_recent: BoundedCache[Hashable, Code] = BoundedCache(RECENT_BYTES)
_loaded: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_unused: list[Any] = []
_library_numbers = itertools.count()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def _is_windows(target: Target) -> bool:
    return "windows" in target.triple


def _object_triple(target: Target) -> str:
    """On Windows the objects are ELF, with Windows's calling convention: COFF has only 32 bits for some addresses.

    So has LLVM's code for Windows on Arm, whose convention is that of a bare processor without the register x18.
    """
    if not _is_windows(target):
        return target.triple
    return "aarch64-unknown-none-elf" if target.triple.startswith("aarch64") else f"{target.triple}-elf"


@cache
def machine(target: Target, optimise: bool = True) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(_object_triple(target))
    reloc, model = ("static", "large") if _is_windows(target) else ("pic", "small")
    features = target.features + ",+reserve-x18" * ("none" in family.triple)
    return family.create_target_machine(target.cpu, features, opt=2 * optimise, reloc=reloc, codemodel=model)


@cache
def _engine() -> Any:
    """The small code model reaches 2 GB, and a branch on AArch64 128 MB, while free pages may lie anywhere.

    JITLink gives all sections of an object one allocation, and a stub to each call that leaves it. LLVM's older linker
    allocates each kind of section by itself, and aborts the process when they land too far apart. On Windows llvmlite
    has only that one, so there all addresses have 64 bits.
    """
    return llvm.create_lljit_compiler(machine(current_target()), use_jit_link=not _is_windows(current_target()))


def link(symbol: str, image: bytes, callees: Mapping[str, int]) -> Any:
    """Load an object, given its callees' addresses. The result maps `symbol` to its own, until it is closed."""
    library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(symbol)
    for name, address in callees.items():
        library.import_symbol(name, address)
    return library.link(_engine(), f"library{next(_library_numbers)}")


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
        code = _find(symbol, target) or _compile(symbol, build(symbol))
        return _recent.remember((key, target), code, code.bytes)


def _find(symbol: str, target: Target) -> Code | None:
    if code := _loaded.get(symbol):
        return code
    if (stored := disk_cache.read(symbol, target.label)) is None:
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
    module.triple = _object_triple(k.target)
    k.builder.function.attributes.add("nounwind")
    if "none" in module.triple:
        # Windows grows a stack one page at a time. llvmlite's own `add` does not know the attribute.
        set.add(k.builder.function.attributes, '"probe-stack"="inline-asm"')
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        image = machine(k.target, k.optimise).emit_object(parsed)
    disk_cache.write(symbol, k.target.label, " ".join(k.callees).encode() + b"\n" + image)
    code = _loaded[symbol] = Code(symbol, image, list(k.callees.values()), k.target)
    state.compiled += 1
    return code
