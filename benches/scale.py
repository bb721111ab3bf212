#!/usr/bin/env python3
"""Measures tierfs at size, against a store that makes its keys and bytes up. Needs tierfs on PATH."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import made_up_store
from made_up_store import MIB, PAGE, content
from slow_store import ENVIRONMENT

CRATE = Path(__file__).resolve().parent.parent
WORKERS = 8
SMALL_MEMORY = "--memory 256MiB"


def seconds(line: str) -> float:
    started = time.monotonic()
    subprocess.run(line, shell=True, env=ENVIRONMENT, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def status() -> Any:
    return json.loads(subprocess.check_output("tierfs status mnt --json --scan-time 0s".split()))


def peak() -> str:
    kibibytes = Path(f"/proc/{status()['pid']}/status").read_text().split("VmHWM:")[1].split()[0]
    return f"at most {int(kibibytes) // 1024} MiB resident"


def requests() -> int:
    counters = status()["counters"]
    return int(counters["list_requests"] + counters["head_requests"] + counters["get_requests"])


def read_file(path: str) -> None:
    with open(path, "rb", buffering=0) as file:
        assert file.read() == b" " * 9


def read_sample(number: int) -> None:
    read_file(f"mnt/{number // PAGE:08}/{number % PAGE:08}")


def read_share(count: int, seed: int, worker: int) -> None:
    order = list(range(worker, count, WORKERS))
    random.Random(seed * WORKERS + worker).shuffle(order)
    for number in order:
        read_sample(number)


def epoch(count: int, seed: int) -> float:
    """The seconds that it takes to read each file of a tree once, in shuffled order."""
    with Pool(WORKERS) as pool:
        started = time.monotonic()
        pool.starmap(read_share, [(count, seed, worker) for worker in range(WORKERS)], chunksize=1)
        return time.monotonic() - started


def read_cache_share(worker: int) -> float:
    folders = sorted(Path("cache/data").iterdir())[worker::WORKERS]
    paths = [entry.path for folder in folders for entry in os.scandir(folder)]
    random.Random(worker).shuffle(paths)
    started = time.monotonic()
    for path in paths:
        read_file(path)
    return time.monotonic() - started


def epoch_without_mount() -> float:
    """The same over the cache's own files, to show how much of the time is the disk's and the kernel's."""
    with Pool(WORKERS) as pool:
        return max(pool.map(read_cache_share, range(WORKERS), chunksize=1))


def read_until(count: int, deadline: float) -> int:
    """Returns how many files it has read."""
    numbers, reads = random.Random(os.getpid()), 0
    while time.monotonic() < deadline:
        read_sample(numbers.randrange(count))
        reads += 1
    return reads


def hold_open(numbers: range) -> None:
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(f"mnt/{number:08}", "rb")) for number in numbers]
        while not os.path.exists("all-open"):
            time.sleep(0.1)
        assert all(file.read() == content(0)[:100_000] for file in files)


