"""A directory of named arrays, written atomically and streamed both ways."""

import contextlib
import copy
import hashlib
import math
import os
import pathlib
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from tf_buffers.storage import manifest
from tf_buffers.storage.manifest import Entry

_CHUNK_BYTES = 2**23
_CHUNK_ROWS = 2**16


def parts(size: int, row_bytes: int = 1) -> Iterator[slice]:
    """Splits `size` rows into chunks of bounded memory. No rows give one empty chunk."""
    rows = min(max(_CHUNK_BYTES // max(row_bytes, 1), 1), _CHUNK_ROWS)
    return (slice(i, min(i + rows, size)) for i in range(0, max(size, 1), rows))


class Draft:
    """A save being written. Until `publish`, the directory's last save is the one read.

    The arrays go into a new folder, and the manifest that names them then replaces the
    old one by a rename. Leaving the `with` block before that removes the new folder.
    """

    def __init__(self, directory: str | os.PathLike[str]):
        self._directory = pathlib.Path(directory)
        _refuse_foreign_manifest(self._directory / manifest.NAME)
        self._folder = self._directory / f"arrays-{uuid.uuid4().hex}"
        self._arrays: dict[str, _GrowingArray] = {}
        self._prefix = ""

    def __enter__(self) -> "Draft":
        self._folder.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        for array in self._arrays.values():
            with contextlib.suppress(OSError):  # A full disk also fails the last flush.
                array.file.close()
        # The manifest says what to keep, so an interrupt at any point loses nothing.
        _remove_unused(self._directory)

    def within(self, prefix: str) -> "Draft":
        """Returns a view of this draft that puts `prefix` before the name of each array."""
        view = copy.copy(self)
        view._prefix += prefix
        return view

    def append(self, name: str, rows: Any) -> None:
        """Adds `rows` to the end of an array. A scalar is an array by itself."""
        name, rows = self._prefix + name, np.asarray(rows)
        if name not in self._arrays:
            path = self._folder / f"{len(self._arrays)}.npy"
            self._arrays[name] = _GrowingArray(path, rows)
        self._arrays[name].append(rows)

    def length(self, name: str) -> int:
        """Returns the rows appended to an array so far."""
        name = self._prefix + name
        return self._arrays[name].shape[0] if name in self._arrays else 0

    def publish(self, description: dict[str, Any]) -> None:
        """Makes this the directory's save."""
        entries = {name: array.finish() for name, array in self._arrays.items()}
        pending = self._folder / manifest.NAME
        with pending.open("wb") as file:
            file.write(manifest.encode(description, entries))
            _sync(file)
        _sync_directory(self._folder)
        _sync_directory(self._directory)
        pending.replace(self._directory / manifest.NAME)
        _sync_directory(self._directory)


class Saved:
    """A save that is open for reading. Every fault in it is a `ValueError`.

    Attributes:
        description: what `Draft.publish` was given.
    """

    def __init__(self, directory: str | os.PathLike[str]):
        self._directory = pathlib.Path(directory)
        self.description, self._entries = manifest.read(self._directory)
        self._files: dict[str, BinaryIO] = {}
        self._offsets: dict[str, int] = {}

    def __enter__(self) -> "Saved":
        # Open files stay readable when a newer save removes them.
        with contextlib.ExitStack() as stack:
            for name, entry in self._entries.items():
                self._files[name] = stack.enter_context((self._directory / entry.file).open("rb"))
                self._offsets[name] = self._check_header(name)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def within(self, prefix: str, description: dict[str, Any]) -> "Saved":
        """Returns the arrays under `prefix` as a save of their own, open while this is."""

        def under(named: dict[str, Any]) -> dict[str, Any]:
            return {k.removeprefix(prefix): v for k, v in named.items() if k.startswith(prefix)}

        view = copy.copy(self)
        view.description = description
        view._entries = under(self._entries)
        view._files = under(self._files)
        view._offsets = under(self._offsets)
        return view

    def verify(self) -> None:
        """Reads every file once, and checks it against its checksum."""
        for name, entry in self._entries.items():
            if _sha256(self._files[name]) != entry.sha256:
                raise self.damaged(name, "its content does not match its checksum")

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of an array."""
        if name not in self:
            raise self.misdescribed(f"it lacks the array {name!r}")
        return self._entries[name].shape

    def expect(self, name: str, dtype: Any, shape: Sequence[Any]) -> tuple[int, ...]:
        """Returns an array's shape, checked against `shape`, in which None is any size."""
        actual = self.shape(name)
        fits = len(actual) == len(shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, actual, strict=True)
        )
        if not fits or self._entries[name].dtype != dtype:
            raise self.damaged(
                name,
                f"it is {self._entries[name].dtype} {list(actual)}, but should be "
                f"{np.dtype(dtype)} {[n if n is None else int(n) for n in shape]}",
            )
        return actual

    def read(self, name: str, dtype: Any = None, shape: Sequence[Any] = ()) -> np.ndarray:
        """Returns all of an array, after `expect` if a `dtype` is given."""
        return self._read(
            name, 0, self.shape(name) if dtype is None else self.expect(name, dtype, shape)
        )

    def rows(self, name: str, part: slice) -> np.ndarray:
        """Returns some rows of an array."""
        inner = self.shape(name)[1:]
        return self._read(name, part.start * math.prod(inner), (part.stop - part.start, *inner))

    def damaged(self, name: str, fault: str) -> ValueError:
        """Returns the error for a `fault` in an array."""
        path = self._directory / self._entries[name].file
        return ValueError(f"{path}, which holds {name!r}, is damaged: {fault}.")

    def misdescribed(self, fault: str) -> ValueError:
        """Returns the error for a `fault` in the manifest."""
        return ValueError(f"{self._directory / manifest.NAME} is damaged: {fault}.")

    def _read(self, name: str, first: int, shape: Sequence[int]) -> np.ndarray:
        array = np.empty(shape, self._entries[name].dtype)
        file: Any = self._files[name]
        file.seek(self._offsets[name] + first * array.itemsize)
        if file.readinto(_bytes_of(array)) != array.nbytes:
            raise self.damaged(name, "it is truncated")
        return array

    def _check_header(self, name: str) -> int:
        """Returns where the data of an array begins in its file."""
        file, entry = self._files[name], self._entries[name]
        try:
            npy.read_magic(file)
            header = npy.read_array_header_1_0(file)
        except Exception as error:  # NumPy lets several kinds through from its parser.
            raise self.damaged(name, f"it has no .npy header ({error})") from None
        if header != (entry.shape, False, entry.dtype):
            raise self.damaged(name, f"its header disagrees with {manifest.NAME}")
        if os.fstat(file.fileno()).st_size != file.tell() + entry.nbytes:
            raise self.damaged(name, "it is truncated, or has bytes added")
        return file.tell()


class _GrowingArray:
    """A `.npy` file whose length is not known until it is finished."""

    def __init__(self, path: pathlib.Path, like: np.ndarray):
        self._path = path
        self._dtype = like.dtype.newbyteorder("<")
        self.shape = (0, *like.shape[1:]) if like.ndim else ()
        self.file = path.open("w+b")
        self._write_header()

    def append(self, rows: np.ndarray) -> None:
        self.file.write(_bytes_of(np.ascontiguousarray(rows, self._dtype)))
        if rows.ndim:
            self.shape = (self.shape[0] + len(rows), *self.shape[1:])

    def finish(self) -> Entry:
        # NumPy pads a header so that its first axis can grow in place.
        self.file.seek(0)
        self._write_header()
        _sync(self.file)
        name = f"{self._path.parent.name}/{self._path.name}"
        return Entry(name, self._dtype, self.shape, _sha256(self.file))

    def _write_header(self) -> None:
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": self.shape}
        npy.write_array_header_1_0(self.file, header)


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _sha256(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    file.seek(0)
    while chunk := file.read(2**20):
        digest.update(chunk)
    return digest.hexdigest()


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_directory(directory: pathlib.Path) -> None:
    if os.name == "posix":  # Elsewhere a directory cannot be opened.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _refuse_foreign_manifest(path: pathlib.Path) -> None:
    if path.exists() and not manifest.FOLDER.search(_text(path)) and not _folders(path.parent):
        raise ValueError(
            f"{path} exists and is not from a tf_buffers save. Save into another directory."
        )


def _remove_unused(directory: pathlib.Path) -> None:
    """Removes our own files from the folders that the manifest does not name."""
    with contextlib.suppress(OSError):
        current = directory / manifest.NAME
        in_use = manifest.FOLDER.findall(_text(current)) if current.exists() else []
        for folder in _folders(directory):
            if folder.name in in_use:
                continue
            for path in folder.iterdir():
                if manifest.FILE.fullmatch(path.name) or path.name == manifest.NAME:
                    path.unlink()
            if not any(folder.iterdir()):
                folder.rmdir()


def _folders(directory: pathlib.Path) -> list[pathlib.Path]:
    return [
        path
        for path in directory.iterdir()
        if manifest.FOLDER.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
    ]


def _text(path: pathlib.Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
