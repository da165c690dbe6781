"""Counts of what a buffer could not raise an error for."""

import numpy as np
import tensorflow as tf

from tf_buffers.ops import masks
from tf_buffers.storage import memory
from tf_buffers.storage.archive import Saved

NAMES = ("rejected", "invalid", "stale_updates", "dropped_episodes", "empty_samples")


class Counters(tf.Module):
    """One int64 for each of `NAMES`."""

    def __init__(self) -> None:
        super().__init__(name="counters")
        self._counts = memory.variable("counts", [len(NAMES)], tf.int64)

    def add(self, **events: tf.Tensor) -> None:
        """Adds to each named counter the number of true values in its mask."""
        zero = tf.constant(0, tf.int64)
        amounts = [masks.count(events[name]) if name in events else zero for name in NAMES]
        self._counts.assign_add(tf.stack(amounts), read_value=False)

    def read(self) -> dict[str, tf.Tensor]:
        """Returns every counter by its name."""
        return dict(zip(NAMES, tf.unstack(self._counts.value()), strict=True))

    def export(self) -> dict[str, tf.Tensor]:
        """Returns the arrays for a save."""
        return {f"counter/{name}": count for name, count in self.read().items()}

    def check(self, saved: Saved) -> list[np.ndarray]:
        """Returns the counts in a save."""
        return [saved.read(f"counter/{name}", np.int64, []) for name in NAMES]

    def restore(self, saved: Saved) -> None:
        """Takes on the counts in a save."""
        self._counts.assign(np.stack(self.check(saved)))
