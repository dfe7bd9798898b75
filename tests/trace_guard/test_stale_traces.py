"""Whatever a loss, an optimiser or a hook does in Python, every backend gives eager PyTorch's result."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import math
import os
import random
import sys
import time
import types
from math import exp

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import paceline

STEPS, CHANGE_AT = 8, 4
# torch.compile's "eager" backend takes the same trace as Inductor, and runs it without compiling.
BACKENDS = {
    "native": {"backend": "native"},
    "torch": {"compile": True, "backend": "eager"},
    "captured": {"cuda_graph": True},
}
COEFFICIENT, CALLS = 1.0, 0


@pytest.fixture(autouse=True)
def without_torchs_logs(caplog):
    caplog.handler.addFilter(ours := lambda record: not record.name.startswith("torch"))
    yield
    caplog.handler.removeFilter(ours)


@pytest.fixture(params=["native", *(pytest.param(x, marks=pytest.mark.slow) for x in ("torch", "captured"))])
def backend(request):
    if request.param == "captured":
        request.getfixturevalue("pretend_cuda_graphs")
    return BACKENDS[request.param]


class Base(nn.Module):
    """A regression, and a second term with the weight that `function` gives."""

    def __init__(self, function=lambda self, batch: 1.0, **attributes):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, batch, **options):
        y = self.network(batch["x"])
        error = (y - batch["y"]).square().mean()
        return error + self.function(self, batch, **options) * y.abs().mean(), {"error": error}


def new_batch():
    return {"x": torch.randn(12, 3), "y": torch.randn(12, 2)}


def trained(make, change=None, options=(), optimizer=torch.optim.SGD, steps=STEPS, **of_update):
    """Returns the outcome, and the update. Before each step, `change` gets the update, step and batch."""
    global COEFFICIENT, CALLS
    COEFFICIENT, CALLS = 1.0, 0
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    loss = make()
    weights = loss.network.parameters()
    update, metrics = paceline.Update(loss, optimizer(weights, 0.05), **dict(options), **of_update), []
    for step in range(steps):
        batch = new_batch()
        keywords = change and change(update, step, batch)
        metrics.append(update(batch, **keywords if isinstance(keywords, dict) else {}))
    return (metrics, loss.state_dict(), torch.get_rng_state()), update


def assert_as_eager(backend, *arguments, **keywords):
    """Returns the update on that backend, and the eager one."""
    (ours, update), (theirs, eager) = (trained(*arguments, options=x, **keywords) for x in (backend, {}))
    assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    return update, eager


def once(change):
    return lambda update, step, batch: change(update.loss) if step == CHANGE_AT else None


def set_global(name, value):
    globals()[name] = value


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: float = 1.0


class Scaler:
    def __init__(self):
        self.factor = 1.0

    def __mul__(self, other):
        return other * self.factor


def with_class_default():
    return type("Limited", (Base,), {"limit": None})(lambda self, batch: self.limit or 1.0)


def with_closure():
    weight = 1.0

    def set_weight(value):
        nonlocal weight
        weight = value

    return Base(lambda self, batch: weight, set_weight=set_weight)


def with_module():
    module = sys.modules["users_config"] = types.ModuleType("users_config")
    module.WEIGHT = 1.0

    def imports(self, batch):
        from users_config import WEIGHT

        return WEIGHT

    return Base(imports)


def with_module_behind_a_call():
    module = types.ModuleType("users_config")
    module.WEIGHT = 1.0
    return Base(lambda self, batch: self.config().WEIGHT, config=lambda: module)


def matches_a_class(self, batch):
    match self.config:
        case Slotted(weight):
            return weight


def updates_statistics(self, batch):
    return F.batch_norm(batch["y"], self.mean, self.variance, training=True).mean() + self.mean[0].clone()


def with_cached_config():
    config = functools.lru_cache(4)(lambda: types.SimpleNamespace(weight=1.0))
    config()
    return Base(lambda self, batch: config().weight, config=config)


def with_reference(self, batch):
    return 1.0 if self.reference is None else self.reference(batch["x"]).mean()


def made(function, **attributes):
    return lambda: Base(function, **copy.deepcopy(attributes))


CHANGED_OUTSIDE = {
    "dict": (made(lambda s, b: s.coefs["aux"], coefs={"aux": 1.0}), lambda x: x.coefs.update(aux=0.0)),
    "new key": (made(lambda s, b: s.coefs.get("aux", 1), coefs={}), lambda x: x.coefs.update(aux=0.0)),
    "global": (made(lambda s, b: COEFFICIENT), lambda x: set_global("COEFFICIENT", 0.0)),
    "None": (made(lambda s, b: s.limit or 1.0, limit=None), lambda x: setattr(x, "limit", 3)),
    "class default": (with_class_default, lambda x: setattr(x, "limit", 3)),
    "class": (with_class_default, lambda x: setattr(type(x), "limit", 3)),
    "absent": (made(lambda s, b: getattr(s, "limit", 1.0)), lambda x: setattr(x, "limit", 3)),
    "deleted": (made(lambda s, b: 1.0 + hasattr(s, "limit"), limit=1), lambda x: delattr(x, "limit")),
    "computed name": (made(lambda s, b: getattr(s, f"w{len(b)}"), w2=1.0), lambda x: setattr(x, "w2", 3.0)),
    "module": (made(with_reference, reference=None), lambda x: setattr(x, "reference", nn.Tanh())),
    "tuple": (made(lambda s, b: s.range[1], range=(0, 1)), lambda x: setattr(x, "range", (0, 3))),
    "list": (made(lambda s, b: s.history[-1], history=[1.0]), lambda x: x.history.append(3.0)),
    "deque": (made(lambda s, b: s.last[0], last=collections.deque([1.0], 1)), lambda x: x.last.append(3.0)),
    "set": (made(lambda s, b: 1.0 + ("a" in s.terms), terms={"b"}), lambda x: x.terms.add("a")),
    "array": (made(lambda s, b: float(s.array[1]), array=np.ones(2)), lambda x: x.array.fill(3)),
    "tensor": (made(lambda s, b: s.scale, scale=torch.ones(())), lambda x: x.scale.data.fill_(3)),
    "nested tensor": (made(lambda s, b: s.all[0], all=[torch.ones(())]), lambda x: x.all[0].fill_(3)),
    "slots": (made(lambda s, b: s.config.weight, config=Slotted()), lambda x: setattr(x.config, "weight", 3)),
    "operator": (made(lambda s, b: s.scaler * 1, scaler=Scaler()), lambda x: setattr(x.scaler, "factor", 3)),
    "closure": (with_closure, lambda x: x.set_weight(3.0)),
    "import": (with_module, lambda x: setattr(sys.modules["users_config"], "WEIGHT", 3.0)),
    "returned module": (with_module_behind_a_call, lambda x: setattr(x.config(), "WEIGHT", 3.0)),
    "pattern": (made(matches_a_class, config=Slotted()), lambda x: setattr(x.config, "weight", 3)),
    "attribute of a weight": (
        made(lambda s, b: getattr(s.network[0].weight, "scale", 1.0)),
        lambda x: setattr(x.network[0].weight, "scale", 3.0),
    ),
    "cached object": (with_cached_config, lambda x: setattr(x.config(), "weight", 3.0)),
    "function": (Base, lambda x: setattr(x, "function", lambda self, batch: 3.0)),
    "reloaded code": (
        lambda: Base(lambda s, b: 1.0),
        lambda x: setattr(x.function, "__code__", (lambda s, b: 3.0).__code__),
    ),
    "mode": (made(lambda s, b: s.drop(b["y"]).mean(), drop=nn.Dropout()), nn.Module.eval),
    "torch's attribute": (
        made(lambda s, b: s.act(b["y"]).mean(), act=nn.ELU()),
        lambda x: setattr(x.act, "alpha", 9),
    ),
    "backward hook": (
        Base,
        lambda x: x.network[2].register_full_backward_hook(lambda _, inputs, __: (3 * inputs[0],)),
    ),
    "new layer": (Base, lambda x: x.network.append(nn.Tanh())),
    "no bias": (Base, lambda x: setattr(x.network[0], "bias", None)),
}


@pytest.mark.parametrize("name", CHANGED_OUTSIDE)
def test_state_that_is_changed_between_steps_is_followed_at_full_speed(name, backend, caplog):
    make, change = CHANGED_OUTSIDE[name]
    update, eager = assert_as_eager(backend, make, once(change))
    assert not caplog.text and update._step.eager_steps == 0
    assert not torch.equal(eager.loss.network[2].weight, trained(make)[1].loss.network[2].weight)


def test_a_hook_on_all_modules_is_followed(backend):
    with contextlib.ExitStack() as hooks:

        def change(update, step, batch):
            if step == 0:
                hooks.close()
            if step == CHANGE_AT:
                register = nn.modules.module.register_module_forward_hook
                hooks.enter_context(register(lambda module, _, y: 2 * y if type(module) is nn.Tanh else y))

        assert_as_eager(backend, Base, change)


def counts_in_a_dict(self, batch):
    self.state["calls"] += 1
    return 3.0 if self.state["calls"] > 5 else 0.0


def counts_in_a_global(self, batch):
    global CALLS
    CALLS += 1
    return CALLS


def keeps_its_error(self, batch):
    self.td_error = batch["y"].abs()
    return 1.0


def writes_priorities(self, batch):
    batch["priority"] = batch["y"].abs()
    return 1.0


def catches_everything(self, batch):
    try:
        return batch["y"].mean().item()
    except Exception:
        return 0.0


def with_own_stream():
    return Base(lambda self, batch: 3.0 * (self.rng.random() < 0.2), rng=np.random.default_rng(3))


# Each with what its message says besides the line.
NOT_TRACEABLE = {
    "own stream": (with_own_stream, "draws random numbers with `loss.rng`"),
    "NumPy's stream": (made(lambda s, b: np.random.rand()), "draws random numbers with `np.random`"),
    "Python's stream": (made(lambda s, b: random.random()), "draws random numbers with `random.random`"),
    "counter": (made(counts_in_a_dict, state={"calls": 0}), "+= 1`) changes `loss.state['calls']`"),
    "global counter": (made(counts_in_a_global), "(`CALLS += 1`) changes `CALLS`"),
    "attribute": (made(keeps_its_error), '(`self.td_error = batch["y"].abs()`) changes'),
    "list": (made(lambda s, b: s.seen.append(1) or len(s.seen), seen=[]), "changes `loss.seen`"),
    "array": (made(lambda s, b: np.add(s.n, 1, out=s.n)[0], n=np.zeros(1)), "changes `loss.n`"),
    "batch": (made(writes_priorities), "changes its batch"),
    "batch's tensor": (made(lambda s, b: b["y"].mul_(2).mean()), "changes a tensor that is not"),
    "other tensor": (
        made(lambda s, b: s.n.add_(1).clone(), n=torch.zeros(())),
        "changes a tensor that is not",
    ),
    "statistics": (
        made(updates_statistics, mean=torch.zeros(2), variance=torch.ones(2)),
        "changes a tensor that is not",
    ),
    "iterator": (lambda: Base(lambda s, b: next(s.n), n=itertools.count()), "`loss.n`, whose type (count)"),
    "generator": (lambda: Base(lambda s, b: next(s.n), n=(x for x in range(99))), "type (generator)"),
    "clock": (made(lambda s, b: 1.0 * (time.time() > 0)), "uses `time.time`"),
    "value": (made(lambda s, b: 3.0 if b["y"].mean() > 0 else 0.0), "reads a tensor's value"),
    "caught": (made(catches_everything), "reads a tensor's value"),
    "seed": (made(lambda s, b: torch.manual_seed(5) and torch.rand(())), "`torch.manual_seed`"),
    "large list": (made(lambda s, b: s.table[3], table=list(range(9999))), "keep that data in a tensor"),
}


@pytest.mark.parametrize("name", NOT_TRACEABLE)
def test_what_a_trace_would_get_wrong_is_eager_with_one_message(name, backend, caplog):
    make, said = NOT_TRACEABLE[name]
    assert_as_eager(backend, make)
    [message] = caplog.messages
    assert "since test_stale_traces.py, line " in message and said in message
    assert "To get the speed back" in message


def test_what_a_loss_does_in_python_it_does_once_for_each_update(backend, capsys):
    update, _ = assert_as_eager(backend, made(counts_in_a_dict, state={"calls": 0}))
    assert update.loss.state == {"calls": STEPS}
    update, eager = assert_as_eager(backend, made(keeps_its_error))
    assert torch.equal(update.loss.td_error, eager.loss.td_error)

    batches = []
    trained(made(writes_priorities), lambda update, step, batch: batches.append(batch), backend)
    assert all(torch.equal(batch["priority"], batch["y"].abs()) for batch in batches)
    trained(made(lambda s, b: print("called") or 1.0), options=backend)
    assert capsys.readouterr().out == "called\n" * STEPS


def test_batches_of_ever_new_sizes_do_not_hide_the_cause(caplog):
    resize = lambda update, step, batch: batch.update({key: x[step:] for key, x in batch.items()})  # noqa: E731
    assert_as_eager(BACKENDS["native"], made(counts_in_a_global), resize)
    [message] = caplog.messages
    assert "changes `CALLS`" in message


def test_a_logger_is_no_obstacle_until_it_logs(backend, caplog):
    logger = logging.getLogger("users")

    def change(update, step, batch):
        if step == CHANGE_AT:
            assert update._step.eager_steps == 1  # which filled the logger's cache
            logger.setLevel(logging.DEBUG)

    logger.setLevel(logging.INFO)
    trained(made(lambda s, b: logger.debug("called") or 1.0), change, backend)
    assert caplog.messages.count("called") == STEPS - CHANGE_AT


def fills_a_cache(self, batch):
    if self.cache is None:
        self.cache = torch.linspace(0, 1, 5)
    return self.cache.sum()


def test_what_is_unused_or_made_once_costs_no_speed(backend, caplog):
    def make():
        unused = {
            "rng": np.random.default_rng(),
            "file": sys.stderr,
            "history": [],
            "environment": os.environ,
        }
        return Base(fills_a_cache, cache=None, **unused)

    update, _ = assert_as_eager(backend, make, lambda update, step, _: update.loss.history.append(step))
    assert not caplog.text and update._step.eager_steps == 1 and len(update._chain.backend.cache.graphs) == 1


ANNEALED = {
    "as it is": lambda s, b: s.weight,
    "arithmetic": lambda s, b: max(0.0, 1 - s.weight / 8) ** 2,
    "with a condition": lambda s, b: s.weight if s.weight else 0.0,
    "NumPy": lambda s, b: np.exp(-s.weight),
    "math": lambda s, b: math.cos(math.pi * s.weight) + exp(-s.weight),
    "schedule": lambda s, b: np.interp(s.weight, [0, 1], [1, 0]) + np.clip(s.weight, 0.1, 0.5),
    "where and pow": lambda s, b: (torch.where(b["y"] > 0, s.weight, 1 - s.weight) + 1).pow(s.weight).mean(),
    "clamp": lambda s, b: b["y"].clamp(-s.weight, 1.5).mean(),
    "alpha": lambda s, b: b["y"].add(b["y"].abs(), alpha=s.weight).mean(),
    "tensor": lambda s, b: torch.tensor(s.weight) / torch.as_tensor(2 * s.weight),
    "mask": lambda s, b: ((b["y"] > s.weight) * s.weight).mean(),
    "scale": lambda s, b: torch.distributions.Normal(b["y"], s.weight).rsample().mean(),
}


@pytest.mark.parametrize("name", ANNEALED)
def test_a_number_that_changes_at_every_step_needs_one_more_trace(name, backend, caplog):
    def change(update, step, batch):
        update.loss.weight = 1 / (1 + step)

    update, _ = assert_as_eager(backend, made(ANNEALED[name]), change, steps=20)
    assert not caplog.text and update._step.eager_steps == 0 and len(update._chain.backend.cache.graphs) == 2


def test_a_number_is_traced_again_when_it_opens_a_branch(backend, caplog):
    def change(update, step, batch):
        update.loss.step = step

    make = made(lambda s, b: 0.0 if s.step < 10 else (s.step - 10) / 20 * b["y"].std())
    update, _ = assert_as_eager(backend, make, change, steps=20)
    assert not caplog.text and update._step.eager_steps == 0 and len(update._chain.backend.cache.graphs) == 3


def test_tracing_stops_when_it_costs_more_than_it_saves_and_starts_again(caplog):
    def change(update, step, batch):
        update.loss.weight = min(step, 30) / 30

    make = made(lambda s, b: torch.full((), s.weight))
    update, _ = assert_as_eager(BACKENDS["native"], make, change, steps=40)
    [message] = caplog.messages
    assert "torch.full((), s.weight))`) reads `loss.weight`, which keeps changing" in message
    assert len(update._chain.backend.cache.graphs) == 5 and update._step.eager_steps == 35
    for _ in range(3):
        before = update._step.eager_steps
        update.over(new_batch(), torch.zeros(1000, 1, dtype=torch.int64))
    assert update._step.eager_steps == before


@pytest.mark.parametrize(
    "values", [[True, False], [0.5, 0.25, 2.0], [np.ones(2), np.zeros(2)], ["on", ""], [[1.0], []], [None, 1]]
)
@pytest.mark.parametrize("given_as", ["entry", "option"])
def test_what_is_not_a_tensor_reaches_the_loss(values, given_as, backend, caplog):
    def function(self, batch, extra=None):
        extra = batch.get("extra", extra)
        return extra if isinstance(extra, float) else 3.0 * bool(np.any(extra if extra != "" else 0))

    def change(update, step, batch):
        extra = {"extra": copy.deepcopy(values[step % len(values)])}
        return extra if given_as == "option" else batch.update(extra)

    make = (
        made(lambda s, b, extra=None: 3.0 * b.get("extra", extra).sum())
        if type(values[0]) is np.ndarray
        else made(function)
    )
    update, _ = assert_as_eager(backend, make, change)
    assert not caplog.text and len(update._chain.backend.cache.graphs) == 2


def halve_gradients(optimizer, *_):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad /= 2


def replace_step(optimizer):
    step = optimizer.step
    optimizer.step = lambda: (halve_gradients(optimizer), step())


def first_weight(optimizer):
    return optimizer.param_groups[0]["params"][0]


OF_THE_OPTIMISER = {
    "momentum": (torch.optim.SGD, lambda x: x.param_groups[0].update(momentum=0.9)),
    "nesterov": (
        functools.partial(torch.optim.SGD, momentum=0.9),
        lambda x: x.param_groups[0].update(nesterov=True),
    ),
    "maximize": (torch.optim.Adam, lambda x: x.param_groups[0].update(maximize=True)),
    "weight decay": (torch.optim.RMSprop, lambda x: x.param_groups[0].update(weight_decay=0.5)),
    "step hook": (torch.optim.SGD, lambda x: x.register_step_pre_hook(halve_gradients)),
    "own step": (torch.optim.SGD, replace_step),
    "gradient hook": (
        torch.optim.SGD,
        lambda x: first_weight(x).register_hook(lambda gradient: 3 * gradient),
    ),
    "hook on grad": (
        torch.optim.SGD,
        lambda x: first_weight(x).register_post_accumulate_grad_hook(lambda w: w.grad.neg_() is None or None),
    ),
}


@pytest.mark.parametrize("name", OF_THE_OPTIMISER)
def test_changes_to_the_optimiser_are_followed(name, backend, caplog):
    optimizer, change = OF_THE_OPTIMISER[name]
    at_step = lambda update, step, _: step == CHANGE_AT and change(update.optimizers[0])  # noqa: E731
    assert_as_eager(backend, Base, at_step, optimizer=optimizer)
    assert ("is a hook on a parameter's gradient" in caplog.text) == (
        name in ("gradient hook", "hook on grad")
    )


def test_a_gradient_for_the_callers_own_optimiser_is_there(backend, caplog):
    def make():
        loss = Base(lambda self, batch: self.log_alpha.exp(), log_alpha=nn.Parameter(torch.zeros(())))
        loss.own_optimizer = torch.optim.SGD([loss.log_alpha], 0.5)
        return loss

    def step_own(update, *_):
        update.loss.own_optimizer.step(), update.loss.own_optimizer.zero_grad()

    update, _ = assert_as_eager(backend, make, step_own)
    [message] = caplog.messages
    assert update.loss.log_alpha < -0.1 and "test_stale_traces.py, line" in message
    assert "gives a gradient to `loss.log_alpha`" in message


def test_a_gradient_reaches_a_network_that_made_the_batch(backend):
    def through_encoder(update, step, batch):
        batch["x"] = update.loss.outside[0](batch["x"])

    updates = assert_as_eager(backend, lambda: Base(outside=[nn.Linear(3, 3)]), through_encoder)
    assert_close(*(update.loss.outside[0].weight.grad for update in updates))


def test_parameters_that_are_also_kept_in_a_list_are_trained(backend):
    def make():
        loss = Base(lambda self, batch: sum(weight.square().sum() for weight in self.decayed))
        loss.decayed = list(loss.network.parameters())
        return loss

    assert_as_eager(backend, make)


def with_gradient_penalty(self, batch):
    x = batch["x"].clone().requires_grad_()
    [slope] = torch.autograd.grad(self.network(x).sum(), x, create_graph=True)
    return slope.square().mean()


def rescales_a_layer(self, batch):
    self.network[0].bias.data *= 0.5
    return 1.0


def with_layer(layer, read=lambda output: output):
    """The layer is trained, but is no part of the regression."""

    def make():
        loss = Base(lambda self, batch: read(self.network[2].layer(batch["x"])).square().mean())
        loss.network[2].layer = layer()
        return loss

    return make


@pytest.mark.parametrize(
    ("make", "eager_steps"),
    [
        (made(with_gradient_penalty), 0),
        (made(rescales_a_layer), 0),
        (with_layer(lambda: nn.LSTM(3, 4), lambda outputs: outputs[0]), 0),
        (with_layer(lambda: nn.LazyLinear(4)), 1),
    ],
)
def test_usual_research_code_is_traced(make, eager_steps, backend, caplog):
    update, _ = assert_as_eager(backend, make, optimizer=torch.optim.Adam)
    assert not caplog.text and update._step.eager_steps == eager_steps


def test_a_buffer_that_the_loss_replaces_leaves_its_old_tensor_alone(backend):
    def function(self, batch):
        self.mean = 0.5 * self.mean + batch["y"].mean()
        return self.mean - self.first

    def make():
        loss = Base(function, history=[])
        loss.register_buffer("mean", torch.ones(()))
        loss.register_buffer("first", loss.mean)
        return loss

    ours, theirs = assert_as_eager(backend, make, lambda x, *_: x.loss.history.append(x.loss.mean))
    assert_close(ours.loss.history, theirs.loss.history)
    assert ours.loss.first == 1 and ours._step.eager_steps == 0


def test_the_gradients_of_a_users_loss_can_be_read_after_the_step(backend):
    def change(update, step, batch):
        update.loss.weight = float(update.loss.network[0].weight.grad.norm()) if step else 1.0

    update, _ = assert_as_eager(backend, made(lambda s, b: s.weight), change, max_grad_norm=0.3)
    assert update._step.eager_steps == 0


def test_a_batch_is_used_as_its_own_class_would_be(backend, caplog):
    pair = collections.namedtuple("Pair", "first second")
    add_pair = lambda update, step, batch: batch.update(pair=pair(batch["x"], batch["y"]))  # noqa: E731
    assert_as_eager(backend, made(lambda s, b: getattr(b["pair"], "second", b["x"]).mean()), add_pair)
    assert not caplog.text

    def add_nested(update, step, batch):
        batch["more"] = TensorDict({"next": {"weight": batch["y"]}}, [12])

    assert_as_eager(backend, made(lambda s, b: b["more"].get(("next", "weight"), b["x"]).mean()), add_nested)
    assert "uses more of the batch's class than a dict has" in caplog.text


def test_after_step_is_watched_too(backend):
    outcomes = []
    for options in (backend, {}):
        torch.manual_seed(0)
        loss, limits = Base(), {"most": 0.5}
        loss.register_buffer("total", torch.zeros(()))

        def after_step(loss=loss, limits=limits):
            loss.network[0].weight.clamp_(-limits["most"], limits["most"])
            loss.total = loss.total + 1

        update = paceline.Update(
            loss, torch.optim.SGD(loss.parameters(), 0.1), after_step=after_step, **options
        )
        for step in range(STEPS):
            update(new_batch())
            limits["most"] = 0.4 / (1 + step)
        outcomes.append(loss.state_dict())
    assert_close(*outcomes)
    assert outcomes[0]["total"] == STEPS


@pytest.mark.parametrize("bad_step", [0, CHANGE_AT])
@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda s, b: torch.distributions.Categorical(logits=b["z"]).entropy(), math.nan),
        (lambda s, b: torch.distributions.Normal(0, b["z"]).scale.mean(), -1.0),
    ],
)
def test_an_invalid_distribution_raises_before_any_weight_changes(function, bad, bad_step, backend):
    loss = Base(function)
    update = paceline.Update(loss, torch.optim.Adam(loss.parameters()), **backend)
    for _ in range(bad_step):
        update(new_batch() | {"z": torch.ones(3)})
    before = copy.deepcopy(loss.state_dict())
    with pytest.raises(ValueError, match="invalid"):
        update(new_batch() | {"z": torch.tensor([1.0, bad, 1.0])})
    assert_close(loss.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD]
)
def test_a_bias_of_minus_infinity_masks_a_choice(optimizer, backend):
    class Masked(Base):
        def forward(self, batch):
            return -self.network(batch["x"]).log_softmax(-1)[:, :2].sum(-1).mean(), {}

    def make():
        loss = Masked()
        loss.network[2] = nn.Linear(8, 3)
        loss.network[2].bias.data[2] = -math.inf
        return loss

    update, _ = assert_as_eager(backend, make, optimizer=optimizer)
    assert update(new_batch())["loss"].isfinite()


def test_a_copy_of_an_update_trains_its_own_weights():
    _, update = trained(made(lambda s, b: s.weight, weight=1.0), options=BACKENDS["native"])
    other, batch = copy.deepcopy(update), new_batch()
    for one in (update, other):
        one.loss.weight = 3.0
        one(batch)
    assert_close(other.loss.state_dict(), update.loss.state_dict())


def test_an_error_of_the_loss_is_its_own(backend, caplog):
    loss = Base(lambda self, batch: batch["missing"])
    update = paceline.Update(loss, torch.optim.Adam(loss.parameters()), **backend)
    for _ in range(3):
        with pytest.raises(KeyError, match="missing") as raised:
            update(new_batch())
    assert raised.value.__context__ is None and not caplog.text
    update(new_batch() | {"missing": torch.ones(())})
    assert update._step.eager_steps == 0


def test_the_audit_finds_state_that_no_guard_sees(caplog, monkeypatch):
    monkeypatch.setattr("paceline.update.guarded_graph.STEPS_BETWEEN_AUDITS", CHANGE_AT)

    def change(update, step, batch):
        monkeypatch.setattr(math, "users_weight", 1.0 if step < CHANGE_AT else 9.0, raising=False)

    assert_as_eager(BACKENDS["native"], made(lambda s, b: math.users_weight), change)
    [message] = caplog.messages
    assert "gives other results than its trace" in message


# The places where a value can be kept. Each takes an expression for its holder, and a name of its own. It
# gives a statement that makes the place, and an expression that reads it and can be assigned to.
PLACES = [
    lambda at, name: (f"{at} = types.SimpleNamespace({name}=None)", f"{at}.{name}"),
    lambda at, name: (f"{at} = {{'{name}': None}}", f"{at}['{name}']"),
    lambda at, name: (f"{at} = collections.defaultdict(float)", f"{at}[3]"),
    lambda at, name: (f"{at} = [0, None]", f"{at}[-1]"),
    lambda at, name: (f"{at} = ([None], 0)", f"{at}[0][0]"),
    lambda at, name: (f"{at} = collections.deque([None])", f"{at}[0]"),
    lambda at, name: (f"{at} = nn.Module()", f"{at}.{name}"),
    lambda at, name: (f"{at} = type('Own', (), {{}})", f"{at}.{name}"),
    lambda at, name: (f"{at} = type('Own', (), {{}})()", f"type({at}).{name}"),
    lambda at, name: (f"{at} = type('Own', (), {{}})()", f"vars({at})['{name}']"),
    lambda at, name: (f"{at} = type('Own', (), {{'__slots__': ['{name}']}})()", f"{at}.{name}"),
    lambda at, name: (f"{at} = types.ModuleType('own')", f"{at}.{name}"),
    lambda at, name: (f"{at} = lambda: None", f"{at}.{name}"),
    lambda at, name: (f"{at} = functools.partial(max, key=None)", f"{at}.keywords['key']"),
]
USES = ["{}", "3.0 * ({} > 0.5)", "math.sqrt({})", "batch['y'].clamp(max={}).mean()", "round(4 * {})"]
PROGRAM = """
import collections, functools, math, types
from torch import nn

