"""The estimators against literal numbers and against their definitions, on every path."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import paceline
from paceline.returns import estimators, scan

F, T = False, True
REWARD = torch.tensor([1.0, 2, 3, 4, 5])
VALUE = torch.tensor([2.0, 4, 6, 8, 10])
NEXT_VALUE = torch.tensor([4.0, 20, 8, 30, 12])
TERMINATED = torch.tensor([F, F, F, T, F])
TRUNCATED = torch.tensor([F, T, F, F, F])
FLAGS = TERMINATED, TRUNCATED


@pytest.fixture(params=["kernel", "parallel scan"])
def path(request, monkeypatch):
    if request.param == "parallel scan":
        for module in (estimators, scan):
            monkeypatch.setattr(module, "host_matrices", lambda *_: None)


def test_literal_numbers(path):
    assert paceline.td0(REWARD, NEXT_VALUE, TERMINATED, 0.5).tolist() == [3, 12, 7, 4, 11]
    assert paceline.td1(REWARD, NEXT_VALUE, *FLAGS, 0.5).tolist() == [7, 12, 5, 4, 11]
    assert paceline.td_lambda(REWARD, NEXT_VALUE, *FLAGS, 0.5, 0.5).tolist() == [5, 12, 6, 4, 11]
    assert paceline.discounted_returns(REWARD, *FLAGS, 0.5).tolist() == [2, 2, 5, 4, 5]
    advantage, target = paceline.gae(REWARD, VALUE, NEXT_VALUE, *FLAGS, gamma=0.5, lam=0.5)
    assert (advantage.tolist(), target.tolist()) == ([3, 8, 0, -4, 1], [5, 12, 6, 4, 11])
    log_ratio = torch.tensor([0.5, 0.5, 4, 0.25, 1]).log()
    advantage, target = paceline.vtrace(REWARD, VALUE, NEXT_VALUE, *FLAGS, log_ratio, gamma=0.5)
    assert advantage.tolist() == pytest.approx([1.5, 4, 0.5, -1, 1])
    assert target.tolist() == pytest.approx([3.5, 8, 6.5, 7, 11])


def test_n_step_literal_numbers(path):
    ones, never = torch.ones(5), torch.zeros(5, dtype=torch.bool)
    target = paceline.n_step(ones, 8 * ones, torch.tensor([F, F, F, F, T]), never, n=3, gamma=0.5)
    assert target.tolist() == [2.75, 2.75, 1.75, 1.5, 1]


@pytest.mark.parametrize(("terminated", "truncated", "expected"), [(F, T, 5.5), (T, F, 1), (T, T, 1)])
def test_only_termination_stops_the_bootstrap(path, terminated, truncated, expected):
    reward, five = torch.ones(4), torch.full((4,), 5.0)
    flags = torch.tensor([F, F, terminated, F]), torch.tensor([F, F, truncated, F])
    targets = [
        paceline.td0(reward, five, flags[0], 0.9),
        paceline.td1(reward, five, *flags, 0.9),
        paceline.td_lambda(reward, five, *flags, 0.9),
        paceline.n_step(reward, five, *flags, 3, 0.9),
        paceline.gae(reward, five, five, *flags, 0.9)[1],
        paceline.vtrace(reward, five, five, *flags, torch.zeros(4), 0.9)[1],
    ]
    assert [target[2].item() for target in targets] == pytest.approx([expected] * 6)


def by_definition(reward, value, next_value, terminated, truncated, gamma, lam, n, ratio):
    """For one env, as forward sums: GAE, the n-step target and the V-trace target."""
    results = []
    for start in range(len(reward)):
        advantage, n_step, corrected, discount, trace = 0, 0, value[start], 1, 1
        for t in range(start, len(reward)):
            bootstrap = 0 if terminated[t] else gamma[t] * next_value[t]
            last = terminated[t] or truncated[t] or t == len(reward) - 1
            error = reward[t] + bootstrap - value[t]
            advantage += discount * lam ** (t - start) * error
            corrected += discount * trace * min(ratio[t], 1.5) * error
            if t - start < n:
                n_step += discount * (reward[t] + (bootstrap if last or t - start == n - 1 else 0))
            if last:
                break
            discount, trace = discount * gamma[t], trace * lam * min(ratio[t], 0.9)
        results.append((advantage, n_step, corrected))
    return results


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    steps=st.integers(1, 20),
    rest=st.sampled_from([(), (1,), (3,), (2, 2), (40,)]),
    per_step=st.booleans(),
    lam=st.sampled_from([0, 0.7, 1.0]),
    n=st.integers(1, 25),
    seed=st.integers(0, 999),
)
def test_any_shape_equals_the_definitions(path, steps, rest, per_step, lam, n, seed):
    torch.manual_seed(seed)
    shape = (steps, *rest)
    reward, value, next_value, log_ratio = torch.randn(*shape, 4, dtype=torch.float64).unbind(-1)
    flags = (torch.rand(2, *shape) < 0.15).unbind()
    gammas = (
        torch.rand(shape, dtype=torch.float64) if per_step else torch.full(shape, 0.9, dtype=torch.float64)
    )
    gamma = gammas if per_step else 0.9
    columns = [
        x.reshape(steps, -1).T.tolist() for x in (reward, value, next_value, *flags, gammas, log_ratio.exp())
    ]
    expected = [by_definition(*env[:6], lam, n, env[6]) for env in zip(*columns, strict=True)]
    advantage, n_step, corrected = (
        torch.tensor(expected, dtype=torch.float64).permute(2, 1, 0).reshape(3, *shape)
    )

    close = torch.testing.assert_close
    close(paceline.gae(reward, value, next_value, *flags, gamma, lam), (advantage, advantage + value))
    close(paceline.n_step(reward, next_value, *flags, n, gamma), n_step)
    close(paceline.vtrace(reward, value, next_value, *flags, log_ratio, gamma, lam, 1.5, 0.9)[1], corrected)
    chained = torch.cat([value[:1], next_value[:-1]])  # then the lambda return is GAE's target
    close(
        paceline.td_lambda(reward, next_value, *flags, gamma, lam),
        paceline.gae(reward, chained, next_value, *flags, gamma, lam)[1],
    )


def test_nothing_crosses_an_episodes_end_not_even_nan(path):
    poisoned = torch.tensor([4, 20, torch.nan, torch.nan, torch.nan])
    advantage = paceline.gae(REWARD, VALUE, poisoned, *FLAGS, 0.5, 0.5)[0]
    assert advantage[[0, 1, 3]].tolist() == [3, 8, -4]
    assert paceline.td_lambda(REWARD, poisoned, *FLAGS, 0.5, 0.5)[[0, 1, 3]].tolist() == [5, 12, 4]


def test_gradients_are_right(path):
    inputs = [x.requires_grad_() for x in (torch.rand(5, 7, 2, dtype=torch.float64) * 0.8 + 0.1).unbind()]
    flags = (torch.rand(2, 7, 2) < 0.2).unbind()

    def everything(reward, value, next_value, gamma, log_ratio):
        return (
            *paceline.gae(reward, value, next_value, *flags, gamma),
            *paceline.vtrace(reward, value, next_value, *flags, log_ratio - 0.5, gamma),
            paceline.td_lambda(reward, next_value, *flags, gamma),
            paceline.n_step(reward, next_value, *flags, 3, gamma),
        )

    assert torch.autograd.gradcheck(everything, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(everything, inputs, fast_mode=True)


def test_what_is_kept_for_the_gradient_is_linear_in_time(path):
    def kept(steps):
        sizes, never = [], torch.zeros(steps, dtype=torch.bool)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            paceline.td_lambda(torch.ones(steps), torch.ones(steps, requires_grad=True), never, never)
        return sum(sizes)

    assert kept(4096) <= 64 * kept(64) * 1.05


def test_off_the_cpu_nothing_is_read_back_and_the_depth_is_logarithmic():
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **(kwargs or {}))

    numbers, flags = (
        torch.empty(4096, 3, device="meta"),
        torch.empty(4096, 3, dtype=torch.bool, device="meta"),
    )
    with Counting() as counting:
        advantage, _ = paceline.gae(numbers, numbers, numbers, flags, flags)
    assert advantage.is_meta and advantage.shape == (4096, 3) and counting.calls < 300


@pytest.mark.gpu
def test_on_a_gpu():
    inputs = (x.cuda() for x in (REWARD, VALUE, NEXT_VALUE, *FLAGS))
    assert paceline.gae(*inputs, 0.5, 0.5)[0].tolist() == [3, 8, 0, -4, 1]


def test_other_dtypes_and_transforms():
    expected = [3, 8, 0, -4, 1]
    assert (
        paceline.gae(REWARD.long(), VALUE, NEXT_VALUE.double(), *(x.float() for x in FLAGS), 0.5, 0.5)[
            0
        ].tolist()
        == expected
    )
    assert (
        paceline.gae(*(x.numpy() for x in (REWARD, VALUE, NEXT_VALUE, *FLAGS)), 0.5, 0.5)[0].tolist()
        == expected
    )
    assert (
        paceline.gae(*(x.bfloat16() for x in (REWARD, VALUE, NEXT_VALUE)), *FLAGS, 0.5, 0.5)[0].tolist()
        == expected
    )
    mapped = torch.func.vmap(lambda reward: paceline.gae(reward, VALUE, NEXT_VALUE, *FLAGS, 0.5, 0.5)[0])
    assert mapped(REWARD.expand(2, 5)).tolist() == [expected] * 2
    square = torch.ones(2, 2)
    assert paceline.td0(square, square, square < 0, torch.tensor([0.5, 0.25])).tolist() == [
        [1.5] * 2,
        [1.25] * 2,
    ]


def test_bad_input():
    with pytest.raises(paceline.UsageError, match=r"value has shape \[5, 1\], but reward has \[5\]"):
        paceline.gae(REWARD, VALUE[:, None], NEXT_VALUE, *FLAGS)
    with pytest.raises(paceline.UsageError, match="gamma must be between 0 and 1"):
        paceline.td0(REWARD, NEXT_VALUE, TERMINATED, 99.0)
    with pytest.raises(paceline.UsageError, match="gamma has shape"):
        paceline.td0(REWARD, NEXT_VALUE, TERMINATED, torch.ones(4))
    with pytest.raises(paceline.UsageError, match="T >= 1"):
        paceline.td0(REWARD[:0], NEXT_VALUE[:0], TERMINATED[:0])
