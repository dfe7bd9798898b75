"""Each loss beside TorchRL's, on equal networks with equal weights and one batch."""

import copy
import dataclasses

import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import data, modules, objectives

import paceline
from paceline.nn import MLP, Critics
from paceline.nn.heads import GaussianHead

NAMES = ["DQN", "DDPG", "SAC", "REDQ", "TD3", "CQL", "IQL", "A2C", "PPO", "REINFORCE"]


@dataclasses.dataclass
class Pair:
    ours: nn.Module
    theirs: nn.Module
    terms: dict
    """For our metrics, TorchRL's name for the same number, and what ours is to be multiplied by."""
    batch: dict = None
    packed: TensorDict = None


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


def build(name, size=128, observations=8, actions=4, width=128, device="cpu"):
    torch.manual_seed(0)
    pair = _losses(name, observations, actions, (width, width))
    obs, next_obs = torch.randn(2, size, observations)
    action = torch.randint(actions, (size,)) if name == "DQN" else 2 * torch.rand(size, actions) - 1
    reward, advantage, target, log_prob = torch.randn(4, size)
    done = torch.rand(size) < 0.2
    terminated = done & (torch.rand(size) < 0.5)
    ours, theirs = {"obs": obs, "action": action}, {"observation": obs, "action": action}
    if name in ("A2C", "PPO", "REINFORCE"):
        ours |= {"target": target} | ({} if name == "REINFORCE" else {"advantage": advantage})
        if name == "PPO":
            ours["log_prob"] = theirs["action_log_prob"] = 0.3 * log_prob - 1.1 * actions
        if name == "REINFORCE":
            advantage = target - pair.ours.critic(obs)[:, 0].detach()
        theirs |= {"advantage": advantage[:, None], "value_target": target[:, None]}
    else:
        ours |= {"reward": reward, "next_obs": next_obs, "discount": 0.99 * ~terminated}
        after = {"reward": reward, "done": done, "terminated": terminated}
        theirs["next"] = {"observation": next_obs} | {key: value[:, None] for key, value in after.items()}
        pair.theirs.make_value_estimator(gamma=0.99)
    pair.ours.to(device), pair.theirs.to(device)
    pair.batch, pair.packed = (
        {key: x.to(device) for key, x in ours.items()},
        TensorDict(theirs, [size]).to(device),
    )
    return pair


