"""Offline data: fills a buffer from flat arrays, as D4RL lays them out."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers.elements import Nest
from tf_buffers.inputs import conversion
from tf_buffers.inputs.fields import Field, Fields
from tf_buffers.integrations import loading

__all__ = ["load"]

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations")


def load(
    arrays: Mapping[str, Any],
    buffer: loading.Buffer | None = None,
    *,
    map_fn: loading.MapFn | None = None,
) -> loading.Buffer:
    """Streams the episodes in flat `arrays` into a buffer as `Step`s, and returns the buffer.

    >>> arrays = {"observations": [0, 1], "actions": [1, 0], "rewards": [0, 5], "terminals": [0, 1]}
    >>> load(arrays).get_trajectory(0).discount.numpy().tolist()
    [1.0, 0.0, 1.0]

    An episode ends at a terminal, which gives discount 0, at a timeout, where the data
    stops, and where a next observation is not the following row's observation. Its boundary
    comes from `next_observations`. Without them a terminal episode repeats its last
    observation, and the last row of any other becomes the boundary.

    Args:
        arrays: a dict, an `.npz` or an open HDF5 file with `observations`, `actions`,
            `rewards` and `terminals`, and perhaps `timeouts` and `next_observations`.
            Other keys are ignored. Observations and actions may be dicts or groups.
        buffer: by default a new `TrajectoryReplayBuffer` that is just large enough. A
            `ReplayBuffer` with several envs gets each episode in the ring that has had
            the fewest steps. A buffer that is too small evicts, with a warning.
        map_fn: turns an episode, a `Step` of `[time, ...]` NumPy arrays, into what is
            stored. With the default buffer it must keep the length, and its first result
            gives the spec.
    """
    loading.check_arguments(buffer, map_fn)
    columns = _columns(arrays)
    needs_finals = getattr(getattr(buffer, "reader", None), "_needs_final_observations", False)
    if needs_finals and "next_observations" not in columns:
        raise ValueError(
            "A HindsightReader needs each episode's true final observation, but arrays has no "
            '"next_observations". Add them, or use another reader.'
        )
    table = _Table(columns)
    source = loading.Source("The data", len(table.lengths), table.episodes(), lambda: table.lengths)
    return loading.load(source, buffer, map_fn)


class _Table:
    """Finds the episodes in checked columns, and reads them a block at a time.

    Attributes:
        lengths: the steps that each episode becomes, boundary included.
    """

    def __init__(self, columns: dict[str, Nest]):
        self._columns = columns
        self._has_finals = "next_observations" in columns
        read = [columns[key] for key in ("observations", "actions", "rewards")]
        self._block_rows = loading.rows_per_block(map(loading.row_spec, tf.nest.flatten(read)))
        self._terminals = loading.flags("terminals", np.asarray(columns["terminals"]))
        stops = np.flatnonzero(self._last_rows()) + 1
        sizes = np.diff(stops, prepend=0)
        lengths = sizes + (self._has_finals | self._terminals[stops - 1])
        # A lone row that becomes a boundary leaves no action to learn from.
        kept = lengths > 1
        self._starts, self._stops, self.lengths = (stops - sizes)[kept], stops[kept], lengths[kept]

    def episodes(self) -> Iterator[loading.Episodes]:
        first = 0
        while first < len(self.lengths):
            limit = self._starts[first] + self._block_rows
            end = max(int(np.searchsorted(self._stops, limit, "right")), first + 1)
            yield self._block(slice(first, end))
            first = end

    def _block(self, part: slice) -> loading.Episodes:
        starts, stops, lengths = self._starts[part], self._stops[part], self.lengths[part]
        span = slice(starts[0], stops[-1])
        boundaries = np.cumsum(lengths) - 1
        # The row of the span that each step is made from. A boundary has its episode's last.
        rows = np.arange(lengths.sum()) + np.repeat(starts - (boundaries + 1 - lengths), lengths)
        rows[boundaries] = stops - 1
        rows -= span.start

        def observed(column: Any, following: Any = None) -> np.ndarray:
            array = _read(column, span)[rows]
            if following is not None:
                last_rows = slice(stops[0] - 1, span.stop)
                finals = _read(following, last_rows)[stops - stops[0]]
                field = Field("next_observations", loading.row_spec(array).dtype)
                array[boundaries] = conversion.convert(finals, field)
            return array

        def chosen(column: Any) -> np.ndarray:
            array = _read(column, span)[rows]
            array[boundaries] = loading.blank(array)
            return array

        keys = ["observations", "next_observations"][: 1 + self._has_finals]
        return loading.episodes(
            lengths,
            tf.nest.map_structure(observed, *(self._columns[key] for key in keys)),
            tf.nest.map_structure(chosen, self._columns["actions"]),
            tf.nest.map_structure(
                lambda column: loading.without_column_axis(chosen(column)), self._columns["rewards"]
            ),
            ~self._terminals[span][rows],
        )

    def _last_rows(self) -> np.ndarray:
        """Returns which rows end an episode."""
        is_last = self._terminals.copy()
        is_last[-1:] = True
        if "timeouts" in self._columns:
            is_last |= loading.flags("timeouts", np.asarray(self._columns["timeouts"]))
        if not self._has_finals:
            return is_last
        unflagged = self._jumps() & ~is_last
        if unflagged.any() and "timeouts" in self._columns:
            warnings.warn(
                f"In {unflagged.sum()} rows that are neither terminals nor timeouts, first in "
                f"row {unflagged.argmax()}, next_observations is not the following row of "
                "observations. Each ends its episode as a timeout, so that no transition changes.",
                stacklevel=4,
            )
        return is_last | unflagged

    def _jumps(self) -> np.ndarray:
        """Returns the rows whose next observation is not the following row's observation."""
        jumps = np.zeros_like(self._terminals)
        leaves = (tf.nest.flatten(self._columns[k]) for k in ("observations", "next_observations"))
        for column, following in zip(*leaves, strict=True):
            for start in range(0, len(jumps) - 1, self._block_rows):
                stop = min(start + self._block_rows, len(jumps) - 1)
                jumps[start:stop] |= _differ(
                    _read(column, slice(start + 1, stop + 1)), _read(following, slice(start, stop))
                )
        return jumps


