"""What the tests of the loaders share."""

import contextlib
import warnings

from support import modes

import numpy as np
import tensorflow as tf

import tf_buffers as tfb


def spec(observation=None, policy_info=()):
    """Returns the spec of steps with scalar actions, and by default scalar observations."""
    kind, number = tf.TensorSpec([], tf.int32), tf.TensorSpec([])
    observation = number if observation is None else observation
    return tfb.Step(kind, observation, number, policy_info, kind, number, number)


def episodes(buffer, field="observation"):
    """Returns a field of each episode held, as lists. A ring's come env by env."""
    data, info = modes.to_numpy(buffer.gather_all())
    values, types = getattr(data, field)[info.mask], data.step_type[info.mask]
    return [part.tolist() for part in np.split(values, np.flatnonzero(types == 0)) if len(part)]


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
