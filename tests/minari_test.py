"""`minari.load`, on a dataset that Minari's own collector records."""

import importlib.util
import os
import tempfile
import unittest.mock

import support  # noqa: F401
from support import modes

import numpy as np
import tensorflow as tf

import tf_buffers as tfb

HAS_MINARI = importlib.util.find_spec("minari") is not None
if HAS_MINARI:
    from support.gym_envs import Nested

    import gymnasium
    import minari

    from tf_buffers.integrations.gymnasium import RecordEnv, data_spec
    from tf_buffers.integrations.minari import load


def _record(env, dataset_id):
    """Returns eight random episodes as a dataset, and as `RecordEnv` sees them."""
    seen = tfb.TrajectoryReplayBuffer(data_spec(env), 1000, max_length=100)
    collector = minari.DataCollector(env)
    env = RecordEnv(collector, seen.add)
    env.action_space.seed(0)
    for seed in range(8):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    dataset = collector.create_dataset(dataset_id)
    collector.close()
    return dataset, modes.to_numpy(seen.gather_all())


@unittest.skipUnless(HAS_MINARI, "needs Minari")
class LoadTest(modes.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        root = cls.enter_context(tempfile.TemporaryDirectory())
        cls.enter_context(unittest.mock.patch.dict(os.environ, MINARI_DATASETS_PATH=root))
        cartpole = gymnasium.make("CartPole-v1", max_episode_steps=20)
        cls.dataset, cls.seen = _record(cartpole, "cartpole/random-v0")

    def assertHolds(self, buffer, seen):
        data, info = modes.to_numpy(buffer.gather_all())
        tf.nest.map_structure(
            lambda ours, theirs: self.assertAllEqual(ours[info.mask], theirs[seen.info.mask]),
            data,
            seen.data,
        )

    def test_default_buffer_is_exactly_full(self):
        buffer = load("cartpole/random-v0")
        self.assertHolds(buffer, self.seen)
        self.assertEqual(buffer.data_spec, data_spec(self.dataset))
        self.assertEqual([buffer.size(), buffer.capacity], [self.dataset.total_steps + 8] * 2)
        self.assertEqual(buffer.gather_all().info.mask.shape, (8, 21))

    def test_nested_spaces(self):
        dataset, seen = _record(Nested(), "nested/random-v0")
        self.assertHolds(load(dataset), seen)

    def test_a_filtered_dataset_gives_only_its_episodes(self):
        terminal = self.dataset.filter_episodes(lambda episode: episode.terminations[-1])
        self.assertBetween(len(terminal), 1, 7)
        buffer = load(terminal)
        self.assertEqual([buffer.size(), buffer.capacity], [sum(len(e) + 1 for e in terminal)] * 2)

    def test_episodes_are_spread_over_the_rings_of_a_replay_buffer(self):
        buffer = tfb.ReplayBuffer(
            data_spec(self.dataset), 300, num_envs=3, reader=tfb.NStepReader(1, 0.5)
        )
        self.assertIs(load(self.dataset, buffer), buffer)
        data, info = modes.to_numpy(buffer.gather(np.arange(300)))
        actual = np.column_stack([data.observation, data.next_observation, data.discount])
        expected = [
            np.column_stack([e.observations[:-1], e.observations[1:], 0.5 * ~e.terminations])
            for e in self.dataset
        ]
        self.assertCountEqual(actual[info.mask].tolist(), np.vstack(expected).tolist())

    def test_map_fn_decides_what_is_stored(self):
        def to_go(steps):
            return {"to_go": np.cumsum(steps.reward[::-1])[::-1], "action": steps.action}

        buffer = load(self.dataset, map_fn=to_go)
        returns = [episode.rewards.sum() for episode in self.dataset]
        self.assertAllEqual(buffer.gather_all().data["to_go"][:, 0], returns)

    def test_bad_input_is_refused_with_its_reason(self):
        with self.assertRaisesRegex(ValueError, "Keep the time axis"):
            load(self.dataset, map_fn=lambda steps: steps.reward[:-1])
        with self.assertRaisesRegex(ValueError, "no episodes"):
            load(self.dataset.filter_episodes(lambda episode: False))
        with self.assertRaisesRegex(TypeError, "must be a MinariDataset"):
            load(list(self.dataset))
        with self.assertRaisesRegex(TypeError, "must be a ReplayBuffer or"):
            load(self.dataset, [])
        with self.assertRaisesRegex(FileNotFoundError, "absent"):
            load("cartpole/absent-v0")


if __name__ == "__main__":
    tf.test.main()
