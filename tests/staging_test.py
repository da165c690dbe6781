"""`StagedObserver` leaves a buffer as `add` would."""

from support import modes, steps
from support.threads import run_together

import numpy as np
import tensorflow as tf

import tf_buffers as tfb


class StagingTest(modes.TestCase):
    def test_matches_add_with_every_option(self):
        parts = {"reader": tfb.NStepReader(2, 0.5), "sampler": tfb.PrioritizedSampler(), "seed": 0}
        direct, staged = (tfb.ReplayBuffer(steps.SPEC, 90, num_envs=3, **parts) for _ in range(2))
        rng = np.random.default_rng(0)
        with tfb.StagedObserver(staged, num_steps=7) as observer:
            for time in range(60):
                env = [None, None, [2, 0], 1][time % 4]
                shape = np.shape([0] * 3 if env is None else env)
                step = steps.make(rng.integers(0, 99, shape), rng.choice([0, 1, 1, 1, 2], shape))
                options = {"env": env}
                if time % 3 == 0:
                    options.update(mask=rng.random(shape) < 0.7, priority=time * rng.random(shape))
                direct.add(step, **options)
                observer(tf.nest.map_structure(tf.constant, step) if time % 5 else step, **options)
        self.assertAllClose(staged.gather_all(), direct.gather_all())
        self.assertAllClose(staged.sample(200), direct.sample(200))

    def test_steps_are_copied_and_visible_once_flushed(self):
        buffer = tfb.ReplayBuffer({"x": tf.TensorSpec([]), "name": tf.TensorSpec([], tf.string)}, 9)
        observer, reused, sizes = tfb.StagedObserver(buffer, 2), np.zeros(1, np.float32), []
        for value in range(3):
            reused[0] = value
            observer({"x": reused, "name": [str(value)]})
            sizes.append(buffer.size())
        self.assertAllEqual(sizes, [0, 2, 2])
        observer.flush()
        data = buffer.gather_all().data
        self.assertAllEqual(data["x"], [[0, 1, 2]])
        self.assertAllEqual(data["name"], [[b"0", b"1", b"2"]])

    def test_a_bad_first_stack_is_refused_when_it_is_given(self):
        spec = {"step_type": tf.TensorSpec([], tf.int32), "observation": tf.TensorSpec([2])}
        buffer = tfb.ReplayBuffer(spec, 8, frame_stack=tfb.FrameStack(2))
        with tfb.StagedObserver(buffer) as observer:
            observer({"step_type": 0, "observation": [1, 1]})
            with self.assertInvalid("is not the stack"):
                observer({"step_type": 0, "observation": [0, 2]})
        self.assertEqual(buffer.size(), 1)

    def test_threads_lose_nothing(self):
        buffer = tfb.ReplayBuffer(steps.SPEC, 2000)
        with tfb.StagedObserver(buffer, 16) as observer:
            run_together(
                *(
                    lambda i=i: [observer(steps.make([v])) for v in range(i, 999, 3)]
                    for i in range(3)
                )
            )
        self.assertCountEqual(buffer.gather_all().data.action[0].numpy(), range(999))

    def test_refuses_a_graph_and_use_after_close(self):
        observer = tfb.StagedObserver(tfb.ReplayBuffer(steps.SPEC, 8))
        with self.assertInvalid("In a graph, use buffer.add"):
            tf.function(lambda: observer(steps.make(0)))()
        observer.close()
        with self.assertInvalid("is closed"):
            observer(steps.make(0))


if __name__ == "__main__":
    tf.test.main()
