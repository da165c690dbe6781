"""Small stacks of frames, and the ways to keep them."""

import contextlib
import os
import pathlib
import tempfile

from support import modes, steps

import numpy as np
import tensorflow as tf

import tf_buffers as tfb

KINDS = ("compressed", "on_disk")
SPEC = steps.SPEC._replace(observation=tf.TensorSpec([6, 5, 3], tf.uint8))
EPISODE = 7


def stream(first, count):
    """Returns steps of episodes of `EPISODE` steps, with sliding stacks of three frames."""
    times = first + np.arange(count)
    places = times % EPISODE
    sources = times[:, None] - np.minimum(places[:, None], [2, 1, 0])
    stacks = (sources[:, None, None] * 7 + np.arange(30).reshape(6, 5, 1)).astype(np.uint8)
    types = np.select([places == 0, places == EPISODE - 1], [0, 2], 1)
    return steps.make(times, types)._replace(observation=stacks)


def open_files(directory):
    """Returns how many files in `directory` this process has open or mapped. Linux only."""
    places = pathlib.Path("/proc/self/maps").read_text().splitlines()
    for descriptor in pathlib.Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            places.append(os.readlink(descriptor))
    return sum(f"{directory}/" in place for place in places)


class TestCase(modes.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())).resolve()

    def storage(self, kind, *names):
        """Returns the `storage=` that keeps some fields, by default the observation, as `kind`."""
        kept = {"compressed": tfb.Compressed(), "on_disk": tfb.OnDisk(self.directory)}
        return None if kind == "plain" else dict.fromkeys(names or ["observation"], kept[kind])

    def assertSame(self, actual, expected):
        tf.nest.map_structure(self.assertAllEqual, actual, expected)
