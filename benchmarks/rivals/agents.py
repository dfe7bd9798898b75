"""MAPPO from TorchRL's parts, arranged as in its multi-agent tutorial. Its critic reads all observations."""

import torch
from mpe2 import simple_spread_v4
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import collectors, compile_with_warmup, data, envs, modules, objectives

from benchmarks.outcomes import optimizer_steps
from benchmarks.rivals.losses import WithDeviation, total_of

GROUP = "agents"


def mappo_iteration(bench, env, **settings):
    for name, compiles in (("TorchRL", False), ("TorchRL, compiled", True)):
        torch.compiler.reset()
        loop = bench.closing(_MAPPO(env, compiles, **settings))
        loop.iterate()
        bench.peer(name, loop.iterate, lambda counts: counts, 3)


def _env(name, count):
    if name.startswith("vmas/"):
        return envs.VmasEnv(name.removeprefix("vmas/"), num_envs=count, max_steps=100)

    def one():
        game = simple_spread_v4.parallel_env()
        return envs.PettingZooWrapper(game, group_map={GROUP: game.possible_agents}, categorical_actions=True)

    return envs.SerialEnv(count, one)


class _MAPPO:
    def __init__(self, name, compiles, num_envs, rollout_steps, epochs, batch_size, hidden):
        env, self.epochs = _env(name, num_envs), epochs
        observation, action = (GROUP, "observation"), (GROUP, "action")
        agents, inputs = env.observation_spec[observation].shape[-2:]
        actions = env.full_action_spec_unbatched[action]

        def network(outputs, centralized):
            sizes = {"n_agent_inputs": inputs, "n_agent_outputs": outputs, "n_agents": agents}
            return modules.MultiAgentMLP(
                **sizes, centralized=centralized, share_params=True, num_cells=hidden
            )

        if isinstance(actions, data.Categorical):
            body, keys, kind = network(actions.n, False), ["logits"], torch.distributions.Categorical
        else:
            body = nn.Sequential(network(actions.shape[-1], False), WithDeviation(actions.shape[-1]))
            keys, kind = ["loc", "scale"], modules.TanhNormal  # VMAS refuses actions outside its bounds
        keys = [(GROUP, key) for key in keys]
        actor = modules.ProbabilisticActor(
            TensorDictModule(body, [observation], keys),
            keys,
            [action],
            distribution_class=kind,
            return_log_prob=True,
        )
        critic = TensorDictModule(network(1, True), [observation], [(GROUP, "state_value")])
        self.loss = loss = objectives.ClipPPOLoss(actor, critic, entropy_bonus=False)
        flags = {key: (GROUP, key) for key in ("reward", "done", "terminated")}
        loss.set_keys(action=action, value=(GROUP, "state_value"), **flags)
        loss.make_value_estimator(objectives.ValueEstimators.GAE, gamma=0.99, lmbda=0.95)
        self.optimizer = optimizer = torch.optim.Adam(loss.parameters(), 3e-4, fused=True)

        def update(batch):
            total_of(loss, batch).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

        self.update = compile_with_warmup(update) if compiles else update
        frames = num_envs * rollout_steps
        self.buffer = data.ReplayBuffer(
            storage=data.LazyTensorStorage(frames),
            sampler=data.SamplerWithoutReplacement(),
            batch_size=batch_size,
        )
        self.collector = collectors.Collector(env, actor, frames_per_batch=frames, track_traj_ids=False)
        self.rollouts = iter(self.collector)

    def iterate(self):
        rollout, loss, before, rows = next(self.rollouts), self.loss, optimizer_steps(self.optimizer), 0
        for key in ("done", "terminated"):
            rollout["next", GROUP, key] = (
                rollout["next", key].unsqueeze(-1).expand_as(rollout["next", GROUP, "reward"])
            )
        with torch.no_grad():
            loss.value_estimator(
                rollout, params=loss.critic_network_params, target_params=loss.target_critic_network_params
            )
        self.buffer.extend(rollout.reshape(-1))
        for _ in range(self.epochs):
            for batch in self.buffer:
                self.update(batch)
                rows += batch.numel()
        return {"steps": rollout.numel(), "updates": optimizer_steps(self.optimizer) - before, "rows": rows}

    def close(self):
        self.collector.shutdown()
