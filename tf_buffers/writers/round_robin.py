"""The writer that keeps the newest steps."""

import dataclasses

import gin

from tf_buffers.writers.base import Writer


@gin.configurable(module="tf_buffers")
@dataclasses.dataclass(frozen=True)
class RoundRobinWriter(Writer):
    """Overwrites each env's oldest step, or drops the oldest trajectories."""

    _format_name = "round_robin"
