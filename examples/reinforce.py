"""REINFORCE on CartPole, set up as in TF-Agents' tutorial, with no Reverb server.

TF_USE_LEGACY_KERAS=1 python examples/reinforce.py    (on TensorFlow 2.15, without the variable)
"""

import argparse

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tf_agents.agents import ReinforceAgent
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.environments import suite_gym
from tf_agents.networks import Sequential
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.specs import tensor_spec

import tf_buffers as tfb

TIME_LIMIT, REPORT_EVERY = 200, 25


def actor_network(observation_spec: tf.TensorSpec, num_actions: int) -> Sequential:
    # The tutorial's ActorDistributionNetwork cannot be built for discrete actions under the newest
    # NumPy: its CategoricalProjectionNetwork calls int() on an array of shape (1,).
    small = tf.keras.initializers.VarianceScaling(0.1)
    layers = [
        tf.keras.layers.Dense(100, "relu"),
        tf.keras.layers.Dense(num_actions, kernel_initializer=small),
        tf.keras.layers.Lambda(lambda x: tfp.distributions.Categorical(x, dtype=tf.int64)),
    ]
    return Sequential(layers, input_spec=observation_spec)


def main(iterations: int, learning_rate: float, seed: int) -> None:
    tf.keras.utils.set_random_seed(seed)
    env = suite_gym.load("CartPole-v0")
    env.seed(seed)
    time_step_spec, action_spec = tensor_spec.from_spec((env.time_step_spec(), env.action_spec()))
    agent = ReinforceAgent(
        time_step_spec,
        action_spec,
        actor_network(time_step_spec.observation, int(action_spec.maximum) + 1),
        tf.keras.optimizers.Adam(learning_rate),
        normalize_returns=True,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
    )
    agent.initialize()

    # An episode of n actions has n + 1 steps, with its boundary.
    buffer = tfb.TrajectoryReplayBuffer(agent.collect_data_spec, 2000, max_length=TIME_LIMIT + 1)
    policy = PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
    driver = PyDriver(env, policy, [buffer.add], max_episodes=1)

    @tf.function
    def learn() -> tf.Tensor:
        # Without trim, the agent would count the padding when it normalizes returns.
        episode = buffer.sample_trajectories(1, trim=True).data
        agent.train(episode)
        buffer.clear()  # REINFORCE is on-policy.
        return tf.reduce_sum(episode.reward)

    returns = []
    for iteration in range(1, iterations + 1):
        driver.run(env.reset())
        returns.append(float(learn()))
        if iteration % REPORT_EVERY == 0:
            average = np.mean(returns[-REPORT_EVERY:])
            print(f"{iteration:4} episodes: average return {average:5.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=250)
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
