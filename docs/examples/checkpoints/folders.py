"""Finds, rotates and cleans up checkpoints that are numbered folders, each with a commit marker in it."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

NUMBERED = re.compile(r"(?:step[-_]|checkpoint-)(\d+)(\.tmp)?")


def is_marked(folder: Path, marker: str) -> bool:
    path = folder / marker
    # The Trainer writes its marker in place, so a job that is killed just then leaves an empty one.
    return path.exists() and (path.suffix != ".json" or path.stat().st_size > 0)


def marked(run: Path, marker: str) -> list[Path]:
    """The whole checkpoints, oldest first."""
    found = []
    for folder in run.iterdir():
        match = NUMBERED.fullmatch(folder.name)
        if match and not match[2] and is_marked(folder, marker):
            found.append((int(match[1]), folder))
    return [folder for _, folder in sorted(found)]


def newest_marked(run: Path, marker: str) -> Path | None:
    """The checkpoint to resume from. One with a higher number and no marker is only partly there."""
    whole = marked(run, marker)
    return whole[-1] if whole else None


def remove(folder: Path, marker: str) -> None:
    """The marker goes first, so that a job killed halfway leaves nothing that looks whole."""
    (folder / marker).unlink(missing_ok=True)
    shutil.rmtree(folder)


def rotate(run: Path, marker: str, keep: int) -> None:
    for folder in marked(run, marker)[:-keep]:
        remove(folder, marker)


def tierfs(command: str, path: Path) -> None:
    subprocess.run(["tierfs", command, str(path)], check=True, stdout=subprocess.DEVNULL)


def resume_point(run: Path, marker: str, rank: int, barrier: Callable[[], object]) -> Path | None:
    """Removes the unfinished checkpoints, and returns the newest whole one. Every rank calls it as it starts.

    An unfinished folder must go: the job will save to its name again, and a library may count it as one to keep.
    """
    run.mkdir(parents=True, exist_ok=True)
    # A node that crashed and kept its disk still has files to send.
    tierfs("sync", run)
    barrier()
    if rank == 0:
        tierfs("refresh", run)
        whole = marked(run, marker)
        for folder in list(run.iterdir()):
            if NUMBERED.fullmatch(folder.name) and folder not in whole:
                remove(folder, marker)
        tierfs("sync", run)
    barrier()
    tierfs("refresh", run)
    newest = newest_marked(run, marker)
    barrier()
    return newest
