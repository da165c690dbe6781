"""Presses Ctrl-C at every line of the library that a call runs, one after another."""

import collections
import pathlib
import sys

import tf_buffers

_LIBRARY = pathlib.Path(tf_buffers.__file__).parent


def at_every_line(repeats=None, within=""):
    """Yields a context manager for each line that the library runs inside it.

        for interrupt in interrupts.at_every_line():
            ...  # Set up, the same way each time.
            with interrupt:
                ...  # A `KeyboardInterrupt` ends this early, and goes no further.
            ...  # Check. `interrupt.place` is the file, the line and which visit to it.

    The first two interrupt nothing: one lets TensorFlow trace, and one lists the lines.

    Python reports the line of a `with` again just before it calls `__exit__`, and an
    interrupt there skips that call.

    Args:
        repeats: the most visits to one line to interrupt; by default all.
        within: the folder or file of the library whose lines count; by default all.
    """
    prefix = str(_LIBRARY / within)
    yield _Interrupt(prefix, None)
    survey = _Interrupt(prefix, None)
    yield survey
    assert survey.visits, "The block ran no line of the library."
    for line, visits in survey.visits.items():
        for visit in range(1, min(visits, repeats or visits) + 1):
            yield _Interrupt(prefix, (*line, visit))


class _Interrupt:
    def __init__(self, prefix, place):
        self._prefix = prefix
        self.place = place
        self.visits = collections.Counter()
        self._raised = KeyboardInterrupt(place)

    def __enter__(self):
        self._previous = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, kind, error, traceback):
        sys.settrace(self._previous)
        if error is None and self.place is not None:
            file, line, visit = self.place
            assert self.visits[file, line] < visit, f"{self.place} swallowed the interrupt."
            # Which trace a call takes depends on the calls before it.
            assert file.endswith("traces.py"), f"{self.place} was not reached."
        # Not a real Ctrl-C, which must still end the test.
        return error is self._raised

    def _on_call(self, frame, event, argument):
        return self._on_line if frame.f_code.co_filename.startswith(self._prefix) else None

    def _on_line(self, frame, event, argument):
        if event == "line":
            line = (frame.f_code.co_filename, frame.f_lineno)
            self.visits[line] += 1
            if (*line, self.visits[line]) == self.place:
                raise self._raised
        return self._on_line
