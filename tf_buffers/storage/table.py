"""Rows of steps in variables."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers import modes
from tf_buffers.elements import LAST
from tf_buffers.ops import masks
from tf_buffers.specs import Field
from tf_buffers.storage import memory
from tf_buffers.storage.packing import Packing

_FILL_ELEMENTS = 2**18


class Table(tf.Module):
    """`size` rows, read and written by index.

    Two more rows keep shapes static and masks cheap: a masked write goes to the spare
    row, and a masked read comes from the blank one, which is padding.

    The variables must never be read whole: after sparse access, that copies them.
    """

    def __init__(self, fields: Sequence[Field], size: int):
        super().__init__(name="table")
        self.packing = Packing(fields)
        self._spare, self._blank = size, size + 1
        blank = self.packing.pack_arrays([_padding(field) for field in fields], 0)
        self._columns = [
            memory.variable("column", [size + 2, len(row)], column.dtype, row)
            for column, row in zip(self.packing.columns, blank, strict=True)
        ]

    def write(self, rows: tf.Tensor, columns: Sequence[tf.Tensor], mask: masks.Mask = None) -> None:
        """Writes packed `columns` at `rows`, which are distinct where `mask` is true."""
        rows = masks.select(mask, rows, self._spare)
        for variable, values in zip(self._columns, columns, strict=True):
            scatter(variable, rows, values)

    def write_arrays(self, rows: tf.Tensor, leaves: Sequence[np.ndarray]) -> None:
        """Writes the `[n, ...]` NumPy values of each field at `[n]` rows."""
        packed = zip(self.packing.pack_arrays(leaves, 1), self.packing.columns, strict=True)
        self.write(rows, [tf.constant(array, column.dtype) for array, column in packed])

    def gather(
        self, rows: tf.Tensor, mask: masks.Mask = None, only: Collection[int] | None = None
    ) -> list[tf.Tensor | None]:
        """Returns packed columns at `rows`: those that hold the fields `only`, or all."""
        rows = masks.select(mask, rows, self._blank)
        return [
            gather(variable, rows) if wanted else None
            for variable, wanted in zip(self._columns, self.packing.holding(only), strict=True)
        ]

    def blank(self) -> list[tf.Tensor]:
        """Returns the packed columns of one row of padding."""
        return self.gather(tf.constant([self._blank], tf.int64))

    def read(
        self, rows: tf.Tensor, mask: masks.Mask = None, only: Collection[int] | None = None
    ) -> list[tf.Tensor | None]:
        """Returns each field at `rows`. One that is not among `only` may be None."""
        return self.packing.unpack(self.gather(rows, mask, only))


def gather(variable: tf.Variable, indices: tf.Tensor) -> tf.Tensor:
    """Returns `variable[indices]`."""
    if not modes.in_xla():
        return variable.sparse_read(indices)
    # XLA copies a whole variable unless each read is sure to finish before the next write.
    # Writing some of the rows back makes that so. It takes two, because XLA turns the
    # gather or scatter of one row into a slice, which it moves into other ops.
    flat = tf.reshape(indices, [-1])
    count = flat.shape[0]
    flat = tf.tile(flat, [2]) if count == 1 else flat
    rows = variable.sparse_read(flat)
    scatter(variable, flat[:2], rows[:2])
    rows = tf.reshape(rows[:count], tf.concat([tf.shape(indices), variable.shape[1:]], 0))
    rows.set_shape(indices.shape + variable.shape[1:])
    return rows


def scatter(variable: tf.Variable, indices: tf.Tensor, values: tf.Tensor) -> None:
    """Sets `variable[indices]`. Of different values for one index, any may win."""
    # The raw op, because the variable's own methods also read it whole in a graph.
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=indices, updates=values)


def assign(variable: tf.Variable, value: tf.Tensor) -> None:
    """Sets all of `variable`, without reading it back."""
    variable.assign(value, read_value=False)


def fill(variable: tf.Variable, value: Any) -> None:
    """Sets all of `variable` to one `value` in place. `assign` would need its memory twice more."""
    value = tf.convert_to_tensor(value, variable.dtype)
    fill_with(variable, lambda rows: tf.fill(rows.shape + variable.shape[1:], value))


def fill_with(variable: tf.Variable, values: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Sets all of `variable` in place, a chunk of `rows` at a time, to `values(rows)`."""
    size = variable.shape[0]
    chunk = min(size, max(1, _FILL_ELEMENTS // variable.shape[1:].num_elements()))

    def fill_chunk(first: tf.Tensor) -> list[tf.Tensor]:
        # The last chunk overlaps the one before, which keeps shapes static.
        rows = tf.minimum(first, size - chunk) + tf.range(chunk, dtype=tf.int64)
        scatter(variable, rows, values(rows))
        return [first + chunk]

    zero = tf.constant(0, tf.int64)
    if chunk == size:
        fill_chunk(zero)
    else:
        tf.while_loop(lambda first: first < size, fill_chunk, [zero], parallel_iterations=1)


def _padding(field: Field) -> np.ndarray:
    if field.dtype == tf.string:
        return np.full(field.shape, b"", object)
    is_step_type = field.path == ("step_type",) and field.dtype.is_integer
    return np.full(field.shape, LAST if is_step_type else 0, field.numpy_dtype)