class Bench:
    def __init__(self, url: str, count: int | None) -> None:
        self.url = url
        self.count = count

    @contextlib.contextmanager
    def mounted(self, bucket: str, flags: str = "", keeps_cache: bool = False, ttl: str = "1d") -> Iterator[float]:
        line = f"tierfs mount s3://{bucket} mnt --endpoint-url {self.url} --cache-dir cache --metadata-ttl {ttl}"
        taken = seconds(f"{line} {flags}")
        try:
            yield taken
        finally:
            seconds("tierfs unmount --force mnt")
            if not keeps_cache:
                shutil.rmtree("cache")

    def keys(self) -> None:
        for shape in ["tree", "flat"]:
            for count in [1_000_000, 10_000_000]:
                with self.mounted(f"{shape}-{count}-9", keeps_cache=True):
                    each = seconds("tierfs warm mnt --metadata-only") / count * 1e6
                    print(f"{count:,} keys, {shape}: listed at {each:.1f} us a key, {peak()};", end=" ")
                with self.mounted(f"{shape}-{count}-9") as taken:
                    print(f"remounted in {taken:.2f} s")

    def far(self) -> None:
        """A store that answers slowly, so that only requests in parallel are fast."""
        delay, count, size = 0.1, 300_000, 8 << 30
        far = Bench(made_up_store.start(delay), None)
        for shape in ["tree", "flat"]:
            with far.mounted(f"{shape}-{count}-9"):
                taken = seconds(f"test $(find mnt -type f | wc -l) = {count}")
                gain, sent = count / PAGE * delay / taken, requests() / (count / PAGE)
                print(f"{shape}: found {count / taken:,.0f} files a second, {gain:.1f} times as many", end=" ")
                print(f"as one page at a time would, with {sent:.2f} requests for each page")
        with Bench(made_up_store.start(10 * delay), None).mounted(f"flat-1-{size}", "--cache-size 20GB"):
            buffer = bytearray(MIB)
            with open("mnt/00000000", "rb", buffering=0) as file:
                speeds = []
                for gibibyte in range(0, size, 1 << 30):
                    started = time.monotonic()
                    for offset in range(gibibyte, gibibyte + (1 << 30), MIB):
                        assert file.readinto(buffer) == MIB and buffer.startswith(b"%16d" % offset)
                    speeds.append(round(1024 / (time.monotonic() - started)))
            print(f"a stream from a store that takes a second to answer: {speeds} MiB/s, in each GiB")

    def inodes(self) -> None:
        with self.mounted("tree-1000000-9", SMALL_MEMORY):
            seconds("tierfs warm mnt --metadata-only")
            taken = seconds("find mnt -size +1")
            print(f"a million files stat'ed in {taken:.0f} s: {status()['counters']['inodes']:,} inodes held, {peak()}")

    def files(self) -> None:
        for count in [self.count] if self.count else [300_000, 3_000_000]:
            bucket = f"tree-{count}-9"

            def report(step: str, taken: float, count: int = count) -> None:
                print(f"{count:,} files, {step}: {taken / count * 1e6:.0f} us a file, {peak()}", flush=True)

            with self.mounted(bucket, f"{SMALL_MEMORY} --cache-size 20GB", keeps_cache=True):
                report("warm-up", seconds("tierfs warm mnt"))
                for seed in [1, 2]:
                    report(f"epoch {seed}", epoch(count, seed))
                assert status()["counters"]["get_requests"] == count
            taken = epoch_without_mount()
            print(f"{count:,} files, an epoch over the cache's files: {taken / count * 1e6:.0f} us a file", flush=True)
            with self.mounted(bucket, f"{SMALL_MEMORY} --cache-size 20GB", keeps_cache=True) as taken:
                served = taken + seconds(f"cat mnt/{count // PAGE - 1:08}/00000999")
                counters = status()["counters"]
                assert (counters["downloaded_bytes"], counters["files_in_cache"]) == (0, count)
                print(f"{count:,} files: remounted and read in {served:.2f} s")
                half = status()["disks"][0]["used_bytes"] // 2
            with self.mounted(bucket, f"{SMALL_MEMORY} --cache-size {half}B"):
                started = time.monotonic()
                while status()["counters"]["files_in_cache"] > count // 2:
                    time.sleep(0.5)
                report("eviction of half, by the policy", 2 * (time.monotonic() - started))
                report("tierfs evict of the rest", 2 * seconds("tierfs evict mnt"))

    def index(self) -> None:
        count = self.count or 100_000_000
        bucket = f"tree-{count}-9"
        Path("tierfs.toml").write_text(
            f"source = 's3://{bucket}'\nendpoint-url = '{self.url}'\nmountpoint = 'mnt'\ncache-dir = 'cache'\n"
            "cache-size = '1TB'\nmemory = '256MiB'\nlog-level = 'error'"
        )
        fill = ["bench", "--bench", "internals", "--", "fill-index", str(Path("tierfs.toml").resolve()), str(count)]
        subprocess.run(["cargo", *fill], cwd=CRATE, env=ENVIRONMENT, check=True)
        size = sum(file.stat().st_size for file in Path("cache/index").iterdir())
        print(f"{count:,} entries take {size / count:.0f} bytes each in the index")
        os.sync()
        for file in Path("cache/index").iterdir():
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with self.mounted(bucket, f"{SMALL_MEMORY} --cache-size 1TB") as taken:
            assert status()["counters"]["files_in_cache"] == count
            missed = seconds(f"cat mnt/{count // PAGE - 1:08}/00000999")
            evicted = seconds("tierfs evict mnt/00000007")
            assert status()["counters"]["files_in_cache"] == count + 1 - PAGE
            print(f"mounted in {taken:.2f} s, a miss in {missed:.2f} s, a folder evicted in {evicted:.2f} s, {peak()}")

    def freshness(self) -> None:
        count, ttl = self.count or 1_000_000, 60
        with self.mounted(f"tree-{count}-9", keeps_cache=True):
            seconds("tierfs warm mnt")
        with self.mounted(f"tree-{count}-9", ttl=f"{ttl}s"), Pool(WORKERS) as pool:
            # The start is left out, since every folder is listed then.
            pool.starmap(read_until, [(count, time.monotonic() + ttl / 2)] * WORKERS, chunksize=1)
            before = requests()
            reads = sum(pool.starmap(read_until, [(count, time.monotonic() + 4 * ttl)] * WORKERS, chunksize=1))
            print(f"{reads / 4 / ttl:,.0f} opens and {(requests() - before) / 4 / ttl:.1f} requests a second")

    def handles(self) -> None:
        with self.mounted("flat-10048-100000"), Pool(64) as pool:
            reading = pool.map_async(hold_open, [range(rank, 10_048, 64) for rank in range(64)], chunksize=1)
            while status()["counters"]["open_files"] < 10_048 and not reading.ready():
                time.sleep(0.2)
            Path("all-open").touch()
            reading.get()
            print(f"64 processes held 10,048 files open and read them, {peak()}")

    def huge(self) -> None:
        size, buffer = 100 << 30, bytearray(MIB)
        with self.mounted(f"flat-1-{size}", "--cache-size 5GiB"), open("mnt/00000000", "rb", buffering=0) as file:
            started = time.monotonic()
            for offset in range(0, size, MIB):
                assert file.readinto(buffer) == MIB and buffer == content(offset)
            speed, final = size / MIB / (time.monotonic() - started), status()
            fetched, used = final["counters"]["downloaded_bytes"] / size, final["disks"][0]["used_bytes"] / (1 << 30)
            print(f"100 GiB through 5 GiB: {speed:.0f} MiB/s, {fetched:.3f} copies, {used:.2f} GiB kept, {peak()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["keys", "far", "inodes", "files", "index", "freshness", "handles", "huge"]
    )
    parser.add_argument("--files", type=int, help="for the parts files, index and freshness, in place of their own")
    arguments, (_, descriptors) = parser.parse_args(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        url = made_up_store.start()
        os.mkdir("mnt")
        for part in arguments.parts:
            getattr(Bench(url, arguments.files), part)()


if __name__ == "__main__":
    main()
