"""Running kernels for a newer x86 in the Bochs emulator, on this process's own memory.

The guest has the host's addresses. Its physical ones are narrower, so each gigabyte that is in use gets a slot.
"""

import ctypes
import mmap
import struct
from pathlib import Path

import bochscpu.cpu
import bochscpu.memory
import numpy as np

import faltung
from faltung.cpu.jit.compiler import Code
from faltung.cpu.runtime import native, program, scheduler
from faltung.cpu.runtime.memory import table
from support import foreign

_GIGABYTE, _PAGE = 30, 4096
_PRESENT_AND_WRITABLE, _HUGE, _HALT, _JUMP = 3, 0x80, 0xF4, 0xE9
_LIBRARY = ctypes.CDLL(bochscpu._bochscpu.__file__)


class Guest:
    def __init__(self):
        self.tables = np.frombuffer(mmap.mmap(-1, 513 * _PAGE), np.uint64).reshape(-1, 512)
        """The top one, and then one for each of its entries."""
        self.tables[0] = np.arange(1, 513) * _PAGE | _PRESENT_AND_WRITABLE
        self.slots, self.faults = [self.tables.ctypes.data], []
        self.stack = np.full(1 << 20, _HALT, np.uint8)
        self.session, self.hook = bochscpu.Session(), bochscpu.Hook()
        self.session.missing_page_handler = self._share_page
        self.hook.hlt = lambda session, cpu: session.stop()
        self.hook.exception = self._note_fault

    def _share_page(self, address):
        page = address & -_PAGE
        bochscpu.memory.page_insert(page, self.slots[page >> _GIGABYTE] + page % (1 << _GIGABYTE))

    def _note_fault(self, session, cpu, vector, code):
        self.faults.append(f"exception {vector} after {ctypes.string_at(session.cpu.rip - 8, 8).hex()}")
        session.stop()

    def _map_all(self):
        for line in Path("/proc/self/maps").read_text().splitlines():
            low, high = (int(end, 16) >> _GIGABYTE for end in line.split()[0].split("-"))
            for number in range(low, min(high + 1, 1 << 17)):
                if not self.tables[1 + number // 512, number % 512]:
                    self.tables[1 + number // 512, number % 512] = (
                        len(self.slots) << _GIGABYTE | _HUGE | _PRESENT_AND_WRITABLE
                    )
                    self.slots.append(number << _GIGABYTE)

    def call(self, address, *arguments):
        """Each argument is an integer, or bytes to pass by their address."""
        self._map_all()
        # The guest does not see the host put new code where freed code lay.
        _LIBRARY._Z12flushICachesv()
        state, top = bochscpu.State(), (self.stack.ctypes.data + self.stack.size) // 16 * 16 - 24
        ctypes.c_uint64.from_address(top).value = self.stack.ctypes.data
        bochscpu.cpu.set_long_mode(state)
        # The operating system's consent to SSE, AVX and AVX-512.
        state.cr4, state.xcr0, state.mxcsr, state.mxcsr_mask = state.cr4 | 0x40600, 0xE7, 0x1F80, 0xFFFF
        state.cr3, state.rip, state.rsp, state.rflags = 0, address, top, 2
        for register, value in zip(("rdi", "rsi", "rdx", "rcx", "r8", "r9"), arguments, strict=False):
            setattr(state, register, np.frombuffer(value, np.uint8).ctypes.data if isinstance(value, bytes) else value)
        state.cs, state.ss = _segment(0x10, 0x209B), _segment(0x18, 0xC093)
        state.ds = state.es = state.fs = state.gs = state.ss
        self.session.cpu.state = state
        self.session.run([self.hook])
        assert not self.faults, self.faults.pop()


def _segment(selector, attributes):
    segment = bochscpu.Segment()
    segment.present, segment.selector, segment.base, segment.limit, segment.attr = (
        True,
        selector,
        0,
        0xFFFFFFFF,
        attributes,
    )
    return segment


def _model_a_processor_with_vnni():
    """The wheel has no setting for the model, so the constructor of its usual one is made to jump to a newer one's."""
    usual, newer = (
        ctypes.cast(_LIBRARY[f"_Z{len(name)}{name}P8BX_CPU_C"], ctypes.c_void_p).value
        for name in ("create_corei3_cnl_cpuid", "create_tigerlake_cpuid")
    )
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(usual & -_PAGE), 2 * _PAGE, access) == 0
    ctypes.memmove(usual, struct.pack("<Bi", _JUMP, newer - usual - 5), 5)


def emulate(level):
    foreign.plan_for(level)
    _model_a_processor_with_vnni()
    guest, launch = Guest(), scheduler.launch.compile(table([]))
    native.launcher = lambda: lambda frame: guest.call(launch.address, frame)
    Code.as_function = lambda code, *types: lambda *arguments: guest.call(code.address, *arguments)
    program._helpers = lambda *_: (1, 0, 0)
    faltung.set_num_threads(1)
