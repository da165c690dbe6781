"""Stacks of frames, stored one frame a step."""

import dataclasses
from collections.abc import Collection
from typing import Any

import gin
import tensorflow as tf

from tf_buffers import validate
from tf_buffers.elements import FIRST
from tf_buffers.inputs.fields import Field, Fields
from tf_buffers.ops import checks, frames, masks
from tf_buffers.runtime.variables import Variables
from tf_buffers.tables.index import Positions, StepIndex
from tf_buffers.tables.steps import Steps


@gin.configurable(module="tf_buffers")
@dataclasses.dataclass(frozen=True)
class FrameStack:
    """Says that a field is a sliding stack of frames, so that only the newest is stored.

    Every reader still returns what was added. Only a step of type 0 restarts the
    stack, so it carries on through a lost life. Steps whose older frames are gone are
    not drawable.

    Attributes:
        depth: the frames in a stack, oldest first.
        axis: the axis of one step's field along which they lie.
        padding: what fills an episode's first stack: "repeat" for its first frame,
            or "zero". A first step that contradicts it is an error.
        key: the field's name, or a tuple of keys. Every leaf below it is a stack.
    """

    depth: int
    axis: int = dataclasses.field(default=-1, kw_only=True)
    padding: str = dataclasses.field(default="repeat", kw_only=True)
    key: str | tuple[Any, ...] = dataclasses.field(default="observation", kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", validate.whole_number("depth", self.depth, 2))
        object.__setattr__(self, "axis", validate.whole_number("axis", self.axis, -255))
        validate.one_of("padding", self.padding, ("repeat", "zero"))
        if isinstance(self.key, list):
            object.__setattr__(self, "key", tuple(self.key))

    def _describe(self, fields: Fields) -> dict[str, Any]:
        """Returns, as JSON values, the settings that stored data and a buffer must share."""
        paths = [fields[index].describe()["path"] for index in fields.under(self.key)]
        return {**dataclasses.asdict(self), "key": paths}


class StackedSteps(Steps):
    """Stores the newest frame of each stack, and rebuilds stacks from the steps before."""

    def __init__(self, variables: Variables, fields: Fields, index: StepIndex, stack: FrameStack):
        step_type = fields.need_episodes(repr(stack), "leave frame_stack out")
        stacked = fields.need(stack.key, repr(stack), "Set key to one.")
        stored = [_frame(stack, f) if i in stacked else f for i, f in enumerate(fields)]
        super().__init__(variables, fields, index.capacity, index.rows, stored)
        self._index = index
        self.lookback = stack.depth - 1
        self._stack = stack
        self._step_type = step_type
        self._stacked = tuple(stacked)

    def encode(
        self, leaves: list[tf.Tensor], outer_rank: int, mask: masks.Mask
    ) -> tuple[list[tf.Tensor], masks.Mask]:
        begins = masks.both(mask, tf.equal(leaves[self._step_type], FIRST))
        leaves, storable = list(leaves), None
        for index in self._stacked:
            axis = outer_rank + self._axis(index)
            good = frames.begin_with(self._stack.padding, leaves[index], axis, begins)
            checked = checks.require(
                tf.reduce_all(good),
                f"{self.fields[index].name} at a step of type 0 is not the stack that "
                f"{self._stack!r} begins an episode with. Set its axis and padding to "
                "match the env.",
            )
            leaves[index] = checks.after(
                checked, tf.gather(leaves[index], self.lookback, axis=axis)
            )
            storable = masks.both(storable, good)
        return leaves, checks.verdict(storable)

    def first_readable(self, oldest: tf.Tensor) -> tf.Tensor:
        # The oldest steps lack earlier frames, up to the first that restarts the stack.
        window = Positions(self._index.envs(), oldest).windows(self.lookback)
        return oldest + masks.count(self._before_restart(window, False), 1)

    def leaves(
        self, at: Positions, mask: masks.Mask, only: Collection[int]
    ) -> list[tf.Tensor | None]:
        plain = [index for index in only if index not in self._stacked]
        stacked = [index for index in only if index in self._stacked]
        leaves = super().leaves(at, mask, plain)
        # A frame that came along with its column is not yet a stack.
        leaves = [None if index in self._stacked else leaf for index, leaf in enumerate(leaves)]
        if stacked:
            sources, in_stack = self._sources(at)
            mask = masks.both(None if mask is None else mask[..., None], in_stack)
            stacks = super().leaves(sources, mask, stacked)
            outer_rank = at.step.shape.rank
            for index in stacked:
                leaves[index] = frames.move_axis(
                    stacks[index], outer_rank, outer_rank + self._axis(index)
                )
        return leaves

    def _sources(self, at: Positions) -> tuple[Positions, masks.Mask]:
        """Returns the `[..., depth]` steps with the frames of stacks, and which exist."""
        reach = self._before_restart(at.windows(self.lookback, 1 - self.lookback), True)
        begin = (at.step - masks.count(reach, -1))[..., None]
        envs, steps = at.windows(self._stack.depth, -self.lookback)
        if self._stack.padding == "zero":
            return Positions(envs, steps), steps >= begin
        return Positions(envs, tf.maximum(steps, begin)), None

    def _before_restart(self, window: Positions, backwards: bool) -> tf.Tensor:
        """Returns which steps of windows are passed before one of type 0 is met."""
        step_types = super().leaves(window, None, [self._step_type])[self._step_type]
        restarts = tf.cast(tf.equal(step_types, FIRST), tf.int32)
        return tf.equal(tf.cumsum(restarts, axis=-1, reverse=backwards), 0)

    def _axis(self, index: int) -> int:
        return self._stack.axis % len(self.fields[index].shape)


def _frame(stack: FrameStack, field: Field) -> Field:
    """Returns the field that holds one frame of the stacked `field`."""
    shape = list(field.shape)
    if not -len(shape) <= stack.axis < len(shape) or shape[stack.axis] != stack.depth:
        raise ValueError(
            f"{stack!r} needs {stack.depth} frames along axis {stack.axis}, but "
            f"{field.name} has shape {field.shape}. Set depth and axis to match."
        )
    del shape[stack.axis]
    return Field(field.name, field.dtype, shape, field.path)
