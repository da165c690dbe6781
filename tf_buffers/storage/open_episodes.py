"""The episodes that envs are still playing."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_buffers.elements import FIRST, LAST
from tf_buffers.ops import masks, windows
from tf_buffers.specs import Field
from tf_buffers.storage import memory
from tf_buffers.storage.slots import put, take
from tf_buffers.storage.table import Table

OUTGROWN = -1
"""The length of an episode that was dropped for being too long, and has yet to end."""


class Outcome(NamedTuple):
    """For each env: the length of the episode it finished, or 0; whether it dropped one."""

    finished: tf.Tensor
    dropped: tf.Tensor


class OpenEpisodes(tf.Module):
    """Room for one episode of `max_length` steps for each env.

    Attributes:
        table: env e's steps are in the rows from `e * max_length` on.
        lengths: the steps that each env has so far, or `OUTGROWN`.
    """

    def __init__(
        self, fields: Sequence[Field], num_envs: int, max_length: int, keeps_boundary: bool
    ):
        super().__init__(name="open_episodes")
        self._max_length = max_length
        self._keeps_boundary = keeps_boundary
        self.table = Table(fields, num_envs * max_length)
        self.lengths = memory.variable("lengths", [num_envs], tf.int64)

    def add(
        self, env: tf.Tensor, mask: tf.Tensor, step_types: tf.Tensor, columns: Sequence[tf.Tensor]
    ) -> Outcome:
        """Adds a packed step for each of `env`. A finished episode stays until the next."""
        begins, ends = mask & tf.equal(step_types, FIRST), mask & tf.equal(step_types, LAST)
        lengths = take(self.lengths, env)
        abandons = begins & (lengths > 0)
        lengths = masks.select(~begins, lengths, 0)

        wanted = mask if self._keeps_boundary else mask & ~ends
        outgrows = wanted & tf.equal(lengths, self._max_length)
        lengths = masks.select(~outgrows, lengths, OUTGROWN)
        stores = wanted & tf.not_equal(lengths, OUTGROWN)
        self.table.write(env * self._max_length + lengths, columns, stores)
        lengths += tf.cast(stores, tf.int64)

        put(self.lengths, env, masks.select(~ends, lengths, 0))
        return Outcome(masks.select(ends, tf.maximum(lengths, 0), 0), abandons | outgrows)

    def rows(self, env: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Returns the rows of the first `lengths` steps of each of `env`, in turn."""
        return windows.ranges(env * self._max_length, lengths)
