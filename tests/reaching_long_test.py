"""Holds `read`, `update`, `extent` and hindsight to the plain-Python model, in every mode."""

from support import harness, modes

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tf_buffers as tfb

_RING, _UNIFORM, _PRIORITIZED = (
    tfb.RoundRobinWriter(),
    tfb.UniformSampler(),
    tfb.PrioritizedSampler(),
)


class WalkTest(modes.TestCase):
    @parameterized.named_parameters(
        ("eager", "eager", _RING, harness.hindsight("final"), tfb.EpochSampler()),
        ("function", "function", _RING, harness.hindsight("future"), _PRIORITIZED),
        ("session", "session", _RING, harness.hindsight("future"), _UNIFORM),
        ("xla", "xla", _RING, harness.hindsight("episode"), _PRIORITIZED, tfb.FrameStack(3)),
        ("xla_top_k", "xla", tfb.MaxValueWriter(), tfb.StepReader(), _UNIFORM),
    )
    def test_agrees_with_the_model(self, name, *parts):
        mode = modes.Mode(name)
        self.addCleanup(mode.close)
        pair, rng = harness.Harness(mode, 18, 2, *parts), np.random.default_rng(0)
        reach = 0 if pair.model.ranked else 5
        # A session builds each call anew, so it gets few, and longer blocks to wrap with.
        turns, time = (2, 9) if name == "session" else (24, 4)
        for turn in range(turns):
            columns = ([0, 1, 1, 1, 1, 2], range(9), [0, 1], [0, 1, 1, 1], [0.5, 2, np.nan])
            pair.write(np.stack([rng.choice(values, (2, time)) for values in columns], -1))
            if turn % 5 == 4:
                pair.save_and_restore()
            ids = rng.choice([*pair.given_ids[-22:], -1], 12)
            offsets = rng.integers(-reach, reach + 1, (12, 3))
            pair.edit(ids, offsets, "cross")
            pair.edit(ids, -reach // 2)
            pair.read(ids, 0)
            pair.read(ids, offsets, "edge")
            pair.read(ids, offsets[0], "within", ["action", "observation"])
            pair.read(ids, reach // 2, "cross")
            pair.check_extent(ids)
            pair.sample(16)
            pair.check(width=24)
            if turn % 11 == 10:
                pair.clear()


if __name__ == "__main__":
    tf.test.main()
