"""What the algorithms share: the update, the loops, settings and the run folder."""

from paceline.training.policy_file import load_policy
from paceline.training.update import Update

__all__ = ["Update", "load_policy"]
