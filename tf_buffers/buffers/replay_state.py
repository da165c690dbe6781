"""The state of a `ReplayBuffer`, and the ops that work on it."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tf_buffers import blocks, modes
from tf_buffers.buffers.base import static
from tf_buffers.elements import Sample, SampleInfo
from tf_buffers.ops import masks, shapes
from tf_buffers.readers.base import Reader
from tf_buffers.readers.frame_stack import FrameStack
from tf_buffers.samplers.base import Draw, Sampler
from tf_buffers.specs import Fields
from tf_buffers.storage.counters import Counters
from tf_buffers.storage.items import Items
from tf_buffers.storage.lock import Lock
from tf_buffers.storage.packing import Packing
from tf_buffers.storage.random import Random, Stream
from tf_buffers.storage.slots import Positions
from tf_buffers.storage.starts import Drawable
from tf_buffers.storage.steps import Steps
from tf_buffers.writers.base import Writer


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a `ReplayBuffer` was asked to be."""

    fields: Fields
    capacity: int
    num_envs: int
    writer: Writer
    reader: Reader
    sampler: Sampler
    frame_stack: FrameStack | None
    seed: int | None


class ReplayState(tf.Module):
    """Wires the parts together. Each method builds the ops of one atomic call.

    Arguments are tensors that the buffer has checked as far as Python can.
    """

    def __init__(self, plan: Plan, lock: Lock):
        super().__init__(name="replay")
        self._lock = lock
        self._num_envs = plan.num_envs
        self._reader = plan.reader
        self.packing = Packing(plan.fields)
        rule = plan.reader._rule(plan.fields)
        user = repr(plan.reader)
        self.counters = Counters()
        self.slots = plan.writer._slots(plan.fields, plan.capacity, plan.num_envs, self.counters)
        if plan.frame_stack is None:
            self.steps = Steps(plan.fields, self.slots)
        else:
            self.steps = plan.frame_stack._steps(plan.fields, self.slots)
            user += f" with {plan.frame_stack!r}"
        self.items = Items(self.steps, rule, user)
        self.draws = plan.sampler._draws(self.items)
        self.random = Random(plan.seed)
        self._nothing_to_draw = (
            f"There is nothing to draw: {user} needs {rule.describe(self.steps.lookback)}"
            f"{', with a priority above 0' if self.draws.has_priorities else ''}. Add more "
            "steps first, and ask can_sample(). Steps held:"
        )

    def write(
        self,
        env: tf.Tensor | None,
        mask: masks.Mask,
        priority: tf.Tensor | None,
        *data: tf.Tensor,
        timed: bool,
        packed: bool,
        bare: bool,
    ) -> tf.Tensor:
        """Writes a `Block`, whose `data` is its leaves, or columns if `packed`."""
        outer = [self._num_envs if env is None else None, *[None] * timed]
        leaves = self.packing.receive(data, outer, packed)
        like = shapes.outer_zeros(leaves[0], len(outer))

        env, env_is_good = blocks.check_envs(env, self._num_envs)
        leaves, is_storable = self.steps.encode(leaves, len(outer), mask)
        invalid = None
        if (good := masks.both(env_is_good, is_storable)) is not None:
            mask = masks.dense(mask, like)
            invalid, mask = mask & ~good, mask & good
        is_ready = packed and not self.steps.lookback
        columns = data if is_ready else self.steps.table.packing.pack(leaves, len(outer))
        ranks = self.slots.rank(leaves, len(outer))
        step_type = self.steps.fields.step_type
        step_types = None if step_type is None else leaves[step_type]

        def write() -> tf.Tensor:
            # The bookkeeping runs time first, which is the order of arrival.
            swap = shapes.swap_outer
            placed = self.slots.place(swap(like), env, swap(mask), swap(ranks))
            self.steps.table.write(swap(placed.rows), columns, swap(placed.held))
            self.items.starts.record(placed, swap(step_types))
            self.draws.record(placed, swap(priority))
            if invalid is not None:
                self.counters.add(invalid=invalid)
            ids = swap(placed.ids)
            return tf.squeeze(ids, 0) if bare else ids

        return self._lock.hold(write)

    def sample(self, batch_size: tf.Tensor, beta: tf.Tensor | None) -> Sample:
        def sample() -> Sample:
            drawable, mass, stream, can_draw = self._prepare_draw()
            at, valid = self.draws.draw(drawable, static(batch_size), stream)
            return self.read(Draw(at, masks.both(valid, can_draw)), mass, beta)

        return self._lock.hold(sample)

    def begin_pass(self) -> tf.Tensor:
        def begin() -> tf.Tensor:
            drawable, _, stream, _ = self._prepare_draw()
            return self.draws.begin_pass(drawable, stream)

        return self._lock.hold(begin)

    def continue_pass(
        self, ids: tf.Tensor, place: tf.Tensor, batch_size: tf.Tensor
    ) -> tuple[Sample, tf.Tensor]:
        def draw(drawable: Drawable) -> tuple[Sample, tf.Tensor]:
            mass = self.draws.mass(drawable)
            drawn, next_place = self.draws.continue_pass(drawable, ids, place, static(batch_size))
            return self.read(drawn, mass, None), next_place

        return self._with_drawable(draw)

    def gather(self, ids: tf.Tensor, beta: tf.Tensor | None) -> Sample:
        def gather(drawable: Drawable) -> Sample:
            at = self.slots.locate(ids)
            return self.read(Draw(at, drawable.contains(at)), self.draws.mass(drawable), beta)

        return self._with_drawable(gather)

    def gather_all(self) -> Sample:
        def gather_all() -> Sample:
            at, mask = self.slots.in_order(self.steps.first_readable(self.slots.bounds()[0]))
            # One more step, so that even an empty lane has a first.
            ids = tf.pad(
                masks.select(mask, self.slots.ids(at), -1), [[0, 0], [0, 1]], constant_values=-1
            )
            ones = tf.cast(ids[:, 0] >= 0, tf.float32)
            return Sample(self.steps.read(at, mask), SampleInfo(ids[:, 0], ones, ones, mask))

        return self._lock.hold(gather_all)

    def update_priorities(self, ids: tf.Tensor, priorities: tf.Tensor) -> tf.Tensor:
        def update() -> tf.Tensor:
            at = self.slots.locate(ids)
            held, finite = self.slots.holds(at), tf.math.is_finite(priorities)
            self.draws.update(at, priorities, held & finite)
            self.counters.add(stale_updates=~held, invalid=held & ~finite)
            return masks.count(held & finite)

        return self._lock.hold(update)

    def can_sample(self, batch_size: tf.Tensor) -> tf.Tensor:
        def can_sample(drawable: Drawable) -> tf.Tensor:
            enough = drawable.count >= tf.cast(batch_size, tf.int64)
            return enough & (self.draws.mass(drawable) > 0)

        return self._with_drawable(can_sample)

    def size(self) -> tf.Tensor:
        return self._lock.hold(self.slots.size)

    def num_adds(self) -> tf.Tensor:
        return self._lock.hold(self.slots.num_adds)

    def stats(self) -> dict[str, tf.Tensor]:
        def stats(drawable: Drawable) -> dict[str, tf.Tensor]:
            held = {"size": self.slots.size(), "adds": self.slots.num_adds()}
            return {**held, "drawable": drawable.count, **self.counters.read()}

        return self._with_drawable(stats)

    def clear(self) -> tf.Tensor:
        def clear() -> tf.Tensor:
            size = self.slots.size()
            self.slots.clear()
            self.items.starts.clear()
            self.draws.clear()
            return size

        return self._lock.hold(clear)

    def read(self, drawn: Draw, mass: tf.Tensor, beta: tf.Tensor | None) -> Sample:
        """Returns the items `drawn`. The caller holds the lock."""
        at = drawn.at
        valid = None if drawn.valid is None else masks.dense(drawn.valid, at.step)
        data, mask = self._reader._read(self.steps, at, valid)
        probabilities = self._probabilities(at, valid, mass)
        weights = masks.select(valid, tf.ones_like(probabilities), 0)
        if beta is not None:
            weights = importance_weights(probabilities, beta)
        ids = masks.select(valid, self.slots.ids(at), -1)
        return Sample(data, SampleInfo(ids, probabilities, weights, mask))

    def _probabilities(self, at: Positions, valid: masks.Mask, mass: tf.Tensor) -> tf.Tensor:
        shares = self.draws.shares(at)
        if shares is None:
            probabilities = tf.fill(tf.shape(at.step), 1 / tf.cast(mass, tf.float32))
        else:
            probabilities = tf.cast(tf.math.divide_no_nan(shares, mass), tf.float32)
        return masks.select(valid, probabilities, 0)

    def _prepare_draw(self) -> tuple[Drawable, tf.Tensor, Stream, masks.Mask]:
        """Returns what can be drawn, its mass, random numbers, and under XLA if there is any."""
        oldest, end = self.slots.bounds()
        drawable = self.items.drawable((oldest, end))
        mass = self.draws.mass(drawable)
        can_draw = mass > 0
        if modes.in_xla():
            self.counters.add(empty_samples=~can_draw)
            return drawable, mass, self.random.split(can_draw), can_draw
        checks = modes.require(can_draw, self._nothing_to_draw, end - oldest)
        with tf.control_dependencies(checks):
            return drawable, mass, self.random.split(), None

    def _with_drawable(self, body: Callable[[Drawable], tf.Tensor]) -> tf.Tensor:
        return self._lock.hold(lambda: body(self.items.drawable()))


def importance_weights(probabilities: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
    """Returns `probabilities ** -beta` over its largest; 0 where a probability is 0."""
    possible = probabilities > 0
    smallest = tf.reduce_min(masks.select(possible, probabilities, 1))
    return masks.select(possible, (smallest / probabilities) ** beta, 0)