def _losses(name, inputs, actions, hidden):
    space, spec = Box(-1, 1, (actions,)), data.Bounded(-1, 1, (actions,))

    def network(outputs):
        return MLP(inputs, outputs, hidden, "relu", 0.1)

    def probabilistic(module, kind):
        module = wrapped(module, "observation", "loc scale")
        return modules.ProbabilisticActor(
            module, ["loc", "scale"], spec=spec, distribution_class=kind, return_log_prob=True
        )

    if name == "DQN":
        values = network(actions)
        actor = modules.QValueActor(copy.deepcopy(values), spec=data.Categorical(actions))
        theirs = objectives.DQNLoss(actor, loss_function="smooth_l1", action_space="categorical")
        return Pair(
            paceline.DQNLoss(values, Discrete(actions), double=False), theirs, {"critic_loss": ("loss", 1)}
        )

    critics = Critics(inputs + actions, 1, hidden, "relu", {"DDPG": 1, "REDQ": 10}.get(name, 2))
    separate, both = unstacked(critics), {"critic_loss": ("loss_qvalue", 1), "actor_loss": ("loss_actor", 1)}
    if name in ("DDPG", "TD3"):
        actor = nn.Sequential(network(actions), nn.Tanh())
        their_actor = wrapped(actor, "observation", "action")
        if name == "DDPG":
            theirs = objectives.DDPGLoss(their_actor, separate[0], delay_actor=True)
            return Pair(
                paceline.DDPGLoss(actor, critics, space), theirs, both | {"critic_loss": ("loss_value", 1)}
            )
        theirs = objectives.TD3Loss(their_actor, separate, action_spec=spec, loss_function="l2")
        return Pair(paceline.TD3Loss(actor, critics, space), theirs, both)

    if name in ("SAC", "REDQ", "CQL"):
        actor = network(2 * actions)
        their_actor = probabilistic(nn.Sequential(actor, Halves()), modules.TanhNormal)
        theirs = getattr(objectives, f"{name}Loss")(their_actor, separate, loss_function="l2", alpha_init=0.5)
        options = {"penalty": 1.0} if name == "CQL" else {}
        terms = both | {"alpha_loss": ("loss_alpha", 1)}
        terms |= {"gap": ("loss_cql", 1)} if name == "CQL" else {}
        terms |= {"critic_loss": ("loss_qvalue", 0.1)} if name == "REDQ" else {}
        return Pair(
            getattr(paceline, f"{name}Loss")(actor, critics, space, alpha=0.5, **options), theirs, terms
        )

    mean, value = network(actions), network(1)
    actor, their_value = (
        nn.Sequential(mean, GaussianHead(space, 0.0, False)),
        wrapped(value, "observation", "state_value"),
    )
    their_actor = probabilistic(nn.Sequential(mean, WithDeviation(actions)), modules.IndependentNormal)
    if name == "IQL":
        theirs = objectives.IQLLoss(
            their_actor, separate, their_value, loss_function="l2", temperature=3.0, expectile=0.7
        )
        return Pair(
            paceline.IQLLoss(actor, critics, value, space), theirs, both | {"value_loss": ("loss_value", 1)}
        )
    if name == "REINFORCE":
        theirs = objectives.ReinforceLoss(their_actor, their_value, loss_critic_type="l2")
        return Pair(
            paceline.ReinforceLoss(actor, value),
            theirs,
            {"policy_loss": ("loss_actor", 1), "value_loss": ("loss_value", 1)},
        )
    options = {"entropy_coeff": 0.01, "critic_coeff": 0.5, "loss_critic_type": "l2"}
    terms = {
        "policy_loss": ("loss_objective", 1),
        "value_loss": ("loss_critic", 0.5),
        "entropy": ("loss_entropy", -0.01),
    }
    if name == "A2C":
        return Pair(
            paceline.A2CLoss(actor, value, entropy_coef=0.01),
            objectives.A2CLoss(their_actor, their_value, **options),
            terms,
        )
    theirs = objectives.ClipPPOLoss(their_actor, their_value, normalize_advantage=True, **options)
    return Pair(paceline.PPOLoss(actor, value, entropy_coef=0.01), theirs, terms)


def their_total(pair, batch):
    return sum(value for key, value in pair.theirs(batch).items() if key.startswith("loss"))


def updates(pair, mode):
    """Our whole update and TorchRL's: the loss, its gradient, fused Adam, and the targets' move."""
    targets, graphed = getattr(pair.ours, "targets", []), mode == "cuda_graph"
    optimizer = torch.optim.Adam([p for p in pair.ours.parameters() if p.requires_grad], 1e-5, fused=True)
    ours = paceline.Update(pair.ours, optimizer, targets=targets, compile=mode != "eager", cuda_graph=graphed)
    their_optimizer = torch.optim.Adam(pair.theirs.parameters(), 1e-5, fused=True, capturable=graphed)
    mover = objectives.SoftUpdate(pair.theirs, tau=0.005) if targets else None

    def total(batch):
        return their_total(pair, batch)

    if mode != "eager":
        torch.compiler.reset()
        total = torch.compile(total)

    def theirs(batch):
        their_optimizer.zero_grad()
        total(batch).backward()
        their_optimizer.step()
        if mover:
            mover.step()

    if graphed:
        from tensordict.nn import CudaGraphModule

        theirs = CudaGraphModule(theirs, in_keys=[], out_keys=[], warmup=3)

    def finished(function, batch):
        function(batch)
        if pair.batch["obs"].is_cuda:
            torch.cuda.synchronize()

    return lambda: finished(ours, pair.batch), lambda: finished(theirs, pair.packed.copy())
