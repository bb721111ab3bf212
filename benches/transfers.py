#!/usr/bin/env python3
"""Measures warm-up and the drain against s5cmd, fsync and close, `warm --follow`, and the daemon's memory.

Needs tierfs, minio and s5cmd on PATH, and about 25 GiB in the temporary folder.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from slow_store import ENVIRONMENT, slow_store

MIB = 1 << 20
SMALL_FILES, SMALL_BYTES = 4000, 110 * 1024
SHARDS, SHARD_BYTES = 4, 256 * MIB
MEDIUM_BYTES = 12 * MIB
S5CMD_TUNING = {"small": "--numworkers 96 cp", "shards": "cp -c 8 -p 16"}


def run(line: str) -> str:
    done = subprocess.run(line.split(), env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{line}: {done.stderr}")
    return done.stdout


def seconds(line: str) -> float:
    os.sync()
    start = time.monotonic()
    run(line)
    return time.monotonic() - start


class Bench:
    def __init__(self, work: Path, endpoint: str, rounds: int) -> None:
        self.work, self.endpoint, self.rounds = work, endpoint, rounds
        self.at = work / "mnt"
        self.s5cmd = f"s5cmd --log error --endpoint-url {endpoint}"
        self.small = [f"small/{index % 40}/{index}" for index in range(SMALL_FILES)]
        self.at.mkdir()
        files = [(name, SMALL_BYTES) for name in self.small] + [(f"shards/{n}", SHARD_BYTES) for n in range(SHARDS)]
        for name, size in [*files, ("medium", MEDIUM_BYTES)]:
            (work / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            (work / "data" / name).write_bytes(os.urandom(size))
        run(f"{self.s5cmd} mb s3://bench")
        run(f"{self.s5cmd} --numworkers 32 cp {work}/data/ s3://bench/")

    def mount_line(self, flags: str) -> str:
        return f"tierfs mount s3://bench {self.at} --endpoint-url {self.endpoint} --cache-dir {self.work}/cache {flags}"

    @contextlib.contextmanager
    def mounted(self, flags: str = "") -> Iterator[None]:
        run(self.mount_line(flags))
        try:
            yield
        finally:
            run(f"tierfs unmount --force {self.at}")
            shutil.rmtree(self.work / "cache")

    def status(self) -> Any:
        return json.loads(run(f"tierfs status {self.at} --json --scan-time 0s"))

    def peak_mib(self) -> float:
        lines = Path(f"/proc/{self.status()['pid']}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024

    def compare(self, name: str, one_round: Callable[[int], tuple[float, float]]) -> None:
        ours, theirs = map(statistics.median, zip(*map(one_round, range(self.rounds)), strict=True))
        print(f"{name}: tierfs {ours:.2f} s, s5cmd {theirs:.2f} s, speed ratio {theirs / ours:.2f}", flush=True)

    def warm(self) -> None:
        for tree, tuning in S5CMD_TUNING.items():

            def one_round(_: int, tree: str = tree, tuning: str = tuning) -> tuple[float, float]:
                with self.mounted():
                    ours = seconds(f"tierfs warm {self.at}/{tree}")
                theirs = seconds(f"{self.s5cmd} {tuning} s3://bench/{tree}/* {self.work}/copy/")
                shutil.rmtree(self.work / "copy")
                return ours, theirs

            self.compare(f"warm {tree}", one_round)

    def drain(self) -> None:
        """One mount stages the files and uploads next to nothing. The next is timed from its start."""
        for tree, tuning in S5CMD_TUNING.items():

            def one_round(number: int, tree: str = tree, tuning: str = tuning) -> tuple[float, float]:
                run(self.mount_line("--upload-limit 1kB/s"))
                run(f"cp -r {self.work}/data/{tree} {self.at}/ours-{tree}{number}")
                run(f"tierfs unmount --force {self.at}")
                os.sync()
                start = time.monotonic()
                with self.mounted():
                    run(f"tierfs sync {self.at}")
                    ours = time.monotonic() - start
                run(f"{self.s5cmd} rm s3://bench/ours-*")
                theirs = seconds(f"{self.s5cmd} {tuning} {self.work}/data/{tree}/ s3://bench/theirs-{tree}{number}/")
                run(f"{self.s5cmd} rm s3://bench/theirs-*")
                return ours, theirs

            self.compare(f"drain {tree}", one_round)

    def fsync(self) -> None:
        """A small fsync while 10 GiB of other files wait, on the open link and under a limit."""
        piece = os.urandom(SHARD_BYTES)
        for flags in ("", "--upload-limit 5MB/s"):
            with self.mounted(flags):
                for number in range(40):
                    (self.at / f"waiting-{number}").write_bytes(piece)
                waiting, times = self.status()["pending_upload_bytes"], []
                for number in range(20):
                    with (self.at / f"waiting-small-{number}").open("wb", buffering=0) as file:
                        file.write(piece[:4096])
                        start = time.monotonic()
                        os.fsync(file.fileno())
                        times.append(time.monotonic() - start)
                    time.sleep(0.25)
                for path in self.at.glob("waiting-*"):
                    path.unlink()
                run(f"tierfs sync {self.at}")
            figures = f"median {statistics.median(times):.3f} s, slowest {max(times):.3f} s"
            print(f"fsync of 4 KiB while {waiting / MIB / 1024:.1f} GiB wait {flags}: {figures}", flush=True)

    def backlog(self) -> None:
        """The memory that pending changes take, beside the inodes that the kernel holds for them."""
        count = 50_000
        with self.mounted("--upload-limit 1kB/s"):
            before, start = self.status()["counters"]["resident_bytes"], time.monotonic()
            (self.at / "backlog").mkdir()
            for number in range(count):
                (self.at / f"backlog/{number:012}.bin").write_bytes(bytes(100))
            written = time.monotonic()
            each = (self.peak_mib() * MIB - before) / count
            shutil.rmtree(self.at / "backlog")
            rates = f"{count / (written - start):.0f} made/s, {count / (time.monotonic() - written):.0f} removed/s"
            print(f"a backlog of {count} files: {each:.0f} bytes each, {rates}", flush=True)

    def close(self) -> None:
        """Making a small file. Each close looks through the writer's other descriptors."""
        count = 1000

        def one_round(others: int, round_number: int) -> float:
            # The forced unmount may leave a round's folder in the bucket.
            folder = self.at / f"closed-{others}-{round_number}"
            with self.mounted("--upload-limit 1kB/s"), contextlib.ExitStack() as held:
                for _ in range(others):
                    held.enter_context(open(os.devnull))
                folder.mkdir()
                start = time.monotonic()
                for number in range(count):
                    (folder / str(number)).write_bytes(bytes(100))
                taken = time.monotonic() - start
                shutil.rmtree(folder)
            return taken / count

        for others in (0, 900):
            each = statistics.median(one_round(others, number) for number in range(self.rounds))
            print(f"making a file of 100 bytes, with {others} others open: {each * 1000:.1f} ms", flush=True)

    def follow(self) -> None:
        order, files_per_second = random.Random(1).sample(self.small, SMALL_FILES), 400
        (self.work / "order").write_text("\n".join(order))
        with self.mounted(f"--cache-size {SMALL_FILES * SMALL_BYTES // 5}B"), ThreadPoolExecutor(8) as pool:
            run(f"tierfs warm {self.at} --follow --background --from-file {self.work}/order")
            start = time.monotonic()

            def load(index: int) -> None:
                time.sleep(max(0, start + index / files_per_second - time.monotonic()))
                assert len((self.at / order[index]).read_bytes()) == SMALL_BYTES

            list(pool.map(load, range(SMALL_FILES)))
            counters = self.status()["counters"]
        waited, fetched = counters["store_waits"] / SMALL_FILES, counters["downloaded_bytes"] / SMALL_BYTES
        print(f"follow, 20% cache, {files_per_second} files/s: {waited:.2%} of reads waited; {fetched:.0f} fetches")

    def memory(self) -> None:
        run(f"{self.s5cmd} cp {self.work}/data/medium s3://bench/many/0")
        copies = "\n".join(f"cp s3://bench/many/0 s3://bench/many/{number}" for number in range(1, 500))
        (self.work / "copies").write_text(copies)
        run(f"{self.s5cmd} --numworkers 8 run {self.work}/copies")

        def stream(number: int) -> None:
            with (self.at / f"many/{number}").open("rb", buffering=0) as file:
                assert all(len(file.read(MIB)) == MIB for _ in range(MEDIUM_BYTES // MIB))

        with self.mounted():
            print(f"memory, just mounted: {self.status()['counters']['resident_bytes'] / MIB:.0f} MiB")
            list(ThreadPoolExecutor(4).map(Path.read_bytes, (self.at / "shards").iterdir()))
            time.sleep(22)
            print(f"memory, idle after reading 1 GiB: {self.status()['counters']['resident_bytes'] / MIB:.0f} MiB")
        for limit in (256, 1024):
            with self.mounted(f"--memory {limit}MiB --cache-size 1GiB"):
                list(ThreadPoolExecutor(500).map(stream, range(500)))
                print(f"memory, 500 large files being read, --memory {limit}MiB: peak {self.peak_mib():.0f} MiB")

    def long_list(self) -> None:
        (self.work / "list").write_text(("\n".join(self.small) + "\n") * (10_000_000 // SMALL_FILES))
        with self.mounted("--memory 256MiB --metadata-ttl 1h"):
            taken = seconds(f"tierfs warm {self.at} --from-file {self.work}/list")
            print(f"a list of ten million lines, --memory 256MiB: {taken:.0f} s, peak {self.peak_mib():.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every_part = ["warm", "drain", "fsync", "backlog", "close", "follow", "memory", "long_list"]
    parser.add_argument("parts", nargs="*", default=every_part)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, slow_store(Path(work) / "minio") as endpoint:
        bench = Bench(Path(work), endpoint, arguments.rounds)
        for part in arguments.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