def _differ(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Returns which rows differ, at the precision of the narrower array. NaN equals NaN."""
    if ours.dtype.kind == theirs.dtype.kind == "f":
        dtype = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
        ours, theirs = ours.astype(dtype, copy=False), theirs.astype(dtype, copy=False)
    differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    return differs.reshape(len(differs), -1).any(1)


def _read(column: Any, span: slice) -> np.ndarray:
    array = np.asarray(column[span])
    # NumPy's own strings have a fixed width, which would cut a longer one short.
    return array.astype(object) if array.dtype.kind in "SU" else array


def _columns(arrays: Mapping[str, Any]) -> dict[str, Nest]:
    """Returns the arrays that are used, checked to fit together. A file's are not read yet."""
    if not isinstance(arrays, Mapping):
        raise TypeError(
            "arrays must be a mapping, such as a dict, np.load(path) or h5py.File(path), but "
            f"got a {type(arrays).__name__}."
        )
    found = {key: _find(arrays, key) for key in _REQUIRED + _OPTIONAL}
    if missing := [key for key in _REQUIRED if found[key] is None]:
        raise ValueError(f"arrays lacks {missing}. It needs {_REQUIRED}, but has {list(arrays)}.")
    columns = {key: _column(key, value) for key, value in found.items() if value is not None}

    specs = tf.nest.map_structure(loading.row_spec, columns)
    fields = Fields(specs)
    sizes = {f.name: leaf.shape[0] for f, leaf in zip(fields, fields.flatten(columns), strict=True)}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"The arrays must have one row for each step, but have lengths {sizes}.")
    if "next_observations" in columns:
        ours, theirs = (
            tf.nest.map_structure(lambda spec: str(spec.shape), specs[key])
            for key in ("observations", "next_observations")
        )
        if ours != theirs:
            raise ValueError(
                f"A row of observations has shape {ours}, but one of next_observations {theirs}."
            )
    return columns


def _find(arrays: Mapping[str, Any], key: str) -> Any:
    """Returns `arrays[key]`, or a dict of the keys like `key/part`, or None."""
    if key in arrays:
        return arrays[key]
    prefix = f"{key}/"
    parts = {name[len(prefix) :]: arrays[name] for name in arrays if str(name).startswith(prefix)}
    return {name: _find(parts, name) for name in (part.split("/")[0] for part in parts)} or None


def _column(name: str, value: Any) -> Nest:
    """Returns `value` as a nest of things that have a shape and a dtype, and can be sliced."""
    if isinstance(value, Mapping):
        return {key: _column(f'{name}["{key}"]', part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_column(f"{name}[{index}]", part) for index, part in enumerate(value))
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        try:
            value = np.asarray(value)
        except ValueError:
            raise ValueError(f"{name} has rows of different lengths. Pad them.") from None
    if not value.shape or (
        value.dtype == object
        and not all(isinstance(item, str | bytes) for item in np.asarray(value[:1]).flat)
    ):
        raise TypeError(
            f"{name} has shape {value.shape} and dtype {value.dtype}, but must be numbers or "
            "strings with a row for each step, or a dict of such arrays."
        )
    return value
