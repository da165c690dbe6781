"""Rings that advance together, for buffers whose callers choose a run's length per call."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers import arguments, modes
from tf_buffers.ops import masks
from tf_buffers.specs import Field
from tf_buffers.storage import archive, saved_fields
from tf_buffers.storage.archive import Draft, Saved
from tf_buffers.storage.random import Random
from tf_buffers.storage.ring import Ring
from tf_buffers.storage.saved_fields import SavedFields
from tf_buffers.storage.slots import Positions
from tf_buffers.storage.table import Table


def module_name(scope: str) -> str:
    """Returns a v1 variable scope as the identifier that `tf.Module` wants for a name."""
    arguments.instance("scope", scope, str, '"replay_buffer"')
    name = re.sub(r"\W", "_", scope, flags=re.ASCII)
    return name if name[:1].isalpha() else f"buffer{name}"


class Lockstep(tf.Module):
    """Rings that all hold the same step numbers, and know nothing of episodes.

    So the runs of any length can be counted from two numbers, and no reader has to be
    fixed beforehand. The table is an argument, because a `CircularBuffer` has none
    until its first add. The caller holds the lock.
    """

    def __init__(self, length: int, num_envs: int, seed: int | None):
        super().__init__(name="lockstep")
        self.ring = Ring(length * num_envs, num_envs)
        self._random = Random(seed)

    def bounds(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the number of the oldest step held, and of the step after the newest."""
        oldest, end = self.ring.bounds()
        return oldest[0], end[0]

    def write(
        self, table: Table, columns: Sequence[tf.Tensor], mask: masks.Mask = None
    ) -> tf.Tensor:
        """Writes `[num_envs, width]` columns, and returns the steps' ids."""
        placed = self.ring.place(tf.zeros([self.ring.num_envs], tf.int64), None, mask, None)
        table.write(placed.rows, columns, placed.held)
        return placed.ids

    def draw(
        self, shape: Sequence[int | tf.Tensor], num_steps: int, too_few: str
    ) -> tuple[Positions, tf.Tensor]:
        """Returns uniform starts of runs of `num_steps`, and how many there are to pick from.

        If there is none, it raises `too_few`, followed by the steps held in each ring.
        """
        oldest, end = self.bounds()
        num_envs = self.ring.num_envs
        choices = (end - oldest - (num_steps - 1)) * num_envs
        with tf.control_dependencies(modes.require(choices > 0, too_few, end - oldest)):
            drawn = self._random.split().integers(shape, tf.maximum(choices, 1))
        return Positions(drawn % num_envs, oldest + drawn // num_envs), choices

    def export(self, table: Table | None, fields: Sequence[Field], draft: Draft) -> dict[str, Any]:
        """Appends the rings to `draft` as a `ReplayBuffer` would, and describes them."""
        oldest, end = (bound.numpy() for bound in self.ring.bounds())
        for name, array in {"oldest": oldest, "end": end, **self._random.export()}.items():
            draft.append(name, array)
        if table is not None:
            for _, rows in self._chunks(oldest, end, fields):
                saved_fields.append(draft, fields, table.read(rows))
        return {
            "capacity": self.ring.capacity,
            "num_envs": self.ring.num_envs,
            "fields": [field.describe() for field in fields],
        }

    def importer(self, fields: Sequence[Field], saved: Saved) -> Callable[[Table | None], None]:
        """Checks that a save fits, and returns the function that loads it into a table."""
        oldest, end = self.ring.check(saved)
        if np.ptp(oldest) or np.ptp(end):
            raise saved.damaged("end", "its envs do not all hold the same steps")
        size = int(np.sum(end - oldest))
        if size and not fields:
            raise saved.misdescribed(f"it has {size} steps, but no fields")
        steps = SavedFields(saved, size)
        indices = steps.match(fields)
        self._random.check(saved)

        def load(table: Table | None) -> None:
            self.ring.restore(saved)
            self._random.restore(saved)
            if table is not None and size:
                for part, rows in self._chunks(oldest, end, fields):
                    table.write_arrays(rows, [steps.rows(index, part) for index in indices])

        return load

    def _chunks(
        self, oldest: np.ndarray, end: np.ndarray, fields: Sequence[Field]
    ) -> Iterator[tuple[slice, tf.Tensor]]:
        """Yields parts of a save, which runs env by env, and their rows in the table."""
        held = int(end[0] - oldest[0])
        for part in archive.parts(held * len(end), saved_fields.row_bytes(fields)):
            indices = tf.range(part.start, part.stop, dtype=tf.int64)
            yield part, self.ring.rows(Positions(indices // held, oldest[0] + indices % held))
