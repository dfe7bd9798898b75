"""Declares the groups of settings that say what is learned, and from which data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import nn

from paceline.nn.networks import ACTIVATIONS
from paceline.nn.normalizer import CLIP
from paceline.settings.fields import Group, group, setting

EncoderFactory = Callable[..., nn.Module]
"""Builds a user's encoder from the observation space and the `encoder_kwargs`."""


@dataclass(frozen=True)
class NetSettings(Group):
    """The networks and their training."""

    CHANGEABLE = ("lr", "lr_schedule", "max_grad_norm")
    INHERITED = (
        *("hidden", "critic_hidden", "activation", "layer_norm"),
        *("encoder", "encoder_kwargs", "encoder_train_mode", "normalize_obs", "normalize_reward"),
        "clip_obs",
    )

    lr: float = setting(1e-3, "the learning rate", least=0)
    gamma: float = setting(0.99, "the discount factor", least=0, most=1)
    hidden: tuple[int, ...] = setting((64, 64), "the layer widths of the MLPs", least=1)
    critic_hidden: tuple[int, ...] | None = setting(
        None, "other widths for the critics; auto is hidden", least=1
    )
    activation: str = setting("tanh", f"one of {', '.join(ACTIVATIONS)}", choices=tuple(ACTIVATIONS))
    layer_norm: bool = setting(False, "put a LayerNorm before each activation")
    encoder: EncoderFactory | None = setting(
        None, "file.py:name, which builds your own module before the MLPs, given the space", code=True
    )
    encoder_kwargs: dict[str, object] = setting({}, "more arguments for the encoder, as name=value ...")
    encoder_train_mode: bool = setting(
        True, "let the encoder's BatchNorm, Dropout and the like train; otherwise it stays in eval mode"
    )
    normalize_obs: bool = setting(True, "standardise observations by running statistics")
    clip_obs: float = setting(CLIP, "the deviations at which standardised observations are clipped", above=0)
    normalize_reward: bool = setting(True, "scale rewards by running statistics")
    optimizer: Literal["adam", "adamw", "rmsprop"] = setting("adam", "adam, adamw or rmsprop")
    weight_decay: float | None = setting(None, "auto is 0.01 for adamw, and otherwise 0", least=0)
    lr_schedule: Literal["constant", "linear", "cosine", "adaptive"] = setting(
        "constant", "constant; linear or cosine, down to 0; or for PPO adaptive, by the KL divergence"
    )
    max_grad_norm: float | None = setting(None, "the norm that gradients are clipped to", above=0)

    @property
    def critic_widths(self) -> tuple[int, ...]:
        """Is `critic_hidden`, or `hidden` if that is left to `auto`."""
        return self.hidden if self.critic_hidden is None else self.critic_hidden

    @property
    def schedule(self) -> str:
        """Is the `lr_schedule`."""
        return self.lr_schedule


@dataclass(frozen=True)
class ActorCriticSettings(Group):
    """The actor and the critic."""

    CHANGEABLE = ("entropy_coef", "value_coef")
    INHERITED = ("share", "log_std", "tanh_mean")

    entropy_coef: float = setting(0.0, "the weight of the entropy bonus", least=0)
    value_coef: float = setting(0.5, "the weight of the value loss", least=0)
    log_std: float = setting(0.0, "continuous actions' initial log std, with bounds scaled to -1..1")
    tanh_mean: bool = setting(False, "put bounded actions' mean through tanh, as bc does")
    critic_init: Literal["orthogonal", "uniform"] = setting(
        "orthogonal", "the critic's first weights: orthogonal, or uniform as in torch, which are smaller"
    )
    share: Literal["encoder", "all", "nothing"] = setting(
        "encoder", "what actor and critic share: the encoder, all but their last layers, or nothing"
    )


@dataclass(frozen=True)
class AdvantageSettings(Group):
    """Advantages and memory."""

    CHANGEABLE = ("lam",)
    INHERITED = ("recurrent", "memory_size")

    lam: float = setting(0.95, "GAE's lambda", least=0, most=1)
    recurrent: Literal["gru", "lstm"] | None = setting(None, "make the policy recurrent: gru or lstm")
    memory_size: int = setting(64, "the hidden size of the GRU or LSTM", least=1, most=2**15)
    sequence_length: int | None = setting(
        None, "steps of backpropagation through time; it divides rollout_steps, and auto is up to 16", least=1
    )


