"""A run's checkpoints: folders that appear whole or not at all, each with a manifest to check it by."""

import contextlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.errors import UsageError

log = logging.getLogger("paceline")

FORMAT_VERSION = 1
CHECKPOINTS = "checkpoints"
POLICY, STATE, REPLAY = "policy.safetensors", "state.safetensors", "replay"
_MANIFEST, _STRIPPED = "manifest.json", "policy-only"


@contextlib.contextmanager
def writing(run: Path, step: int, score: float | None, previous: Path | None) -> Iterator[Path]:
    """A folder to fill, which then becomes `checkpoints/<step>`. It may link to the files of `previous`."""
    final = folder_of(run, step)
    partial = final.with_name(f".{step}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        known = _manifest(previous).get("files", {}) if previous else {}
        files = {}
        for path in (path for path in partial.rglob("*") if path.is_file()):
            name = path.relative_to(partial).as_posix()
            linked = (
                previous and name in known and (previous / name).exists() and path.samefile(previous / name)
            )
            files[name] = known[name] if linked else _checksum(path)
        write_synced(
            partial / _MANIFEST,
            json.dumps({"format_version": FORMAT_VERSION, "score": score, "files": files}).encode(),
        )
        for folder in (partial / REPLAY, partial):
            sync_folder(folder)
        if final.exists():
            remove(final)
        partial.rename(final)
        sync_folder(final.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def folder_of(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"{step:012d}"


def saved(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(
        (path for path in (run / CHECKPOINTS).glob("*") if path.name.isdecimal()),
        key=lambda path: int(path.name),
    )


def best(run: Path) -> Path | None:
    """The one with the highest score; of equals, the latest."""
    scores = {
        path: score for path in reversed(saved(run)) if (score := _manifest(path).get("score")) is not None
    }
    return max(scores, key=scores.__getitem__, default=None)


def prune(run: Path, keep: int) -> None:
    """Keep the last `keep`, and the best. An older best needs only its policy."""
    winner = best(run)
    for path in saved(run)[:-keep]:
        if path != winner:
            remove(path)
        elif (path / STATE).exists():
            (path / _STRIPPED).touch()
            (path / STATE).unlink()
            shutil.rmtree(path / REPLAY, ignore_errors=True)
    for leftover in (run / CHECKPOINTS).glob(".*"):
        shutil.rmtree(leftover, ignore_errors=True)


def was_whole(path: Path) -> bool:
    """Whether it held all that resuming takes, going by whatever is left of it."""
    return (path / STATE).exists() or (
        STATE in _manifest(path).get("files", ()) and not (path / _STRIPPED).exists()
    )


def newest_intact(among: list[Path], whole: bool) -> Path | None:
    """The last of `among` whose policy, or with `whole` everything, is as it was written."""
    for path in reversed(among):
        manifest = _manifest(path)
        if manifest:
            require_known_format(manifest.get("format_version"), path)
        files = manifest.get("files", {POLICY: None})
        damaged = [
            name
            for name in (files if whole else [POLICY])
            if files.get(name) is None or _checksum(path / name) != files[name]
        ]
        if not damaged:
            return path
        log.warning(
            "The checkpoint %s is damaged (%s), and is passed over.",
            path,
            damaged[0] if manifest else _MANIFEST,
        )
    return None


def remove(path: Path) -> None:
    hidden = path.with_name(f".{path.name}.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    shutil.rmtree(path.rename(hidden))  # so that it is never seen half gone


def require_known_format(version: object, path: Path) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise UsageError(
            f"{path} has format version {version}, but this Paceline reads only {FORMAT_VERSION}. Upgrade it."
        )


def write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _manifest(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if (
            isinstance(manifest, dict)
            and isinstance(manifest.get("files", {}), dict)
            and isinstance(manifest.get("score"), float | None)
        ):
            return manifest
    return {}


def _checksum(path: Path) -> int | None:
    checksum = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(2**22):
                checksum = zlib.crc32(chunk, checksum)
    except OSError:
        return None
    return checksum
