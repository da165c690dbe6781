"""Every buffer gives the same results under each of TensorFlow's global switches."""

import functools
import json

from support import modes, processes, switched

import tensorflow as tf
from absl.testing import parameterized


@functools.cache
def _results(switch):
    return json.loads(processes.run("-m", "support.switched", switch).splitlines()[-1])


class SwitchesTest(modes.TestCase):
    @parameterized.named_parameters((name, name) for name in switched.SWITCHES if name != "none")
    def test_build_add_save_and_draw(self, switch):
        results, expected = _results(switch), _results("none")
        self.assertCountEqual(results, expected)
        if switch == "v1":  # Its draws are TensorFlow's own, whose seeds count a graph's ops.
            results, expected = (
                {**r, "UniformReplayBuffer": r["UniformReplayBuffer"][:1]}
                for r in (results, expected)
            )
        for name in expected:
            for leaf, expected_leaf in zip(results[name], expected[name], strict=True):
                self.assertAllClose(leaf, expected_leaf, msg=name)


if __name__ == "__main__":
    tf.test.main()
