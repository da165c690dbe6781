"""Fields that are kept compressed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf

from tf_buffers.ops import control, masks
from tf_buffers.runtime import access
from tf_buffers.runtime.variables import Variables
from tf_buffers.tables.columns import Column, ColumnSpec, Storage

# The ops take one row each. A turn of a graph loop costs more than a row does.
_ROWS_PER_TURN = 16


@gin.configurable(module="tf_buffers")
@dataclasses.dataclass(frozen=True)
class Compressed(Storage):
    """Keeps each row of a field losslessly compressed, by TensorFlow's own Snappy ops.

    The buffer's `nbytes` then gives the memory now in use. It does not compile under XLA.
    """

    def _column(self, variables: Variables, spec: ColumnSpec) -> Column:
        return _CompressedColumn(variables, spec)


class _CompressedColumn(Column):
    """A string for each row. An empty one stands for the blank row."""

    decodes = True

    def __init__(self, variables: Variables, spec: ColumnSpec):
        self._spec = spec
        self._strings = variables.create(f"{spec.key}.snappy", [spec.size + 2], tf.string, "")
        self._nbytes = variables.create(f"{spec.key}.nbytes", [], tf.int64)
        variables.varying_bytes.append(self._nbytes)

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        distinct, places = tf.unique(tf.reshape(rows, [-1]))
        strings = access.gather(self._strings, distinct)
        is_set = tf.not_equal(strings, "")
        # The blank row comes first, and then the others.
        places = tf.gather(masks.select(is_set, tf.cumsum(tf.cast(is_set, tf.int32)), 0), places)
        values = self._decode(*masks.keep(is_set, strings))
        gathered = tf.gather(values, tf.reshape(places, tf.shape(rows)))
        gathered.set_shape(rows.shape.concatenate([self._spec.width]))
        return gathered

    def scatter(self, rows: tf.Tensor, values: tf.Tensor) -> None:
        count = rows.shape.num_elements()
        rows = tf.reshape(rows, [-1])
        values = tf.reshape(values, [tf.size(rows), self._spec.width])
        if count is not None and count <= _ROWS_PER_TURN and not tf.executing_eagerly():
            strings = tf.stack([_compress(row) for row in tf.unstack(values, count)] or [[]])
            rows, strings = masks.keep(rows < self._spec.size, rows, tf.cast(strings, tf.string))
        else:
            rows, values = masks.keep(rows < self._spec.size, rows, values)
            strings = self._encode(values)
        growth = tf.strings.length(strings) - tf.strings.length(access.gather(self._strings, rows))
        access.increase(self._nbytes, tf.reduce_sum(tf.cast(growth, tf.int64)))
        # A string keeps its room when a shorter one replaces it, unless it is emptied first.
        access.scatter(self._strings, rows, tf.zeros_like(strings))
        access.scatter(self._strings, rows, strings)

    @functools.cached_property
    def _encode(self) -> Any:
        def encode(values: tf.Tensor) -> tf.Tensor:
            return _map_rows(_compress, values, tf.zeros([0], tf.string))

        return _function(encode, tf.TensorSpec([None, self._spec.width], self._spec.dtype))

    @functools.cached_property
    def _decode(self) -> Any:
        spec = self._spec

        def uncompress(string: tf.Tensor) -> tf.Tensor:
            return tf.raw_ops.UncompressElement(
                compressed=tf.io.parse_tensor(string, tf.variant),
                output_types=[spec.dtype],
                output_shapes=[[spec.width]],
            )[0]

        def decode(strings: tf.Tensor) -> tf.Tensor:
            return _map_rows(uncompress, strings, tf.constant(spec.blank()[None], spec.dtype))

        return _function(decode, tf.TensorSpec([None], tf.string))


def _function(function: Callable[[tf.Tensor], tf.Tensor], spec: tf.TensorSpec) -> Any:
    with tf.init_scope():
        return control.trace(function, spec)


def _compress(row: tf.Tensor) -> tf.Tensor:
    return tf.io.serialize_tensor(tf.raw_ops.CompressElement(components=[row]))


def _map_rows(
    function: Callable[[tf.Tensor], tf.Tensor], rows: tf.Tensor, first: tf.Tensor
) -> tf.Tensor:
    """Returns the rows of `first`, and then `function` of each of `rows`."""
    count = tf.shape(rows)[0]
    turns = (count + _ROWS_PER_TURN - 1) // _ROWS_PER_TURN

    def turn(number: tf.Tensor, results: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        indices = tf.minimum(number * _ROWS_PER_TURN + tf.range(_ROWS_PER_TURN), count - 1)
        mapped = [function(row) for row in tf.unstack(tf.gather(rows, indices), _ROWS_PER_TURN)]
        return number + 1, results.write(number + 1, tf.stack(mapped))

    shape = tf.TensorShape([None]).concatenate(first.shape[1:])
    results = tf.TensorArray(first.dtype, turns + 1, infer_shape=False, element_shape=shape)
    _, results = tf.while_loop(lambda n, _: n < turns, turn, (0, results.write(0, first)))
    return results.concat()[: tf.shape(first)[0] + count]
