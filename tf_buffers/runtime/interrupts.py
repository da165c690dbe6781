"""Work of several steps that Ctrl-C must not cut in two."""

import concurrent.futures
import threading
from collections.abc import Callable


def shielded(work: Callable[[Callable[[], None]], None]) -> None:
    """Runs `work(stop_if_asked)` on another thread, which a `KeyboardInterrupt` never reaches.

    After an interrupt, `stop_if_asked()` raises there, so the work ends at a place of its own
    choosing. The interrupt is passed on once it has.
    """
    asked = threading.Event()

    def stop_if_asked() -> None:
        if asked.is_set():
            raise KeyboardInterrupt

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(work, stop_if_asked).result()
        finally:
            asked.set()
