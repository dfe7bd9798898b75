"""What both Dreamers can be told. The defaults are the small preset, which learns on two CPU cores."""

import dataclasses
from typing import Any, Literal, Self

from gymnasium import Space

from paceline import spaces
from paceline.envs import BatchedEnv, sources, transforms
from paceline.errors import UsageError
from paceline.settings.fields import setting
from paceline.training.loops.replay import CollectingSettings
from paceline.update.update import INDUCTOR


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorldSettings(CollectingSettings):
    UPDATES_TO_REPAY_COMPILING = 2000

    steps: int = 30_000
    background: bool = True
    publish_every: int = 10
    rollout_steps: int = 16
    warmup_steps: int = 500
    train_ratio: float = setting(64, "steps replayed for each step collected", above=0)
    batch_size: int = setting(16, "sequences per update", least=1)
    sequence_length: int = setting(16, "observations in each", least=2)
    horizon: int = setting(10, "steps to imagine from each of those", least=2)
    gamma: float = setting(0.99, "the discount", least=0, most=1)
    lam: float = setting(0.95, "the lambda of imagined returns", least=0, most=1)
    normalize_obs: bool = setting(True, "standardise observations other than images by running statistics")
    normalize_reward: bool = setting(True, "scale rewards by running statistics")
    vector_weight: float = setting(
        1.0, "the weight of reconstructing observations other than images", least=0
    )
    image_weight: float = setting(10.0, "the weight of reconstructing images", least=0)
    reward_weight: float = setting(1.0, "the weight of predicting rewards", least=0)
    continue_weight: float = setting(1.0, "the weight of predicting that an episode goes on", least=0)
    free_nats: float = setting(1.0, "the KL divergence that costs nothing", least=0)
    memory_size: int = setting(128, "units of the recurrent state", least=1)
    latents: int = setting(16, "stochastic variables in the state", least=1)
    rssm_units: int = setting(64, "the width of the layers around those", least=1)
    units: int = setting(64, "the width of all other dense layers", least=1)
    encoder_layers: int = setting(2, "hidden layers that encode, and that decode, a vector", least=1)
    reward_layers: int = setting(1, "hidden layers of the reward and continue heads", least=0)
    actor_layers: int = setting(2, "hidden layers of the actor", least=0)
    value_layers: int = setting(2, "hidden layers of the critic", least=0)
    convolutions: Literal["strided", "v1", "v3"] = setting(
        "strided", "for images: strided (cheap), or a paper's, v1 or v3"
    )
    depth: int = setting(8, "their channels, which later layers multiply", least=1)
    image_size: int | None = setting(32, "the height and width to bring images to; none leaves them", least=8)
    fast_render: bool = setting(True, "draw dmc/ tasks without shadows, reflections and anti-aliasing")
    video: bool = setting(True, "with images, keep dreams.gif: real frames, reconstructed and imagined")
    compile_mode: Literal["default", "max-autotune"] = setting(
        "default", "Inductor's: default or max-autotune"
    )
    compile_losses: tuple[Literal["world", "actor", "value"], ...] = setting(
        ("world", "actor", "value"), "which to compile"
    )

    @property
    def update_ratio(self) -> float:
        return self.train_ratio / (self.batch_size * self.sequence_length)

    def is_small(self, observation_space: Space) -> bool:
        return self.memory_size <= 256 and not spaces.has_images(observation_space)

    @classmethod
    def preset_for(cls, env: Any, device: str) -> str:
        return "small" if device == "cpu" else "paper"

    @classmethod
    def defaults(cls, given: dict[str, Any], env: Any, device: str) -> dict[str, Any]:
        ready = {"background": False} if sources.is_ready(env) else {}
        defaults = super().defaults(ready | given, env, device) | ready
        if str(env).startswith("dmc/"):
            defaults["action_repeat"] = 4 if defaults["preset"] == "small" else 2
        return defaults | ({} if cls.read(defaults | given).collector == "local" else {"workers": 1})

    def resolved(self, observation_space: Space) -> Self:
        settings = super().resolved(observation_space)
        rows = self.num_envs * self.sequence_length
        if settings.buffer_size and settings.buffer_size < 2 * rows + 2:
            raise UsageError(
                f"Sequences of {self.sequence_length} from {self.num_envs} envs need a buffer_size of "
                f"at least {2 * rows + 2:,}, not {settings.buffer_size:,}."
            )
        if self.warmup_steps < rows:
            raise UsageError(
                f"warmup_steps must be at least {rows:,}, so that there is a sequence to learn from."
            )
        if self.compile_mode != "default":  # only Inductor has modes
            return dataclasses.replace(settings, compile_backend=self.compile_backend or INDUCTOR)
        return settings

    def env_options(self) -> dict[str, Any]:
        """Images are brought to size in the worker that steps the env, once, and stay `uint8`."""
        options = super().env_options()
        if self.pixels:
            options["env_kwargs"] = {
                "size": self.image_size or 64,
                "fast_render": self.fast_render,
            } | options["env_kwargs"]
        elif self.image_size:
            options["transforms"].append(self._resized)
        return options

    def _resized(self, env: BatchedEnv) -> BatchedEnv:
        return (
            transforms.Resize(self.image_size or 0)(env) if spaces.has_images(env.observation_space) else env
        )
