"""torch.save, with a file for each rank and a marker of the job's own. Run it under torchrun.

One node: the default mount.
Several nodes: `--close store`, since torch.save does not fsync.
"""

from __future__ import annotations

import folders
import torch
import torch.distributed as dist
import toy

MARKER = "_SUCCESS"


def main() -> None:
    arguments = toy.parser(__doc__).parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(toy.model())
    optimizer = torch.optim.Adam(model.parameters())

    done = 0
    if folder := folders.resume_point(arguments.run, MARKER, rank, dist.barrier):
        state = torch.load(folder / f"rank-{rank}.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        toy.report("resumed", done, model.state_dict(), optimizer.state_dict())

    for step in range(done + 1, arguments.steps + 1):
        toy.train_step(model, optimizer)
        toy.report("saving", step, model.state_dict(), optimizer.state_dict())
        folder = arguments.run / f"step-{step}"
        folder.mkdir(exist_ok=True)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, folder / f"rank-{rank}.pt")
        dist.barrier()
        if rank == 0:
            (folder / MARKER).touch()
            folders.rotate(arguments.run, MARKER, toy.KEEP)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
