"""Real programs run on a mount whose daemon is killed every few seconds, and must not notice."""

from __future__ import annotations

import hashlib
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from cluster import DEADLINE_SECONDS, RUN, Cluster, Node, wait_until

TRAIN = [sys.executable, str(Path(__file__).with_name("train_with_loader.py"))]
KILLS = 10
SECONDS_BETWEEN_KILLS = (0.5, 3.0)
FSX_OPERATIONS = 3000
# Beside its reads and writes, with and without mappings, which have a weight of 10 each.
FSX_CONFIG = """
flen = 1048576

[weights]
close_open = 0.5
invalidate = 1
truncate = 2
fsync = 0.2
fdatasync = 0.2
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
"""

on_both_paths = pytest.mark.parametrize("passthrough", [True, False], ids=["passthrough", "daemon"])


def start_node(cluster: Cluster, passthrough: bool, *flags: str) -> Node:
    node = cluster.fresh_node("mount", ["--passthrough", "auto" if passthrough else "off", *flags])
    # As in the mount tests, only CI insists on a machine that has passthrough.
    assert node.status()["passthrough"] == passthrough or "CI" not in os.environ
    return node


@contextmanager
def running(command: Sequence[str | Path], folder: Path, output: Path) -> Iterator[subprocess.Popen[bytes]]:
    """The child enters the folder by itself, since `Popen` would wait for that with no deadline."""
    with output.open("wb") as file:
        process = subprocess.Popen(["env", "--chdir", folder, *command], stdout=file, stderr=file, process_group=0)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # pytest shows it only if the test failed.
        print(f"{output}:\n{output.read_text()[-3000:]}")


def run(command: Sequence[str | Path], folder: Path, output: Path) -> None:
    with running(command, folder, output) as process:
        assert process.wait(DEADLINE_SECONDS) == 0


class Killer:
    def __init__(self, node: Node, seed: int) -> None:
        self.node = node
        self.random = random.Random(seed)
        self.kills = 0
        self.seconds_left = self.random.uniform(*SECONDS_BETWEEN_KILLS)

    def kill_once_under(self, process: subprocess.Popen[bytes]) -> bool:
        """False if the process ends first. The next one then gets the rest of the time."""
        started = time.monotonic()
        with suppress(subprocess.TimeoutExpired):
            process.wait(self.seconds_left)
            self.seconds_left -= time.monotonic() - started
            return False
        self.node.crash()
        self.kills += 1
        self.seconds_left = self.random.uniform(*SECONDS_BETWEEN_KILLS)
        return True

    def check_and_unmount(self) -> None:
        status = self.node.status()
        assert (status["daemon_restarts"], status["interrupted_uploads"]) == (self.kills, 0)
        self.node.unmount()


def fsx(seed: int, folder: Path) -> list[str | Path]:
    """It compares each read with its own copy of the file, and leaves that copy in `folder` if they differ."""
    config = folder / "fsx.toml"
    config.write_text(FSX_CONFIG)
    return ["fsx", "-N", str(FSX_OPERATIONS), "-S", str(seed), "-f", config, "-P", folder, f"fsx-{seed}"]


@on_both_paths
def test_fsx_runs_through_kills(cluster: Cluster, passthrough: bool, request: pytest.FixtureRequest) -> None:
    # Without passthrough, each msync would otherwise be an upload.
    node = start_node(cluster, passthrough, *([] if passthrough else ["--fsync", "local"]))
    killer = Killer(node, request.config.option.seed)
    output = cluster.folder / "fsx.out"
    seeds = []
    for seed in itertools.count(request.config.option.seed * 1000):
        seeds.append(seed)
        with running(fsx(seed, cluster.folder), node.root, output) as process:
            wait_until(f"fsx ends with seed {seed}", lambda: not killer.kill_once_under(process))  # noqa: B023
            assert process.returncode == 0, f"seed {seed}, after {killer.kills} kills"
        if killer.kills >= KILLS:
            break
    killer.check_and_unmount()

    for seed in seeds:
        run(fsx(seed, cluster.folder), cluster.folder, output)
        is_same = cluster.bucket.get(f"/fsx-{seed}") == (cluster.folder / f"fsx-{seed}").read_bytes()
        assert is_same, f"with seed {seed}, the bucket differs from a local disk"
    request.node.user_properties.append(("summary", f"{killer.kills} kills, {len(seeds) * FSX_OPERATIONS} operations"))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@on_both_paths
def test_a_pytorch_job_ends_as_on_a_local_disk(
    cluster: Cluster, passthrough: bool, request: pytest.FixtureRequest
) -> None:
    output = cluster.folder / "train.out"
    local = cluster.folder / "local"
    local.mkdir()
    run([*TRAIN, "--make-dataset"], local, output)
    # Through another node, so that the job starts with a cold cache.
    with cluster.fresh_nodes(["uploader"], []) as (uploader,):
        run(["cp", "-r", local, RUN], uploader.root, output)

    node = start_node(cluster, passthrough)
    killer = Killer(node, request.config.option.seed)
    stop_file = cluster.folder / "stop"
    with running([*TRAIN, "--stop-file", stop_file], node.root / RUN, output) as job:
        # Importing torch takes seconds, in which a kill would test little.
        wait_until("the job opens a file", lambda: node.counters()["open_files"] or job.poll() is not None)
        for _ in range(KILLS):
            assert killer.kill_once_under(job), f"the job ended after {killer.kills} kills"
        stop_file.touch()
        assert job.wait(DEADLINE_SECONDS) == 0
    epochs = output.read_text().split()[-1]
    killer.check_and_unmount()

    run([*TRAIN, "--epochs", epochs], local, output)
    expected = {str(path.relative_to(local)): digest(path.read_bytes()) for path in local.rglob("*") if path.is_file()}
    assert f"epoch-{epochs}/state.pt" in expected
    assert {name: digest(cluster.bucket.get(f"/{RUN}/{name}")) for name in cluster.bucket.files()} == expected
    request.node.user_properties.append(("summary", f"{killer.kills} kills, {epochs} epochs"))
