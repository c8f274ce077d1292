"""The part of the disk cache that holds models: a folder for each, with records of plain data and files of weights.

A record is a pickle whose large arrays lie apart, in files that are mapped and that the folder's records share. Records
are read under the rules for kernels: only from files that nobody else can have written, and only if their checksums
hold. Even so, they may name only this package's classes and NumPy's arrays.
"""

import hashlib
import io
import marshal
import os
import pickle
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from faltung.core import disk_cache
from faltung.core.allocation import ALIGNMENT, aligned_bytes
from faltung.core.disk_cache import CacheError
from faltung.core.errors import ShapeError
from faltung.core.mapping import map_file, release_pages

_DEFAULT_LIMIT_MIB = 4096
_FOLDER_SUFFIX, _WEIGHTS_SUFFIX = ".model", ".weights"
# Smaller arrays stay in their record.
_MAPPED_FROM_BYTES = 32 << 10
# A folder counts as at least this large, which bounds their number.
_LEAST_FOLDER_BYTES = 1 << 20
# Listing all folders is dear, so it is done about this many times while the limit's worth is written.
_TRIMS_PER_LIMIT = 64
# A record may take no more than this share of what is free on its disk.
_SHARE_OF_DISK = 0.25
_NUMPY_NAMES = {"dtype", "ndarray", "_frombuffer", "_reconstruct", "scalar"}
_BUILT_IN_NAMES = {"range", "slice"}

# Odd, so that a change to any one word changes its row's sum; and without a pattern, so that no regular damage cancels.
_FACTORS = np.frombuffer(hashlib.shake_128(b"faltung").digest(4096), np.uint64) | np.uint64(1)


def limit_bytes() -> int:
    """Return how much all models may take. With 0, none is saved and none is looked for."""
    text = os.environ.get("FALTUNG_MODEL_CACHE_MIB") or str(_DEFAULT_LIMIT_MIB)
    if not text.isdecimal():
        raise ShapeError(f"FALTUNG_MODEL_CACHE_MIB is {text!r} but must be a whole number of MiB")
    return int(text) << 20


