"""The record that lets a checkpoint be refused before it overwrites anything."""

import json
from typing import Any

import tensorflow as tf

LAYOUT_VERSION = 1
"""Raise it whenever the variables change in name or meaning, and add a migration."""


class Header(tf.train.experimental.PythonState):
    """Says what a buffer's variables mean.

    Variables of the right shapes can still belong to another spec or reader. A
    checkpoint restores Python state before any variable, so a refusal here leaves
    the buffer as it was.
    """

    def __init__(self, **description: Any):
        self._description = json.loads(json.dumps(description))

    def serialize(self) -> str:
        return json.dumps({"layout_version": LAYOUT_VERSION, **self._description})

    def deserialize(self, string_value: str | bytes) -> None:
        stored = json.loads(string_value)
        version = stored.get("layout_version")
        if version != LAYOUT_VERSION:
            raise ValueError(
                f"The checkpoint has layout version {version}, but this release of "
                f"tf_buffers reads version {LAYOUT_VERSION}. Upgrade tf_buffers."
            )
        for name, value in self._description.items():
            if stored.get(name) != value:
                raise ValueError(
                    f"The checkpoint has {name} {stored.get(name)}, but this buffer has "
                    f"{value}. Build the buffer as it was. To move data into a different "
                    "buffer, use its save() and restore()."
                )
