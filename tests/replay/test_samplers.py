import pytest
import torch

import paceline


def filled(count, capacity=None, sampler=None, **options):
    buffer = paceline.ReplayBuffer(capacity or count, sampler=sampler, **options)
    buffer.extend({"n": torch.arange(count)})
    return buffer


def frequencies(buffer, draws=100_000):
    return (buffer.sample(draws)["n"].bincount() / draws).tolist()


def test_uniform_draws_follow_the_seed():
    assert frequencies(filled(4)) == pytest.approx([0.25] * 4, abs=0.006)
    one, again, other = (filled(100, seed=seed).sample(20)["n"].tolist() for seed in (0, 0, 1))
    assert one == again != other


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_iterating_gives_epochs(prefetch, drop_last, sizes):
    buffer = filled(
        10, sampler=paceline.WithoutReplacementSampler(drop_last), batch_size=4, prefetch=prefetch
    )
    buffer.sample()
    next(iter(buffer))
    epochs = [[batch["n"].tolist() for batch in buffer] for _ in range(2)]
    for epoch in epochs:
        assert list(map(len, epoch)) == sizes and len({n for batch in epoch for n in batch}) == sum(sizes)
    assert epochs[0] != epochs[1]


def test_rows_that_arrive_join_the_epoch_and_sample_runs_on_into_the_next():
    buffer = filled(6, sampler=paceline.WithoutReplacementSampler())
    drawn = buffer.sample(4)["n"].tolist()
    buffer.extend({"n": torch.tensor([6, 7])})
    rest = sorted({2, 3, 4, 5, 6, 7} - set(drawn))
    batch = buffer.sample(len(rest) + 6)["n"].tolist()
    assert sorted(batch[: len(rest)]) == rest and sorted(batch[len(rest) :]) == [2, 3, 4, 5, 6, 7]


def test_a_late_priority_does_not_land_on_the_row_that_took_the_slot():
    buffer = filled(4, sampler=paceline.PrioritizedSampler(alpha=1))
    oldest = buffer.indices()[:1]
    buffer.extend({"n": torch.tensor([4])})
    buffer.update_priority(oldest, torch.tensor([100.0]))
    assert frequencies(buffer) == pytest.approx([0, 0.25, 0.25, 0.25, 0.25], abs=0.006)


def test_a_new_row_gets_the_highest_priority_with_alpha_applied_once():
    buffer = filled(2, 10, paceline.PrioritizedSampler(alpha=0.5, epsilon=0))
    buffer.update_priority([0, 1], [1, 16])
    buffer.extend({"n": torch.tensor([2])})
    assert frequencies(buffer) == pytest.approx([1 / 9, 4 / 9, 4 / 9], abs=0.006)


def test_a_deep_tree_draws_in_proportion_and_never_a_zero():
    buffer = filled(1000, 5000, paceline.PrioritizedSampler(alpha=1, epsilon=0))
    buffer.update_priority(buffer.indices(), torch.arange(1000) % 4)
    counts = (buffer.sample(100_000)["n"] % 4).bincount() / 100_000
    assert counts[0] == 0 and counts.tolist() == pytest.approx([0, 1 / 6, 2 / 6, 3 / 6], abs=0.006)
    buffer.update_priority(buffer.indices(), 0)
    with pytest.raises(paceline.UsageError, match="Every priority is 0"):
        buffer.sample(1)


def test_weights_correct_the_bias_as_beta_is_annealed():
    buffer = filled(2, sampler=paceline.PrioritizedSampler(alpha=1, beta=0.5, epsilon=0, anneal_over=2))
    buffer.update_priority([0, 1], torch.tensor([[1.0], [16]], requires_grad=True))
    for expected in (1 / 4, 1 / 8, 1 / 16, 1 / 16):
        batch = buffer.sample(200)
        assert batch["weight"].tolist() == pytest.approx(torch.where(batch["n"] == 1, expected, 1.0).tolist())


@pytest.mark.parametrize(
    ("index", "priority", "message"),
    [
        ([0, 1], [5, float("nan")], "not nan"),
        ([0, 1], [5, -1], "not -1"),
        ([0, 1], [5, float("inf")], "not inf"),
        ([0, 1], [5, 5, 5], "priority has shape"),
        ([0, 2], [5, 5], "must come from this buffer"),
        ([0.0], [5], "whole numbers"),
    ],
)
def test_bad_priorities_change_nothing(index, priority, message):
    buffer = filled(2, sampler=paceline.PrioritizedSampler())
    with pytest.raises(paceline.UsageError, match=message):
        buffer.update_priority(index, priority)
    assert buffer.sample(50)["weight"].eq(1).all()


def test_priorities_need_the_sampler():
    with pytest.raises(paceline.UsageError, match="has no priorities"):
        filled(2).update_priority([0], [1])
