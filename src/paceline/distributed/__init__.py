"""How the learners of one run talk to each other."""

from paceline.distributed.ranks import ALONE, Ranks

__all__ = ["ALONE", "Ranks"]
