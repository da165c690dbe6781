"""Rows for the best items seen."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_buffers import modes
from tf_buffers.ops import masks, ranking, shapes
from tf_buffers.storage import memory, table
from tf_buffers.storage.archive import Saved
from tf_buffers.storage.counters import Counters
from tf_buffers.storage.slots import Placed, Positions, Slots, StartRule
from tf_buffers.storage.starts import EvenStarts, FlaggedStarts, Starts
from tf_buffers.storage.trees import MaxTree

_ROWS = 2**32  # An id is `generation * _ROWS + row`.
_REFUSED = tf.int64.max  # The key of an item that must not enter.
_FREE = _REFUSED - 1  # The key of an unused row, which every real item beats.


class Ranked(Slots):
    """One lane whose steps are the rows, filled from 0 up and then replaced worst first.

    A write pairs its k best items with the k worst rows. Both lists are in order, so
    the pairs in which the newcomer wins are exactly the changes that a stable sort of
    everything would make. A tree of maxima finds the worst rows without a full scan.
    """

    def __init__(
        self, capacity: int, rank: Callable[[list[tf.Tensor]], tf.Tensor], counters: Counters
    ):
        super().__init__(name="ranked")
        self.capacity = capacity
        self._rank = rank
        self._counters = counters
        self._keys = MaxTree(capacity)
        self._generations = memory.variable("generations", [capacity], tf.int64, -1)
        self._size = memory.variable("size", [], tf.int64)
        self._adds = memory.variable("adds", [], tf.int64)
        self._clock = memory.variable("clock", [], tf.int64)  # The next arrival time.

    def rank(self, leaves: list[tf.Tensor], outer_rank: int) -> tf.Tensor:
        ranks = self._rank([shapes.merge_outer(leaf, outer_rank) for leaf in leaves])
        return tf.reshape(ranks, tf.shape(leaves[0])[:outer_rank])

    def place(
        self, like: tf.Tensor, env: tf.Tensor | None, mask: masks.Mask, ranks: tf.Tensor | None
    ) -> Placed:
        given = masks.dense(mask, like)
        ranked = given & ~tf.math.is_nan(ranks)
        rows = self._admit(tf.reshape(ranks, [-1]), tf.reshape(ranked, [-1]))
        rows = tf.ensure_shape(tf.reshape(rows, tf.shape(like)), like.shape)
        held = rows >= 0
        self._adds.assign_add(masks.count(given), read_value=False)
        self._counters.add(rejected=ranked & ~held, invalid=given & ~ranked)
        at = self.occupants(tf.maximum(rows, 0))
        return Placed(env, at, mask, held, at.step, masks.select(held, self.ids(at), -1))

    def _admit(self, ranks: tf.Tensor, ranked: tf.Tensor) -> tf.Tensor:
        """Returns a row for each of `[n]` items in order of arrival, or -1."""
        count = ranks.shape[0] or tf.size(ranks)
        k = (
            min(count, self.capacity)
            if isinstance(count, int)
            else tf.minimum(count, self.capacity)
        )
        elapsed = tf.cast(count, tf.int64)
        modes.when(self._clock + elapsed > ranking.ARRIVALS, self._rewind_clock)
        keys = ranking.eviction_keys(ranks, self._clock + tf.range(elapsed))
        self._clock.assign_add(elapsed, read_value=False)

        best, items = ranking.smallest(masks.select(ranked, keys, _REFUSED), k)
        worst, rows = self._worst(k)
        enters = best < worst
        is_free = tf.equal(worst, _FREE)
        self._keys.set(rows, tf.where(enters, best, masks.select(~is_free, worst, tf.int64.min)))
        generations = table.gather(self._generations, rows) + tf.cast(enters, tf.int64)
        table.scatter(self._generations, rows, generations)
        self._size.assign_add(masks.count(enters & is_free), read_value=False)
        nowhere = tf.fill([count], tf.constant(-1, tf.int64))
        return tf.tensor_scatter_nd_update(nowhere, items[:, None], masks.select(enters, rows, -1))

    def _worst(self, k: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the keys and rows of the first `k` to be taken: free rows, then held."""
        keys, rows = self._keys.largest(k)
        free_rows = self._size + tf.range(tf.cast(k, tf.int64))
        is_held = free_rows >= self.capacity
        places = tf.maximum(free_rows - self.capacity, 0)
        return (
            masks.select(is_held, tf.gather(keys, places), _FREE),
            tf.where(is_held, tf.gather(rows, places), free_rows),
        )

    def _rewind_clock(self) -> None:
        """Numbers the arrivals from 0 again, in the same order, before they overflow."""
        # Given a constant, TensorFlow works out the rows' indices in advance and keeps them,
        # at 60 bytes each. XLA needs a constant.
        limit = self.capacity if modes.in_xla() else tf.maximum(self._size, self.capacity)
        rows = tf.range(limit, dtype=tf.int64)
        keys, held = self._keys.get(rows), rows < self._size
        arrivals = keys % ranking.ARRIVALS
        _, order = ranking.smallest(masks.select(held, arrivals, _REFUSED), self.capacity)
        renumbered = tf.scatter_nd(order[:, None], rows, [self.capacity])
        self._keys.reset(tf.where(held, keys - arrivals + renumbered, keys))
        table.assign(self._clock, self._size.value())

    def starts(self, rule: StartRule, lookback: int, user: str) -> Starts:
        if rule.needs_order or lookback:
            raise ValueError(
                f"{user} needs steps in time order, but MaxValueWriter keeps the best "
                "ones in no order. Use StepReader with no frame_stack, and give each "
                "item a time axis of its own; or use TrajectoryReplayBuffer."
            )
        return FlaggedStarts(self, rule) if rule.skips_boundary else EvenStarts(self, rule)

    def bounds(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.zeros([1], tf.int64), self._size.value()[None]

    def rows(self, at: Positions) -> tf.Tensor:
        return tf.clip_by_value(at.step, 0, self.capacity - 1)

    def occupants(self, rows: tf.Tensor) -> Positions:
        return Positions(tf.zeros_like(rows), rows)

    def ids(self, at: Positions) -> tf.Tensor:
        return table.gather(self._generations, self.rows(at)) * _ROWS + at.step

    def locate(self, ids: tf.Tensor) -> Positions:
        at = self.occupants(ids % _ROWS)
        return Positions(at.lane, masks.select(tf.equal(self.ids(at), ids), at.step, -1))

    def touched(self, placed: Placed, before: int, beyond: int) -> tf.Tensor:
        return tf.reshape(placed.rows, [-1])

    def in_order(self, oldest: tf.Tensor) -> tuple[Positions, tf.Tensor]:
        keys = self._keys.get(tf.range(self._size))
        rows = tf.cast(ranking.smallest(keys, tf.size(keys))[1], tf.int64)[None]
        return self.occupants(rows), tf.ones_like(rows, tf.bool)

    def num_adds(self) -> tf.Tensor:
        return self._adds.value()

    def clear(self) -> None:
        self._keys.reset()
        table.assign(self._size, tf.constant(0, tf.int64))

    def export(self) -> dict[str, tf.Tensor]:
        return {
            "adds": self._adds.value(),
            "next_arrival": self._clock.value(),
            "last_generation": tf.reduce_max(self._generations),
        }

    def export_steps(self, at: Positions) -> dict[str, tf.Tensor]:
        keys = self._keys.get(at.step)
        return {
            "ids": self.ids(at),
            "ranks": ranking.ranks_of(keys),
            "arrivals": keys % ranking.ARRIVALS,
        }

    def check(self, saved: Saved) -> tuple[np.ndarray, np.ndarray]:
        end = saved.read("end", np.int64, [1])
        for name in ("adds", "next_arrival", "last_generation"):
            saved.expect(name, np.int64, [])
        for name, dtype in (("ids", np.int64), ("ranks", np.float32), ("arrivals", np.int64)):
            saved.expect(name, dtype, [end[0]])
        if end[0] > self.capacity:
            raise ValueError(
                f"The save has {end[0]} items, but this buffer's capacity is "
                f"{self.capacity}. Raise capacity to at least {end[0]}."
            )
        return np.zeros_like(end), end

    def restore(self, saved: Saved) -> None:
        self._keys.reset()
        table.assign(self._size, saved.read("end")[0])
        table.assign(self._adds, saved.read("adds"))
        table.assign(self._clock, saved.read("next_arrival"))
        # A row that is free now may have been used before a `clear`.
        table.fill(self._generations, saved.read("last_generation"))

    def restore_steps(self, at: Positions, saved: Saved, part: slice) -> None:
        ranks, arrivals = saved.rows("ranks", part), saved.rows("arrivals", part)
        self._keys.set(at.step, ranking.eviction_keys(ranks, arrivals))
        table.scatter(self._generations, at.step, saved.rows("ids", part) // _ROWS)
