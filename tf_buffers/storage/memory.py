"""Allocation of variables, refused beforehand if they cannot fit."""

import contextlib
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

_State = TypeVar("_State")

_POINTER_BYTES = 24  # What an empty string takes in a tensor.
_CONTAINER_LIMITS = (
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
)


def variable(name: str, shape: Sequence[int], dtype: tf.DType, fill: Any = 0) -> tf.Variable:
    """Returns an untrainable variable, with `fill` broadcast to `shape`."""
    return tf.Variable(
        lambda: tf.broadcast_to(tf.constant(fill, dtype), tf.constant(shape, tf.int64)),
        trainable=False,
        name=name,
    )


def nbytes(variables: Iterable[tf.Variable]) -> int:
    """Returns the memory that `variables` take, the characters of strings aside."""
    return sum(
        v.shape.num_elements() * (_POINTER_BYTES if v.dtype == tf.string else v.dtype.size)
        for v in variables
    )


def allocate(build: Callable[[], _State], device: str | None) -> _State:
    """Returns `build()`, whose variables live on `device` and outlive any trace.

    It first runs `build` in a scratch graph, where variables take no memory, to learn
    their size. Running out of memory for real would get the process killed.
    """
    with tf.Graph().as_default():
        build()
        needed = nbytes(tf.compat.v1.global_variables())
    available = _host_memory() if _is_host(device) else None
    if available is not None and needed > available:
        raise ValueError(
            f"This buffer needs {needed:,} bytes, but the machine has {available:,}. "
            "Lower the capacity, or use narrower dtypes or a frame_stack."
        )
    with outside_traces(device):
        return build()


@contextlib.contextmanager
def outside_traces(device: str | None) -> Iterator[None]:
    """Makes resources on `device`, and outside any function or loop being traced."""
    with tf.init_scope(), tf.device(device) if device else contextlib.nullcontext():
        yield


def _is_host(device: str | None) -> bool:
    place = tf.DeviceSpec.from_string(device or "")
    return place.job in (None, "localhost") and place.device_type in (None, "CPU")


def _host_memory() -> int | None:
    """Returns the bytes that this process could have, where the system tells."""
    limits = []
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limits, default=None)
