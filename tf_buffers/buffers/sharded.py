"""One buffer of steps, spread over the parameter servers of a cluster."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, NoReturn

import gin
import numpy as np
import tensorflow as tf

from tf_buffers import arguments, blocks, modes, values
from tf_buffers.buffers import base
from tf_buffers.buffers.replay import ReplayBuffer
from tf_buffers.buffers.replay_state import ReplayState
from tf_buffers.buffers.sharded_routing import Router
from tf_buffers.buffers.sharded_server import Server
from tf_buffers.elements import Nest, Sample
from tf_buffers.readers.base import Reader
from tf_buffers.readers.frame_stack import FrameStack
from tf_buffers.samplers.base import Sampler
from tf_buffers.samplers.epoch import EpochSampler
from tf_buffers.storage.archive import Draft, Saved
from tf_buffers.storage.header import Header
from tf_buffers.writers.base import Writer
from tf_buffers.writers.max_value import MaxValueWriter


@gin.configurable(module="tf_buffers")
class ShardedReplayBuffer(base.Savable):
    """A `ReplayBuffer` on each parameter server, which together act as one.

    Build it on the coordinator. Call it there, or in functions that a
    `ClusterCoordinator` runs on workers. A shard's work runs on its server, so only the
    blocks written and the batches drawn cross the network. Each call costs a round
    trip: actors should `extend` by many steps at once.

    Actor `a` writes to shard `a % num_shards`, so an env's steps stay together, and
    `id % num_shards` is the shard of an id. Draws, probabilities and weights are over
    all shards, however unevenly they are filled. A call is atomic on each shard.

    Args:
        data_spec: a nest of `tf.TensorSpec`s that describes one step.
        capacity: the steps to hold over all shards, rounded up to a multiple of `num_envs`.
        strategy: the `tf.distribute.ParameterServerStrategy` of the cluster. With fewer
            actors than it has servers, the last servers get no shard.
        num_actors: the sources of steps. Any worker may write for any actor.
        envs_per_actor: the envs of each actor. Each has a ring of its own.
        writer: only `RoundRobinWriter()`, the default.
        reader: `StepReader()` by default.
        sampler: `UniformSampler()`, the default, or a `PrioritizedSampler`.
        frame_stack: a `FrameStack`, to store one frame of each stacked observation.
        seed: makes the draws repeatable.
        name: the module's name.
    """

    @modes.without_autograph
    def __init__(
        self,
        data_spec: Nest,
        capacity: int,
        *,
        strategy: tf.distribute.ParameterServerStrategy,
        num_actors: int,
        envs_per_actor: int = 1,
        writer: Writer | None = None,
        reader: Reader | None = None,
        sampler: Sampler | None = None,
        frame_stack: FrameStack | None = None,
        seed: int | None = None,
        name: str | None = None,
    ):
        super().__init__(None, name)
        _refuse_inexact(writer, sampler)
        self._num_actors = arguments.whole_number("num_actors", num_actors)
        self._envs_per_actor = arguments.whole_number("envs_per_actor", envs_per_actor)
        ring = -(-arguments.whole_number("capacity", capacity) // self.num_envs)
        if seed is not None:
            seed = arguments.whole_number("seed", seed, -(2**63)) % 2**64
        devices = _server_devices(strategy)[: self._num_actors]

        def build(index: int) -> Server:
            num_envs = len(range(index, self._num_actors, len(devices))) * self._envs_per_actor
            # Every argument is given, so that gin's bindings for other buffers stay out.
            shard = ReplayBuffer(
                data_spec=data_spec,
                capacity=ring * num_envs,
                num_envs=num_envs,
                writer=writer,
                reader=reader,
                sampler=sampler,
                frame_stack=frame_stack,
                seed=None if seed is None else seed * len(devices) + index,
                device=devices[index],
                name=f"shard_{index}",
            )
            return Server(shard, devices[index], index, len(devices))

        # A strategy's scope would spread a shard's variables over all servers, even
        # under `tf.device`. A scope belongs to a thread, so a new thread is outside it.
        with concurrent.futures.ThreadPoolExecutor(1) as outside_scopes:
            servers = list(outside_scopes.map(build, range(len(devices))))
        self._shards = tuple(server.shard for server in servers)
        self._devices = tuple(devices)
        self._router = Router(servers, self._num_actors, self._envs_per_actor)
        self._header = Header(**self._describe())

    @property
    def capacity(self) -> int:
        """The most steps held, over all shards."""
        return sum(shard.capacity for shard in self._shards)

    @property
    def num_shards(self) -> int:
        """The number of servers that hold steps."""
        return len(self._shards)

    @property
    def num_envs(self) -> int:
        """The number of envs of all actors. Those of actor 0 come first."""
        return self._num_actors * self._envs_per_actor

    @property
    def data_spec(self) -> Nest:
        """The spec of one step, with a `tf.TensorSpec` at each leaf."""
        return self._shards[0].data_spec

    @property
    def writer(self) -> Writer:
        """Decides which row a new step takes."""
        return self._shards[0].writer

    @property
    def reader(self) -> Reader:
        """Decides which steps start an item, and what they expand to."""
        return self._shards[0].reader

    @property
    def sampler(self) -> Sampler:
        """Decides which items to draw."""
        return self._shards[0].sampler

    @modes.without_autograph
    def add(
        self, step: Nest, *, actor: Any = None, mask: Any = None, priority: Any = None
    ) -> tf.Tensor:
        """Adds one step for each env of an actor.

        Args:
            step: shaped `[envs_per_actor, ...]`. A call for one env may omit that axis.
            actor: an int, or a tensor. A vector of distinct ints, or None for all
                actors, takes the envs of each of them in turn.
            mask: shaped like the ids. False means that the env did not step.
            priority: shaped like the ids, for a `PrioritizedSampler`.

        Returns:
            An int64 id for each step, or -1 for one that is not held.
        """
        return self._write(step, actor, mask, priority, False)

    @modes.without_autograph
    def extend(
        self, steps: Nest, *, actor: Any = None, mask: Any = None, priority: Any = None
    ) -> tf.Tensor:
        """Is `add` for each time step of `[envs_per_actor, time, ...]` steps, in one trip."""
        return self._write(steps, actor, mask, priority, True)

    @modes.without_autograph
    def sample(self, batch_size: int | tf.Tensor) -> Sample:
        """Draws `batch_size` items from all shards.

        If another caller empties a shard during the draw, its rows come back masked.

        Raises:
            tf.errors.InvalidArgumentError: no shard has anything to draw.
        """
        count = base.count_input("batch_size", batch_size)
        return self._router.run(self._router.sample, count, self._shards[0]._state.draws.beta())

    @modes.without_autograph
    def gather(self, ids: Any) -> Sample:
        """Returns the items with these `[batch]` ids; one that is not drawable is masked."""
        ids = values.indices("ids", ids)
        return self._router.run(self._router.gather, ids, self._shards[0]._state.draws.beta())

    @modes.without_autograph
    def gather_all(self) -> Sample:
        """Fetches every stored step, as `[num_envs, time, ...]`, oldest first, and padded."""
        return self._router.run(self._router.gather_all)

    @modes.without_autograph
    def as_dataset(self, batch_size: int) -> tf.data.Dataset:
        """Returns an endless dataset of `(data, info)` draws, which never reads ahead."""
        base.count_input("batch_size", batch_size)
        return base.on_demand(base.draws(lambda: self.sample(batch_size)))

    @modes.without_autograph
    def update_priorities(self, ids: Any, priorities: Any) -> tf.Tensor:
        """Sets the priorities of steps, and returns the number of updates applied."""
        ids, priorities = self._shards[0]._parse_update(ids, priorities)
        return self._router.run(self._router.update_priorities, ids, priorities)

    @modes.without_autograph
    def can_sample(self, batch_size: int | tf.Tensor = 1) -> tf.Tensor:
        """Returns whether at least `batch_size` items are drawable, so `sample` works."""
        return self._router.run(self._router.can_sample, base.count_input("batch_size", batch_size))

    @modes.without_autograph
    def size(self) -> tf.Tensor:
        """Returns the number of steps held."""
        return self._router.run(self._router.total, of=ReplayState.size)

    @modes.without_autograph
    def num_adds(self) -> tf.Tensor:
        """Returns the number of steps ever added. `clear` does not reset it."""
        return self._router.run(self._router.total, of=ReplayState.num_adds)

    @modes.without_autograph
    def stats(self) -> dict[str, tf.Tensor]:
        """Returns the counts of `ReplayBuffer.stats`, summed over the shards."""
        return self._router.run(self._router.total, of=ReplayState.stats)

    @modes.without_autograph
    def clear(self) -> tf.Tensor:
        """Forgets every step, and returns how many there were. Ids are not used again."""
        return self._router.run(self._router.total, of=ReplayState.clear)

    def exclusive(self, fn: Callable[[], object]) -> NoReturn:
        """Raises: it serves compiled code, and calls to other processes do not compile."""
        raise ValueError(
            "A ShardedReplayBuffer has no exclusive(), because a lock held across the network "
            "would outlive a dead worker. Call the buffer outside the compiled function."
        )

    def __repr__(self) -> str:
        # No size, since asking the servers could hang a debugger.
        settings = {
            "capacity": self.capacity,
            "num_shards": self.num_shards,
            "num_actors": self._num_actors,
            "envs_per_actor": self._envs_per_actor,
            "reader": self.reader,
            "sampler": self.sampler,
        }
        shown = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        return f"{type(self).__name__}({shown}, nbytes={self.nbytes:_})"

    def _write(self, steps: Nest, actor: Any, mask: Any, priority: Any, timed: bool) -> tf.Tensor:
        first = self._shards[0]
        if priority is not None:
            first._need_priorities("priority=")
        actors = _parse_actors(actor, self._num_actors)
        num_envs = values.size(actors, 0) * self._envs_per_actor
        block = blocks.parse(first._plan.fields, num_envs, steps, None, mask, priority, timed=timed)

        # Each tensor that crosses the network costs a request, so they cross packed.
        data, packed = first._state.packing.send(block.leaves, 1 + timed)
        if not packed:
            data = first._state.packing.pack(list(map(tf.convert_to_tensor, data)), 1 + timed)
        owners = set() if tf.is_tensor(actors) else set((actors % self.num_shards).tolist())
        return self._router.run(
            self._router.write,
            *(actors, block.mask, block.priority, *data),
            timed=timed,
            bare=block.bare,
            shard=owners.pop() if len(owners) == 1 else None,
        )

    def _describe(self) -> dict[str, Any]:
        return {
            "kind": "ShardedReplayBuffer",
            "num_shards": self.num_shards,
            "num_actors": self._num_actors,
            "envs_per_actor": self._envs_per_actor,
        }

    def _export(self, draft: Draft) -> dict[str, Any]:
        # An env's steps lie in one shard, so the shards need not be locked together.
        def export(index: int) -> dict[str, Any]:
            part = draft.within(f"shard/{index}/")
            return self._holding(index, lambda: self._shards[index]._export(part))

        return {**self._describe(), "shards": list(map(export, range(self.num_shards)))}

    def _importer(self, saved: Saved) -> Callable[[], None]:
        base.expect_kind(saved, **self._describe())
        described = saved.description.get("shards")
        if (
            not isinstance(described, list)
            or list(map(type, described)) != [dict] * self.num_shards
        ):
            raise saved.misdescribed(f"it must describe {self.num_shards} shards")
        loaders = [
            shard._importer(saved.within(f"shard/{index}/", described[index]))
            for index, shard in enumerate(self._shards)
        ]

        def load() -> None:
            for index, loader in enumerate(loaders):
                self._holding(index, loader)

        return load

    def _holding(self, index: int, body: Callable[[], Any]) -> Any:
        """Returns `body()`, run op by op on a shard's server and under its lock."""
        with tf.device(self._devices[index]):
            return self._shards[index]._lock.hold(body)


