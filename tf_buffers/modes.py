"""Checks and branches that hold in eager, graph and XLA execution alike."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

_Function = TypeVar("_Function", bound=Callable[..., Any])


def without_autograph(function: _Function) -> _Function:
    """Keeps a caller's autograph out of `function`, where it would only cost time."""
    wrapper = tf.autograph.experimental.do_not_convert(function)
    wrapper.__signature__ = inspect.signature(function)  # Gin does not look through wrappers.
    return wrapper


def in_xla() -> bool:
    """Returns whether the ops being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def require(condition: tf.Tensor, *message: str | tf.Tensor) -> list[tf.Operation]:
    """Returns the ops that raise `InvalidArgumentError` unless `condition` holds.

    XLA drops assertions, so there the list is empty and the caller must mask.
    """
    if in_xla():
        return []
    # The raw op, because `tf.debugging.Assert` wraps it in a costly conditional.
    check = tf.raw_ops.Assert(condition=condition, data=list(message), summarize=16)
    return [] if check is None else [check]


def after(operations: list[tf.Operation], tensor: tf.Tensor) -> tf.Tensor:
    """Returns `tensor`, ready only once `operations` have run."""
    if not operations:
        return tensor
    with tf.control_dependencies(operations):
        return tf.identity(tensor)


def when(condition: tf.Tensor, action: Callable[[], object]) -> None:
    """Runs `action`, which updates variables, if `condition` holds.

    It is a loop of at most one turn, because XLA updates a variable in place
    inside a loop, but may copy it into and out of a conditional.
    """

    def once(_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda pending: pending, once, [condition])
