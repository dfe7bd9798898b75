"""Gathers what a user asks of a run: the algorithm, the env, and the settings from each place they give any.

Consent to someone else's folder is asked for here, and paths are made absolute here, once.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from paceline import datasets
from paceline.algorithms.catalogue import ALGORITHMS
from paceline.envs import references
from paceline.envs.calls import Call, with_stored_arguments
from paceline.envs.no_env import NO_ENV
from paceline.envs.scripted import is_scripted, names_code
from paceline.envs.sources import EnvLike
from paceline.errors import UsageError
from paceline.launch import given_files, logs_alone, start_source
from paceline.launch.algorithm_ref import AlgorithmRef
from paceline.launch.sb3 import zoo
from paceline.settings import NetSettings, Settings
from paceline.settings.learning import DatasetReadingSettings
from paceline.store import checkpoints, config_file, consent
from paceline.store.effects import POLICY_SETTINGS, Effect
from paceline.store.policy_file import StoredPolicy
from paceline.store.run_folder import RunConfig
from paceline.training.algorithm import Algorithm
from paceline.training.changes import allowed_changes

Values = Mapping[str, object]
"""Maps the names of settings to their values, which may still be text."""


@dataclasses.dataclass(frozen=True)
class Request:
    """Holds what the user asked for. `resolve` merges its three sets of values with the defaults."""

    algorithm: AlgorithmRef
    env: EnvLike
    flags: Values
    """These were given as flags or as keyword arguments."""
    file: Values = dataclasses.field(default_factory=dict)
    """These are from the config file, or from the `config.yaml` of the run that is resumed."""
    inherited: Values = dataclasses.field(default_factory=dict)
    """These are from the run that `init_from` names."""
    is_new: bool = True
    is_in_sweep: bool = False
    """In a sweep, a setting may have no effect, because the other runs may need it."""
    defaults_of: str | None = None
    """This names the earlier release whose defaults the run takes, since that release started its sweep."""
    has_chosen_threads: bool = False
    """This is true if the stored `threads` of a resumed run are its own choice, and not the user's."""
    home: Path = dataclasses.field(default_factory=Path.cwd)
    """This is the working directory at the time of the request. An env may change it later."""

    @classmethod
    def to_train(
        cls, algorithm: AlgorithmRef, env: EnvLike, flags: Values, config: RunConfig | None, trust: bool
    ) -> Self:
        """Returns the request for a new run."""
        kind, file = algorithm.settings_class, _values_of(config, algorithm, flags)
        require_consent_to_start(kind, {**file, **flags}, trust)
        inherited = _inherited_values(algorithm, {**file, **flags})
        return cls(algorithm, env, flags, file, inherited).with_absolute_paths().with_logs()

    @classmethod
    def to_resume(
        cls, algorithm: AlgorithmRef, env: EnvLike, flags: Values, config: RunConfig, trust: bool
    ) -> Self:
        """Returns the request to go on with a stored run. It raises if a flag changes what may not change."""
        kind = algorithm.settings_class
        _require_same_algorithm(config, algorithm)
        stored = stored_settings(kind, config)
        before, after = stored.flat(), kind.read({**config.values, **flags}).flat()
        for name in flags:
            if kind.described()[name].code and kind.described()[name].takes_names:
                after[name] = with_stored_arguments(after[name], before[name])
        allowed_changes(before, after, stored.changeable())
        if (before["opponent"] is None) != (after["opponent"] is None):
            raise UsageError(
                "A resumed run can change its opponent, but not gain or lose one. Use --init-from."
            )
        _require_consent_to_policies(after, trust)
        changes = {name: after[name] for name in flags}
        if (config.env == NO_ENV) != _is_no_env(env):
            raise UsageError("A resumed run cannot gain or lose its env. Use --eval-env, or --init-from.")
        file = config.values | given_files.frame_in(config.path.parent, config.values)
        is_chosen = config_file.has_note(config.path, config_file.THREADS_NOTE.format(before["threads"]))
        return (
            cls(algorithm, env, changes, file, is_new=False, has_chosen_threads=is_chosen)
            .with_absolute_paths()
            .with_logs(config.path.parent)
        )

    @classmethod
    def for_help(cls, algorithm: AlgorithmRef, env: str | None, flags: Values, config: str | None) -> Self:
        """Returns a request that leaves out all code which a run's folder names, whether trusted or not."""
        harmless = read_config_for(Path(config), algorithm.name, env).without_effects() if config else None
        if harmless and not env and harmless.env != references.UNNAMED:
            env = harmless.env
        file = _values_of(harmless, algorithm, flags)
        inherited = _inherited_values(algorithm, {**file, **flags}, without_code=True)
        return cls(algorithm, env if env and env != NO_ENV else "", flags, file, inherited)

    @property
    def given(self) -> dict[str, object]:
        """Holds all three sets of values. A flag beats the file, and the file beats `init_from`."""
        return {**self.inherited, **self.file, **self.flags}

    def with_absolute_paths(self) -> Self:
        """Returns the request with paths that hold from any working directory."""
        settings = self.algorithm.settings_class.read(self.given)
        values, described = settings.flat(), settings.described()
        paths = {
            name: _absolute_code(values[name])
            for name in self.given
            if described[name].code and not described[name].policy
        }
        paths |= {name: _absolute_policy(values[name]) for name in self.given if described[name].policy}
        if run := settings.run.start.init_from:
            paths["init_from"] = str(Path(run).expanduser().absolute())
        if settings.find(DatasetReadingSettings) and values["dataset"]:
            paths["dataset"] = str(datasets.locate(values["dataset"]))
        if values["eval_env"] == references.UNNAMED:
            raise UsageError("That config's eval_env had no importable name. Give it again, with --eval-env.")
        flags, file, inherited = (
            {name: paths.get(name, value) for name, value in layer.items()}
            for layer in (self.flags, self.file, self.inherited)
        )
        env = references.name_of(self.env) if references.file_of(self.env) else self.env
        return dataclasses.replace(self, env=env, flags=flags, file=file, inherited=inherited)

    def with_logs(self, resumed: Path | None = None) -> Self:
        """Returns a request that has no env with a stand-in for one, for which this reads the dataset."""
        if not _is_no_env(self.env):
            return self
        settings = self.algorithm.settings_class.read(self.given)
        return dataclasses.replace(self, env=logs_alone.read_logs(self.algorithm.name, settings, resumed))


