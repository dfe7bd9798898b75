"""TorchRL's losses, on copies of our networks and our batch."""

import copy
import functools

import torch
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule, TensorDictModule
from torch import nn
from torchrl import data, modules, objectives

from benchmarks.workloads.losses import ON_POLICY, build, fixed_noise, our_update, timed_part


class Joined(nn.Sequential):
    def forward(self, obs, action):
        return super().forward(torch.cat([obs, action], -1))


class Halves(nn.Module):
    def forward(self, outputs):
        mean, log_std = outputs.chunk(2, -1)
        return mean, log_std.clamp(-5, 2).exp()


class WithDeviation(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.log_std = nn.Parameter(torch.zeros(size))

    def forward(self, mean):
        return mean, self.log_std.exp().expand_as(mean)


def wrapped(module, inputs, outputs):
    return TensorDictModule(copy.deepcopy(module), inputs.split(), outputs.split())


def unstacked(critics):
    separate = []
    for index in range(critics.count):
        layers = []
        for stacked in critics.layers:
            layers += [layer := nn.Linear(*stacked.weight.shape[1:]), nn.ReLU()]
            layer.load_state_dict({"weight": stacked.weight[index].T, "bias": stacked.bias[index, 0]})
        separate.append(wrapped(Joined(*layers[:-1]), "observation action", "state_action_value"))
    return separate


def _loss(name, actions, actor, critics, value):
    """The loss; and for our metrics, its name for the same number and what ours is to be multiplied by."""
    spec, separate = data.Bounded(-1, 1, (actions,)), unstacked(critics)
    both = {"critic_loss": ("loss_qvalue", 1), "actor_loss": ("loss_actor", 1)}

    def probabilistic(head, kind):
        module = wrapped(nn.Sequential(actor, head), "observation", "loc scale")
        return modules.ProbabilisticActor(
            module, ["loc", "scale"], spec=spec, distribution_class=kind, return_log_prob=True
        )

    if name == "DQN":
        greedy = modules.QValueActor(copy.deepcopy(actor), spec=data.Categorical(actions))
        loss = objectives.DQNLoss(greedy, loss_function="smooth_l1", action_space="categorical")
        return loss, {"critic_loss": ("loss", 1)}
    if name in ("DDPG", "TD3"):
        bounded = wrapped(nn.Sequential(actor, nn.Tanh()), "observation", "action")
        if name == "DDPG":
            return objectives.DDPGLoss(bounded, separate[0], delay_actor=True), both | {
                "critic_loss": ("loss_value", 1)
            }
        return objectives.TD3Loss(bounded, separate, action_spec=spec, loss_function="l2"), both
    if name in ("SAC", "REDQ", "CQL"):
        squashed = probabilistic(Halves(), modules.TanhNormal)
        loss = getattr(objectives, f"{name}Loss")(squashed, separate, loss_function="l2", alpha_init=0.5)
        if name == "REDQ":  # which tunes the temperature on the next observations too
            return loss, both | {"critic_loss": ("loss_qvalue", 0.1)}
        return loss, both | {"alpha_loss": ("loss_alpha", 1)} | (
            {"gap": ("loss_cql", 1)} if name == "CQL" else {}
        )

    gaussian = probabilistic(WithDeviation(actions), modules.IndependentNormal)
    value = wrapped(value, "observation", "state_value")
    if name == "IQL":
        loss = objectives.IQLLoss(
            gaussian, separate, value, loss_function="l2", temperature=3.0, expectile=0.7
        )
        return loss, both | {"value_loss": ("loss_value", 1)}
    if name == "REINFORCE":
        loss = objectives.ReinforceLoss(gaussian, value, loss_critic_type="l2")
        return loss, {"policy_loss": ("loss_actor", 1), "value_loss": ("loss_value", 1)}
    options = {"entropy_coeff": 0.01, "critic_coeff": 0.5, "loss_critic_type": "l2"}
    kind = (
        objectives.A2CLoss
        if name == "A2C"
        else functools.partial(objectives.ClipPPOLoss, normalize_advantage=True)
    )
    terms = {"policy_loss": ("loss_objective", 1), "value_loss": ("loss_critic", 0.5)}
    return kind(gaussian, value, **options), terms | {"entropy": ("loss_entropy", -0.01)}


def packed(name, batch, value):
    fields = {"observation": batch["obs"], "action": batch["action"]}
    if name in ON_POLICY:
        advantage = batch.get("advantage", batch["target"] - value(batch["obs"])[:, 0].detach())
        fields |= {"advantage": advantage[:, None], "value_target": batch["target"][:, None]}
        fields |= {"action_log_prob": batch["log_prob"]} if name == "PPO" else {}
    else:
        ended = batch["discount"][:, None] == 0
        after = {"reward": batch["reward"][:, None], "done": ended, "terminated": ended}
        fields["next"] = {"observation": batch["next_obs"], **after}
    return TensorDict(fields, [len(batch["obs"])], device=batch["obs"].device)


def torchrl_loss(name, ours):
    """The loss; its batch; and the terms of our loss and of this one, on the same noise."""
    our_loss, networks, batch = ours
    loss, names = _loss(name, 4 if name == "DQN" else batch["action"].shape[1], **networks)
    if name not in ON_POLICY:
        loss.make_value_estimator(gamma=0.99)
    loss.to(batch["obs"].device)
    their_batch = packed(name, batch, networks["value"])
    with fixed_noise():
        mine, theirs = our_loss(batch)[1], loss(their_batch.copy())
    terms = (
        {term: factor * mine[term].item() for term, (_, factor) in names.items()},
        {term: theirs[their_name].item() for term, (their_name, _) in names.items()},
    )
    return loss, their_batch, terms


def total_of(loss, batch):
    return sum(value for key, value in loss(batch).items() if key.startswith("loss"))


def torchrl_updates(name, mode, ours):
    """By its side's name, each way that TorchRL has to update in this mode. Each takes a batch.

    TorchRL's own scripts compile the whole update. Compiling the loss alone is at times faster.
    """
    if mode == "eager":
        return {"TorchRL": _update(name, mode, ours, None)}
    torch.compiler.reset()
    return {f"TorchRL, {part} compiled": _update(name, mode, ours, part) for part in ("loss", "whole update")}


def _update(name, mode, ours, compiled):
    loss, example, _ = torchrl_loss(name, ours)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-5, fused=True, capturable=mode == "CUDA graph")
    mover = objectives.SoftUpdate(loss, tau=0.005) if name not in ON_POLICY else None
    total = torch.compile(total_of) if compiled == "loss" else total_of

    def update(batch):
        total(loss, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if mover:
            mover.step()

    if compiled == "whole update":
        update(example.copy())  # the optimiser makes its state outside the compiler
        update = torch.compile(update)
    return CudaGraphModule(update, warmup=3, in_keys=[], out_keys=[]) if mode == "CUDA graph" else update


def loss_part(bench, name, part, mode, ours, terms):
    loss, batch, (mine, theirs) = torchrl_loss(name, ours)
    terms.update(mine)
    if part == "update":
        sides = {
            side: lambda update=update: update(batch.copy())
            for side, update in torchrl_updates(name, mode, ours).items()
        }
    else:
        sides = {"TorchRL": timed_part(lambda: total_of(loss, batch.copy()), part, mode)}
    for side, function in sides.items():
        bench.peer(side, function, lambda _: theirs, tolerance=2e-4)

    # Here, so that timing our side alone never waits for a compiler.
    if mode == "default" and name in ("PPO", "SAC"):
        twin, _, our_batch = build(name)
        bench.reference("Inductor", functools.partial(our_update(twin, "compiled"), our_batch))
