"""Some of a step's fields, named by a caller."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tf_buffers.elements import Nest
from tf_buffers.inputs import nests
from tf_buffers.inputs.fields import Fields, as_path


class _Path(tuple):
    """A tuple that sorts after any name, since TensorFlow sorts the keys of every dict."""

    def __lt__(self, other: Any) -> bool:
        return isinstance(other, tuple) and super().__lt__(other)

    def __gt__(self, other: Any) -> bool:
        return not isinstance(other, tuple) or super().__gt__(other)


class Selection:
    """The fields below some names or tuple paths, or with None for `keys` all.

    Attributes:
        indices: those of the fields, each once and in order.
    """

    def __init__(self, fields: Fields, keys: Iterable[Any] | None, argument: str):
        self._fields = fields
        self._argument = argument
        self._keys = None
        if keys is None:
            self.indices = tuple(range(len(fields)))
            return
        if isinstance(keys, str) or not isinstance(keys, Iterable):
            raise TypeError(
                f"{argument} must be a list of names or tuple paths, but got {keys!r}. Write "
                f"[{keys!r}]."
            )
        self._keys = [_Path(key) if isinstance(key, list | tuple) else key for key in keys]
        for key in self._keys:
            if not fields.has(key):
                fields.need(key, argument, "A path is a tuple of keys, inside the list.")
        self.indices = tuple(sorted({i for key in self._keys for i in fields.under(key)}))

    def pack(self, leaves: Sequence[Any]) -> Nest:
        """Returns the leaves at `indices` as a step, or as a dict by key."""
        if self._keys is None:
            return self._fields.pack(leaves)
        known = dict(zip(self.indices, leaves, strict=True))
        step = self._fields.pack(map(known.get, range(len(self._fields))))
        return {key: functools.reduce(nests.child, as_path(key), step) for key in self._keys}

    def flatten(self, values: Mapping[Any, Nest]) -> list[Any]:
        """Undoes `pack` for a dict."""
        leaves: dict[int, Any] = {}
        for key, value in values.items():
            try:
                given = self._fields.flatten(value, as_path(key))
            except ValueError as error:
                raise ValueError(f"{error} For part of a nest, the key is a tuple path.") from None
            for index, leaf in zip(self._fields.under(key), given, strict=True):
                if index in leaves:
                    raise ValueError(
                        f"{self._argument} names {self._fields[index].name} twice. Give it once."
                    )
                leaves[index] = leaf
        return [leaves[index] for index in self.indices]
