"""Any number of threads gives the same bits: for one tape, for a whole run, and across a resume."""

import concurrent.futures
import dataclasses
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import paceline
from paceline.jit.calls import CallList
from paceline.runtime import threads
from paceline.tape import tasks
from paceline.tape.linking import LinkedTape
from paceline.tape.program import record
from runs import COMMON, RUNS, outcome, prepared

SLOW = pytest.mark.slow


@pytest.fixture
def finely_cut(monkeypatch):
    """Small tapes are shared too, so that cheap cases have many tasks."""
    for name, cycles in {"_LEAST_PIECE": 60, "_LEAST_TASK": 0, "_LEAST_TAPE": 0, "_HANDOVER": 0}.items():
        monkeypatch.setattr(tasks, name, cycles)


def in_the_worst_order(own):
    """Chains the tasks so that each comes as early as its predecessors allow, the last first."""
    order, left = [0], list(range(len(own) - 1, 0, -1))
    while left:
        done = set(order)
        order.append(next(i for i in left if done.issuperset(own[i].predecessors)))
        left.remove(order[-1])
    return [dataclasses.replace(own[i], predecessors=[place - 1][:place]) for place, i in enumerate(order)]


@pytest.fixture
def used(monkeypatch):
    """Collects how many threads each tape is played on."""
    counts, call = set(), LinkedTape.call
    monkeypatch.setattr(LinkedTape, "call", lambda tape, *rest: counts.add(tape.threads) or call(tape, *rest))
    return counts


def assert_same(ours, theirs):
    assert_close(ours, theirs, atol=0, rtol=0)


def linked(function, state, inputs, count):
    with threads.only_on_tapes(count):
        return record(function, state, inputs)


def large_product(count):
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    return linked(lambda inputs: [(x @ x).tanh() @ x], [], [], count)


class Loss(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.network = nn.Sequential(*layers)

    def forward(self, batch):
        y = self.network(batch["x"])
        return y.square().mean(), {"y": y}


NETWORKS = {
    "wide": lambda: ([37], nn.Linear(37, 200), nn.ELU(), nn.Linear(200, 131), nn.ReLU(), nn.Linear(131, 1)),
    "rows": lambda: ([5, 9], nn.Linear(9, 40), nn.LayerNorm(40), nn.GELU(), nn.Dropout(), nn.Softmax(-1)),
    "images": lambda: (
        [3, 12, 10],
        *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 2), nn.BatchNorm2d(16)),
        *(nn.ConvTranspose2d(16, 4, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 11 * 9, 3)),
    ),
    "attention": lambda: ([7, 16], nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)),
}


@pytest.mark.parametrize(
    "name", ["wide", "images", *(pytest.param(x, marks=SLOW) for x in ("rows", "attention"))]
)
def test_updates_give_the_same_bits(name, finely_cut, used, monkeypatch):
    def trained(count):
        torch.manual_seed(0)
        shape, *layers = NETWORKS[name]()
        loss = Loss(*layers)
        update = paceline.Update(loss, torch.optim.Adam(loss.parameters()), backend="native", max_grad_norm=1)
        data, rows = {"x": torch.randn(90, *shape)}, torch.randint(90, (4, 53))
        with threads.only_on_tapes(count):
            return update.over(data, rows), update(data), loss.state_dict()

    expected, cut = trained(1), tasks.cut
    assert_same(trained(5), expected)
    assert max(used) > 1
    # A race may never show, but a missing dependency is sure to in this order.
    monkeypatch.setattr(tasks, "cut", lambda *arguments: in_the_worst_order(cut(*arguments)))
    monkeypatch.setattr(tasks, "useful_threads", lambda _: 2)
    assert_same(trained(2), expected)


def test_branches_are_side_by_side_and_a_chain_is_not_shared():
    x, weights = torch.randn(24, 128), torch.randn(40, 128, 128) / 11

    def chain(weights, y=x):
        for weight in weights:
            y = y @ weight
        return y

    branches = linked(lambda _: [chain(weights[:20]), chain(weights[20:])], [], [], 8)
    assert branches.parts[0].threads == 2
    assert linked(lambda _: [chain(weights)], [], [], 8).parts[0].threads == 1
    assert_close(branches.run([], []), [chain(weights[:20]), chain(weights[20:])], atol=1e-4, rtol=1e-4)


def test_a_small_step_stays_on_one_thread(used):
    small = {"hidden": (64, 64), "batch_size": 32}
    paceline.train("sac", "Pendulum-v1", steps=120, warmup_steps=100, threads=8, **small | COMMON)
    assert used == {1}


