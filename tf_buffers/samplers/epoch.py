"""The sampler that draws every item once."""

import dataclasses
from collections.abc import Iterator

import gin
import numpy as np
import tensorflow as tf

from tf_buffers import modes
from tf_buffers.ops import masks
from tf_buffers.samplers.base import Draw, Draws, Sampler
from tf_buffers.storage import archive, memory, table
from tf_buffers.storage.archive import Saved
from tf_buffers.storage.items import Items
from tf_buffers.storage.random import Stream
from tf_buffers.storage.starts import Drawable


@gin.configurable(module="tf_buffers")
@dataclasses.dataclass(frozen=True)
class EpochSampler(Sampler):
    """Draws without replacement.

    An epoch covers, once each and in random order, the items that were drawable when
    it began, and skips those evicted since. A short last batch is padded and masked.
    When none remain, `sample` starts the next epoch. Each pass over a dataset is one
    fresh epoch. A buffer has one epoch at a time, which all its readers share.
    """

    _format_name = "epoch"

    def _draws(self, items: Items) -> Draws:
        return _EpochDraws(items)


class _EpochDraws(Draws):
    """The epoch is a shuffled list of ids, of which `_next` up to `_end` remain."""

    has_passes = True

    def __init__(self, items: Items):
        super().__init__(items)
        self._capacity = items.slots.capacity
        self._order = memory.variable("order", [self._capacity], tf.int64)
        self._next = memory.variable("next", [], tf.int64)
        self._end = memory.variable("end", [], tf.int64)

    def draw(self, drawable: Drawable, batch_size: int | tf.Tensor, stream: Stream) -> Draw:
        self._skip_evicted(drawable, batch_size)
        is_over = (self._next >= self._end) & (drawable.count > 0)
        modes.when(is_over, lambda: self.begin_pass(drawable, stream))
        return self.continue_pass(drawable, batch_size)

    def begin_pass(self, drawable: Drawable, stream: Stream) -> None:
        # XLA needs a static size. The first random numbers are the same at any size.
        size = self._capacity if modes.in_xla() else tf.cast(drawable.count, tf.int32)
        places = tf.range(tf.cast(size, tf.int64))
        keys = masks.select(places < drawable.count, stream.integers([size], tf.int64.max), -1)
        # A sort, because no shuffle compiles.
        shuffled = tf.cast(tf.math.top_k(keys, size).indices, tf.int64)
        table.scatter(self._order, places, self._items.slots.ids(drawable.nth(shuffled)))
        table.assign(self._next, tf.constant(0, tf.int64))
        table.assign(self._end, drawable.count)

    def continue_pass(self, drawable: Drawable, batch_size: int | tf.Tensor) -> Draw:
        wanted = tf.cast(batch_size, tf.int64)

        def fill(place: tf.Tensor, filled: tf.Tensor, batch: tf.Tensor) -> tuple:
            ids, live = self._look(drawable, place, batch_size)
            ahead = filled + tf.cumsum(tf.cast(live, tf.int64), exclusive=True)
            passed = ahead < wanted
            targets = masks.select(live & passed, ahead, wanted)
            batch = tf.tensor_scatter_nd_update(batch, targets[:, None], ids)
            return place + masks.count(passed), filled + masks.count(live & passed), batch

        end = self._end.value()
        # The last entry takes the ids that are not drawn.
        empty = tf.fill([batch_size + 1], tf.constant(-1, tf.int64))
        place, _, batch = tf.while_loop(
            lambda place, filled, _: (place < end) & (filled < wanted),
            fill,
            (self._next.value(), tf.constant(0, tf.int64), empty),
        )
        table.assign(self._next, place)
        return Draw(self._items.slots.locate(batch[:-1]), batch[:-1] >= 0)

    def _skip_evicted(self, drawable: Drawable, batch_size: int | tf.Tensor) -> None:
        """Moves on while a whole batch of the remaining ids is gone."""
        end = self._end.value()

        def skip(place: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            found = tf.reduce_any(self._look(drawable, place, batch_size)[1])
            return tf.where(found, place, place + tf.cast(batch_size, tf.int64)), found

        start = (self._next.value(), tf.constant(False))
        place, _ = tf.while_loop(lambda place, found: (place < end) & ~found, skip, start)
        table.assign(self._next, place)

    def _look(
        self, drawable: Drawable, place: tf.Tensor, count: int | tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `count` ids from `place` on, and which of them can be drawn."""
        places = place + tf.range(tf.cast(count, tf.int64))
        ids = table.gather(self._order, tf.minimum(places, self._capacity - 1))
        return ids, (places < self._end) & drawable.contains(self._items.slots.locate(ids))

    def clear(self) -> None:
        table.assign(self._end, tf.constant(0, tf.int64))

    def export(self) -> dict[str, Iterator[tf.Tensor]]:
        return {"epoch": self._remaining()}

    def _remaining(self) -> Iterator[tf.Tensor]:
        drawable, first = self._items.drawable(), int(self._next)
        for part in archive.parts(max(int(self._end) - first, 0)):
            ids, live = self._look(drawable, first + part.start, part.stop - part.start)
            yield ids[live]

    def check(self, saved: Saved, size: int) -> None:
        if "epoch" in saved and saved.expect("epoch", np.int64, [None])[0] > size:
            raise saved.damaged("epoch", "it lists more items than were saved")

    def restore(self, saved: Saved) -> None:
        remaining = saved.shape("epoch")[0] if "epoch" in saved else 0
        for part in archive.parts(remaining) if remaining else ():
            table.scatter(self._order, tf.range(part.start, part.stop), saved.rows("epoch", part))
        table.assign(self._next, tf.constant(0, tf.int64))
        table.assign(self._end, tf.constant(remaining, tf.int64))
