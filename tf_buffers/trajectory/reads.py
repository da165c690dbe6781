"""The calls of a `TrajectoryReplayBuffer` that go by indices and lengths, not by a sampler."""

import tensorflow as tf

from tf_buffers.elements import Nest, Sample, SampleInfo
from tf_buffers.ops import checks, masks
from tf_buffers.runtime.atomic import atomic
from tf_buffers.runtime.random import Stream
from tf_buffers.tables.length_index import Runs
from tf_buffers.trajectory.state import TrajectoryState


class TrajectoryReads:
    """Each `atomic` method builds the ops of one call."""

    def __init__(self, state: TrajectoryState):
        self.runner = state.runner
        self._state = state
        self._log = state.index
        self._by_length = state.index.by_length

    @atomic
    def count(self) -> tf.Tensor:
        return self._log.count()

    @atomic
    def has_steps(self, count: int | tf.Tensor) -> tf.Tensor:
        return self._log.size() >= tf.cast(count, tf.int64)

    @atomic
    def draw_steps(self, count: int | tf.Tensor, *, length: int) -> Sample:
        weights = self._whole_runs(length)
        what = "steps" if length == 1 else f"runs of {length} steps"
        targets = self._distinct(count, self._by_length.total(weights), what)
        return self._steps(self._by_length.find(weights, targets), length)

    @atomic
    def index_steps(self, indices: tf.Tensor, *, length: int) -> Sample:
        return self._steps(self._find_steps(indices), length)

    @atomic
    def step(self, index: tf.Tensor) -> Nest:
        places, _, offsets = self._find_steps(index[None])
        return self._state.steps.read(self._log.occupants((places + offsets)[0]), None)

    @atomic
    def draw_trajectories(self, count: int | tf.Tensor, *, trim: bool) -> Sample:
        return self._trajectories(self._distinct(count, self._log.count(), "trajectories"), trim)

    @atomic
    def index_trajectories(self, indices: tf.Tensor) -> Sample:
        return self._trajectories(_below(indices, self._log.count(), "trajectories"))

    @atomic
    def all_trajectories(self) -> Sample:
        return self._trajectories(tf.range(self._log.count()))

    @atomic
    def trajectory(self, index: tf.Tensor) -> Nest:
        runs = self._log.trajectories(_below(index[None], self._log.count(), "trajectories"))
        places = runs.places[0] + tf.range(runs.lengths[0])
        return self._state.steps.read(self._log.occupants(places), None)

    @atomic
    def draw_portions(self, count: int | tf.Tensor, *, length: int, pad: bool) -> Sample:
        weights = self._portion_weights(1 if pad else length)
        total = self._by_length.total(weights)
        stream = self._stream(
            total > 0,
            f"No trajectory has the {1 if pad else length} steps that a portion needs. Add "
            "more, shorten the portion or set pad=True. The longest has:",
            self._by_length.longest(),
        )
        runs = self._by_length.find(weights, stream.integers([count], total))
        offsets = stream.fork(1).integers([count], tf.int64.max) % _starts(runs, length)
        return self._portions(runs._replace(offsets=offsets), length, total)

    @atomic
    def index_portions(self, indices: tf.Tensor, *, length: int) -> Sample:
        runs = self._find_steps(indices)
        checks.require(
            tf.reduce_all(runs.lengths >= length),
            f"A portion needs {length} steps. Use sample_indices, which pads. The "
            "trajectories of these indices have:",
            runs.lengths,
        )
        offsets = tf.minimum(runs.offsets, _starts(runs, length) - 1)
        total = self._by_length.total(self._portion_weights(length))
        return self._portions(runs._replace(offsets=offsets), length, total)

    def _whole_runs(self, length: int) -> tf.Tensor:
        """Returns how many whole runs of `length` steps a trajectory of each length has."""
        return tf.maximum(self._by_length.lengths() - (length - 1), 0)

    def _portion_weights(self, shortest: int) -> tf.Tensor:
        lengths = self._by_length.lengths()
        return masks.select(lengths >= shortest, lengths, 0)

    def _steps(self, runs: Runs, length: int) -> Sample:
        chance = 1 / tf.cast(self._by_length.total(self._whole_runs(length)), tf.float32)
        chances = masks.select(runs.offsets + length <= runs.lengths, chance, 0)
        if length > 1:
            return self._sample(runs, *self._state.read_runs(runs, length), chances)
        data = self._state.steps.read(self._log.occupants(runs.places + runs.offsets), None)
        return self._sample(runs, data, masks.dense(None, chances), chances)

    def _trajectories(self, indices: tf.Tensor, trim: bool = False) -> Sample:
        runs = self._log.trajectories(indices)
        chances = tf.ones_like(indices, tf.float32) / tf.cast(self._log.count(), tf.float32)
        length = tf.reduce_max(runs.lengths) if trim else self._state.config.max_length
        return self._sample(runs, *self._state.read_runs(runs, length), chances)

    def _portions(self, runs: Runs, length: int, total: tf.Tensor) -> Sample:
        chances = runs.lengths / total / tf.cast(_starts(runs, length), tf.float64)
        return self._sample(
            runs, *self._state.read_runs(runs, length), tf.cast(chances, tf.float32)
        )

    def _sample(self, runs: Runs, data: Nest, mask: tf.Tensor, chances: tf.Tensor) -> Sample:
        ids = self._log.ids(self._log.occupants(runs.places)) + runs.offsets
        return Sample(data, SampleInfo(ids, chances, tf.ones_like(chances), mask))

    def _find_steps(self, indices: tf.Tensor) -> Runs:
        return self._log.steps(_below(indices, self._log.size(), "steps"))

    def _distinct(self, count: int | tf.Tensor, held: tf.Tensor, what: str) -> tf.Tensor:
        """Returns `count` different indices below `held`, or raises that there are too few."""
        stream = self._stream(
            tf.cast(count, tf.int64) <= held,
            f"There are too few {what} to draw without replacement. Add more, or ask for "
            "fewer. Asked for, and held:",
            tf.convert_to_tensor(count),
            held,
        )
        return stream.distinct(count, held)

    def _stream(self, can_draw: tf.Tensor, *message: str | tf.Tensor) -> Stream:
        with tf.control_dependencies(checks.require(can_draw, *message, *self._state.dropped())):
            return self._state.random.split()


def _starts(runs: Runs, length: int) -> tf.Tensor:
    """Returns how many starts a portion has in each trajectory; a short one has one."""
    return tf.maximum(runs.lengths - length, 0) + 1


def _below(indices: tf.Tensor, held: tf.Tensor, what: str) -> tf.Tensor:
    bad = (indices < 0) | (indices >= held)
    message = (
        f"An index, unlike an id, must be from 0 up to the number of {what} held. Bad indices, "
        "and held:"
    )
    return checks.after(checks.require(~tf.reduce_any(bad), message, indices[bad], held), indices)
