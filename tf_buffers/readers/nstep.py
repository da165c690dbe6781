"""The reader of n-step transitions."""

import dataclasses

import gin
import tensorflow as tf

from tf_buffers import arguments
from tf_buffers.elements import Nest, NStepTransition
from tf_buffers.ops import masks, nstep, windows
from tf_buffers.readers.base import Reader
from tf_buffers.specs import Fields, child
from tf_buffers.storage.slots import Positions, StartRule
from tf_buffers.storage.steps import Steps

_FOLDED = ("observation", "action", "reward", "discount")


@gin.configurable(module="tf_buffers")
@dataclasses.dataclass(frozen=True)
class NStepReader(Reader):
    """Reads an `NStepTransition` over k steps: `n`, or fewer where the episode ends.

    With stored rewards r and discounts d:

        reward = sum over i < k of gamma^i d_0 ... d_(i-1) r_i
        discount = gamma^k d_0 ... d_(k-1)

    `next_observation` is k steps on. So a transition that meets a time limit
    bootstraps from the episode's final observation, and never from the next episode.

    Attributes:
        n: the most steps to fold into one transition.
        gamma: the discount factor, from 0 to 1.
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", arguments.whole_number("n", self.n))
        object.__setattr__(self, "gamma", arguments.real_number("gamma", self.gamma, 1))

    def _rule(self, fields: Fields) -> StartRule:
        fields.need_episodes(repr(self), 'use WindowReader with episodes="cross"')
        fix = "Add it, or use WindowReader."
        found = {name: fields.need(name, repr(self), fix) for name in _FOLDED}
        for index in found["reward"] + found["discount"]:
            field = fields[index]
            if not field.dtype.is_floating:
                raise TypeError(
                    f"{self!r} needs {field.name} to be a float, but it is "
                    f"{field.dtype.name}. Change its dtype in data_spec."
                )
            if index in found["discount"] and (field.shape or len(field.path) > 1):
                raise ValueError(
                    f"{self!r} needs one discount per step, but {field.name} has shape "
                    f"{field.shape}. Make discount a scalar in data_spec."
                )
        return StartRule(span=self.n + 1, shortest=2)

    def _read(self, steps: Steps, at: Positions, valid: masks.Mask) -> tuple[Nest, masks.Mask]:
        rows = None if valid is None else valid[:, None]
        window = steps.read(at.windows(self.n + 1), rows, "step_type", "reward", "discount")
        # A step counts if the one after it is in the same episode.
        counted = windows.same_episode(child(window, "step_type"))[:, 1:]
        num_steps = masks.count(counted, 1)
        factors = masks.select(counted, self.gamma * child(window, "discount")[:, :-1], 1)

        first = steps.pick(window, at, 0, valid)
        last = steps.pick(window, at, num_steps, valid, "observation")
        transition = NStepTransition(
            observation=child(first, "observation"),
            action=child(first, "action"),
            reward=tf.nest.map_structure(
                lambda rewards: nstep.discounted_sum(rewards[:, :-1], factors, counted),
                child(window, "reward"),
            ),
            discount=masks.select(valid, tf.reduce_prod(factors, 1), 0),
            next_observation=child(last, "observation"),
            num_steps=tf.cast(num_steps, tf.int32),
            extras={name: child(first, name) for name in steps.fields.names if name not in _FOLDED},
        )
        return transition, masks.dense(valid, at.step)