def _server_devices(strategy: tf.distribute.ParameterServerStrategy) -> list[str]:
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise TypeError(
            f"strategy must be a tf.distribute.ParameterServerStrategy, but got {strategy!r}. "
            "In a single process, use ReplayBuffer."
        )
    # The strategy's own `parameter_devices` name the coordinator. But it has connected
    # this process to the cluster, so the servers are among the devices.
    cpus = [tf.DeviceSpec.from_string(cpu.name) for cpu in tf.config.list_logical_devices("CPU")]
    servers = [cpu for cpu in cpus if cpu.job == "ps" and cpu.device_index == 0]
    return [server.to_string() for server in sorted(servers, key=lambda server: server.task)]


def _refuse_inexact(writer: Writer | None, sampler: Sampler | None) -> None:
    if isinstance(writer, MaxValueWriter):
        raise ValueError(
            "ShardedReplayBuffer cannot take a MaxValueWriter: each shard would keep its own "
            "best, which are not the best of all. Use RoundRobinWriter, or one ReplayBuffer."
        )
    if isinstance(sampler, EpochSampler):
        raise ValueError(
            "ShardedReplayBuffer cannot take an EpochSampler: the shards' epochs would not "
            "begin and end together. Use UniformSampler or PrioritizedSampler."
        )


def _parse_actors(actor: Any, num_actors: int) -> values.Value:
    """Returns a checked int64 vector of actors: NumPy if it is known, or else a tensor."""
    if actor is None:
        return np.arange(num_actors, dtype=np.int64)
    actors = blocks.parse_envs(actor, num_actors, "actor")
    return blocks.check_envs(actors, num_actors, "actor")[0] if tf.is_tensor(actors) else actors
