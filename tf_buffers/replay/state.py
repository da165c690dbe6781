"""The state of a `ReplayBuffer`, and the ops that work on it."""

from typing import Any

import tensorflow as tf

from tf_buffers.elements import Nest, Sample, SampleInfo
from tf_buffers.engine import Engine
from tf_buffers.inputs import new_steps
from tf_buffers.ops import masks, shapes
from tf_buffers.replay.config import ReplayConfig
from tf_buffers.runtime.atomic import Runner, atomic, traced
from tf_buffers.runtime.saved_state import SavedPerItem
from tf_buffers.runtime.variables import Variables
from tf_buffers.samplers.prioritized import Priorities
from tf_buffers.tables.frame_stack import StackedSteps
from tf_buffers.tables.index import Positions, StepIndex
from tf_buffers.tables.items import Arrivals, Items
from tf_buffers.tables.packing import Packing
from tf_buffers.tables.ranked import Ranked
from tf_buffers.tables.ring import Ring
from tf_buffers.tables.step_items import StepItems
from tf_buffers.tables.steps import Steps


class ReplayState(Engine):
    """Wires a writer, a reader and a sampler to a table of steps.

    Attributes:
        packing: how steps are sent in. The table's own differs if it stores frames.
        items: the starts among the steps.
    """

    index: StepIndex

    def __init__(self, variables: Variables, runner: Runner, config: ReplayConfig):
        super().__init__(variables, runner, config.seed)
        fields, self._config = config.fields, config
        self.packing = Packing(fields)
        self._rank = config.writer._ranker(fields, of_trajectories=False)
        if self._rank is None:
            index = self.index = Ring(variables, config.capacity, config.num_envs)
            variables.saved.append(
                SavedPerItem({"ids": tf.int64}, lambda at: [index.ids(at)], None)
            )
        else:
            self.index = Ranked(variables, config.capacity, self.counters)
        reader, rule = repr(config.reader), config.reader._rule(fields)
        if config.frame_stack is None:
            self.steps = Steps(variables, fields, self.index.capacity, self.index.rows)
        else:
            self.steps = StackedSteps(variables, fields, self.index, config.frame_stack)
            reader += f" with {config.frame_stack!r}"
        self.items = StepItems(variables, self.index, self.steps, rule, reader)
        self.sampler = config.sampler._build(variables, Items(self.index, self.items.drawable))
        self.nothing_to_draw = (
            f"There is nothing to draw: {reader} needs {rule.describe(self.steps.lookback)}"
            f"{', with a priority above 0' if isinstance(self.sampler, Priorities) else ''}. Add "
            "more steps first, and ask can_sample(). Steps held:"
        )

    @traced
    def write(
        self,
        envs: tf.Tensor | None,
        mask: masks.Mask,
        priority: tf.Tensor | None,
        *data: tf.Tensor,
        timed: bool,
        packed: bool,
        env_omitted: bool = False,
    ) -> tf.Tensor:
        """Writes `NewSteps`, whose `data` is their leaves, or columns if `packed`."""
        outer = [self._config.num_envs if envs is None else None, *[None] * timed]
        leaves = self.packing.receive(data, outer, packed)
        zeros = shapes.outer_zeros(leaves[0], len(outer))

        envs, envs_are_good = new_steps.check_envs(envs, self._config.num_envs)
        leaves, is_storable = self.steps.encode(leaves, len(outer), mask)
        invalid = None
        if (good := masks.both(envs_are_good, is_storable)) is not None:
            mask = masks.dense(mask, zeros)
            invalid, mask = mask & ~good, mask & good
        is_ready = packed and not self.steps.lookback
        columns = data if is_ready else self.steps.table.packing.pack(leaves, len(outer))
        ranks = None
        if self._rank is not None:
            ranks = self._rank([shapes.merge_outer(leaf, len(outer)) for leaf in leaves], None)
            ranks = tf.reshape(ranks, tf.shape(zeros))
        marks = self.items.marks(leaves, len(outer))

        def write() -> tf.Tensor:
            # The bookkeeping runs time first, which is the order of arrival.
            swap = shapes.swap_outer
            placed = self.index.place(swap(zeros), envs, swap(mask), swap(ranks))
            self.steps.table.write(swap(placed.rows), columns, swap(placed.held))
            visit_changed = self.items.record(placed, *map(swap, marks))
            self.sampler.record(
                Arrivals(placed.rows, placed.given, placed.held, swap(priority), visit_changed)
            )
            if invalid is not None:
                self.counters.add(invalid=invalid)
            return tf.squeeze(swap(placed.ids), 0) if env_omitted else swap(placed.ids)

        return self.runner.locked(write)

    @atomic
    def gather_all(self) -> Sample:
        at, mask = self.index.in_order(self.steps.first_readable(self.index.bounds()[0]))
        # One more step, so that even an env with none has a first.
        ids = masks.select(mask, self.index.ids(at), -1)
        ids = tf.pad(ids, [[0, 0], [0, 1]], constant_values=-1)[:, 0]
        ones = tf.cast(ids >= 0, tf.float32)
        return Sample(self.steps.read(at, mask), SampleInfo(ids, ones, ones, mask))

    @atomic
    def num_adds(self) -> tf.Tensor:
        return self.index.num_adds()

    def steps_held(self) -> tf.Tensor:
        return self.index.size()

    def shortage(self) -> list[str | tf.Tensor]:
        oldest, end = self.index.bounds()
        return [self.nothing_to_draw, end - oldest]

    def _expand(self, at: Positions, valid: masks.Mask, **shape: Any) -> tuple[Nest, tf.Tensor]:
        return self._config.reader._read(self.steps, at, valid)

    def _holds(self, at: Positions) -> tf.Tensor:
        return self.index.holds(at)

    def _counts(self) -> dict[str, tf.Tensor]:
        return {"adds": self.index.num_adds(), "drawable": self.sampler.drawable().count}

    def _forget(self) -> None:
        self.index.clear()
        self.items.starts.clear()
