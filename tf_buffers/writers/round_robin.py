"""The writer that keeps the newest steps."""

import dataclasses

import gin

from tf_buffers.ops import admission
from tf_buffers.specs import Fields
from tf_buffers.storage.counters import Counters
from tf_buffers.storage.ring import Ring
from tf_buffers.storage.slots import Slots
from tf_buffers.storage.trajectory_log import Policy
from tf_buffers.writers.base import Writer


@gin.configurable(module="tf_buffers")
@dataclasses.dataclass(frozen=True)
class RoundRobinWriter(Writer):
    """Overwrites each env's oldest step, or drops the oldest trajectories."""

    _format_name = "round_robin"

    def _slots(self, fields: Fields, capacity: int, num_envs: int, counters: Counters) -> Slots:
        return Ring(capacity, num_envs)

    def _policy(self, fields: Fields) -> Policy:
        return Policy(keys=lambda _, arrivals: -arrivals, keep=admission.keep_newest)
