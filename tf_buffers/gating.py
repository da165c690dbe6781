"""Puts a buffer's adds and draws behind the gates of its `Pacing`."""

import abc
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_buffers.ops import checks, control
from tf_buffers.pacing import CLOSED_TO_ADDS, AddFacts, Pacing
from tf_buffers.runtime.atomic import Runner, atomic, traced
from tf_buffers.runtime.waiting import Shortcut
from tf_buffers.samplers.base import SamplerState
from tf_buffers.samplers.queue import Queue
from tf_buffers.tables.steps import Steps

_NEVER_DRAWN = (
    "This batch can never be drawn. Lower the batch size, or raise capacity. Asked for, and the "
    "most items that this buffer holds:"
)


class Gating(abc.ABC):
    """The part of an `Engine` that says whether there are enough items for a call to go ahead.

    Attributes:
        sampler: chooses among the items.
        pacing: None unless calls can wait.
        most_items: how many can be drawable at once, at most.
        most_evicted: the most of them that one added step can cost. None if there is no such
            limit, or draws cost some too. A gate must then count them at every call.
        needs: says, for an error, what a draw needs.
    """

    runner: Runner
    steps: Steps
    is_open: tf.Variable
    sampler: SamplerState
    pacing: Pacing | None
    most_items: int
    most_evicted: int | None = None
    needs: str

    @atomic
    def can_sample(self, batch_size: int | tf.Tensor) -> tf.Tensor:
        count = self.sampler.drawable().count
        if self.pacing:
            return self._has_enough(count, batch_size) & self.pacing.allows_draw(count)
        return (count >= tf.cast(batch_size, tf.int64)) & (self.mass(count) > 0)

    @atomic
    def can_add(self, num_steps: int | tf.Tensor, others: tf.Tensor | None = None) -> tf.Tensor:
        if not self.pacing:
            return self.is_open.value()
        facts = self._add_facts(lambda: self._room_for_all(tf.cast(num_steps, tf.int64)), others)
        return self.pacing.allows_add(facts, is_paced=True)

    @traced
    def await_draw(self, *, batch_size: int, label: str, ends_quietly: bool) -> tf.Tensor:
        """Waits as `sample` would, but draws nothing. It returns whether a draw may go ahead."""
        self._check_batch(batch_size)
        return self.paced_draw(lambda: tf.constant(True), batch_size, label, ends_quietly)

    def paced_draw(
        self, body: Callable[[], Any], batch_size: int | tf.Tensor, label: str, ends_quietly: bool
    ) -> Any:
        """Returns `body()`, run under the lock once a draw of that size may go ahead."""
        if not (pacing := self.pacing):
            return self.runner.locked(body)

        def judge() -> tuple[tf.Tensor, tf.Tensor]:
            count = pacing.note_count(self.sampler.drawable().count)
            return count, self._has_enough(count, batch_size)

        def is_sure() -> tf.Tensor:
            count = pacing.at_least()
            return self._has_enough(count, batch_size) & pacing.allows_draw(count)

        gate = pacing.draw_gate(judge, label, self.needs, ends_quietly)
        if self.most_evicted and not checks.in_xla():
            body = control.traced_once(body)
            gate = gate._replace(shortcut=Shortcut(is_sure, body))
        return self.runner.locked(body, gate)

    def paced_add(
        self,
        body: Callable[[], tuple[tf.Tensor, tf.Tensor]],
        room: Callable[[], tuple[tf.Tensor, tf.Tensor]],
        is_paced: bool,
        others: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Returns the ids that a write gives, run under the lock once it may go ahead.

        Args:
            body: writes, and returns the ids and how many items count towards a ratio.
            room: says if the write would spare a queue's unread items, and if it ever could.
            is_paced: False for a loader, which neither waits nor counts.
            others: the drawable items of other shards.
        """
        pacing, facts = self.pacing, None

        def write() -> tuple[tf.Tensor, tf.Tensor]:
            checked = self.steps.table.check_writable()
            if not (pacing or checks.in_xla()):
                checked += checks.require(self.is_open.value(), CLOSED_TO_ADDS)
            with tf.control_dependencies(checked):
                return body()

        if not pacing:
            return self.runner.locked(lambda: write()[0])
        counts = is_paced and pacing.limiter.samples_per_insert

        def judge() -> AddFacts:
            nonlocal facts
            facts = self._add_facts(room, others)
            return facts

        def add(is_warm: tf.Tensor | None = None) -> tf.Tensor:
            if counts and is_warm is None:
                is_warm = (facts or judge()).is_warm  # XLA asks no gate.
            ids, count = write()
            pacing.note_add(count, is_warm, self.most_evicted)
            return ids

        def is_sure() -> tf.Tensor:
            return pacing.allows_any_add() & self._warmth(pacing.at_least(), others)[1]

        gate = pacing.add_gate(judge, is_paced)
        if counts and self.most_evicted and not checks.in_xla():
            write = control.traced_once(write)
            gate = gate._replace(shortcut=Shortcut(is_sure, lambda: add(tf.constant(True))))
        return self.runner.locked(add, gate)

    def mass(self, count: tf.Tensor) -> tf.Tensor:
        """Returns the total of all items' shares, given how many are drawable."""
        return count if (mass := self.sampler.mass()) is None else mass

    def _add_facts(
        self, room: Callable[[], tuple[tf.Tensor, tf.Tensor]], others: tf.Tensor | None
    ) -> AddFacts:
        assert self.pacing is not None
        count = self.pacing.note_count(self.sampler.drawable().count)
        rooms = room() if isinstance(self.sampler, Queue) else ()
        return AddFacts(*self._warmth(count, others), *rooms)

    def _warmth(self, count: tf.Tensor, others: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the items of all shards, given `count` here, and whether draws can begin."""
        assert self.pacing is not None
        total = count if others is None else count + others
        is_warm = self.pacing.is_warm(total)
        if (mass := self.mass(count)) is not total:  # Else `min_size` implies this.
            is_warm &= mass > 0
        return total, is_warm

    def _check_batch(self, batch_size: int | tf.Tensor) -> None:
        fewest = self.sampler.fewest(batch_size)
        if self.pacing and isinstance(fewest, int) and fewest > self.most_items:
            raise ValueError(f"{_NEVER_DRAWN} {fewest}, {self.most_items}.")

    def _checked_in_graph(self, batch_size: int | tf.Tensor) -> int | tf.Tensor:
        """Is `_check_batch` for a size that only the running graph knows."""
        if not (self.pacing and tf.is_tensor(fewest := self.sampler.fewest(batch_size))):
            return batch_size
        most = tf.constant(self.most_items, tf.int64)
        fits = tf.cast(fewest, tf.int64) <= most
        return checks.after(checks.require(fits, _NEVER_DRAWN, fewest, most), batch_size)

    def _has_enough(self, count: tf.Tensor, batch_size: int | tf.Tensor) -> tf.Tensor:
        has_any, fewest = self.mass(count) > 0, self.sampler.fewest(batch_size)
        if fewest is None:
            return has_any
        enough = count >= tf.cast(fewest, tf.int64)
        if self.pacing and isinstance(self.sampler, Queue):
            enough |= has_any & self.pacing.takes_short_batches()
        return enough

    @abc.abstractmethod
    def _room_for_all(self, num_steps: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Is the `room` of `paced_add`, for that many steps of each env."""
