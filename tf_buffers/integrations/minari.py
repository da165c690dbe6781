"""Offline data: fills a buffer from a Minari dataset."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tf_buffers.inputs import conversion
from tf_buffers.inputs.fields import Fields
from tf_buffers.integrations import loading

try:
    import minari

    from tf_buffers.integrations.gymnasium import data_spec
except ImportError:
    raise ImportError('This integration needs Minari: pip install "tf-buffers[minari]"') from None

__all__ = ["load"]


def load(
    dataset: minari.MinariDataset | str,
    buffer: loading.Buffer | None = None,
    *,
    map_fn: loading.MapFn | None = None,
) -> loading.Buffer:
    """Streams every episode of `dataset` into a buffer, and returns the buffer.

    An episode of n actions becomes n + 1 `Step`s of `gymnasium.data_spec(dataset)`. The
    last is the boundary, and the discount before it is 0 if the episode terminated.

    Args:
        dataset: a dataset, or the id of one on this machine. Nothing is downloaded.
        buffer: by default a new `TrajectoryReplayBuffer` that is just large enough. A
            `ReplayBuffer` with several envs gets each episode in the ring that has had
            the fewest steps. A buffer that is too small evicts, with a warning.
        map_fn: turns an episode, a `Step` of `[time, ...]` NumPy arrays, into what is
            stored. With the default buffer it must keep the length, and its first result
            gives the spec.
    """
    loading.check_arguments(buffer, map_fn)
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset, download=False)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or the id of one, but got {dataset!r}.")
    spec = data_spec(dataset)
    fields = Fields({"observation": spec.observation, "action": spec.action})
    source = loading.Source(
        dataset.id, len(dataset), _episodes(dataset, fields), lambda: _lengths(dataset)
    )
    return loading.load(source, buffer, map_fn)


def _lengths(dataset: minari.MinariDataset) -> np.ndarray:
    episodes = dataset.storage.get_episode_metadata(dataset.episode_indices)
    actions = np.array([episode["total_steps"] for episode in episodes], np.int64)
    return actions[actions > 0] + 1


def _episodes(dataset: minari.MinariDataset, fields: Fields) -> Iterator[loading.Episodes]:
    for episode in filter(len, dataset.iterate_episodes()):
        # By the spec, because the values of a `Text` space come as a list.
        leaves = fields.flatten({"observation": episode.observations, "action": episode.actions})
        arrays = fields.pack(map(conversion.convert, leaves, fields))
        yield loading.episodes(
            np.array([len(episode) + 1]),
            arrays["observation"],
            tf.nest.map_structure(_with_boundary, arrays["action"]),
            _with_boundary(episode.rewards),
            _with_boundary(np.logical_not(episode.terminations)),
        )


def _with_boundary(array: np.ndarray) -> np.ndarray:
    """Adds a row for the boundary, of which Minari has only the observation."""
    last = np.full((1, *array.shape[1:]), loading.blank(array), array.dtype)
    return np.concatenate([array, last])
