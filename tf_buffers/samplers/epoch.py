"""The sampler that draws every item once."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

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
    fresh epoch of its own, which neither `sample` nor another pass disturbs.
    """

    _format_name = "epoch"

    def _draws(self, items: Items) -> Draws:
        return _EpochDraws(items)


class _Order(NamedTuple):
    """A shuffled list of ids, at the places from 0 up to `end`."""

    ids_at: Callable[[tf.Tensor], tf.Tensor]
    end: tf.Tensor


class _EpochDraws(Draws):
    """Keeps the epoch of `sample` in `_order`, where `_next` up to `_end` remain."""

    has_passes = True

    def __init__(self, items: Items):
        super().__init__(items)
        self._capacity = items.slots.capacity
        self._order = memory.variable("order", [self._capacity], tf.int64)
        self._next = memory.variable("next", [], tf.int64)
        self._end = memory.variable("end", [], tf.int64)

    def draw(self, drawable: Drawable, batch_size: int | tf.Tensor, stream: Stream) -> Draw:
        place = self._skip_evicted(drawable, batch_size)
        table.assign(self._next, place)
        is_over = (place >= self._end) & (drawable.count > 0)
        modes.when(is_over, lambda: self._begin_epoch(drawable, stream))
        drawn, place = self._take(drawable, self._epoch(), self._next.value(), batch_size)
        table.assign(self._next, place)
        return drawn

    def begin_pass(self, drawable: Drawable, stream: Stream) -> tf.Tensor:
        # XLA needs a static size. The first random numbers are the same at any size.
        size = self._capacity if modes.in_xla() else tf.cast(drawable.count, tf.int32)
        is_item = tf.range(tf.cast(size, tf.int64)) < drawable.count
        keys = masks.select(is_item, stream.integers([size], tf.int64.max), -1)
        # A sort, because no shuffle compiles.
        shuffled = tf.cast(tf.math.top_k(keys, size).indices, tf.int64)
        return self._items.slots.ids(drawable.nth(shuffled))

    def continue_pass(
        self, drawable: Drawable, ids: tf.Tensor, place: tf.Tensor, batch_size: int | tf.Tensor
    ) -> tuple[Draw, tf.Tensor]:
        order = _Order(lambda places: tf.gather(ids, places), tf.size(ids, tf.int64))
        return self._take(drawable, order, place, batch_size)

    def _begin_epoch(self, drawable: Drawable, stream: Stream) -> None:
        ids = self.begin_pass(drawable, stream)
        table.scatter(self._order, tf.range(tf.size(ids, tf.int64)), ids)
        table.assign(self._next, tf.constant(0, tf.int64))
        table.assign(self._end, drawable.count)

    def _epoch(self) -> _Order:
        return _Order(lambda places: table.gather(self._order, places), self._end.value())

    def _take(
        self, drawable: Drawable, order: _Order, place: tf.Tensor, batch_size: int | tf.Tensor
    ) -> tuple[Draw, tf.Tensor]:
        """Returns the next batch that is not evicted from `place` on, and the place after it."""
        wanted = tf.cast(batch_size, tf.int64)

        def fill(place: tf.Tensor, filled: tf.Tensor, batch: tf.Tensor) -> tuple:
            ids, live = self._look(drawable, order, place, batch_size)
            ahead = filled + tf.cumsum(tf.cast(live, tf.int64), exclusive=True)
            passed = ahead < wanted
            targets = masks.select(live & passed, ahead, wanted)
            batch = tf.tensor_scatter_nd_update(batch, targets[:, None], ids)
            return place + masks.count(passed), filled + masks.count(live & passed), batch

        # The last entry takes the ids that are not drawn.
        empty = tf.fill([batch_size + 1], tf.constant(-1, tf.int64))
        place, _, batch = tf.while_loop(
            lambda place, filled, _: (place < order.end) & (filled < wanted),
            fill,
            (place, tf.constant(0, tf.int64), empty),
        )
        return Draw(self._items.slots.locate(batch[:-1]), batch[:-1] >= 0), place

    def _skip_evicted(self, drawable: Drawable, batch_size: int | tf.Tensor) -> tf.Tensor:
        """Returns the epoch's next place, moved on while a whole batch from it is gone."""
        order = self._epoch()

        def skip(place: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            found = tf.reduce_any(self._look(drawable, order, place, batch_size)[1])
            return tf.where(found, place, place + tf.cast(batch_size, tf.int64)), found

        start = (self._next.value(), tf.constant(False))
        return tf.while_loop(lambda place, found: (place < order.end) & ~found, skip, start)[0]

    def _look(
        self, drawable: Drawable, order: _Order, place: tf.Tensor, count: int | tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `count` ids from `place` on, and which of them can be drawn."""
        places = place + tf.range(tf.cast(count, tf.int64))
        ids = order.ids_at(tf.minimum(places, order.end - 1))
        return ids, (places < order.end) & drawable.contains(self._items.slots.locate(ids))

    def clear(self) -> None:
        table.assign(self._end, tf.constant(0, tf.int64))

    def export(self) -> dict[str, Iterator[tf.Tensor]]:
        return {"epoch": self._remaining()}

    def _remaining(self) -> Iterator[tf.Tensor]:
        drawable, order, first = self._items.drawable(), self._epoch(), int(self._next)
        for part in archive.parts(max(int(order.end) - first, 0)):
            ids, live = self._look(drawable, order, first + part.start, part.stop - part.start)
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
