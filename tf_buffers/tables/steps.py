"""Stored steps, as readers see them."""

from collections.abc import Callable, Collection, Sequence

import tensorflow as tf

from tf_buffers.elements import Nest
from tf_buffers.inputs.fields import Field, Fields
from tf_buffers.ops import masks
from tf_buffers.runtime.variables import Variables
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
        stored: Sequence[Field] | None = None,
    ):
        self.fields = fields
        self.rows = rows
        self.table = Table(variables, "table", Packing(stored or fields), size)

    def encode(
        self, leaves: list[tf.Tensor], outer_rank: int, mask: masks.Mask
    ) -> tuple[list[tf.Tensor], masks.Mask]:
        """Returns the leaves to store, and under XLA which steps can be stored."""
        return leaves, None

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

    def read(self, at: Positions, mask: masks.Mask, *names: str) -> Nest:
        """Returns the steps `at`, and padding where `mask` is false.

        If `names` are given, fields under other names may be None.
        """
        return self.fields.pack(self.leaves(at, mask, self._indices(names)))

    def pick(
        self, window: Nest, at: Positions, offsets: int | tf.Tensor, mask: masks.Mask, *names: str
    ) -> Nest:
        """Is `read` of the steps `offsets` after `at`, whose windows were read already.

        Fields that came with a window, by sharing a column, are taken from it.
        """
        known, wanted = self.fields.flatten(window), self._indices(names)
        missing = [index for index in wanted if known[index] is None]
        leaves = self.leaves(at.shifted(offsets), mask, missing)
        for index in set(wanted) - set(missing):
            leaves[index] = tf.gather(
                known[index], offsets, axis=1, batch_dims=int(tf.is_tensor(offsets))
            )
        return self.fields.pack(leaves)

    def _indices(self, names: Sequence[str]) -> Sequence[int]:
        if not names:
            return range(len(self.fields))
        return [index for name in names for index in self.fields.under(name)]

    def leaves(
        self, at: Positions, mask: masks.Mask, only: Collection[int]
    ) -> list[tf.Tensor | None]:
        """Is `read` as a flat list, in which a field that is not among `only` may be None."""
        return self.table.read(self.rows(at), mask, only)
