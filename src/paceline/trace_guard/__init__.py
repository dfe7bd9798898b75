"""Tells whether a trace of some Python code is still right.

A trace repeats the tensor operations of one run of the code, and none of its Python. So it is right only
while all the Python state that the code read is as it was, and only if the code changed none of that state.

`Watcher` follows one run, line by line. For each name that a line uses, its `Survey` notes the values that
the name can reach in a `Snapshot`, which is checked before each replay.
"""

from paceline.trace_guard.lines import Line
from paceline.trace_guard.snapshot import Entry, Snapshot
from paceline.trace_guard.survey import Survey
from paceline.trace_guard.watcher import Refusal, Watcher

__all__ = ["Entry", "Line", "Refusal", "Snapshot", "Survey", "Watcher"]
