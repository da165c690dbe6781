"""Whole trajectories in rows that any of them may take."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_buffers import modes
from tf_buffers.ops import admission, masks, windows
from tf_buffers.storage import memory, table
from tf_buffers.storage.length_index import Found, LengthIndex
from tf_buffers.storage.trees import MaxTree, SumTree


@dataclasses.dataclass(frozen=True)
class Policy:
    """How a writer chooses among trajectories.

    Attributes:
        keys: maps ranks and arrivals to int64 keys; the largest key leaves first.
        keep: says which of a `Pool` stay.
        rank: maps padded `[n, max_length, ...]` leaves and the mask of the steps that
            count to `[n]` ranks. None if the writer does not rank.
    """

    keys: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    keep: Callable[[admission.Pool], tf.Tensor]
    rank: Callable[[list[tf.Tensor], tf.Tensor], tf.Tensor] | None = None


class Entries(NamedTuple):
    """What the log knows of `[n]` trajectories. `ids` are those of their first steps."""

    lengths: tf.Tensor
    ranks: tf.Tensor
    ids: tf.Tensor


class TrajectoryLog(tf.Module):
    """Hands out `capacity` rows one at a time, so no room is lost between trajectories.

    A log lists each trajectory's rows in a run, and a trajectory is known by the place
    where its run begins. Runs are appended, so places are in order of arrival, and
    trees over the places count trajectories and steps from the oldest. An eviction
    leaves a gap. The log has twice `capacity` places, so closing the gaps when it is
    full costs a constant for each step added, and moves no data.

    Attributes:
        by_length: finds trajectories by weights that depend on their length.
    """

    def __init__(self, capacity: int, max_count: int, max_length: int, policy: Policy):
        super().__init__(name="log")
        self._capacity = capacity
        self._max_count = max_count
        self._policy = policy
        self._places = places = 2 * capacity
        self._rows = memory.variable("rows", [places], tf.int64)
        self._ranks = memory.variable("ranks", [places], tf.float32)
        self._ids = memory.variable("ids", [places], tf.int64)
        self._counts = SumTree(places, tf.int64)
        self._lengths = SumTree(places, tf.int64)
        self._keys = MaxTree(places)
        self.by_length = LengthIndex(places, max_length)
        self._end = memory.variable("end", [], tf.int64)
        self.next_id = memory.variable("next_id", [], tf.int64)
        # A stack: the rows from index `size` on are free.
        self._free = tf.Variable(
            lambda: tf.range(capacity, dtype=tf.int64), trainable=False, name="free"
        )

    def size(self) -> tf.Tensor:
        """Returns the number of steps held."""
        return self._lengths.total()

    def count(self) -> tf.Tensor:
        """Returns the number of trajectories held."""
        return self._counts.total()

    def trajectories(self, indices: tf.Tensor) -> Found:
        """Returns the trajectories with these indices, counted from the oldest."""
        places, zeros = self._counts.find(indices)
        return Found(places, self._lengths.get(places), zeros)

    def steps(self, indices: tf.Tensor) -> Found:
        """Returns where the steps with these indices, counted from the oldest, are."""
        places, offsets = self._lengths.find(indices)
        return Found(places, self._lengths.get(places), offsets)

    def entries(self, places: tf.Tensor) -> Entries:
        """Returns the entries of the trajectories at `places`."""
        ranks, ids = table.gather(self._ranks, places), table.gather(self._ids, places)
        return Entries(self._lengths.get(places), ranks, ids)

    def runs(self, found: Found, length: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the `[n, length]` rows from each offset on, and which are real."""
        offsets = found.offsets[:, None] + tf.range(length, dtype=tf.int64)
        mask = offsets < found.lengths[:, None]
        places = found.places[:, None] + masks.select(mask, offsets, 0)
        return table.gather(self._rows, places), mask

    def ids(self, found: Found) -> tf.Tensor:
        """Returns the ids of the steps at these offsets."""
        return table.gather(self._ids, found.places) + found.offsets

    def admit(self, lengths: tf.Tensor, ranks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Offers trajectories in order of arrival, and evicts as the policy says.

        Returns:
            Each one's id or -1, and the rows for the steps of those that entered.
        """
        spare_steps, spare_count = self._capacity - self.size(), self._max_count - self.count()
        count = tf.size(lengths, tf.int64)
        places = self._first_to_leave(tf.reduce_sum(lengths) - spare_steps, count - spare_count)
        held, num_held = self.entries(places), tf.size(places)
        stays = self._policy.keep(
            admission.Pool(
                lengths=tf.concat([held.lengths, lengths], 0),
                ranks=tf.concat([held.ranks, ranks], 0),
                arrivals=tf.concat([places, self._end + tf.range(count)], 0),
                num_held=num_held,
                room_steps=spare_steps + tf.reduce_sum(held.lengths),
                room_count=spare_count + tf.cast(num_held, tf.int64),
            )
        )
        leaves, enters = ~stays[:num_held], stays[num_held:]
        self._remove(places[leaves], held.lengths[leaves])

        taken = masks.select(enters, lengths, 0)
        ids = self.next_id + tf.cumsum(taken, exclusive=True)
        self.next_id.assign_add(tf.reduce_sum(taken), read_value=False)
        rows = self.insert(Entries(lengths[enters], ranks[enters], ids[enters]))
        return masks.select(enters, ids, -1), rows

    def insert(self, entries: Entries) -> tf.Tensor:
        """Enters trajectories for which there is room, and returns their steps' rows."""
        steps = tf.reduce_sum(entries.lengths)
        rows = table.gather(self._free, self.size() + tf.range(steps))
        modes.when(self._end + steps > self._places, self._close_gaps)
        self._append(entries, rows)
        return rows

    def clear(self) -> None:
        """Removes every trajectory. Ids are not used again."""
        self._empty_log()
        table.fill_with(self._free, lambda rows: rows)

    def _first_to_leave(self, steps: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Returns places in order of eviction: enough to free `steps` and `count`, or all."""
        held = self.count()

        def is_short(places: tf.Tensor) -> tf.Tensor:
            found = tf.size(places, tf.int64)
            freed = tf.reduce_sum(self._lengths.get(places))
            return (found < held) & ((freed < steps) | (found < count))

        def look_further(places: tf.Tensor) -> list[tf.Tensor]:
            wanted = tf.minimum(tf.maximum(4 * tf.size(places, tf.int64), count) + 4, held)
            return [self._keys.largest(tf.cast(wanted, tf.int32))[1]]

        none = tf.zeros([0], tf.int64)
        return tf.while_loop(is_short, look_further, [none], [tf.TensorShape([None])])[0]

    def _remove(self, places: tf.Tensor, lengths: tf.Tensor) -> None:
        rows = table.gather(self._rows, windows.ranges(places, lengths))
        table.scatter(self._free, self.size() - 1 - tf.range(tf.size(rows, tf.int64)), rows[::-1])
        zeros = tf.zeros_like(places)
        self._counts.set(places, zeros)
        self._lengths.set(places, zeros)
        self._keys.set(places, zeros + tf.int64.min)
        self.by_length.remove(places, lengths)

    def _append(self, entries: Entries, rows: tf.Tensor) -> None:
        end, steps = self._end.value(), tf.size(rows, tf.int64)
        places = end + tf.cumsum(entries.lengths, exclusive=True)
        table.assign(self._end, end + steps)
        table.scatter(self._rows, end + tf.range(steps), rows)
        table.scatter(self._ranks, places, entries.ranks)
        table.scatter(self._ids, places, entries.ids)
        self._counts.set(places, tf.ones_like(places))
        self._lengths.set(places, entries.lengths)
        self._keys.set(places, self._policy.keys(entries.ranks, places))
        self.by_length.add(places, entries.lengths)

    def _close_gaps(self) -> None:
        places = self.trajectories(tf.range(self.count())).places
        entries = self.entries(places)
        rows = table.gather(self._rows, windows.ranges(places, entries.lengths))
        self._empty_log()
        self._append(entries, rows)

    def _empty_log(self) -> None:
        for tree in (self._counts, self._lengths, self._keys):
            tree.reset()
        self.by_length.clear()
        table.assign(self._end, tf.constant(0, tf.int64))
