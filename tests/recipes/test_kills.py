"""A job on two nodes is killed with its daemons, again and again. Every marked checkpoint in the bucket must load."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest
from cluster import MOUNT_POINTS, RECIPES, Cluster, Event, Job

LOADER = Path(__file__).with_name("load_marked.py")
# More than a job gets to before it is killed.
STEPS = "100000"
TRAINER_MARKER = "trainer_state.json"
TRAINER_FILES = {
    TRAINER_MARKER,
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "optimizer.pt",
    "rng_state_0.pth",
    "rng_state_1.pth",
    "scheduler.pt",
    "training_args.bin",
}


def step_of(folder: str) -> int:
    return int(re.search(r"\d+", folder)[0])


def unlinked_before_the_marker(events: Sequence[Event], marker: str) -> dict[str, set[str]]:
    """If a rank died inside an rmtree that had not yet removed the marker: that folder, and the files it had removed.

    A removal is logged before it happens, so the last one in the log may or may not have happened.
    """
    starts = [index for index, it in enumerate(events) if it["event"] == "shutil.rmtree"]
    if not starts:
        return {}
    start, *rest = events[starts[-1] :]
    if any(it["event"] != "os.remove" for it in rest):
        return {}
    names = [it["name"] for it in rest]
    return {} if marker in names[:-1] else {start["name"]: set(names)}


class Campaign:
    """One training run through many kills, with what is known about its checkpoints."""

    def __init__(self, cluster: Cluster, config: pytest.Config) -> None:
        self.cluster, self.seed, self.kills_wanted = cluster, config.option.seed, config.option.kills
        self.random = random.Random(self.seed)
        self.trainings: list[Job] = []
        # Folders that the job itself left marked and short of files, and the files that they may lack.
        self.half_removed: dict[str, set[str]] = {}
        self.had_a_whole_one = False
        self.kills = self.disks_lost = self.loaded = self.skipped = self.excused = 0

    def summary(self) -> str:
        saves = sum(len(job.digests("saving")) for job in self.trainings)
        return (
            f"seed {self.seed}, {self.kills} kills, {self.disks_lost} disks lost, {saves} saves, "
            f"{self.loaded} checkpoints loaded, {self.skipped} skipped, {self.excused} cut short by the job's rmtree"
        )

    def run(self, program: str, arguments: Sequence[str], marker: str, upload_limit: str | None = None) -> None:
        self.marker, self.is_outpaced = marker, upload_limit is not None
        flags = ["--upload-limit", upload_limit] if upload_limit else []
        self.nodes = [self.cluster.fresh_node(name, flags) for name in MOUNT_POINTS]
        # Every fourth kill at the latest loses rank 0's disk, and so on.
        losses = self.random.sample([(), (0,), (1,), (0, 1)], 4)
        newest = None
        for kill in range(self.kills_wanted):
            job = self.start(program, [*arguments, "--steps", STEPS], newest)
            self.wait_for_the_moment(job, newest)
            self.kill(job)
            self.check_the_bucket("after the kill")
            self.recover(losses[kill % len(losses)])
            newest = self.check_the_bucket("after recovery")

        last_step = newest["step"] + 1
        self.start(program, [*arguments, "--steps", str(last_step)], newest).wait()
        for node in self.nodes:
            node.unmount()
        assert self.check_the_bucket("at the end")["step"] == last_step

    def start(self, program: str, arguments: Sequence[str], newest: Event | None) -> Job:
        job = self.cluster.start(RECIPES / program, self.nodes, *arguments)
        self.trainings.append(job)
        job.runs_until("each rank has trained", lambda: job.digests("saving", 0) and job.digests("saving", 1))
        for rank in range(2):
            assert job.digests("resumed", rank) == ({newest["step"]: newest["digest"]} if newest else {})
        return job

    def wait_for_the_moment(self, job: Job, newest: Event | None) -> None:
        def a_new_one_is_stored() -> bool:
            folders = [name for name in self.cluster.bucket.marked(self.marker) if not name.endswith(".tmp")]
            return any(step_of(folder) > (newest["step"] if newest else 0) for folder in folders)

        # Drawn before any wait, so that a seed makes the same choices on any machine.
        awaits_arrival, more_saves, share = self.random.random() < 0.5, self.random.randint(2, 8), self.random.random()
        if awaits_arrival or not self.had_a_whole_one:
            job.runs_until("a new whole checkpoint is in the bucket", a_new_one_is_stored)
            self.had_a_whole_one = True
        if self.is_outpaced and not self.skipped:
            job.runs_until("one is counted as skipped", lambda: self.nodes[0].counters()["skipped_checkpoints"])
        started, saves = time.monotonic(), len(job.digests("saving")) + more_saves
        job.runs_until(f"it has saved {saves} times", lambda: len(job.digests("saving")) >= saves)
        if self.is_outpaced:
            self.skipped += self.nodes[0].counters()["skipped_checkpoints"]
        # A random point within the next two saves.
        time.sleep(2 * share * (time.monotonic() - started) / more_saves)
        assert not job.has_ended()

    def kill(self, job: Job) -> None:
        self.cluster.kill_everything()
        self.kills += 1
        saved_again = job.digests("saving")
        self.half_removed = {name: it for name, it in self.half_removed.items() if step_of(name) not in saved_again}
        # The other recipes unlink the marker first, and get no such excuse.
        if self.marker == TRAINER_MARKER:
            for folder, files in unlinked_before_the_marker(job.events(), self.marker).items():
                self.half_removed.setdefault(folder, set()).update(files)

    def recover(self, lost_disks: Sequence[int]) -> None:
        for rank, node in enumerate(self.nodes):
            if rank in lost_disks:
                node.lose_disk()
                self.disks_lost += 1
            node.mount()
        for node in self.nodes:
            node.sync_after_a_crash()

    def check_the_bucket(self, when: str) -> Event:
        """Loads every marked checkpoint on a fresh mount, and returns the one to resume from."""
        when = f"{when} (kill {self.kills}, seed {self.seed})"
        with self.cluster.fresh_nodes(["checker"], ["--read-only"]) as nodes:
            events = self.cluster.start(LOADER, nodes, self.marker).wait().events()
        results = {it["event"].removeprefix("loaded "): it for it in events if it["event"].startswith("loaded ")}
        assert results.keys() == self.cluster.bucket.marked(self.marker), f"the mount and the bucket differ {when}"

        saved = {pair for job in self.trainings for pair in job.digests("saving").items()}
        whole = []
        for folder, result in results.items():
            if "error" in result:
                missing = TRAINER_FILES - set(result["files"])
                is_excused = missing and missing <= self.half_removed.get(folder, set())
                assert is_excused, f"{folder} is marked and does not load {when}: {result}"
                self.excused += 1
                continue
            assert (step_of(folder), result["digest"]) in saved, f"{folder} holds values never saved, {when}"
            self.loaded += 1
            if not folder.endswith(".tmp"):
                whole.append(result)
        assert whole, f"the bucket had a whole checkpoint, and has none {when}: {self.cluster.bucket.files()}"
        return max(whole, key=lambda result: result["step"])


@pytest.fixture
def campaign(cluster: Cluster, request: pytest.FixtureRequest) -> Iterator[Campaign]:
    campaign = Campaign(cluster, request.config)
    yield campaign
    request.node.user_properties.append(("summary", campaign.summary()))


def test_distributed_checkpoint_with_a_folder_rename_is_whole_when_killed(campaign: Campaign) -> None:
    campaign.run("with_distributed_checkpoint.py", ["--rename"], ".metadata")


def test_the_trainer_on_a_slow_uplink_is_whole_when_killed(campaign: Campaign) -> None:
    # A checkpoint is 0.85 MB.
    campaign.run("with_trainer.py", [], TRAINER_MARKER, upload_limit="300KB/s")


@pytest.mark.parametrize(
    ("log", "excused"),
    [
        ("shutil.rmtree:a os.remove:x os.remove:y", {"a": {"x", "y"}}),
        ("shutil.rmtree:a os.remove:x os.remove:marker", {"a": {"x", "marker"}}),
        ("shutil.rmtree:a os.remove:x os.remove:marker os.remove:y", {}),
        ("shutil.rmtree:a os.remove:x os.remove:marker os.rmdir:a", {}),
        ("shutil.rmtree:a os.remove:x os.rmdir:a shutil.rmtree:b os.remove:y", {"b": {"y"}}),
        ("os.remove:x", {}),
    ],
)
def test_only_an_rmtree_that_died_before_the_marker_excuses_missing_files(log: str, excused: dict) -> None:
    events = [dict(zip(("event", "name"), entry.split(":"), strict=True)) for entry in log.split()]
    assert unlinked_before_the_marker(events, "marker") == excused
