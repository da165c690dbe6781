"""The buffer that needs no spec."""

from collections.abc import Callable, Iterable
from typing import Any

import gin
import tensorflow as tf

from tf_buffers import arguments, modes, values
from tf_buffers.buffers import base, lockstep
from tf_buffers.buffers.circular_layout import Layout
from tf_buffers.buffers.circular_table import LateTable
from tf_buffers.elements import Nest
from tf_buffers.ops import masks
from tf_buffers.specs import Field
from tf_buffers.storage import memory
from tf_buffers.storage.archive import Draft, Saved
from tf_buffers.storage.slots import Positions
from tf_buffers.storage.table import Table

_CONDITION = Field("condition", tf.bool)


@gin.configurable(module="tf_buffers")
class CircularBuffer(base.Savable):
    """One ring of elements, with the interface of efficient-hrl's buffer.

    An element is a list, tuple, dict or namedtuple of items, with no batch axis. The
    first one fixes their names, shapes and dtypes. A list's items are named "0", "1" and
    so on, and a plain dict's are sorted. An item is a tensor, or a nest of them.

    >>> buffer = CircularBuffer(buffer_size=3)
    >>> for value in range(4):
    ...     _ = buffer.add({"state": value, "done": False})
    >>> buffer.gather_nstep(2, [1, 2], keys=["state"])[0].numpy().tolist()
    [[1, 2], [2, 3]]

    Every call is atomic, and works eagerly, in `tf.function` and in a v1 Session. XLA
    can neither lock nor raise: there a read that would be an error gives padding.

    Args:
        buffer_size: the elements to hold.
        scope: the prefix of the variables' names. Buffers may share one.
        data_spec: an element of `tf.TensorSpec`s, to allow reads before the first add.
        seed: makes the draws repeatable, in every mode alike.
    """

    @modes.without_autograph
    def __init__(
        self,
        buffer_size: int = 1000,
        scope: str = "replay_buffer",
        data_spec: Nest = None,
        seed: int | None = None,
    ):
        super().__init__(None, lockstep.module_name(scope))
        size = arguments.whole_number("buffer_size", buffer_size)
        self._scope = scope
        with memory.outside_traces(None), self.name_scope:
            self._steps = lockstep.Lockstep(size, 1, seed)
            self._elements = LateTable(size)
        if data_spec is not None:
            self._elements.allocate(Layout(data_spec))

    @property
    def buffer_size(self) -> int:
        """The most elements held."""
        return self._steps.ring.capacity

    @property
    def scope(self) -> str:
        """The scope that the buffer was given."""
        return self._scope

    @property
    def num_adds(self) -> tf.Tensor:
        """The same as `get_num_adds()`."""
        return self.get_num_adds()

    @modes.without_autograph
    def add(self, tensors: Nest) -> tf.Tensor:
        """Adds one element, and returns how many were added before it.

        Raises:
            ValueError: its names, shapes or dtypes differ from the first element's.
        """
        return self._add(tensors, None)

    @modes.without_autograph
    def maybe_add(self, tensors: Nest, condition: Any) -> tf.Tensor:
        """Is `add` if the bool `condition` holds, and otherwise returns -1."""
        condition = values.conform(values.convert(condition, _CONDITION), _CONDITION, ())
        return self._add(tensors, condition[None])

    @modes.without_autograph
    def get_random_batch(
        self, batch_size: int | tf.Tensor, keys: Iterable[str] | None = None, num_steps: int = 1
    ) -> list[Nest]:
        """Draws elements, or runs of consecutive ones, uniformly and with replacement.

        Returns:
            An item for each of `keys`, by default all: `[batch_size, ...]`, or
            `[batch_size, num_steps, ...]` if `num_steps` is above 1.

        Raises:
            tf.errors.InvalidArgumentError: fewer than `num_steps` elements are held.
        """
        count = base.count_input("batch_size", batch_size)
        num_steps = self._run_length(num_steps)
        return self._items(self._draw, count, keys, num_steps if num_steps > 1 else None)

    @modes.without_autograph
    def gather(self, indices: Any, keys: Iterable[str] | None = None) -> list[Nest]:
        """Returns, for each of `keys`, the items at the ring positions `indices`.

        Raises:
            tf.errors.InvalidArgumentError: a position holds no element.
        """
        return self._items(self._gather, _positions(indices), keys, None)

    @modes.without_autograph
    def gather_nstep(
        self, num_steps: int, indices: Any, keys: Iterable[str] | None = None
    ) -> list[Nest]:
        """Is `gather` of the `[len(indices), num_steps, ...]` runs that begin at `indices`.

        A run may wrap round the end of the ring, but not pass the newest element.
        """
        return self._items(self._gather, _positions(indices), keys, self._run_length(num_steps))

    @modes.without_autograph
    def get_position(self) -> tf.Tensor:
        """Returns the ring position last written, or -1 if there is none."""

        def position() -> tf.Tensor:
            oldest, end = self._lock.hold(self._steps.bounds)
            return masks.select(end > oldest, (end - 1) % self.buffer_size, -1)

        return self._calls.run(position)

    @modes.without_autograph
    def get_num_adds(self) -> tf.Tensor:
        """Returns the number of elements ever added."""

        def num_adds() -> tf.Tensor:
            return self._lock.hold(self._steps.ring.num_adds)

        return self._calls.run(num_adds)

    def get_num_tensors(self) -> int:
        """Returns the number of items in an element, or 0 before the first add."""
        layout = self._elements.layout
        return len(layout.names) if layout else 0

    def __repr__(self) -> str:
        layout = self._elements.layout
        return self._summary(
            self._steps.ring.size,
            buffer_size=self.buffer_size,
            scope=self.scope,
            keys=layout.names if layout else None,
        )

    @property
    def _table(self) -> Table:
        table = self._elements.table
        assert table is not None, "Every caller has made sure of the layout."
        return table

    def _add(self, element: Nest, mask: values.Value | None) -> tf.Tensor:
        leaves = self._elements.accept(element)
        data, packed = self._table.packing.send(leaves, 1)
        return self._calls.run(self._write, mask, *data, packed=packed)

    def _write(self, mask: masks.Mask, *data: tf.Tensor, packed: bool) -> tf.Tensor:
        table = self._table
        _, columns = table.packing.receive_packed(data, [1], packed)
        return self._lock.hold(lambda: self._steps.write(table, columns, mask))[0]

    def _run_length(self, num_steps: int) -> int:
        num_steps = arguments.whole_number("num_steps", num_steps)
        if num_steps > self.buffer_size:
            raise ValueError(
                f"num_steps is {num_steps}, but the buffer holds at most {self.buffer_size} "
                "elements. Lower it, or raise buffer_size."
            )
        return num_steps

    def _items(
        self, read: Callable[..., Any], which: Any, keys: Iterable[str] | None, length: int | None
    ) -> list[Nest]:
        """Runs `_draw` or `_gather`, and returns the items that `keys` names."""
        layout = self._elements.layout
        if layout is None:
            raise ValueError(
                "This buffer does not know its elements yet. Call add() before reading (in a "
                "graph, building the op is enough), or give it a data_spec."
            )
        names = layout.select(keys)
        _, *leaves = self._calls.run(read, which, length=length, only=layout.indices(names))
        return layout.pack(names, leaves)

    def _draw(self, count: tf.Tensor, length: int | None, only: tuple[int, ...]) -> list[tf.Tensor]:
        too_few = f"This batch needs {length or 1} or more elements. Add some first. Elements held:"

        def draw() -> list[tf.Tensor]:
            at, choices = self._steps.draw([base.static(count)], length or 1, too_few)
            return self._read(at, tf.broadcast_to(choices > 0, tf.shape(at.step)), length, only)

        return self._lock.hold(draw)

    def _gather(
        self, positions: tf.Tensor, length: int | None, only: tuple[int, ...]
    ) -> list[tf.Tensor]:
        size = self.buffer_size
        rule = f"indices must be positions from 0 to {size - 1} that hold an element"
        if length and length > 1:
            rule += f" and are followed by {length - 1} or more newer ones"

        def gather() -> list[tf.Tensor]:
            oldest, end = self._steps.bounds()
            at = self._steps.ring.occupants(positions % size)
            good = (positions >= 0) & (positions < size)
            good &= (at.step >= oldest) & (at.step + (length or 1) <= end)
            checks = modes.require(
                tf.reduce_all(good),
                f"{rule}. See get_position(). Elements held, and the indices given:",
                end - oldest,
                positions,
            )
            return self._read(at._replace(step=modes.after(checks, at.step)), good, length, only)

        return self._lock.hold(gather)

    def _read(
        self, at: Positions, good: tf.Tensor, length: int | None, only: tuple[int, ...]
    ) -> list[tf.Tensor]:
        """Returns the rows, which carry the checks even if `only` is empty, and their fields."""
        if length is not None:
            at, good = at.windows(length), good[..., None]
        rows = self._steps.ring.rows(at)
        leaves = self._table.read(rows, good if modes.in_xla() else None, only)
        return [rows, *(leaves[index] for index in only)]

    def _export(self, draft: Draft) -> dict[str, Any]:
        layout = self._elements.layout
        rings = self._steps.export(
            self._elements.table, list(layout.fields if layout else ()), draft
        )
        return {"kind": "CircularBuffer", **rings, "items": layout.describe() if layout else None}

    def _importer(self, saved: Saved) -> Callable[[], None]:
        base.expect_kind(saved, kind="CircularBuffer")
        layout = None
        if (items := saved.description.get("items")) is not None:
            try:
                layout = self._elements.layout or Layout.from_description(items)
            except (KeyError, TypeError, ValueError, RecursionError) as error:
                raise saved.misdescribed(f"its items are malformed ({error!r})") from None
        load_rings = self._steps.importer(list(layout.fields if layout else ()), saved)

        def load() -> None:
            if layout is not None:
                self._elements.allocate(layout, is_restored=True)
            load_rings(self._elements.table)

        return load


def _positions(indices: Any) -> values.Value:
    """Returns `indices` as int64 of any shape; one of unknown rank must be a vector."""
    indices = values.integers("indices", indices)
    return values.indices("indices", indices) if values.rank(indices) is None else indices
