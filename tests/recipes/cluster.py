"""A bucket, nodes that mount it, and jobs with one rank on each node.

Only child processes touch a mount, and each wait for one has a deadline, so a mount that hangs fails its test.
"""

from __future__ import annotations

import gc
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy
import psutil
import torch
from torch.distributed import TCPStore

RECIPES = Path(__file__).parents[2] / "docs/examples/checkpoints"
DEADLINE_SECONDS = 120
# The folder that jobs save to.
RUN = "run"
MOUNT_POINTS = ("mount-a", "mount-b")
ACCESS_KEY, SECRET_KEY = "test-access", "test-secret-key"

# Ranks are forked from a process that has imported these, which saves several seconds for each.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["cluster", "torch.distributed.checkpoint", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"]
)

Event = dict[str, Any]


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


def is_gone(process: psutil.Process) -> bool:
    try:
        # Its first thread shows as a zombie while the others are still ending.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Bucket:
    """A new bucket. The tests read it without tierfs, and without signing."""

    def __init__(self) -> None:
        self.endpoint = os.environ["TIERFS_TEST_STORE"].split()[1]
        self.name = f"recipes-{uuid.uuid4().hex}"
        self.url = f"{self.endpoint}/{self.name}"
        readable = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:ListBucket", "s3:GetObject"],
            "Resource": [f"arn:aws:s3:::{self.name}", f"arn:aws:s3:::{self.name}/*"],
        }
        self.put("", "")
        self.put("?policy=", json.dumps({"Version": "2012-10-17", "Statement": [readable]}))

    def put(self, suffix: str, body: str) -> None:
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{ACCESS_KEY}:{SECRET_KEY}"]
        request = ["--request", "PUT", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--data-binary", body]
        command = ["curl", "--silent", "--show-error", "--fail", *signed, *request, self.url + suffix]
        subprocess.run(command, check=True, timeout=DEADLINE_SECONDS)

    def get(self, suffix: str) -> bytes:
        with urllib.request.urlopen(self.url + suffix, timeout=DEADLINE_SECONDS) as answer:
            return answer.read()

    def files(self) -> list[str]:
        """The path of every file below the run's folder."""
        keys: list[str] = []
        for _ in range(100):
            query = urllib.parse.urlencode({"prefix": f"{RUN}/", "marker": keys[-1] if keys else ""})
            page = ElementTree.fromstring(self.get(f"?{query}"))
            keys += [key.text for key in page.iterfind("{*}Contents/{*}Key")]
            if page.findtext("{*}IsTruncated") == "false":
                return [key.removeprefix(f"{RUN}/") for key in keys if not key.endswith("/")]
        raise AssertionError("the listing does not end")

    def marked(self, marker: str) -> set[str]:
        """The folders of the run that hold the marker."""
        return {folder for folder, _, rest in (key.partition("/") for key in self.files()) if rest == marker}


class Node:
    """A mount with its own cache folder and mount point, or a cache node with no mount."""

    def __init__(
        self, bucket: Bucket, root: Path, folder: Path, flags: Sequence[str], launcher: Sequence[str], has_mount: bool
    ) -> None:
        self.bucket, self.root, self.flags = bucket, root, flags
        self.launcher, self.has_mount = launcher, has_mount
        self.cache, self.log = folder / "cache", folder / "tierfs.log"
        root.mkdir(exist_ok=True)
        folder.mkdir()
        self.supervisor: subprocess.Popen[bytes] | None = None
        self.dying: list[psutil.Process] = []

    def mount(self) -> None:
        source = f"s3://{self.bucket.name}"
        role = ["mount", source, self.root] if self.has_mount else ["serve", source]
        command = [*self.launcher, "tierfs", *role, "--endpoint-url", self.bucket.endpoint, "--foreground"]
        command += ["--cache-dir", self.cache, "--cache-size", "1GiB"]
        with self.log.open("ab") as log:
            self.supervisor = supervisor = subprocess.Popen([*command, *self.flags], stdout=log, stderr=log)
        is_ready = self._is_mounted if self.has_mount else lambda: " serving " in self.log.read_text()
        wait_until("it is ready", lambda: is_ready() or supervisor.poll() is not None)
        assert supervisor.poll() is None, self.log.read_text()

    def _is_mounted(self) -> bool:
        return f" {self.root} " in Path("/proc/self/mountinfo").read_text()

    def tierfs(self, command: str, *flags: str) -> str:
        target = self.root if self.has_mount else self.cache
        done = subprocess.run(
            ["tierfs", command, target, *flags], capture_output=True, text=True, timeout=DEADLINE_SECONDS
        )
        assert done.returncode == 0, f"tierfs {command} {self.root}: {done.stdout}{done.stderr}"
        return done.stdout

    def sync_after_a_crash(self) -> None:
        """Only files that the crash caught in the middle of a close may be left."""
        done = subprocess.run(
            ["tierfs", "sync", self.root, "--json"], capture_output=True, text=True, timeout=DEADLINE_SECONDS
        )
        left = json.loads(done.stdout)
        assert left["pending_uploads"] == left["interrupted_uploads"], f"{self.root}: {done.stderr}"

    def status(self) -> dict[str, Any]:
        return json.loads(self.tierfs("status", "--json", "--scan-time", "0s"))

    def counters(self) -> dict[str, int]:
        return self.status()["counters"]

    def crash(self) -> None:
        """Kills only the daemon, and returns when the next one answers."""
        killed = self.status()["daemon_pid"]
        os.kill(killed, signal.SIGKILL)
        wait_until("another daemon answers", lambda: self.status()["daemon_pid"] != killed)

    def unmount(self) -> None:
        self.tierfs("unmount")
        self.supervisor.wait(DEADLINE_SECONDS)

    def kill(self) -> None:
        """Ends the whole mount. The daemon dies with its supervisor, but a moment later."""
        if self.supervisor and self.supervisor.poll() is None:
            self.dying = psutil.Process(self.supervisor.pid).children()
            self.supervisor.kill()

    def clear_mount_point(self) -> None:
        if self.supervisor:
            self.supervisor.wait(DEADLINE_SECONDS)
        # Until it has gone, a daemon may still write in the cache folder.
        wait_until("the daemon has ended", lambda: all(map(is_gone, self.dying)))
        if self._is_mounted():
            subprocess.run(["fusermount3", "-u", "-z", self.root], check=True, timeout=DEADLINE_SECONDS)

    def lose_disk(self) -> None:
        shutil.rmtree(self.cache)


def log_changes(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook that logs some changes just before they happen, so that a test knows how far a rank got."""
    if event in ("shutil.rmtree", "os.remove", "os.rmdir", "os.chmod"):
        print(json.dumps({"event": event, "name": os.path.basename(arguments[0])}), flush=True)


def run_rank(command: list[str], environment: dict[str, str], folder: Path) -> None:
    # Otherwise each collection walks, and so copies, all that the parent has imported.
    gc.freeze()
    os.chdir(folder)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(environment)
    # If two jobs computed the same values, a checkpoint mixed from both would pass for whole.
    torch.seed()
    numpy.random.seed()
    sys.argv = command
    sys.addaudithook(log_changes)
    runpy.run_path(command[0], run_name="__main__")


class Job:
    """A program that runs once on each node, with the variables that torchrun would give it."""

    def __init__(self, folder: Path, program: Path, nodes: Sequence[Node], arguments: Sequence[str]) -> None:
        # Left alone, rank 0 would listen on every interface.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self.store = TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        with socket.create_server(("127.0.0.1", 0)) as unused:
            coordinator = f"127.0.0.1:{unused.getsockname()[1]}"
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_RUN_ID": folder.name,
            "JAX_COORDINATOR_ADDRESS": coordinator,
            "JAX_COORDINATOR_BIND_ADDRESS": coordinator,
            "WORLD_SIZE": len(nodes),
            "GROUP_WORLD_SIZE": len(nodes),
            "LOCAL_WORLD_SIZE": 1,
            "LOCAL_RANK": 0,
        }
        self.folders = [folder / f"rank-{rank}" for rank in range(len(nodes))]
        self.ranks = []
        for rank, (node, own) in enumerate(zip(nodes, self.folders, strict=True)):
            own.mkdir(parents=True)
            (own / "stdout").touch()
            (own / "stderr").touch()
            variables = {name: str(value) for name, value in (shared | {"RANK": rank, "GROUP_RANK": rank}).items()}
            command = [str(program), str(node.root / RUN), *arguments]
            self.ranks.append(PROCESSES.Process(target=run_rank, args=(command, variables, own)))
            self.ranks[-1].start()

    def events(self, rank: int = 0) -> list[Event]:
        whole_lines = (self.folders[rank] / "stdout").read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines if line.startswith('{"event"')]

    def digests(self, event: str, rank: int = 0) -> dict[int, str]:
        """By step."""
        return {it["step"]: it["digest"] for it in self.events(rank) if it["event"] == event}

    def has_ended(self) -> bool:
        """Fails if a rank has failed."""
        codes = [process.exitcode for process in self.ranks]
        assert not any(codes), f"the ranks' exit codes are {codes}"
        return None not in codes

    def wait(self) -> Job:
        wait_until(f"the job in {self.folders[0].parent} ends", self.has_ended)
        return self

    def runs_until(self, what: str, condition: Callable[[], object]) -> None:
        def holds() -> object:
            has_ended = self.has_ended()
            result = condition()
            assert result or not has_ended, f"the job ended before {what}"
            return result

        wait_until(what, holds)

    def send(self, number: signal.Signals) -> None:
        for process in self.ranks:
            if process.is_alive():
                os.kill(process.pid, number)


class Cluster:
    """Owns every process and mount of one test."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.bucket = folder, Bucket()
        self.nodes: list[Node] = []
        self.jobs: list[Job] = []

    def fresh_node(self, name: str, flags: Sequence[str], launcher: Sequence[str] = (), has_mount: bool = True) -> Node:
        """An empty cache, at the mount point of that name. Lightning remembers its checkpoints by their paths."""
        node = Node(
            self.bucket, self.folder / name, self.folder / f"node-{len(self.nodes)}", flags, launcher, has_mount
        )
        self.nodes.append(node)
        node.mount()
        return node

    @contextmanager
    def fresh_nodes(self, names: Sequence[str], flags: Sequence[str]) -> Iterator[list[Node]]:
        """Mounts with empty caches, which have to unmount cleanly at the end."""
        nodes = [self.fresh_node(name, flags) for name in names]
        yield nodes
        for node in nodes:
            node.unmount()

    def start(self, program: Path, nodes: Sequence[Node], *arguments: str) -> Job:
        self.jobs.append(Job(self.folder / f"job-{len(self.jobs)}", program, nodes, arguments))
        return self.jobs[-1]

    def print_logs(self) -> None:
        logs = [folder / "stderr" for job in self.jobs[-2:] for folder in job.folders]
        for log in logs + [node.log for node in self.nodes]:
            print(f"{log}:\n{log.read_text()[-3000:]}")

    def kill_everything(self) -> None:
        """As at one instant: the ranks are stopped first, so none sees its daemon die, nor a daemon its rank."""
        for job in self.jobs:
            job.send(signal.SIGSTOP)
        for node in self.nodes:
            node.kill()
        for job in self.jobs:
            job.send(signal.SIGKILL)
            for process in job.ranks:
                process.join(DEADLINE_SECONDS)
            job.store = None
        for node in self.nodes:
            node.clear_mount_point()
