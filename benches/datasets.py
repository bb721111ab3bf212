#!/usr/bin/env python3
"""Measures `verify` against b3sum, an export against plain files, and mounting a large snapshot.

Run it as root, so that it can drop the page cache. Needs tierfs and b3sum on PATH.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing import Pool
from pathlib import Path

MIB = 1 << 20


def shell(line: str) -> float:
    started = time.monotonic()
    subprocess.run(line, shell=True, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def drop_page_cache() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def fill(folder: str, count: int, size: int) -> None:
    for index in range(count):
        path = Path(f"store/{folder}/{index // 1000}/{index}")
        if index % 1000 == 0:
            path.parent.mkdir(parents=True)
        path.write_bytes(os.urandom(size))


@contextlib.contextmanager
def mounted(arguments: str) -> Iterator[float]:
    seconds = shell(f"tierfs mount {arguments} mnt --cache-dir cache --metadata-ttl 1h")
    try:
        yield seconds
    finally:
        shell("tierfs unmount mnt")


def read(path: str) -> int:
    with open(path, "rb") as file:
        return len(file.read())


def epoch(root: str) -> float:
    paths = [f"{root}/{index // 1000}/{index}" for index in range(20_000)]
    random.shuffle(paths)
    with Pool(8) as pool:
        started = time.monotonic()
        pool.map(read, paths, chunksize=64)
        return time.monotonic() - started


def compare(name: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> None:
    def timed(work: Callable[[], float], is_cold: bool) -> float:
        if is_cold:
            drop_page_cache()
        else:
            work()
        return work()

    for where, is_cold in {"page cache": False, "disk": True}.items():
        times = [(timed(ours, is_cold), timed(theirs, is_cold)) for _ in range(rounds)]
        ratio, seconds = statistics.median(b / a for a, b in times), statistics.median(a for a, _ in times)
        print(f"{name}, from the {where}: {ratio:.2f} ({seconds:.2f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--snapshot-files", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        os.mkdir("mnt")
        fill("large", 4, 512 * MIB)
        fill("small", 20_000, 110 * 1024)
        with mounted("store"):
            for name in ["large", "small"]:
                shell(f"tierfs export mnt/{name} exported/{name}")

                def verify(name: str = name) -> float:
                    return shell(f"tierfs verify mnt/{name}")

                def b3sum(name: str = name) -> float:
                    return shell(f"find exported/{name} -type f -exec b3sum {{}} +")

                compare(f"verify of {name} files against b3sum", verify, b3sum, options.rounds)
            ours, theirs = (lambda: epoch("exported/small")), (lambda: epoch("store/small"))
            compare("an epoch from an export against plain files", ours, theirs, options.rounds)
        if options.snapshot_files:
            fill("many", options.snapshot_files, 16)
            shell("rm -r cache exported")
            with mounted("--cache-size 0 store"):
                print(f"a snapshot of {options.snapshot_files} files: {shell('tierfs snapshot mnt/many -o v1'):.0f} s")
            shell("rm -r cache; sync")
            for attempt in ["first", "second"]:
                with mounted("--snapshot v1") as seconds:
                    pid = json.loads(subprocess.check_output("tierfs status mnt --json --scan-time 0s".split()))["pid"]
                    peak = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
                    print(f"its {attempt} mount: {seconds:.2f} s, at most {peak:.0f} MiB resident")


if __name__ == "__main__":
    main()
