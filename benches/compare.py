#!/usr/bin/env python3
"""Compares the tierfs on PATH with another build, on the rows of race.py.

Run it as root, with minio and s5cmd on PATH.

Two runs of the race differ by more than a small change does. So both builds are mounted at once, and take turns at
short trials. Two mounts of one build differ too, by where their files and pages lie, so each round mounts afresh.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import race
from slow_store import ENVIRONMENT, slow_store

SHARD_MIB = 256
# A row on cached files is repeated for this long in each round.
SECONDS_PER_ROW = 1.5
Trial = Callable[[str], float]


def tierfs(*arguments: str) -> None:
    subprocess.run(["tierfs", *arguments], env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)


def poke(root: str) -> float:
    return race.rate(race.poke, root, random.sample(range(SHARD_MIB * 256), 8000), race.LOADERS)


def stream(root: str) -> float:
    return race.rate(race.scan, root, list(range(SHARD_MIB)), 1)


def map_model(root: str) -> float:
    return race.rate(race.map_tensors, root, race.shuffled(range(0, SHARD_MIB, 4)), race.RANKS)


def checkpoint(root: str) -> float:
    figure = race.rate(race.save, root, list(range(SHARD_MIB)), race.RANKS)
    for path in Path(root).glob("saved-*"):
        path.unlink()
    # Its uploads must not go on during the other build's turn.
    tierfs("sync", root)
    return figure


def from_page_cache(trial: Trial) -> Trial:
    def run(root: str) -> float:
        trial(root)
        return trial(root)

    return run


def from_disk(trial: Trial) -> Trial:
    def run(root: str) -> float:
        race.drop_page_cache(SHARD_MIB)
        return trial(root)

    return run


def evicted(trial: Trial) -> Trial:
    def run(root: str) -> float:
        tierfs("evict", f"{root}/shard")
        return trial(root)

    return run


COLD_ROWS = {
    "walk, cold": from_disk(race.walk),
    "epoch, cold": from_disk(race.epoch),
    "stream, cold": from_disk(stream),
    "mmap model load, cold": evicted(from_disk(map_model)),
}
CACHED_ROWS = {
    "epoch, page cache": from_page_cache(race.epoch),
    "epoch, cache disk": from_disk(race.epoch),
    "stream, page cache": from_page_cache(stream),
    "stream, cache disk": from_disk(stream),
    "4 KiB random, cache disk": from_disk(poke),
    "checkpoint to close": checkpoint,
}


@contextlib.contextmanager
def mounted(program: str, root: str, flags: str) -> Iterator[None]:
    os.makedirs(root, exist_ok=True)
    line = f"mount s3://bench {root} --cache-dir {root}-cache --metadata-ttl 1h {flags}"
    subprocess.run([program, *line.split()], env=ENVIRONMENT, check=True)
    try:
        yield
    finally:
        tierfs("unmount", root)
    shutil.rmtree(f"{root}-cache")


def ratio(trial: Trial, order: list[str], seconds: float) -> float:
    """This build's speed over the other's, from at least one pair of trials."""
    ratios: list[float] = []
    deadline = time.monotonic() + seconds
    while not ratios or time.monotonic() < deadline:
        figures = {root: trial(root) for root in order}
        ratios.append(figures["this"] / figures["other"])
        order = order[::-1]
    return statistics.geometric_mean(ratios)


def one_round(order: list[str], rows: str) -> Iterator[tuple[str, float]]:
    for name, trial in COLD_ROWS.items():
        if rows in name:
            yield name, ratio(trial, order, 0)
    for name, trial in CACHED_ROWS.items():
        if rows in name:
            for root in order:
                tierfs("warm", root)
            yield name, ratio(trial, order, SECONDS_PER_ROW)


def summary(ratios: list[float]) -> str:
    """The geometric mean of the rounds, and two standard errors to either side of it."""
    # Going first helps or harms, so a sample is two rounds, in opposite orders.
    samples = [math.log(one * other) / 2 for one, other in zip(ratios[::2], ratios[1::2], strict=True)]
    mean = math.exp(statistics.mean(samples))
    margin = math.exp(2 * statistics.stdev(samples) / math.sqrt(len(samples)))
    return f"{mean:.3f} | {mean / margin:.3f} to {mean * margin:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=os.path.abspath, help="the other program")
    parser.add_argument("--seconds", type=float, default=600, help="no pair of rounds is begun after this")
    parser.add_argument("--flags", default="", help="for both mounts, as in --flags='--passthrough off'")
    parser.add_argument("--rows", default="", help="only those whose name contains this")
    options = parser.parse_args()
    if not any(options.rows in name for name in COLD_ROWS | CACHED_ROWS):
        parser.error(f"no row has {options.rows!r} in its name")
    programs = {"this": "tierfs", "other": options.other}
    ratios = defaultdict(list)
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work), slow_store(Path(work) / "minio") as url:
        race.fill_bucket(url, SHARD_MIB)
        deadline = time.monotonic() + options.seconds
        for pair in itertools.count():
            if pair >= 2 and time.monotonic() > deadline:
                break
            for order in (["this", "other"], ["other", "this"]):
                with contextlib.ExitStack() as mounts:
                    for root in order:
                        mounts.enter_context(mounted(programs[root], root, f"--endpoint-url {url} {options.flags}"))
                    for name, figure in one_round(order, options.rows):
                        ratios[name].append(figure)
    print("| this ÷ other | mean | ± 2 standard errors | rounds |\n|---|---:|---:|---:|")
    for name, figures in ratios.items():
        print(f"| {name} | {summary(figures)} | {len(figures)} |")


if __name__ == "__main__":
    main()
