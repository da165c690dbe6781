"""What a buffer asks of a writer."""

import abc
from typing import Any, ClassVar

from tf_buffers.specs import Fields
from tf_buffers.storage.counters import Counters
from tf_buffers.storage.slots import Slots
from tf_buffers.storage.trajectory_log import Policy


class Writer(abc.ABC):
    """A frozen description, which builds fresh state for each buffer that uses it."""

    _format_name: ClassVar[str]
    """Names the writer in saved data, and so must never change."""

    def _describe(self, fields: Fields) -> dict[str, Any]:
        """Returns, as JSON values, the settings that stored data and a buffer must share."""
        return {"writer": self._format_name}

    @abc.abstractmethod
    def _slots(self, fields: Fields, capacity: int, num_envs: int, counters: Counters) -> Slots:
        """Returns the state for a buffer of steps."""

    @abc.abstractmethod
    def _policy(self, fields: Fields) -> Policy:
        """Returns the rules for a buffer of whole trajectories."""