def _checksum(data: np.ndarray) -> bytes:
    """A guard against damage, several times as fast as SHA-256: only weighted sums of each 4 KiB go through that.

    Changes to the top bits of two words may cancel in a sum, so the bytes are summed again from half a word on.
    """
    digest = hashlib.sha256()
    for part in (data, data[_FACTORS.itemsize // 2 :]):
        whole = len(part) - len(part) % _FACTORS.nbytes
        sums = np.einsum("ij,j->i", part[:whole].view(np.uint64).reshape(-1, len(_FACTORS)), _FACTORS)
        digest.update(sums.tobytes() + part[whole:].tobytes())
    return digest.digest()[:16]


class _Extent(NamedTuple):
    """Where an array's bytes lie. Those in the record itself have no file and no checksum."""

    file: str
    start: int
    size: int
    checksum: bytes


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if name in {"numpy": _NUMPY_NAMES, "builtins": _BUILT_IN_NAMES}.get(package, ()):
            return super().find_class(module, name)
        if package in ("faltung", "ml_dtypes"):
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__.partition(".")[0] == package:
                return found
        raise pickle.UnpicklingError(f"a saved model may not name {module}.{name}")


class _WeightsFile:
    """A mapped file of weights, which remembers the extents whose checksums have held."""

    def __init__(self, path: str, data: np.ndarray) -> None:
        self._path, self._data = path, data
        self.intact: set[_Extent] = set()
        self.is_damaged = not len(data)

    def __getitem__(self, extent: _Extent) -> np.ndarray:
        return self._data[extent.start : extent.start + extent.size]

    def is_intact(self, extent: _Extent) -> bool:
        """Check an extent. A file that turns out to be damaged is deleted."""
        if extent not in self.intact and not self.is_damaged:
            if _checksum(self[extent]) == extent.checksum:
                self.intact.add(extent)
            else:
                self.is_damaged = True
                with suppress(OSError):
                    os.unlink(self._path)
        return extent in self.intact

    def release_pages(self) -> None:
        if len(self._data):
            release_pages(self._data)

    def holds(self, extent: _Extent, data: np.ndarray) -> bool:
        """Whether the file is still in its folder, and has these very bytes."""
        return not self.is_damaged and os.path.exists(self._path) and np.array_equal(self[extent], data)


class SavedRecord:
    """A record that has been read. Its large arrays may be used only once `is_intact` has said so."""

    def __init__(self, value: Any, mapped: dict[_Extent, _WeightsFile]) -> None:
        self.value, self._mapped = value, mapped

    def trust(self) -> None:
        """Take the large arrays as checked: this process has just written them, or compared them with its own."""
        for extent, file in self._mapped.items():
            file.intact.add(extent)

    def is_intact(self, *, resident: bool = True) -> bool:
        """Check the large arrays. Unless they are to stay `resident`, each leaves memory as soon as it is checked."""
        for extent, file in self._mapped.items():
            if not file.is_intact(extent):
                return False
            if not resident:
                release_pages(file[extent])
        return True


class ModelFolder:
    """All that is saved under one key, which must be a digest of everything that the records depend on."""

    def __init__(self, key: bytes, origin: "ModelFolder | None" = None) -> None:
        self.name, self._origin = key.hex()[:32] + _FOLDER_SUFFIX, origin
        """The `origin` is the folder whose records lead to this one's key."""
        self._files: dict[str, _WeightsFile] = {}
        self._known: dict[bytes, _Extent] = {}
        """The arrays of the records so far, by their checksums."""
        self.takes_more = True
        """False once a record could not be saved, after which none is worth preparing."""
        with suppress(OSError, CacheError):
            os.utime(os.path.join(disk_cache.folder(), self.name))  # The folders unused for longest go first.

    def names(self, suffix: str) -> list[str]:
        """List the records whose names end so, newest first."""
        times = {}
        for entry in disk_cache.entries(suffix, self.name):
            with suppress(OSError):
                times[entry.name] = entry.stat().st_mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)

    def load(self, name: str) -> SavedRecord | None:
        """Read a record, unless it is missing, damaged or not to be trusted."""
        try:
            if (stored := disk_cache.read_file(f"{self.name}/{name}")) is None:
                return self._discard(name)
            pickled, places, small = marshal.loads(stored)
            extents = [_Extent(*each) for each in places]
            files = {file: self._mapped(file) for file in {extent.file for extent in extents} if file}
            own = aligned_bytes(len(small))
            own[:] = np.frombuffer(small, np.uint8)
            buffers = [files[each.file][each] if each.file else own[each.start :][: each.size] for each in extents]
            if any(len(data) != extent.size for data, extent in zip(buffers, extents, strict=True)):
                return self._discard(name)
            value = _PlainUnpickler(io.BytesIO(pickled), buffers=buffers).load()
        except (CacheError, pickle.UnpicklingError) as error:
            disk_cache.warn(error)
            return None
        mapped = {extent: files[extent.file] for extent in extents if extent.file}
        self._known.update((extent.checksum, extent) for extent in mapped)
        return SavedRecord(value, mapped)

    def _discard(self, name: str) -> SavedRecord | None:
        with suppress(OSError):
            os.unlink(os.path.join(disk_cache.folder(), self.name, name))
        return None

    def _mapped(self, name: str) -> _WeightsFile:
        """Return a file of weights. One that is missing is empty, and counts as damaged."""
        if (found := self._files.get(name)) is None or found.is_damaged:
            with disk_cache.reading(f"{self.name}/{name}") as file:
                size = os.fstat(file.fileno()).st_size if file else 0
                data = map_file(file.fileno(), size) if file and size else np.empty(0, np.uint8)
            found = self._files[name] = _WeightsFile(os.path.join(disk_cache.folder(), self.name, name), data)
        return found

    def save(self, name: str, value: Any) -> SavedRecord | None:
        """Write a record, and return it as `load` would, or None if the cache does not take it.

        Whatever was read of the folder to make it leaves the resident set.
        """
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
        try:
            extents, small, new = self._placed(name, [np.frombuffer(each.raw(), np.uint8) for each in buffers])
            size = len(pickled) + len(small) + sum(extent.size for extent in new)
            if not self._has_room(size):
                self.takes_more = False
                return None
            self._write_weights(new)
            disk_cache.write_file(f"{self.name}/{name}", marshal.dumps((pickled, [*map(tuple, extents)], small)))
        except CacheError as error:
            disk_cache.warn(error)
            self.takes_more = False
            return None
        record = self.load(name)
        if record:
            record.trust()
        for file in list(self._files.values()):
            file.release_pages()
        chance = max(size, _LEAST_FOLDER_BYTES // 4) * _TRIMS_PER_LIMIT / limit_bytes()
        if int.from_bytes(os.urandom(4)) < chance * 2**32:
            trim(self.name)
        return record

    def _placed(
        self, name: str, arrays: Sequence[np.ndarray]
    ) -> tuple[list[_Extent], bytes, dict[_Extent, np.ndarray]]:
        """Return each array's extent, the bytes of the small ones, and the large ones that no file has yet."""
        checksums = [_checksum(data) if len(data) >= _MAPPED_FROM_BYTES else b"" for data in arrays]
        saved = [self._saved_copy(data, checksum) for data, checksum in zip(arrays, checksums, strict=True)]
        # Processes that save the same record at once write the same file.
        file = hashlib.sha256(repr((name, checksums, saved)).encode()).hexdigest()[:32] + _WEIGHTS_SUFFIX
        extents, small, new, end = [], bytearray(), dict[_Extent, np.ndarray](), 0
        for data, checksum, extent in zip(arrays, checksums, saved, strict=True):
            if not checksum:
                extent = _Extent("", len(small), len(data), b"")
                small += data.tobytes() + bytes(-len(data) % ALIGNMENT)
            elif extent is None:
                extent = _Extent(file, end, len(data), checksum)
                new[extent], end = data, end + len(data) + -len(data) % ALIGNMENT
            extents.append(extent)
        return extents, bytes(small), new

    def _saved_copy(self, data: np.ndarray, checksum: bytes) -> _Extent | None:
        extent = self._known.get(checksum)
        return extent if extent and self._mapped(extent.file).holds(extent, data) else None

    def _write_weights(self, arrays: dict[_Extent, np.ndarray]) -> None:
        if arrays:
            with disk_cache.writing(f"{self.name}/{next(iter(arrays)).file}") as file:
                for extent, data in arrays.items():
                    file.seek(extent.start)
                    file.write(data.data)
            self._files.pop(extent.file, None)

    def _has_room(self, size: int) -> bool:
        import shutil

        with suppress(OSError):
            if size > _SHARE_OF_DISK * shutil.disk_usage(disk_cache.folder()).free:
                return False
        return _folder_bytes(self.name) + size <= limit_bytes()

    def publish(self, mode: int) -> None:
        """Let those read the folder who may read a file of this mode."""
        readers = mode & (stat.S_IRGRP | stat.S_IROTH)
        for entry in disk_cache.entries("", self.name):
            disk_cache.add_permissions(entry, readers)
        for entry in disk_cache.entries(self.name):
            disk_cache.add_permissions(entry, readers | readers >> 2)
        if self._origin:
            self._origin.publish(mode)


def _folder_bytes(name: str) -> int:
    total = 0
    for entry in disk_cache.entries("", name):
        with suppress(OSError):
            total += entry.stat().st_size
    return total


def folders() -> dict[str, int]:
    """Return the name and the bytes of each model's folder, the most recently used first."""
    times = {}
    for entry in disk_cache.entries(_FOLDER_SUFFIX):
        key = entry.name.removesuffix(_FOLDER_SUFFIX)
        with suppress(OSError):
            if len(key) == 32 and not key.strip("0123456789abcdef") and entry.is_dir(follow_symlinks=False):
                times[entry.name] = entry.stat().st_mtime_ns
    return {name: _folder_bytes(name) for name in sorted(times, key=times.__getitem__, reverse=True)}


def trim(spared: str) -> None:
    """Delete the least recently used folders beyond the limit. A process that has mapped their files reads on."""
    import shutil

    sizes = folders()
    room = limit_bytes() - sizes.pop(spared, 0)
    for name, size in sizes.items():
        room -= max(size, _LEAST_FOLDER_BYTES)
        if room < 0:
            shutil.rmtree(os.path.join(disk_cache.folder(), name), ignore_errors=True)