def build(self):
    global in_global
    in_closure = None
    {making}
    {place} = 0.25

    def function(self, batch):
        global in_global
        nonlocal in_closure
        {own_change}
        return {use}

    def set_value(value):
        global in_global
        nonlocal in_closure
        {place} = value

    self.function, self.set_value = function, set_value
    return self
"""


@pytest.mark.parametrize("seed", range(60))
def test_state_in_random_places(seed, caplog):
    draw = random.Random(seed)
    place, making = draw.choice(["self.state", "self.network[0].state", "in_global", "in_closure"]), []
    for depth in range(draw.randint(0, 3)):
        statement, place = draw.choice(PLACES)(place, f"part{depth}")
        making.append(statement)
    changes_itself, use = draw.random() < 0.25, draw.choice(USES).format(place)
    own_change = f"{place} += 0.125" if changes_itself else "pass"
    program = PROGRAM.format(making="; ".join(making), place=place, use=use, own_change=own_change)
    values = {step: draw.random() for step in draw.sample(range(1, STEPS), 3)}

    def make():
        exec(program, variables := {"__name__": "users"})
        return variables["build"](Base())

    def change(update, step, batch):
        return step in values and update.loss.set_value(values[step])

    update, _ = assert_as_eager(BACKENDS["torch" if seed % 4 == 0 else "native"], make, change)
    assert len(caplog.messages) == changes_itself, program
    assert update._step.eager_steps == (STEPS if changes_itself else 0), program
