"""Orbax. Run it alone, or once on each node with RANK, WORLD_SIZE and JAX_COORDINATOR_ADDRESS set.

By default Orbax renames a folder and then trusts its name, but a bucket renames one object at a time.
In the mode COMMIT_FILE it writes in place, and trusts the marker `commit_success.txt`.

One node: the default mount.
Several nodes: `--close store`, since not every file is fsynced, and `--metadata-ttl 0s`, since rank 0 finds
the other ranks' files by listing.

`max_to_keep` removes a folder's files in no set order. So a job killed just then can leave an old
checkpoint with its marker and without some files, as on a local disk. The newest one is not touched.
"""

from __future__ import annotations

import os
from typing import Any

import folders
import jax
import numpy
import orbax.checkpoint as ocp
import toy
from jax.experimental.multihost_utils import sync_global_devices

MARKER = "commit_success.txt"


def random_weights() -> Any:
    """A matrix whose rows are shared out among the nodes."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "nodes"), jax.sharding.PartitionSpec("nodes"))
    return jax.make_array_from_process_local_data(sharding, numpy.random.rand(toy.WIDTH, toy.WIDTH).astype("float32"))


def main() -> None:
    arguments = toy.parser(__doc__).parse_args()
    if (nodes := int(os.getenv("WORLD_SIZE", "1"))) > 1:
        rank = int(os.environ["RANK"])
        jax.distributed.initialize(num_processes=nodes, process_id=rank, cluster_detection_method="deactivate")
    run = arguments.run.absolute()
    folders.resume_point(run, MARKER, jax.process_index(), lambda: sync_global_devices("resume"))
    options = ocp.CheckpointManagerOptions(
        max_to_keep=toy.KEEP,
        step_prefix="step",
        atomicity_options=ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE),
    )
    with ocp.CheckpointManager(run, options=options) as manager:
        state = {"weights": random_weights()}
        if done := manager.latest_step() or 0:
            state = manager.restore(done, args=ocp.args.StandardRestore(state))
            toy.report("resumed", done, state["weights"].addressable_data(0))

        for step in range(done + 1, arguments.steps + 1):
            state = {"weights": state["weights"] - 0.1 * random_weights()}
            toy.report("saving", step, state["weights"].addressable_data(0))
            manager.save(step, args=ocp.args.StandardSave(state))


if __name__ == "__main__":
    main()
