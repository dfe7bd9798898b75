"""SB3 and SBX, which share an interface, set up to do a job of ours."""

import ale_py
import flax.linen
import gymnasium
import jax
import sbx
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from benchmarks import encoders
from benchmarks.outcomes import optimizer_steps, parameter_count

LIBRARIES = {"SB3": stable_baselines3, "SBX": sbx}
_ACTIVATIONS = {
    "SB3": {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh},
    "SBX": {"relu": flax.linen.relu, "tanh": flax.linen.tanh},
}


class BaselinesLoop:
    def __init__(self, library, job):
        settings = job.settings
        is_atari = settings.get("preset") == "atari"
        env = (_atari_env if is_atari else make_vec_env)(job.env, settings["num_envs"], seed=0)
        if settings["normalize_obs"]:
            env = VecNormalize(env, norm_reward=settings["normalize_reward"])
        self.model = getattr(LIBRARIES[library], job.algorithm.upper())(
            "CnnPolicy" if is_atari else "MlpPolicy",
            env,
            learning_rate=settings["lr"],
            gamma=settings["gamma"],
            batch_size=settings["batch_size"],
            policy_kwargs=_policy_options(library, job),
            seed=0,
            device="cpu",
            **_algorithm_options(job),
        )
        self.parameters = _parameters(self.model)
        self._rows = 0
        self._count_rows(self.model.rollout_buffer if job.algorithm == "ppo" else self.model.replay_buffer)

    def take(self, steps):
        self.model.learn(steps, reset_num_timesteps=False, log_interval=None)

    def counts(self):
        return {"steps": self.model.num_timesteps, "updates": _updates(self.model), "rows": self._rows}

    def close(self):
        self.model.env.close()

    def _count_rows(self, buffer):
        gather = buffer._get_samples

        def counted(indices, *arguments, **options):
            self._rows += len(indices)
            return gather(indices, *arguments, **options)

        buffer._get_samples = counted


class _Extractor(BaseFeaturesExtractor):
    def __init__(self, space, encoder):
        super().__init__(space, encoders.WIDTH)
        self.encoder = encoder(space)

    def forward(self, obs):
        return self.encoder(obs)


def _atari_env(name, count, seed):
    """SB3's own preprocessing, with whole games as episodes, as ours has."""
    gymnasium.register_envs(ale_py)
    options = {"env_kwargs": {"frameskip": 1}, "wrapper_kwargs": {"terminal_on_life_loss": False}}
    return VecFrameStack(make_atari_env(name, count, seed, **options), 4)


def _policy_options(library, job):
    settings = job.settings
    options = {
        "net_arch": list(settings["hidden"]),
        "activation_fn": _ACTIVATIONS[library][settings["activation"]],
    }
    if "log_std" in settings:
        options["log_std_init"] = settings["log_std"]
    if "encoder" in settings:
        options["features_extractor_class"] = _Extractor
        options["features_extractor_kwargs"] = {"encoder": settings["encoder"]}
    if library == "SB3":
        options["optimizer_kwargs"] = {"fused": True, "eps": 1e-5 if job.algorithm == "ppo" else 1e-8}
    return options


def _algorithm_options(job):
    settings = job.settings
    if job.algorithm == "ppo":
        return {
            "n_steps": settings["rollout_steps"],
            "n_epochs": settings["epochs"],
            "gae_lambda": settings["lam"],
            "clip_range": settings["clip"],
            "ent_coef": settings["entropy_coef"],
            "vf_coef": settings["value_coef"],
            "max_grad_norm": settings["max_grad_norm"],
        }
    options = {
        "buffer_size": settings.get("buffer_size", settings["steps"]),
        "learning_starts": settings["warmup_steps"],
        "train_freq": settings["rollout_steps"],
        "gradient_steps": round(job.rollout * settings["updates_per_step"]),
    }
    if job.algorithm == "sac":
        return options | {"tau": settings["tau"], "ent_coef": f"auto_{settings['alpha']}"}
    return options | {
        "n_steps": settings["n_step"],
        "target_update_interval": round(settings["target_every"] / settings["updates_per_step"]),
        "exploration_initial_eps": settings["epsilon"],
        "exploration_final_eps": settings["epsilon"],
    }


def _jax_states(model):
    places = [(model.policy, name) for name in ("actor_state", "vf_state", "qf_state")]
    return [getattr(*place) for place in [*places, (model, "ent_coef_state")] if hasattr(*place)]


def _parameters(model):
    """How many are trained, with SAC's temperature."""
    if states := _jax_states(model):
        return sum(leaf.size for leaf in jax.tree.leaves([state.params for state in states]))
    if isinstance(model, stable_baselines3.SAC):
        return parameter_count(model.actor, model.critic) + model.log_ent_coef.numel()
    return parameter_count(getattr(model, "q_net", model.policy))


def _updates(model):
    """As the optimiser counts them. PPO's own `_n_updates` counts epochs."""
    if states := _jax_states(model):
        return int(states[0].step)
    return optimizer_steps(getattr(model, "critic", model.policy).optimizer)
