"""Turns the results of an env's `reset` and `step` into `Step`s."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers.elements import FIRST, LAST, MID, Nest, Step
from tf_buffers.inputs import conversion
from tf_buffers.inputs.fields import Fields

# The type of an observation that is written, or may be. Only a reset can follow it.
_SPENT = -1


class Recorder:
    """Keeps each env's latest observation and its type, until a step completes it.

    Every array has the leading axes `outer`: `()` for one env, or `(num_envs,)`. No
    array is changed once the observer has seen it, or shared with the env.

    An error or a Ctrl-C may come at any line. So an observation is marked as spent before
    the observer gets it, and its successor is noted only once the observer has returned.
    Whatever is not spent is then known to be unwritten, and a reset makes it a boundary.

    Args:
        spec: gives the observation's and the action's specs.
        outer: the leading axes.
        observer: gets each `Step`.
        defers_boundaries: whether a boundary waits for the next `step`.
        final_observations: for envs that reset within `step`, finds in its info the
            observations that they ended on.

    Attributes:
        is_ready: whether the envs are where this has seen them, so that `step` may be called.
    """

    def __init__(
        self,
        spec: Step,
        outer: tuple[int, ...],
        observer: Callable[..., object],
        *,
        defers_boundaries: bool = False,
        final_observations: Callable[[Any], Any] | None = None,
    ):
        if not callable(observer):
            raise TypeError(f"observer must be callable, like buffer.add, but got {observer!r}.")
        self._observer = observer
        self._outer = outer
        self._defers_boundaries = defers_boundaries
        self._final_observations = final_observations
        self._observations = _Arrays("observation", spec.observation)
        self._actions = _Arrays("action", spec.action)
        self._observation: list[np.ndarray] = []
        self._type = np.full(outer, _SPENT, np.int32)
        self._last_step = spec  # Gives a boundary its shapes; replaced before one is due.
        self._has_seen_an_ending = False
        self.is_ready = False

    def reset(
        self,
        reset_env: Callable[[], tuple],
        mask: np.ndarray | None = None,
        was_obeyed: Callable[[], bool] = lambda: False,
    ) -> tuple:
        """Returns `reset_env()`, and starts an episode in each env that it has reset.

        Args:
            reset_env: resets the envs.
            mask: the envs that it asks to reset, or None for all. If another shows a new
                observation, the mask was ignored and all were reset.
            was_obeyed: tells afterwards if the mask is known to have been obeyed.
        """
        try:
            result = reset_env()
            shown = self._observations.copy(result[0], self._outer)
            if mask is not None:
                mask = np.asarray(mask, bool)
            if mask is None or not (was_obeyed() or self._still_shows(shown, ~mask)):
                mask = np.ones(self._outer, bool)
            self._begin(shown, mask)
            self.is_ready = True
            return result
        except BaseException:
            self.is_ready = False
            raise

    def step(self, step_env: Callable[[Any], tuple], action: Any, policy_info: Nest) -> tuple:
        """Returns `step_env(action)`, and records it.

        An env whose episode had ended is taken to reset: its step is the boundary, if
        that is still due, and its new observation a first.
        """
        stored = self._actions.pack(self._actions.copy(action, self._outer))
        policy_info = tf.nest.map_structure(_detach, policy_info)
        try:
            result = step_env(action)
            self._record(stored, policy_info, result)
            return result
        except BaseException:
            # The next step would not follow the last one recorded.
            self.is_ready = False
            raise

    def _record(self, action: Nest, policy_info: Nest, result: tuple) -> None:
        observation, reward, terminated, truncated, info = result
        terminated, truncated = self._per_env(terminated, bool), self._per_env(truncated, bool)
        # With a flag for each agent, an episode lasts until it has ended for all.
        ended = (terminated.T | truncated.T).T.reshape(*self._outer, -1).all(-1)
        acted = (self._type == FIRST) | (self._type == MID)
        next_type = np.where(acted, np.where(ended, LAST, MID), FIRST).astype(np.int32)
        shown = reached = self._observations.copy(observation, self._outer)
        if self._final_observations is not None and ended.any():
            reached = self._with_finals(shown, ended, self._final_observations(info))

        step = Step(
            step_type=self._type,
            observation=self._observations.pack(self._observation),
            action=action,
            policy_info=policy_info,
            next_step_type=next_type,
            reward=self._rewards(reward, acted),
            discount=np.asarray(~(acted & terminated.T).T, np.float32),
        )
        self._emit(step, self._type != _SPENT)
        if acted.any():
            self._last_step = step
        self._observation = reached
        self._type = np.where(ended & ~acted, _SPENT, next_type).astype(np.int32)

        if reached is not shown:
            self._begin(shown, ended)
        elif not self._defers_boundaries:
            self._close(self._type == LAST)

    def _begin(self, shown: list[np.ndarray], mask: np.ndarray) -> None:
        """Starts an episode in the envs of `mask`, and closes the ones before."""
        self._close(mask & ((self._type == MID) | (self._type == LAST)))
        if not mask.all():
            for new, old in zip(shown, self._observation, strict=True):
                new[~mask] = old[~mask]
        self._observation = shown
        self._type = np.where(mask, FIRST, self._type).astype(np.int32)

    def _close(self, mask: np.ndarray) -> None:
        """Records the latest observation of the envs of `mask` as a boundary."""
        if not mask.any():
            return
        last = self._last_step
        boundary = Step(
            step_type=np.full(self._outer, LAST, np.int32),
            observation=self._observations.pack(self._observation),
            action=tf.nest.map_structure(_blank, last.action),
            policy_info=tf.nest.map_structure(_blank, last.policy_info),
            next_step_type=np.full(self._outer, FIRST, np.int32),
            reward=tf.nest.map_structure(_blank, last.reward),
            discount=np.ones_like(last.discount),
        )
        self._emit(boundary, mask)

    def _emit(self, step: Step, mask: np.ndarray) -> None:
        self._type = np.where(mask, _SPENT, self._type).astype(np.int32)
        if mask.all():
            self._observer(step)
        elif mask.any():
            self._observer(step, mask=mask)

    def _per_env(self, value: Any, dtype: type) -> np.ndarray:
        """Returns one number for each env as `outer`, and several in their own shape."""
        array: np.ndarray = np.asarray(value, dtype)
        return array.reshape(self._outer) if array.size == math.prod(self._outer) else array

    def _rewards(self, reward: Any, acted: np.ndarray) -> Nest:
        if isinstance(reward, Mapping):
            return {key: self._rewards(part, acted) for key, part in reward.items()}
        array = self._per_env(reward, np.float32)
        if array.shape[: len(self._outer)] != self._outer:
            raise ValueError(
                f"reward has shape {array.shape}, but its first axis must be "
                f"num_envs={self._outer[0]}."
            )
        # Transposed, the env axis comes last, where it broadcasts.
        return np.array(np.where(acted, array.T, 0).T, np.float32, order="C")

    def _still_shows(self, shown: list[np.ndarray], envs: np.ndarray) -> bool:
        return all(
            np.array_equal(new[envs], old[envs], equal_nan=True)
            for new, old in zip(shown, self._observation, strict=True)
        )

    def _with_finals(
        self, shown: list[np.ndarray], ended: np.ndarray, finals: Any
    ) -> list[np.ndarray]:
        """Returns a copy of `shown` with the final observations of the envs that `ended`."""
        reached = [rows.copy() for rows in shown]
        for env in np.flatnonzero(ended).tolist():
            for rows, row in zip(reached, self._observations.copy(finals[env], ()), strict=True):
                rows[env] = row
            if not self._has_seen_an_ending:
                self._has_seen_an_ending = True
                _warn_if_reused(self._observations.leaves(finals[env]), [s[env] for s in shown])
        return reached


class _Arrays:
    """Copies the values of a space into arrays of its spec, or refuses them by name."""

    def __init__(self, name: str, spec: Nest):
        self._name = name
        self._fields = Fields({name: spec})

    def leaves(self, value: Nest) -> list[Any]:
        return self._fields.flatten({self._name: value})

    def copy(self, value: Nest, outer: tuple[int, ...]) -> list[np.ndarray]:
        arrays = []
        for leaf, field in zip(self.leaves(value), self._fields, strict=True):
            array = np.array(conversion.convert(np.asarray(leaf), field))
            if array.shape != outer + field.shape:
                raise ValueError(
                    f"{field.name} has shape {array.shape}, but the env's space has "
                    f"{outer + field.shape}."
                )
            arrays.append(array)
        return arrays

    def pack(self, arrays: list[np.ndarray]) -> Nest:
        return self._fields.pack(arrays)[self._name]


def _warn_if_reused(final: list[Any], first: list[np.ndarray]) -> None:
    # Gymnasium resets before it hands the final observation on, so nothing can recover it.
    pairs = [pair for pair in zip(final, first, strict=True) if isinstance(pair[0], np.ndarray)]
    if pairs and all(np.array_equal(*pair) for pair in pairs):
        warnings.warn(
            'info["final_obs"] equals the first observation of the next episode. If the env '
            "reuses its array, same-step autoreset overwrites every final observation. Use "
            "next-step autoreset, or wrap each env in "
            "gymnasium.wrappers.TransformObservation(env, copy.deepcopy, None).",
            stacklevel=6,
        )


def _detach(value: Any) -> Any:
    return np.array(value) if isinstance(value, np.ndarray) or tf.is_tensor(value) else value


def _blank(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return np.full_like(array, b"") if array.dtype == object else np.zeros_like(array)
