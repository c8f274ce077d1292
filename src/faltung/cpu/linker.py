"""Joining compiled routines into one block of position-independent machine code.

LLVM writes each routine as an ELF object, on every system. Linking those here, and not with LLVM's own linker, lets a
process that finds its code in the cache do without LLVM.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from faltung.core.errors import UnsupportedError
from faltung.cpu.loader import Image

_X86_64, _AARCH64 = 62, 183
_PROGBITS, _SYMTAB, _RELA, _ALLOCATED = 1, 2, 4, 2
_CACHE_LINE = 64

# A jump to the address that follows it. Calls of functions outside the image go through one.
_STUBS = {_X86_64: bytes.fromhex("ff2502000000cccc"), _AARCH64: struct.pack("<2I", 0x58000050, 0xD61F0200)}

# Relocations, by their numbers in the two processors' supplements to ELF.
_RELATIVE_32 = {2, 4, 261}
_BRANCH_26 = {282, 283}
_PAGE_21 = 275
_OFFSET_12_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Relocation(NamedTuple):
    place: int
    kind: int
    symbol: int | str
    """An offset in the image, or the name of what another object defines."""
    addend: int


def link(objects: Mapping[str, bytes]) -> Image:
    """Join objects, each of which defines the function that it is named for. All else becomes an import."""
    code, entries, relocations, stub = bytearray(), dict[str, int](), list[_Relocation](), b""
    for name, elf in objects.items():
        entries[name] = _append(code, name, elf, relocations)
        stub = _STUBS[struct.unpack_from("<H", elf, 18)[0]]
    places, imports = dict(entries), dict[str, int]()
    for name in [each.symbol for each in relocations if isinstance(each.symbol, str)]:
        if name not in places:
            places[name] = _align(code, 16)
            imports[name] = places[name] + len(stub)
            code += stub + bytes(8)
    for place, kind, symbol, addend in relocations:
        _relocate(code, place, kind, (places[symbol] if isinstance(symbol, str) else symbol) + addend)
    return Image(bytes(code), entries, imports)


def _align(code: bytearray, alignment: int) -> int:
    code += bytes(-len(code) % alignment)
    return len(code)


def _append(code: bytearray, name: str, elf: bytes, relocations: list[_Relocation]) -> int:
    """Add an object's instructions and constants, and what is left to fill in. Return where its function starts."""
    first, count = struct.unpack_from("<Q12xH", elf, 40)
    sections = [_Section(*struct.unpack_from("<2I4Q2I2Q", elf, first + 64 * number)) for number in range(count)]
    starts = {}
    for number, section in enumerate(sections):
        if section.kind == _PROGBITS and section.flags & _ALLOCATED:
            starts[number] = _align(code, max(section.alignment, _CACHE_LINE))
            code += _contents(elf, section)
    names, places = zip(*_symbols(elf, sections, starts), strict=True)
    for section in sections:
        if section.kind == _RELA and section.info in starts:
            for offset, kind, number, addend in struct.iter_unpack("<Q2Iq", _contents(elf, section)):
                symbol = names[number] if places[number] is None else places[number]
                relocations.append(_Relocation(starts[section.info] + offset, kind, symbol, addend))
    return int(places[names.index(name)])


def _contents(elf: bytes, section: _Section) -> bytes:
    return elf[section.offset : section.offset + section.size]


def _symbols(elf: bytes, sections: Sequence[_Section], starts: Mapping[int, int]) -> Iterator[tuple[str, int | None]]:
    """Yield each symbol's name, and its offset in the image if this object defines it."""
    table = next(section for section in sections if section.kind == _SYMTAB)
    text = _contents(elf, sections[table.link])
    for start, section, value in struct.iter_unpack("<I2xHQ8x", _contents(elf, table)):
        yield text[start : text.index(0, start)].decode(), starts[section] + value if section in starts else None


def _relocate(code: bytearray, place: int, kind: int, target: int) -> None:
    """Make the instruction at `place` refer to `target`. Both count from the image's start, which starts a page."""
    if kind in _RELATIVE_32:
        struct.pack_into("<i", code, place, target - place)
        return
    if kind in _BRANCH_26:
        field = ((target - place) >> 2) & 0x3FFFFFF
    elif kind == _PAGE_21:
        pages = (target >> 12) - (place >> 12)
        field = (pages & 3) << 29 | ((pages >> 2) & 0x7FFFF) << 5
    elif kind in _OFFSET_12_SHIFTS:
        field = (target & 0xFFF) >> _OFFSET_12_SHIFTS[kind] << 10
    else:
        raise UnsupportedError(f"a kernel has an ELF relocation of type {kind}, which faltung cannot link")
    struct.pack_into("<I", code, place, struct.unpack_from("<I", code, place)[0] | field)
