"""torch.distributed.checkpoint. Run it under torchrun.

Each rank fsyncs its shard, and then rank 0 writes the marker `.metadata`.

One node or several: the default mount. Leave `--fsync store` and the writer's `sync_files` as they are.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import folders
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import toy
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

MARKER = ".metadata"


def state_of(model: Any, optimizer: Any, step: int) -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def load(folder: Path, model: Any, optimizer: Any) -> int:
    state = state_of(model, optimizer, 0)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return int(state["step"])


def main() -> None:
    parser = toy.parser(__doc__)
    parser.add_argument("--rename", action="store_true", help="save to step-N.tmp and rename it, which costs a copy")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(toy.model())
    optimizer = torch.optim.Adam(model.parameters())

    done = 0
    if folder := folders.resume_point(arguments.run, MARKER, dist.get_rank(), dist.barrier):
        done = load(folder, model, optimizer)
        toy.report("resumed", done, state_of(model, optimizer, done))

    for step in range(done + 1, arguments.steps + 1):
        toy.train_step(model, optimizer)
        state = state_of(model, optimizer, step)
        toy.report("saving", step, state)
        folder = arguments.run / f"step-{step}"
        target = folder.with_suffix(".tmp") if arguments.rename else folder
        dcp.save(state, checkpoint_id=target)
        if dist.get_rank() == 0:
            if arguments.rename:
                target.rename(folder)
            folders.rotate(arguments.run, MARKER, toy.KEEP)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
