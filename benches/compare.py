#!/usr/bin/env python3
"""Compares the tierfs on PATH with another build, on the rows of race.py. Run it as root, with minio and s5cmd on PATH.

Whole rounds of the race differ by more than a small change does. So both builds are mounted at once, and take turns at
short trials. Each figure is the median ratio of two trials that were next to each other.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import race
from slow_store import ENVIRONMENT, slow_store

SHARD_MIB = 256


def tierfs(*arguments: str) -> None:
    subprocess.run(["tierfs", *arguments], env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)


def walk(root: str) -> float:
    started = time.monotonic()
    return sum(1 for path in Path(root, "samples").glob("*/*") if path.stat()) / (time.monotonic() - started)


def poke(root: str) -> float:
    return race.rate(race.poke, root, random.sample(range(SHARD_MIB * 256), 8000), race.LOADERS)


def stream(root: str) -> float:
    return race.rate(race.scan, root, list(range(SHARD_MIB)), 1)


def checkpoint(root: str) -> float:
    figure = race.rate(race.save, root, list(range(SHARD_MIB)), race.RANKS)
    for path in Path(root).glob("saved-*"):
        path.unlink()
    return figure


def from_page_cache(trial: Callable[[str], float]) -> Callable[[str], float]:
    def run(root: str) -> float:
        trial(root)
        return trial(root)

    return run


def from_disk(trial: Callable[[str], float]) -> Callable[[str], float]:
    def run(root: str) -> float:
        race.drop_page_cache()
        return trial(root)

    return run


def cold(trial: Callable[[str], float]) -> Callable[[str], float]:
    def run(root: str) -> float:
        tierfs("evict", root)
        # The kernel keeps pages of a file that the daemon has served.
        race.drop_page_cache()
        return trial(root)

    return run


ROWS = {
    "epoch, cold": cold(race.epoch),
    "stream, cold": cold(stream),
    "walk, names cached": from_disk(walk),
    "epoch, page cache": from_page_cache(race.epoch),
    "epoch, cache disk": from_disk(race.epoch),
    "stream, page cache": from_page_cache(stream),
    "stream, cache disk": from_disk(stream),
    "4 KiB random, cache disk": from_disk(poke),
    "checkpoint to close": checkpoint,
}


def compare(name: str, trial: Callable[[str], float], seconds: float) -> None:
    ratios: list[float] = []
    deadline = time.monotonic() + seconds
    while len(ratios) < 4 or time.monotonic() < deadline:
        for order in (["this", "other"], ["other", "this"]):
            figures = {root: trial(root) for root in order}
            ratios.append(figures["this"] / figures["other"])
    low, median, high = statistics.quantiles(ratios)
    print(f"| {name} | {median:.2f} | {low:.2f} to {high:.2f} | {len(ratios)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=os.path.abspath, help="the other program")
    parser.add_argument("--seconds", type=float, default=20, help="for each row")
    parser.add_argument("--flags", default="", help="for both mounts, as in --flags='--passthrough off'")
    parser.add_argument("--rows", default="", help="only those whose name contains this")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work), slow_store(Path(work) / "minio") as url:
        race.fill_bucket(url, SHARD_MIB)
        with contextlib.ExitStack() as mounts:
            for root, program in {"this": "tierfs", "other": options.other}.items():
                os.mkdir(root)
                flags = f"--endpoint-url {url} --cache-dir {root}-cache --metadata-ttl 1h {options.flags}".split()
                subprocess.run([program, "mount", "s3://bench", root, *flags], env=ENVIRONMENT, check=True)
                mounts.callback(tierfs, "unmount", root)
            print("| this ÷ other | median | middle half | pairs |\n|---|---:|---:|---:|")
            for name, trial in ROWS.items():
                if options.rows in name:
                    tierfs("warm", "this")
                    tierfs("warm", "other")
                    compare(name, trial, options.seconds)


if __name__ == "__main__":
    main()
