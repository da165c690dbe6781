"""The directory that a save lives in: finding it, taking turns in it, and tidying it."""

import contextlib
import os
import pathlib
import threading
from collections.abc import Iterator

from tf_buffers.saving import manifest

Directory = str | os.PathLike[str]

# For systems and file systems that cannot lock a directory.
_saving = threading.Lock()


@contextlib.contextmanager
def turn(directory: pathlib.Path, to_write: bool) -> Iterator[None]:
    """Waits until no thread or process writes there, and if `to_write` until none reads."""
    with contextlib.ExitStack() as stack:
        if to_write:
            stack.enter_context(_saving)
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may hold a copy.
        yield


def sync(directory: pathlib.Path) -> None:
    """Makes the names in a directory survive a crash."""
    if os.name == "posix":  # Elsewhere a directory cannot be opened.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def refuse_foreign_manifest(directory: pathlib.Path) -> None:
    """Raises if a save would overwrite another program's file."""
    path = directory / manifest.NAME
    if path.exists() and not folders(directory) and not manifest.is_ours(path):
        raise ValueError(
            f"{path} exists and is not from a tf_buffers save. Save into another directory."
        )


def folders(directory: pathlib.Path) -> list[pathlib.Path]:
    """Returns the folders of arrays, of the last save and of any that was abandoned."""
    return [
        path
        for path in directory.iterdir()
        if manifest.FOLDER.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
    ]


def remove(folder: pathlib.Path) -> None:
    """Removes our own files from a folder of arrays, and the folder if that empties it."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if manifest.FILE.fullmatch(path.name) or path.name == manifest.NAME:
                path.unlink()
        folder.rmdir()
