"""cpprb, a NumPy buffer in C++. It draws single steps."""

import itertools
from typing import Any

import cpprb
import numpy as np

from benchmarks import workload as w
from benchmarks.workload import Case

PACKAGES = ["cpprb"]


def _full(kind: Any = cpprb.ReplayBuffer, **options: Any) -> Any:
    fields = {
        name: {"shape": shape or 1, "dtype": dtype} for name, (shape, dtype) in w.FIELDS.items()
    }
    buffer = kind(w.CAPACITY, fields, **options)
    buffer.add(**w.flat(w.CAPACITY))
    return buffer


def python_add() -> Case:
    buffer = _full()
    return w.adds(lambda step: buffer.add(**step), 64 * 100)


def python_sample() -> Case:
    buffer = _full()
    return w.calls(lambda: buffer.sample(w.BATCH), 1000)


def python_prioritized() -> Case:
    buffer = _full(cpprb.PrioritizedReplayBuffer, alpha=w.ALPHA)

    def update(priorities: np.ndarray) -> None:
        buffer.update_priorities(buffer.sample(w.BATCH, w.BETA)["indexes"], priorities)

    return w.calls(update, 300, itertools.cycle(w.steps(w.BATCH)["reward"]))


def atari(contiguous: bool = False) -> Case:
    fields = {
        "step_type": {"dtype": np.int32},
        "observation": {"shape": w.ATARI_STACK, "dtype": np.uint8},
    }
    buffer = cpprb.ReplayBuffer(w.ATARI_CAPACITY, fields, stack_compress="observation")
    for stacks in w.atari_episodes():
        buffer.add(step_type=w.step_types(np.arange(w.EPISODE)), observation=stacks)
        buffer.on_episode_end()
    # Its stacks come as a strided view, with the frames still apart in memory.
    finish = np.ascontiguousarray if contiguous else np.asarray
    return w.calls(lambda: finish(buffer.sample(w.ATARI_BATCH)["observation"]), 200)
