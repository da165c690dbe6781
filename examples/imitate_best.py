"""A policy learns CartPole by imitating its own best episodes. Needs the `agents` extra.

python examples/imitate_best.py
"""

import argparse
import importlib.util
import os
import pathlib

# TF-Agents needs Keras 2, and TensorFlow reads this variable as it is imported.
if importlib.util.find_spec("tf_keras"):
    os.environ["TF_USE_LEGACY_KERAS"] = "1"

import gin
import tensorflow as tf
from tf_agents.drivers.dynamic_episode_driver import DynamicEpisodeDriver
from tf_agents.environments import BatchedPyEnvironment, TFPyEnvironment, suite_gym
from tf_agents.metrics.tf_metrics import AverageReturnMetric
from tf_agents.networks.q_network import QNetwork
from tf_agents.policies.q_policy import QPolicy

import tf_buffers as tfb

CONFIG = pathlib.Path(__file__).parents[1] / "configs" / "best_episodes.gin"
ENVS, EPISODES, UPDATES, BATCH = 16, 48, 100, 128


def main(rounds: int, seed: int) -> None:
    gin.parse_config_file(str(CONFIG))
    tf.keras.utils.set_random_seed(seed)
    games = [suite_gym.load("CartPole-v1") for _ in range(ENVS)]
    for index, game in enumerate(games):
        game.seed(seed * ENVS + index)
    env = TFPyEnvironment(BatchedPyEnvironment(games, multithreading=False))

    # A QPolicy draws its actions from the softmax of its network's outputs.
    network = QNetwork(env.observation_spec(), env.action_spec(), fc_layer_params=[64])
    policy = QPolicy(env.time_step_spec(), env.action_spec(), network)
    optimizer = tf.keras.optimizers.Adam(3e-3)
    buffer = tfb.TrajectoryReplayBuffer(policy.collect_data_spec, num_envs=ENVS)
    played = AverageReturnMetric(batch_size=ENVS, buffer_size=EPISODES)
    driver = DynamicEpisodeDriver(env, policy, [buffer.add, played], num_episodes=EPISODES)
    collect = tf.function(driver.run, autograph=False)

    @tf.function
    def imitate() -> None:
        for _ in tf.range(UPDATES):
            steps = buffer.sample(BATCH).data
            with tf.GradientTape() as tape:
                logits, _ = network(steps.observation)
                loss = tf.reduce_mean(
                    tf.nn.sparse_softmax_cross_entropy_with_logits(steps.action, logits)
                )
            optimizer.minimize(loss, network.trainable_variables, tape=tape)

    for number in range(1, rounds + 1):
        played.reset()
        collect()
        kept = tf.reduce_mean(tf.reduce_sum(buffer.gather_all().data.reward, 1))
        print(f"round {number:2}: played {played.result():5.1f}, kept {kept:5.1f}", flush=True)
        imitate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
