"""Runs functions side by side, and fails rather than hangs."""

import threading
import time


def run_together(*functions, timeout=90):
    """Returns the results of `functions`, each called in a thread of its own."""
    results, errors = [None] * len(functions), []

    def call(index):
        try:
            results[index] = functions[index]()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=call, args=[i], daemon=True) for i in range(len(functions))]
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    if errors:
        raise errors[0]
    assert not any(thread.is_alive() for thread in threads), "A thread hangs."
    return results
