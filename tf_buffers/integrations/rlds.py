"""Offline data: to and from RLDS, the form of TFDS's RL and robot data sets."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers.elements import Nest, Step
from tf_buffers.integrations import loading
from tf_buffers.integrations.rlds_export import STANDARD_KEYS, to_dataset

__all__ = ["load", "to_dataset"]

_REQUIRED = ("observation", "action", "reward")
# tf.data holds each step of a batch as tensors of its own, however small.
_MOST_BATCH_ROWS = 4096

_without_autograph = tf.autograph.experimental.do_not_convert

_LAST_REWARD = """\
An episode's last step has a reward that is not 0. RLDS gives that reward no meaning, so no \
transition includes it. If it marks success, as in many robot data sets, pass this as map_fn:

def keep_last_reward(steps):
    reward = steps.reward.copy()
    reward[-2] += reward[-1]
    reward[-1] = 0
    return steps._replace(reward=reward)
"""


def load(
    episodes: tf.data.Dataset,
    buffer: loading.Buffer | None = None,
    *,
    map_fn: loading.MapFn | None = None,
) -> loading.Buffer:
    """Streams RLDS `episodes` into a buffer as `Step`s, and returns the buffer.

    An episode's last step is its boundary, and `is_terminal` there makes the discount before
    it 0. A step's keys that RLDS does not define, such as an instruction, become a dict in
    `policy_info`. A buffer of your own gets those of them that its spec names.

    Args:
        episodes: a dataset of dicts, whose `"steps"` is a dataset of steps or a dict of
            `[time, ...]` tensors. Steps have `observation`, `action` and `reward`, and
            perhaps `discount` and `is_terminal`. A trajectory buffer has it read twice.
        buffer: by default a new `TrajectoryReplayBuffer` that is just large enough. A
            `ReplayBuffer` with several envs gets each episode in the ring that has had
            the fewest steps. A buffer that is too small evicts, with a warning.
        map_fn: turns an episode, a `Step` of `[time, ...]` NumPy arrays, into what is
            stored. With the default buffer it must keep the length, and its first result
            gives the spec.
    """
    loading.check_arguments(buffer, map_fn)
    stream = _Stream(_numbered_steps(episodes), buffer, map_fn)
    count = int(episodes.cardinality())
    source = loading.Source(
        "The dataset", count if count >= 0 else None, stream.episodes(), stream.lengths
    )
    buffer = loading.load(source, buffer, None if map_fn is None else stream.map_episode)
    if stream.has_last_reward:
        warnings.warn(_LAST_REWARD, stacklevel=2)
    if stream.num_lone_steps:
        warnings.warn(
            f"{stream.num_lone_steps} episodes have only a last step, whose action RLDS gives no "
            "meaning. They were left out.",
            stacklevel=2,
        )
    return buffer


class _Stream:
    """Reads numbered steps in batches, which is far quicker than an iterator for each episode.

    Attributes:
        has_last_reward: whether a boundary's reward was other than 0, even after `map_fn`.
        num_lone_steps: the episodes of one step that were left out.
    """

    def __init__(
        self, steps: tf.data.Dataset, buffer: loading.Buffer | None, map_fn: loading.MapFn | None
    ):
        self._steps = steps
        self._extras = [
            key
            for key, spec in steps.element_spec[1].items()
            if key not in STANDARD_KEYS and all(map(_has_one_shape, tf.nest.flatten(spec)))
        ]
        self._wanted = None if buffer is None else getattr(buffer.data_spec, "policy_info", None)
        self._map_fn = map_fn
        self.has_last_reward = False
        self.num_lone_steps = 0

    def lengths(self) -> np.ndarray:
        numbers = self._steps.map(_without_autograph(lambda number, _: number)).batch(
            _MOST_BATCH_ROWS
        )
        is_first = np.concatenate([*(batch == 0 for batch in numbers.as_numpy_iterator()), [True]])
        lengths = np.diff(np.flatnonzero(is_first))
        return lengths[lengths > 1]

    def episodes(self) -> Iterator[loading.Episodes]:
        for numbers, steps in self._whole_episodes():
            is_first = loading.flags("is_first", steps.get("is_first", numbers == 0))
            if is_first[numbers > 0].any():
                raise ValueError(
                    "is_first is true in the middle of an episode. Give each episode an element "
                    "of its own."
                )
            lengths = np.diff(np.flatnonzero(numbers == 0), append=len(numbers))
            if (is_lone := lengths == 1).any():
                self.num_lone_steps += int(is_lone.sum())
                steps, lengths = loading.rows(steps, ~is_lone.repeat(lengths)), lengths[~is_lone]
            if lengths.size:
                yield self._converted(steps, lengths)

    def map_episode(self, steps: Step) -> Nest:
        assert self._map_fn is not None
        had_reward = _has_reward(steps.reward, -1)
        result = self._map_fn(steps)
        if had_reward:
            named = result if isinstance(result, Mapping) else getattr(result, "_asdict", dict)()
            self.has_last_reward |= _has_reward(named.get("reward", steps.reward), slice(-1, None))
        if isinstance(result, Step) and result.policy_info is steps.policy_info:
            return result._replace(policy_info=self._narrowed(steps.policy_info))
        return result

    def _narrowed(self, policy_info: Nest) -> Nest:
        """Returns `policy_info` without what the buffer has no room for."""
        if isinstance(self._wanted, Mapping) and isinstance(policy_info, Mapping):
            return {key: part for key, part in policy_info.items() if key in self._wanted}
        return () if self._wanted == () else policy_info

    def _whole_episodes(self) -> Iterator[tuple[np.ndarray, dict[str, Nest]]]:
        """Yields batches of numbered steps that end where an episode does."""
        spec = self._steps.element_spec[1]
        keys = [key for key in spec if key in STANDARD_KEYS or key in self._extras]
        size = loading.rows_per_block(tf.nest.flatten([spec[key] for key in keys]))
        used = self._steps.map(
            _without_autograph(lambda number, step: (number, {k: step[k] for k in keys}))
        )
        unfinished: list[Nest] = []
        for batch in used.batch(min(size, _MOST_BATCH_ROWS)).as_numpy_iterator():
            if (firsts := np.flatnonzero(batch[0] == 0)).size:
                yield _joined([*unfinished, loading.rows(batch, slice(firsts[-1]))])
                unfinished, batch = [], loading.rows(batch, slice(firsts[-1], None))
            unfinished.append(batch)
        if unfinished:
            yield _joined(unfinished)

    def _converted(self, steps: dict[str, Nest], lengths: np.ndarray) -> loading.Episodes:
        lasts = np.cumsum(lengths) - 1
        reward = tf.nest.map_structure(loading.without_column_axis, steps["reward"])
        discount = steps.get("discount", np.ones(lasts[-1] + 1))
        discount = loading.without_column_axis(discount).astype(np.float32)
        if "is_terminal" in steps:
            discount[lasts[loading.flags("is_terminal", steps["is_terminal"])[lasts]] - 1] = 0
        extras = {key: steps[key] for key in self._extras}
        policy_info = extras["policy_info"] if self._extras == ["policy_info"] else extras or ()
        if self._map_fn is None:
            self.has_last_reward |= _has_reward(reward, lasts)
            policy_info = self._narrowed(policy_info)
        return loading.episodes(
            lengths, steps["observation"], steps["action"], reward, discount, policy_info
        )


def _numbered_steps(episodes: tf.data.Dataset) -> tf.data.Dataset:
    """Returns every step of checked `episodes`, each with its number in its episode."""
    if not isinstance(episodes, tf.data.Dataset):
        raise TypeError(
            f"episodes must be a tf.data.Dataset, but got a {type(episodes).__name__}. Of what "
            'tfds.load gives, pick a split, such as ["train"].'
        )
    if not isinstance(episodes.element_spec, Mapping) or "steps" not in episodes.element_spec:
        raise ValueError(
            f'An RLDS episode is a dict with the key "steps", but got {episodes.element_spec}.'
        )
    if episodes.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("episodes never ends. Leave out repeat(), or add take().")

    # Not `enumerate`, which takes a millisecond to start for each episode.
    numbers = tf.data.Dataset.range(tf.int64.max)

    def numbered(episode: Mapping[str, Any]) -> tf.data.Dataset:
        steps = episode["steps"]
        if not isinstance(steps, tf.data.Dataset):
            steps = tf.data.Dataset.from_tensor_slices(steps)
        return tf.data.Dataset.zip((numbers, steps))

    steps = episodes.flat_map(_without_autograph(numbered))
    spec = steps.element_spec[1]
    keys = list(spec) if isinstance(spec, Mapping) else []
    if missing := [key for key in _REQUIRED if key not in keys]:
        raise ValueError(f"The steps lack {missing}. They need {_REQUIRED}, but have {keys}.")
    for key in _REQUIRED:
        if not all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(spec[key])):
            raise TypeError(f"{key} must be dense tensors, but is {spec[key]}. Pad it.")
    return steps


def _has_one_shape(spec: tf.TypeSpec) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()


def _has_reward(reward: Nest, rows: Any) -> bool:
    # NaN is how some writers say that there is none.
    leaves = [reward] if isinstance(reward, list) else tf.nest.flatten(reward)
    return any((np.abs(np.asarray(leaf)[rows]) > 0).any() for leaf in leaves)


def _joined(batches: list[Nest]) -> Nest:
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
