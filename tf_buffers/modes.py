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
    """Runs `action`, which updates variables, if `condition` holds."""

    def once(*_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    if tf.executing_eagerly() or in_xla():
        # A loop of at most one turn, because XLA updates a variable in place inside a
        # loop, but may copy it into and out of a conditional.
        tf.while_loop(lambda pending: pending, once, [condition])
        return

    # TensorFlow spreads `tf.cond` and loops out into the graph around them, which then
    # runs a third slower. The raw op stays whole. Its branches must capture the same
    # tensors, and the inner function lets the ops of `action` be placed one by one.
    inner = tf.function(once, autograph=False)
    then = tf.function(lambda: inner(), autograph=False).get_concrete_function()

    def capture() -> list[tf.Tensor]:
        tf.identity_n(then.captured_inputs)
        return [tf.constant(False)]

    otherwise = tf.function(capture, autograph=False).get_concrete_function()
    tf.raw_ops.If(
        cond=condition,
        input=then.captured_inputs,
        Tout=[tf.bool],
        then_branch=then,
        else_branch=otherwise,
    )
