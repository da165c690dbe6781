"""`tf-buffers inspect`."""

import contextlib
import io
import pathlib
import tempfile

from support import modes, registry, steps

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tf_buffers as tfb
from tf_buffers.cli import main


class InspectTest(modes.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def _inspect(self, buffer, *options, status=0):
        if buffer is not None:
            buffer.save(self.directory)
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            self.assertEqual(main.main(["inspect", str(self.directory), *options]), status)
        return " ".join(printed.getvalue().split())

    def test_a_ring_shows_only_whole_episodes(self):
        buffer = tfb.ReplayBuffer(steps.SPEC, 20, sampler=tfb.PrioritizedSampler())
        # Cut off by the ring, whole, abandoned, whole, and unfinished.
        step_types = [1, 2, 0, 1, 2, 0, 1, 0, 1, 1, 1, 2, 0]
        buffer.extend(steps.make(range(13), step_types), priority=range(1, 14))
        text = self._inspect(buffer, f"--plot={self.directory / 'plot.png'}")
        self.assertIn("13 of 20 steps (65.0%)", text)
        self.assertIn("364 B of steps, 560 B when full", text)
        self.assertIn("action int64 [] 104 B", text)
        self.assertRegex(text, r"episode length 2 4 3 \S+ 4 \S+ 5 ")
        self.assertRegex(text, r"episode return 2 19.5 5 \S+ 19.5 \S+ 34 ")
        self.assertRegex(text, r"priority 13 7 1 \S+ 7 \S+ 13 ")
        self.assertStartsWith((self.directory / "plot.png").read_bytes(), b"\x89PNG")

    def test_episodes_that_span_chunks(self):
        data = steps.episode(np.ones(1000))
        ring = tfb.ReplayBuffer(steps.SPEC, 150_000)
        whole = tfb.TrajectoryReplayBuffer(steps.SPEC, 150_000, max_length=1000)
        for _ in range(140):
            ring.extend(data)
            whole.append_trajectory(data)
        for buffer in (ring, whole):
            text = self._inspect(buffer)
            self.assertIn("episode length 140" + " 1000" * 6, text)
            self.assertIn("episode return 140" + " 999" * 6, text)

    @parameterized.named_parameters(registry.NAMED[:6])
    def test_every_kind_of_buffer_empty_and_filled(self, entry):
        buffer = entry.make()
        self.assertIn("0 of 8 steps", self._inspect(buffer))
        self.assertRegex(
            self._inspect(entry.fill(buffer)), r"[78] of 8 steps.*observation float32 \[2\]"
        )

    def test_no_save_is_one_line(self):
        self.assertIn("there is no saved buffer in", self._inspect(None, status=1))


if __name__ == "__main__":
    tf.test.main()