def test_a_bad_index_is_refused_before_any_state_changes(finely_cut):
    table, total = torch.randn(50, 64), torch.zeros(50, 64)

    def step(inputs):
        rows = F.embedding(inputs[0], (table @ table.T).tanh() @ table)
        total.add_(1)
        return [rows]

    program = linked(step, [total], [torch.tensor([0])], 4)
    assert program.parts[0].threads > 1
    with pytest.raises(paceline.UsageError, match="out of range for an axis of size 50"):
        program.run([total], [torch.tensor([50])])
    assert not total.any()
    program.run([total], [torch.tensor([49])])
    assert total.eq(1).all()


def test_a_program_follows_the_number_of_threads_and_plays_in_a_list_of_calls():
    program, expected = large_product(1), large_product(1).run([], [])
    with threads.only_on_tapes(3):
        assert program.fits([]) and program.parts[0].threads == 3
    assert CallList(program.bind([], None)).play()
    assert_same(program.live_results, expected)


def test_helpers_flush_subnormal_numbers_if_the_caller_does():
    x = torch.full((2**20,), 1e-30)
    program = linked(lambda _: [(x * 1e-10).view(torch.int32)], [], [], 3)
    assert program.parts[0].threads > 1 and program.run([], [])[0].all()
    if torch.set_flush_denormal(True):
        try:
            assert not any(program.run([], [])[0].any() for _ in range(20))
        finally:
            torch.set_flush_denormal(False)


def test_pythons_threads_may_play_tapes_at_once():
    programs, expected = [large_product(4) for _ in range(3)], large_product(1).run([], [])
    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        results = list(executor.map(lambda own: [own.run([], []) for _ in range(10)], programs))
    assert_same(results, [[expected] * 10] * 3)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="It reads the threads' states in /proc.")
def test_a_forked_child_starts_helpers_of_its_own_which_then_sleep():
    def states():
        others = [x for x in Path("/proc/self/task").iterdir() if x.name != str(os.getpid())]
        return [(x / "stat").read_text().rpartition(")")[2].split()[0] for x in others]

    program = large_product(3)
    [expected] = program.run([], [])
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            is_same = torch.equal(program.run([], [])[0], expected)
            while states() != ["S", "S"]:
                time.sleep(0.01)
            os._exit(0 if is_same else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_an_eager_step_gets_the_threads():
    class Untraceable(Loss):
        def forward(self, batch):
            seen.append((batch["x"].sum().item(), torch.get_num_threads()))
            return super().forward(batch)

    seen, loss = [], Untraceable(nn.Linear(2, 2))
    update = paceline.Update(loss, torch.optim.SGD(loss.parameters()), backend="native")
    with threads.only_on_tapes(3):
        for _ in range(3):
            update({"x": torch.ones(1, 2)})
        assert torch.get_num_threads() == 1
    assert seen[-1] == (2, 3) and not update.compiled


WIDE = COMMON | {"hidden": (256, 256), "batch_size": 256, "eval_episodes": 0}
WHOLE_RUNS = {
    "sac": ("sac", "Pendulum-v1", WIDE | {"steps": 140, "warmup_steps": 100}),
    "ppo": ("ppo", "CartPole-v1", WIDE | {"steps": 2048, "num_envs": 8, "rollout_steps": 64, "epochs": 2}),
}


def weights_after(algorithm, env, settings, count):
    return outcome(paceline.train(algorithm, env, out=str(count), **settings | {"threads": count}).path)


@pytest.mark.parametrize("name", WHOLE_RUNS)
def test_a_run_has_the_same_weights_on_any_number_of_threads(name, used):
    first, *others = (weights_after(*WHOLE_RUNS[name], count) for count in (1, 2, 3, 8))
    assert others == [first] * 3
    assert {1, 2, 3} < used  # With 8, it takes more than 3.


@pytest.mark.parametrize("name", ["sac", pytest.param("ppo", marks=SLOW)])
def test_a_run_may_resume_on_another_number_of_threads(name):
    algorithm, env, settings = WHOLE_RUNS[name]
    settings = settings | {"log_every": 10, "lr_schedule": "constant"}

    def stop(run):
        if run.step >= {"sac": 120, "ppo": 1024}[name]:
            run.stop()

    assert (
        paceline.train(algorithm, env, out="run", threads=3, callback=stop, **settings).steps
        < settings["steps"]
    )
    paceline.resume("run", threads=2, quiet=True)
    assert outcome("run")["weights"] == weights_after(algorithm, env, settings, 1)["weights"]


@SLOW
@pytest.mark.parametrize("name", RUNS)
def test_every_kind_of_run_has_the_same_weights_on_several_threads(name, finely_cut):
    run = prepared(name)
    assert weights_after(*run, 3) == weights_after(*run, 1)
