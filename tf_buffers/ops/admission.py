"""Which trajectories stay when newcomers arrive and room is short."""

from typing import NamedTuple

import tensorflow as tf

from tf_buffers.ops import masks, ranking

# A larger group makes each newcomer dearer, and a smaller one passes over the pool more often.
_GROUP = 256


class Pool(NamedTuple):
    """The trajectories at stake: held ones, first to leave first, and then newcomers.

    Attributes:
        lengths: int64 `[n]`.
        num_held: how many of them are held already.
        room_steps: the steps that those who stay may have in all.
        room_count: how many may stay.
    """

    lengths: tf.Tensor
    num_held: tf.Tensor
    room_steps: tf.Tensor
    room_count: tf.Tensor


def keep_newest(pool: Pool) -> tf.Tensor:
    """Returns which trajectories stay if the oldest make way for each newcomer."""
    steps = tf.cumsum(pool.lengths, reverse=True)
    counts = tf.range(tf.size(steps, tf.int64), 0, -1)
    return (steps <= pool.room_steps) & (counts <= pool.room_count)


def keep_best(pool: Pool, ranks: tf.Tensor, arrivals: tf.Tensor) -> tf.Tensor:
    """Returns which trajectories stay if the worst make way for each better newcomer.

    A newcomer enters only if all that must leave for it are strictly worse. That depends on
    who entered before it, so newcomers are judged one by one. They come in groups, and each
    group meets only the few worst that it could displace, so one costs the same in any pool.

    Args:
        pool: the trajectories.
        ranks: float32 `[n]`, not NaN.
        arrivals: int64 `[n]`, larger for a later one.
    """
    size = tf.size(pool.lengths)
    order = tf.math.top_k(ranking.eviction_keys(ranks, arrivals), size).indices
    seats = tf.math.invert_permutation(order)  # From here on, all are in order of leaving.
    ranks = tf.gather(ranks, order)
    needs = tf.gather(tf.stack([pool.lengths, tf.ones_like(pool.lengths)], 1), order)
    room = tf.stack([pool.room_steps, pool.room_count])

    def admit_group(first: tf.Tensor, stays: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        group, used = seats[first : first + _GROUP], _used(needs, stays)
        is_at_stake = stays & _exceeds(used + tf.reduce_sum(tf.gather(needs, group), 0), room)
        at_stake = tf.tensor_scatter_nd_update(is_at_stake, group[:, None], group >= 0)
        rivals = tf.where(at_stake)
        safe = tf.reduce_sum(masks.select((stays & ~at_stake)[:, None], needs, 0), 0)
        theirs = [tf.gather_nd(values, rivals) for values in (needs, ranks, stays)]
        newcomers = tf.searchsorted(rivals[:, 0], tf.cast(group, tf.int64))
        kept = _one_by_one(newcomers, room - safe, *theirs)
        return first + _GROUP, tf.tensor_scatter_nd_update(stays, rivals, kept)

    start = (pool.num_held, order < pool.num_held)
    _, stays = tf.while_loop(lambda first, _: first < size, admit_group, start)
    return tf.gather(stays, seats)


def _one_by_one(
    newcomers: tf.Tensor, room: tf.Tensor, needs: tf.Tensor, ranks: tf.Tensor, stays: tf.Tensor
) -> tf.Tensor:
    """Returns who `stays`, of trajectories that are worst first, once `newcomers` have tried."""
    is_newcomer = tf.equal(newcomers[:, None], tf.range(tf.size(ranks)))
    is_worse = ranks < tf.gather(ranks, newcomers)[:, None]
    rooms = room - tf.gather(needs, newcomers)

    def consider(turn: tf.Tensor, stays: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        leaves = stays & _exceeds(_used(needs, stays), tf.gather(rooms, turn))
        enters = tf.reduce_all(~leaves | tf.gather(is_worse, turn))
        return turn + 1, tf.where(enters, (stays & ~leaves) | tf.gather(is_newcomer, turn), stays)

    count, shapes = tf.size(newcomers), (tf.TensorShape([]), tf.TensorShape([None]))
    return tf.while_loop(lambda turn, _: turn < count, consider, (0, stays), shapes)[1]


def _used(needs: tf.Tensor, stays: tf.Tensor) -> tf.Tensor:
    """Returns the `[n, 2]` steps and count of those that stay, from each trajectory on."""
    return tf.cumsum(masks.select(tf.expand_dims(stays, 1), needs, 0), reverse=True)


def _exceeds(used: tf.Tensor, room: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(used > room, 1)
