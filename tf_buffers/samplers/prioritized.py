"""The sampler that favours items by their priority."""

import dataclasses
from collections.abc import Callable, Iterator

import gin
import numpy as np
import tensorflow as tf

from tf_buffers import arguments, values
from tf_buffers.ops import masks, scans
from tf_buffers.samplers.base import Draw, Draws, Sampler
from tf_buffers.specs import Field
from tf_buffers.storage import memory, table
from tf_buffers.storage.archive import Saved
from tf_buffers.storage.items import Items
from tf_buffers.storage.random import Stream
from tf_buffers.storage.slots import Placed, Positions
from tf_buffers.storage.starts import Drawable
from tf_buffers.storage.trees import SumTree

# At this power, 2^63 of the largest float32 still add up to a finite float64.
_LARGEST_ALPHA = 7


@gin.configurable(module="tf_buffers")
@dataclasses.dataclass(frozen=True, eq=False)
class PrioritizedSampler(Sampler):
    """Draws with replacement, in proportion to `(|priority| + epsilon) ** alpha`.

    An item's priority is that of its first step. A step added without a finite one
    gets the largest seen so far, which is 1 at first. An item's importance weight is
    `(N * probability) ** -beta`, divided by the largest in its batch.

    Attributes:
        alpha: how much priorities count; 0 is uniform.
        beta: how much of the bias the weights undo; 1 is all. To anneal it, give a
            variable, or a function of no arguments. A graph or dataset calls the
            function once, while tracing, so there it must read a variable.
        epsilon: keeps an item of priority 0 drawable.
    """

    alpha: float = 0.6
    beta: float | tf.Variable | Callable[[], float | tf.Tensor] = 0.4
    epsilon: float = 1e-6

    _format_name = "prioritized"

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "alpha", arguments.real_number("alpha", self.alpha, _LARGEST_ALPHA)
        )
        object.__setattr__(self, "epsilon", arguments.real_number("epsilon", self.epsilon))
        if not (callable(self.beta) or tf.is_tensor(self.beta)):
            object.__setattr__(self, "beta", arguments.real_number("beta", self.beta))

    def _draws(self, items: Items) -> Draws:
        return _PrioritizedDraws(self, items)

    def _layout(self) -> list[object]:
        return [self._format_name, self.alpha, self.epsilon]


class _PrioritizedDraws(Draws):
    """Every row keeps its priority. The tree holds its share only while it is drawable."""

    has_priorities = True

    def __init__(self, sampler: PrioritizedSampler, items: Items):
        super().__init__(items)
        self._sampler = sampler
        self._spare = items.slots.capacity  # The row that takes masked writes.
        self._priorities = memory.variable("priorities", [self._spare + 1], tf.float32)
        self._largest = memory.variable("largest", [], tf.float32, 1)
        self._tree = SumTree(items.slots.capacity, tf.float64)

    def draw(self, drawable: Drawable, batch_size: int | tf.Tensor, stream: Stream) -> Draw:
        rows, _ = self._tree.find(stream.fractions([batch_size]) * self._tree.total())
        return Draw(self._items.slots.occupants(rows), None)

    def mass(self, drawable: Drawable) -> tf.Tensor:
        return self._tree.total()

    def shares(self, at: Positions) -> tf.Tensor:
        return self._tree.get(self._items.slots.rows(at))

    def beta(self) -> tf.Tensor:
        beta = self._sampler.beta
        beta = values.reals("beta", beta() if callable(beta) else beta)
        return (
            beta if values.rank(beta) == 0 else values.conform(beta, Field("beta", tf.float32), ())
        )

    def record(self, placed: Placed, priority: tf.Tensor | None) -> None:
        if priority is None:
            priority = tf.fill(tf.shape(placed.rows), self._largest)
        else:
            priority = self._with_defaults(tf.abs(priority), placed.given)
        table.scatter(
            self._priorities, masks.select(placed.held, placed.rows, self._spare), priority
        )
        self._refresh(self._items.changed(placed))

    def _with_defaults(self, priority: tf.Tensor, given: masks.Mask) -> tf.Tensor:
        """Replaces what is not finite by the largest priority up to its time step."""
        usable = masks.both(given, tf.math.is_finite(priority))
        peaks = tf.reduce_max(masks.select(usable, priority, 0), -1, keepdims=True)
        earlier, largest = scans.running_max(self._largest.value()[None], peaks)
        table.assign(self._largest, largest[0])
        return tf.where(usable, priority, tf.maximum(earlier, peaks))

    def update(self, at: Positions, priorities: tf.Tensor, mask: tf.Tensor) -> None:
        rows = self._items.slots.rows(at)
        targets = masks.select(mask, rows, self._spare)
        priorities = masks.select(mask, tf.abs(priorities), 0)
        # Zeros and then a maximum, so that the largest of repeats wins.
        table.scatter(self._priorities, targets, tf.zeros_like(priorities))
        tf.raw_ops.ResourceScatterMax(
            resource=self._priorities.handle, indices=targets, updates=priorities
        )
        self.raise_default(tf.reduce_max(priorities))
        self._refresh(rows)

    def raise_default(self, priority: tf.Tensor) -> tf.Tensor:
        largest = tf.maximum(self._largest, priority)
        table.assign(self._largest, largest)
        return largest

    def _refresh(self, rows: tf.Tensor) -> None:
        """Brings the tree up to date with the priorities and drawability of `rows`."""
        priorities = tf.cast(table.gather(self._priorities, rows), tf.float64)
        shares = (priorities + self._sampler.epsilon) ** self._sampler.alpha
        drawable = self._items.drawable().contains(self._items.slots.occupants(rows))
        self._tree.set(rows, masks.select(drawable, shares, 0))

    def clear(self) -> None:
        self._tree.reset()

    def export(self) -> dict[str, Iterator[tf.Tensor]]:
        return {"largest_priority": iter([self._largest.value()])}

    def export_steps(self, at: Positions) -> dict[str, tf.Tensor]:
        return {"priorities": table.gather(self._priorities, self._items.slots.rows(at))}

    def check(self, saved: Saved, size: int) -> None:
        if "priorities" in saved:
            saved.expect("priorities", np.float32, [size])
            saved.expect("largest_priority", np.float32, [])

    def restore(self, saved: Saved) -> None:
        self.clear()
        table.assign(
            self._largest, saved.read("largest_priority") if "priorities" in saved else 1.0
        )

    def restore_steps(self, at: Positions, saved: Saved, part: slice) -> None:
        rows = self._items.slots.rows(at)
        has_own = "priorities" in saved
        priorities = saved.rows("priorities", part) if has_own else tf.ones_like(rows, tf.float32)
        table.scatter(self._priorities, rows, priorities)
        self._refresh(rows)