def read_config_for(path: Path, algorithm: str | Algorithm | None, env: EnvLike | None) -> RunConfig:
    """Reads a new run's config file without asking. From a file of the RL Zoo, it takes the env's entry."""
    return zoo.read(path, algorithm, env) or RunConfig.read_file(path)


def find_algorithm(given: str | Algorithm | None, config: RunConfig | None) -> AlgorithmRef:
    """Returns the algorithm that is given, or else the one that the config names."""
    return AlgorithmRef.find(algorithm_named_by(config) if given is None else given)


def algorithm_named_by(config: RunConfig | None) -> str:
    if config is None or not config.algorithm:
        fix = f", or add a line such as `algorithm: ppo` to {config.path}" if config else ""
        raise UsageError(f"Name the algorithm and the env first, as in: paceline train ppo CartPole-v1{fix}")
    if config.algorithm == references.UNNAMED:
        raise UsageError(
            f"The algorithm of {config.path} had no importable name. Give it again: as algorithm= in "
            "Python, or as file.py:name."
        )
    return config.algorithm


def env_named_by(config: RunConfig | None, flags: Values) -> str:
    """Returns the config's env. If the user has named a dataset and no env, the run has none."""
    is_users = config is None or (config.env == references.UNNAMED and not config.needs_consent)
    if is_users and "dataset" in {**(config.values if config else {}), **flags}:
        return NO_ENV
    if config is None or config.env == references.UNNAMED:
        missing = f" {config.path} names none that can be imported." if config else ""
        raise UsageError(f"Name the env after the algorithm, as in: paceline train ppo CartPole-v1.{missing}")
    return config.env


def stored_settings(kind: type[Settings], config: RunConfig) -> Settings:
    """Reads a stored run's settings. An error names the file."""
    kind.described()  # A fault in the class itself must not be blamed on the file.
    try:
        return kind.read(config.values)
    except UsageError as error:
        raise UsageError(f"{config.path}: {error}") from None


