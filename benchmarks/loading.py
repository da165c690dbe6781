"""The time and memory of loading 10^6 D4RL steps from HDF5 into a ring, as JSON. Linux only.

python -m benchmarks.loading [--episode_length 1000] [--num_envs 1] [--compression gzip]
"""

import argparse
import json
import pathlib
import tempfile
import time

import h5py
import numpy as np
import tensorflow as tf

import tf_buffers as tfb
from benchmarks import memory_use
from tf_buffers.integrations import d4rl

_STEPS = 10**6
_OBSERVATION, _ACTION = 17, 6  # HalfCheetah's.
_ROUNDS = 3


def _write(path: pathlib.Path, episode_length: int, compression: str | None) -> None:
    random = np.random.default_rng(0)
    observations = random.random((_STEPS + 1, _OBSERVATION), np.float32)
    timeouts = np.arange(1, _STEPS + 1) % episode_length == 0
    following = observations[1:].copy()
    following[timeouts] += 1
    arrays = {
        "observations": observations[:-1],
        "next_observations": following,
        "actions": random.random((_STEPS, _ACTION), np.float32),
        "rewards": random.random(_STEPS, np.float32),
        "terminals": np.zeros(_STEPS, bool),
        "timeouts": timeouts,
    }
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression=compression)


def _read(path: pathlib.Path) -> float:
    began = time.perf_counter()
    with h5py.File(path) as file:
        for array in file.values():
            array[:]
    return time.perf_counter() - began


def _load(path: pathlib.Path, episode_length: int, num_envs: int) -> tuple[float, int]:
    """Returns the seconds to fill a new buffer, tracing included, and the peak bytes beyond it."""
    kind, number = tf.TensorSpec([], tf.int32), tf.TensorSpec([])
    spec = tfb.Step(
        kind, tf.TensorSpec([_OBSERVATION]), tf.TensorSpec([_ACTION]), (), kind, number, number
    )
    capacity = (_STEPS // episode_length + num_envs) * (episode_length + 1)
    buffer = tfb.ReplayBuffer(spec, capacity, num_envs=num_envs, reader=tfb.NStepReader(1, 0.99))
    before = memory_use.resident()
    memory_use.reset_peak()
    began = time.perf_counter()
    with h5py.File(path) as file:
        d4rl.load(file, buffer)
    seconds, extra = time.perf_counter() - began, memory_use.peak() - before
    assert buffer.stats()["drawable"] == _STEPS
    return seconds, extra


def measure(episode_length: int, num_envs: int, compression: str | None) -> dict[str, float]:
    """Returns the least times and the most memory of some rounds."""
    reads, loads = [], []
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory, "steps.hdf5")
        _write(path, episode_length, compression)
        for _ in range(_ROUNDS):
            reads.append(_read(path))
            loads.append(_load(path, episode_length, num_envs))
    seconds, extras = zip(*loads, strict=True)
    return {
        "h5py_seconds": min(reads),
        "load_seconds": min(seconds),
        "ratio": min(seconds) / min(reads),
        "peak_extra_megabytes": max(extras) / 1e6,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episode_length", type=int, default=1000)
    parser.add_argument("--num_envs", type=int, default=1)
    parser.add_argument("--compression", choices=["gzip"])
    settings = vars(parser.parse_args())
    print(json.dumps({"steps": _STEPS, **settings, **measure(**settings)}))
