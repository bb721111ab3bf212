"""Each recipe in docs/examples/checkpoints, with the mount flags that it asks for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import folders
import pytest
from cluster import MOUNT_POINTS, RECIPES, RUN, Cluster, Job

SEES_NEW_LISTINGS = ("--metadata-ttl", "0s")
CLOSE_UPLOADS = ("--close", "store")
LAST_SCRIPT = "zero_to_torch.py"
# The smallest share of a checkpoint takes half a minute at this rate.
CRAWL = ("--upload-limit", "1kB/s")


@dataclass(frozen=True)
class Recipe:
    library: str
    # What it calls the checkpoint of a step.
    pattern: str
    marker: str | None
    flags_on_several_nodes: tuple[str, ...]
    # Whether ranks other than 0 write a share of the model or the optimizer.
    is_sharded: bool = True

    def start(self, cluster: Cluster, nodes: list, steps: int) -> Job:
        return cluster.start(RECIPES / f"with_{self.library}.py", nodes, "--steps", str(steps))

    def run(self, cluster: Cluster, node_count: int, steps: int) -> Job:
        """Runs to its end on fresh mounts."""
        flags = self.flags_on_several_nodes if node_count > 1 else ()
        with cluster.fresh_nodes(MOUNT_POINTS[:node_count], flags) as nodes:
            return self.start(cluster, nodes, steps).wait()

    def names(self, *steps: int) -> set[str]:
        return {self.pattern.format(step) for step in steps}

    def present(self, cluster: Cluster) -> set[str]:
        """The checkpoints of which the bucket has any file."""
        tops = {key.partition("/")[0] for key in cluster.bucket.files()}
        return {top for top in tops if top.startswith(self.pattern.partition("{}")[0])}

    def whole(self, cluster: Cluster) -> set[str]:
        return cluster.bucket.marked(self.marker) if self.marker else self.present(cluster)


EVERY_RECIPE = [
    Recipe("torch_save", "step-{}", "_SUCCESS", CLOSE_UPLOADS),
    Recipe("distributed_checkpoint", "step-{}", ".metadata", ()),
    Recipe("trainer", "checkpoint-{}", "trainer_state.json", (), is_sharded=False),
    Recipe("lightning", "step={}.ckpt", None, (), is_sharded=False),
    Recipe("deepspeed", "step-{}", "_SUCCESS", CLOSE_UPLOADS),
    Recipe("orbax", "step_{}", "commit_success.txt", CLOSE_UPLOADS + SEES_NEW_LISTINGS),
]
for_every_recipe = pytest.mark.parametrize("recipe", EVERY_RECIPE, ids=lambda recipe: recipe.library)


def assert_resumed(later: Job, earlier: Job, step: int) -> None:
    for rank in range(len(later.ranks)):
        saved = earlier.digests("saving", rank)
        assert len(set(saved.values())) == len(saved), "the digests do not tell the steps apart"
        assert later.digests("resumed", rank) == {step: saved[step]}


@pytest.mark.parametrize("node_count", [1, 2], ids=["one_node", "two_nodes"])
@for_every_recipe
def test_a_job_saves_rotates_and_resumes_on_fresh_mounts(cluster: Cluster, recipe: Recipe, node_count: int) -> None:
    first = recipe.run(cluster, node_count, steps=4)
    assert recipe.whole(cluster) == recipe.names(3, 4)
    left_by_first = recipe.present(cluster)

    second = recipe.run(cluster, node_count, steps=5)
    assert_resumed(second, first, step=4)
    assert recipe.whole(cluster) == recipe.names(4, 5)
    assert left_by_first == recipe.names(3, 4), "rotation left files behind"
    assert recipe.present(cluster) == recipe.names(4, 5), "rotation left files behind"


@for_every_recipe
def test_a_job_resumes_after_a_lost_node_left_a_save_half_uploaded(cluster: Cluster, recipe: Recipe) -> None:
    first = recipe.run(cluster, 2, steps=2)

    slow_rank = 1 if recipe.is_sharded else 0
    flags = [recipe.flags_on_several_nodes] * 2
    flags[slow_rank] += CRAWL
    nodes = list(map(cluster.fresh_node, MOUNT_POINTS, flags))
    doomed = recipe.start(cluster, nodes, steps=5)
    if recipe.is_sharded:
        # Rank 0 sends its share of step 3, and then waits for the other.
        doomed.runs_until("a part of step 3 is stored", lambda: recipe.names(3) <= recipe.present(cluster))
        if recipe.library == "deepspeed":
            # After its share it rewrites two scripts beside `latest`, which must not cost the bucket that marker.
            doomed.runs_until("the scripts are rewritten", lambda: doomed.events()[-1].get("name") == LAST_SCRIPT)
    else:
        # Nothing waits for rank 0's uploads, so it goes on, and rotates steps 1 and 2 away on its own mount.
        doomed.wait()
    cluster.kill_everything()

    assert recipe.whole(cluster) == recipe.names(1, 2)
    if recipe.marker:
        assert recipe.names(3) <= recipe.present(cluster), "no folder is half uploaded"
    if recipe.library == "trainer":
        with cluster.fresh_nodes(["checker"], []) as nodes:
            (picks,) = cluster.start(Path(__file__).with_name("pick_checkpoint.py"), nodes).wait().events()
        assert (picks["get_last_checkpoint"], picks["newest_marked"]) == ("checkpoint-5", "checkpoint-2")
    if recipe.library == "deepspeed":
        assert cluster.bucket.get(f"/{RUN}/latest") == b"step-2"

    last = recipe.run(cluster, 2, steps=3)
    assert_resumed(last, first, step=2)
    assert recipe.whole(cluster) == recipe.present(cluster) == recipe.names(2, 3)


def test_the_newest_checkpoint_is_the_highest_number_with_a_whole_marker_and_its_final_name(tmp_path: Path) -> None:
    marker = "trainer_state.json"
    assert folders.newest_marked(tmp_path, marker) is None
    for name, text in {"step-9": "{}", "step-10": "{}", "step-11": "", "step-12.tmp": "{}", "step-13": None}.items():
        (tmp_path / name).mkdir()
        if text is not None:
            (tmp_path / name / marker).write_text(text)
    assert folders.newest_marked(tmp_path, marker) == tmp_path / "step-10"
