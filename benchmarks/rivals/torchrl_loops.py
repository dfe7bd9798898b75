"""Training loops of TorchRL's parts, arranged as in its own scripts, with the whole update compiled."""

import gymnasium
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import collectors, compile_with_warmup, data, envs, modules, objectives

from benchmarks.outcomes import optimizer_steps, parameter_count
from benchmarks.rivals.losses import Halves, WithDeviation, total_of


def torchrl_loop(job):
    torch.compiler.reset()
    torch.manual_seed(0)
    return {"ppo": _PPO, "sac": _SAC, "dqn": _DQN}[job.algorithm](job)


def vector_env(name, count):
    """Gymnasium's own batch, which TorchRL steps faster than its `SerialEnv`."""
    batch = gymnasium.make_vec(name, count, "sync", {"autoreset_mode": "SameStep"})
    return envs.GymWrapper(batch, categorical_action_encoding=True)


class _Loop:
    """A subclass builds its networks and calls `start`, and says how to `learn` from a rollout."""

    def __init__(self, job):
        self.job, self.settings = job, job.settings
        if (count := self.settings["num_envs"]) > 1:
            self.env = vector_env(job.env, count)
        else:
            self.env = envs.GymEnv(job.env, categorical_action_encoding=True, disable_env_checker=True)
        if self.env.observation_spec["observation"].dtype == torch.float64:
            self.env = self.env.append_transform(envs.DoubleToFloat(["observation"]))
        if self.settings["normalize_obs"]:
            self.env = self.env.append_transform(envs.VecNormV2(["observation"], reduce_batch_dims=True))
        self.env.set_seed(0)
        self.inputs = self.env.observation_spec["observation"].shape[-1]
        self.actions = self.env.action_spec_unbatched
        self.steps = self.rows = 0

    def mlp(self, inputs, outputs):
        activation = {"relu": nn.ReLU, "tanh": nn.Tanh}[self.settings["activation"]]
        return modules.MLP(inputs, outputs, num_cells=self.settings["hidden"], activation_class=activation)

    def start(self, policy, loss, sampler=None, capacity=None, after_step=None):
        settings, trained = self.settings, [p for p in loss.parameters() if p.requires_grad]
        self.parameters = parameter_count(loss)
        self.optimizer = optimizer = torch.optim.Adam(trained, settings["lr"], fused=True)
        max_grad_norm = settings.get("max_grad_norm")

        def update(batch):
            total_of(loss, batch).backward()
            if max_grad_norm:
                nn.utils.clip_grad_norm_(trained, max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            if after_step:
                after_step()

        self._update = compile_with_warmup(update)
        self.buffer = data.ReplayBuffer(
            storage=data.LazyTensorStorage(capacity or settings["steps"]),
            sampler=sampler,
            batch_size=settings["batch_size"],
        )
        self.collector = collectors.Collector(
            self.env,
            policy,
            frames_per_batch=self.job.rollout,
            init_random_frames=settings.get("warmup_steps"),
            compile_policy=True,
            track_traj_ids=False,
        )
        self._rollouts = iter(self.collector)

    def update(self, batch):
        self.rows += batch.numel()
        self._update(batch)

    def take(self, steps):
        for _ in range(steps // self.job.rollout):
            rollout = next(self._rollouts)
            self.steps += rollout.numel()
            self.learn(rollout)

    def counts(self):
        return {"steps": self.steps, "updates": optimizer_steps(self.optimizer), "rows": self.rows}

    def close(self):
        self.collector.shutdown()


class _PPO(_Loop):
    def __init__(self, job):
        super().__init__(job)
        settings = self.settings
        if isinstance(self.actions, data.Categorical):
            network, keys, kind = (
                self.mlp(self.inputs, self.actions.n),
                ["logits"],
                torch.distributions.Categorical,
            )
        else:
            size = self.actions.shape[-1]
            network = nn.Sequential(self.mlp(self.inputs, size), WithDeviation(size))
            nn.init.constant_(network[1].log_std, settings["log_std"])
            keys, kind = ["loc", "scale"], modules.IndependentNormal
        actor = modules.ProbabilisticActor(
            TensorDictModule(network, ["observation"], keys),
            keys,
            distribution_class=kind,
            return_log_prob=True,
        )
        critic = modules.ValueOperator(self.mlp(self.inputs, 1))
        self.advantage = objectives.value.GAE(
            gamma=settings["gamma"], lmbda=settings["lam"], value_network=critic
        )
        loss = objectives.ClipPPOLoss(
            actor,
            critic,
            clip_epsilon=settings["clip"],
            entropy_bonus=bool(settings["entropy_coef"]),
            entropy_coeff=settings["entropy_coef"],
            critic_coeff=settings["value_coef"],
            loss_critic_type="l2",
            normalize_advantage=True,
        )
        self.start(actor, loss, data.SamplerWithoutReplacement(), job.rollout)

    def learn(self, rollout):
        # Once for a rollout, as on the other sides. TorchRL's scripts do it for each epoch.
        with torch.no_grad():
            rollout = self.advantage(rollout)
        needed = ("observation", "action", "action_log_prob", "advantage", "value_target")
        self.buffer.extend(rollout.select(*needed).reshape(-1))
        for _ in range(self.settings["epochs"]):
            for batch in self.buffer:
                self.update(batch)


class _OffPolicy(_Loop):
    def learn(self, rollout):
        self.buffer.extend(rollout.select("observation", "action", "next"))
        if self.steps > self.settings["warmup_steps"]:
            for _ in range(round(self.job.rollout * self.settings["updates_per_step"])):
                self.update(self.buffer.sample())


class _SAC(_OffPolicy):
    def __init__(self, job):
        super().__init__(job)
        settings, size = self.settings, self.actions.shape[-1]
        network = nn.Sequential(self.mlp(self.inputs, 2 * size), Halves())
        actor = modules.ProbabilisticActor(
            TensorDictModule(network, ["observation"], ["loc", "scale"]),
            ["loc", "scale"],
            spec=self.actions,
            distribution_class=modules.TanhNormal,
            distribution_kwargs={"low": self.actions.space.low, "high": self.actions.space.high},
            default_interaction_type=envs.ExplorationType.RANDOM,
        )
        critic = modules.ValueOperator(self.mlp(self.inputs + size, 1), ["observation", "action"])
        loss = objectives.SACLoss(actor, critic, loss_function="l2", alpha_init=settings["alpha"])
        loss.make_value_estimator(gamma=settings["gamma"])
        self.start(actor, loss, after_step=objectives.SoftUpdate(loss, tau=settings["tau"]).step)


class _DQN(_OffPolicy):
    def __init__(self, job):
        super().__init__(job)
        settings = self.settings
        greedy = modules.QValueActor(self.mlp(self.inputs, self.actions.n), spec=self.actions)
        exploring = modules.EGreedyModule(self.actions, settings["epsilon"], settings["epsilon"])
        loss = objectives.DQNLoss(greedy, loss_function="smooth_l1", action_space="categorical")
        loss.make_value_estimator(gamma=settings["gamma"])
        self.targets = objectives.HardUpdate(loss, value_network_update_interval=settings["target_every"])
        self.start(TensorDictSequential(greedy, exploring), loss)

    def update(self, batch):
        super().update(batch)
        self.targets.step()  # it counts in Python, which would have the update compiled again and again
