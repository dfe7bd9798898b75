"""Every storage with every sampler, against a naive model made of lists, through ring wraps."""

import dataclasses
import itertools

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch

import paceline

STORAGES = [
    paceline.TensorStorage(),
    paceline.MemmapStorage(),
    paceline.SharedStorage(),
    paceline.ListStorage(),
]
ROW_SAMPLERS = [
    paceline.UniformSampler(),
    paceline.WithoutReplacementSampler(),
    paceline.PrioritizedSampler(alpha=1, beta=1, epsilon=0),
]
SLICE_SAMPLERS = [
    paceline.SliceSampler(3, across, starts)
    for across, starts in itertools.product((False, True), ROW_SAMPLERS)
]
GAMMA = 0.5


def name(value):
    starts = f"-{value.across_episodes}-{name(value.starts)}" if hasattr(value, "starts") else ""
    return type(value).__name__ + starts


@dataclasses.dataclass
class Step:
    number: int  # also its action
    env: int
    obs: tuple
    next_obs: tuple
    first: bool
    terminated: bool
    truncated: bool
    follows: bool = False
    needs: tuple = ()  # the positions of the rows that hold its frames
    priority: float = 1.0


class Model:
    """Counts rows as the manual says, and otherwise keeps whole transitions in a list."""

    def __init__(self, capacity, frames):
        self.capacity, self.frames, self.written, self.steps, self.open, self.highest = (
            capacity,
            frames,
            0,
            [],
            {},
            0,
        )

    def take(self, count):
        self.written += count
        return tuple(range(self.written - count, self.written))

    def alive(self, positions):
        return min(positions) >= self.written - self.capacity

    def add(self, step):
        obs, positions = self.open.pop(step.env, (None, ()))
        step.follows = not step.first and obs == step.obs and self.alive(positions)
        step.needs = positions if step.follows else self.take(self.frames)
        successor = step.needs[1:] + self.take(1)
        if not (step.terminated or step.truncated):
            self.open[step.env] = step.next_obs, successor
        step.priority = self.highest or 1.0
        self.steps = [old for old in [*self.steps, step] if self.alive(old.needs)]

    def run_from(self, step, length, across):
        later = [other for other in self.steps if other.env == step.env and other.number > step.number]
        return [step, *(later if across else itertools.takewhile(lambda other: other.follows, later))][
            :length
        ]


class Source:
    """Three envs whose rollouts come out of step, with filler rows and with rollouts that get lost."""

    def __init__(self, random, frames):
        self.random, self.frames, self.numbers, self.stacks = random, frames, itertools.count(), {}

    def step(self, env):
        first = env not in self.stacks
        obs = self.stacks.pop(env, None) or tuple(next(self.numbers) for _ in range(self.frames))
        step = Step(
            next(self.numbers),
            env,
            obs,
            (*obs[1:], next(self.numbers)),
            first,
            *(self.random.random(2) < 0.12),
        )
        if not (step.terminated or step.truncated):
            self.stacks[env] = step.next_obs
        return step

    def rollout(self):
        envs = self.random.permutation(3)[: self.random.integers(1, 4)]
        valid = self.random.random((self.random.integers(1, 8), len(envs))) < 0.9
        filler = Step(-1, 0, (-1,) * self.frames, (-1,) * self.frames, False, False, False)
        grid = [
            [self.step(int(env)) if real else filler for env, real in zip(envs, row, strict=True)]
            for row in valid
        ]

        def column(key):
            return torch.tensor([[np.array(getattr(step, key)).tolist() for step in row] for row in grid])

        def observation(key):
            text = np.array([[f"at {getattr(step, key)[-1]}" for step in row] for row in grid], object)
            return {"frames": column(key), "text": text}

        rollout = {key: column(key) for key in ("first", "terminated", "truncated")}
        rollout |= {
            "obs": observation("obs"),
            "next_obs": observation("next_obs"),
            "valid": torch.tensor(valid),
        }
        rollout |= {"action": column("number"), "reward": column("number").float(), "env_id": column("env")}
        return rollout, [step for row in grid for step in row if step is not filler]


def assert_rows_are_right(batch, model, n_step):
    by_number = {step.number: step for step in model.steps}
    for where in np.ndindex(batch["index"].shape):
        step = by_number[batch["action"][where].item()]
        run = model.run_from(step, n_step, across=False)
        assert tuple(batch["obs"]["frames"][where].tolist()) == step.obs
        assert tuple(batch["next_obs"]["frames"][where].tolist()) == run[-1].next_obs
        assert (batch["obs"]["text"][where], batch["next_obs"]["text"][where]) == (
            f"at {step.obs[-1]}",
            f"at {run[-1].next_obs[-1]}",
        )
        assert batch["reward"][where] == sum(GAMMA**k * later.number for k, later in enumerate(run))
        assert batch["discount"][where] == (0 if run[-1].terminated else GAMMA ** len(run))
        assert (batch["terminated"][where], batch["truncated"][where]) == (
            run[-1].terminated,
            run[-1].truncated,
        )
        assert batch["env_id"][where] == step.env


