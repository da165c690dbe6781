"""What a buffer asks of a sampler."""

import abc
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import tensorflow as tf

from tf_buffers.ops import masks
from tf_buffers.storage.archive import Saved
from tf_buffers.storage.items import Items
from tf_buffers.storage.random import Stream
from tf_buffers.storage.slots import Placed, Positions
from tf_buffers.storage.starts import Drawable


class Draw(NamedTuple):
    """The `[batch]` starts drawn, and which rows of the batch hold one."""

    at: Positions
    valid: masks.Mask


class Draws(tf.Module, abc.ABC):
    """A sampler's state for one buffer. As it stands, every item is equally likely.

    Attributes:
        has_priorities: whether `record` takes priorities, and `update` works.
        has_passes: whether a dataset is one pass, through `begin_pass` and `continue_pass`.
    """

    has_priorities = False
    has_passes = False

    def __init__(self, items: Items):
        super().__init__(name="draws")
        self._items = items

    @abc.abstractmethod
    def draw(self, drawable: Drawable, batch_size: int | tf.Tensor, stream: Stream) -> Draw:
        """Draws a batch. With no `mass` it must change nothing, and may give any step."""

    def mass(self, drawable: Drawable) -> tf.Tensor:
        """Returns the total of all items' `shares`. At zero there is nothing to draw."""
        return drawable.count

    def shares(self, at: Positions) -> tf.Tensor | None:
        """Returns what drawable items' probabilities are in proportion to; None for 1."""
        return None

    def beta(self) -> tf.Tensor | None:
        """Returns the exponent of the importance weights now; None for no weights."""
        return None

    def record(self, placed: Placed, priority: tf.Tensor | None) -> None:
        """Notes new steps, once `Items` knows of them."""

    def update(self, at: Positions, priorities: tf.Tensor, mask: tf.Tensor) -> None:
        """Sets the priorities of steps where `mask` is true; there they are held."""
        raise NotImplementedError

    def raise_default(self, priority: tf.Tensor) -> tf.Tensor:
        """Makes the priority of new steps at least `priority`, and returns it."""
        raise NotImplementedError

    def begin_pass(self, drawable: Drawable, stream: Stream) -> tf.Tensor:
        """Returns the ids for a fresh pass over the drawable items."""
        raise NotImplementedError

    def continue_pass(
        self, drawable: Drawable, ids: tf.Tensor, place: tf.Tensor, batch_size: int | tf.Tensor
    ) -> tuple[Draw, tf.Tensor]:
        """Draws from a pass's `ids`, and moves `place` on. Past their end no row is valid."""
        raise NotImplementedError

    def clear(self) -> None:
        """Notes that the buffer was cleared."""

    def export(self) -> dict[str, Iterator[tf.Tensor]]:
        """Returns the arrays that `restore` needs, each as one or more chunks."""
        return {}

    def export_steps(self, at: Positions) -> dict[str, tf.Tensor]:
        """Returns what `restore_steps` needs to know of each step."""
        return {}

    def check(self, saved: Saved, size: int) -> None:
        """Raises if `restore` or `restore_steps` would, given a save of `size` steps."""

    def restore(self, saved: Saved) -> None:
        """Takes on the state of a save, which may come from another kind of sampler."""
        self.clear()

    def restore_steps(self, at: Positions, saved: Saved, part: slice) -> None:
        """Takes on the steps `at`, a `part` of a save, once `Items` knows of all."""


class Sampler(abc.ABC):
    """A frozen description, which builds fresh state for each buffer that uses it."""

    _format_name: ClassVar[str]
    """Names the sampler in saved data, and so must never change."""

    @abc.abstractmethod
    def _draws(self, items: Items) -> Draws:
        """Returns the state for one buffer."""

    def _layout(self) -> list[object]:
        """Returns what gives that state its meaning, for a checkpoint to record."""
        return [self._format_name]
