"""Turns the results of an env's `reset` and `step` into `Step`s."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_buffers.elements import FIRST, LAST, MID, Nest, Step
from tf_buffers.inputs import conversion
from tf_buffers.inputs.fields import Fields

# The type of an observation whose boundary is written. Only a reset can follow it.
_SPENT = -1


class Recorder:
    """Keeps each env's latest observation and its type, until a step completes it.

    Every array has the leading axes `outer`: `()` for one env, or `(num_envs,)`. No
    array is changed once the observer has seen it, or shared with the env.

    Attributes:
        is_ready: whether the envs' observations are known, so that `step` may be called.
    """

    def __init__(self, spec: Step, outer: tuple[int, ...], observer: Callable[..., object]):
        if not callable(observer):
            raise TypeError(f"observer must be callable, like buffer.add, but got {observer!r}.")
        self._observer = observer
        self._outer = outer
        self._observations = _Arrays("observation", spec.observation)
        self._actions = _Arrays("action", spec.action)
        self._observation: list[np.ndarray] = []
        self._type = np.full(outer, _SPENT, np.int32)
        self._last_choice: tuple[Nest, Nest] = ((), ())  # An action and its policy_info.
        self.is_ready = False

    def begin(self, observation: Nest, mask: np.ndarray | None = None) -> None:
        """Starts an episode in the envs of `mask`, or in all, and closes the ones before."""
        new = self._observations.copy(observation, self._outer)
        if mask is None or not self.is_ready:
            mask = np.ones(self._outer, bool)
        if self.is_ready:
            self._close(mask & ((self._type == MID) | (self._type == LAST)))
            for fresh, old in zip(new, self._observation, strict=True):
                fresh[~mask] = old[~mask]
        self._observation = new
        self._type = np.where(mask, FIRST, self._type).astype(np.int32)
        self.is_ready = True

    def step(self, step_env: Callable[[Any], tuple], action: Any, policy_info: Nest) -> tuple:
        """Returns `step_env(action)`, and records it.

        An env whose episode had ended is taken to reset: its step is the boundary, if
        that is still due, and its new observation a first.
        """
        stored = self._actions.pack(self._actions.copy(action, self._outer))
        self._last_choice = (stored, tf.nest.map_structure(_detach, policy_info))
        # After an error the next step would not follow the last one recorded.
        self.is_ready = False
        result = step_env(action)
        observation, reward, terminated, truncated, _ = result
        ended = np.logical_or(terminated, truncated)
        acted = (self._type == FIRST) | (self._type == MID)
        next_type = np.where(acted, np.where(ended, LAST, MID), FIRST).astype(np.int32)
        self._emit(
            self._type != _SPENT,
            self._type,
            self._last_choice,
            next_type,
            reward=np.where(acted, np.reshape(reward, self._outer), 0),
            discount=~(acted & np.asarray(terminated, bool)),
        )
        self._observation = self._observations.copy(observation, self._outer)
        self._type = np.where(ended & ~acted, _SPENT, next_type).astype(np.int32)
        self.is_ready = True
        return result

    def replace_observation(self, env: int, observation: Nest) -> None:
        """Corrects what the last `step` showed of one env."""
        own = self._observations.copy(observation, ())
        for rows, row in zip(self._observation, own, strict=True):
            rows[env] = row

    def write_boundaries(self) -> None:
        """Records the boundaries of the episodes that have just ended."""
        self._close(self._type == LAST)

    def _close(self, mask: np.ndarray) -> None:
        if not mask.any():
            return
        self.is_ready = False
        self._emit(
            mask,
            np.full(self._outer, LAST, np.int32),
            tf.nest.map_structure(_blank, self._last_choice),
            np.full(self._outer, FIRST, np.int32),
            reward=np.zeros(self._outer),
            discount=np.ones(self._outer),
        )
        self._type = np.where(mask, _SPENT, self._type).astype(np.int32)
        self.is_ready = True

    def _emit(
        self,
        mask: np.ndarray,
        step_type: np.ndarray,
        choice: tuple[Nest, Nest],
        next_step_type: np.ndarray,
        reward: np.ndarray,
        discount: np.ndarray,
    ) -> None:
        step = Step(
            step_type,
            self._observations.pack(self._observation),
            *choice,
            next_step_type,
            np.asarray(reward, np.float32),
            np.asarray(discount, np.float32),
        )
        if mask.all():
            self._observer(step)
        elif mask.any():
            self._observer(step, mask=mask)


class _Arrays:
    """Copies the values of a space into arrays of its spec, or refuses them by name."""

    def __init__(self, name: str, spec: Nest):
        self._name = name
        self._fields = Fields({name: spec})

    def copy(self, value: Nest, outer: tuple[int, ...]) -> list[np.ndarray]:
        arrays = []
        for leaf, field in zip(
            self._fields.flatten({self._name: value}), self._fields, strict=True
        ):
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


def _detach(value: Any) -> Any:
    return np.array(value) if isinstance(value, np.ndarray) or tf.is_tensor(value) else value


def _blank(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return np.full_like(array, b"") if array.dtype == object else np.zeros_like(array)
