"""Statistics of a saved buffer, gathered chunk by chunk in bounded memory."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_buffers.elements import FIRST, LAST
from tf_buffers.inputs.fields import Field
from tf_buffers.runtime import counters
from tf_buffers.saving import archive
from tf_buffers.saving.archive import Saved
from tf_buffers.saving.saved_fields import SavedFields

_SAMPLE_SIZE = 100_000


class Spread:
    """The finite values of a stream: exact totals, and a uniform sample for quantiles."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self.smallest, self.largest = math.inf, -math.inf
        self.sample = np.zeros(0)
        self._keys = np.zeros(0)
        self._rng = np.random.default_rng(0)

    def add(self, values: np.ndarray) -> None:
        values = values[np.isfinite(values)].astype(float)
        self.count += len(values)
        self.total += values.sum()
        self.smallest = values.min(initial=self.smallest)
        self.largest = values.max(initial=self.largest)
        # The values with the smallest random keys are a uniform sample of all so far.
        keys = np.append(self._keys, self._rng.random(len(values)))
        keep = np.argsort(keys)[:_SAMPLE_SIZE]
        self._keys, self.sample = keys[keep], np.append(self.sample, values)[keep]


@dataclasses.dataclass
class Survey:
    """What `tf-buffers inspect` shows.

    Attributes:
        counters: those of `stats()` that the save has, summed over shards.
        progress: how far episodes, an epoch or a queue have got, by what each number counts.
        owed: the limiter's count, for each shard.
    """

    description: dict[str, Any]
    fields: list[Field] = dataclasses.field(default_factory=list)
    size: int = 0
    capacity: int = 0
    spreads: dict[str, Spread] = dataclasses.field(default_factory=dict)
    counters: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    progress: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    owed: list[float] = dataclasses.field(default_factory=list)

    def note(self, name: str, values: np.ndarray) -> None:
        if len(values):
            self.spreads.setdefault(name, Spread()).add(values)


def survey(saved: Saved) -> Survey:
    """Reads a save of any kind of buffer."""
    result = Survey(saved.description)
    shards = saved.description.get("shards")
    if shards is None:
        _survey_one(saved, result)
    for index, description in enumerate(shards or ()):
        _survey_one(saved.within(f"shard/{index}/", description), result)
    return result


def _survey_one(saved: Saved, result: Survey) -> None:
    rows = saved.shape("field/0")[0] if "field/0" in saved else 0
    steps = _Steps(SavedFields(saved, rows))
    result.fields = steps.fields
    result.capacity += saved.description["capacity"]
    if "lengths" in saved:
        result.size += _survey_trajectories(saved, steps, result)
    else:
        result.size += rows
        if steps.has_episodes and "ranks" not in saved:
            ends = np.cumsum(saved.read("end") - saved.read("oldest")).tolist()
            for first, end in zip([0, *ends], ends, strict=False):
                _survey_ring(steps, first, end, result)
    is_ranked = saved.description.get("writer") == "max_value"
    for name, array in (("priority", "priorities"), ("rank", "ranks" if is_ranked else "")):
        for part in archive.parts(saved.shape(array)[0]) if array in saved else ():
            result.note(name, saved.rows(array, part))
    for name in ("samples", *counters.NAMES):
        if f"counter/{name}" in saved:
            result.counters[name] += int(saved.read(f"counter/{name}", np.int64, []))
    _survey_sampler(saved, result)


def _survey_sampler(saved: Saved, result: Survey) -> None:
    """Notes what an epoch or a queue has yet to give out, and what a limiter owes."""
    unit, ids = ("trajectories", "first_ids") if "lengths" in saved else ("steps", "ids")
    if saved.description.get("sampler") == "epoch":
        left = saved.shape("epoch")[0] if "epoch" in saved else 0
        result.progress["Items left in the epoch"] += left
    if "queue/unread" in saved:
        # For each env, the id from which on nothing has been read.
        places = saved.read("queue/unread", np.int64, [None])
        for part in archive.parts(saved.shape(ids)[0]):
            held = saved.rows(ids, part)
            unread = int(np.sum(held >= places[held % len(places)]))
            result.progress[f"Unread {unit} in the queue"] += unread
        if len(places) > 1:
            result.progress["The queue's next env"] = int(saved.read("queue/turn", np.int64, []))
    elif "owed" in saved:
        result.owed.append(float(saved.read("owed", np.float64, [])))


def _survey_trajectories(saved: Saved, steps: "_Steps", result: Survey) -> int:
    """Notes every finished trajectory, and returns their steps."""
    first, open_lengths = 0, saved.read("open_lengths")
    result.progress["Trajectories"] += saved.shape("lengths")[0]
    result.progress["Steps of unfinished episodes"] += int(np.maximum(open_lengths, 0).sum())
    if too_long := int(np.sum(open_lengths < 0)):
        result.progress["Unfinished episodes that outgrew max_length"] += too_long
    for part in archive.parts(saved.shape("lengths")[0]):
        lengths = saved.rows("lengths", part)
        ends, returns = first + np.cumsum(lengths), np.zeros(len(lengths))
        for place, _, rewards in steps.chunks(first, first + int(lengths.sum())):
            owners = np.searchsorted(ends, place + np.arange(len(rewards)), side="right")
            returns += np.bincount(owners, rewards, len(lengths))
        steps.note_episodes(result, lengths, returns)
        first += int(lengths.sum())
    return first


def _survey_ring(steps: "_Steps", first: int, end: int, result: Survey) -> None:
    """Notes the episodes of one env that are held from their first step to their boundary."""
    # The episode that is open as a chunk begins. It is not whole if its start is gone.
    length, reward, is_whole, has_ended = 0, 0.0, False, False
    for _, step_types, rewards in steps.chunks(first, end):
        is_last = step_types == LAST
        owners = np.cumsum((step_types == FIRST) | np.append(has_ended, is_last[:-1]))
        lengths, returns = np.bincount(owners), np.bincount(owners, rewards)
        lengths[0] += length
        returns[0] += reward
        finished = owners[is_last & (is_whole | (owners > 0))]
        steps.note_episodes(result, lengths[finished], returns[finished])
        length, reward, has_ended = lengths[-1], returns[-1], is_last[-1]
        is_whole |= bool(owners[-1])


class _Steps:
    """The step types and rewards of a save, where it has them as scalars."""

    def __init__(self, saved: SavedFields):
        self._saved = saved
        self.fields = saved.fields
        scalars = {
            f.path: i for i, f in enumerate(self.fields) if not f.shape and f.dtype.is_numeric
        }
        self._step_type, self._reward = scalars.get(("step_type",)), scalars.get(("reward",))
        self.has_episodes = self._step_type is not None

    def chunks(self, first: int, end: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each chunk's first row, its step types, and its rewards but for boundaries."""
        for part in archive.parts(end - first) if end > first else ():
            part = slice(first + part.start, first + part.stop)
            step_types, rewards = (self._column(i, part) for i in (self._step_type, self._reward))
            yield part.start, step_types, np.where(step_types == LAST, 0, rewards)

    def note_episodes(self, result: Survey, lengths: np.ndarray, returns: np.ndarray) -> None:
        result.note("episode length", lengths)
        if self._reward is not None:
            result.note("episode return", returns)

    def _column(self, index: int | None, part: slice) -> np.ndarray:
        if index is None:
            return np.zeros(part.stop - part.start)
        return self._saved.rows(index, part).astype(float)
