"""The observer that gathers steps on the host, and writes them in blocks."""

import threading
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tf_buffers import validate
from tf_buffers.elements import FIRST, Nest
from tf_buffers.inputs import new_steps
from tf_buffers.replay.buffer import ReplayBuffer


@gin.configurable(module="tf_buffers")
class StagedObserver:
    """Is called like `buffer.add`, but writes to the buffer once in `num_steps` calls.

    A call into TensorFlow costs far more than copying a step, so this is the fast way
    to collect from Python. Steps are visible once they are flushed. A bad step is
    refused when it is given, and those before it are kept.

    >>> buffer = ReplayBuffer({"reward": tf.TensorSpec([])}, capacity=100)
    >>> with StagedObserver(buffer) as observer:
    ...     observer({"reward": 1.0})
    >>> int(buffer.size())
    1

    Args:
        buffer: the `ReplayBuffer` to write to.
        num_steps: the calls to gather into one block.
    """

    def __init__(self, buffer: ReplayBuffer, num_steps: int = 64):
        validate.instance("buffer", buffer, ReplayBuffer, "ReplayBuffer(data_spec, capacity)")
        self._buffer = buffer
        self._fields = buffer._config.fields
        self._num_steps = validate.whole_number("num_steps", num_steps)
        outer = (buffer.num_envs, self._num_steps)
        # Steps are copied straight into the packed columns that a flush sends.
        self._columns, leaves = buffer._engine.packing.empty_arrays(outer)
        self._stages = [[leaf[:, time] for leaf in leaves] for time in range(self._num_steps)]
        self._mask = np.ones(outer, bool)
        self._priority = np.full(outer, np.nan, np.float32)  # NaN asks for the default.
        self._has_priority = False
        self._staged = 0
        self._closed = False
        self._lock = threading.Lock()
        # Steps that are already as the stages want them need no further checks.
        self._ready = [(np.ndarray, s.dtype, s.shape) for s in self._stages[0]]
        self._has_frames = buffer._config.frame_stack is not None
        self._has_strings = any(field.dtype == tf.string for field in self._fields)

    def __call__(
        self, step: Nest, *, env: Any = None, mask: Any = None, priority: Any = None
    ) -> None:
        """Copies one step for each env. The arguments are those of `ReplayBuffer.add`."""
        if not tf.executing_eagerly():
            raise ValueError("StagedObserver works on the host. In a graph, use buffer.add.")
        leaves = self._fields.flatten(step)
        is_plain = env is None and mask is None and priority is None
        block = None
        if not (is_plain and self._is_ready(leaves)):
            block = self._parse(step, env, mask, priority)
        with self._lock:
            if self._closed:
                raise ValueError("This StagedObserver is closed. Make a new one.")
            if self._staged == self._num_steps:  # The last flush was interrupted.
                self._flush()
            if block is None:
                for stage, leaf in zip(self._stages[self._staged], leaves, strict=False):
                    stage[...] = leaf
            else:
                self._stage(block)
            self._staged += 1
            if self._staged == self._num_steps:
                self._flush()

    def flush(self) -> None:
        """Writes the steps gathered so far to the buffer."""
        with self._lock:
            self._flush()

    def close(self) -> None:
        """Flushes, and refuses further steps."""
        with self._lock:
            self._flush()
            self._closed = True

    def __enter__(self) -> "StagedObserver":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_ready(self, leaves: list[Any]) -> bool:
        if self._has_frames or self._has_strings:
            return False
        try:
            return [(type(leaf), leaf.dtype, leaf.shape) for leaf in leaves] == self._ready
        except AttributeError:
            return False

    def _parse(self, step: Nest, env: Any, mask: Any, priority: Any) -> new_steps.NewSteps:
        block = self._buffer._parse(step, env, mask, priority, False)
        step_type = self._fields.step_type
        if (
            self._has_frames
            and step_type is not None
            and FIRST in np.asarray(block.leaves[step_type])
        ):
            leaves = [tf.convert_to_tensor(leaf) for leaf in block.leaves]
            self._buffer._engine.steps.encode(leaves, 1, block.mask)
        return block

    def _stage(self, block: new_steps.NewSteps) -> None:
        envs, time = slice(None) if block.env is None else block.env, self._staged
        for stage, leaf in zip(self._stages[time], block.leaves, strict=True):
            stage[envs] = leaf
        self._mask[:, time] = False
        self._mask[envs, time] = True if block.mask is None else block.mask
        if block.priority is not None:
            self._priority[envs, time] = block.priority
            self._has_priority = True

    def _flush(self) -> None:
        if not self._staged:
            return
        staged = np.s_[:, : self._staged]
        self._buffer._engine.write(
            None,
            None if self._mask.all() else self._mask[staged],
            self._priority[staged] if self._has_priority else None,
            *(column[staged] for column in self._columns),
            timed=True,
            packed=True,
        )
        self._staged, self._has_priority = 0, False
        self._mask.fill(True)
        self._priority.fill(np.nan)
