"""The starts that depend on episodes, kept in a queue for each env."""

import numpy as np
import tensorflow as tf

from tf_buffers.elements import FIRST, LAST
from tf_buffers.ops import masks, scans
from tf_buffers.storage import memory, table
from tf_buffers.storage.archive import Saved
from tf_buffers.storage.slots import Placed, Positions, Slots, StartRule, put, take
from tf_buffers.storage.starts import NumberedStarts


class QueuedStarts(NumberedStarts):
    """Numbers each start as soon as it is sure to become drawable.

    That is known `lag = shortest - 1` steps after it, so each new step adds at most
    one start. Two arrays, laid out like the ring, map both ways: `queue` from a number
    to its step, and `numbered` from a step to how many numbers were given out before
    that step came. Eviction costs nothing: the numbers of the oldest step and of the
    frontier are looked up when drawing.
    """

    def __init__(self, slots: Slots, rule: StartRule, num_envs: int):
        super().__init__(slots, rule)
        self._lag = (rule.shortest or 1) - 1
        rows = [slots.capacity + 1]  # The last takes masked writes.
        self._queue = memory.variable("queue", rows, tf.int64)
        self._numbered = memory.variable("numbered", rows, tf.int64)
        self._counts = memory.variable("counts", [num_envs], tf.int64)
        # The first step of each env's open episode; after a boundary, the next step.
        self._origins = memory.variable("origins", [num_envs], tf.int64)
        # A save must say how a stride falls in an episode whose first step is gone.
        self._step_origins = None
        if rule.stride > 1:
            self._step_origins = memory.variable("step_origins", rows, tf.int64)

    def record(self, placed: Placed, step_types: tf.Tensor | None) -> None:
        env, (lane, steps), given = placed.env, placed.at, placed.given
        is_last = tf.equal(step_types, LAST)
        begun = masks.select(masks.both(given, tf.equal(step_types, FIRST)), steps, 0)
        marks = tf.where(masks.both(given, is_last), steps + 1, begun)
        origins, open_origins = scans.running_max(take(self._origins, env), marks)
        origins = tf.maximum(origins, begun)
        put(self._origins, env, open_origins)

        starts = steps - self._lag
        is_start = masks.both(given, starts >= origins)
        if self._rule.stride > 1:
            is_start &= tf.equal((starts - origins) % self._rule.stride, 0)
        if self._rule.skips_boundary:
            is_start &= ~is_last
        numbers, counts = scans.running_sum(take(self._counts, env), tf.cast(is_start, tf.int64))
        put(self._counts, env, counts)

        spare = self._slots.capacity
        rows = masks.select(placed.held, placed.rows, spare)
        places = self._slots.rows(Positions(lane, numbers))
        places = masks.select(masks.both(placed.held, is_start), places, spare)
        table.scatter(self._numbered, rows, numbers)
        table.scatter(self._queue, places, starts)
        if self._step_origins is not None:
            table.scatter(self._step_origins, rows, origins)

    def number(self, at: Positions, end: tf.Tensor) -> tf.Tensor:
        deciding = Positions(at.lane, at.step + self._lag)
        numbered = table.gather(self._numbered, self._slots.rows(deciding))
        return tf.where(deciding.step < end, numbered, tf.gather(self._counts.value(), at.lane))

    def number_range(
        self, first: tf.Tensor, stop: tf.Tensor, end: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        lanes = tf.range(end.shape[0], dtype=tf.int64)
        return tuple(tf.unstack(self.number(Positions(lanes, tf.stack([first, stop])), end)))

    def step(self, lane: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        return table.gather(self._queue, self._slots.rows(Positions(lane, numbers)))

    def frontier(self, end: tf.Tensor) -> tf.Tensor:
        return tf.maximum(super().frontier(end), self._origins)

    def export(self, oldest: tf.Tensor, end: tf.Tensor) -> dict[str, tf.Tensor]:
        if self._step_origins is None:
            return {}
        lanes = tf.range(end.shape[0], dtype=tf.int64)
        origins = table.gather(self._step_origins, self._slots.rows(Positions(lanes, oldest)))
        return {"episode_begins": tf.where(oldest < end, origins, self._origins)}

    def check(self, saved: Saved) -> None:
        self._saved_origins(saved)

    def restore(self, saved: Saved) -> None:
        table.assign(self._origins, self._saved_origins(saved))

    def _saved_origins(self, saved: Saved) -> np.ndarray:
        """Returns where the episode of each env's oldest step began, if that matters."""
        oldest = saved.read("oldest", np.int64, self._origins.shape)
        if "episode_begins" not in saved:
            return oldest
        return np.clip(saved.read("episode_begins", np.int64, oldest.shape), 0, oldest)
