"""A drop-in for TF-Agents' `TFUniformReplayBuffer`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gin
import numpy as np
import tensorflow as tf

from tf_buffers import arguments, blocks, modes
from tf_buffers.buffers import base, lockstep
from tf_buffers.elements import Nest
from tf_buffers.specs import Fields
from tf_buffers.storage import memory, table
from tf_buffers.storage.archive import Draft, Saved
from tf_buffers.storage.header import Header
from tf_buffers.storage.slots import Positions

__all__ = ["BufferInfo", "UniformReplayBuffer"]


class BufferInfo(NamedTuple):
    """What a `UniformReplayBuffer` knows about the steps that it returned.

    Attributes:
        ids: int64, one for each step. In a draw, the calls of `add_batch` between the
            last `clear` and the step's own. In an ordered pass, its row.
        probabilities: float32, one for each item drawn; `()` in an ordered pass.
    """

    ids: Any
    probabilities: Any


class _Storage(tf.Module):
    def __init__(self, fields: Fields, batch_size: int, max_length: int):
        super().__init__(name="storage")
        self.steps = lockstep.Lockstep(max_length, batch_size, None)
        self.table = table.Table(list(fields), batch_size * max_length)
        # The rings count on through a `clear`, but TF-Agents' ids start again.
        self.origin = memory.variable("origin", [], tf.int64)


@gin.configurable(module="tf_buffers.compat")
class UniformReplayBuffer(base.Savable):
    """TF-Agents' `TFUniformReplayBuffer`, on this library's storage and lock.

    Changing the class name is the whole migration. Unlike the original, every call is
    atomic, and an ordered pass keeps envs apart once the rings have wrapped. Like it,
    runs of `num_steps` cross episodes; `ReplayBuffer` has readers that do not.

    >>> buffer = UniformReplayBuffer(tf.TensorSpec([], tf.int32), batch_size=2, max_length=2)
    >>> for time in range(3):
    ...     _ = buffer.add_batch([time, 100 + time])
    >>> buffer.gather_all().numpy().tolist()
    [[1, 2], [101, 102]]

    Args:
        data_spec: a nest of `tf.TensorSpec`s that describes one step.
        batch_size: the envs that write. Each has a ring.
        max_length: the steps to hold for each env.
        scope: the prefix of the variables' names.
        device: where the variables live and the work runs.
        table_fn: must be None.
        dataset_drop_remainder: whether an ordered pass drops short batches and runs.
        dataset_window_shift: the steps between the starts of two runs of an ordered
            pass; by default their length.
        stateful_dataset: only reported back; `tf.data` no longer needs to be told.
    """

    @modes.without_autograph
    def __init__(
        self,
        data_spec: Nest,
        batch_size: int,
        max_length: int = 1000,
        scope: str = "TFUniformReplayBuffer",
        device: str | None = "cpu:*",
        table_fn: None = None,
        dataset_drop_remainder: bool = False,
        dataset_window_shift: int | None = None,
        stateful_dataset: bool = False,
    ):
        if table_fn is not None:
            raise ValueError(
                "table_fn is not supported, because this buffer packs fields into a table of "
                "its own, which its lock and its saves rely on. Leave table_fn out."
            )
        super().__init__(device, lockstep.module_name(scope))
        fields = self._fields = Fields(data_spec)
        num_envs = self._num_envs = _size("batch_size", batch_size)
        length = self._length = _size("max_length", max_length)
        self._scope = scope
        self._device = device
        self._drop_remainder = bool(dataset_drop_remainder)
        self._window_shift = _optional_size("dataset_window_shift", dataset_window_shift)
        self._stateful_dataset = stateful_dataset
        self._header = Header(
            kind="UniformReplayBuffer",
            num_envs=num_envs,
            capacity=num_envs * length,
            fields=[field.layout() for field in fields],
        )
        with self.name_scope:
            self._storage = memory.allocate(lambda: _Storage(fields, num_envs, length), device)

    @property
    def data_spec(self) -> Nest:
        """The spec of one step."""
        return self._fields.spec

    @property
    def capacity(self) -> tf.Tensor:
        """The most steps held, over all envs. As in TF-Agents, it is an int64 tensor."""
        return tf.constant(self._num_envs * self._length, tf.int64)

    @property
    def scope(self) -> str:
        """The scope that the buffer was given."""
        return self._scope

    @property
    def device(self) -> str | None:
        """Where the variables live."""
        return self._device

    @property
    def stateful_dataset(self) -> bool:
        """What the buffer was given."""
        return self._stateful_dataset

    @property
    def nbytes(self) -> int:
        """The memory that the variables take, the characters of strings aside."""
        return memory.nbytes(self.variables())

    def variables(self) -> list[tf.Variable]:
        """Returns the variables. As in TF-Agents, it is a method and not a property."""
        return list(self._storage.variables)

    @modes.without_autograph
    def add_batch(self, items: Nest) -> tf.Tensor:
        """Adds `[batch_size, ...]` steps, and returns a tensor that waits for the write."""
        leaves = blocks.parse(self._fields, self._num_envs, items).leaves
        data, packed = self._storage.table.packing.send(leaves, 1)
        return self._calls.run(self._write, *data, packed=packed)

    @modes.without_autograph
    def get_next(
        self,
        sample_batch_size: int | tf.Tensor | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
    ) -> tuple[Nest, BufferInfo]:
        """Draws steps, or runs of one env's steps, uniformly and with replacement.

        Returns:
            `[sample_batch_size, num_steps, ...]` data, without the axes given as None, and
            its info. Unless `time_stacked`, data and ids are tuples of `num_steps` each.

        Raises:
            tf.errors.InvalidArgumentError: each env has fewer than `num_steps` steps.
        """
        count = None
        if sample_batch_size is not None:
            count = base.count_input("sample_batch_size", sample_batch_size)
        length = _optional_size("num_steps", num_steps)
        leaves, ids, probabilities = self._calls.run(self._draw, count, length=length)
        if length is None or time_stacked:
            return self._fields.pack(leaves), BufferInfo(ids, probabilities)
        ids, *leaves = (tf.unstack(x, length, int(count is not None)) for x in (ids, *leaves))
        data = tuple(map(self._fields.pack, zip(*leaves, strict=True)))
        return data, BufferInfo(tuple(ids), probabilities)

    @modes.without_autograph
    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        single_deterministic_pass: bool = False,
    ) -> tf.data.Dataset:
        """Returns an endless dataset of what `get_next` gives, or one ordered pass.

        A pass covers the steps held when it begins: env after env, or `sample_batch_size`
        envs side by side, oldest step first. Do not add to a full buffer during a pass,
        or it reads new steps in the place of those that they replaced.
        """
        if _has_list(self.data_spec):
            raise ValueError(
                "data_spec has a list, which tf.data would stack into one tensor. Use tuples."
            )
        if single_deterministic_pass:
            count = _optional_size("sample_batch_size", sample_batch_size)
            places = self._ordered_pass(count, _optional_size("num_steps", num_steps))
            return base.on_demand(places.map(self._read_in_order, num_parallel_calls))

        @modes.without_autograph
        def draw(_: tf.Tensor) -> tuple[Nest, BufferInfo]:
            return self.get_next(sample_batch_size, num_steps)

        endless = tf.data.Dataset.from_tensors(0).repeat()
        return base.on_demand(endless.map(draw, num_parallel_calls))

    @modes.without_autograph
    def gather_all(self) -> Nest:
        """Returns the stored steps as `[batch_size, time, ...]`, oldest first."""
        ring = self._storage.steps.ring

        def gather_all() -> list[tf.Tensor]:
            at, _ = ring.in_order(ring.bounds()[0])
            return self._storage.table.read(ring.rows(at))

        return self._fields.pack(self._locked(gather_all))

    @modes.without_autograph
    def num_frames(self) -> tf.Tensor:
        """Returns the number of steps held, over all envs."""
        return self._locked(self._storage.steps.ring.size)

    @modes.without_autograph
    def clear(self) -> tf.Tensor:
        """Forgets every step, and returns how many there were."""
        steps = self._storage.steps

        def clear() -> tf.Tensor:
            size = steps.ring.size()
            table.assign(self._storage.origin, steps.bounds()[1])
            steps.ring.clear()
            return size

        return self._locked(clear)

    def __repr__(self) -> str:
        size = self._storage.steps.ring.size
        return self._summary(size, batch_size=self._num_envs, max_length=self._length)

    def _locked(self, body: Callable[..., Any], *inputs: Any) -> Any:
        """Returns `body(*inputs)`, run as one atomic call."""

        def call(*tensors: tf.Tensor) -> Any:
            return self._lock.hold(lambda: body(*tensors))

        call.__name__ = body.__name__
        return self._calls.run(call, *inputs)

    def _write(self, *data: tf.Tensor, packed: bool) -> tf.Tensor:
        steps, stored = self._storage.steps, self._storage.table
        _, columns = stored.packing.receive_packed(data, [self._num_envs], packed)
        return self._lock.hold(lambda: steps.write(stored, columns))

    def _draw(self, count: tf.Tensor | None, length: int | None) -> tuple[Any, ...]:
        storage = self._storage
        shape = tf.constant([], tf.int32) if count is None else [base.static(count)]

        def draw() -> tuple[Any, ...]:
            at, choices = storage.steps.draw(shape, length or 1, self._too_few(length or 1))
            probabilities = tf.fill(shape, 1 / tf.cast(choices, tf.float32))
            at = at if length is None else at.windows(length)
            leaves = storage.table.read(storage.steps.ring.rows(at))
            return leaves, at.step - storage.origin, probabilities

        return self._lock.hold(draw)

    def _too_few(self, needed: int) -> str:
        fix = "Call add_batch first." if needed <= self._length else "Raise max_length."
        return (
            f"UniformReplayBuffer is empty, or has fewer than the {needed} steps of each env "
            f"that this read needs. {fix} Steps held for each env:"
        )

    def _ordered_pass(self, count: int | None, length: int | None) -> tf.data.Dataset:
        """Returns the lanes and the steps of each element of an ordered pass."""
        sizes = {"sample_batch_size": count, "num_steps": length}
        limits = {"batch_size": self._num_envs, "max_length": self._length}
        for (name, size), (bound, limit) in zip(sizes.items(), limits.items(), strict=True):
            if self._drop_remainder and (size or 1) > limit:
                raise ValueError(
                    f"{name} is {size}, above {bound}={limit}, so with dataset_drop_remainder "
                    f"ALL data will be dropped. Lower {name}."
                )
        # Runs that lie side by side are always whole, as in TF-Agents.
        whole = self._drop_remainder or count is not None

        def held() -> tuple[tf.Tensor, tf.Tensor]:
            oldest, end = self._storage.steps.bounds()
            checks = modes.require(end > oldest, self._too_few(1), end - oldest)
            return modes.after(checks, oldest), end

        @modes.without_autograph
        def begin(_: tf.Tensor) -> tf.data.Dataset:
            oldest, end = self._locked(held)
            steps = tf.data.Dataset.range(oldest, end)
            if length is not None:
                steps = steps.window(length, self._window_shift).flat_map(
                    modes.without_autograph(lambda run: run.batch(length, whole))
                )
            lanes = tf.data.Dataset.range(self._num_envs)
            if count is not None:
                lanes = lanes.batch(count, self._drop_remainder)

            @modes.without_autograph
            def along(lane: tf.Tensor) -> tf.data.Dataset:
                lane = lane if length is None else lane[..., None]
                return tf.data.Dataset.zip((tf.data.Dataset.from_tensors(lane).repeat(), steps))

            return lanes.flat_map(along)

        return tf.data.Dataset.from_tensors(0).flat_map(begin)

    @modes.without_autograph
    def _read_in_order(self, lane: tf.Tensor, step: tf.Tensor) -> tuple[Nest, BufferInfo]:
        storage = self._storage
        rows = storage.steps.ring.rows

        def read_in_order(lane: tf.Tensor, step: tf.Tensor) -> tuple[Any, ...]:
            leaves = storage.table.read(rows(Positions(lane, step)))
            return leaves, rows(Positions(lane, step - storage.origin))

        leaves, ids = self._locked(read_in_order, lane, step)
        return self._fields.pack(leaves), BufferInfo(ids, ())

    def _export(self, draft: Draft) -> dict[str, Any]:
        storage = self._storage
        draft.append("origin", storage.origin.value())
        rings = storage.steps.export(storage.table, list(self._fields), draft)
        return {"kind": "UniformReplayBuffer", **rings}

    def _importer(self, saved: Saved) -> Callable[[], None]:
        base.expect_kind(saved, kind="UniformReplayBuffer", num_envs=self._num_envs)
        storage = self._storage
        load_rings = storage.steps.importer(list(self._fields), saved)
        origin = saved.read("origin", np.int64, [])

        def load() -> None:
            load_rings(storage.table)
            table.assign(storage.origin, origin)

        return load


def _size(name: str, value: Any) -> int:
    """Returns a positive size, which TF-Agents' users also give as a constant tensor."""
    known = tf.get_static_value(value) if tf.is_tensor(value) else None
    return arguments.whole_number(name, value if known is None else known.tolist())


def _optional_size(name: str, value: Any) -> int | None:
    return None if value is None else _size(name, value)


def _has_list(spec: Nest) -> bool:
    if isinstance(spec, Mapping):
        spec = tuple(spec.values())
    return isinstance(spec, list) or (isinstance(spec, tuple) and any(map(_has_list, spec)))
