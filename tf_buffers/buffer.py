"""What every buffer offers: the protocol that learners and mixtures rely on."""

from typing import Any

import tensorflow as tf

from tf_buffers import datasets
from tf_buffers.elements import Nest, Sample
from tf_buffers.inputs import conversion
from tf_buffers.inputs.fields import Field
from tf_buffers.ops.control import without_autograph
from tf_buffers.samplers.base import Sampler
from tf_buffers.samplers.epoch import EpochSampler
from tf_buffers.samplers.prioritized import PrioritizedSampler
from tf_buffers.saving.savable import Savable

_PRIORITIES = Field("priorities", tf.float32)


@without_autograph
class Buffer(Savable):
    """Checks a caller's arguments, and hands each call to an `Engine`, or to its like."""

    _engine: Any
    _config: Any  # What the buffer was asked to be: its `fields`, `sampler` and more.

    @property
    def data_spec(self) -> Nest:
        """The spec of one step, with a `tf.TensorSpec` at each leaf."""
        return self._config.fields.spec

    @property
    def num_envs(self) -> int:
        """The number of envs that write."""
        return self._config.num_envs

    @property
    def sampler(self) -> Sampler:
        """Decides which items to draw."""
        return self._config.sampler

    def gather(self, ids: Any) -> Sample:
        """Returns the items with these `[batch]` ids; one that is not drawable is masked.

        Probabilities and weights are those that a draw would give this batch.
        """
        return self._engine.gather(conversion.indices("ids", ids), self._beta())

    def update_priorities(self, ids: Any, priorities: Any) -> tf.Tensor:
        """Sets the priorities of items, and returns the number of updates applied.

        An update for an id that is gone is skipped and counted as stale, and one with
        NaN or infinity as invalid. Of repeats, the largest in magnitude wins.
        """
        self._need_priorities("update_priorities")
        ids = conversion.indices("ids", ids)
        priorities = conversion.reals("priorities", priorities)
        length = conversion.size(ids, 0)
        if not (isinstance(length, int) and priorities.shape == (length,)):
            priorities = conversion.conform(priorities, _PRIORITIES, [("len(ids)", length)])
        return self._engine.update_priorities(ids, priorities)

    def size(self) -> tf.Tensor:
        """Returns the number of steps held."""
        return self._engine.size()

    def stats(self) -> dict[str, tf.Tensor]:
        """Returns int64 counts by name. docs/api.md says what each one counts."""
        return self._engine.stats()

    def clear(self) -> tf.Tensor:
        """Forgets every step held, and returns how many there were. Ids are not used again."""
        return self._engine.clear()

    def _draw(self, batch_size: int | tf.Tensor, **shape: Any) -> Sample:
        """Draws a batch of the sampler's items."""
        return self._engine.sample(batch_size, self._beta(), **shape)

    def _dataset(self, batch_size: Any, **shape: Any) -> tf.data.Dataset:
        """Returns a dataset of such batches."""
        count, engine = conversion.count("batch_size", batch_size), self._engine
        if isinstance(self.sampler, EpochSampler):
            return datasets.passes(
                engine.begin_pass, lambda *state: engine.continue_pass(*state, count, **shape)
            )
        return datasets.endless(lambda: self._draw(count, **shape))

    def _beta(self) -> conversion.Value | None:
        return (
            self.sampler._varying_beta() if isinstance(self.sampler, PrioritizedSampler) else None
        )

    def _need_priorities(self, needed_by: str) -> None:
        if not isinstance(self.sampler, PrioritizedSampler):
            raise ValueError(
                f"{needed_by} needs priorities, but {self.sampler or 'this buffer'} keeps none. "
                "Build the buffer with sampler=PrioritizedSampler()."
            )
