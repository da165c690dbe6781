"""The calls that are the same whether items are starts among steps or whole trajectories."""

import abc
from typing import Any

import tensorflow as tf

from tf_buffers.elements import Nest, Sample, SampleInfo
from tf_buffers.ops import checks, masks
from tf_buffers.runtime.atomic import Runner, atomic, traced
from tf_buffers.runtime.counters import Counters
from tf_buffers.runtime.random import Random
from tf_buffers.runtime.variables import Variables
from tf_buffers.samplers.base import SamplerState
from tf_buffers.samplers.epoch import Epochs
from tf_buffers.samplers.prioritized import Priorities, checked_beta
from tf_buffers.tables.index import Index, Positions
from tf_buffers.tables.steps import Steps


class Engine(abc.ABC):
    """The state of a buffer. Each `traced` or `atomic` method builds the ops of one call.

    Arguments are checked as far as Python can. `shape` options go on to `_expand`.

    Attributes:
        index: of the items.
        steps: the data.
        sampler: chooses among the items.
    """

    index: Index
    steps: Steps
    sampler: SamplerState

    def __init__(self, variables: Variables, runner: Runner, seed: int | None):
        self.runner = runner
        self.counters = Counters(variables)
        self.random = Random(variables, seed)

    @traced
    def sample(self, batch_size: int | tf.Tensor, beta: tf.Tensor | None, **shape: Any) -> Sample:
        beta = checked_beta(beta)

        def sample() -> Sample:
            drawn, can_draw = self.draw(batch_size, beta, checks.in_xla(), **shape)
            if checks.in_xla():
                self.counters.add(empty_samples=~can_draw)
            checks.require(can_draw, *self.shortage())
            return drawn

        return self.runner.locked(sample)

    @atomic
    def begin_pass(self) -> tf.Tensor:
        assert isinstance(self.sampler, Epochs)
        drawable = self.sampler.drawable()
        with tf.control_dependencies(checks.require(drawable.count > 0, *self.shortage())):
            return self.sampler.begin_pass(drawable, self.random.split())

    @atomic
    def continue_pass(
        self, ids: tf.Tensor, place: tf.Tensor, batch_size: int | tf.Tensor, **shape: Any
    ) -> tuple[Sample, tf.Tensor, tf.Tensor]:
        assert isinstance(self.sampler, Epochs)
        drawable = self.sampler.drawable()
        at, valid, place = self.sampler.continue_pass(drawable, ids, place, batch_size)
        return self.items_at(at, valid, drawable.count, None, **shape), place, valid[0]

    @traced
    def gather(self, ids: tf.Tensor, beta: tf.Tensor | None) -> Sample:
        beta = checked_beta(beta)

        def gather() -> Sample:
            at, drawable = self.index.locate(ids), self.sampler.drawable()
            return self.items_at(at, drawable.contains(at), self.sampler.mass(drawable), beta)

        return self.runner.locked(gather)

    @atomic
    def update_priorities(self, ids: tf.Tensor, priorities: tf.Tensor) -> tf.Tensor:
        assert isinstance(self.sampler, Priorities)
        at = self.index.locate(ids)
        held, finite = self._holds(at), tf.math.is_finite(priorities)
        self.sampler.update(at, priorities, held & finite)
        self.counters.add(stale_updates=~held, invalid=held & ~finite)
        return masks.count(held & finite)

    @atomic
    def can_sample(self, batch_size: int | tf.Tensor) -> tf.Tensor:
        drawable = self.sampler.drawable()
        enough = drawable.count >= tf.cast(batch_size, tf.int64)
        return enough & (self.sampler.mass(drawable) > 0)

    @atomic
    def size(self) -> tf.Tensor:
        return self.steps_held()

    @atomic
    def stats(self) -> dict[str, tf.Tensor]:
        return {"size": self.steps_held(), **self._counts(), **self.counters.read()}

    @atomic
    def clear(self) -> tf.Tensor:
        size = self.steps_held()
        self._forget()
        self.sampler.clear()
        return size

    def draw(
        self, batch_size: int | tf.Tensor, beta: tf.Tensor | None, masked: bool, **shape: Any
    ) -> tuple[Sample, tf.Tensor]:
        """Returns a batch, and whether there was anything to draw. The caller holds the lock.

        If there was not, nothing changes, and the batch is padding if `masked` or else junk.
        """
        drawable = self.sampler.drawable()
        mass = self.sampler.mass(drawable)
        can_draw = mass > 0
        at, valid = self.sampler.draw(drawable, batch_size, self.random.split(can_draw))
        valid = masks.both(valid, can_draw if masked else None)
        return self.items_at(at, valid, mass, beta, **shape), can_draw

    def items_at(
        self,
        at: Positions,
        valid: masks.Mask,
        mass: tf.Tensor,
        beta: tf.Tensor | None,
        **shape: Any,
    ) -> Sample:
        """Returns the items `at`, which are drawable where `valid`. The caller holds the lock."""
        valid = None if valid is None else masks.dense(valid, at.step)
        data, mask = self._expand(at, valid, **shape)
        if (shares := self.sampler.shares(at)) is None:
            probabilities = tf.fill(tf.shape(at.step), 1 / tf.cast(mass, tf.float32))
        else:
            probabilities = tf.cast(tf.math.divide_no_nan(shares, mass), tf.float32)
        probabilities = masks.select(valid, probabilities, 0)
        if isinstance(self.sampler, Priorities):
            probabilities = tf.stop_gradient(probabilities)
            weights = self.sampler.weights(probabilities, beta)
        else:
            weights = masks.select(valid, tf.ones_like(probabilities), 0)
        ids = masks.select(valid, self.index.ids(at), -1)
        return Sample(data, SampleInfo(ids, probabilities, weights, mask))

    @abc.abstractmethod
    def steps_held(self) -> tf.Tensor:
        """Returns their number. It takes no lock."""

    @abc.abstractmethod
    def shortage(self) -> list[str | tf.Tensor]:
        """Returns the message for a draw that finds nothing."""

    @abc.abstractmethod
    def _expand(self, at: Positions, valid: masks.Mask, **shape: Any) -> tuple[Nest, tf.Tensor]:
        """Returns the data of items and its mask, with padding where they are not `valid`."""

    @abc.abstractmethod
    def _holds(self, at: Positions) -> tf.Tensor:
        """Returns which positions that `index.locate` gave are held."""

    @abc.abstractmethod
    def _counts(self) -> dict[str, tf.Tensor]:
        """Returns `adds` and `drawable`, for `stats`."""

    @abc.abstractmethod
    def _forget(self) -> None:
        """Forgets every item."""
