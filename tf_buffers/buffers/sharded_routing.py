"""The part of a `ShardedReplayBuffer`'s work that runs on the caller."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_buffers import modes
from tf_buffers.buffers.base import static
from tf_buffers.buffers.replay_state import ReplayState, importance_weights
from tf_buffers.buffers.sharded_server import Census, Server
from tf_buffers.elements import LAST, Nest, Sample
from tf_buffers.ops import masks, shapes


class Router:
    """Splits each call among the servers, and joins their answers.

    Actor a writes to shard `a % num_shards`. No lock is ever held across the network,
    so a call is atomic on each shard, and a caller's death blocks nobody.
    """

    def __init__(self, servers: Sequence[Server], num_actors: int, envs_per_actor: int):
        self._servers = servers
        self._num_actors = num_actors
        self._envs_per_actor = envs_per_actor
        self._fields = servers[0].shard._plan.fields
        self._state = servers[0].shard._state
        self._functions: dict[str, Callable[..., Any]] = {}

    def run(self, method: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        """Returns what one of the methods below gives, in the caller's mode."""
        if modes.in_xla():
            raise ValueError(
                "A ShardedReplayBuffer works across processes, which XLA cannot compile. Call "
                "it outside jit_compile=True, and pass its results into the compiled function."
            )
        tensors = [None if value is None else tf.convert_to_tensor(value) for value in inputs]
        if not tf.executing_eagerly():
            return method(*tensors, **options)
        name = method.__name__
        if name not in self._functions:
            self._functions[name] = tf.function(method, autograph=False, reduce_retracing=True)
        return self._functions[name](*tensors, **options)

    def write(
        self,
        actors: tf.Tensor,
        mask: masks.Mask,
        priority: tf.Tensor | None,
        *columns: tf.Tensor,
        timed: bool,
        bare: bool,
        shard: int | None,
    ) -> tf.Tensor:
        """Writes a packed block for `[n]` actors, all of one `shard` if that is given."""
        owners, envs = self._locate(actors)
        block = (envs, mask, priority, *columns)
        like = shapes.outer_zeros(columns[0], 1 + timed)

        def write(server: Server, rows: tf.Tensor) -> tf.Tensor:
            def send() -> tf.Tensor:
                part = [None if value is None else tf.gather(value, rows) for value in block]
                return server.write(*part, timed=timed)

            return tf.cond(tf.size(rows) > 0, send, lambda: like[:0])

        if shard is None:
            ids = self._route(owners, write)
        else:
            ids = self._servers[shard].write(*block, timed=timed)
        if priority is not None:
            ids = self._share_default(ids)
        ids = tf.ensure_shape(ids, like.shape)
        return tf.squeeze(ids, 0) if bare else ids

    def sample(self, batch_size: tf.Tensor, beta: tf.Tensor | None) -> Sample:
        """Gives each row a shard in proportion to its mass, and has the shards draw."""
        fractions = self._servers[0].fractions(batch_size)
        size, _, masses = self._census()
        total = tf.reduce_sum(masses)
        checks = modes.require(total > 0, self._state._nothing_to_draw, tf.reduce_sum(size))
        targets = modes.after(checks, fractions * total)
        # The last shard with mass that begins by the target: rounding cannot pick an empty one.
        reached = (masses > 0) & (tf.cumsum(masses, exclusive=True) <= targets[:, None])
        owners = tf.reduce_max(masks.select(reached, tf.range(len(self._servers)), 0), 1)
        if isinstance(count := static(batch_size), int):
            owners.set_shape([count])
        drawn = self._route(owners, lambda server, rows: server.draw(tf.size(rows)))
        return _over_all_shards(drawn, owners, masses, beta)

    def gather(self, ids: tf.Tensor, beta: tf.Tensor | None) -> Sample:
        owners = self._owners(ids)
        masses = self._census().mass
        found = self._route(owners, lambda server, rows: server.gather(tf.gather(ids, rows)))
        return _over_all_shards(found, owners, masses, beta)

    def gather_all(self) -> Sample:
        parts = {server: server.gather_all() for server in self._servers}
        time = tf.reduce_max([tf.shape(part.info.mask)[1] for part in parts.values()])

        def padded(server: Server, _: tf.Tensor) -> Sample:
            data, info = parts[server]
            leaves = [
                _pad(leaf, time, LAST if index == self._fields.step_type else None)
                for index, leaf in enumerate(self._fields.flatten(data))
            ]
            return Sample(self._fields.pack(leaves), info._replace(mask=_pad(info.mask, time)))

        owners, _ = self._locate(tf.range(self._num_actors, dtype=tf.int64))
        return self._route(owners, padded)

    def update_priorities(self, ids: tf.Tensor, priorities: tf.Tensor) -> tf.Tensor:
        applied = [
            server.update_priorities(tf.gather(ids, rows), tf.gather(priorities, rows))
            for server, rows in zip(self._servers, self._split(self._owners(ids)), strict=True)
        ]
        return self._share_default(tf.add_n(applied))

    def can_sample(self, batch_size: tf.Tensor) -> tf.Tensor:
        _, drawable, mass = map(tf.reduce_sum, self._census())
        return (drawable >= tf.cast(batch_size, tf.int64)) & (mass > 0)

    def total(self, *, of: Callable[[ReplayState], Nest]) -> Nest:
        """Returns the sums over all shards of the counts that a method gives."""
        counts = [server.count(of) for server in self._servers]
        return tf.nest.map_structure(lambda *each: tf.add_n(each), *counts)

    def _census(self) -> Census:
        """Returns the census of every shard, as `[num_shards]` tensors."""
        return Census(*map(tf.stack, zip(*(s.census() for s in self._servers), strict=True)))

    def _share_default(self, result: tf.Tensor) -> tf.Tensor:
        """Returns `result` once every shard knows the largest priority that any has seen."""
        if len(self._servers) == 1:
            return result
        largest = tf.reduce_max([server.raise_default(0.0) for server in self._servers])
        return modes.after([server.raise_default(largest) for server in self._servers], result)

    def _locate(self, actors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the shard of each env of these actors, and its number in that shard."""
        width = self._envs_per_actor
        envs = (actors // len(self._servers))[:, None] * width + tf.range(width, dtype=tf.int64)
        owners = self._owners(actors)[:, None] + tf.zeros([width], tf.int32)
        return tf.reshape(owners, [-1]), tf.reshape(envs, [-1])

    def _owners(self, numbers: tf.Tensor) -> tf.Tensor:
        """Returns the shards of actors or of ids."""
        return tf.cast(numbers % len(self._servers), tf.int32)

    def _split(self, owners: tf.Tensor) -> list[tf.Tensor]:
        """Returns, for each shard, the rows that it owns."""
        return tf.dynamic_partition(tf.range(tf.size(owners)), owners, len(self._servers))

    def _route(self, owners: tf.Tensor, ask: Callable[[Server, tf.Tensor], Nest]) -> Nest:
        """Asks each server about the rows that it owns, and returns the answers in order."""
        rows = self._split(owners)
        answers = list(map(ask, self._servers, rows))
        order = tf.ensure_shape(tf.math.invert_permutation(tf.concat(rows, 0)), owners.shape)
        return tf.nest.map_structure(functools.partial(_join, order), *answers)


def _join(order: tf.Tensor, *parts: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.concat(parts, 0), order)


def _over_all_shards(
    items: Sample, owners: tf.Tensor, masses: tf.Tensor, beta: tf.Tensor | None
) -> Sample:
    """Turns probabilities within a shard into those of the whole, and weighs by them.

    The product is the chance of the two draws that were made, so it stays exact when a
    write changes a shard's mass between them.
    """
    chances = tf.gather(tf.math.divide_no_nan(masses, tf.reduce_sum(masses)), owners)
    probabilities = items.info.probabilities * tf.cast(chances, tf.float32)
    weights = items.info.weights if beta is None else importance_weights(probabilities, beta)
    return Sample(items.data, items.info._replace(probabilities=probabilities, weights=weights))


def _pad(steps: tf.Tensor, time: tf.Tensor, value: int | None = None) -> tf.Tensor:
    """Lengthens `[envs, t, ...]` steps to `time`, with `value` or else zeros."""
    shape = [tf.shape(steps)[0], time - tf.shape(steps)[1], *steps.shape[2:]]
    padding = tf.zeros(shape, steps.dtype)
    return tf.concat([steps, padding if value is None else padding + value], 1)
