"""A DQN learns MountainCar sooner if half of each batch comes from the logs of a decent driver.

python examples/offline_to_online.py [--seeds 5]
"""

import argparse
import math
import statistics

import numpy as np
import tensorflow as tf

import tf_buffers as tfb
from tf_buffers.integrations import d4rl

ENVS, BATCH, TURNS, TIME_LIMIT, EPISODES = 16, 128, 250, 200, 50
SOLVED = 130  # Steps to the flag, on average.
FIRST, MID, LAST = 0, 1, 2


def physics(state: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the next states of MountainCar-v0, and which of them are at the flag."""
    place, speed = tf.unstack(state, axis=1)
    speed += 0.001 * tf.cast(action - 1, tf.float32) - 0.0025 * tf.cos(3 * place)
    speed = tf.clip_by_value(speed, -0.07, 0.07)
    place = tf.clip_by_value(place + speed, -1.2, 0.6)
    return tf.stack([place, tf.where(place <= -1.2, tf.maximum(speed, 0), speed)], 1), place >= 0.5


def record(seed: int) -> dict[str, np.ndarray]:
    """Returns flat arrays from a driver who pushes the way the car rolls, or else at random."""
    rng, rows, drives = np.random.default_rng(seed), [], np.ones(EPISODES, bool)
    state = np.float32(rng.uniform([-0.6, 0], [-0.4, 0], [EPISODES, 2]))
    for age in range(1, TIME_LIMIT + 1):
        slips = rng.random(EPISODES) < 0.25
        action = np.int32(np.where(slips, rng.integers(0, 3, EPISODES), 2 * (state[:, 1] > 0)))
        following, arrives = (result.numpy() for result in physics(state, action))
        times_out = np.full(EPISODES, age == TIME_LIMIT)
        rows.append((drives, state, action, -np.ones(EPISODES), following, arrives, times_out))
        state, drives = following, drives & ~arrives
    driven, *columns = (np.stack(column, 1) for column in zip(*rows, strict=True))
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return {key: column[driven] for key, column in zip(keys, columns, strict=True)}


def steps_to_solve(seed: int, logs: dict[str, np.ndarray] | None, most_steps: int) -> float:
    """Returns the env steps that the greedy policy needed, or infinity after `most_steps`."""
    integer, real = tf.TensorSpec([], tf.int32), tf.TensorSpec([])
    spec = tfb.Step(integer, tf.TensorSpec([2]), integer, (), integer, real, real)
    reader = tfb.NStepReader(n=3, gamma=0.99)
    source = online = tfb.ReplayBuffer(spec, 200_000, num_envs=ENVS, reader=reader, seed=seed)
    if logs is not None:
        capacity = len(logs["actions"]) + EPISODES  # Each episode gains a boundary.
        offline = d4rl.load(logs, tfb.ReplayBuffer(spec, capacity, reader=reader, seed=seed))
        source = tfb.Mixture([offline, online], shares=[0.5, 0.5])

    tf.keras.utils.set_random_seed(seed)
    rng, optimizer = tf.random.Generator.from_seed(seed), tf.keras.optimizers.Adam(2e-3)
    layers = [tf.keras.Input([2]), tf.keras.layers.Rescaling([2, 30], [0.6, 0])]
    layers += [tf.keras.layers.Dense(64, "relu") for _ in range(2)]
    network = tf.keras.Sequential([*layers, tf.keras.layers.Dense(3)])
    target = tf.keras.models.clone_model(network)
    optimizer.build(network.trainable_variables)

    def fresh_states() -> tf.Tensor:
        return rng.uniform([ENVS, 1], -0.6, -0.4) * [1.0, 0.0]

    def act(state: tf.Tensor, step_type: tf.Tensor, age: tf.Tensor) -> tuple[tf.Tensor, ...]:
        greedy = tf.argmax(network(state), 1, tf.int32)
        other = rng.uniform([ENVS], 0, 3, tf.int32)
        action = tf.where(rng.uniform([ENVS]) < 0.1, other, greedy)
        following, arrives = physics(state, action)
        resets, ends = step_type == LAST, arrives | (age + 1 == TIME_LIMIT)
        next_type = tf.where(resets, FIRST, tf.where(ends, LAST, MID))
        discount = tf.where(arrives, 0.0, 1.0)
        online.add(tfb.Step(step_type, state, action, (), next_type, -tf.ones([ENVS]), discount))
        following = tf.where(resets[:, None], fresh_states(), following)
        return following, next_type, tf.where(resets, 0, age + 1)

    def learn() -> None:
        batch = source.sample(BATCH).data
        best = tf.one_hot(tf.argmax(network(batch.next_observation), 1), 3)
        future = tf.reduce_sum(target(batch.next_observation) * best, 1)
        with tf.GradientTape() as tape:
            values = tf.reduce_sum(network(batch.observation) * tf.one_hot(batch.action, 3), 1)
            loss = tf.reduce_mean((values - batch.reward - batch.discount * future) ** 2)
        weights = network.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        for slow, fast in zip(target.trainable_variables, weights, strict=True):
            slow.assign(0.98 * slow + 0.02 * fast)

    @tf.function(jit_compile=True)
    def train_and_evaluate(envs: tuple[tf.Tensor, ...]) -> tuple[tuple[tf.Tensor, ...], tf.Tensor]:
        for _ in tf.range(TURNS):
            envs = act(*envs)
            learn()
        state, drives, steps = fresh_states(), tf.ones([ENVS], tf.bool), tf.zeros([ENVS])
        for _ in tf.range(TIME_LIMIT):
            state, arrives = physics(state, tf.argmax(network(state), 1))
            steps, drives = steps + tf.cast(drives, tf.float32), drives & ~arrives
        return envs, tf.reduce_mean(steps)

    envs, steps = (fresh_states(), *tf.zeros([2, ENVS], tf.int32)), TIME_LIMIT
    while not source.can_sample(BATCH):
        envs = act(*envs)
    while steps > SOLVED and online.stats()["adds"] < most_steps:
        envs, steps = train_and_evaluate(envs)
    return int(online.stats()["adds"]) if steps <= SOLVED else math.inf


def main(seeds: int, most_steps: int) -> None:
    results = []
    for seed in range(seeds):
        logs = record(seed)
        alone, mixed = (steps_to_solve(seed, given, most_steps) for given in (None, logs))
        results.append((alone, mixed))
        driver = f"the driver takes {len(logs['actions']) / EPISODES:.0f} steps"
        print(f"seed {seed}: {driver}; env steps alone {alone}, mixed {mixed}", flush=True)
    alone, mixed = map(statistics.median, zip(*results, strict=True))
    print(f"median: env steps alone {alone:.0f}, mixed {mixed:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--most_steps", type=int, default=600_000, help="then a run gives up")
    main(**vars(parser.parse_args()))
