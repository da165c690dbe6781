"""The items that a reader's rule finds among stored steps."""

from collections.abc import Callable

import tensorflow as tf

from tf_buffers.ops import masks, shapes
from tf_buffers.runtime.variables import Variables
from tf_buffers.tables.episode_starts import EpisodeStarts
from tf_buffers.tables.index import Placement, Positions, StepIndex
from tf_buffers.tables.items import Drawable
from tf_buffers.tables.ring import Ring
from tf_buffers.tables.starts import FlaggedStarts, NumberedStarts, StartRule, Starts, Visit
from tf_buffers.tables.steps import Steps

# Up to this span it is cheaper to visit a whole span of rows than to pick among them.
_SHORT_SPAN = 8


class StepItems:
    """Keeps the drawable starts up to date as steps are written.

    Attributes:
        starts: numbers or counts them.
        marked_fields: the indices of the fields that `marks` reads.
    """

    def __init__(
        self, variables: Variables, index: StepIndex, steps: Steps, rule: StartRule, reader: str
    ):
        _check_fit(index, rule, steps.lookback, reader)
        self._index = index
        self._steps = steps
        self._rule = rule
        self.marked_fields = [] if rule.shortest is None else steps.fields.under("step_type")
        self.marked_fields += steps.fields.under("discount") if rule.takes_terminal else []
        self.starts: Starts
        if rule.shortest is None:
            self.starts = NumberedStarts(index, rule)
        elif isinstance(index, Ring):
            self.starts = EpisodeStarts(variables, index, rule)
        else:
            self.starts = FlaggedStarts(variables, index, rule)

    def drawable(self) -> Drawable:
        """Returns the starts that can be drawn now."""
        oldest, end = self._index.bounds()
        return self.starts.drawable(self._steps.first_readable(oldest), end)

    def marks(self, leaves: list[tf.Tensor], outer_rank: int) -> tuple[tf.Tensor, masks.Mask]:
        """Returns what `record` must know of steps: their types, and which are terminal."""
        steps, rule = self._steps, self._rule
        step_types = leaves[self.marked_fields[0]] if self.marked_fields else None
        return step_types, steps.is_terminal(leaves, outer_rank) if rule.takes_terminal else None

    def record(
        self, placed: Placement, step_types: tf.Tensor | None, terminal: masks.Mask
    ) -> Callable[[Visit], None]:
        """Notes new steps, and returns their `Arrivals.visit_changed`."""
        visit_tails = self.starts.record(placed, step_types, terminal)

        def visit_changed(visit: Visit) -> None:
            visit(self._rows_near(placed))
            if visit_tails and self._rule.span > _SHORT_SPAN:
                visit_tails(visit)

        return visit_changed

    def _rows_near(self, placed: Placement) -> tf.Tensor:
        """Returns the rows written, those that lost frames, and the starts that were completed."""
        ring, reach = self._index, self._rule.span - 1
        if not isinstance(ring, Ring):
            return tf.reshape(placed.rows, [-1])
        time = 1
        if placed.rows.shape.rank == 2:
            time = shapes.known_size(placed.rows) or tf.shape(placed.rows, tf.int64)[0]

        def newest(count: int | tf.Tensor, last: int) -> tf.Tensor:
            return last - tf.range(shapes.at_most(count, ring.length), dtype=tf.int64)

        lookback = self._steps.lookback
        if self._rule.span <= _SHORT_SPAN:
            offsets = newest(time + reach + lookback, lookback - 1)
        else:
            offsets = tf.concat(
                [newest(time + lookback, lookback - 1), newest(time, -1 - reach)], 0
            )
        at = Positions(placed.at.env, ring.end(placed.envs)).spread(offsets)
        return tf.reshape(ring.rows(at), [-1])


def _check_fit(index: StepIndex, rule: StartRule, lookback: int, reader: str) -> None:
    if not index.is_ordered and (rule.needs_order or lookback):
        raise ValueError(
            f"{reader} needs steps in time order, but MaxValueWriter keeps the best "
            "ones in no order. Use StepReader with no frame_stack, and give each "
            "item a time axis of its own; or use TrajectoryReplayBuffer."
        )
    if (needed := rule.span + lookback) > index.length:
        raise ValueError(
            f"{reader} reads {needed} steps of one env, but each env's ring holds "
            f"{index.length}. Raise capacity to at least {needed * index.num_envs}."
        )
