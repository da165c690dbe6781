"""Stored steps, as readers see them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_buffers.elements import Nest
from tf_buffers.inputs.fields import Field, Fields
from tf_buffers.ops import masks
from tf_buffers.runtime.variables import Variables
from tf_buffers.tables.columns import Storage
from tf_buffers.tables.index import Positions
from tf_buffers.tables.packing import Packing
from tf_buffers.tables.table import Table


class Steps:
    """A table that is addressed by position, and gives back the spec's own nest.

    A subclass may store less than it is given, and rebuild the rest from up to
    `lookback` earlier steps.

    Attributes:
        fields: what is added and read.
        rows: turns positions into rows of the table.
    """

    lookback = 0

    def __init__(
        self,
        variables: Variables,
        fields: Fields,
        size: int,
        rows: Callable[[Positions], tf.Tensor],
        storage: Mapping[int, Storage],
        stored: Sequence[Field] | None = None,
    ):
        self.fields = fields
        self.rows = rows
        self.table = Table(
            variables, "table", Packing(stored or fields, apart=storage), size, storage
        )

    def encode(
        self, leaves: list[tf.Tensor], outer_rank: int, mask: masks.Mask
    ) -> tuple[list[tf.Tensor], masks.Mask]:
        """Returns the leaves to store, and under XLA which steps can be stored."""
        return leaves, None

    def check_continues(
        self, envs: tf.Tensor | None, leaves: list[tf.Tensor], mask: masks.Mask, timed: bool
    ) -> list[tf.Operation]:
        """Returns the ops that raise if new steps cannot be rebuilt from those before them."""
        return []

    def is_terminal(self, leaves: Sequence[tf.Tensor], outer_rank: int) -> tf.Tensor:
        """Returns which steps have no discount but 0."""
        terminal = None
        for index in self.fields.under("discount"):
            is_zero = tf.equal(leaves[index], 0)
            if inner_axes := list(range(outer_rank, is_zero.shape.rank)):
                is_zero = tf.reduce_all(is_zero, inner_axes)
            terminal = masks.both(terminal, is_zero)
        return terminal

    def first_readable(self, oldest: tf.Tensor) -> tf.Tensor:
        """Returns each env's first step that can be read, given its `oldest` held."""
        return oldest

    def first_needed(self, at: Positions, end: tf.Tensor | None) -> tf.Tensor:
        """Returns the first steps that reading `at` needs. With `end`, that may be yet to come."""
        return at.step

    def read(self, at: Positions, mask: masks.Mask, *names: Any) -> Nest:
        """Returns the steps `at`, and padding where `mask` is false.

        If `names` are given, fields under other names may be None.
        """
        return self.fields.pack(self.leaves(at, mask, self._indices(names)))

    def pick(
        self, window: Nest, at: Positions, offsets: int | tf.Tensor, mask: masks.Mask, *names: Any
    ) -> Nest:
        """Is `read` of the steps `offsets` after `at`, whose windows were read already.

        Fields that came with a window, by sharing a column, are taken from it.
        """
        known, wanted = self.fields.flatten(window), self._indices(names)
        missing = [index for index in wanted if known[index] is None]
        leaves = self.leaves(at.shifted(offsets), mask, missing)
        for index in set(wanted) - set(missing):
            if isinstance(offsets, int):
                leaves[index] = known[index][:, offsets]
            else:
                leaves[index] = tf.gather(known[index], offsets, batch_dims=1)
        return self.fields.pack(leaves)

    def pick_ends(
        self, window: Nest, at: Positions, offsets: tf.Tensor, mask: masks.Mask, name: str
    ) -> tuple[Nest, Nest]:
        """Is `pick` of the steps `at`, and of the fields under `name` at `offsets` after them."""
        if not self.table.decodes:
            return self.pick(window, at, 0, mask), self.pick(window, at, offsets, mask, name)
        # One read for both, since their stacks share frames.
        wanted, known = self.fields.under(name), self.fields.flatten(window)
        both = self.leaves(at.shifted(tf.stack([tf.zeros_like(offsets), offsets])), mask, wanted)
        last = list(known)
        for index in wanted:
            first, last[index] = tf.unstack(both[index], 2)
            known[index] = tf.expand_dims(first, 1)
        return self.pick(self.fields.pack(known), at, 0, mask), self.fields.pack(last)

    def _indices(self, names: Sequence[Any]) -> Sequence[int]:
        if not names:
            return range(len(self.fields))
        return [index for name in names for index in self.fields.under(name)]

    def leaves(
        self, at: Positions, mask: masks.Mask, only: Collection[int]
    ) -> list[tf.Tensor | None]:
        """Is `read` as a flat list, in which a field that is not among `only` may be None."""
        return self.table.read(self.rows(at), mask, only)
