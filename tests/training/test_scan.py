"""`scan` inside a traced `Update`, against the plain loop."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import paceline
from paceline.training.scan import scan


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.cell = nn.Linear(2, 3), nn.GRUCell(3, 4)

    def forward(self, batch):
        inputs = self.before(batch["x"])
        states = scan(lambda state, row: self.cell(row, state), self.cell, inputs.new_ones(5, 4), inputs)
        return (states - batch["y"]).square().mean(), {}


def trained(length, **options):
    torch.manual_seed(0)
    loss, batch = Unrolled(), {"x": torch.randn(length, 5, 2), "y": torch.randn(length, 5, 4)}
    update = paceline.Update(loss, torch.optim.SGD(loss.parameters(), 1.0), **options)
    return update, ([update(batch)["loss"] for _ in range(3)], loss.state_dict())


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_it_trains_as_the_plain_loop_does(backend):
    assert_close(trained(7, compile=True, backend=backend)[1], trained(7)[1], atol=1e-5, rtol=1e-4)


def test_the_graphs_do_not_grow_with_the_sequence(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        "paceline.training.graph.compiler",
        lambda *_: lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph,
    )
    trained(3, compile=True), trained(300, compile=True)
    assert len(sizes) == 6 and sizes[:3] == sizes[3:]  # the update, a step forwards, and a step backwards


def test_an_unknown_backend_is_named():
    with pytest.raises(paceline.UsageError, match="Did you mean inductor"):
        trained(2, compile=True, backend="inducter")
