"""How a piece of state declares what a save must keep of it. `saving/` does the rest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf


class SavedValue(NamedTuple):
    """A small array. If a save lacks it, `put` gets `default()`; with no default it is damaged."""

    name: str
    dtype: tf.DType
    shape: Sequence[int]
    get: Callable[[], Any]
    put: Callable[[Any], object]
    default: Callable[[], Any] | None = None


class SavedPerItem(NamedTuple):
    """Arrays with an entry for each item held, which are moved in chunks.

    Attributes:
        dtypes: by the arrays' names.
        get: from the positions of items to a chunk of each array.
        put: takes the positions and those chunks. None if the arrays only inform a reader.
        default: what every entry is if a save lacks an array. With None it is damaged.
    """

    dtypes: dict[str, tf.DType]
    get: Callable[[Any], Sequence[tf.Tensor]]
    put: Callable[..., object] | None
    default: float | None = None


class SavedList(NamedTuple):
    """Up to `limit` int64 values, moved in chunks of places. A save may lack them."""

    name: str
    limit: int
    length: Callable[[], tf.Tensor]
    get: Callable[[tf.Tensor], tf.Tensor]
    put: Callable[[tf.Tensor, tf.Tensor], object]
