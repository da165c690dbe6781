"""The ops that read from a `TrajectoryReplayBuffer`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_buffers import modes
from tf_buffers.buffers.base import static
from tf_buffers.buffers.trajectory_state import Plan, TrajectoryState
from tf_buffers.elements import Nest, Sample, SampleInfo
from tf_buffers.ops import masks
from tf_buffers.storage.length_index import Found
from tf_buffers.storage.lock import Lock
from tf_buffers.storage.random import Stream


class TrajectoryReads:
    """Each method builds the ops of one read, for `locked` to make atomic."""

    def __init__(self, plan: Plan, state: TrajectoryState, lock: Lock):
        self._plan = plan
        self._lock = lock
        self._table = state.table
        self._random = state.random
        self._log = state.log
        self._by_length = state.log.by_length

    def locked(self, *inputs: tf.Tensor, read: str, **options: Any) -> Any:
        """Returns the result of the method named `read`, run under the lock."""
        method: Callable[..., Any] = getattr(self, read)
        return self._lock.hold(lambda: method(*inputs, **options))

    def size(self) -> tf.Tensor:
        return self._log.size()

    def count(self) -> tf.Tensor:
        return self._log.count()

    def can_sample(self, batch_size: tf.Tensor) -> tf.Tensor:
        return self._log.size() >= tf.cast(batch_size, tf.int64)

    def draw_steps(self, count: tf.Tensor, *, length: int) -> Sample:
        runs = self._runs(length)
        what = "steps" if length == 1 else f"runs of {length} steps"
        found = self._by_length.find(runs, self._distinct(count, self._by_length.total(runs), what))
        return self._steps(found, length)

    def index_steps(self, indices: tf.Tensor, *, length: int) -> Sample:
        return self._steps(self._find_steps(indices), length)

    def step(self, index: tf.Tensor) -> Nest:
        rows, _ = self._log.runs(self._find_steps(index[None]), 1)
        return self._plan.fields.pack(self._table.read(rows[0, 0]))

    def draw_trajectories(self, count: tf.Tensor) -> Sample:
        indices = self._distinct(count, self._log.count(), "trajectories")
        return self._trajectories(self._log.trajectories(indices))

    def index_trajectories(self, indices: tf.Tensor) -> Sample:
        return self._trajectories(self._find_trajectories(indices))

    def all_trajectories(self) -> Sample:
        return self._trajectories(self._log.trajectories(tf.range(self._log.count())))

    def trajectory(self, index: tf.Tensor) -> Nest:
        found = self._find_trajectories(index[None])
        rows, _ = self._log.runs(found, found.lengths[0])
        return self._plan.fields.pack(self._table.read(rows[0]))

    def draw_portions(self, count: tf.Tensor, *, length: int, pad: bool) -> Sample:
        weights = self._portion_weights(1 if pad else length)
        total, shape = self._by_length.total(weights), [static(count)]
        stream = self._stream(
            total > 0,
            f"No trajectory has the {1 if pad else length} steps that a portion needs. Add "
            "more, shorten the portion or set pad=True. The longest has:",
            self._by_length.longest(),
        )
        found = self._by_length.find(weights, stream.integers(shape, total))
        offsets = stream.fork(1).integers(shape, tf.int64.max) % _starts(found, length)
        return self._portions(found._replace(offsets=offsets), length, total)

    def index_portions(self, indices: tf.Tensor, *, length: int) -> Sample:
        found = self._find_steps(indices)
        checks = modes.require(
            tf.reduce_all(found.lengths >= length),
            f"A portion needs {length} steps. Use sample_indices, which pads. The "
            "trajectories of these indices have:",
            found.lengths,
        )
        offsets = modes.after(checks, tf.minimum(found.offsets, _starts(found, length) - 1))
        total = self._by_length.total(self._portion_weights(length))
        return self._portions(found._replace(offsets=offsets), length, total)

    def _runs(self, length: int) -> tf.Tensor:
        """Returns how many whole runs of `length` steps a trajectory of each length has."""
        return tf.maximum(self._by_length.lengths() - (length - 1), 0)

    def _portion_weights(self, shortest: int) -> tf.Tensor:
        lengths = self._by_length.lengths()
        return masks.select(lengths >= shortest, lengths, 0)

    def _steps(self, found: Found, length: int) -> Sample:
        chance = 1 / tf.cast(self._by_length.total(self._runs(length)), tf.float32)
        is_whole = found.offsets + length <= found.lengths
        rows, mask = self._log.runs(found, length)
        if length == 1:
            rows, mask = rows[:, 0], mask[:, 0]
        return self._sample(found, rows, mask, masks.select(is_whole, chance, 0))

    def _trajectories(self, found: Found) -> Sample:
        chances = tf.ones_like(found.places, tf.float32) / tf.cast(self._log.count(), tf.float32)
        return self._sample(found, *self._log.runs(found, self._plan.max_length), chances)

    def _portions(self, found: Found, length: int, total: tf.Tensor) -> Sample:
        chances = tf.cast(
            found.lengths / total / tf.cast(_starts(found, length), tf.float64), tf.float32
        )
        return self._sample(found, *self._log.runs(found, length), chances)

    def _sample(self, found: Found, rows: tf.Tensor, mask: tf.Tensor, chances: tf.Tensor) -> Sample:
        data = self._plan.fields.pack(self._table.read(rows, mask))
        return Sample(data, SampleInfo(self._log.ids(found), chances, tf.ones_like(chances), mask))

    def _find_steps(self, indices: tf.Tensor) -> Found:
        return self._log.steps(_below(indices, self._log.size(), "steps"))

    def _find_trajectories(self, indices: tf.Tensor) -> Found:
        return self._log.trajectories(_below(indices, self._log.count(), "trajectories"))

    def _distinct(self, count: tf.Tensor, held: tf.Tensor, what: str) -> tf.Tensor:
        """Returns `count` different indices below `held`, or raises that there are too few."""
        stream = self._stream(
            tf.cast(count, tf.int64) <= held,
            f"There are too few {what} to draw without replacement. Add more, or ask for "
            "fewer. Asked for, and held:",
            count,
            held,
        )
        return stream.distinct(static(count), held)

    def _stream(self, can_draw: tf.Tensor, *message: str | tf.Tensor) -> Stream:
        with tf.control_dependencies(modes.require(can_draw, *message)):
            return self._random.split()


def _starts(found: Found, length: int) -> tf.Tensor:
    """Returns how many starts a portion has in each trajectory; a short one has one."""
    return tf.maximum(found.lengths - length, 0) + 1


def _below(indices: tf.Tensor, held: tf.Tensor, what: str) -> tf.Tensor:
    bad = (indices < 0) | (indices >= held)
    message = f"An index must be from 0 up to the number of {what} held. Bad indices, and held:"
    return modes.after(modes.require(~tf.reduce_any(bad), message, indices[bad], held), indices)
