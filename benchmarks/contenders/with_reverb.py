"""A Reverb server in this process, reached over loopback. It needs TensorFlow 2.15.

The table holds 2^16 windows, since filling it with 2^20 would take minutes.
"""

import functools

import reverb
import tensorflow as tf

from benchmarks import reverb_loopback
from benchmarks import workload as w
from benchmarks.workload import Case

PACKAGES = ["dm-reverb"]

_SIZE = 2**16


@functools.cache
def _server() -> reverb.Server:
    signature = [tf.TensorSpec((w.WINDOW, *shape), dtype) for shape, dtype in w.FIELDS.values()]
    return reverb.Server([reverb_loopback.uniform_table(_SIZE, signature)])


def python_add(count: int = 100) -> Case:
    writers = reverb_loopback.window_writers(_server().port, w.ENVS)

    def add(rows: list[list[object]]) -> None:
        for writer, row in zip(writers, rows, strict=True):
            writer.append(row)

    def by_env(step: w.Steps) -> list[list[object]]:
        return [[row[name] for name in w.FIELDS] for row in w.unstack(step)]

    run, count = w.adds(add, count, by_env)
    return lambda: (run(), [writer.flush() for writer in writers]), count


def dataset_next() -> Case:
    fill, _ = python_add()
    for _ in range(_SIZE // (100 * w.ENVS) + 1):
        fill()
    dataset = reverb.TrajectoryDataset.from_table_signature(
        f"127.0.0.1:{_server().port}", reverb_loopback.TABLE, 2 * w.BATCH
    )
    return w.calls(iter(dataset.batch(w.BATCH).prefetch(2)).__next__, 50)
