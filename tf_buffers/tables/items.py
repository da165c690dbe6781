"""What a sampler is shown of a buffer: its items, and never their data."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_buffers.ops import masks
from tf_buffers.tables.index import Index, Positions


class Drawable(Protocol):
    """The items that can be drawn at one moment, in an order that a save preserves."""

    @property
    def count(self) -> tf.Tensor:
        """The number of them."""

    def nth(self, indices: tf.Tensor) -> Positions:
        """Returns the items with these `[n]` indices, each below `count`."""

    def contains(self, at: Positions) -> tf.Tensor:
        """Returns which positions are those of drawable items."""


@dataclasses.dataclass(frozen=True)
class Items:
    """The starts among a buffer's steps, or its trajectories.

    Attributes:
        index: turns the positions of items into rows and ids, and back.
        drawable: returns those that can be drawn now.
    """

    index: Index
    drawable: Callable[[], Drawable]


class Arrivals(NamedTuple):
    """The items of one write. Shapes are `[n]` or `[time, envs]`.

    Attributes:
        rows: their rows; meaningless where not `held`.
        given: which of them the caller meant.
        held: which of those have a row.
        priority: what the caller gave for each, or None.
        visit_changed: calls a function, once or more, on `[n]` rows. Together those include
            every item that the write made drawable, or no longer drawable.
    """

    rows: tf.Tensor
    given: masks.Mask
    held: masks.Mask
    priority: tf.Tensor | None
    visit_changed: Callable[[Callable[[tf.Tensor], None]], None]
