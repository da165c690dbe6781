"""The state of a `TrajectoryReplayBuffer`, and the ops that write to it."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_buffers.elements import LAST, Nest
from tf_buffers.engine import Engine
from tf_buffers.inputs import new_steps
from tf_buffers.ops import checks, control, masks, windows
from tf_buffers.runtime import access
from tf_buffers.runtime.atomic import Runner, traced
from tf_buffers.runtime.saved_state import SavedPerItem
from tf_buffers.runtime.variables import Variables
from tf_buffers.samplers.uniform import UniformSampler
from tf_buffers.tables.index import Positions
from tf_buffers.tables.items import Arrivals, Items
from tf_buffers.tables.length_index import Runs
from tf_buffers.tables.open_episodes import OpenEpisodes, Progress
from tf_buffers.tables.steps import Steps
from tf_buffers.tables.trajectory_log import Entries, TrajectoryLog
from tf_buffers.trajectory.config import TrajectoryConfig


class TrajectoryState(Engine):
    """Finished trajectories, and the episodes still open."""

    index: TrajectoryLog

    def __init__(self, variables: Variables, runner: Runner, config: TrajectoryConfig):
        super().__init__(variables, runner, config.seed)
        self.config = config
        self._rank = config.writer._ranker(config.fields, of_trajectories=True)
        log = self.index = TrajectoryLog(
            variables, config.capacity, config.max_count, config.max_length, bool(self._rank)
        )
        self.steps = Steps(variables, config.fields, config.capacity, log.table_rows)
        self.packing = self.steps.table.packing
        self.open = OpenEpisodes(
            variables, self.packing, config.num_envs, config.max_length, config.include_boundary
        )
        self._adds = variables.create("trajectories.adds", [], tf.int64, saved_as="adds")
        variables.saved.append(
            SavedPerItem(
                {"lengths": tf.int64, "ranks": tf.float32, "first_ids": tf.int64},
                lambda at: log.entries(at.step),
                lambda _, *entries: log.insert(Entries(*entries)),
            )
        )
        sampler = config.sampler or UniformSampler()
        self.sampler = sampler._build(variables, Items(log, log.drawable))

    @traced
    def add(
        self,
        envs: tf.Tensor | None,
        mask: masks.Mask,
        *data: tf.Tensor,
        packed: bool,
        env_omitted: bool,
    ) -> tf.Tensor:
        num_envs = self.config.num_envs
        outer = [num_envs if envs is None else None]
        leaves, columns = self.packing.receive_packed(data, outer, packed)
        envs, _ = new_steps.check_envs(envs, num_envs)
        envs = tf.range(num_envs, dtype=tf.int64) if envs is None else envs
        step_types = leaves[self.config.fields.need_episodes("add", "use append_trajectory")]
        ids = self.runner.locked(lambda: self._add(envs, mask, step_types, columns))
        return tf.squeeze(ids, 0) if env_omitted else ids

    @traced
    def append(self, *data: tf.Tensor, packed: bool) -> tf.Tensor:
        config = self.config
        leaves, columns = self.packing.receive_packed(data, [1, None], packed)
        given = length = tf.shape(leaves[0], tf.int64)[1]
        if not config.include_boundary and config.boundary_field is not None:
            length -= masks.count(tf.equal(leaves[config.boundary_field][0, -1:], LAST))
        fits = (length > 0) & (length <= config.max_length)
        length = checks.after(checks.require(fits, config.length_rule, length), length)

        def append() -> tf.Tensor:
            ids = self._offer([column[0, :length] for column in columns], length[None])
            access.increase(self._adds, checks.after([ids], given))
            return ids[0]

        return self.runner.locked(append)

    def read_runs(self, runs: Runs, length: int | tf.Tensor) -> tuple[Nest, tf.Tensor]:
        """Returns the `[n, length]` steps from each offset on, and which are not padding."""
        offsets = runs.offsets[:, None] + tf.range(length, dtype=tf.int64)
        mask = offsets < runs.lengths[:, None]
        return self.steps.read(self.index.occupants(runs.places).spread(offsets), mask), mask

    def steps_held(self) -> tf.Tensor:
        return self.index.size()

    def shortage(self) -> list[str | tf.Tensor]:
        return ["There is nothing to draw. Trajectories held:", self.index.count(), *self.dropped()]

    def dropped(self) -> list[str | tf.Tensor]:
        """Returns the end of a message that something is missing."""
        return [
            "Episodes dropped unfinished, and the max_length that the longest would need (a "
            "stored boundary counts):",
            self.counters.read()["dropped_episodes"],
            self.open.needed_length(),
        ]

    def _expand(
        self, at: Positions, valid: masks.Mask, trim: bool = False, **_: Any
    ) -> tuple[Nest, tf.Tensor]:
        runs = self.index.whole(self.index.rows(at))
        runs = runs._replace(lengths=masks.select(valid, runs.lengths, 0))
        longest = tf.maximum(tf.reduce_max(runs.lengths), 0) if trim else self.config.max_length
        return self.read_runs(runs, longest)

    def _holds(self, at: Positions) -> tf.Tensor:
        return self.index.drawable().contains(at)

    def _counts(self) -> dict[str, tf.Tensor]:
        return {"adds": self._adds.value(), "drawable": self.index.size()}

    def _forget(self) -> None:
        self.index.clear()

    def _add(
        self, envs: tf.Tensor, mask: masks.Mask, step_types: tf.Tensor, columns: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        progress = self.open.progress(envs, mask, step_types)
        no_ids = tf.zeros_like(envs) - 1
        ids = control.branch(
            tf.reduce_any(progress.finished > 0),
            lambda: self._store_finished(envs, progress, columns, no_ids),
            lambda _: no_ids,
        )
        # A rank_key may raise, and then nothing must have changed.
        with tf.control_dependencies([ids]):
            self.open.advance(envs, progress, columns)
            given = tf.size(envs, tf.int64) if mask is None else masks.count(mask)
            access.increase(self._adds, given)
            self.counters.add(dropped_episodes=progress.dropped)
        return ids

    def _store_finished(
        self, envs: tf.Tensor, progress: Progress, columns: Sequence[tf.Tensor], no_ids: tf.Tensor
    ) -> tf.Tensor:
        ends = progress.finished > 0
        # This writes past the end of open episodes, so it changes nothing yet.
        self.open.table.write(progress.rows, columns, ends & progress.stored)
        ending = tf.where(ends)
        envs, lengths = (tf.gather_nd(vector, ending) for vector in (envs, progress.finished))
        steps = self.open.table.gather(self.open.rows(envs, lengths))
        return tf.tensor_scatter_nd_update(no_ids, ending, self._offer(steps, lengths))

    def _offer(self, columns: Sequence[tf.Tensor], lengths: tf.Tensor) -> tf.Tensor:
        """Stores those of some trajectories that the writer takes, and returns their ids.

        `columns` holds their packed steps, one trajectory after another.
        """
        if self._rank is None:
            ranks = tf.zeros_like(lengths, tf.float32)
            ids, places, rows, evicted = self.index.admit(lengths, ranks, self.sampler.move)
        else:
            ranks = self._ranks(columns, lengths)
            ranked = ~tf.math.is_nan(ranks)
            offered, ranks = masks.keep(ranked, lengths, ranks)
            ids, places, rows, evicted = self.index.admit(offered, ranks, self.sampler.move)
            self.counters.add(rejected=ids < 0, invalid=~ranked)
            ids = tf.tensor_scatter_nd_update(tf.zeros_like(lengths) - 1, tf.where(ranked), ids)
        steps = windows.ranges(
            tf.cumsum(lengths, exclusive=True), masks.select(ids >= 0, lengths, 0)
        )
        self.steps.table.write(rows, [tf.gather(column, steps) for column in columns])
        self.sampler.record(
            Arrivals(places, None, None, None, lambda visit: visit(tf.concat([places, evicted], 0)))
        )
        return ids

    def _ranks(self, columns: Sequence[tf.Tensor], lengths: tf.Tensor) -> tf.Tensor:
        assert self._rank is not None
        offsets = tf.range(self.config.max_length, dtype=tf.int64)
        steps = tf.cumsum(lengths, exclusive=True)[:, None] + offsets
        blank = self.open.table.gather(tf.zeros([1], tf.int64), tf.constant(False))
        columns = [tf.concat(pair, 0) for pair in zip(columns, blank, strict=True)]

        def padded(mask: tf.Tensor) -> list[tf.Tensor]:
            rows = masks.select(mask, steps, tf.reduce_sum(lengths))
            return self.packing.unpack([tf.gather(column, rows) for column in columns])

        mask = offsets < lengths[:, None]
        if self.config.boundary_field is not None:
            mask &= tf.not_equal(padded(mask)[self.config.boundary_field], LAST)
        return self._rank(padded(mask), mask)
