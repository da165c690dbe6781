"""Hands what a buffer draws to TF-Agents' agents."""

from tf_buffers.integrations.tf_agents.experience import to_experience
from tf_buffers.integrations.tf_agents.learner import ReplayLearner
from tf_buffers.integrations.tf_agents.priorities import td_priority_fn

__all__ = ["ReplayLearner", "td_priority_fn", "to_experience"]