@dataclass(frozen=True)
class AdaptationSettings(Group):
    """What adapts during the run. By default, each does unless gamma, lam or log_std is given."""

    adapt_gamma: bool = setting(False, "fit the horizon to the episodes' length, with gamma as the bound")
    center_rewards: bool = setting(False, "take the mean out of the rewards, which a long horizon needs")
    damp_advantages: bool = setting(False, "do not scale up advantages while rewards are all alike")
    final_lam: float | None = setting(
        None, "the value that lam moves to over the run, unless episodes terminate", least=0, most=1
    )
    noise_color: float | None = setting(
        0.0,
        "the action noise's correlation in time, which fades: 0 is white, 1 pink, and auto measures the env",
        least=0,
        most=2,
    )


@dataclass(frozen=True)
class BufferSettings(Group):
    """Filling replay."""

    CHANGEABLE = ("publish_every", "save_replay")

    buffer_size: int | None = setting(
        None,
        "transitions that replay holds; auto is a million, or as many observations as take 3 GB",
        least=2,
    )
    warmup_steps: int = setting(1000, "random steps before learning starts", least=0)
    warmup_hold: int = setting(1, "steps that each warm-up action is held for, on average", least=1)
    background: bool = setting(False, "have the workers fill replay while the learner trains")
    publish_every: int = setting(20, "in the background, updates between sending out the weights", least=1)
    save_replay: bool = setting(True, "keep replay in checkpoints; without it, a resumed run refills it")


@dataclass(frozen=True)
class SampleSettings(Group):
    """Sampling."""

    CHANGEABLE = ("batch_size",)

    batch_size: int = setting(128, "samples in each minibatch", least=1)
    n_step: int = setting(1, "the n of n-step returns", least=1, most=1000)
    prioritized: bool = setting(False, "prioritized replay, by TD error")
    priority_alpha: float = setting(0.6, "the exponent of the priorities", least=0)
    priority_beta: float = setting(0.4, "the importance-sampling exponent, which rises to 1", least=0, most=1)


@dataclass(frozen=True)
class ReplaySettings(Group):
    """Sampling."""

    updates_per_step: float = setting(1.0, "updates for each env step", above=0)
    device_replay: bool | None = setting(
        None, "keep replay on the GPU; auto does with a GPU simulator, if it fits in half the free memory"
    )
    sample: SampleSettings = group()
    buffer: BufferSettings = group()


@dataclass(frozen=True)
class DatasetReadingSettings(Group):
    """Reading the dataset."""

    CHANGEABLE = ("dataset_transformed", "dataset_ignore")

    columns: dict[str, str | list[str]] = setting(
        {},
        "a table's columns, as obs=A,B,stock_* action=C reward=D; also episode=, time=, terminated= and "
        "truncated=",
    )
    dataset_transformed: bool | None = setting(
        None,
        "the dataset has been through the run's wrappers and transforms already; auto goes by the dataset",
    )
    dataset_ignore: tuple[str, ...] = setting((), "arrays of a .npz or .hdf5 file to leave out")


@dataclass(frozen=True)
class DatasetSettings(Group):
    """Sampling."""

    CHANGEABLE = ("dataset",)

    dataset: str | None = setting(
        None, "a .csv, .parquet, .npz or .hdf5 file, or a local Minari dataset's id or folder"
    )
    holdout: float | None = setting(
        None,
        "the share of episodes kept from training, to judge the policy on; auto is 0.2 with no env, else 0",
        least=0,
        most=0.9,
    )
    discrete_actions: bool | None = setting(
        None, "with no env, take the actions as choices; auto does for text and for a few whole numbers"
    )
    reading: DatasetReadingSettings = group()
    sample: SampleSettings = group()


@dataclass(frozen=True)
class DemonstrationSettings(Group):
    """Demonstrations."""

    CHANGEABLE = ("dataset", "dataset_share")

    dataset: str | None = setting(
        None, "steps to replay beside the run's own: a .csv, .parquet, .npz or .hdf5 file, or Minari's"
    )
    dataset_share: float = setting(0.5, "the share of each batch that is from the dataset", above=0, most=1)
    reading: DatasetReadingSettings = group()


@dataclass(frozen=True)
class HindsightSettings(Group):
    """Goals."""

    CHANGEABLE = ("hindsight_share",)

    hindsight: bool = setting(False, "replay steps as if the goal had been what was achieved later (HER)")
    hindsight_share: float = setting(0.8, "the share of each batch that is relabelled", least=0, most=1)


@dataclass(frozen=True)
class MemorySettings(Group):
    """Memory."""

    INHERITED = ("recurrent", "memory_size")

    recurrent: Literal["gru", "lstm"] | None = setting(None, "make the policy recurrent: gru or lstm")
    memory_size: int = setting(64, "the hidden size of the GRU or LSTM", least=1, most=2**15)
    sequence_length: int = setting(8, "steps of backpropagation through time", least=1, most=1000)
    burn_in: int = setting(
        4, "steps before each sequence that only refresh the stored state", least=0, most=1000
    )
