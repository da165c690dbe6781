"""Bit flipping (Andrychowicz et al., 2017): a DQN with hindsight, in one loop that XLA compiles.

python examples/hindsight_bits.py [--bits 10 20 30 40 50] [--no-hindsight]

An action flips one of n bits. It costs 1, unless it makes them equal to a random goal, which ends
the episode. So do n actions. Random play almost never gets there, so it has nothing to learn from.
"""

import argparse
import itertools
import time

import tensorflow as tf

import tf_buffers as tfb

ENVS, BATCH, TURNS, TRIALS, GAMMA = 16, 128, 1000, 1000, 0.98
FIRST, MID, LAST = 0, 1, 2


def outcome(achieved: tf.Tensor, goal: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the reward and the discount, for the env and for the reader alike."""
    missed = tf.cast(tf.reduce_any(achieved != goal, 1), tf.float32)
    return -missed, missed


class Dqn(tf.Module):
    def __init__(self, bits: int, hindsight: bool, seed: int):
        self.bits, self.random = bits, tf.random.Generator.from_seed(seed)
        sizes = itertools.pairwise([2 * bits, 256, bits + 1])  # The last row of each is biases.
        self.online = [tf.Variable(self.random.normal([n + 1, m]) / (3 * n**0.5)) for n, m in sizes]
        self.target, self.means, self.squares = (
            [tf.Variable(scale * layer) for layer in self.online] for scale in (1, 0, 0)
        )
        self.state, self.goal = map(tf.Variable, self.fresh_tasks(ENVS))
        self.step_type, self.age = (tf.Variable(tf.zeros([ENVS], tf.int32)) for _ in range(2))

        integer, real = tf.TensorSpec([], tf.int32), tf.TensorSpec([])
        goals = dict.fromkeys(["achieved_goal", "desired_goal"], tf.TensorSpec([bits], tf.bool))
        spec = tfb.Step(integer, goals, integer, (), integer, real, real)
        reader = tfb.HindsightReader(outcome, GAMMA) if hindsight else tfb.NStepReader(1, GAMMA)
        self.buffer = tfb.ReplayBuffer(spec, 100_000, num_envs=ENVS, reader=reader, seed=seed)

    def fresh_tasks(self, count: int) -> list[tf.Tensor]:
        return tf.unstack(self.random.uniform([2, count, self.bits]) < 0.5)

    def values(self, layers: list[tf.Variable], achieved_goal, desired_goal) -> tf.Tensor:
        x = tf.where(tf.concat([achieved_goal, desired_goal], 1), 1.0, -1.0)
        x = tf.nn.relu(x @ layers[0][:-1] + layers[0][-1])
        x = x @ layers[1][:-1] + layers[1][-1]  # Duelling: the state's value, then advantages.
        return x[:, :1] + x[:, 1:] - tf.reduce_mean(x[:, 1:], 1, keepdims=True)

    def best(self, achieved_goal: tf.Tensor, desired_goal: tf.Tensor) -> tf.Tensor:
        return tf.argmax(self.values(self.online, achieved_goal, desired_goal), 1, tf.int32)

    def flip(self, state: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return state != (action[:, None] == tf.range(self.bits))

    def act(self) -> None:
        explores = self.random.uniform([ENVS]) < 0.2
        guess = self.random.uniform([ENVS], 0, self.bits, tf.int32)
        action = tf.where(explores, guess, self.best(self.state, self.goal))
        state = self.flip(self.state, action)
        reward, discount = outcome(state, self.goal)
        resets, age = self.step_type == LAST, self.age + 1
        next_type = tf.where(
            resets, FIRST, tf.where((discount == 0) | (age == self.bits), LAST, MID)
        )
        seen = {"achieved_goal": self.state, "desired_goal": self.goal}
        self.buffer.add(tfb.Step(self.step_type, seen, action, (), next_type, reward, discount))
        fresh_state, fresh_goal = self.fresh_tasks(ENVS)
        self.state.assign(tf.where(resets[:, None], fresh_state, state))
        self.goal.assign(tf.where(resets[:, None], fresh_goal, self.goal))
        self.age.assign(tf.where(resets, 0, age))
        self.step_type.assign(next_type)

    def learn(self) -> None:
        batch = self.buffer.sample(BATCH).data
        best = tf.one_hot(self.best(**batch.next_observation), self.bits)
        future = tf.reduce_sum(self.values(self.target, **batch.next_observation) * best, 1)
        wanted = tf.clip_by_value(batch.reward + batch.discount * future, -1 / (1 - GAMMA), 0)
        with tf.GradientTape() as tape:
            values = self.values(self.online, **batch.observation)
            chosen = tf.reduce_sum(values * tf.one_hot(batch.action, self.bits), 1)
            loss = tf.reduce_mean((chosen - wanted) ** 2)
        gradients = tape.gradient(loss, self.online)
        for gradient, *layer in zip(
            gradients, self.online, self.target, self.means, self.squares, strict=True
        ):
            weights, target, mean, square = layer  # Adam, and a slowly following target.
            mean.assign(0.9 * mean + 0.1 * gradient)
            square.assign(0.99 * square + 0.01 * gradient**2)
            weights.assign_sub(1e-3 * mean / (tf.sqrt(square) + 1e-6))
            target.assign(0.995 * target + 0.005 * weights)

    @tf.function(jit_compile=True)
    def run(self) -> tf.Tensor:
        """Trains for a round, and returns the share of new tasks that greedy play then solves."""
        for _ in tf.range(TURNS):
            self.act()
            self.learn()
        (state, goal), solved = self.fresh_tasks(TRIALS), tf.zeros([TRIALS], tf.bool)
        for _ in tf.range(self.bits):
            state = self.flip(state, self.best(state, goal))
            solved |= tf.reduce_all(state == goal, 1)
        return tf.reduce_mean(tf.cast(solved, tf.float32))


def main(bits: list[int], hindsight: bool, rounds: int, seed: int) -> None:
    for size in bits:
        dqn, began = Dqn(size, hindsight, seed), time.process_time()
        for number in range(1, rounds + 1):
            success, seconds = float(dqn.run()), time.process_time() - began
            progress = f"{size} bits, {number * TURNS:5} updates, {seconds:3.0f} s of CPU"
            print(f"{progress}: success {success:.3f}", flush=True)
            if success >= 0.99:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", default=[20])
    parser.add_argument("--hindsight", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=30, help=f"the most, of {TURNS} updates each")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
