"""A real cluster on loopback: parameter servers, workers and a coordinator, each a process."""

import contextlib
import functools
import multiprocessing
import os
import socket
import traceback

import tensorflow as tf

_TIMEOUT = 120

# Forking from a process that has only imported TensorFlow saves each task that import.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["support", "tensorflow", "tf_buffers"])


class Cluster:
    """Two servers and two workers, and a coordinator that runs functions on request.

    The coordinator is not the test's own process, because joining a cluster changes
    TensorFlow for good.
    """

    def __init__(self):
        addresses = [f"127.0.0.1:{port}" for port in _free_ports(4)]
        jobs = {"ps": addresses[:2], "worker": addresses[2:]}
        self._tasks = {(job, i): _start(_serve, jobs, job, i) for job in jobs for i in range(2)}
        self._pipe, theirs = _processes.Pipe()
        self._tasks["coordinator", 0] = _start(_coordinate, jobs, theirs)
        theirs.close()

    def run(self, function, *args):
        """Returns `function(coordinator, *args)`, called in the coordinator's process."""
        self._pipe.send((function, args))
        if not self._pipe.poll(_TIMEOUT):
            self.close()
            raise TimeoutError(f"{function.__name__} took over {_TIMEOUT} seconds.")
        result, failure = self._pipe.recv()
        if failure:
            raise AssertionError(f"On the coordinator:\n{failure}")
        return result

    def pid(self, job, index):
        return self._tasks[job, index].pid

    def close(self):
        for process in self._tasks.values():
            process.kill()
            process.join()


def on_coordinator(test):
    """Runs a test method on the coordinator of `self.cluster`, which it gets as an argument."""

    def remotely(self):
        self.cluster.run(_run_test, type(self), test.__name__)

    remotely.__name__, remotely.body = test.__name__, test
    return remotely


def _run_test(coordinator, case, name):
    getattr(case, name).body(case(name), coordinator)


def _start(target, *args):
    process = _processes.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        bind = functools.partial(socket.create_server, ("127.0.0.1", 0))
        return [stack.enter_context(bind()).getsockname()[1] for _ in range(count)]


def _serve(jobs, job, index):
    os.environ["GRPC_FAIL_FAST"] = "use_caller"
    server = tf.distribute.Server(jobs, job, index, protocol="grpc")
    multiprocessing.parent_process().join()
    del server
    os._exit(0)  # A server cannot be stopped, and would keep the process alive.


def _coordinate(jobs, pipe):
    os.environ["GRPC_FAIL_FAST"] = "use_caller"
    tf.get_logger().setLevel("FATAL")
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs), rpc_layer="grpc"
    )
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with contextlib.suppress(EOFError):
        while True:
            function, args = pipe.recv()
            try:
                pipe.send((function(coordinator, *args), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))
    os._exit(0)
