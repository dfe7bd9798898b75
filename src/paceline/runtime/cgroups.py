"""Reads the limits that Linux's control groups, of version 1 or 2, put on this process.

Containers and job schedulers set those. A group's parents limit it too, so the tightest of all counts.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """Returns how many cores' worth of time the process may use, which is infinite if there is no quota."""
    quota = math.inf
    for folder in _folders("cpu"):
        words = _words(folder, "cpu.max") or _words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and all(map(str.isdigit, words)):  # No quota reads "max" or -1.
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def free_memory() -> float:
    """Returns the bytes that are left under the memory limit. Cached files do not count, as they give way."""
    free = math.inf
    for folder in _folders("memory"):
        limit, words = _words(folder, "memory.max", "memory.limit_in_bytes"), _words(folder, "memory.stat")
        usage = dict(zip(words[::2], words[1::2], strict=False))
        if limit and limit[0].isdigit():
            free = min(free, max(int(limit[0]) - int(usage.get("anon", usage.get("total_rss", 0))), 0))
    return free


def _folders(controller: str) -> Iterator[Path]:
    """Yields the folders of the process's group and its parents. In a container, only the last may exist."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = PurePosixPath(name.lstrip("/"))
                yield from (_ROOT / controllers / path for path in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    """Returns the words of those of these files that can be read."""
    words: list[str] = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (folder / name).read_text().split()
    return words
