"""DeepSpeed with ZeRO. Run it under torchrun.

Each rank writes its share of the optimizer, and after a barrier rank 0 replaces the marker `latest` in the run's
folder. That vouches for one checkpoint only, and DeepSpeed does not rotate. So the job marks each folder too.

One node: the default mount.
Several nodes: `--close store`, since DeepSpeed does not fsync its shards.
"""

from __future__ import annotations

import deepspeed
import folders
import torch
import torch.distributed as dist
import toy

MARKER = "_SUCCESS"
CONFIG = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1, "reduce_bucket_size": 100_000}}


def main() -> None:
    arguments = toy.parser(__doc__).parse_args()
    # On a CPU, DeepSpeed would first compile a shared-memory transport. gloo will do.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = toy.model()
    optimizer = torch.optim.Adam(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)

    if folder := folders.resume_point(arguments.run, MARKER, dist.get_rank(), dist.barrier):
        engine.load_checkpoint(str(arguments.run), tag=folder.name)
        toy.report("resumed", engine.global_steps, model.state_dict(), optimizer.state_dict())

    for step in range(engine.global_steps + 1, arguments.steps + 1):
        engine.backward(toy.loss(engine))
        engine.step()
        toy.report("saving", step, model.state_dict(), optimizer.state_dict())
        engine.save_checkpoint(str(arguments.run), tag=f"step-{step}")
        if dist.get_rank() == 0:
            (arguments.run / f"step-{step}" / MARKER).touch()
            folders.rotate(arguments.run, MARKER, toy.KEEP)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
