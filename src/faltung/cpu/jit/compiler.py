"""From a kernel to loaded machine code, by way of the caches in memory and on disk."""

import ctypes
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from faltung.core import disk_cache
from faltung.core.cache import BoundedCache
from faltung.core.settings import allowed_threads, core_count, state
from faltung.cpu import linker
from faltung.cpu.jit.kernel import Kernel
from faltung.cpu.loader import Image, LoadedImage
from faltung.cpu.target import Target, code_fingerprint, current_target

if TYPE_CHECKING:
    from faltung.cpu.jit.codegen import Compilation, CompilerThreads

RECENT_BYTES = 32 << 20
"""The most code that is kept for plans to come."""
# A routine's Python objects, and its key.
_BYTES_BESIDE_CODE = 8 << 10


class Code:
    """A compiled function. It is unloaded once neither a plan nor other code refers to it."""

    def __init__(self, symbol: str, callees: list["Code"], target: Target, elf: bytes = b"") -> None:
        self.symbol, self.callees, self.target = symbol, callees, target
        self.elf = elf
        """Its object file, which is empty until the `batch` that compiles it ends."""
        self.loaded: LoadedImage | None = None

    @property
    def bytes(self) -> int:
        return 2 * len(self.elf) + _BYTES_BESIDE_CODE

    @property
    def address(self) -> int:
        """Where it starts, once it is loaded; 0 if it is for another processor."""
        if self.loaded is None:
            load([self])
        return self.loaded.addresses[self.symbol] if self.loaded else 0

    def as_function(self, *parameters: Any) -> Callable[..., None]:
        """Return it for Python to call, without the GIL. The parameters are ctypes' types."""
        function = ctypes.CFUNCTYPE(None, *parameters)(self.address)
        vars(function)["code"] = self
        return function


class _Batch:
    """The routines that were emitted since the outermost `batch` began. LLVM compiles them meanwhile."""

    def __init__(self) -> None:
        self.codes: dict[str, Code] = {}
        self.keys: dict[Hashable, Code] = {}
        self._compilations: dict[Code, Compilation] = {}
        self._threads: CompilerThreads | None = None

    def compile(self, symbol: str, k: Kernel) -> Code:
        from faltung.cpu.jit import codegen

        compilation = codegen.Compilation(codegen.module_text(k.builder, k.target), k.target, k.optimise)
        code = self.codes[symbol] = Code(symbol, list(k.callees.values()), k.target)
        self._compilations[code] = compilation
        if self._threads is None:
            count = min(allowed_threads(), core_count())
            self._threads = codegen.CompilerThreads(count if count > 1 else 0)
        self._threads.start(compilation)
        self._collect(lambda compilation: compilation.is_done)
        return code

    def _collect(self, is_ready: Callable[["Compilation"], bool]) -> None:
        for code in [code for code, compilation in self._compilations.items() if is_ready(compilation)]:
            code.elf = self._compilations.pop(code).result()
            names = " ".join(callee.symbol for callee in code.callees)
            disk_cache.write(code.symbol, code.target.label, names.encode() + b"\n" + code.elf)
            state.compiled += 1

    def wait(self) -> None:
        threads, self._threads = self._threads, None
        if threads:
            threads.finish()
        self._collect(lambda compilation: True)

    def complete(self) -> None:
        """Wait for LLVM. Only then do the caches learn of the code, so that an interruption leaves none unfinished."""
        self.wait()
        _known.update(self.codes)
        for key, code in self.keys.items():
            _recent.remember(key, code, code.bytes)


# A child must not inherit LLVM or the caches half changed.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=lambda: _renew_lock()
    )

_recent: BoundedCache[Hashable, Code] = BoundedCache(RECENT_BYTES)
_known: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_batch: _Batch | None = None


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


@contextmanager
def batch() -> Iterator[_Batch]:
    """Within, routines are compiled side by side. Their code is complete when the outermost such block ends."""
    global _batch
    with _lock:
        if _batch:
            yield _batch
            return
        begun = _batch = _Batch()
        try:
            yield begun
            begun.complete()
        finally:
            _batch = None
            begun.wait()


def obtain(name: str, key: Hashable, target: Target, build: Callable[[str], Kernel]) -> Code:
    """Return the code that `key` identifies. Only if no cache has it is `build` called, with the symbol to define."""
    if code := _recent.get((key, target)):
        return code
    with batch() as present:
        if (code := present.keys.get((key, target))) is None:
            symbol = f"{name}_{hashlib.sha256(code_fingerprint(target) + repr(key).encode()).hexdigest()[:32]}"
            code = present.keys[key, target] = _find(symbol, target, present) or present.compile(symbol, build(symbol))
    return code


def _find(symbol: str, target: Target, present: _Batch) -> Code | None:
    if code := _known.get(symbol) or present.codes.get(symbol):
        return code
    if (stored := disk_cache.read(symbol, target.label)) is None:
        return None
    names, _, elf = stored.partition(b"\n")
    callees = []
    for name in names.decode().split():
        if (callee := _find(name, target, present)) is None:
            return None
        callees.append(callee)
    code = present.codes[symbol] = Code(symbol, callees, target, elf)
    state.loaded_from_disk += 1
    return code


def _with_callees(codes: Iterable[Code], is_wanted: Callable[[Code], bool]) -> dict[str, Code]:
    found: dict[str, Code] = {}
    waiting = list(codes)[::-1]
    while waiting:
        if (code := waiting.pop()).symbol not in found and is_wanted(code):
            found[code.symbol] = code
            waiting += code.callees
    return found


def link(codes: Iterable[Code]) -> Image:
    """Return an image of these functions and all that they call."""
    with batch() as present:
        present.complete()
    return linker.link({symbol: code.elf for symbol, code in _with_callees(codes, lambda code: True).items()})


def load(codes: Sequence[Code]) -> None:
    """Load, as one image, those of these functions and their callees that are not loaded yet."""
    if all(code.loaded for code in codes):
        return
    with batch() as present:
        present.complete()
        if new := _with_callees(codes, lambda code: code.loaded is None and code.target == current_target()):
            image = linker.link({symbol: code.elf for symbol, code in new.items()})
            callees = [callee for code in new.values() for callee in code.callees if callee.symbol not in new]
            loaded = LoadedImage(image, {callee.symbol: callee.address for callee in callees})
            for code in new.values():
                code.loaded = loaded
