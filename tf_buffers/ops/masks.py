"""Masks that may be None, which stands for all true and costs no ops."""

from typing import Any

import tensorflow as tf

Mask = Any
"""A bool tensor, or None."""


def both(first: Mask, second: Mask) -> Mask:
    """Returns the mask that is true where both are."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def select(mask: Mask, values: tf.Tensor, otherwise: Any) -> tf.Tensor:
    """Returns `values` where `mask` is true, and the scalar `otherwise` elsewhere."""
    if mask is None:
        return values
    return tf.where(mask, values, tf.convert_to_tensor(otherwise, values.dtype))


def choose(mask: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Returns the rows of `first` where the vector `mask` is true, and otherwise of `second`."""
    # `tf.where` would broadcast, which is slower and stops at a few axes.
    return tf.raw_ops.Select(condition=mask, x=first, y=second)


def dense(mask: Mask, template: tf.Tensor) -> tf.Tensor:
    """Returns `mask` as a tensor of the shape of `template`."""
    if mask is None:
        return tf.ones_like(template, tf.bool)
    if mask.shape.rank == template.shape.rank and mask.shape.is_compatible_with(template.shape):
        return mask
    return tf.ensure_shape(tf.broadcast_to(mask, tf.shape(template)), template.shape)


def count(mask: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    """Returns the number of true values, as int64."""
    return tf.reduce_sum(tf.cast(mask, tf.int64), axis)


def keep(mask: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    """Returns each of `vectors` without the entries where `mask` is false."""
    kept = tf.reshape(tf.where(mask), [-1])
    return [tf.gather(vector, kept) for vector in vectors]
