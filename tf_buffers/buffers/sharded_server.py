"""The part of a `ShardedReplayBuffer`'s work that runs on one parameter server."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_buffers.buffers.replay import ReplayBuffer
from tf_buffers.buffers.replay_state import ReplayState
from tf_buffers.elements import Nest, Sample
from tf_buffers.ops import masks
from tf_buffers.samplers.base import Draw
from tf_buffers.specs import Field
from tf_buffers.storage.packing import Packing

# In TensorFlow 2.15 a dataset cannot call a function on another task unless it is inlined:
# the task refuses it as "a different function with the same name". In 2.22 it can.
_INLINES_DRAWS = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22)


class Census(NamedTuple):
    """What a shard holds. `mass` is the float64 total of its items' shares in a draw."""

    size: tf.Tensor
    drawable: tf.Tensor
    mass: tf.Tensor


class Server:
    """Builds calls that run whole on the device of one shard, and speak in global ids.

    A step whose id in shard s is i has the global id `i * num_shards + s`.
    """

    def __init__(self, shard: ReplayBuffer, device: str, index: int, num_shards: int):
        self.shard = shard
        self.device = device
        self._index = index
        self._num_shards = num_shards
        self._state = shard._state
        self._lock = shard._lock

    def write(self, env: tf.Tensor, *block: Any, timed: bool) -> tf.Tensor:
        """Is `ReplayState.write`, for packed steps of envs numbered within the shard."""

        def write() -> tf.Tensor:
            # Copies, so that the shapes which `write` sets stay off the caller's tensors.
            tensors = [None if value is None else tf.identity(value) for value in (env, *block)]
            ids = self._state.write(*tensors, timed=timed, packed=True, bare=False)
            return self._global(ids)

        return self._run(write)

    def census(self) -> Census:
        """Returns what the shard holds now."""

        def census() -> Census:
            drawable = self._state.items.drawable()
            mass = tf.cast(self._state.draws.mass(drawable), tf.float64)
            return Census(self._state.slots.size(), drawable.count, mass)

        return self._fetch(lambda: self._lock.hold(census), outer_rank=0, inline=_INLINES_DRAWS)

    def fractions(self, count: tf.Tensor) -> tf.Tensor:
        """Returns `[count]` random fractions, from the shard's own random state."""

        def fractions() -> tf.Tensor:
            return self._state.random.split().fractions([count])

        return self._run(lambda: self._lock.hold(fractions), inline=_INLINES_DRAWS)

    def draw(self, count: tf.Tensor) -> Sample:
        """Draws items, with their probabilities within the shard. With none, all are masked."""

        def draw() -> Sample:
            state = self._state
            drawable = state.items.drawable()
            mass = state.draws.mass(drawable)
            at, valid = state.draws.draw(drawable, count, state.random.split())
            return self._renamed(state.read(Draw(at, masks.both(valid, mass > 0)), mass, None))

        return self._fetch(lambda: self._lock.hold(draw), outer_rank=1, inline=_INLINES_DRAWS)

    def gather(self, ids: tf.Tensor) -> Sample:
        """Returns items of this shard, with their probabilities within it."""
        return self._fetch(
            lambda: self._renamed(self._state.gather(ids // self._num_shards, None)), outer_rank=1
        )

    def gather_all(self) -> Sample:
        """Returns the steps of the shard's envs."""
        return self._run(lambda: self._renamed(self._state.gather_all()))

    def update_priorities(self, ids: tf.Tensor, priorities: tf.Tensor) -> tf.Tensor:
        """Sets the priorities of steps of this shard."""
        return self._run(lambda: self._state.update_priorities(ids // self._num_shards, priorities))

    def raise_default(self, priority: float | tf.Tensor) -> tf.Tensor:
        """Makes the priority of new steps at least `priority`, and returns it."""
        draws = self._state.draws
        return self._run(lambda: self._lock.hold(lambda: draws.raise_default(priority)))

    def count(self, method: Callable[[ReplayState], Nest]) -> Nest:
        """Returns the scalars that a method of `ReplayState` gives."""
        return self._fetch(lambda: method(self._state), outer_rank=0)

    def _global(self, ids: tf.Tensor) -> tf.Tensor:
        return masks.select(ids >= 0, ids * self._num_shards + self._index, -1)

    def _renamed(self, sample: Sample) -> Sample:
        return Sample(sample.data, sample.info._replace(ids=self._global(sample.info.ids)))

    def _fetch(self, body: Callable[[], Nest], outer_rank: int, inline: bool = False) -> Nest:
        """Is `_run`, but packs the result for the trip: each tensor costs a request."""
        traced: list[tuple[Packing, Nest]] = []

        def packed() -> list[tf.Tensor]:
            result = body()
            leaves = tf.nest.flatten(result)
            packing = Packing([Field("", x.dtype, x.shape[outer_rank:]) for x in leaves])
            traced.append((packing, result))
            return packing.pack(leaves, outer_rank)

        columns = self._run(packed, inline)
        packing, structure = traced.pop()
        return tf.nest.pack_sequence_as(structure, packing.unpack(columns))

    def _run(self, body: Callable[[], Nest], inline: bool = False) -> Nest:
        """Returns `body()`, run on the server, as a single op unless `inline`.

        An op starts only once all its inputs have arrived. Were the body inlined, a
        caller that died while sending could leave half a block written.
        """
        if inline:
            return self.shard._calls.run(body)
        function = tf.function(body, autograph=False, experimental_attributes={"_noinline": True})
        with tf.device(self.device):
            return function.get_concrete_function()()
