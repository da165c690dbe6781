"""Operations on stacks of frames."""

import numpy as np
import tensorflow as tf

from tf_buffers.ops import checks


def begin_with(padding: str, stacks: tf.Tensor, axis: int, begins: tf.Tensor) -> tf.Tensor:
    """Returns which stacks are as `padding` says that an episode's first one is.

    Args:
        padding: "repeat" or "zero", which is what the older frames must be.
        stacks: with frames along `axis`, oldest first.
        axis: counted from the front, with the outer axes.
        begins: bools over the outer axes. Where false, any stack passes.
    """

    def check() -> tf.Tensor:
        older, newest = tf.split(stacks, [-1, 1], axis)
        expected = newest if padding == "repeat" else tf.zeros_like(newest)
        same = _equal(older, expected)
        if stacks.dtype.is_floating:
            same |= tf.math.is_nan(older) & tf.math.is_nan(expected)
        return ~begins | tf.reduce_all(same, list(range(begins.shape.rank, stacks.shape.rank)))

    # Few steps begin an episode, and comparing whole stacks would double an add.
    return tf.cond(tf.reduce_any(begins), check, lambda: tf.ones_like(begins))


def move_axis(tensor: tf.Tensor, source: int, target: int) -> tf.Tensor:
    """Returns `tensor` with its axis `source` moved to `target`, which is not before it."""
    if source == target:
        return tensor
    is_word = tensor.dtype == tf.uint8 and tensor.shape.as_list()[source] == 4
    if is_word and target == tensor.shape.rank - 1 and checks.in_xla():
        return _interleave(tf.unstack(tensor, axis=source))
    order = [axis for axis in range(tensor.shape.rank) if axis != source]
    order.insert(target, source)
    return tf.transpose(tensor, order)


def _interleave(planes: list[tf.Tensor]) -> tf.Tensor:
    """Is `tf.stack(planes, -1)` for four uint8 planes, at twice XLA's speed.

    XLA transposes byte by byte, but does arithmetic on many words at once.
    """
    places = np.eye(4, dtype=np.uint8).view(np.uint32).ravel()  # In the machine's byte order.
    terms = [tf.cast(plane, tf.uint32) * place for plane, place in zip(planes, places, strict=True)]
    return tf.bitcast(sum(terms[1:], terms[0]), tf.uint8)


def _equal(stacks: tf.Tensor, frame: tf.Tensor) -> tf.Tensor:
    # Broadcasting comparisons stop at five axes.
    return tf.equal(stacks, tf.broadcast_to(frame, tf.shape(stacks)))
