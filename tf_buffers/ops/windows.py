"""Positions and masks of runs of consecutive steps."""

import tensorflow as tf

from tf_buffers.elements import FIRST, LAST


def ring_positions(starts: tf.Tensor, length: int | tf.Tensor, size: int) -> tf.Tensor:
    """Returns the `[batch, length]` positions of windows that begin at `starts`."""
    return (starts[:, None] + tf.range(length, dtype=starts.dtype)) % size


def same_episode(step_types: tf.Tensor) -> tf.Tensor:
    """Returns which steps of `[batch, time]` windows are in the first one's episode."""
    breaks = tf.equal(step_types[:, :-1], LAST) | tf.equal(step_types[:, 1:], FIRST)
    breaks_so_far = tf.cumsum(tf.cast(breaks, tf.int32), axis=1)
    return tf.equal(tf.pad(breaks_so_far, [[0, 0], [1, 0]]), 0)


def ranges(starts: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Returns `range(start, start + length)` for each pair, one after another."""
    return tf.ragged.range(starts, starts + lengths).flat_values
