"""Settings: frozen dataclasses, filled by one reader from keywords, flags and files alike."""

import dataclasses
import decimal
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from paceline.envs import sources, transforms
from paceline.errors import UsageError, nearest

_TRUE, _FALSE, _NONE = (
    ("true", "yes", "on", "1"),
    ("false", "no", "off", "0"),
    ("none", "null", "auto", "~", ""),
)
_UNIONS = (types.UnionType, typing.Union)

_OTHERS_NAMES = {
    "learning_rate": "lr",
    "total_timesteps": "steps",
    "total_frames": "steps",
    "n_steps": "rollout_steps",
    "gae_lambda": "lam",
    "clip_range": "clip",
    "vf_coef": "value_coef",
    "net_arch": "hidden",
    "learning_starts": "warmup_steps",
    "train_freq": "rollout_steps",
    "gradient_steps": "updates_per_step",
}


def setting(
    default: Any,
    help: str,
    *,
    least: float = -math.inf,
    most: float = math.inf,
    above: float = -math.inf,
    code: bool = False,
) -> Any:
    """A field, with its line in `--help` and the range that its numbers must lie in.

    With `code`, it names a function or class as `file.py:name`, or from Python is one.
    """
    metadata = {"help": help, "least": least, "most": most, "above": above, "code": code}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What every algorithm has. A subclass changes a default by assigning a plain value to the field."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}
    """For each preset, what it changes."""
    # Inductor takes about 20 s (5 s once cached) and saves about 1 ms an update.
    UPDATES_TO_REPAY_COMPILING: ClassVar[int] = 20_000

    # What holds for the algorithms that have no such setting.
    collector = "local"
    background = False
    save_replay = True

    preset: Literal["classic", "mujoco", "atari"] | None = setting(
        None, "the defaults to start from: classic (those shown here), mujoco or atari; auto goes by the env"
    )
    steps: int = setting(100_000, "env steps to train for, over all envs", least=1)
    seed: int = setting(0, "the seed that all random streams come from", least=0)
    device: str = setting("auto", "where to train: cpu, cuda, cuda:1, or auto for the best one present")
    threads: int | None = setting(
        None, "torch's CPU threads; auto is 1 for small networks", least=1, most=1024
    )
    compile: bool | None = setting(None, "compile the update; auto does wherever that repays")
    compile_backend: str | None = setting(
        None, "native, inductor or another of torch.compile's; auto goes by the networks and the run's length"
    )
    cuda_graph: bool = setting(False, "capture the update as a CUDA graph")
    autocast: Literal["bfloat16", "float16"] | None = setting(None, "compute the loss in bfloat16 or float16")
    num_envs: int = setting(8, "envs that step side by side", least=1)
    workers: int = setting(0, "processes that step the envs; 0 steps them in this one", least=0)
    step_timeout: float | None = setting(None, "seconds after which a silent worker is an error", above=0)
    env_kwargs: dict[str, Any] = setting({}, "arguments of the env's constructor, as name=value ...")
    pixels: bool = setting(False, "observe a dmc/ task through its camera")
    action_repeat: int = setting(1, "simulator steps that each action is held for", least=1)
    step_limit: int | None = setting(None, "truncate episodes after this many steps", least=1)
    frame_stack: int = setting(1, "how many of the latest observations the policy sees", least=1, most=1000)
    eval_episodes: int = setting(10, "episodes of the evaluation after training", least=0)
    eval_every: int | None = setting(None, "steps between evaluations during training", least=1)
    checkpoint_every: int | None = setting(None, "steps between checkpoints; auto is 10% of the run", least=1)
    checkpoint_minutes: float = setting(15.0, "and at most this long between them", above=0)
    keep_checkpoints: int = setting(
        3, "how many of the latest checkpoints to keep, besides the best", least=1
    )
    stop_timeout: float = setting(
        20.0, "seconds that Ctrl-C or SIGTERM waits for a checkpoint to begin", above=0
    )
    log_every: int | None = setting(
        None, "steps between lines of metrics.jsonl; auto is 1% of the run", least=1
    )
    tensorboard: bool = setting(False, "log for TensorBoard too, into the run folder")
    wandb: str | None = setting(None, "log to this Weights & Biases project too")
    profile: bool = setting(False, "write Chrome traces into the run folder, and say where the time went")
    profile_skip: int = setting(5, "rounds of the loop to let pass first, from the first update", least=0)
    profile_warmup: int = setting(1, "rounds to run the profiler for without keeping them", least=0)
    profile_record: int = setting(3, "rounds to record", least=1)
    profile_workers: tuple[int, ...] = setting(
        (), "the collector's workers to trace as well, from 0", least=0
    )
    profile_shapes: bool = setting(False, "record tensors' shapes")
    profile_memory: bool = setting(False, "record allocations")
    profile_stacks: bool = setting(False, "record Python's stacks")
    profile_cuda: bool = setting(True, "record the GPU's kernels, if there is one")

    @property
    def planned_updates(self) -> int:
        raise NotImplementedError

    def is_small(self, observation_space: Any) -> bool:
        """Whether the networks are so small that a second thread costs more than it computes."""
        raise NotImplementedError

    def resolved(self, observation_space: Any) -> Self:
        """With whatever this class leaves to `auto` decided. It raises if settings do not go together."""
        return dataclasses.replace(
            self,
            log_every=self.log_every or max(self.steps // 100, 1),
            checkpoint_every=self.checkpoint_every or max(self.steps // 10, 1),
        )

    def env_options(self) -> dict[str, Any]:
        """For `make_env`."""
        steps = [
            transforms.ActionRepeat(self.action_repeat) if self.action_repeat > 1 else None,
            transforms.StepLimit(self.step_limit) if self.step_limit else None,
            transforms.FrameStack(self.frame_stack) if self.frame_stack > 1 else None,
        ]
        return {
            "transforms": [step for step in steps if step is not None],
            "env_kwargs": self.env_kwargs | ({"pixels": True} if self.pixels else {}),
        }

    @classmethod
    def preset_for(cls, env: Any, device: str) -> str:
        return sources.family_of(env)

    @classmethod
    def defaults(cls, given: dict[str, Any], env: Any, device: str) -> dict[str, Any]:
        """What comes between the fields' own defaults and the values that were `given`."""
        preset = cls.read(given).preset or cls.preset_for(env, device)
        return cls.PRESETS.get(preset, {}) | {"preset": preset}

    @classmethod
    def described(cls) -> dict[str, Mapping[str, Any]]:
        """Each setting's help and limits, from the class that declared them."""
        classes = [base for base in reversed(cls.__mro__) if dataclasses.is_dataclass(base)]
        return {f.name: f.metadata for base in classes for f in dataclasses.fields(base) if f.metadata}

    @staticmethod
    def own_name(name: str) -> str:
        """What to suggest for a name that is another library's."""
        return _OTHERS_NAMES.get(name, name)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Build settings from Python values or from text, such as `"3e-4"`. Anything amiss is an error."""
        fields, kinds = cls.described(), typing.get_type_hints(cls)
        parsed = {}
        for name, value in values.items():
            if name not in fields:
                raise UsageError(f"Unknown setting {name!r}.{nearest(cls.own_name(name), fields)}")
            try:
                parsed[name] = _convert(value, kinds[name], fields[name])
            except (ValueError, ArithmeticError):
                wanted = _describe(kinds[name], fields[name])
                raise UsageError(f"{name} must be {wanted}, not {value!r:.80}.") from None
        return cls(**parsed)


def _convert(value: Any, kind: Any, limits: Mapping[str, Any]) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    word = value.strip().lower() if isinstance(value, str) else value
    if limits.get("code") and callable(value):
        return value
    if origin in _UNIONS:
        return (
            None
            if value is None or (isinstance(word, str) and word in _NONE)
            else _convert(value, arguments[0], limits)
        )
    if origin is tuple:
        parts = word.strip("[]()").replace(",", " ").split() if isinstance(word, str) else value
        return tuple(
            _convert(part, arguments[0], limits)
            for part in (parts if isinstance(parts, list | tuple) else [parts])
        )
    if origin is dict and (isinstance(value, Mapping) or value is None or word == ""):
        return dict(value or {})
    if origin is Literal and word in arguments:
        return word
    if kind is bool and (word := str(word).lower()) in _TRUE + _FALSE:
        return word in _TRUE
    if kind is str and (isinstance(value, str | os.PathLike) or type(value).__name__ == "device"):
        return str(value)
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        number = decimal.Decimal(str(value).strip())
        in_range = (
            math.isfinite(number) and limits["least"] <= number <= limits["most"] and number > limits["above"]
        )
        if in_range and (kind is float or number == int(number)):
            return kind(number)
    raise ValueError


def _describe(kind: Any, limits: Mapping[str, Any]) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        return f"{_describe(arguments[0], limits)}, or none"
    if origin is tuple:
        return f"a list, each entry {_describe(arguments[0], limits)}"
    if origin is Literal:
        return " or ".join(arguments)
    nouns = {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "text",
        dict: "names with values",
    }
    phrases = {"above": "above", "least": "of at least", "most": "at most"}
    bounds = [f" {phrase} {limits[key]:g}" for key, phrase in phrases.items() if math.isfinite(limits[key])]
    return nouns[origin or kind] + " and".join(bounds)
