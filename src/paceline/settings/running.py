"""Declares the groups of settings that say how a run is carried out, whatever it learns."""

from dataclasses import dataclass
from typing import Literal

from paceline.envs.calls import Call
from paceline.envs.scripted import PolicyLike
from paceline.envs.sources import EnvLike
from paceline.settings.fields import Group, group, setting


@dataclass(frozen=True)
class EnvSettings(Group):
    """The env."""

    CHANGEABLE = ("env_kwargs", "step_timeout", "action_masks", "compile_env")
    INHERITED = (
        *("wrappers", "transforms", "actor_keys", "critic_keys", "frame_stack", "action_repeat"),
        *("action_bounds", "read_as", "action_masks", "key_order", "standard_atari", "pixels"),
    )
    RANK = 2

    env_kwargs: dict[str, object] = setting({}, "arguments of the env's constructor, as name=value ...")
    wrappers: tuple[Call, ...] = setting(
        (), "Gymnasium wrappers for each env, as module:Name ..., the innermost first", code=True
    )
    transforms: tuple[Call, ...] = setting(
        (), "transforms to apply after the wrappers, by name or as file.py:Name", code=True
    )
    actor_keys: tuple[str, ...] | None = setting(
        None, "the observation's keys that the actor reads; auto is all"
    )
    critic_keys: tuple[str, ...] | None = setting(
        None, "the observation's keys that the critic reads; auto is all"
    )
    frame_stack: int = setting(1, "how many of the latest observations the policy sees", least=1, most=1000)
    action_repeat: int = setting(1, "simulator steps that each action is held for", least=1)
    action_bounds: tuple[float, ...] | None = setting(
        None, "bounds for continuous actions that lack them, as SAC needs: LOW HIGH, or one number for both"
    )
    step_limit: int | None = setting(None, "truncate episodes after this many steps", least=1)
    read_as: dict[str, str] = setting(
        {},
        "how the networks read an observation's parts, as key=vector, raw (not standardised), grid or image",
    )
    action_masks: bool | None = setting(
        None, "obey the masks in info['action_mask'] or action_masks(); auto does if the env gives any"
    )
    key_order: tuple[str, ...] = setting(
        (), "the order in which the networks take Dict keys; a run records its env's, and keeps to it"
    )
    standard_atari: bool = setting(True, "apply the standard Atari preprocessing to any Atari id")
    standard_simulator: bool | None = setting(
        None, "end and restart episodes as a robot simulator's own baselines do; auto does in a new run"
    )
    pixels: bool = setting(False, "observe a dmc/ task through its camera")
    compile_env: bool = setting(
        False, "compile the step of a Gymnasium env in Python and NumPy to machine code"
    )
    step_timeout: float | None = setting(None, "seconds after which a silent worker is an error", above=0)


@dataclass(frozen=True)
class TeamSettings(Group):
    """Several agents."""

    CHANGEABLE = ("self_play_every",)
    INHERITED = ("agent_groups", "share_policy", "agent_ids", "agent_order")
    RANK = 2

    agent_groups: dict[str, object] = setting(
        {},
        "agents that share a policy, as group=agent,agent or group=pattern* ...; others are grouped by space",
    )
    share_policy: bool = setting(True, "let agents with the same spaces share a policy")
    agent_ids: bool = setting(False, "add each agent's number to its observation, so that they can differ")
    agent_order: tuple[str, ...] = setting(
        (), "the order in which agents are numbered; a run records possible_agents, and keeps to it"
    )
    opponent: PolicyLike | None = setting(
        None, "in a game of two sides, train against this policy: random, file.py:name or a run", policy=True
    )
    self_play: bool = setting(False, "in a game of two sides, train against past snapshots of the policy")
    self_play_pool: int = setting(
        8, "snapshots to keep, of which one stays the first policy", least=2, most=100
    )
    self_play_every: int | None = setting(None, "steps between snapshots; auto is 4% of the run", least=1)
    self_play_latest: float = setting(0.5, "the share of games against the present policy", least=0, most=1)


@dataclass(frozen=True)
class ImageSettings(Group):
    """Images."""

    INHERITED = ("image_size", "fast_render")
    RANK = 2

    image_size: int | None = setting(
        32, "the height and width to bring images to; none leaves them", least=8, most=4096
    )
    fast_render: bool = setting(True, "draw dmc/ tasks without shadows, reflections and anti-aliasing")


@dataclass(frozen=True)
class ReportSettings(Group):
    """Evaluation, logs and checkpoints."""

    RANK = 2

    eval_episodes: int = setting(10, "episodes of the evaluation after training", least=0, most=10**6)
    eval_every: int | None = setting(None, "steps between evaluations during training", least=1)
    eval_env: EnvLike | None = setting(None, "another env to evaluate in, such as held-out levels", code=True)
    eval_env_kwargs: dict[str, object] = setting(
        {}, "eval_env's arguments, as name=value ...; without an eval_env, changes to env_kwargs"
    )
    info_keys: tuple[str, ...] = setting(
        (), "entries of the env's info to log at episodes' ends, as info/KEY"
    )
    callbacks: tuple[Call, ...] = setting(
        (), "functions to call after each line of metrics, as file.py:name ...", code=True
    )
    best_by: str | None = setting(
        None, "the metric whose highest value marks the best checkpoint, or min:NAME; auto is the return"
    )
    log_every: int | None = setting(None, "steps between lines of metrics.jsonl; auto is 1% of all", least=1)
    tensorboard: bool = setting(False, "log for TensorBoard too, into the run folder")
    wandb: str | None = setting(None, "log to this Weights & Biases project too")
    checkpoint_every: int | None = setting(None, "steps between checkpoints; auto is 10% of the run", least=1)
    checkpoint_minutes: float = setting(15.0, "the most minutes between checkpoints", above=0)
    keep_checkpoints: int = setting(3, "recent checkpoints to keep, besides the best", least=1)
    stop_timeout: float = setting(
        20.0, "seconds that Ctrl-C or SIGTERM waits for a checkpoint to begin", above=0
    )


