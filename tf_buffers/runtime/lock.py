"""The critical section that makes a buffer's calls atomic."""

import collections
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tf_buffers.ops import checks, control

_Result = TypeVar("_Result")

# TensorFlow keeps each mutex, and a thread for it, until the process ends. So the
# names of dead locks are used again.
_free_names: collections.deque[str] = collections.deque()

_process: int | None = None  # The one that made the first lock, and so has TensorFlow's threads.

_LOOK_AGAIN = 0.05  # Seconds.

_FORKED = (
    "This process was forked from one that had built a buffer. TensorFlow's threads do not "
    "survive a fork, so a call would hang. Start processes with the method 'spawn' or "
    "'forkserver', and use threads or a ShardedReplayBuffer to share a buffer."
)
_REENTERED = (
    "This call needs the buffer's lock, which exclusive() already holds. Give "
    "exclusive() a function compiled with tf.function(jit_compile=True), or call "
    "the buffer without exclusive()."
)


class Lock:
    """A `tf.CriticalSection` that is safe to build atomic calls on.

    TensorFlow grants its mutex on another thread, which can take half of a small call's time. So
    while only Python uses the lock, from one thread at a time, a Python lock stands in for it.

    Attributes:
        is_shared: whether the mutex is in use. Once a graph or a second caller needs it, it stays.
    """

    def __init__(self, is_shared: bool) -> None:
        global _process
        _process = _process or os.getpid()
        _refuse_fork()
        try:
            name = _free_names.pop()
        except IndexError:
            name = f"tf_buffers_{uuid.uuid4().hex}"
        weakref.finalize(self, _free_names.append, name)
        # Sections made eagerly without a shared name all share one mutex.
        self._section = tf.CriticalSection(name="lock", shared_name=name)
        self._mutex = tf.raw_ops.MutexV2(shared_name=name)  # The section's own.
        self.is_shared = is_shared
        self._stand_in: Any = threading.RLock()
        self._is_busy = False  # Whether a brief call has the stand-in.
        self._thread = threading.local()
        self._lock_free: weakref.WeakSet[Any] = weakref.WeakSet()

    def hold(self, body: Callable[[], _Result]) -> _Result:
        """Returns `body()`, run under the lock. XLA cannot compile a lock, and omits it."""
        if checks.in_xla() or self.is_reentered():
            return body()
        try:
            self._thread.holds = True
            if tf.executing_eagerly():
                return self.hold_eagerly(body, is_brief=False)
            self._share()
            return self._hold_in_graph(body)
        finally:
            self._thread.holds = False

    def hold_eagerly(self, body: Callable[[], _Result], is_brief: bool = True) -> _Result:
        """Is `hold` for a `body` that runs ops now, and never asks for the lock itself.

        Only two brief calls that meet share the lock: a save must not have an actor trace anew.
        """
        may_stand_in = not (self.is_shared or (is_brief and self._is_busy))
        if may_stand_in and tf.config.experimental.get_synchronous_execution():
            results: list[_Result] = []
            try:
                # A signal's handler may share the lock while its thread keeps the stand-in.
                while not (results or self.is_shared):
                    if self._stand_in.acquire(timeout=_LOOK_AGAIN):
                        self._is_busy = is_brief
                        results = [] if self.is_shared else [body()]
                        self._is_busy = False
                        self._stand_in.release()
            except BaseException:
                if self._stand_in._is_owned():
                    self._is_busy = False
                    self._stand_in.release()
                raise
            if results:
                return results[0]
        self._share()
        # The mutex is held while this tensor lives. `execute` keeps it in a local variable,
        # which any traceback from `body` would keep alive, so here it is in a list.
        held = []
        try:
            held.append(tf.raw_ops.MutexLock(mutex=self._mutex))
            return body()
        finally:
            while held:
                tf.raw_ops.ConsumeMutexLock(mutex_lock=held.pop())

    def is_reentered(self) -> bool:
        """Returns whether this thread holds the lock, or raises if a call could only hang.

        Under `run_functions_eagerly` compiled functions are not compiled, so their calls come
        here from inside `exclusive`.
        """
        _refuse_fork()
        if not getattr(self._thread, "holds", False):
            if self._stand_in._is_owned():  # This is a signal's handler.
                self._share()
            return False
        if tf.config.functions_run_eagerly() and tf.executing_eagerly():
            return True
        raise ValueError(_REENTERED)

    def refuse_locking(self, function: Callable[[], object]) -> None:
        """Raises if `function` is a `tf.function` that takes a lock itself.

        `is_reentered` cannot see that once the function has been traced.
        """
        if not hasattr(function, "get_concrete_function") or function in self._lock_free:
            return
        graph = function.get_concrete_function().graph.as_graph_def()
        if any(n.op == "MutexLock" for f in graph.library.function for n in f.node_def):
            raise ValueError(_REENTERED)
        self._lock_free.add(function)

    def _share(self) -> None:
        if not self.is_shared:
            with self._stand_in:
                self.is_shared = True

    def _hold_in_graph(self, body: Callable[[], _Result]) -> _Result:
        graph = tf.compat.v1.get_default_graph()
        results: list[_Result] = []

        def guarded() -> tf.Operation:
            first = len(graph.get_operations())
            with tf.control_dependencies(control.funnel()):
                results.append(body())
            # The lock is released once the result is ready, so the result must wait
            # for every read and write.
            made = graph.get_operations()[first:]
            return tf.group([op for op in made if _touches_state(op)])

        released = self._section.execute(guarded, exclusive_resource_access=False)
        return checks.all_after([released], results.pop())


def _refuse_fork() -> None:
    if os.getpid() != _process:
        raise RuntimeError(_FORKED)


def _touches_state(op: tf.Operation) -> bool:
    # A function's captured variables are placeholders, which run before anything.
    return op.type != "Placeholder" and op.op_def.is_stateful
