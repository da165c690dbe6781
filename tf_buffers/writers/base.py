"""What a buffer asks of a writer."""

from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf

from tf_buffers.inputs.fields import Fields
from tf_buffers.ops import masks

Ranker = Callable[[list[tf.Tensor], masks.Mask], tf.Tensor]
"""Maps the leaves of `[n]` items to float32 ranks.

Trajectories come padded, with the mask of the steps that count. Steps come with None.
"""


class Writer:
    """A frozen description of which items leave when a buffer is full."""

    _format_name: ClassVar[str]
    """Names the writer in saved data, and so must never change."""

    def _ranker(self, fields: Fields, of_trajectories: bool) -> Ranker | None:
        """Returns how to rank items, of which the lowest leave. With None the oldest do."""
        return None

    def _describe(self, fields: Fields) -> dict[str, Any]:
        """Returns, as JSON values, the settings that stored data and a buffer must share."""
        return {"writer": self._format_name}
