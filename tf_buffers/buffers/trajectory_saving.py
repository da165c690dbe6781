"""A `TrajectoryReplayBuffer` as the arrays of a save, and back. The caller holds the lock."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers.buffers.base import expect_kind
from tf_buffers.buffers.trajectory_state import Plan, TrajectoryState
from tf_buffers.storage import archive, saved_fields, table
from tf_buffers.storage.archive import Draft, Saved
from tf_buffers.storage.open_episodes import OUTGROWN
from tf_buffers.storage.saved_fields import SavedFields
from tf_buffers.storage.trajectory_log import Entries

_ENTRIES = {"lengths": np.int64, "ranks": np.float32, "first_ids": np.int64}
_BOOKKEEPING_BYTES = 128  # What one step's indices take while it is being moved.


def describe(plan: Plan) -> dict[str, Any]:
    """Returns the settings that a save and a buffer must share, its fields aside."""
    return {
        "kind": "TrajectoryReplayBuffer",
        **plan.writer._describe(plan.fields),
        "num_envs": plan.num_envs,
        "include_boundary": plan.include_boundary,
    }


def export(plan: Plan, state: TrajectoryState, draft: Draft) -> dict[str, Any]:
    """Appends the buffer to `draft`, and returns its description."""
    log, fields = state.log, tuple(plan.fields)
    small = {"adds": state.adds, "next_id": log.next_id, "open_lengths": state.open.lengths}
    for name, array in {**small, **state.counters.export(), **state.random.export()}.items():
        draft.append(name, array)
    for part in archive.parts(int(log.count())):
        entries = log.entries(log.trajectories(_indices(part)).places)
        for name, array in zip(_ENTRIES, entries, strict=True):
            draft.append(name, array)
    row_bytes = saved_fields.row_bytes(fields)
    for part in archive.parts(int(log.size()), row_bytes):
        rows, _ = log.runs(log.steps(_indices(part)), 1)
        saved_fields.append(draft, fields, state.table.read(rows[:, 0]))
    for _, rows in _open_steps(state, state.open.lengths.numpy(), row_bytes):
        saved_fields.append(draft, fields, state.open.table.read(rows))
    return {
        **describe(plan),
        "capacity": plan.capacity,
        "max_length": plan.max_length,
        "fields": [field.describe() for field in fields],
    }


def importer(plan: Plan, state: TrajectoryState, saved: Saved) -> Callable[[], None]:
    """Checks that a save fits the buffer, and returns the function that loads it."""
    expect_kind(saved, **describe(plan))
    (count,) = saved.expect("lengths", np.int64, [None])
    for name, dtype in _ENTRIES.items():
        saved.expect(name, dtype, [count])
    open_lengths = saved.read("open_lengths", np.int64, [plan.num_envs])
    size = _check_room(plan, saved, count, open_lengths)
    steps = SavedFields(saved, size + int(np.maximum(open_lengths, 0).sum()))
    indices = steps.match(tuple(plan.fields))
    adds, next_id = (saved.read(name, np.int64, []) for name in ("adds", "next_id"))
    state.counters.check(saved)
    state.random.check(saved)

    def load() -> None:
        state.log.clear()
        for part in archive.parts(count, plan.max_length * _BOOKKEEPING_BYTES):
            state.log.insert(Entries(*(tf.constant(saved.rows(name, part)) for name in _ENTRIES)))
        # An empty log hands out its rows in order.
        row_bytes = saved_fields.row_bytes(steps.fields)
        for part in archive.parts(size, row_bytes):
            state.table.write_arrays(_indices(part), [steps.rows(i, part) for i in indices])
        for part, rows in _open_steps(state, open_lengths, row_bytes):
            part = slice(size + part.start, size + part.stop)
            state.open.table.write_arrays(rows, [steps.rows(i, part) for i in indices])
        table.assign(state.open.lengths, open_lengths)
        table.assign(state.adds, adds)
        table.assign(state.log.next_id, next_id)
        state.counters.restore(saved)
        state.random.restore(saved)

    return load


def _check_room(plan: Plan, saved: Saved, count: int, open_lengths: np.ndarray) -> int:
    """Returns the steps of a save's finished trajectories, or raises that they do not fit."""
    if open_lengths.min() < OUTGROWN:
        raise saved.damaged("open_lengths", "a length is negative")
    size, longest = 0, int(open_lengths.max())
    for part in archive.parts(count):
        lengths = saved.rows("lengths", part)
        if lengths.min(initial=1) < 1:
            raise saved.damaged("lengths", "a trajectory has no steps")
        size, longest = size + int(lengths.sum()), max(longest, int(lengths.max(initial=0)))
    for name, room, needed in (
        ("capacity", plan.capacity, size),
        ("max_length", plan.max_length, longest),
        ("num_trajectories", plan.max_count, count),
    ):
        if needed > room:
            raise ValueError(
                f"The save needs {name}={needed} or more, but this buffer has {room}. Raise {name}."
            )
    return size


def _open_steps(
    state: TrajectoryState, lengths: np.ndarray, row_bytes: int
) -> Iterator[tuple[slice, tf.Tensor]]:
    """Yields the rows of the unfinished episodes, env by env, in chunks."""
    rows = state.open.rows(tf.range(len(lengths), dtype=tf.int64), np.maximum(lengths, 0))
    for part in archive.parts(len(rows), row_bytes):
        yield part, rows[part]


def _indices(part: slice) -> tf.Tensor:
    return tf.range(part.start, part.stop, dtype=tf.int64)
