"""Runs a buffer's methods as graph functions, whatever the caller's mode."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tf_buffers import modes
from tf_buffers.specs import Fields
from tf_buffers.storage.lock import Lock

# What `tf.function` gives its own calls: an op with no kernel on a device may move.
_CONFIG = tf.compat.v1.ConfigProto(allow_soft_placement=True).SerializeToString()


class Calls:
    """Makes each call one graph function.

    - In a graph, that keeps the lock and its body together: two threads that use two
      buffers in opposite orders deadlock if the bodies are traced in line. It also
      gives a v1 graph the program order of `tf.function`.
    - Eagerly, one function is far cheaper than its ops one by one. It is traced once
      for all sizes of its arguments.
    - Under XLA the method is traced in line, so no trace with a lock in it is reused.
    """

    def __init__(self, lock: Lock, device: str | None):
        self._lock = lock
        self._device = device
        self._traces: dict[Hashable, _Trace] = {}
        self._tracing = threading.Lock()

    def run(self, method: Callable[..., Any], *inputs: Any, **options: Hashable) -> Any:
        """Returns `method(*inputs, **options)`, a nest of tensors.

        Args:
            method: builds ops. Its name identifies it.
            *inputs: tensors, NumPy values or None. `method` gets tensors or None.
            **options: Python values; each combination is traced by itself.
        """
        if not tf.executing_eagerly():
            return self._run_in_graph(method, inputs, options)
        self._lock.refuse_reentry()
        ranks = [None if value is None else len(value.shape) for value in inputs]
        key = (method.__name__, *ranks, *options.values())
        trace = self._traces.get(key)
        if trace is None:
            with self._tracing:
                if key not in self._traces:
                    self._traces[key] = self._trace(method, inputs, options)
                trace = self._traces[key]
        return trace([value for value in inputs if value is not None])

    def _run_in_graph(
        self, method: Callable[..., Any], inputs: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        def call() -> Any:
            tensors = [None if v is None else tf.convert_to_tensor(v) for v in inputs]
            return method(*tensors, **options)

        if modes.in_xla():
            return call()
        function = self._concrete(call, method.__name__)
        # Once inlined, the function would take the lock before its inputs are ready, and
        # wait for ever if they come from a dataset that needs the lock.
        captured = function.captured_inputs
        pending = [t for t in captured if tf.is_symbolic_tensor(t) and t.dtype != tf.resource]
        with tf.control_dependencies([tf.group(pending)] if pending else []):
            return function()

    def _trace(
        self, method: Callable[..., Any], inputs: tuple[Any, ...], options: dict[str, Any]
    ) -> "_Trace":
        def call(*tensors: tf.Tensor) -> Any:
            given = iter(tensors)
            return method(*(None if v is None else next(given) for v in inputs), **options)

        signature = [
            tf.TensorSpec([None] * len(value.shape), tf.as_dtype(value.dtype))
            for value in inputs
            if value is not None
        ]
        return _Trace(self._concrete(call, method.__name__, *signature))

    def _concrete(
        self, call: Callable[..., Any], name: str, *signature: tf.TensorSpec
    ) -> tf.types.experimental.ConcreteFunction:
        def placed(*tensors: tf.Tensor) -> Any:
            if self._device is None:
                return call(*tensors)
            with tf.device(self._device):
                return call(*tensors)

        placed.__name__ = name.strip("_")
        return tf.function(placed, autograph=False).get_concrete_function(*signature)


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
