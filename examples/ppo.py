"""PPO on CartPole from one buffer: `read` a rollout, `update` it with GAE, and train by epochs.

It needs only the extra "gymnasium". Run it with `python examples/ppo.py`.
"""

import argparse

import gymnasium
import numpy as np
import tensorflow as tf

import tf_buffers as tfb
from tf_buffers.integrations.gymnasium import RecordVectorEnv, data_spec

NUM_ENVS, ROLLOUT, BATCH_SIZE, EPOCHS = 20, 50, 250, 20
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.98, 0.8, 0.2, 1e-3
EVALUATE_EVERY = 10_000
LAST = 2  # The step_type of a boundary, which holds an episode's final observation.


def make_buffer(envs: gymnasium.vector.VectorEnv, seed: int) -> tfb.ReplayBuffer:
    """Returns a buffer that holds one rollout, which the next one overwrites."""
    extras = dict.fromkeys(["log_prob", "advantage", "return"], tf.TensorSpec([]))
    return tfb.ReplayBuffer(
        data_spec(envs, policy_info=extras),
        # One step more, since a rollout's newest step waits for the next to give it a successor.
        capacity=envs.num_envs * (ROLLOUT + 1),
        num_envs=envs.num_envs,
        reader=tfb.NStepReader(1, GAMMA),  # It never draws a boundary or the newest step.
        sampler=tfb.EpochSampler(),
        seed=seed,
    )


def write_advantages(buffer: tfb.ReplayBuffer, critic) -> None:
    """Stores the GAE of every step held, and the return that the critic should have given."""
    oldest, offsets = buffer.gather_all().info.ids, tf.range(ROLLOUT + 1)
    fields = ["step_type", "observation", "reward", "discount"]
    steps, info = buffer.read(oldest, offsets, fields=fields, episodes="cross")
    # Boundaries get a value too. The discount before one is 1 at a time limit, and 0 at a fall.
    values = tf.reshape(critic(tf.reshape(steps["observation"], [-1, 4])), [buffer.num_envs, -1])
    discounts = GAMMA * steps["discount"][:, :-1]
    errors = steps["reward"][:, :-1] + discounts * values[:, 1:] - values[:, :-1]
    # Zeros at a boundary keep the next episode out of the sum.
    has_next = (steps["step_type"][:, :-1] != LAST) & info.mask[:, 1:]
    terms = [tf.transpose(tf.where(has_next, x, 0.0)) for x in (errors, LAMBDA * discounts)]
    start = tf.zeros([buffer.num_envs])
    advantages = tf.scan(lambda later, now: now[0] + now[1] * later, terms, start, reverse=True)
    advantages = tf.transpose(advantages)
    new = {"advantage": advantages, "return": advantages + values[:, :-1]}
    new = {("policy_info", name): value for name, value in new.items()}
    buffer.update(oldest, new, offsets[:-1], episodes="cross")


def make_network(outputs: int, gain: float) -> tf.keras.Model:
    def dense(units, activation, gain):
        weights = tf.keras.initializers.Orthogonal(gain, seed=np.random.randint(2**31))
        return tf.keras.layers.Dense(units, activation, kernel_initializer=weights)

    hidden = [dense(64, "tanh", 2**0.5) for _ in range(2)]
    network = tf.keras.Sequential([*hidden, dense(outputs, None, gain)])
    network.build([None, 4])
    return network


def evaluate(policy, seed: int, episodes: int = 100) -> float:
    """Returns the greedy policy's average return, over one episode of each of some new envs."""
    envs = gymnasium.make_vec("CartPole-v1", episodes)
    observations, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        actions = policy(observations).numpy().argmax(1)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns.mean()


def train(max_steps: int, seed: int) -> None:
    tf.keras.utils.set_random_seed(seed)
    actor, critic = make_network(2, 0.01), make_network(1, 1.0)
    weights = actor.trainable_weights + critic.trainable_weights
    optimizer = tf.keras.optimizers.Adam(LEARNING_RATE, epsilon=1e-5, global_clipnorm=0.5)
    optimizer.build(weights)
    envs = gymnasium.make_vec("CartPole-v1", NUM_ENVS)
    buffer = make_buffer(envs, seed)

    @tf.function(jit_compile=True)
    def policy(observations):
        return tf.nn.log_softmax(actor(observations))

    @tf.function(jit_compile=True)
    def improve(batch, mask, clip):
        def mean(x):  # An epoch's last batch is padded.
            return tf.reduce_sum(mask * x) / tf.reduce_sum(mask)

        stored = batch.extras["policy_info"]
        advantages = stored["advantage"] - mean(stored["advantage"])
        advantages /= tf.sqrt(mean(advantages**2)) + 1e-8
        with tf.GradientTape() as tape:
            log_probs = tf.reduce_sum(policy(batch.observation) * tf.one_hot(batch.action, 2), 1)
            ratios = tf.exp(log_probs - stored["log_prob"])
            clipped = tf.clip_by_value(ratios, 1 - clip, 1 + clip)
            gains = tf.minimum(ratios * advantages, clipped * advantages)
            loss = mean(0.5 * (critic(batch.observation)[:, 0] - stored["return"]) ** 2 - gains)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    @tf.function
    def learn(remaining):
        write_advantages(buffer, critic)
        optimizer.learning_rate.assign(LEARNING_RATE * remaining)
        for _ in tf.range(EPOCHS * NUM_ENVS * ROLLOUT // BATCH_SIZE):
            batch, info = buffer.sample(BATCH_SIZE)  # When an epoch is over, the next begins.
            improve(batch, tf.cast(info.mask, tf.float32), CLIP * remaining)

    observer = tfb.StagedObserver(buffer, ROLLOUT)  # It writes as each rollout ends.
    envs, rng = RecordVectorEnv(envs, observer), np.random.default_rng(seed)
    observations, _ = envs.reset(seed=seed)
    zeros = np.zeros(NUM_ENVS, np.float32)
    for step in range(NUM_ENVS, max_steps + 1, NUM_ENVS):
        log_probs = policy(observations).numpy()
        actions = np.argmax(log_probs + rng.gumbel(size=log_probs.shape), 1)
        chosen = log_probs[np.arange(NUM_ENVS), actions]
        extras = {"log_prob": chosen, "advantage": zeros, "return": zeros}
        observations, *_ = envs.step(actions, policy_info=extras)
        if step % (NUM_ENVS * ROLLOUT) == 0:
            learn(tf.constant(1 - (step - NUM_ENVS * ROLLOUT) / max_steps))
        if step % EVALUATE_EVERY == 0:
            print(f"step {step:>7,}  return {evaluate(policy, seed + step):5.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--max_steps", type=int, default=100_000, help="env steps, over all envs")
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
