"""A ring of rows for each env."""

import numpy as np
import tensorflow as tf

from tf_buffers.ops import masks, scans
from tf_buffers.storage import memory, table
from tf_buffers.storage.archive import Saved
from tf_buffers.storage.slots import Placed, Positions, Slots, StartRule, put, take
from tf_buffers.storage.start_queue import QueuedStarts
from tf_buffers.storage.starts import EvenStarts, Starts


class Ring(Slots):
    """Step t of env e has the id `t * num_envs + e` and the row `e * length + t % length`.

    So a cursor for each env is all that a write moves, and an env's steps lie side by
    side in memory. `clear` raises a floor and leaves the cursors, so ids stay unique.
    """

    def __init__(self, capacity: int, num_envs: int):
        super().__init__(name="ring")
        self.num_envs = num_envs
        self.length = -(-capacity // num_envs)
        self.capacity = self.length * num_envs
        self._cursors = memory.variable("cursors", [num_envs], tf.int64)
        self._floors = memory.variable("floors", [num_envs], tf.int64)

    def place(
        self, like: tf.Tensor, env: tf.Tensor | None, mask: masks.Mask, ranks: tf.Tensor | None
    ) -> Placed:
        advances = like + 1 if mask is None else tf.cast(mask, tf.int64)
        steps, cursors = scans.running_sum(take(self._cursors, env), advances)
        put(self._cursors, env, cursors)
        held = mask
        time = like.shape[0] if like.shape.rank == 2 else 1
        if time is None or time > self.length:
            held = masks.both(mask, steps >= cursors - self.length)
        at = Positions(self.lanes() if env is None else env, steps)
        return Placed(env, at, mask, held, self.rows(at), masks.select(held, self.ids(at), -1))

    def starts(self, rule: StartRule, lookback: int, user: str) -> Starts:
        needed = rule.span + lookback
        if needed > self.length:
            raise ValueError(
                f"{user} reads {needed} steps of one env, but each env's ring holds "
                f"{self.length}. Raise capacity to at least {needed * self.num_envs}."
            )
        if rule.shortest is None:
            return EvenStarts(self, rule)
        return QueuedStarts(self, rule, self.num_envs)

    def lanes(self) -> tf.Tensor:
        """Returns every env's index."""
        return tf.constant(np.arange(self.num_envs), tf.int64)

    def bounds(self) -> tuple[tf.Tensor, tf.Tensor]:
        cursors = self._cursors.value()
        return tf.maximum(cursors - self.length, self._floors), cursors

    def rows(self, at: Positions) -> tf.Tensor:
        return at.lane * self.length + at.step % self.length

    def occupants(self, rows: tf.Tensor) -> Positions:
        lane = rows // self.length
        newest = tf.gather(self._cursors.value(), lane) - 1
        return Positions(lane, newest - (newest - rows) % self.length)

    def ids(self, at: Positions) -> tf.Tensor:
        return at.step * self.num_envs + at.lane

    def locate(self, ids: tf.Tensor) -> Positions:
        return Positions(ids % self.num_envs, ids // self.num_envs)

    def touched(self, placed: Placed, before: int, beyond: int) -> tf.Tensor:
        lane, steps = placed.at
        time = 1
        if steps.shape.rank == 2:
            time = steps.shape[0] or tf.shape(steps, tf.int64)[0]
        width = time + before + beyond
        width = (
            min(width, self.length) if isinstance(width, int) else tf.minimum(width, self.length)
        )
        last = take(self._cursors, placed.env) + (beyond - 1)
        steps = last[:, None] - tf.range(width, dtype=tf.int64)
        return tf.reshape(self.rows(Positions(lane[:, None], steps)), [-1])

    def in_order(self, oldest: tf.Tensor) -> tuple[Positions, tf.Tensor]:
        cursors = self._cursors.value()
        longest = tf.maximum(tf.reduce_max(cursors - oldest), 0)
        steps = oldest[:, None] + tf.range(longest)
        return Positions(self.lanes()[:, None], steps), steps < cursors[:, None]

    def num_adds(self) -> tf.Tensor:
        return tf.reduce_sum(self._cursors)

    def clear(self) -> None:
        table.assign(self._floors, self._cursors.value())

    def check(self, saved: Saved) -> tuple[np.ndarray, np.ndarray]:
        oldest = saved.read("oldest", np.int64, [self.num_envs])
        end = saved.read("end", np.int64, [self.num_envs])
        if not np.all((oldest >= 0) & (oldest <= end)):
            raise saved.damaged("oldest", "an env's steps end before they begin")
        longest = int(np.max(end - oldest))
        if longest > self.length:
            raise ValueError(
                f"The save has {longest} steps of one env, but this buffer's rings hold "
                f"{self.length}. Raise capacity to at least {longest * self.num_envs}."
            )
        return oldest, end

    def restore(self, saved: Saved) -> None:
        oldest, end = self.check(saved)
        table.assign(self._floors, oldest)
        table.assign(self._cursors, end)
