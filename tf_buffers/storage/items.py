"""What a sampler is shown of a buffer: its drawable items, and never their data."""

import tensorflow as tf

from tf_buffers.storage.slots import Placed, StartRule
from tf_buffers.storage.starts import Drawable
from tf_buffers.storage.steps import Steps


class Items(tf.Module):
    """The items that a reader's `rule` finds among `steps`.

    Attributes:
        slots: turns the positions of starts into rows and ids, and back.
        starts: must be told of every write.
    """

    def __init__(self, steps: Steps, rule: StartRule, user: str):
        super().__init__(name="items")
        self._steps = steps
        self._span = rule.span
        self.slots = steps.slots
        self.starts = steps.slots.starts(rule, steps.lookback, user)

    def drawable(self, bounds: tuple[tf.Tensor, tf.Tensor] | None = None) -> Drawable:
        """Returns the starts that can be drawn now. Pass the slots' `bounds` if you have them."""
        oldest, end = bounds or self.slots.bounds()
        return self.starts.drawable(self._steps.first_readable(oldest), end)

    def changed(self, placed: Placed) -> tf.Tensor:
        """Returns `[n]` rows that include every start which a write gained or lost.

        It may complete the items that start just before it, and take earlier frames
        from the oldest steps, which lie just after it.
        """
        return self.slots.touched(placed, self._span - 1, self._steps.lookback)
