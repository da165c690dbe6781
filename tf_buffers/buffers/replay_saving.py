"""A `ReplayBuffer` as the arrays of a save, and back. The caller holds the lock."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers.buffers.base import expect_kind
from tf_buffers.buffers.replay_state import Plan, ReplayState
from tf_buffers.storage import archive, saved_fields
from tf_buffers.storage.archive import Draft, Saved
from tf_buffers.storage.saved_fields import SavedFields
from tf_buffers.storage.slots import Placed, Positions


def describe(plan: Plan) -> dict[str, Any]:
    """Returns the settings that a save and a buffer must share, its fields aside."""
    stack = None
    if plan.frame_stack is not None:
        stack = dataclasses.asdict(plan.frame_stack)
        stack["key"] = [plan.fields[i].describe()["path"] for i in plan.fields.under(stack["key"])]
    return {
        "kind": "ReplayBuffer",
        **plan.writer._describe(plan.fields),
        "num_envs": plan.num_envs,
        "frame_stack": stack,
    }


def export(plan: Plan, state: ReplayState, draft: Draft) -> dict[str, Any]:
    """Appends the buffer to `draft`, and returns its description."""
    slots, stored = state.slots, state.steps.stored
    oldest, end = slots.bounds()
    small = {
        "oldest": oldest,
        "end": end,
        **slots.export(),
        **state.items.starts.export(oldest, end),
    }
    for name, array in {**small, **state.counters.export(), **state.random.export()}.items():
        draft.append(name, array)
    for name, chunks in state.draws.export().items():
        for chunk in chunks:
            draft.append(name, chunk)
    for _, at in _chunks(oldest.numpy(), end.numpy(), saved_fields.row_bytes(stored)):
        saved_fields.append(draft, stored, state.steps.table.read(slots.rows(at)))
        for name, array in {**slots.export_steps(at), **state.draws.export_steps(at)}.items():
            draft.append(name, array)
    return {
        **describe(plan),
        "capacity": slots.capacity,
        "sampler": plan.sampler._format_name,
        "fields": [field.describe() for field in stored],
    }


def importer(plan: Plan, state: ReplayState, saved: Saved) -> Callable[[], None]:
    """Checks that a save fits the buffer, and returns the function that loads it."""
    expect_kind(saved, **describe(plan))
    slots, table = state.slots, state.steps.table
    oldest, end = slots.check(saved)
    size = int(np.sum(end - oldest))
    steps = SavedFields(saved, size)
    indices = steps.match(state.steps.stored)
    state.items.starts.check(saved)
    state.draws.check(saved, size)
    state.counters.check(saved)
    state.random.check(saved)

    def load() -> None:
        for part in (slots, state.items.starts, state.draws, state.counters, state.random):
            part.restore(saved)
        for rows, at in _chunks(oldest, end, saved_fields.row_bytes(steps.fields)):
            table.write_arrays(slots.rows(at), [steps.rows(index, rows) for index in indices])
            slots.restore_steps(at, saved, rows)
        _find_starts(state, oldest, end)
        for rows, at in _chunks(oldest, end):
            state.draws.restore_steps(at, saved, rows)

    return load


def _chunks(
    oldest: np.ndarray, end: np.ndarray, row_bytes: int = 1
) -> Iterator[tuple[slice, Positions]]:
    """Yields the steps in the order of a save: lane by lane, oldest first."""
    totals = np.cumsum(end - oldest)
    for part in archive.parts(int(totals[-1]), row_bytes):
        indices = np.arange(part.start, part.stop, dtype=np.int64)
        lanes = np.searchsorted(totals, indices, side="right")
        steps = indices + (end - totals)[lanes]
        yield part, Positions(tf.constant(lanes, tf.int64), tf.constant(steps, tf.int64))


def _find_starts(state: ReplayState, oldest: np.ndarray, end: np.ndarray) -> None:
    """Shows the stored steps to the tracker of starts, as if they were being added."""
    step_type = state.steps.fields.step_type
    if step_type is None:
        return
    lanes = tf.range(len(end), dtype=tf.int64)
    row_bytes = saved_fields.row_bytes(state.steps.stored)
    for part in archive.parts(int(np.max(end - oldest)), len(end) * max(row_bytes, 128)):
        at = Positions(lanes, tf.range(part.start, part.stop, dtype=tf.int64)[:, None] + oldest)
        held, rows = at.step < end, state.slots.rows(at)
        step_types = state.steps.table.read(rows, None, [step_type])[step_type]
        state.items.starts.record(
            Placed(None, at, held, held, rows, state.slots.ids(at)), step_types
        )
