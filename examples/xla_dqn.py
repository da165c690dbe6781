"""CartPole, a policy, the buffer and a DQN update, all in one loop that XLA compiles.

python examples/xla_dqn.py [--no-xla]
"""

import argparse
import itertools
import math
import time

import tensorflow as tf

import tf_buffers as tfb

ENVS, BATCH, TURNS, TIME_LIMIT = 16, 128, 1000, 500
FIRST, MID, LAST = 0, 1, 2


def physics(state: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the next states of CartPole-v1, and which of them have fallen."""
    _, speed, angle, spin = tf.unstack(state, axis=1)
    push = (tf.where(action == 1, 10.0, -10.0) + 0.05 * spin**2 * tf.sin(angle)) / 1.1
    turn = (9.8 * tf.sin(angle) - tf.cos(angle) * push) / (2 / 3 - tf.cos(angle) ** 2 / 22)
    state = state + 0.02 * tf.stack([speed, push - turn * tf.cos(angle) / 22, spin, turn], 1)
    return state, (tf.abs(state[:, 0]) > 2.4) | (tf.abs(state[:, 2]) > math.radians(12))


class Dqn(tf.Module):
    def __init__(self, seed: int):
        self.random = tf.random.Generator.from_seed(seed)
        sizes = itertools.pairwise([4, 64, 64, 2])  # Each matrix has a last row of biases.
        self.online = [tf.Variable(self.random.normal([n + 1, m]) / n**0.5) for n, m in sizes]
        self.target, self.means, self.squares = (
            [tf.Variable(scale * layer) for layer in self.online] for scale in (1, 0, 0)
        )
        self.turn = tf.Variable(0.0)
        self.state = tf.Variable(self.fresh_states())
        self.step_type, self.age = (tf.Variable(tf.zeros([ENVS], tf.int32)) for _ in range(2))
        self.returns = tf.Variable(tf.zeros([ENVS], tf.int32))  # Of each env's last episode.

        integer, real = tf.TensorSpec([], tf.int32), tf.TensorSpec([])
        spec = tfb.Step(integer, tf.TensorSpec([4]), integer, (), integer, real, real)
        reader = tfb.NStepReader(n=3, gamma=0.99)
        self.buffer = tfb.ReplayBuffer(spec, 200_000, num_envs=ENVS, reader=reader, seed=seed)

    def fresh_states(self) -> tf.Tensor:
        return self.random.uniform([ENVS, 4], -0.05, 0.05)

    def values(self, layers: list[tf.Variable], x: tf.Tensor) -> tf.Tensor:
        x = x * [1.0, 1.0, 10.0, 1.0]  # The angle has by far the smallest range.
        for layer in layers[:-1]:
            x = tf.nn.relu(x @ layer[:-1] + layer[-1])
        return x @ layers[-1][:-1] + layers[-1][-1]

    def act(self) -> None:
        explores = self.random.uniform([ENVS]) < tf.maximum(1 - self.turn / 3000, 0.01)
        greedy = tf.argmax(self.values(self.online, self.state), 1, tf.int32)
        action = tf.where(explores, self.random.uniform([ENVS], 0, 2, tf.int32), greedy)
        state, falls = physics(self.state, action)
        resets, age = self.step_type == LAST, self.age + 1
        next_type = tf.where(resets, FIRST, tf.where(falls | (age == TIME_LIMIT), LAST, MID))
        reward, discount = tf.ones([ENVS]), tf.where(falls, 0.0, 1.0)
        self.buffer.add(
            tfb.Step(self.step_type, self.state, action, (), next_type, reward, discount)
        )
        self.returns.assign(tf.where(next_type == LAST, age, self.returns))
        self.state.assign(tf.where(resets[:, None], self.fresh_states(), state))
        self.age.assign(tf.where(resets, 0, age))
        self.step_type.assign(next_type)

    def learn(self) -> None:
        batch = self.buffer.sample(BATCH).data
        best = tf.one_hot(tf.argmax(self.values(self.online, batch.next_observation), 1), 2)
        future = tf.reduce_sum(self.values(self.target, batch.next_observation) * best, 1)
        with tf.GradientTape() as tape:
            chosen = self.values(self.online, batch.observation) * tf.one_hot(batch.action, 2)
            errors = tf.reduce_sum(chosen, 1) - (batch.reward + batch.discount * future)
            loss = tf.reduce_mean(errors**2)
        gradients = tape.gradient(loss, self.online)
        rate = 2e-3 / (1 + self.turn.assign_add(1) / 5000)
        for gradient, *layer in zip(
            gradients, self.online, self.target, self.means, self.squares, strict=True
        ):
            weights, target, mean, square = layer  # Adam, and a slowly following target.
            mean.assign(0.9 * mean + 0.1 * gradient)
            square.assign(0.99 * square + 0.01 * gradient**2)
            weights.assign_sub(rate * mean / (tf.sqrt(square) + 1e-6))
            target.assign(0.99 * target + 0.01 * weights)

    def run(self) -> tf.Tensor:
        for _ in tf.range(TURNS):
            self.act()
            self.learn()
        return tf.reduce_mean(tf.cast(self.returns, tf.float32))


def main(xla: bool, rounds: int, seed: int) -> None:
    dqn = Dqn(seed)
    while not dqn.buffer.can_sample(BATCH):
        dqn.act()
    run, seconds = tf.function(dqn.run, jit_compile=xla), []
    for number in range(1, rounds + 1):
        began = time.perf_counter()
        average = float(run())
        seconds.append(time.perf_counter() - began)
        print(f"{number * TURNS * ENVS:7} steps: average return {average:5.1f}", flush=True)
        if average >= 475:
            break
    print(f"{TURNS * ENVS / min(seconds):.0f} steps per second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xla", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=60, help=f"the most, of {TURNS} turns each")
    parser.add_argument("--seed", type=int, default=0)
    # A compiled function must run on the device that holds its variables, the buffer's included.
    with tf.device("CPU:0"):
        main(**vars(parser.parse_args()))
