"""The buffer of whole episodes."""

from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tf_buffers import arguments, blocks, modes, values
from tf_buffers.buffers import base, trajectory_saving
from tf_buffers.buffers.trajectory_reads import TrajectoryReads
from tf_buffers.buffers.trajectory_state import Plan, TrajectoryState, length_rule
from tf_buffers.elements import Nest, Sample
from tf_buffers.specs import Field, Fields
from tf_buffers.storage import memory
from tf_buffers.storage.archive import Draft, Saved
from tf_buffers.storage.header import Header
from tf_buffers.writers.base import Writer
from tf_buffers.writers.round_robin import RoundRobinWriter

_INDEX = Field("index", tf.int64)


@gin.configurable(module="tf_buffers")
class TrajectoryReplayBuffer(base.Savable):
    """Keeps trajectories of any length whole, in memory that follows the steps held.

    When a newcomer would exceed `capacity` or `num_trajectories`, whole trajectories
    leave: the oldest, or with a `MaxValueWriter` the worst. Step and trajectory indices
    count from the oldest held.

    >>> buffer = TrajectoryReplayBuffer({"reward": tf.TensorSpec([])}, 100, max_length=3)
    >>> _ = buffer.append_trajectory({"reward": [1.0, 2.0]})
    >>> buffer.gather_all().info.mask.numpy().tolist()
    [[True, True, False]]

    Every call is atomic, and works eagerly, in `tf.function` and in a v1 Session. None
    compiles under XLA. Asking for more than is held, or for a bad index, raises
    `tf.errors.InvalidArgumentError`.

    Args:
        data_spec: a nest of `tf.TensorSpec`s that describes one step.
        capacity: the most steps of finished trajectories to hold.
        max_length: the most steps in a trajectory, with its boundary if that is stored.
        num_trajectories: the most trajectories to hold; by default there is no limit.
        num_envs: the envs that `add` observes.
        writer: `RoundRobinWriter()` by default. With a `MaxValueWriter`, a newcomer
            enters only if all that must leave are strictly worse. Boundaries and
            padding never count in a rank.
        include_boundary: whether to store the step of type 2 that ends an episode.
        seed: makes the draws repeatable.
        device: where the variables live and the work runs.
        name: the module's name.
    """

    @modes.without_autograph
    def __init__(
        self,
        data_spec: Nest,
        capacity: int,
        *,
        max_length: int,
        num_trajectories: int | None = None,
        num_envs: int = 1,
        writer: Writer | None = None,
        include_boundary: bool = True,
        seed: int | None = None,
        device: str | None = None,
        name: str | None = None,
    ):
        super().__init__(device, name)
        if num_trajectories is not None:
            num_trajectories = arguments.whole_number("num_trajectories", num_trajectories)
        arguments.one_of("include_boundary", include_boundary, (True, False))
        plan = self._plan = Plan(
            Fields(data_spec),
            arguments.whole_number("capacity", capacity),
            arguments.whole_number("max_length", max_length),
            num_trajectories,
            arguments.whole_number("num_envs", num_envs),
            RoundRobinWriter() if writer is None else writer,
            bool(include_boundary),
            seed,
        )
        arguments.instance("writer", plan.writer, Writer, "MaxValueWriter()")
        if plan.max_length > plan.capacity:
            raise ValueError(
                f"max_length is {plan.max_length}, but capacity is {plan.capacity}. Capacity "
                "counts steps, and must have room for the longest trajectory."
            )
        self._header = Header(
            **trajectory_saving.describe(plan),
            capacity=plan.capacity,
            max_length=plan.max_length,
            num_trajectories=plan.max_count,
            fields=[field.layout() for field in plan.fields],
        )
        self._state = memory.allocate(lambda: TrajectoryState(plan, self._lock), device)
        self._reads = TrajectoryReads(plan, self._state, self._lock)

    @property
    def capacity(self) -> int:
        """The most steps of finished trajectories held."""
        return self._plan.capacity

    @property
    def max_length(self) -> int:
        """The most steps in a trajectory."""
        return self._plan.max_length

    @property
    def num_envs(self) -> int:
        """The number of envs that `add` observes."""
        return self._plan.num_envs

    @property
    def data_spec(self) -> Nest:
        """The spec of one step, with a `tf.TensorSpec` at each leaf."""
        return self._plan.fields.spec

    @property
    def trajectory_num(self) -> tf.Tensor:
        """The number of trajectories held."""
        return self._read("count")

    @modes.without_autograph
    def add(self, step: Nest, *, env: Any = None, mask: Any = None) -> tf.Tensor:
        """Adds one step for each env, and stores the episodes that end. This is the observer.

        An episode that outgrows `max_length`, or is abandoned by a reset, is dropped and
        counted in `stats()`. The arguments are those of `ReplayBuffer.add`.

        Returns:
            For each env, the id of the first step of the trajectory that this call
            stored, or -1.
        """
        block = blocks.parse(self._plan.fields, self.num_envs, step, env, mask)
        data, packed = self._state.table.packing.send(block.leaves, 1)
        return self._run(
            self._state.add, block.env, block.mask, *data, packed=packed, bare=block.bare
        )

    @modes.without_autograph
    def append_trajectory(self, steps: Nest) -> tf.Tensor:
        """Stores `[time, ...]` steps, or a list of steps, as one trajectory.

        Returns:
            The id of its first step, or -1 if the writer refused it.
        """
        plan = self._plan
        leaves = _trajectory_leaves(plan.fields, steps)
        length = leaves[0].shape[1]
        longest = plan.max_length + (not plan.include_boundary and plan.boundary_field is not None)
        if length is not None and not 0 < length <= longest:
            raise ValueError(f"{length_rule(plan)} {length}.")
        data, packed = self._state.table.packing.send(leaves, 2)
        return self._run(self._state.append, *data, packed=packed)

    @modes.without_autograph
    def sample(self, num_samples: int = 1, num_steps: int = 1) -> Sample:
        """Draws steps, or whole runs of `num_steps` inside a trajectory, without replacement.

        The data is `[num_samples, ...]`, with a time axis if `num_steps` is above 1.
        """
        count = base.count_input("num_samples", num_samples)
        return self._read(
            "draw_steps", count, length=arguments.whole_number("num_steps", num_steps)
        )

    @modes.without_autograph
    def sample_indices(self, indices: Any, num_steps: int = 1) -> Sample:
        """Is `sample` for these step indices. A run that meets its trajectory's end is padded."""
        length = arguments.whole_number("num_steps", num_steps)
        return self._read("index_steps", values.indices("indices", indices), length=length)

    @modes.without_autograph
    def sample_trajectories(self, num_samples: int = 1) -> Sample:
        """Draws `[num_samples, max_length, ...]` trajectories, uniformly without replacement."""
        return self._read("draw_trajectories", base.count_input("num_samples", num_samples))

    @modes.without_autograph
    def sample_indices_trajectory(self, indices: Any) -> Sample:
        """Is `sample_trajectories` for these trajectory indices."""
        return self._read("index_trajectories", values.indices("indices", indices))

    @modes.without_autograph
    def sample_trajectories_portion(
        self, num_samples: int = 1, portion_length: int = 1, *, pad: bool = False
    ) -> Sample:
        """Draws `[num_samples, portion_length, ...]` portions, with replacement.

        It picks a trajectory in proportion to its length, among those long enough, and
        then a uniform start. With `pad`, shorter ones are drawn too, whole and padded.
        """
        count = base.count_input("num_samples", num_samples)
        length = arguments.whole_number("portion_length", portion_length)
        return self._read("draw_portions", count, length=length, pad=bool(pad))

    @modes.without_autograph
    def sample_indices_portion(self, indices: Any, portion_length: int = 1) -> Sample:
        """Returns the portions that start at these step indices, moved back to fit."""
        length = arguments.whole_number("portion_length", portion_length)
        return self._read("index_portions", values.indices("indices", indices), length=length)

    @modes.without_autograph
    def get_trajectory(self, index: Any) -> Nest:
        """Returns the `[time, ...]` steps of one trajectory, with no padding."""
        return self._read("trajectory", _index(index))

    @modes.without_autograph
    def gather_all(self) -> Sample:
        """Returns every trajectory, oldest first, as `[trajectory_num, max_length, ...]`."""
        return self._read("all_trajectories")

    @modes.without_autograph
    def as_dataset(self, batch_size: int, portion_length: int | None = None) -> tf.data.Dataset:
        """Returns an endless dataset of `(data, info)`: portions, or else whole trajectories.

        It may be built while the buffer is empty, and never reads ahead.
        """
        base.count_input("batch_size", batch_size)
        if portion_length is None:
            return base.on_demand(base.draws(lambda: self.sample_trajectories(batch_size)))
        length = arguments.whole_number("portion_length", portion_length)
        return base.on_demand(
            base.draws(lambda: self.sample_trajectories_portion(batch_size, length))
        )

    @modes.without_autograph
    def can_sample(self, batch_size: int = 1) -> tf.Tensor:
        """Returns whether `batch_size` steps are held. For trajectories, see `trajectory_num`."""
        return self._read("can_sample", base.count_input("batch_size", batch_size))

    @modes.without_autograph
    def size(self) -> tf.Tensor:
        """Returns the number of steps in finished trajectories."""
        return self._read("size")

    @modes.without_autograph
    def stats(self) -> dict[str, tf.Tensor]:
        """Returns the counts of `ReplayBuffer.stats`.

        `rejected`, `invalid` and `dropped_episodes` count trajectories, not steps.
        """
        return self._run(self._state.stats)

    @modes.without_autograph
    def clear(self) -> tf.Tensor:
        """Forgets the finished trajectories, and returns their steps. Open episodes stay."""
        return self._run(self._state.clear)

    def __len__(self) -> int:
        self._need_eager("len", "In a graph, use size().")
        return int(self.size())

    def __bool__(self) -> bool:
        # TensorFlow asks for the truth of modules while tracing, where `len` cannot run.
        return True

    @modes.without_autograph
    def __getitem__(self, index: Any) -> Nest:
        return self._read("step", _index(index))

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        names = ("capacity", "max_length", "num_trajectories", "num_envs", "writer")
        return self._summary(self._state.log.size, **{n: getattr(self._plan, n) for n in names})

    @modes.without_autograph
    def _read(self, read: str, *inputs: Any, **options: Any) -> Any:
        return self._run(self._reads.locked, *inputs, read=read, **options)

    def _run(self, method: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        if not tf.executing_eagerly() and modes.in_xla():
            raise ValueError(
                "TrajectoryReplayBuffer cannot run under jit_compile=True, since its shapes "
                'vary. Call it outside, or use ReplayBuffer with WindowReader(episodes="pad").'
            )
        return self._calls.run(method, *inputs, **options)

    def _export(self, draft: Draft) -> dict[str, Any]:
        return trajectory_saving.export(self._plan, self._state, draft)

    def _importer(self, saved: Saved) -> Callable[[], None]:
        return trajectory_saving.importer(self._plan, self._state, saved)


def _index(index: Any) -> values.Value:
    return values.conform(values.integers("index", index), _INDEX, ())


def _trajectory_leaves(fields: Fields, steps: Nest) -> list[values.Value]:
    """Returns the `[1, time, ...]` leaves of a nest of steps, or of a sequence of steps."""
    if fields.fits(steps) or not isinstance(steps, list | tuple) or hasattr(steps, "_fields"):
        return blocks.parse(fields, 1, steps, timed=True).leaves
    if not steps:
        return [np.empty((1, 0, *field.shape), field.numpy_dtype) for field in fields]
    by_field = zip(*(blocks.parse(fields, 1, step).leaves for step in steps), strict=True)
    return [(tf.stack if any(map(tf.is_tensor, f)) else np.stack)(f, 1) for f in by_field]
