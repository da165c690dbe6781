"""The one way to make a call: as a graph function on the buffer's device, under its lock."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_buffers.inputs.fields import Fields
from tf_buffers.ops import control
from tf_buffers.ops.checks import in_xla
from tf_buffers.runtime.lock import Lock

_Result = TypeVar("_Result")

# What `tf.function` gives its own calls: an op with no kernel on a device may move.
_CONFIG = tf.compat.v1.ConfigProto(allow_soft_placement=True).SerializeToString()


def traced(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Makes a method that builds ops one call of its object's `runner`, in any mode.

    The method's positional arguments are tensors, NumPy arrays, None, or ints that are sizes.
    It gets arrays as tensors, and a size as an int or as an int32 tensor. Its keyword
    arguments are Python values, and each combination of them is traced by itself.
    """

    @functools.wraps(method)
    def call(self: Any, *inputs: Any, **options: Hashable) -> _Result:
        return self.runner.run(method, self, inputs, options)

    return call


def atomic(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Is `traced`, with all of the method under the lock. For a part, use `Runner.locked`."""

    @functools.wraps(method)
    def locked(self: Any, *inputs: Any, **options: Any) -> _Result:
        return self.runner.locked(lambda: method(self, *inputs, **options))

    return traced(locked)


class Runner:
    """Makes each call of one buffer a graph function.

    - In a graph, that keeps the lock and its body together: two threads that use two
      buffers in opposite orders deadlock if the bodies are traced in line. It also
      gives a v1 graph the program order of `tf.function`.
    - Eagerly, one function is far cheaper than its ops one by one. It is traced once
      for all sizes of its arguments.
    - Under XLA the method is traced in line, so no trace with a lock in it is reused.

    Attributes:
        device: where the work runs; None leaves that to the caller.
        xla_refusal: why calls cannot be compiled, or None if they can.
    """

    def __init__(self, device: str | None, xla_refusal: str | None = None):
        self.device = device
        self.xla_refusal = xla_refusal
        with tf.init_scope(), self.placed():
            self.lock = Lock()
        self._traces: dict[Hashable, _Trace] = {}
        self._tracing = threading.Lock()

    def placed(self) -> Any:
        """Returns the scope that puts ops on the buffer's device."""
        return tf.device(self.device or "")

    def locked(self, body: Callable[[], _Result]) -> _Result:
        """Returns `body()`, run under the lock once all that it uses is ready."""
        return self.lock.hold(body)

    def exclusive(self, function: Callable[[], _Result]) -> _Result:
        """Returns a user's `function()`, which must not take the lock itself, run under it."""
        if not tf.executing_eagerly():
            self.lock.refuse_locking(function)
            return self._run_in_graph(lambda _: self.locked(function), None, (), {})
        if not tf.config.functions_run_eagerly():
            self.lock.refuse_locking(function)
        return self.locked(function)

    def run(
        self,
        method: Callable[..., Any],
        owner: Any,
        inputs: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        """Returns `method(owner, *inputs, **options)`, a nest of tensors: see `traced`."""
        if not tf.executing_eagerly():
            return self._run_in_graph(method, owner, inputs, options)
        if self.lock.is_reentered():
            return method(owner, *map(_as_input, inputs), **options)
        ranks = [v if v is None else 0 if type(v) is int else len(v.shape) for v in inputs]
        key = (method, *ranks, *options.values())
        if key not in self._traces:
            with self._tracing:
                if key not in self._traces:
                    self._traces[key] = self._trace(method, owner, inputs, options)
        given = [np.array(v, np.int32) if type(v) is int else v for v in inputs if v is not None]
        return self._traces[key](given)

    def _run_in_graph(
        self, method: Callable[..., Any], owner: Any, inputs: tuple, options: dict[str, Any]
    ) -> Any:
        def call() -> Any:
            return method(owner, *map(_as_input, inputs), **options)

        if in_xla():
            if self.xla_refusal:
                raise ValueError(self.xla_refusal)
            return call()
        function = self._concrete(call, method.__name__)
        # Once inlined, the function would take the lock before its inputs are ready, and
        # wait for ever if they come from a dataset that needs the lock.
        captured = function.captured_inputs
        pending = [t for t in captured if tf.is_symbolic_tensor(t) and t.dtype != tf.resource]
        with tf.control_dependencies([tf.group(pending)] if pending else []):
            return function()

    def _trace(
        self, method: Callable[..., Any], owner: Any, inputs: tuple, options: dict[str, Any]
    ) -> "_Trace":
        absent = [value is None for value in inputs]

        def call(*tensors: tf.Tensor) -> Any:
            given = iter(tensors)
            return method(owner, *(None if lacks else next(given) for lacks in absent), **options)

        signature = [
            tf.TensorSpec([], tf.int32)
            if type(value) is int
            else tf.TensorSpec([None] * len(value.shape), tf.as_dtype(value.dtype))
            for value in inputs
            if value is not None
        ]
        return _Trace(self._concrete(call, method.__name__, *signature))

    def _concrete(self, call: Callable[..., Any], name: str, *signature: tf.TensorSpec) -> Any:
        def placed(*tensors: tf.Tensor) -> Any:
            with self.placed():
                return call(*tensors)

        placed.__name__ = name.strip("_<>")
        return control.trace(placed, *signature)


def _as_input(value: Any) -> Any:
    return value if value is None or type(value) is int else tf.convert_to_tensor(value)


class _Trace:
    """A concrete function, called at a fraction of the usual cost in Python."""

    def __init__(self, function: tf.types.experimental.ConcreteFunction):
        self._function = function
        self._captured = function.captured_inputs
        self._dtypes = [tensor.dtype for tensor in function.outputs]
        specs = tf.nest.map_structure(
            lambda t: tf.TensorSpec([], t.dtype), function.structured_outputs
        )
        self._outputs = Fields(specs)
        self._has_strings = any(tensor.dtype == tf.string for tensor in function.inputs)

    def __call__(self, inputs: list[Any]) -> Any:
        # The raw op skips the binding and type checks of a call, which take longer
        # than the work does. It reads NumPy numbers itself, but not NumPy strings.
        if self._has_strings:
            inputs = list(map(tf.convert_to_tensor, inputs))
        outputs = tf.raw_ops.StatefulPartitionedCall(
            args=inputs + self._captured,
            Tout=self._dtypes,
            f=self._function,
            config_proto=_CONFIG,
        )
        return self._outputs.pack(outputs)
