"""Rows of steps, in columns."""

from collections.abc import Collection, Sequence

import numpy as np
import tensorflow as tf

from tf_buffers.elements import LAST
from tf_buffers.inputs.fields import Field
from tf_buffers.ops import masks
from tf_buffers.runtime import access
from tf_buffers.runtime.variables import Variables
from tf_buffers.tables.packing import Packing


class Table:
    """`size` rows, read and written by index.

    Two more rows keep shapes static and masks cheap: a masked write goes to the spare
    row, and a masked read comes from the blank one, which is padding.

    The variables must never be read whole: after sparse access, that copies them.
    """

    def __init__(self, variables: Variables, key: str, packing: Packing, size: int):
        self.packing = packing
        self._spare, self._blank = size, size + 1

        def blank(number: int) -> np.ndarray:
            return packing.pack_arrays([_padding(field) for field in packing.fields], 0)[number]

        self._columns = [
            variables.create(
                f"{key}.column.{n}", [size + 2, column.width], column.dtype, lambda n=n: blank(n)
            )
            for n, column in enumerate(packing.columns)
        ]

    def write(self, rows: tf.Tensor, columns: Sequence[tf.Tensor], mask: masks.Mask = None) -> None:
        """Writes packed `columns` at `rows`, which are distinct where `mask` is true."""
        rows = masks.select(mask, rows, self._spare)
        for variable, values in zip(self._columns, columns, strict=True):
            access.scatter(variable, rows, values)

    def gather(
        self, rows: tf.Tensor, mask: masks.Mask = None, only: Collection[int] | None = None
    ) -> list[tf.Tensor | None]:
        """Returns packed columns at `rows`: those that hold the fields `only`, or all."""
        rows = masks.select(mask, rows, self._blank)
        return [
            access.gather(variable, rows) if wanted else None
            for variable, wanted in zip(self._columns, self.packing.holding(only), strict=True)
        ]

    def read(
        self, rows: tf.Tensor, mask: masks.Mask = None, only: Collection[int] | None = None
    ) -> list[tf.Tensor | None]:
        """Returns each field at `rows`. One that is not among `only` may be None."""
        return self.packing.unpack(self.gather(rows, mask, only))


def _padding(field: Field) -> np.ndarray:
    if field.dtype == tf.string:
        return np.full(field.shape, b"", object)
    is_step_type = field.path == ("step_type",) and field.dtype.is_integer
    return np.full(field.shape, LAST if is_step_type else 0, field.numpy_dtype)
