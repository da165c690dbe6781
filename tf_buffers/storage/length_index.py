"""Finds trajectories by their length."""

from typing import NamedTuple

import tensorflow as tf

from tf_buffers.ops import masks
from tf_buffers.storage import memory, table
from tf_buffers.storage.trees import SumTree


class Found(NamedTuple):
    """Trajectories by their place in the log, and how far into each a target fell."""

    places: tf.Tensor
    lengths: tf.Tensor
    offsets: tf.Tensor


class LengthIndex(tf.Module):
    """Draws trajectories by any weight that depends on their length alone.

    A portion's length is only known at the draw, so no tree of weights can be kept for
    it. Instead a histogram picks the length, a tree over (length, block of places)
    picks the block, and a scan of that block picks the trajectory. Blocks grow with
    `max_length`, which keeps the tree at about four leaves for each place.
    """

    def __init__(self, places: int, max_length: int):
        super().__init__(name="length_index")
        self._max_length = max_length
        self._width = max(16, -(-max_length // 4))
        self._blocks = -(-places // self._width)
        self._lengths = memory.variable("lengths", [self._blocks, self._width], tf.int32)
        self._histogram = memory.variable("histogram", [max_length], tf.int64)
        self._tree = SumTree(max_length * self._blocks, tf.int64)

    def add(self, places: tf.Tensor, lengths: tf.Tensor) -> None:
        """Enters trajectories of these lengths at these distinct places."""
        self._change(places, lengths, 1)

    def remove(self, places: tf.Tensor, lengths: tf.Tensor) -> None:
        """Undoes `add`."""
        self._change(places, lengths, -1)

    def clear(self) -> None:
        """Removes every trajectory."""
        table.fill(self._lengths, 0)
        table.assign(self._histogram, tf.zeros([self._max_length], tf.int64))
        self._tree.reset()

    def lengths(self) -> tf.Tensor:
        """Returns 1 to `max_length`: the lengths that a vector of weights is for."""
        return tf.range(1, self._max_length + 1, dtype=tf.int64)

    def longest(self) -> tf.Tensor:
        """Returns the greatest length held, or 0."""
        return tf.reduce_max(masks.select(self._histogram > 0, self.lengths(), 0))

    def total(self, weights: tf.Tensor) -> tf.Tensor:
        """Returns the sum of every trajectory's weight."""
        return tf.reduce_sum(self._histogram * weights)

    def find(self, weights: tf.Tensor, targets: tf.Tensor) -> Found:
        """Lays the weights end to end, by length and then by place, and finds `targets`."""
        histogram = self._histogram.value()
        ends = tf.cumsum(histogram * weights)
        bins = tf.searchsorted(ends, targets, side="right", out_type=tf.int64)
        targets -= tf.gather(ends - histogram * weights, bins)
        weight = tf.gather(weights, bins)
        shorter = tf.gather(tf.cumsum(histogram, exclusive=True), bins)

        leaves, skips = self._tree.find(shorter + targets // weight)
        blocks = leaves % self._blocks
        matches = tf.equal(
            table.gather(self._lengths, blocks), tf.cast(bins + 1, tf.int32)[:, None]
        )
        seen = tf.cumsum(tf.cast(matches, tf.int32), axis=1)
        within = tf.searchsorted(seen, tf.cast(skips, tf.int32)[:, None], "right", tf.int64)[:, 0]
        return Found(blocks * self._width + within, bins + 1, targets % weight)

    def _change(self, places: tf.Tensor, lengths: tf.Tensor, sign: int) -> None:
        blocks = places // self._width
        tf.raw_ops.ResourceScatterNdUpdate(
            ref=self._lengths.handle,
            indices=tf.stack([blocks, places % self._width], 1),
            updates=tf.cast(lengths, tf.int32) * max(sign, 0),
        )
        signs = sign * tf.ones_like(lengths)
        changes = tf.math.unsorted_segment_sum(signs, lengths - 1, self._max_length)
        self._histogram.assign_add(changes, read_value=False)
        leaves, _, repeats = tf.unique_with_counts((lengths - 1) * self._blocks + blocks, tf.int64)
        self._tree.set(leaves, self._tree.get(leaves) + sign * repeats)
