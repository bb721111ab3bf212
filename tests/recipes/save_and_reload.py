"""Saves, rotates and reloads with no fsync and no tierfs command, until the file that it is given exists."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import folders
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import toy

MARKER = ".metadata"
MOST_STEPS = 200


def refuse_fsync(_: int) -> None:
    raise AssertionError("the job has called fsync")


def state_of(rank: int, step: int) -> dict[str, torch.Tensor]:
    return {f"rank{rank}": torch.rand(50_000, generator=torch.Generator().manual_seed(1000 * step + rank))}


def main() -> None:
    run, stop = map(Path, sys.argv[1:])
    os.fsync = refuse_fsync
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step in range(1, MOST_STEPS):
        folder = run / f"step-{step}"
        target = folder if step % 2 else folder.with_suffix(".tmp")
        dcp.save(state_of(rank, step), storage_writer=dcp.FileSystemWriter(target, sync_files=False))
        if rank == 0:
            if target != folder:
                target.rename(folder)
            folders.rotate(run, MARKER, toy.KEEP)
        is_last = [stop.exists()]
        dist.broadcast_object_list(is_last)

        # Each rank reads what another node has written.
        expected = state_of((rank + step) % ranks, step)
        loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        assert folders.newest_marked(run, MARKER) == folder
        dcp.load(loaded, checkpoint_id=folder)
        assert all(torch.equal(loaded[name], expected[name]) for name in expected)
        toy.report("reloaded", step, loaded)
        if is_last[0]:
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