@pytest.mark.parametrize("storage", STORAGES, ids=name)
@pytest.mark.parametrize("sampler", ROW_SAMPLERS + SLICE_SAMPLERS, ids=name)
@hypothesis.settings(max_examples=4)
@hypothesis.given(st.integers(0, 10**6), st.integers(6, 40), st.sampled_from([1, 3]), st.integers(1, 4))
def test_rollouts(storage, sampler, seed, capacity, frames, n_step):
    random = np.random.default_rng(seed)
    buffer = paceline.ReplayBuffer(capacity, storage, sampler, n_step, GAMMA, frame_stack=frames)
    model, source = Model(capacity, frames), Source(random, frames)
    length, across = getattr(sampler, "length", 1), getattr(sampler, "across_episodes", False)
    starts = getattr(sampler, "starts", sampler)
    for _ in range(12):
        rollout, steps = source.rollout()
        if random.random() < 0.1:
            continue
        buffer.add_rollout(rollout)
        for step in steps:
            model.add(step)
        assert len(buffer) == len(model.steps)
        if model.steps:
            everything = buffer.get(buffer.indices())
            assert sorted(everything["action"].tolist()) == [step.number for step in model.steps]
            assert_rows_are_right(everything, model, n_step)

        runs = {s.number: run for s in model.steps if len(run := model.run_from(s, length, across)) == length}
        if not runs:
            with pytest.raises(paceline.UsageError, match=r"is empty|no slice fits"):
                buffer.sample(1)
            continue
        if starts == ROW_SAMPLERS[1]:
            epoch = torch.cat([batch["action"].reshape(length, -1)[0] for batch in buffer.batches(4)])
            assert sorted(epoch.tolist()) == list(runs)
        batch = buffer.sample(5)
        assert_rows_are_right(batch, model, n_step)
        for column, numbers in enumerate(batch["action"].reshape(length, -1).T.tolist()):
            run = runs[numbers[0]]
            assert numbers == [step.number for step in run]
            assert batch["first"].reshape(length, -1)[1:, column].tolist() == [not s.follows for s in run[1:]]
        if starts == ROW_SAMPLERS[2]:
            means = {number: np.mean([step.priority for step in run]) for number, run in runs.items()}
            expected = [
                min(means.values()) / means[n] for n in batch["action"].reshape(length, -1)[0].tolist()
            ]
            assert batch["weight"].reshape(length, -1)[-1].tolist() == pytest.approx(expected)
            buffer.update_priority(batch["index"], 1 + batch["action"] % 7)
            for step in (step for step in model.steps if step.number in batch["action"]):
                step.priority = 1 + step.number % 7
                model.highest = max(model.highest, step.priority)
        if model.written > capacity and starts == ROW_SAMPLERS[0]:
            assert set(buffer.sample(1000)["action"].reshape(length, -1)[0].tolist()) == set(runs)


@pytest.mark.parametrize("storage", STORAGES, ids=name)
@pytest.mark.parametrize("sampler", ROW_SAMPLERS, ids=name)
@hypothesis.settings(max_examples=15)
@hypothesis.given(st.integers(1, 70), st.lists(st.tuples(st.integers(0, 80), st.booleans()), max_size=8))
def test_independent_rows(storage, sampler, capacity, writes):
    buffer, model, total = paceline.ReplayBuffer(capacity, storage, sampler), [], 0
    for count, one_by_one in writes:
        numbers = list(range(total, total + count))
        rows = [{"n": n, "deep": {"big": torch.full((1100,), n), "text": str(n)}} for n in numbers]
        block = {
            "n": torch.tensor(numbers),
            "deep": {"big": torch.tensor(numbers)[:, None].expand(-1, 1100), "text": list(map(str, numbers))},
        }
        assert buffer.extend(rows if one_by_one else block).tolist() == numbers
        model, total = (model + numbers)[-capacity:], total + count
        assert len(buffer) == len(model) and buffer.indices().tolist() == model
        if model:
            assert set(buffer.sample(20 * capacity)["n"].tolist()) == set(model)
            batch = buffer.sample(7)
            assert batch["index"].tolist() == batch["n"].tolist() == batch["deep"]["big"][:, -1].tolist()
            assert batch["deep"]["text"].tolist() == list(map(str, batch["n"].tolist()))
