"""TF-Agents' `TFUniformReplayBuffer`."""

import tensorflow as tf
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

from benchmarks import workload as w
from benchmarks.contenders import tf_loops
from benchmarks.workload import Case

PACKAGES = ["tf-agents"]


def _full() -> TFUniformReplayBuffer:
    length = w.CAPACITY // w.ENVS
    buffer = TFUniformReplayBuffer(tf_loops.SPEC, w.ENVS, length)
    tf_loops.adding(buffer.add_batch, length, False)[0]()
    return buffer


def graph_add() -> Case:
    return tf_loops.adding(_full().add_batch, 2000, False)


def graph_sample() -> Case:
    buffer = _full()
    return tf_loops.summing(lambda _: buffer.get_next(w.BATCH, w.WINDOW)[0], 1000, False)


def python_add(wrapped: bool = False) -> Case:
    buffer = _full()

    def add(step: w.Steps) -> None:
        buffer.add_batch(step)

    return w.adds(tf.function(add) if wrapped else add, 200)


def python_sample(wrapped: bool = False) -> Case:
    buffer = _full()

    def sample() -> object:
        return buffer.get_next(w.BATCH, w.WINDOW)

    return w.calls(tf.function(sample) if wrapped else sample, 100)


def dataset_next() -> Case:
    dataset = _full().as_dataset(w.BATCH, w.WINDOW, num_parallel_calls=2).prefetch(2)
    return w.calls(iter(dataset).__next__, 500)
