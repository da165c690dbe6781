"""A table that is allocated only once its layout is known."""

import json
import threading

import tensorflow as tf

from tf_buffers.buffers.circular_layout import Layout
from tf_buffers.elements import Nest
from tf_buffers.storage import memory
from tf_buffers.storage.header import Header
from tf_buffers.storage.table import Table
from tf_buffers.values import Value


class LateTable(tf.Module, tf.train.experimental.PythonState):
    """Takes its layout from the first element, or from a checkpoint that comes sooner.

    TensorFlow alone would put off restoring the table until the first add made it. Until
    then the data could not be read, and the next checkpoint would be written without it.
    So the layout is part of the checkpoint, and restoring it makes the table at once.

    Attributes:
        layout: None until it is known.
    """

    def __init__(self, size: int):
        super().__init__(name="elements")
        self.layout: Layout | None = None
        self._size = size
        self._holder = tf.Module(name="holder")
        self._has_users_types = False
        self._allocating = threading.RLock()

    @property
    def table(self) -> Table | None:
        """The table, if the layout is known."""
        return getattr(self._holder, "table", None)

    def allocate(self, layout: Layout, *, is_restored: bool = False) -> None:
        """Makes the table, unless there is one."""
        with self._allocating:
            if self.layout is None:
                with self.name_scope:
                    table = memory.allocate(lambda: Table(list(layout.fields), self._size), None)
                self._holder.table = table
                self.layout, self._has_users_types = layout, not is_restored

    def accept(self, element: Nest) -> list[Value]:
        """Returns `layout.leaves(element)`. The first good element sets the layout."""
        with self._allocating:
            layout = self.layout or Layout.of(element)
            leaves = layout.leaves(element)
            self.allocate(layout)
            if not self._has_users_types:
                self.layout, self._has_users_types = layout.retyped(element), True
            return leaves

    def serialize(self) -> str:
        content = json.loads(self._header(self.layout).serialize())
        return json.dumps({**content, "items": self.layout.describe() if self.layout else None})

    def deserialize(self, string_value: str | bytes) -> None:
        items = json.loads(string_value).get("items")
        try:
            self._header(self.layout if items else None).deserialize(string_value)
            if items:
                self.allocate(Layout.from_description(items), is_restored=True)
        except ValueError:
            if self.layout is None:
                # The refused table waits on the holder, and would fill the first add's.
                self._holder = tf.Module(name="holder")
            raise

    def _header(self, layout: Layout | None) -> Header:
        fields = {"fields": [field.layout() for field in layout.fields]} if layout else {}
        return Header(kind="CircularBuffer", capacity=self._size, **fields)
