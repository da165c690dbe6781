"""Prioritized 3-step DQN on CartPole, with Keras 3 and a Gymnasium vector env.

It needs only the extra "gymnasium". Run it with `python examples/keras_dqn.py`.
"""

import argparse
import time

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import tf_buffers as tfb
from tf_buffers.integrations.gymnasium import RecordVectorEnv, data_spec

NUM_ENVS = 8
BATCH_SIZE = 128
WARM_UP = 1_000
EVALUATE_EVERY = 4_000
SOLVED = 475


def make_network() -> keras.Model:
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    # The angle's range is the smallest by far.
    scale = keras.layers.Rescaling([1.0, 1.0, 10.0, 1.0])
    return keras.Sequential([keras.Input([4]), scale, *hidden, keras.layers.Dense(2)])


def evaluate(policy, seed: int, episodes: int = 10) -> float:
    """Returns the policy's average return, over one episode of each of some new envs."""
    envs = gymnasium.make_vec("CartPole-v1", episodes)
    observations, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        observations, rewards, terminated, truncated, _ = envs.step(policy(observations).numpy())
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns.mean()


def train(max_steps: int, seed: int) -> None:
    keras.utils.set_random_seed(seed)
    online, target = make_network(), make_network()
    target.set_weights(online.get_weights())
    optimizer = keras.optimizers.Adam(1e-3)

    envs = gymnasium.make_vec("CartPole-v1", NUM_ENVS)
    buffer = tfb.ReplayBuffer(
        data_spec(envs),
        capacity=100_000,
        num_envs=NUM_ENVS,
        reader=tfb.NStepReader(n=3, gamma=0.99),
        sampler=tfb.PrioritizedSampler(),
        seed=seed,
    )
    # From here on, stepping the envs fills the buffer.
    envs = RecordVectorEnv(envs, buffer.add)

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def greedy(observations):
        return tf.argmax(online(observations), 1)

    @tf.function
    def learn():
        batch, info = buffer.sample(BATCH_SIZE)
        best = greedy(batch.next_observation)
        next_values = tf.gather(target(batch.next_observation), best, batch_dims=1)
        # The discount holds gamma to the right power, and is 0 only after a termination.
        targets = batch.reward + batch.discount * next_values
        with tf.GradientTape() as tape:
            errors = targets - tf.gather(online(batch.observation), batch.action, batch_dims=1)
            loss = tf.reduce_mean(info.weights * tf.square(errors))
        optimizer.apply(tape.gradient(loss, online.trainable_weights), online.trainable_weights)
        buffer.update_priorities(info.ids, errors)
        for slow, fast in zip(target.weights, online.weights, strict=True):
            slow.assign(0.98 * slow + 0.02 * fast)

    rng, start = np.random.default_rng(seed), time.monotonic()
    observations, _ = envs.reset(seed=seed)
    for step in range(NUM_ENVS, max_steps + 1, NUM_ENVS):
        explores = rng.random(NUM_ENVS) < max(0.05, 1 - step / 10_000)
        actions = np.where(explores, rng.integers(2, size=NUM_ENVS), greedy(observations))
        observations, *_ = envs.step(actions)
        if step >= WARM_UP:
            learn()
        if step % EVALUATE_EVERY == 0:
            average = evaluate(greedy, seed + step)
            print(f"step {step:>7,}  return {average:5.1f}  {time.monotonic() - start:3.0f} s")
            if average >= SOLVED:
                print("Solved.")
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--max_steps", type=int, default=200_000, help="env steps, over all envs")
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
