"""Stored steps, as readers see them."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from tf_buffers.elements import Nest
from tf_buffers.ops import masks
from tf_buffers.specs import Field, Fields
from tf_buffers.storage.slots import Positions, Slots
from tf_buffers.storage.table import Table


class Steps(tf.Module):
    """A table that is addressed by position, and gives back the spec's own nest.

    A subclass may store less than it is given, and rebuild the rest from up to
    `lookback` earlier steps.

    Attributes:
        fields: what is added and read.
        stored: what the table holds; one for each of `fields`.
    """

    lookback = 0

    def __init__(self, fields: Fields, slots: Slots, stored: Sequence[Field] | None = None):
        super().__init__(name="steps")
        self.fields = fields
        self.stored = tuple(fields if stored is None else stored)
        self.slots = slots
        self.table = Table(self.stored, slots.capacity)

    def encode(
        self, leaves: list[tf.Tensor], outer_rank: int, mask: masks.Mask
    ) -> tuple[list[tf.Tensor], masks.Mask]:
        """Returns the leaves to store, and under XLA which steps can be stored."""
        return leaves, None

    def first_readable(self, oldest: tf.Tensor) -> tf.Tensor:
        """Returns each lane's first step that can be read, given its `oldest` held."""
        return oldest

    def read(self, at: Positions, mask: masks.Mask, *names: str) -> Nest:
        """Returns the steps `at`, and padding where `mask` is false.

        If `names` are given, fields under other names may be None.
        """
        return self.fields.pack(self._leaves(at, mask, self._indices(names)))

    def pick(
        self, window: Nest, at: Positions, offsets: int | tf.Tensor, mask: masks.Mask, *names: str
    ) -> Nest:
        """Is `read` of the steps `offsets` after `at`, whose windows were read already.

        Fields that came with a window, by sharing a column, are taken from it.
        """
        known, wanted = self.fields.flatten(window), self._indices(names)
        missing = [index for index in wanted if known[index] is None]
        leaves = self._leaves(Positions(at.lane, at.step + offsets), mask, missing)
        for index in set(wanted) - set(missing):
            leaves[index] = tf.gather(
                known[index], offsets, axis=1, batch_dims=int(tf.is_tensor(offsets))
            )
        return self.fields.pack(leaves)

    def _indices(self, names: Sequence[str]) -> Sequence[int]:
        if not names:
            return range(len(self.fields))
        return [index for name in names for index in self.fields.under(name)]

    def _leaves(
        self, at: Positions, mask: masks.Mask, only: Collection[int]
    ) -> list[tf.Tensor | None]:
        return self.table.read(self.slots.rows(at), mask, only)
