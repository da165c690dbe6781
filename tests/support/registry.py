"""Every public class, with the least that a generic test needs to use it."""

import dataclasses
from collections.abc import Callable

from support import steps

import numpy as np
import tensorflow as tf

import tf_buffers as tfb

SPEC = steps.SPEC._replace(observation=tf.TensorSpec([2]))

# Two episodes and the start of a third. An observation is a stack of two frames.
_TYPES = [0, 1, 2, 0, 1, 1, 2, 0, 1]
_STACKS = [[1, 1], [1, 2], [2, 3], [4, 4], [4, 5], [5, 6], [6, 7], [8, 8], [8, 9]]
STREAM = steps.make(range(1, 10), _TYPES)._replace(observation=np.array(_STACKS, np.float32))


@dataclasses.dataclass(frozen=True)
class Entry:
    """A buffer that uses `cls`.

    Attributes:
        arguments: for `cls`; gin can bind each.
        build: makes the buffer, given a function that makes `cls`.
        add: adds one unbatched step.
        draw: returns a random batch.
        actions: returns the actions of every step held.
    """

    cls: type
    arguments: dict
    build: Callable
    add: Callable = lambda buffer, step: buffer.add(step)
    draw: Callable = lambda buffer: buffer.sample(3)
    actions: Callable = lambda buffer: buffer.gather_all().data.action
    compiles: bool = True

    def make(self):
        return self.build(lambda *args: self.cls(*args, **self.arguments))

    def fill(self, buffer):
        for time in range(len(_TYPES)):
            self.add(buffer, steps.at(STREAM, time))
        return buffer


def _part(role, cls, **arguments):
    return Entry(cls, arguments, lambda make: tfb.ReplayBuffer(SPEC, 8, seed=0, **{role: make()}))


def _seeded(make):
    tf.random.set_seed(0)
    return make(SPEC)


ENTRIES = [
    Entry(tfb.ReplayBuffer, {"capacity": 8, "seed": 0}, lambda make: make(SPEC)),
    Entry(
        tfb.TrajectoryReplayBuffer,
        {"capacity": 8, "max_length": 4, "seed": 0},
        lambda make: make(SPEC),
        compiles=False,
    ),
    Entry(
        tfb.CircularBuffer,
        {"buffer_size": 8, "seed": 0},
        lambda make: make(),
        draw=lambda buffer: buffer.get_random_batch(3),
        actions=lambda buffer: buffer.gather(range(8), ["action"])[0],
    ),
    Entry(
        tfb.compat.UniformReplayBuffer,
        {"batch_size": 1, "max_length": 8},
        _seeded,
        add=lambda buffer, step: buffer.add_batch(tf.nest.map_structure(lambda x: x[None], step)),
        draw=lambda buffer: buffer.get_next(3),
        actions=lambda buffer: buffer.gather_all().action,
    ),
    _part("writer", tfb.RoundRobinWriter),
    _part("writer", tfb.MaxValueWriter, reduction="max"),
    _part("reader", tfb.StepReader, include_boundary=False),
    _part("reader", tfb.WindowReader, length=2, stride=2),
    _part("reader", tfb.NStepReader, n=2, gamma=0.5),
    _part("frame_stack", tfb.FrameStack, depth=2),
    _part("sampler", tfb.UniformSampler),
    _part("sampler", tfb.PrioritizedSampler, alpha=0.5),
    _part("sampler", tfb.EpochSampler),
]
NAMED = [(entry.cls.__name__, entry) for entry in ENTRIES]

TUPLES = [tfb.Step, tfb.NStepTransition, tfb.Sample, tfb.SampleInfo]

# These hold no state that the generic tests could use, or need a cluster. Each has its own tests.
OTHERS = [tfb.StagedObserver, tfb.BatchedObserverUnbatching, tfb.ShardedReplayBuffer]