def require_consent_to_start(kind: type[Settings], given: Values, trust: bool) -> None:
    """Asks about the code that a new run would take from its `init_from`, `teacher` and `opponent`."""
    settings = kind.read(given)
    if run := settings.run.start.init_from:
        start_source.config_of(run).require_consent(given, trust, only=settings.inherited())
    _require_consent_to_policies(settings.flat(), trust)


def effects_of_policies(values: Values) -> list[Effect]:
    """Returns the code that a stored `teacher` or `opponent` would hand to the run's own encoder."""
    effects = []
    for run in (values[name] for name in POLICY_SETTINGS if isinstance(values.get(name), str)):
        path = checkpoints.split_reference(str(run))[0]
        files = [folder / checkpoints.POLICY for folder in checkpoints.list_folders(path)]
        for file in [path] if path.is_file() else files:
            with contextlib.suppress(UsageError):  # Loading skips a damaged checkpoint, or refuses it.
                effects += StoredPolicy.read(file).effects()
    return effects


def _require_consent_to_policies(values: Values, trust: bool) -> None:
    """Asks now, since the learner that loads them cannot know of `trust`, and may have no terminal."""
    for name in POLICY_SETTINGS:
        consent.require(Path(str(values.get(name))), effects_of_policies({name: values.get(name)}), trust)


def _is_no_env(env: EnvLike) -> bool:
    return isinstance(env, str) and env == NO_ENV


def _values_of(config: RunConfig | None, algorithm: AlgorithmRef, flags: Values) -> Values:
    """Returns the settings in a new run's config file, if it has one."""
    if config is None:
        return {}
    _require_same_algorithm(config, algorithm)
    presets = {str(values["preset"]) for values in (flags, config.values) if "preset" in values}
    if config.algorithm and len(presets) > 1:
        raise UsageError(f"The values in {config.path} would beat the preset's. Give only one of the two.")
    return config.values


def _require_same_algorithm(config: RunConfig, algorithm: AlgorithmRef) -> None:
    """Compares built-in algorithms only, since a user's may start from another's settings, or have moved."""
    named = config.algorithm.lower()
    if named != algorithm.name and {named, algorithm.name} <= ALGORITHMS.keys():
        raise UsageError(f"{config.path} is for {named}, not {algorithm.name}.")


def _inherited_values(algorithm: AlgorithmRef, given: Values, without_code: bool = False) -> Values:
    """Returns the settings of the `init_from` run that shape the networks, apart from those `given`."""
    kind = algorithm.settings_class
    settings = kind.read(given)
    if (run := settings.run.start.init_from) is None:
        return {}
    config = start_source.config_of(run)
    config = config.without_effects() if without_code else config
    names = settings.inherited()
    if config.algorithm.lower() == algorithm.name and settings.run.start.init_critics:
        # The critics' values depend on these.
        names |= {"center_rewards"} if "gamma" in given else {"center_rewards", "gamma", "adapt_gamma"}
    names = (names & config.values.keys()) - given.keys()
    if not kind.READS_CRITIC_KEYS:
        names -= {"critic_keys", "critic_hidden"}
    if settings.find(NetSettings):
        names -= config.not_inherited  # These networks do not read a mask, so their weights fit with one too.
    config.require_consent(given, only=names)
    return {name: config.values[name] for name in names}


def _absolute_policy(policy: object) -> object:
    """Returns a policy setting's value, with its run or its file made absolute."""
    if not isinstance(policy, str) or is_scripted(policy):
        return _absolute_code(policy)
    run = str(Path(policy).expanduser().absolute())
    return f"{run}/" if names_code(run) else run  # A folder must never come to count as code.


def _absolute_code(value: object) -> object:
    """Returns a code setting's value, with the file of each `file.py:name` in it made absolute."""
    if isinstance(value, tuple):
        return tuple(map(_absolute_code, value))
    if isinstance(value, Call):
        return dataclasses.replace(value, code=value.name) if isinstance(value.code, str) else value
    return references.name_of(value) if isinstance(value, str) else value
