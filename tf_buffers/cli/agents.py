"""The agents that `tf-buffers train` can build. Gin binds what is not passed here."""

from collections.abc import Callable

import tensorflow as tf
from tf_agents.agents import DqnAgent, SacAgent
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.environments import TFPyEnvironment
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.q_network import QNetwork
from tf_agents.utils import common


def dqn(
    env: TFPyEnvironment,
    gamma: float,
    learning_rate: float,
    epsilon: Callable[[tf.Variable], tf.Tensor],
) -> DqnAgent:
    """Returns a DQN that explores with the `epsilon` of its train step."""
    step = _counter()
    return DqnAgent(
        env.time_step_spec(),
        env.action_spec(),
        QNetwork(env.observation_spec(), env.action_spec()),
        tf.keras.optimizers.legacy.Adam(learning_rate),
        epsilon_greedy=lambda: epsilon(step),
        td_errors_loss_fn=common.element_wise_squared_loss,
        gamma=gamma,
        train_step_counter=step,
    )


def sac(env: TFPyEnvironment, gamma: float, learning_rate: float) -> SacAgent:
    """Returns a SAC with a squashed Gaussian policy, which learns its own temperature."""
    observation, action = env.observation_spec(), env.action_spec()
    return SacAgent(
        env.time_step_spec(),
        action,
        critic_network=CriticNetwork((observation, action)),
        actor_network=ActorDistributionNetwork(
            observation, action, continuous_projection_net=TanhNormalProjectionNetwork
        ),
        actor_optimizer=tf.keras.optimizers.legacy.Adam(learning_rate),
        critic_optimizer=tf.keras.optimizers.legacy.Adam(learning_rate),
        alpha_optimizer=tf.keras.optimizers.legacy.Adam(learning_rate),
        gamma=gamma,
        train_step_counter=_counter(),
    )


def _counter() -> tf.Variable:
    return tf.Variable(0, dtype=tf.int64, trainable=False)
