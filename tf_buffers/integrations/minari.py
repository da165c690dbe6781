"""Offline data: fills a buffer from a Minari dataset."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers.elements import FIRST, LAST, MID, Nest, Step
from tf_buffers.inputs import conversion
from tf_buffers.inputs.fields import Fields
from tf_buffers.replay.buffer import ReplayBuffer
from tf_buffers.trajectory.buffer import TrajectoryReplayBuffer

try:
    import minari
    import tqdm

    from tf_buffers.integrations.gymnasium import data_spec
except ImportError:
    raise ImportError(
        'This integration needs Minari and tqdm: pip install "tf-buffers[minari]"'
    ) from None

__all__ = ["load"]

_Buffer = ReplayBuffer | TrajectoryReplayBuffer


def load(
    dataset: minari.MinariDataset | str,
    buffer: _Buffer | None = None,
    *,
    map_fn: Callable[[Step], Nest] | None = None,
) -> _Buffer:
    """Adds every episode of `dataset` to a buffer, one at a time, and returns the buffer.

    An episode of n actions becomes n + 1 `Step`s of `gymnasium.data_spec(dataset)`. The
    last is the boundary, and the discount before it is 0 if the episode terminated.

    Args:
        dataset: a dataset, or the id of one on this machine. Nothing is downloaded.
        buffer: by default a new `TrajectoryReplayBuffer` that is just large enough. A
            `ReplayBuffer` with several envs gets each episode in the ring that has had
            the fewest steps. A buffer that is too small evicts as it always does.
        map_fn: turns an episode, a `Step` of `[time, ...]` NumPy arrays, into what is
            stored. With the default buffer it must keep the length, and its first result
            gives the spec.
    """
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset, download=False)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or the id of one, but got {dataset!r}.")
    if not isinstance(buffer, _Buffer | None):
        raise TypeError(
            f"buffer must be a ReplayBuffer or a TrajectoryReplayBuffer, but got {buffer!r}."
        )
    fields = Fields(data_spec(dataset))
    is_exact = buffer is None
    loaded = np.zeros(1 if buffer is None else buffer.num_envs, np.int64)
    # With `disable=None` the bar shows on a terminal, and stays out of log files.
    for episode in tqdm.tqdm(dataset.iterate_episodes(), dataset.id, len(dataset), disable=None):
        steps = _steps(episode, fields)
        length = len(steps.step_type)
        if map_fn is not None:
            steps = map_fn(steps)
            if is_exact:
                _need_length(steps, length)
        if buffer is None:
            buffer = _exact_buffer(dataset, steps)
        if isinstance(buffer, TrajectoryReplayBuffer):
            buffer.append_trajectory(steps)
        else:
            env = np.argmin(loaded)
            buffer.extend(steps, env=env)
            loaded[env] += length
    if buffer is None:
        raise ValueError(f"{dataset.id} has no episodes to size a buffer by. Pass a buffer.")
    return buffer


def _steps(episode: minari.EpisodeData, fields: Fields) -> Step:
    """Returns an episode with its boundary, for which Minari has only the observation."""

    def with_boundary(array: Any, last: float = 0) -> np.ndarray:
        return np.concatenate([array, np.full((1, *np.shape(array)[1:]), last, array.dtype)])

    step_type = np.array([FIRST, *[MID] * (len(episode) - 1), LAST], np.int32)
    steps = Step(
        step_type=step_type,
        observation=episode.observations,
        action=tf.nest.map_structure(with_boundary, episode.actions),
        policy_info=(),
        next_step_type=np.roll(step_type, -1),
        reward=with_boundary(episode.rewards),
        discount=with_boundary(np.where(episode.terminations, 0.0, 1.0), 1),
    )
    return fields.pack(map(conversion.convert, fields.flatten(steps), fields))


def _need_length(steps: Nest, length: int) -> None:
    for leaf in tf.nest.flatten(steps):
        if np.shape(leaf)[:1] != (length,):
            raise ValueError(
                f"map_fn made an array of shape {np.shape(leaf)} from an episode of {length} "
                "steps. Keep the time axis as it is, or pass a buffer of your own."
            )


def _exact_buffer(dataset: minari.MinariDataset, steps: Nest) -> TrajectoryReplayBuffer:
    """Returns a buffer for episodes like `steps`, sized without reading their data."""
    episodes = dataset.storage.get_episode_metadata(dataset.episode_indices)
    lengths = [int(episode["total_steps"]) + 1 for episode in episodes]
    spec = tf.nest.map_structure(lambda leaf: tf.TensorSpec(leaf.shape[1:], leaf.dtype), steps)
    return TrajectoryReplayBuffer(
        data_spec=spec,
        capacity=sum(lengths),
        max_length=max(lengths),
        num_trajectories=len(lengths),
    )
