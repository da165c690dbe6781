"""Hands what a buffer draws to TF-Agents' agents."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gin
import tensorflow as tf
from tf_agents.agents import CategoricalDqnAgent, DqnAgent, TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.train import Learner
from tf_agents.trajectories import Trajectory

from tf_buffers import datasets, validate
from tf_buffers.elements import LAST, MID, Nest, NStepTransition, Sample, SampleInfo
from tf_buffers.ops import control
from tf_buffers.replay.buffer import ReplayBuffer
from tf_buffers.samplers.prioritized import PrioritizedSampler
from tf_buffers.samplers.uniform import UniformSampler

__all__ = ["ReplayLearner", "to_experience"]

# The arguments of `Learner` that describe a dataset other than ours.
_DATASET_OPTIONS = (
    "experience_dataset_fn",
    "use_kwargs_in_agent_train",
    "use_reverb_v2",
    "direct_sampling",
)


@gin.configurable(module="tf_buffers")
@control.without_autograph
def to_experience(data: Nest, *, agent_gamma: float | tf.Tensor | None = None) -> Trajectory:
    """Returns a sample's `data` as the `Trajectory` that `agent.train` takes.

    Steps and windows keep their shape. An `NStepTransition` becomes `[batch, 2]` steps,
    which an agent built for one-step updates learns from as from any other pair.

    Args:
        data: an `NStepTransition`, or a namedtuple or dict with the fields of a `Step`,
            of which `policy_info` may be absent.
        agent_gamma: the `gamma` that the agent was built with, needed for an
            `NStepTransition`. Its discount already includes the reader's gamma, and the
            agent will multiply by its own, so the discount is divided by that first.
    """
    if isinstance(data, NStepTransition):
        return _as_pair(data, _checked_gamma(agent_gamma))
    if isinstance(data, Sample):
        raise TypeError("to_experience takes a sample's data. Pass sample.data, not the Sample.")
    named = data._asdict() if hasattr(data, "_asdict") else data
    fields = {"policy_info": (), **(named if isinstance(named, Mapping) else {})}
    if missing := [name for name in Trajectory._fields if name not in fields]:
        raise ValueError(
            f"An agent needs the fields {', '.join(missing)}, which this {type(data).__name__} "
            "lacks. Build the buffer with agent.collect_data_spec."
        )
    return Trajectory(*(fields[name] for name in Trajectory._fields))


@gin.configurable(module="tf_buffers")
class ReplayLearner(Learner):
    """TF-Agents' `Learner` on a buffer: importance weights go in, and priorities come back.

    It may be built while the buffer is empty. Like any `Learner`, it checkpoints the
    agent and `train_step`, but not the buffer.

    Args:
        root_dir: where checkpoints and summaries go.
        train_step: the agent's `train_step_counter`.
        agent: the agent to train.
        buffer: a `ReplayBuffer` whose reader gives windows or n-step transitions.
        batch_size: the items in one train step, for each replica.
        agent_gamma: as for `to_experience`.
        priority_fn: `(experience, loss_info)` to `[batch]` new priorities, called after
            each train step. Only for a `PrioritizedSampler`. By default they are the TD
            errors, which only DQN reports.
        **learner_kwargs: the other arguments of `Learner`.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        train_step: tf.Variable,
        agent: TFAgent,
        buffer: ReplayBuffer,
        batch_size: int,
        *,
        agent_gamma: float | tf.Tensor | None = None,
        priority_fn: Callable[[Trajectory, LossInfo], tf.Tensor] | None = None,
        **learner_kwargs: Any,
    ):
        for name in _DATASET_OPTIONS:
            if learner_kwargs.pop(name, None):
                raise ValueError(f"ReplayLearner draws from its buffer. Leave out {name}.")
        _check_sampler(agent, buffer, priority_fn)
        self._buffer = buffer
        self._priority_fn = priority_fn or _td_errors
        batch_size = validate.whole_number("batch_size", batch_size)

        def draw() -> Sample:
            data, info = buffer.sample(batch_size)
            experience = to_experience(data, agent_gamma=agent_gamma)
            _check_length(agent, buffer, experience)
            return Sample(experience, info)

        # Not `as_dataset`, which ends with an `EpochSampler`'s epoch.
        dataset = datasets.endless(draw)
        super().__init__(os.fspath(root_dir), train_step, agent, lambda: dataset, **learner_kwargs)

    def run(
        self, iterations: int = 1, iterator: Any = None, parallel_iterations: int = 1
    ) -> LossInfo:
        """Takes `iterations` train steps, and returns the last one's loss.

        The steps do not overlap by default, so each draw sees the priorities before it.
        """
        return super().run(iterations, iterator, parallel_iterations)

    @control.without_autograph
    def single_train_step(self, iterator: Iterator[tuple[Trajectory, SampleInfo]]) -> LossInfo:
        """Trains on one weighted batch, and updates its priorities."""
        experience, info = next(iterator)
        loss_info = self._on_replicas(self._agent.train, experience, info.weights)
        if isinstance(self._buffer.sampler, PrioritizedSampler):
            priorities = self._on_replicas(self._priority_fn, experience, loss_info)
            self._buffer.update_priorities(self._joined(info.ids), self._joined(priorities))
        if self.after_train_strategy_step_fn:
            self._on_replicas(self.after_train_strategy_step_fn, (experience, info), loss_info)
        return loss_info

    def _on_replicas(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.strategy.run(function, args, options=self._strategy_run_options)

    def _joined(self, per_replica: Any) -> tf.Tensor:
        return tf.concat(self.strategy.experimental_local_results(per_replica), 0)


def _checked_gamma(gamma: float | tf.Tensor | None) -> float | tf.Tensor:
    if gamma is None:
        raise ValueError(
            "An n-step discount already includes gamma, and the agent would apply its own "
            "again. Pass agent_gamma=, the gamma that the agent was built with."
        )
    if tf.is_tensor(gamma):
        return gamma
    if validate.real_number("agent_gamma", gamma, 1) == 0:
        raise ValueError(
            "agent_gamma is 0, so the agent would ignore every discount. Build the agent "
            "with gamma=1, and leave the discounting to NStepReader."
        )
    return float(gamma)


def _as_pair(transition: NStepTransition, agent_gamma: float | tf.Tensor) -> Trajectory:
    """Returns `[batch, 2]` steps. Of the second, only its type and observation mean anything."""

    def pair(first: Nest, second: Nest) -> Nest:
        return tf.nest.map_structure(lambda *both: tf.stack(both, axis=1), first, second)

    step_type = tf.cast(transition.extras["step_type"], tf.int32)
    next_step_type = tf.where(tf.equal(transition.discount, 0), LAST, MID)
    policy_info = transition.extras.get("policy_info", ())
    discount = tf.convert_to_tensor(transition.discount)
    discount /= tf.cast(agent_gamma, discount.dtype)
    return Trajectory(
        step_type=pair(step_type, next_step_type),
        observation=pair(transition.observation, transition.next_observation),
        action=pair(transition.action, transition.action),
        policy_info=pair(policy_info, policy_info),
        next_step_type=pair(next_step_type, next_step_type),
        reward=pair(transition.reward, transition.reward),
        discount=pair(discount, discount),
    )


def _td_errors(_: Trajectory, loss_info: LossInfo) -> tf.Tensor:
    """Returns each item's largest TD error. A recurrent DQN has one for each time step."""
    errors = tf.abs(loss_info.extra.td_error)
    return tf.reduce_max(errors, list(range(1, errors.shape.rank)))


def _check_sampler(agent: TFAgent, buffer: ReplayBuffer, priority_fn: object) -> None:
    name, sampler = type(agent).__name__, buffer.sampler
    if isinstance(agent, CategoricalDqnAgent) and not isinstance(sampler, UniformSampler):
        raise ValueError(
            f"{name} ignores weights, so it would learn wrongly from {sampler!r}. Use "
            "UniformSampler(), or another agent."
        )
    if not isinstance(sampler, PrioritizedSampler):
        if priority_fn is not None:
            raise ValueError(
                f"priority_fn needs priorities, but {sampler!r} keeps none. Build the buffer "
                "with sampler=PrioritizedSampler()."
            )
    elif priority_fn is None and not isinstance(agent, DqnAgent):
        raise ValueError(
            f"{name} reports no TD error for each item. Pass priority_fn=, a function from "
            "(experience, loss_info) to [batch] priorities."
        )


def _check_length(agent: TFAgent, buffer: ReplayBuffer, experience: Trajectory) -> None:
    length = agent.train_sequence_length
    if length is not None and experience.step_type.shape[1:] != [length]:
        raise ValueError(
            f"{type(agent).__name__} trains on [batch, {length}] steps, but {buffer.reader!r} "
            f"gives {experience.step_type.shape.as_list()}. Use WindowReader({length}), or "
            "NStepReader with an agent whose n_step_update is 1."
        )
