"""LLVM's part: from the text of a module to an object, on several cores. Only a process that compiles imports this."""

import ctypes
import queue
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from faltung.core.cores import unpin
from faltung.cpu.jit.assembly import FunctionWriter
from faltung.cpu.target import Target

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()

# llvmlite holds one lock around every call. LLVM needs none between threads with their own context and target machine.
_emit_without_lock = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
_idle_machines: defaultdict[tuple[Target, bool], list[Any]] = defaultdict(list)
# The collector could dispose of a context before its module, so a compilation that is abandoned is kept.
_unfinished: set["Compilation"] = set()


def object_triple(target: Target) -> str:
    """Return the triple of ELF objects that follow the system's calling convention.

    That of macOS, and of Windows on Arm, is a bare processor's, but for the register x18.
    """
    if target.is_x86 and "windows" in target.triple:
        return f"{target.triple}-elf"
    if "windows" in target.triple or "apple" in target.triple:
        return "aarch64-unknown-none-elf" if target.is_arm else "x86_64-unknown-none-elf"
    return target.triple


def module_text(function: FunctionWriter, target: Target) -> str:
    triple = object_triple(target)
    # Windows grows a stack one page at a time.
    return function.module(triple, "nounwind" + ' "probe-stack"="inline-asm"' * ("none" in triple))


def target_machine(target: Target, optimise: bool = True) -> Any:
    triple = object_triple(target)
    features = target.features + ",+reserve-x18" * (target.is_arm and "none" in triple)
    architecture = llvm.Target.from_triple(triple)
    return architecture.create_target_machine(target.cpu, features, opt=2 * optimise, reloc="pic", codemodel="small")


class Compilation:
    """A parsed module, which one thread compiles with `run` and another then turns into bytes with `result`."""

    def __init__(self, text: str, target: Target, optimise: bool) -> None:
        self._context = llvm.create_context()
        self._module = llvm.parse_assembly(text, self._context)
        self._machine_key, self._error = (target, optimise), ffi.OutputString()
        self._buffer: Any = None
        self.is_done = False
        _unfinished.add(self)

    def run(self) -> None:
        """It gives up the GIL just once, since getting it back from a thread that emits takes milliseconds."""
        idle = _idle_machines[self._machine_key]
        try:
            machine = idle.pop()
        except IndexError:
            machine = target_machine(*self._machine_key)
        self._buffer = _emit_without_lock(machine, self._module, True, self._error)
        idle.append(machine)
        self.is_done = True

    def result(self) -> bytes:
        if not self.is_done:
            self.run()
        with self._context, self._module, self._error:
            if not self._buffer:
                raise RuntimeError(f"LLVM cannot compile a kernel: {self._error}")
            start, size = ffi.lib.LLVMPY_GetBufferStart(self._buffer), ffi.lib.LLVMPY_GetBufferSize(self._buffer)
            elf = ctypes.string_at(start, size)
            ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)
        _unfinished.remove(self)
        return elf


class CompilerThreads:
    """Threads that run compilations while their starter goes on emitting. They last until `finish`."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._threads: list[threading.Thread] = []
        self._waiting: queue.SimpleQueue[Compilation | None] = queue.SimpleQueue()

    def start(self, compilation: Compilation) -> None:
        self._waiting.put(compilation)
        if len(self._threads) < min(self._most, self._waiting.qsize()):
            with suppress(RuntimeError):  # No more threads can be started: `finish` does the work.
                thread = threading.Thread(target=self._serve, name="faltung-compiler", daemon=True)
                thread.start()
                self._threads.append(thread)
                unpin(thread)

    def finish(self) -> None:
        """Help with the compilations that are left, and wait for them all."""
        for _ in range(len(self._threads) + 1):
            self._waiting.put(None)
        self._serve()
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while compilation := self._waiting.get():
            compilation.run()
