"""What an env may be made of that would make a run's results mean something else."""

from collections.abc import Collection

_OF_THE_TRAINING_ENV = "so the returns that are reported are not the task's."
_WARNINGS = {
    "NormalizeObservation": (
        "whose running statistics no checkpoint keeps, so an evaluated or exported policy will see other "
        "numbers than it was trained on. Remove it: normalize_obs does the same, and is kept."
    ),
    "NormalizeReward": f"{_OF_THE_TRAINING_ENV} Remove it: normalize_reward scales for learning alone.",
    "ClipReward": f"{_OF_THE_TRAINING_ENV} An ALE/ id clips for learning alone, and normalize_reward scales.",
    "EpisodicLifeEnv": f"{_OF_THE_TRAINING_ENV} Use an ALE/ id, with --env-kwargs episodic_life=true.",
}
_OTHER_NAMES = {"VecNormalize": "NormalizeObservation", "ClipRewardEnv": "ClipReward"}


def warnings_about(layers: Collection[str]) -> list[str]:
    """`layers` are the class names of a simulator and its wrappers."""
    found = [
        f"The env is wrapped in {name}, {text}"
        for name in dict.fromkeys(layers)
        if (text := _WARNINGS.get(_OTHER_NAMES.get(name, name)))
    ]
    if "AtariEnv" in layers and not {"AtariPreprocessing", "WarpFrame"} & set(layers):
        found.append("This Atari game has none of the usual preprocessing. An id such as ALE/Pong-v5 has.")
    return found
