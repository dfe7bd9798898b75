"""Against torch's own distributions."""

import pytest
import torch
from torch import distributions as reference
from torch.testing import assert_close

from paceline.nn import Categorical, Gaussian, MultiCategorical, SquashedGaussian


def test_categorical():
    logits = torch.randn(6, 4)
    ours, theirs = Categorical(logits), reference.Categorical(logits=logits)
    choice = theirs.sample()
    assert_close(
        (ours.log_prob(choice), ours.entropy(), ours.mode),
        (theirs.log_prob(choice), theirs.entropy(), theirs.mode),
    )
    draws = Categorical(torch.tensor([0.1, 0.6, 0.3]).log().expand(20_000, 3)).sample()
    assert (draws.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.01)


def test_a_masked_choice_is_never_made_and_gradients_stay_finite():
    logits = torch.tensor([0.0, 100, 0], requires_grad=True)
    masked = Categorical(logits.expand(1000, 3), torch.tensor([True, False, True]))
    assert masked.sample().unique().tolist() == [0, 2]
    assert masked.entropy()[0].item() == pytest.approx(0.693147)
    masked.entropy().sum().backward()
    assert logits.grad.isfinite().all()


def test_multi_categorical_sums_its_parts():
    logits = torch.randn(6, 5)
    ours, parts = (
        MultiCategorical(logits, [2, 3]),
        [reference.Categorical(logits=x) for x in logits.split([2, 3], -1)],
    )
    choices = ours.sample()
    assert_close(ours.log_prob(choices), parts[0].log_prob(choices[:, 0]) + parts[1].log_prob(choices[:, 1]))
    assert_close(ours.entropy(), parts[0].entropy() + parts[1].entropy())
    assert ours.masked(torch.tensor([0, 1, 0, 0, 1]).bool()).sample().tolist() == [[1, 2]] * 6


def test_gaussian():
    mean, log_std, value = torch.randn(6, 2), torch.randn(2), torch.randn(6, 2)
    ours, theirs = Gaussian(mean, log_std), reference.Independent(reference.Normal(mean, log_std.exp()), 1)
    assert_close((ours.log_prob(value), ours.entropy()), (theirs.log_prob(value), theirs.entropy()))
    draws = Gaussian(torch.full((20_000, 1), 3.0), torch.tensor([2.0]).log()).sample()
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((3, 2), abs=0.05)


def test_squashed_gaussian():
    mean, log_std = torch.randn(6, 2, dtype=torch.float64), torch.randn(6, 2, dtype=torch.float64) - 1
    ours = SquashedGaussian(mean, log_std)
    theirs = reference.TransformedDistribution(
        reference.Normal(mean, log_std.exp()), reference.TanhTransform()
    )
    value, log_prob = ours.rsample_with_log_prob()
    assert_close(log_prob, theirs.log_prob(value).sum(-1))
    assert_close(ours.log_prob(value), log_prob)
    saturated = SquashedGaussian(torch.full((1, 1), 50.0), torch.zeros(1, 1))
    assert saturated.rsample_with_log_prob()[1].isfinite() and saturated.log_prob(torch.ones(1, 1)).isfinite()
