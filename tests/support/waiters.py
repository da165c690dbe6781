"""Calls that are expected to wait, each in a thread of its own."""

import concurrent.futures
import threading

import tensorflow as tf


def start(function):
    """Returns the future of `function()`. Its thread cannot keep the process alive."""
    future = concurrent.futures.Future()

    def call():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def assert_waiting(*futures, seconds=0.1):
    """Fails if any of the calls ends within `seconds`. Trace them first, or this shows little."""
    done, _ = concurrent.futures.wait(futures, seconds, concurrent.futures.FIRST_COMPLETED)
    assert not done, f"A call did not wait, and gave {done.pop().result()}."


def waiting(function):
    """Is `start`, for a call that must then be waiting."""
    future = start(function)
    assert_waiting(future)
    return future


def in_graph(function):
    """Returns `function`, of no arguments, as a graph that is already traced."""
    return tf.function(function, autograph=False).get_concrete_function()
