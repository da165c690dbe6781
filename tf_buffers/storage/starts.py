"""Which steps can start an item, in a form that samplers can count and index."""

import abc
import functools
from typing import Protocol

import tensorflow as tf

from tf_buffers.elements import LAST
from tf_buffers.ops import masks
from tf_buffers.storage.archive import Saved
from tf_buffers.storage.slots import Placed, Positions, Slots, StartRule
from tf_buffers.storage.trees import SumTree


class Drawable(Protocol):
    """The drawable starts at one moment, in an order that a save preserves."""

    @property
    def count(self) -> tf.Tensor:
        """The number of them."""

    def nth(self, indices: tf.Tensor) -> Positions:
        """Returns the starts with these `[n]` indices, each below `count`."""

    def contains(self, at: Positions) -> tf.Tensor:
        """Returns which steps are drawable starts."""


class Starts(tf.Module, abc.ABC):
    """Follows the writes to `slots`, and knows which starts `rule` makes drawable."""

    def __init__(self, slots: Slots, rule: StartRule):
        super().__init__(name="starts")
        self._slots = slots
        self._rule = rule

    def record(self, placed: Placed, step_types: tf.Tensor | None) -> None:
        """Notes new steps. `step_types` is shaped like their rows."""

    @abc.abstractmethod
    def drawable(self, oldest: tf.Tensor, end: tf.Tensor) -> Drawable:
        """Returns the drawable starts among each lane's steps from `oldest` to `end`."""

    def clear(self) -> None:
        """Notes that `slots` was cleared."""

    def export(self, oldest: tf.Tensor, end: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns what cannot be worked out again from the steps that are held."""
        return {}

    def check(self, saved: Saved) -> None:
        """Raises if `restore` would."""

    def restore(self, saved: Saved) -> None:
        """Makes ready to `record` the steps of a save, once `slots` is restored."""
        self.clear()


class NumberedStarts(Starts):
    """Starts that are numbered in order within each lane.

    Starts become drawable in order and are evicted in order. So a lane's drawable
    starts are one range of numbers, and drawing needs no search over steps.
    """

    @abc.abstractmethod
    def number(self, at: Positions, end: tf.Tensor) -> tf.Tensor:
        """Returns how many starts precede each step. `end` is that of its lane."""

    @abc.abstractmethod
    def step(self, lane: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        """Returns the steps of the starts with these numbers."""

    def number_range(
        self, first: tf.Tensor, stop: tf.Tensor, end: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the `number` of two steps in each lane."""
        lanes = tf.range(end.shape[0], dtype=tf.int64)
        return self.number(Positions(lanes, first), end), self.number(Positions(lanes, stop), end)

    def frontier(self, end: tf.Tensor) -> tf.Tensor:
        """Returns each lane's first step that waits for more steps to be stored."""
        return end if self._rule.span == 1 else end - (self._rule.span - 1)

    def drawable(self, oldest: tf.Tensor, end: tf.Tensor) -> Drawable:
        return _Ranges(self, oldest, end)


class EvenStarts(NumberedStarts):
    """Every `stride`-th step, whatever the episodes. It needs no state."""

    def number(self, at: Positions, end: tf.Tensor) -> tf.Tensor:
        stride = self._rule.stride
        return at.step if stride == 1 else (at.step + (stride - 1)) // stride

    def step(self, lane: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        return numbers if self._rule.stride == 1 else numbers * self._rule.stride


class _Ranges:
    """For each lane, one range of numbers.

    The ranges are looked up on first use, which must not be inside a graph loop.
    """

    def __init__(self, starts: NumberedStarts, oldest: tf.Tensor, end: tf.Tensor):
        self._starts = starts
        self._oldest = oldest
        self._end = end

    @functools.cached_property
    def _range(self) -> tuple[tf.Tensor, tf.Tensor]:
        frontier = tf.maximum(self._starts.frontier(self._end), self._oldest)
        return self._starts.number_range(self._oldest, frontier, self._end)

    @functools.cached_property
    def _counts(self) -> tf.Tensor:
        first, stop = self._range
        return stop - first

    @functools.cached_property
    def count(self) -> tf.Tensor:
        return tf.reduce_sum(self._counts)

    def nth(self, indices: tf.Tensor) -> Positions:
        first, _ = self._range
        if self._end.shape[0] == 1:
            lane, numbers = tf.zeros_like(indices), indices + first
        else:
            begins = tf.cumsum(self._counts, exclusive=True)
            passed = tf.raw_ops.UpperBound(
                sorted_inputs=tf.expand_dims(begins, 0),
                values=tf.expand_dims(indices, 0),
                out_type=tf.int64,
            )
            lane = tf.squeeze(passed, 0) - 1
            numbers = indices + tf.gather(first - begins, lane)
        return Positions(lane, self._starts.step(lane, numbers))

    def contains(self, at: Positions) -> tf.Tensor:
        first, stop = self._range
        numbers = self._starts.number(at, tf.gather(self._end, at.lane))
        return (
            (numbers >= tf.gather(first, at.lane))
            & (numbers < tf.gather(stop, at.lane))
            & tf.equal(self._starts.step(at.lane, numbers), at.step)
        )


class FlaggedStarts(Starts):
    """Every step but the boundaries, among rows in no order: a tree counts them."""

    def __init__(self, slots: Slots, rule: StartRule):
        super().__init__(slots, rule)
        # The last leaf takes the writes of steps that got no row.
        self._flags = SumTree(slots.capacity + 1, tf.int64)

    def record(self, placed: Placed, step_types: tf.Tensor | None) -> None:
        flags = masks.both(placed.held, tf.not_equal(step_types, LAST))
        rows = masks.select(placed.held, placed.rows, self._slots.capacity)
        self._flags.set(tf.reshape(rows, [-1]), tf.cast(tf.reshape(flags, [-1]), tf.int64))

    def drawable(self, oldest: tf.Tensor, end: tf.Tensor) -> Drawable:
        return _Flagged(self._flags, self._slots)

    def clear(self) -> None:
        self._flags.reset()


class _Flagged:
    def __init__(self, flags: SumTree, slots: Slots):
        self._flags = flags
        self._slots = slots
        self.count = flags.total()

    def nth(self, indices: tf.Tensor) -> Positions:
        return self._slots.occupants(self._flags.find(indices)[0])

    def contains(self, at: Positions) -> tf.Tensor:
        return self._slots.holds(at) & (self._flags.get(self._slots.rows(at)) > 0)
