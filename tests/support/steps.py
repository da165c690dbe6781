"""Small steps whose values say where they came from."""

import numpy as np
import tensorflow as tf

import tf_buffers as tfb

_INT, _FLOAT = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float32)

SPEC = tfb.Step(
    step_type=_INT,
    observation=_FLOAT,
    action=tf.TensorSpec([], tf.int64),
    policy_info=(),
    next_step_type=_INT,
    reward=_FLOAT,
    discount=_FLOAT,
)


def make(observation, step_type=1, reward=None, discount=1):
    """Returns `SPEC` steps shaped like `observation`, which is also the action and reward."""
    observation = np.asarray(observation, np.float32)

    def field(value, dtype):
        return np.broadcast_to(value, observation.shape).astype(dtype)

    return tfb.Step(
        step_type=field(step_type, np.int32),
        observation=observation,
        action=field(observation, np.int64),
        policy_info=(),
        next_step_type=field(1, np.int32),
        reward=field(observation if reward is None else reward, np.float32),
        discount=field(discount, np.float32),
    )


def episode(observations, reward=None, discount=1):
    """Returns one whole episode, whose last observation is the boundary."""
    return make(observations, [0, *[1] * (len(observations) - 2), 2], reward, discount)


def at(steps, index):
    """Returns `steps[index]`, taken from every field."""
    return tf.nest.map_structure(lambda field: np.asarray(field[index]), steps)
