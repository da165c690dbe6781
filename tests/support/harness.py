"""Gives a `ReplayBuffer` and its model the same calls, and checks that they agree."""

import itertools
import math
import tempfile

from support import model, steps

import numpy as np
import tensorflow as tf

import tf_buffers as tfb


class Harness:
    def __init__(self, mode, capacity, num_envs, writer, reader, sampler, frame_stack=None):
        self.num_envs = num_envs
        self._stack = frame_stack
        self._settings = (capacity, num_envs, writer, reader, sampler, frame_stack)
        shape = [frame_stack.depth] if frame_stack else []
        spec = steps.SPEC._replace(observation=tf.TensorSpec(shape))
        parts = {"writer": writer, "reader": reader, "sampler": sampler, "frame_stack": frame_stack}
        self.buffer = mode.build(
            tfb.ReplayBuffer, spec, capacity, num_envs=num_envs, seed=0, **parts
        )
        self._padding = steps.make(0, 2, discount=0)._replace(
            observation=np.zeros(shape, np.float32), next_step_type=np.int32(0)
        )
        self.is_prioritized = isinstance(sampler, tfb.PrioritizedSampler)
        self._mode = mode
        self._empty = None
        self._reset_model()

    def reset(self):
        """Starts afresh with the same buffer, which saves tracing it again."""
        if self._empty is None:
            self._empty = [variable.numpy() for variable in self.buffer.variables]
        for variable, value in zip(self.buffer.variables, self._empty, strict=True):
            variable.assign(value)
        self._reset_model()

    def _reset_model(self):
        self.model = model.Model(*self._settings)
        self.given_ids = []
        self._serial = itertools.count(1)
        self._frames = [[-1.0] * (self._stack.depth if self._stack else 1)] * self.num_envs
        self._epoch = set()

    def write(self, cells, envs=None, timed=True, masked=True, prioritized=True):
        """Writes `cells[env][time]`, each a `(step_type, reward, discount, mask, priority)`."""
        names = list(range(self.num_envs)) if envs is None else envs
        table = np.array(cells, np.float32).reshape(len(names), len(cells[0]), 5)
        mask = table[..., 3] > 0 if masked else np.ones(table.shape[:2], bool)
        prioritized = prioritized and self.is_prioritized
        priority = table[..., 4] if prioritized else np.full(mask.shape, np.nan)

        data = steps.make(np.zeros(mask.shape), table[..., 0], table[..., 1], table[..., 2])
        data = data._replace(
            observation=np.zeros((*mask.shape, *self._padding.observation.shape), np.float32)
        )
        records = {}
        for time in range(mask.shape[1]):
            rows = np.flatnonzero(mask[:, time])
            for row in rows:
                data.action[row, time] = serial = next(self._serial)
                data.observation[row, time] = self._observe(names[row], serial, table[row, time, 0])
            added = self.model.add(
                [names[row] for row in rows],
                [steps.at(data, (row, time)) for row in rows],
                priority[rows, time].tolist(),
            )
            records.update({(row, time): r for row, r in zip(rows, added, strict=True)})

        pick = (slice(None), slice(None) if timed else 0)
        ids = (self.buffer.extend if timed else self.buffer.add)(
            steps.at(data, pick),
            env=None if envs is None else np.array(envs, np.int32),
            mask=mask[pick] if masked else None,
            priority=priority[pick] if prioritized else None,
        )
        assert ids.shape == mask[pick].shape
        self._check_ids(ids.reshape(mask.shape), records)

    def _observe(self, env, serial, step_type):
        if self._stack is None:
            return serial
        if step_type == 0:
            filler = serial if self._stack.padding == "repeat" else 0
            self._frames[env] = [filler] * self._stack.depth
        self._frames[env] = [*self._frames[env][1:], serial]
        return self._frames[env]

    def _check_ids(self, ids, records):
        held = self.model.held()
        for place in np.ndindex(ids.shape):
            record = records.get(place)
            if record in held:
                assert ids[place] >= 0 and ids[place] not in self.given_ids
                record.id = int(ids[place])
                self.given_ids.append(record.id)
            else:
                assert ids[place] == -1
                if record and self.model.ranked and not math.isnan(record.step.reward):
                    self.model.counts["rejected"] += 1

    def update(self, ids, priorities):
        priorities = np.array(priorities, np.float32)
        self.buffer.update_priorities(np.array(ids, np.int64), priorities)
        self.model.update(ids, priorities.tolist())

    def clear(self):
        assert self.buffer.clear() == len(self.model.held())
        self.model.clear()

    def save_and_restore(self):
        """Goes through a save, with other content in the buffer in between."""
        buffer = self.buffer.wrapped
        with tempfile.TemporaryDirectory() as directory:
            buffer.save(directory)
            shape = (self.num_envs, 5)
            other = steps.make(np.full(shape, 99), [1, 2, 1, 1, 1])
            buffer.extend(
                other._replace(observation=np.zeros(shape + self._padding.observation.shape))
            )
            buffer.restore(directory)

    def sample(self, batch_size):
        chances = self.model.probabilities()
        if not any(chances.values()):
            self._sample_nothing(batch_size)
            return
        sample = self.buffer.sample(batch_size)
        ids = sample.info.ids.tolist()
        drawn = ids
        if isinstance(self.model.sampler, tfb.EpochSampler):
            self._epoch = self._epoch & chances.keys() or set(chances)
            drawn = ids[: len(self._epoch)]
            assert len(set(drawn)) == len(drawn) and set(drawn) <= self._epoch
            assert set(ids[len(drawn) :]) <= {-1}
            self._epoch -= set(drawn)
        assert all(chances.get(id_) for id_ in drawn)
        self._check_sample(sample, ids)

    def _sample_nothing(self, batch_size):
        if self._mode.name != "xla":
            with np.testing.assert_raises_regex(tf.errors.InvalidArgumentError, "nothing to draw"):
                self.buffer.sample(batch_size)
            return
        self._check_sample(self.buffer.sample(batch_size), [-1] * batch_size)
        self.model.counts["empty_samples"] += 1

    def check(self, width=64):
        """Checks the counts, and `gather` of the latest ids, held or not, and of unused ones."""
        items = self.model.items()
        expected = {**self.model.counts, "size": len(self.model.held()), "drawable": len(items)}
        stats = self.buffer.stats()
        assert stats == {name: expected.get(name, 0) for name in stats}, (stats, expected)
        latest = max(self.given_ids, default=0)
        ids = [*items, -1, -5, latest + 1, latest + 2**40, *self.given_ids[::-1], *[-1] * width]
        self._check_sample(self.buffer.gather(np.array(ids[:width], np.int64)), ids[:width])

    def check_gather_all(self):
        lanes = [self.model.readable(lane) for lane in self.model.lanes]
        data, info = self.buffer.gather_all()
        longest = max(map(len, lanes))
        assert info.mask.shape == (len(lanes), longest)
        assert info.ids.tolist() == [lane[0].id if lane else -1 for lane in lanes]
        for row, lane in enumerate(lanes if longest else []):
            expected = model.pad([record.step for record in lane], longest, self._padding)
            _assert_close(steps.at((data, info.mask), row), expected)

    def _check_sample(self, sample, ids):
        items, chances = self.model.items(), self.model.probabilities()
        assert sample.info.ids.tolist() == [id_ if id_ in items else -1 for id_ in ids]
        _assert_close(sample.info.probabilities, np.array([chances.get(id_, 0) for id_ in ids]))
        _assert_close(sample.info.weights, np.array(self.model.weights(ids)))
        rows = [self.model.expand(items.get(id_, []), self._padding) for id_ in ids]
        _assert_close(
            (sample.data, sample.info.mask), tf.nest.map_structure(lambda *x: np.stack(x), *rows)
        )


def _assert_close(actual, expected):
    def compare(a, b):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=1e-5)

    tf.nest.map_structure(compare, actual, expected)
