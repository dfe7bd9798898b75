import functools
import itertools

import jax
import sbx
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.outcomes import counting, parameter_count
from benchmarks.rivals.dreamer import torchrl_update
from benchmarks.rivals.losses import torchrl_part
from benchmarks.workloads.training import PPO_STEPS, SAC_STEPS, and_size, seconds_to_475

LIBRARIES = {"SB3": stable_baselines3, "SBX": sbx}


def _size(model):
    policy = model.policy
    if hasattr(policy, "actor_state"):
        critic = getattr(policy, "qf_state", None) or policy.vf_state
        return sum(leaf.size for leaf in jax.tree.leaves([policy.actor_state.params, critic.params]))
    return (
        parameter_count(policy.actor, policy.critic) if hasattr(policy, "critic") else parameter_count(policy)
    )


def _learning(bench, name, model, steps, target):
    learn = functools.partial(model.learn, steps, reset_num_timesteps=False)
    counted = counting(learn, steps=lambda: model.num_timesteps, updates=lambda: model._n_updates)
    bench.peer(name, counted, and_size(_size(model)), target)


def _warmed_sac(library, width, size):
    options = {"batch_size": size, "learning_starts": 500, "policy_kwargs": {"net_arch": [width] * 2}}
    return library.SAC("MlpPolicy", "HalfCheetah-v5", buffer_size=100_000, device="cpu", **options).learn(502)


def sac_update(bench, width, size, mode, ours):
    """TorchRL's networks are copies of ours, and the losses group checks its values."""
    target = 2 if width == 256 else 3 if mode == "eager" else 5
    bench.peer(
        "TorchRL", torchrl_part("SAC", "update", mode, ours)[0], bench.sides["Paceline"].outcome, target
    )
    name = "SB3" if mode == "eager" else "SBX"
    model = _warmed_sac(LIBRARIES[name], width, size)
    counted = counting(functools.partial(model.train, 1, size), updates=lambda: model._n_updates)
    bench.peer(name, counted, and_size(_size(model)), 1 if name == "SBX" else None)


def sac_steps(bench, width, size):
    for name, target in (("SB3", None), ("SBX", 2 if width == 64 else 1.5)):
        _learning(bench, name, _warmed_sac(LIBRARIES[name], width, size), SAC_STEPS, target)


def _zoo_ppo(library, seed, learning_rate, **more):
    settings = {"n_steps": 32, "n_epochs": 20, "gae_lambda": 0.8, "batch_size": 256, "gamma": 0.98, **more}
    env = make_vec_env("CartPole-v1", 8, seed=seed)
    return library.PPO("MlpPolicy", env, learning_rate=learning_rate, seed=seed, device="cpu", **settings)


def ppo_steps(bench, compile):
    for name, target in (("SB3", 5), ("SBX", 3)):
        _learning(bench, name, _zoo_ppo(LIBRARIES[name], 0, 1e-3), PPO_STEPS, target if compile else None)


def time_to_475(bench):
    def solve():
        model = _zoo_ppo(
            stable_baselines3, next(seeds), lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left
        )
        return seconds_to_475(
            lambda look: model.learn(100_000, lambda *_: look(model.num_timesteps)),
            lambda obs: model.predict(obs.numpy(), deterministic=True)[0],
        )

    seeds = itertools.count()
    bench.peer("SB3", solve, lambda _: "solved", 4)


def dreamer_update(bench, compile, device):
    for step_is_compiled in {False, compile}:
        update, sizes = torchrl_update(step_is_compiled, device)
        name = "TorchRL" + " with its step compiled" * step_is_compiled
        bench.peer(name, update, lambda _, sizes=sizes: sizes, 2 if compile else None, tolerance=0.02)
