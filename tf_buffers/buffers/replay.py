"""The buffer of steps."""

from collections.abc import Callable
from typing import Any, TypeVar

import gin
import tensorflow as tf

from tf_buffers import arguments, blocks, modes, values
from tf_buffers.buffers import base, replay_saving
from tf_buffers.buffers.replay_state import Plan, ReplayState
from tf_buffers.elements import Nest, Sample, SampleInfo
from tf_buffers.readers.base import Reader
from tf_buffers.readers.frame_stack import FrameStack
from tf_buffers.readers.step import StepReader
from tf_buffers.samplers.base import Sampler
from tf_buffers.samplers.uniform import UniformSampler
from tf_buffers.specs import Field, Fields
from tf_buffers.storage import memory
from tf_buffers.storage.archive import Draft, Saved
from tf_buffers.storage.header import Header
from tf_buffers.writers.base import Writer
from tf_buffers.writers.round_robin import RoundRobinWriter

_Result = TypeVar("_Result")
_PRIORITIES = Field("priorities", tf.float32)


@gin.configurable(module="tf_buffers")
class ReplayBuffer(base.Savable):
    """A table of steps in `tf.Variable`s, plus three independent choices.

    The writer decides which row a new step takes, the reader which steps can start an
    item and what they expand to, and the sampler which of those to draw.

    >>> buffer = ReplayBuffer({"reward": tf.TensorSpec([])}, capacity=3)
    >>> _ = buffer.extend({"reward": [1.0, 2.0, 3.0, 4.0]})
    >>> buffer.gather_all().data["reward"].numpy().tolist()
    [[2.0, 3.0, 4.0]]

    Every call is atomic, and gives the same result eagerly, in `tf.function` and in a
    v1 Session. `add`, `extend`, `sample`, `gather`, `update_priorities` and the
    counters also compile under XLA, which cannot lock: see `exclusive`.

    Args:
        data_spec: a nest of `tf.TensorSpec`s that describes one step.
        capacity: the steps to hold, over all envs. Rings round it up to a multiple of
            `num_envs`.
        num_envs: the envs that write. Each has a ring and a cursor of its own.
        writer: `RoundRobinWriter()` by default.
        reader: `StepReader()` by default.
        sampler: `UniformSampler()` by default.
        frame_stack: a `FrameStack`, to store one frame of each stacked observation.
        seed: makes the draws repeatable, in every mode alike.
        device: where the variables live and the work runs.
        name: the module's name.
    """

    @modes.without_autograph
    def __init__(
        self,
        data_spec: Nest,
        capacity: int,
        *,
        num_envs: int = 1,
        writer: Writer | None = None,
        reader: Reader | None = None,
        sampler: Sampler | None = None,
        frame_stack: FrameStack | None = None,
        seed: int | None = None,
        device: str | None = None,
        name: str | None = None,
    ):
        super().__init__(device, name)
        plan = self._plan = Plan(
            Fields(data_spec),
            arguments.whole_number("capacity", capacity),
            arguments.whole_number("num_envs", num_envs),
            RoundRobinWriter() if writer is None else writer,
            StepReader() if reader is None else reader,
            UniformSampler() if sampler is None else sampler,
            frame_stack,
            seed,
        )
        arguments.instance("writer", plan.writer, Writer, "RoundRobinWriter()")
        arguments.instance("reader", plan.reader, Reader, "WindowReader(2)")
        arguments.instance("sampler", plan.sampler, Sampler, "PrioritizedSampler()")
        if frame_stack is not None:
            arguments.instance("frame_stack", frame_stack, FrameStack, "FrameStack(4)")
        self._header = Header(
            **replay_saving.describe(plan),
            capacity=plan.capacity,
            fields=[field.layout() for field in plan.fields],
            starts=plan.reader._rule(plan.fields).layout(),
            sampler=plan.sampler._layout(),
        )
        self._state = memory.allocate(lambda: ReplayState(plan, self._lock), device)

    @property
    def capacity(self) -> int:
        """The most steps held, over all envs."""
        return self._state.slots.capacity

    @property
    def num_envs(self) -> int:
        """The number of envs that write."""
        return self._plan.num_envs

    @property
    def data_spec(self) -> Nest:
        """The spec of one step, with a `tf.TensorSpec` at each leaf."""
        return self._plan.fields.spec

    @property
    def writer(self) -> Writer:
        """Decides which row a new step takes."""
        return self._plan.writer

    @property
    def reader(self) -> Reader:
        """Decides which steps start an item, and what they expand to."""
        return self._plan.reader

    @property
    def sampler(self) -> Sampler:
        """Decides which items to draw."""
        return self._plan.sampler

    @modes.without_autograph
    def add(
        self, step: Nest, *, env: Any = None, mask: Any = None, priority: Any = None
    ) -> tf.Tensor:
        """Adds one step for each env. This is the observer for TF-Agents' drivers.

        Args:
            step: shaped `[num_envs, ...]`. A call for one env may omit that axis.
            env: the envs that the call is for: an int, or a vector of distinct ints.
            mask: shaped like the ids. False means that the env did not step.
            priority: shaped like the ids, for a `PrioritizedSampler`. Where it is not
                finite, the step gets the largest seen so far.

        Returns:
            An int64 id for each step, or -1 for one that is not held.
        """
        return self._write(self._parse(step, env, mask, priority, False), False)

    @modes.without_autograph
    def extend(
        self, steps: Nest, *, env: Any = None, mask: Any = None, priority: Any = None
    ) -> tf.Tensor:
        """Is `add` for each time step of `[num_envs, time, ...]` steps, of any length."""
        return self._write(self._parse(steps, env, mask, priority, True), True)

    @modes.without_autograph
    def sample(self, batch_size: int | tf.Tensor) -> Sample:
        """Draws `batch_size` items.

        Raises:
            tf.errors.InvalidArgumentError: there is nothing to draw. XLA cannot raise,
                so there every row is masked and `empty_samples` is counted.
        """
        count = base.count_input("batch_size", batch_size)
        return self._calls.run(self._state.sample, count, self._state.draws.beta())

    @modes.without_autograph
    def gather(self, ids: Any) -> Sample:
        """Returns the items with these `[batch]` ids; one that is not drawable is masked.

        Probabilities and weights are those that `sample` would give this batch.
        """
        ids = values.indices("ids", ids)
        return self._calls.run(self._state.gather, ids, self._state.draws.beta())

    @modes.without_autograph
    def gather_all(self) -> Sample:
        """Returns the stored steps as `[num_envs, time, ...]`, oldest first, and padded.

        With a `MaxValueWriter` they are `[1, size, ...]`, best first.
        """
        return self._calls.run(self._state.gather_all)

    @modes.without_autograph
    def as_dataset(self, batch_size: int) -> tf.data.Dataset:
        """Returns a dataset of `(data, info)` draws. It may be built while empty.

        It is endless, except that with an `EpochSampler` each pass is one fresh epoch.
        It never reads ahead. Add `.prefetch` for that, and mind that a prefetching
        dataset is another thread: see `exclusive`.
        """
        count = base.count_input("batch_size", batch_size)
        if not self._state.draws.has_passes:
            return base.on_demand(base.draws(lambda: self.sample(batch_size)))

        @modes.without_autograph
        def begin(_: tf.Tensor) -> tf.Tensor:
            return self._calls.run(self._state.begin_pass)

        @modes.without_autograph
        def batches(ids: tf.Tensor) -> tf.data.Dataset:
            @modes.without_autograph
            def advance(place: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Nest]:
                sample, place = self._calls.run(self._state.continue_pass, ids, place, count)
                return place, base.element(sample)

            return tf.data.Dataset.from_tensors(0).repeat().scan(tf.constant(0, tf.int64), advance)

        @modes.without_autograph
        def has_items(_: Nest, info: SampleInfo) -> tf.Tensor:
            return info.ids[0] >= 0

        one_pass = tf.data.Dataset.from_tensors(0).map(begin).flat_map(batches)
        return base.on_demand(one_pass.take_while(has_items))

    @modes.without_autograph
    def update_priorities(self, ids: Any, priorities: Any) -> tf.Tensor:
        """Sets the priorities of steps, and returns the number of updates applied.

        An update for an id that is gone is skipped and counted as stale, and one with
        NaN or infinity as invalid. Of repeats, the largest in magnitude wins.
        """
        return self._calls.run(self._state.update_priorities, *self._parse_update(ids, priorities))

    @modes.without_autograph
    def can_sample(self, batch_size: int | tf.Tensor = 1) -> tf.Tensor:
        """Returns whether at least `batch_size` items are drawable, so `sample` works."""
        return self._calls.run(self._state.can_sample, base.count_input("batch_size", batch_size))

    @modes.without_autograph
    def size(self) -> tf.Tensor:
        """Returns the number of steps held."""
        return self._calls.run(self._state.size)

    @modes.without_autograph
    def num_adds(self) -> tf.Tensor:
        """Returns the number of steps ever added. `clear` does not reset it."""
        return self._calls.run(self._state.num_adds)

    @modes.without_autograph
    def stats(self) -> dict[str, tf.Tensor]:
        """Returns int64 counts by name.

        - `size`, `adds`, `drawable`: steps held, steps ever added, items drawable.
        - `rejected`: items that a `MaxValueWriter` found not good enough.
        - `invalid`: NaN ranks, priority updates that are not finite, and steps that
          would have raised an error outside XLA.
        - `stale_updates`: priority updates for ids that are gone.
        - `dropped_episodes`: 0 here; see `TrajectoryReplayBuffer`.
        - `empty_samples`: calls of `sample` under XLA with nothing to draw.
        """
        return self._calls.run(self._state.stats)

    @modes.without_autograph
    def clear(self) -> tf.Tensor:
        """Forgets every step, and returns how many there were. Ids are not used again."""
        return self._calls.run(self._state.clear)

    @modes.without_autograph
    def exclusive(self, fn: Callable[[], _Result]) -> _Result:
        """Returns `fn()`, run under the buffer's lock.

        XLA cannot compile the lock, so compiled code goes without it. A program that
        also uses the buffer from another thread, such as a prefetching dataset, passes
        its `jit_compile=True` functions through here.
        """
        self._lock.refuse_locking(fn)

        def exclusive() -> _Result:
            return self._lock.hold(fn)

        return exclusive() if tf.executing_eagerly() else self._calls.run(exclusive)

    def __repr__(self) -> str:
        names = ("num_envs", "writer", "reader", "sampler", "frame_stack")
        settings = {name: getattr(self._plan, name) for name in names}
        return self._summary(self._state.slots.size, capacity=self.capacity, **settings)

    def _parse(self, data: Nest, env: Any, mask: Any, priority: Any, timed: bool) -> blocks.Block:
        if priority is not None:
            self._need_priorities("priority=")
        plan = self._plan
        return blocks.parse(plan.fields, plan.num_envs, data, env, mask, priority, timed=timed)

    def _write(self, block: blocks.Block, timed: bool) -> tf.Tensor:
        data, packed = self._state.packing.send(block.leaves, 1 + timed)
        inputs = (block.env, block.mask, block.priority, *data)
        return self._calls.run(
            self._state.write, *inputs, timed=timed, packed=packed, bare=block.bare
        )

    def _parse_update(self, ids: Any, priorities: Any) -> tuple[values.Value, values.Value]:
        self._need_priorities("update_priorities")
        ids = values.indices("ids", ids)
        priorities = values.reals("priorities", priorities)
        length = values.size(ids, 0)
        if not (isinstance(length, int) and tuple(priorities.shape) == (length,)):
            priorities = values.conform(priorities, _PRIORITIES, [("len(ids)", length)])
        return ids, priorities

    def _need_priorities(self, user: str) -> None:
        if not self._state.draws.has_priorities:
            raise ValueError(
                f"{user} needs priorities, but {self.sampler!r} keeps none. Build the "
                "buffer with sampler=PrioritizedSampler()."
            )

    def _export(self, draft: Draft) -> dict[str, Any]:
        return replay_saving.export(self._plan, self._state, draft)

    def _importer(self, saved: Saved) -> Callable[[], None]:
        return replay_saving.importer(self._plan, self._state, saved)
