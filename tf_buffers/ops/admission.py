"""Which trajectories stay when newcomers arrive and room is short."""

from typing import NamedTuple

import tensorflow as tf

from tf_buffers.ops import masks, ranking


class Pool(NamedTuple):
    """The trajectories at stake: held ones, first to leave first, and then newcomers.

    Attributes:
        lengths: int64 `[n]`.
        ranks: float32 `[n]`, not NaN.
        arrivals: int64 `[n]`, larger for a later one.
        num_held: how many of them are held already.
        room_steps: the steps that those who stay may have in all.
        room_count: how many may stay.
    """

    lengths: tf.Tensor
    ranks: tf.Tensor
    arrivals: tf.Tensor
    num_held: tf.Tensor
    room_steps: tf.Tensor
    room_count: tf.Tensor


def keep_newest(pool: Pool) -> tf.Tensor:
    """Returns which trajectories stay if the oldest make way for each newcomer."""
    steps = tf.cumsum(pool.lengths, reverse=True)
    counts = tf.cumsum(tf.ones_like(pool.lengths), reverse=True)
    return (steps <= pool.room_steps) & (counts <= pool.room_count)


def keep_best(pool: Pool) -> tf.Tensor:
    """Returns which trajectories stay if the worst make way for each better newcomer.

    A newcomer enters only if all that must leave for it are strictly worse. That
    depends on who entered before it, so this one decision is a loop over newcomers.
    """
    size = tf.size(pool.lengths)
    order = tf.math.top_k(ranking.eviction_keys(pool.ranks, pool.arrivals), size).indices
    lengths, ranks = tf.gather(pool.lengths, order), tf.gather(pool.ranks, order)

    def consider(newcomer: tf.Tensor, stays: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # The room that each would need if it stayed, with the newcomer and all above it.
        steps = tf.cumsum(masks.select(stays, lengths, 0), reverse=True) + pool.lengths[newcomer]
        counts = tf.cumsum(tf.cast(stays, tf.int64), reverse=True) + 1
        leaves = stays & ((steps > pool.room_steps) | (counts > pool.room_count))
        enters = tf.reduce_all(~leaves | (ranks < pool.ranks[newcomer]))
        return newcomer + 1, tf.where(enters, (stays & ~leaves) | tf.equal(order, newcomer), stays)

    _, stays = tf.while_loop(
        lambda newcomer, _: newcomer < size, consider, (pool.num_held, order < pool.num_held)
    )
    return tf.gather(stays, tf.math.invert_permutation(order))
