"""What buffers with a spec have in common."""

import abc
import copy
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers import modes, values
from tf_buffers.elements import Nest, Sample
from tf_buffers.storage import memory
from tf_buffers.storage.archive import Draft, Saved
from tf_buffers.storage.calls import Calls
from tf_buffers.storage.lock import Lock

Directory = str | os.PathLike[str]

_USE_CHECKPOINT = "Call it outside tf.function; in a v1 Session, use tf.train.Checkpoint."

# A save removes the folders of unfinished saves, so two must not overlap.
_saving = threading.Lock()


class Savable(tf.Module, abc.ABC):
    """A buffer with one lock, which can be saved to a directory."""

    def __init__(self, device: str | None, name: str | None):
        super().__init__(name=name)
        with memory.outside_traces(device):
            self._lock = Lock()
        self._calls = Calls(self._lock, device)
        self._is_eager = tf.compat.v1.executing_eagerly_outside_functions()

    @property
    def nbytes(self) -> int:
        """The memory that the variables take, the characters of strings aside."""
        return memory.nbytes(self.variables)

    def save(self, directory: Directory) -> None:
        """Writes a consistent snapshot into `directory`, replacing the last atomically.

        It streams, so it needs little memory. Other threads' calls wait while the
        data is copied out.
        """
        self._need_eager("save")
        with _saving, Draft(directory) as draft:
            draft.publish(self._lock.hold(lambda: self._export(draft)))

    def restore(self, directory: Directory) -> None:
        """Replaces this buffer's content and state by what `save` wrote.

        The capacity may differ from the saved one, as long as the data fits.

        Raises:
            ValueError: the save is damaged or does not match. The buffer is unchanged.
        """
        self._need_eager("restore")
        with Saved(directory) as saved:
            saved.verify()
            self._lock.hold(self._importer(saved))

    @abc.abstractmethod
    def _export(self, draft: Draft) -> dict[str, Any]:
        """Appends the buffer's arrays to `draft`, and returns its description."""

    @abc.abstractmethod
    def _importer(self, saved: Saved) -> Callable[[], None]:
        """Checks that a save fits, and returns the function that loads it."""

    def _need_eager(self, method: str, fix: str = _USE_CHECKPOINT) -> None:
        if not (self._is_eager and tf.executing_eagerly()):
            raise ValueError(f"{method}() runs only eagerly. {fix}")

    def _summary(self, size: Callable[[], tf.Tensor], **settings: object) -> str:
        """Returns a `repr`. It takes no lock, so that a debugger cannot hang on it."""
        if self._is_eager and tf.executing_eagerly():
            settings = {"size": int(size()), **settings}
        shown = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
        return f"{type(self).__name__}({', '.join(shown)}, nbytes={self.nbytes:_})"


def count_input(name: str, value: Any) -> Any:
    """Checks a positive size, and returns it as an int32 input for `Calls.run`."""
    count = values.count(name, value)
    return np.array(count, np.int32) if isinstance(count, int) else count


def static(count: tf.Tensor) -> int | tf.Tensor:
    """Returns what `count_input` gave as an int again, if the graph knows it."""
    known = tf.get_static_value(count)
    return count if known is None else int(known)


def element(sample: Sample) -> tuple[Nest, ...]:
    """Returns `sample` as a dataset's `(data, info)`."""
    return _without_lists(sample.data), sample.info


def draws(draw: Callable[[], Sample]) -> tf.data.Dataset:
    """Returns an endless dataset of the `(data, info)` that `draw` gives."""

    @modes.without_autograph
    def drawn(_: tf.Tensor) -> tuple[Nest, ...]:
        return element(draw())

    return tf.data.Dataset.from_tensors(0).repeat().map(drawn)


def on_demand(elements: tf.data.Dataset) -> tf.data.Dataset:
    """Returns `elements` without the prefetch that `tf.data` may add by itself."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return elements.with_options(options)


def expect_kind(saved: Saved, **ours: object) -> None:
    """Refuses a save whose description differs from `ours` in any of these settings."""
    for name, value in ours.items():
        if saved.description.get(name) != value:
            raise ValueError(
                f"The save has {name}={saved.description.get(name)!r}, but this buffer has "
                f"{name}={value!r}. Restore into a buffer that was built the same way."
            )


def _without_lists(nest: Nest) -> Nest:
    """Returns `nest` with tuples for its lists, which `tf.data` would take for tensors."""
    if isinstance(nest, dict):
        changed = copy.copy(nest)
        changed.update({key: _without_lists(item) for key, item in nest.items()})
        return changed
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", tuple)(map(_without_lists, nest))
    return nest
