"""`ReplayBuffer` in plain Python: slow, and written straight from the documented rules."""

import collections
import dataclasses
import math

import numpy as np

import tf_buffers as tfb


@dataclasses.dataclass(eq=False)
class Record:
    """A step that was added, with all that the model knows of it."""

    step: tfb.Step
    episode: int
    age: int  # Steps since its episode began.
    number: int  # Steps that its env gave before it.
    priority: float
    rank: float  # Its reward as it was added.
    arrival: int  # Steps that all envs gave before it.
    id: int = -1


class Model:
    def __init__(self, capacity, num_envs, writer, reader, sampler, frame_stack=None):
        self.ranked = isinstance(writer, tfb.MaxValueWriter)
        self.room = capacity if self.ranked else math.ceil(capacity / num_envs)
        self.lanes = [[] for _ in range(1 if self.ranked else num_envs)]
        self.reader, self.sampler, self.frame_stack = reader, sampler, frame_stack
        self.last = [None] * num_envs
        self.largest = 1.0
        self.counts = collections.Counter()

    def add(self, envs, steps, priorities):
        """Adds one time step for some envs, and returns the records."""
        self.largest = max([self.largest, *(abs(p) for p in priorities if math.isfinite(p))])
        return [self._add(*triple) for triple in zip(envs, steps, priorities, strict=True)]

    def _add(self, env, step, priority):
        last = self.last[env]
        begins = last is None or last.step.step_type == 2 or step.step_type == 0
        record = self.last[env] = Record(
            step,
            episode=0 if last is None else last.episode + begins,
            age=0 if begins else last.age + 1,
            number=0 if last is None else last.number + 1,
            priority=abs(priority) if math.isfinite(priority) else self.largest,
            rank=step.reward,
            arrival=self.counts["adds"],
        )
        self.counts["adds"] += 1
        if not self.ranked:
            self.lanes[env] = [*self.lanes[env], record][-self.room :]
        elif math.isnan(step.reward):
            self.counts["invalid"] += 1
        else:
            best_first = sorted([*self.lanes[0], record], key=lambda r: -r.rank)
            self.lanes[0] = best_first[: self.room]
        return record

    def update(self, ids, priorities):
        held, best = {record.id: record for record in self.held()}, {}
        for id_, priority in zip(ids, priorities, strict=True):
            if id_ not in held:
                self.counts["stale_updates"] += 1
            elif not math.isfinite(priority):
                self.counts["invalid"] += 1
            else:
                best[id_] = max(best.get(id_, 0), abs(priority))
        for id_, priority in best.items():
            held[id_].priority = priority
            self.largest = max(self.largest, priority)

    def clear(self):
        self.lanes = [[] for _ in self.lanes]

    def held(self):
        return [record for lane in self.lanes for record in lane]

    def readable(self, lane):
        """Returns the steps of a lane whose frames are all still there."""
        if self.frame_stack is None:
            return lane
        return [
            record
            for i, record in enumerate(lane)
            if i >= self.frame_stack.depth - 1 or any(r.step.step_type == 0 for r in lane[: i + 1])
        ]

    def around(self, id_, episodes="within"):
        """Returns the records in reach of an id, and its place among them; or `[], 0`."""
        for lane in map(self.readable, self.lanes):
            for record in lane:
                if record.id == id_:
                    near = [r for r in lane if episodes == "cross" or r.episode == record.episode]
                    return ([record], 0) if self.ranked else (near, near.index(record))
        return [], 0

    def extent(self, id_):
        near, place = self.around(id_)
        return (place, len(near) - 1 - place) if near else (-1, -1)

    def reach(self, id_, offset, episodes):
        """Returns the record that `read` gives, or None, and whether it is the one asked for."""
        near, place = self.around(id_, episodes)
        if 0 <= place + offset < len(near):
            return near[place + offset], True
        return (near[0 if offset < 0 else -1] if near and episodes == "edge" else None), False

    def edit(self, ids, values, offsets, episodes):
        """Is the buffer's `update`, for `[batch, time]` values and offsets."""
        written = set()
        self.counts["stale_updates"] += sum(not self.around(id_)[0] for id_ in ids)
        for place in np.ndindex(offsets.shape):
            record, is_asked = self.reach(ids[place[0]], offsets[place], episodes)
            if is_asked:
                record.step = record.step._replace(**{k: v[place] for k, v in values.items()})
                written.add(record)
        return len(written)

    def in_scan_order(self):
        if self.ranked:
            return sorted(self.held(), key=lambda record: record.arrival)
        return [record for lane in self.lanes for record in self.readable(lane)]

    def goals(self, id_):
        """Returns the records whose achieved goal a `HindsightReader` may give an item."""
        near, place = self.around(id_)
        choices = {"future": near[place + 1 :], "final": near[-1:], "episode": near}
        return choices[self.reader.strategy] if near[place + 1 :] else []

    def items(self):
        """Returns the records of each drawable item, by its id."""
        lanes = map(self.readable, self.lanes)
        runs = (self._run(lane[i:]) for lane in lanes for i in range(len(lane)))
        return {run[0].id: run for run in runs if run}

    def _run(self, following):
        first, reader = following[0], self.reader
        is_boundary = first.step.step_type == 2
        if isinstance(reader, tfb.StepReader):
            return [first] if reader.include_boundary or not is_boundary else None
        episode = [record for record in following if record.episode == first.episode]
        has_ended = len(episode) < len(following) or episode[-1].step.step_type == 2
        if isinstance(reader, tfb.NStepReader | tfb.HindsightReader):
            n, last = getattr(reader, "n", 1), episode[-1].step
            if has_ended and last.discount == 0 and last.step_type != 2:
                episode.append(episode[-1])  # It needs no next observation, and lends its own.
            is_ready = len(episode) > n or has_ended
            return episode[: n + 1] if is_ready and len(episode) > 1 else None
        if reader.episodes == "cross":
            is_start = first.number % reader.stride == 0 and len(following) >= reader.length
            return following[: reader.length] if is_start else None
        is_start = len(episode) >= reader.length
        if reader.episodes == "pad":
            is_start = (is_start or has_ended) and not is_boundary
        return episode[: reader.length] if is_start and first.age % reader.stride == 0 else None

    def probabilities(self):
        shares = {id_: self._share(run[0]) for id_, run in self.items().items()}
        total = sum(shares.values())
        return {id_: share / total if total else 0.0 for id_, share in shares.items()}

    def _share(self, record):
        if not isinstance(self.sampler, tfb.PrioritizedSampler):
            return 1
        return (record.priority + self.sampler.epsilon) ** self.sampler.alpha

    def weights(self, ids):
        chances = self.probabilities()
        beta = getattr(self.sampler, "beta", 0)
        raw = [(len(chances) * chances[i]) ** -beta if chances.get(i) else 0.0 for i in ids]
        return [weight / max(raw) if weight else 0.0 for weight in raw]

    def expand(self, run, padding):
        """Returns an item's data and mask. No `run` gives a row that is masked whole."""
        steps = [record.step for record in run]
        if isinstance(self.reader, tfb.StepReader):
            return [*steps, padding][0], bool(steps)
        if isinstance(self.reader, tfb.WindowReader):
            return pad(steps, self.reader.length, padding)
        reward, discount = 0.0, float(bool(steps))
        for step in steps[:-1]:
            reward += discount * step.reward
            discount *= self.reader.gamma * step.discount
        first, last = (steps[0], steps[-1]) if steps else (padding, padding)
        extras = {n: getattr(first, n) for n in ("step_type", "policy_info", "next_step_type")}
        count = max(len(steps) - 1, 0)
        transition = (first.observation, first.action, reward, discount, last.observation, count)
        return tfb.NStepTransition(*transition, extras), bool(steps)


def pad(steps, length, padding):
    """Returns `steps` as one `[length, ...]` step, and its mask."""
    padded = [*steps, *[padding] * (length - len(steps))]
    fields = [() if isinstance(f[0], tuple) else np.stack(f) for f in zip(*padded, strict=True)]
    return tfb.Step(*fields), np.arange(length) < len(steps)
