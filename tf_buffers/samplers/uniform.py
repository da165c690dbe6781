"""The sampler that favours no item."""

import dataclasses

import gin
import tensorflow as tf

from tf_buffers.samplers.base import Draw, Draws, Sampler
from tf_buffers.storage.items import Items
from tf_buffers.storage.random import Stream
from tf_buffers.storage.starts import Drawable


@gin.configurable(module="tf_buffers")
@dataclasses.dataclass(frozen=True)
class UniformSampler(Sampler):
    """Draws every drawable item with the same probability, with replacement."""

    _format_name = "uniform"

    def _draws(self, items: Items) -> Draws:
        return _UniformDraws(items)


class _UniformDraws(Draws):
    def draw(self, drawable: Drawable, batch_size: int | tf.Tensor, stream: Stream) -> Draw:
        indices = stream.integers([batch_size], tf.maximum(drawable.count, 1))
        return Draw(drawable.nth(indices), None)
