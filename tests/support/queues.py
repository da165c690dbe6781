"""Checks a queue against a buffer that is large enough to keep every step."""

from support import modes

import numpy as np
import tensorflow as tf

import tf_buffers as tfb

SPEC = {
    "step_type": tf.TensorSpec([], tf.int32),
    "observation": tf.TensorSpec([3]),
    "action": tf.TensorSpec([], tf.int64),
    "reward": tf.TensorSpec([]),
    "discount": tf.TensorSpec([]),
}


def stream(count, rng):
    """Returns `count` steps of one env, with stacks of 3. Some episodes are cut off."""
    lengths = rng.integers(1, 9, count)
    ages = np.concatenate([np.arange(length) for length in lengths])[: count + 1]
    is_last = (ages[1:] == 0) & (ages[:-1] > 0) & (rng.random(count) < 0.7)
    ages, times = ages[:-1], np.arange(count)
    return {
        "step_type": np.int32(np.minimum(ages, 1) + is_last),
        "observation": np.float32(times[:, None] - np.minimum([2, 1, 0], ages[:, None])),
        "action": times,
        "reward": np.float32(rng.integers(0, 9, count)),
        "discount": np.float32(rng.random(count) < 0.8),
    }


def check_gives_every_item_once(test, capacity=11, turns=60, **parts):
    """Adds and draws at random, in one thread, with env 0 far faster than env 1."""
    rng = np.random.default_rng(0)
    queue = tfb.ReplayBuffer(SPEC, 2 * capacity, num_envs=2, sampler=tfb.QueueSampler(), **parts)
    whole = tfb.ReplayBuffer(SPEC, 2 * 5 * turns, num_envs=2, **parts)
    streams, ends = [stream(5 * turns, rng) for _ in range(2)], [0, 0]
    ids, batches, refusals = [], [], 0
    for _ in range(turns):
        env, length = int(rng.random() < 0.2), rng.integers(1, 6)
        block = {name: x[ends[env] : ends[env] + length] for name, x in streams[env].items()}
        try:
            ids.append(queue.extend(block, env=env))
        except tf.errors.InvalidArgumentError as error:
            test.assertIn("would overwrite", error.message)
            refusals += 1
            batches.append(queue.sample(min(3, int(queue.stats()["drawable"]))))
        else:
            test.assertAllEqual(whole.extend(block, env=env), ids[-1])
            ends[env] += length
    queue.close()
    whole.close()
    while queue.can_sample(3):
        batches.append(queue.sample(3))

    test.assertGreater(refusals, 0)
    data, info = tf.nest.map_structure(lambda *x: np.concatenate(x), *batches)
    drawn = info.ids[info.ids >= 0]
    everything = whole.gather(np.concatenate(ids)).info.ids.numpy()
    items = everything[everything >= 0]
    for env in range(2):
        test.assertAllEqual(drawn[drawn % 2 == env], items[items % 2 == env])
    expected = modes.to_numpy(whole.gather(info.ids))
    tf.nest.map_structure(test.assertAllEqual, data, expected.data)
    test.assertAllEqual(info.mask, expected.info.mask)
