"""The state of a `TrajectoryReplayBuffer`, and the ops that write to it."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_buffers import blocks, modes
from tf_buffers.elements import LAST
from tf_buffers.ops import masks
from tf_buffers.specs import Fields
from tf_buffers.storage import memory
from tf_buffers.storage.counters import Counters
from tf_buffers.storage.lock import Lock
from tf_buffers.storage.open_episodes import OpenEpisodes
from tf_buffers.storage.random import Random
from tf_buffers.storage.table import Table
from tf_buffers.storage.trajectory_log import TrajectoryLog
from tf_buffers.writers.base import Writer


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a `TrajectoryReplayBuffer` was asked to be."""

    fields: Fields
    capacity: int
    max_length: int
    num_trajectories: int | None
    num_envs: int
    writer: Writer
    include_boundary: bool
    seed: int | None

    @property
    def max_count(self) -> int:
        """The most trajectories that can be held."""
        return min(self.num_trajectories or self.capacity, self.capacity)

    @property
    def boundary_field(self) -> int | None:
        """The index of the field that marks boundaries, if there is one."""
        index = self.fields.step_type
        return None if index is None or self.fields[index].shape else index


class TrajectoryState(tf.Module):
    """Finished trajectories, and the episodes still open.

    Each method builds the ops of one atomic call.
    """

    def __init__(self, plan: Plan, lock: Lock):
        super().__init__(name="trajectories")
        self._plan = plan
        self._lock = lock
        self._policy = plan.writer._policy(plan.fields)
        fields = tuple(plan.fields)
        self.table = Table(fields, plan.capacity)
        self.log = TrajectoryLog(plan.capacity, plan.max_count, plan.max_length, self._policy)
        self.open = OpenEpisodes(fields, plan.num_envs, plan.max_length, plan.include_boundary)
        self.adds = memory.variable("adds", [], tf.int64)
        self.counters = Counters()
        self.random = Random(plan.seed)

    def add(
        self, env: tf.Tensor | None, mask: masks.Mask, *data: tf.Tensor, packed: bool, bare: bool
    ) -> tf.Tensor:
        num_envs, packing = self._plan.num_envs, self.table.packing
        leaves, columns = packing.receive_packed(data, [num_envs if env is None else None], packed)
        env, _ = blocks.check_envs(env, num_envs)
        envs = tf.range(num_envs, dtype=tf.int64) if env is None else env
        given = masks.dense(mask, envs)
        step_types = leaves[self._plan.fields.need_episodes("add", "use append_trajectory")]

        def add() -> tf.Tensor:
            finished, dropped = self.open.add(envs, given, step_types, columns)
            self.adds.assign_add(masks.count(given), read_value=False)
            self.counters.add(dropped_episodes=dropped)
            no_ids, ends = tf.zeros_like(envs) - 1, finished > 0

            def store() -> tf.Tensor:
                lengths = finished[ends]
                steps = self.open.table.gather(self.open.rows(envs[ends], lengths))
                return tf.tensor_scatter_nd_update(
                    no_ids, tf.where(ends), self._offer(steps, lengths)
                )

            ids = tf.cond(tf.reduce_any(ends), store, lambda: no_ids)
            return tf.squeeze(ids, 0) if bare else ids

        return self._lock.hold(add)

    def append(self, *data: tf.Tensor, packed: bool) -> tf.Tensor:
        plan, packing = self._plan, self.table.packing
        leaves, columns = packing.receive_packed(data, [1, None], packed)
        given = length = tf.shape(leaves[0], tf.int64)[1]
        if not plan.include_boundary and plan.boundary_field is not None:
            length -= masks.count(tf.equal(leaves[plan.boundary_field][0, -1:], LAST))
        checks = modes.require(
            (length > 0) & (length <= plan.max_length), length_rule(plan), length
        )
        length = modes.after(checks, length)

        def append() -> tf.Tensor:
            self.adds.assign_add(modes.after(checks, given), read_value=False)
            return self._offer([column[0, :length] for column in columns], length[None])[0]

        return self._lock.hold(append)

    def clear(self) -> tf.Tensor:
        def clear() -> tf.Tensor:
            size = self.log.size()
            self.log.clear()
            return size

        return self._lock.hold(clear)

    def stats(self) -> dict[str, tf.Tensor]:
        def stats() -> dict[str, tf.Tensor]:
            size = self.log.size()
            return {
                "size": size,
                "adds": self.adds.value(),
                "drawable": size,
                **self.counters.read(),
            }

        return self._lock.hold(stats)

    def _offer(self, columns: Sequence[tf.Tensor], lengths: tf.Tensor) -> tf.Tensor:
        """Stores those of some trajectories that the writer takes, and returns their ids.

        `columns` holds their packed steps, one trajectory after another.
        """
        ranks = self._ranks(columns, lengths)
        ranked = ~tf.math.is_nan(ranks)
        ids, rows = self.log.admit(lengths[ranked], ranks[ranked])
        if self._policy.rank is not None:
            self.counters.add(rejected=ids < 0, invalid=~ranked)
        ids = tf.tensor_scatter_nd_update(tf.zeros_like(lengths) - 1, tf.where(ranked), ids)
        steps = tf.where(tf.repeat(ids >= 0, lengths))[:, 0]
        self.table.write(rows, [tf.gather(column, steps) for column in columns])
        return ids

    def _ranks(self, columns: Sequence[tf.Tensor], lengths: tf.Tensor) -> tf.Tensor:
        if self._policy.rank is None:
            return tf.zeros_like(lengths, tf.float32)
        offsets = tf.range(self._plan.max_length, dtype=tf.int64)
        steps = tf.cumsum(lengths, exclusive=True)[:, None] + offsets
        blank = self.table.blank()
        columns = [tf.concat(pair, 0) for pair in zip(columns, blank, strict=True)]

        def padded(mask: tf.Tensor) -> list[tf.Tensor]:
            rows = masks.select(mask, steps, tf.reduce_sum(lengths))
            return self.table.packing.unpack([tf.gather(column, rows) for column in columns])

        mask = offsets < lengths[:, None]
        if self._plan.boundary_field is not None:
            mask &= tf.not_equal(padded(mask)[self._plan.boundary_field], LAST)
        return self._policy.rank(padded(mask), mask)


def length_rule(plan: Plan) -> str:
    """Returns the start of the error for a trajectory of the wrong length."""
    return f"A trajectory must have from 1 to max_length={plan.max_length} steps, but this has"
