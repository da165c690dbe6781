"""Counts of what a buffer could not raise an error for."""

import tensorflow as tf

from tf_buffers.ops import masks
from tf_buffers.runtime import access
from tf_buffers.runtime.variables import Variables

NAMES = ("rejected", "invalid", "stale_updates", "dropped_episodes", "empty_samples")


class Counters:
    """One int64 for each of `NAMES`."""

    def __init__(self, variables: Variables):
        self._counts = {
            name: variables.create(f"counter.{name}", [], tf.int64, saved_as=f"counter/{name}")
            for name in NAMES
        }

    def add(self, **events: tf.Tensor) -> None:
        """Adds to each named counter a count, or the number of true values in a mask."""
        for name, event in events.items():
            amount = masks.count(event) if event.dtype == tf.bool else event
            access.increase(self._counts[name], amount)

    def read(self) -> dict[str, tf.Tensor]:
        """Returns every counter by its name."""
        return {name: count.value() for name, count in self._counts.items()}
