"""What a writer builds: the bookkeeping of which row holds which step."""

import abc
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf

from tf_buffers.ops import masks
from tf_buffers.storage import table

if TYPE_CHECKING:
    from tf_buffers.storage.archive import Saved
    from tf_buffers.storage.starts import Starts


class Positions(NamedTuple):
    """Steps, each named by its lane and its number in that lane, both int64.

    A lane is a sequence of steps: an env's ring, or all rows where there is no order.
    """

    lane: tf.Tensor
    step: tf.Tensor

    def windows(self, length: int, first: int = 0) -> "Positions":
        """Returns the `[..., length]` runs that begin `first` steps after these."""
        offsets = tf.range(first, first + length, dtype=tf.int64)
        return Positions(tf.expand_dims(self.lane, -1), tf.expand_dims(self.step, -1) + offsets)


class Placed(NamedTuple):
    """Where the steps of one call went. Shapes are `[envs]` or `[time, envs]`.

    Attributes:
        env: the envs of the call, or None for all.
        at: the positions of the steps.
        given: which steps the caller meant.
        held: which of those got a row and still have it.
        rows: their rows; safe to index with, but meaningless where not `held`.
        ids: their ids; -1 where not `held`.
    """

    env: tf.Tensor | None
    at: Positions
    given: masks.Mask
    held: masks.Mask
    rows: tf.Tensor
    ids: tf.Tensor


@dataclasses.dataclass(frozen=True)
class StartRule:
    """Which steps start an item.

    A start is drawable once `span` steps from it on are stored, or its episode has ended.

    Attributes:
        span: the most steps that an item covers.
        shortest: the fewest steps of one episode that make an item; None to ignore
            episodes.
        stride: the distance between starts.
        skips_boundary: whether a boundary is barred from being a start.
        needs_order: whether an item is made of steps that follow one another.
    """

    span: int = 1
    shortest: int | None = None
    stride: int = 1
    skips_boundary: bool = False
    needs_order: bool = True

    def layout(self) -> list[object]:
        """Returns what the state that follows this rule depends on."""
        return [self.span, self.shortest, self.stride, self.skips_boundary]

    def describe(self, lookback: int) -> str:
        """Returns, for an error message, what makes a start drawable."""
        needs = "a step" if self.span == 1 else f"{self.span} consecutive steps of one env"
        if self.shortest is not None and self.span > 1:
            needs += " and episode"
            if self.shortest < self.span:
                needs += ", or an episode that has ended"
        if self.skips_boundary:
            needs += ", not starting at a boundary"
        return needs + (f", and up to {lookback} earlier frames" if lookback else "")


class Slots(tf.Module, abc.ABC):
    """Gives steps their rows and ids. It stores no data.

    Attributes:
        capacity: the number of rows.
    """

    capacity: int

    def rank(self, leaves: list[tf.Tensor], outer_rank: int) -> tf.Tensor | None:
        """Returns what `place` must know of these steps. It runs outside the lock."""
        return None

    @abc.abstractmethod
    def place(
        self, like: tf.Tensor, env: tf.Tensor | None, mask: masks.Mask, ranks: tf.Tensor | None
    ) -> Placed:
        """Takes rows for new steps. `like` is zeros in their shape, time first."""

    @abc.abstractmethod
    def starts(self, rule: StartRule, lookback: int, user: str) -> "Starts":
        """Returns a tracker of the drawable starts, or raises why `user` cannot have it.

        `lookback` is how many steps before its start an item may need.
        """

    @abc.abstractmethod
    def bounds(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each lane's oldest step held, and the step after its newest."""

    @abc.abstractmethod
    def rows(self, at: Positions) -> tf.Tensor:
        """Returns the rows of steps. A step that is not held gets some valid row."""

    @abc.abstractmethod
    def occupants(self, rows: tf.Tensor) -> Positions:
        """Returns the steps last written to `rows`. An unused row's is out of `bounds`."""

    @abc.abstractmethod
    def ids(self, at: Positions) -> tf.Tensor:
        """Returns the ids of steps that are held."""

    @abc.abstractmethod
    def locate(self, ids: tf.Tensor) -> Positions:
        """Returns the steps with these ids. One that is not held is out of `bounds`."""

    @abc.abstractmethod
    def touched(self, placed: Placed, before: int, beyond: int) -> tf.Tensor:
        """Returns `[n]` rows: those just written, and as many neighbours on each side."""

    @abc.abstractmethod
    def in_order(self, oldest: tf.Tensor) -> tuple[Positions, tf.Tensor]:
        """Returns the steps from `oldest` on as `gather_all` gives them, and their mask."""

    @abc.abstractmethod
    def num_adds(self) -> tf.Tensor:
        """Returns the number of steps ever given."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Forgets every step, but not the ids that were used."""

    def export(self) -> dict[str, tf.Tensor]:
        """Returns what `restore` needs besides the `bounds`."""
        return {}

    def export_steps(self, at: Positions) -> dict[str, tf.Tensor]:
        """Returns what `restore_steps` needs to know of each step."""
        return {"ids": self.ids(at)}

    @abc.abstractmethod
    def check(self, saved: "Saved") -> tuple[np.ndarray, np.ndarray]:
        """Returns the `bounds` of a save, or raises why it does not fit here."""

    @abc.abstractmethod
    def restore(self, saved: "Saved") -> None:
        """Takes on the bounds of a save."""

    def restore_steps(self, at: Positions, saved: "Saved", part: slice) -> None:
        """Takes on what `export_steps` gave for the steps `at`, a `part` of a save."""

    def holds(self, at: Positions) -> tf.Tensor:
        """Returns which steps are held."""
        oldest, end = self.bounds()
        return (at.step >= tf.gather(oldest, at.lane)) & (at.step < tf.gather(end, at.lane))

    def size(self) -> tf.Tensor:
        """Returns the number of steps held."""
        oldest, end = self.bounds()
        return tf.reduce_sum(end - oldest)


def take(variable: tf.Variable, env: tf.Tensor | None) -> tf.Tensor:
    """Returns the entries of a small per-env variable for `env`; None means all."""
    return variable.value() if env is None else tf.gather(variable.value(), env)


def put(variable: tf.Variable, env: tf.Tensor | None, values: tf.Tensor) -> None:
    """Sets the entries that `take` returns."""
    if env is not None:
        values = tf.tensor_scatter_nd_update(variable.value(), env[:, None], values)
    table.assign(variable, values)