@dataclass(frozen=True)
class StartSettings(Group):
    """Starting from another run."""

    CHANGEABLE = ("init_from",)
    RANK = 2

    init_from: str | None = setting(
        None, "a run or a policy file whose actor, critics, normalisers and network settings to start from"
    )
    init_checkpoint: str = setting("latest", "which of its checkpoints: latest, best or a step")
    init_critics: bool = setting(True, "load that run's critics and reward scale too")


@dataclass(frozen=True)
class ComputeSettings(Group):
    """How updates are computed."""

    RANK = 3

    threads: int | None = setting(
        None, "CPU threads for updates; auto is 1 or 2 for small nets", least=1, most=1024
    )
    compile: bool | None = setting(None, "compile the update; auto does if that saves time overall")
    compile_backend: str | None = setting(
        None,
        "native, inductor or another of torch.compile's; auto depends on the networks and the run's length",
    )
    cuda_graph: bool | None = setting(
        None, "capture updates, and rollouts of an env that allows it, as CUDA graphs; auto does on CUDA"
    )
    tf32: bool = setting(True, "on CUDA, let matrix products round their inputs to TensorFloat-32")
    autocast: Literal["bfloat16", "float16"] | None = setting(None, "compute the loss in bfloat16 or float16")


@dataclass(frozen=True)
class ProfileSettings(Group):
    """Profiling."""

    RANK = 4

    profile: bool = setting(False, "write Chrome traces into the run folder, and say where the time went")
    profile_skip: int = setting(5, "rounds to skip before profiling, from the first update", least=0)
    profile_warmup: int = setting(1, "rounds to run the profiler for without keeping them", least=0)
    profile_record: int = setting(3, "rounds to record", least=1)
    profile_workers: tuple[int, ...] = setting((), "the collector's workers to trace too, from 0", least=0)
    profile_shapes: bool = setting(False, "record tensors' shapes")
    profile_memory: bool = setting(False, "record allocations")
    profile_stacks: bool = setting(False, "record Python's stacks")
    profile_cuda: bool = setting(True, "record the GPU's kernels, if there is one")


@dataclass(frozen=True)
class RunSettings(Group):
    """The run."""

    CHANGEABLE = ("steps", "device", "learners", "learner_timeout")
    RANK = 0

    steps: int = setting(100_000, "env steps to train for, over all envs", least=1)
    seed: int = setting(0, "the seed that all random numbers come from", least=0)
    num_envs: int = setting(8, "the number of parallel envs", least=1, most=2**20)
    workers: int | None = setting(
        None,
        "processes that step the envs; 0 steps them in this one; auto adds some if that is faster and safe",
        least=0,
        most=4096,
    )
    learners: int = setting(
        1, "processes that train together, each with its share of the envs and batches", least=1, most=4096
    )
    learner_timeout: float = setting(
        600.0, "seconds that a learner waits for the others", above=0, most=10**6
    )
    device: str = setting(
        "auto", "cpu, cuda or cuda:1; auto is a GPU, unless the networks are small and the envs on the CPU"
    )
    preset: str | None = setting(
        None,
        "the defaults to start from: classic, mujoco, atari or locomotion; auto depends on the env",
        choices=("classic", "mujoco", "atari", "locomotion"),
    )
    env: EnvSettings = group()
    team: TeamSettings = group()
    report: ReportSettings = group()
    start: StartSettings = group()
    compute: ComputeSettings = group()
    profiling: ProfileSettings = group()


@dataclass(frozen=True)
class RaySettings(Group):
    """Collectors and learners on Ray."""

    RANK = 3

    ray_address: str | None = setting(
        None, "the cluster's HOST:PORT, or local for a private one; auto is the Ray that is running"
    )
    ray_async: bool = setting(False, "take Ray's rollouts asynchronously, as they are ready")
    ray_cpus: float = setting(1, "CPUs that each Ray worker reserves", least=0)
    ray_gpus: float = setting(0, "GPUs that each Ray worker reserves, and runs its policy on", least=0)
    ray_timeout: float = setting(60, "seconds that an actor may wait for room on the cluster", above=0)


@dataclass(frozen=True)
class CollectSettings(Group):
    """Collecting."""

    CHANGEABLE = ("max_restarts",)

    rollout_steps: int = setting(128, "steps per env between rounds of updates", least=1)
    collector: Literal["local", "sync", "async", "ray"] = setting(
        "local", "where the policy acts: local (here); in workers, sync or async; or on ray"
    )
    max_lag: int | None = setting(
        None, "versions of the weights by which async rollouts may lag; auto is twice the workers", least=1
    )
    max_restarts: int = setting(0, "how many of the collector's workers to replace if they fail", least=0)
    stagger_episodes: bool = setting(False, "randomise a robot simulator's first episode lengths")
    ray: RaySettings = group()

    @property
    def lags(self) -> bool:
        """Is true if rollouts may come from older weights."""
        return self.collector == "async" or (self.collector == "ray" and self.ray.ray_async)
