#!/usr/bin/env python3
"""Runs training workloads on the local disk, tierfs, s5cmd, and each other mount found on PATH.

Run it as root, so that it can drop the page cache. Needs tierfs, minio and s5cmd on PATH.
"""

from __future__ import annotations

import argparse
import contextlib
import mmap
import os
import random
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing import Pool
from pathlib import Path

from slow_store import ENVIRONMENT, slow_store

MIB = 1 << 20
SAMPLES, SAMPLE_BYTES, SHARD_MIB, LOADERS, RANKS = 4000, 110 * 1024, 1024, 8, 4
TIERFS = "tierfs mount s3://bench mnt --foreground --endpoint-url URL --cache-dir cache --metadata-ttl 1h"
JUICEFS_METADATA = "sqlite3://juicefs.db"
MOUNTS = {
    "tierfs": TIERFS,
    "daemon": f"{TIERFS} --passthrough off",
    "no-open": f"{TIERFS} --read-only --no-open",
    "native": TIERFS,
    "rclone": "rclone mount :s3,provider=Minio,env_auth=true:bench mnt --s3-endpoint URL --config /dev/null"
    " --cache-dir cache --vfs-cache-mode full --dir-cache-time 1h --attr-timeout 1h --no-modtime"
    " --use-server-modtime --vfs-fast-fingerprint --vfs-read-chunk-streams 16 --vfs-read-chunk-size 4M",
    "s3fs": "s3fs bench mnt -f -o url=URL,use_path_request_style,use_cache=CWD/cache,stat_cache_expire=3600"
    ",kernel_cache,parallel_count=16,compat_dir",
    "mountpoint": "mount-s3 bench mnt --foreground --endpoint-url URL --force-path-style --region us-east-1"
    " --maximum-throughput-gbps 25 --cache cache --metadata-ttl 3600 --allow-delete",
    "juicefs": f"juicefs --no-agent mount {JUICEFS_METADATA} mnt --no-usage-report --metrics 127.0.0.1:0"
    " --backup-meta 0 --cache-dir ./cache --free-space-ratio 0.01 --buffer-size 1024 --readdir-cache"
    " --attr-cache 3600 --entry-cache 3600 --dir-entry-cache 3600 --open-cache 3600 --writeback",
}
Rows = Iterator[tuple[str, float]]


def sample(root: str, number: int) -> str:
    return f"{root}/samples/{number % 40}/{number}"


def label(number: int) -> bytes:
    return b"%16d" % number


def drop_page_cache(shard_mebibytes: int = SHARD_MIB) -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("1")
    # Some virtual machines hand free memory back to their host within a second, and the next use of it is four times
    # as slow. Without this, a row would depend on what ran before it.
    mmap.mmap(-1, 2 * shard_mebibytes * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def load(root: str, numbers: list[int]) -> None:
    for number in numbers:
        with open(sample(root, number), "rb") as file:
            assert file.read().startswith(label(number))


def scan(root: str, numbers: list[int]) -> None:
    buffer = bytearray(MIB)
    with open(f"{root}/shard", "rb", buffering=0) as file:
        for number in numbers:
            assert file.readinto(buffer) == MIB and buffer.startswith(label(number))


def poke(root: str, pages: list[int]) -> None:
    with open(f"{root}/shard", "rb", buffering=0) as file:
        assert all(len(os.pread(file.fileno(), 4096, page * 4096)) == 4096 for page in pages)


def map_tensors(root: str, starts: list[int]) -> None:
    with open(f"{root}/shard", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as model:
        assert all(model[start * MIB : (start + 4) * MIB].startswith(label(start)) for start in starts)


def save(root: str, numbers: list[int]) -> None:
    piece = os.urandom(MIB)
    with open(f"{root}/saved-{os.getpid()}-{numbers[0]}", "wb") as file:
        file.writelines(piece for _ in numbers)


def rate(work: Callable[[str, list[int]], None], root: str, items: list[int], processes: int) -> float:
    """Items a second, shared out among the processes."""
    with Pool(processes) as pool:
        started = time.monotonic()
        pool.starmap(work, [(root, items[rank::processes]) for rank in range(processes)], chunksize=1)
        return len(items) / (time.monotonic() - started)


def shuffled(numbers: range) -> list[int]:
    return random.sample(numbers, len(numbers))


def walk(root: str) -> float:
    started = time.monotonic()
    assert sum(path.stat().st_size for path in Path(root, "samples").glob("*/*")) == SAMPLES * SAMPLE_BYTES
    return SAMPLES / (time.monotonic() - started)


def epoch(root: str, passes: int = 1) -> float:
    return rate(load, root, shuffled(range(SAMPLES)) * passes, LOADERS)


def stream(root: str) -> float:
    return rate(scan, root, list(range(SHARD_MIB)), 1)


def cached(root: str, is_writable: bool) -> Rows:
    epoch(root)
    yield "epoch, page cache (files/s)", epoch(root, 5)
    drop_page_cache()
    yield "epoch, cache disk (files/s)", epoch(root)
    yield "stream, cache disk (MiB/s)", stream(root)
    yield "stream, page cache (MiB/s)", stream(root)
    drop_page_cache()
    yield "4 KiB random, cache disk (reads/s)", rate(poke, root, random.sample(range(SHARD_MIB * 256), 32_000), LOADERS)
    if is_writable:
        drop_page_cache()
        yield "checkpoint to close (MiB/s)", rate(save, root, list(range(1024)), RANKS)
        for path in Path(root).glob("saved-*"):
            path.unlink()


@contextlib.contextmanager
def mounted(line: str) -> Iterator[None]:
    os.mkdir("cache")
    # s3fs leaves the working folder before it looks for its cache.
    line = line.replace("CWD", os.getcwd())
    drop_page_cache()
    variables = {name: value for name, value in ENVIRONMENT.items() if name != "AWS_CA_BUNDLE"}
    quiet = subprocess.DEVNULL
    # A group of its own, because tierfs and JuiceFS serve from a child process.
    with subprocess.Popen(line.split(), env=variables, stdout=quiet, stderr=quiet, process_group=0) as daemon:
        try:
            while not os.path.ismount("mnt"):
                assert daemon.poll() is None, f"it did not mount: {line}"
                time.sleep(0.05)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(daemon.pid, signal.SIGKILL)
            subprocess.run(["umount", "--lazy", "mnt"], check=False)
    assert os.listdir("cache"), f"it keeps its cache elsewhere, so the next round would not be cold: {line}"
    shutil.rmtree("cache")


def on_mount(line: str) -> Rows:
    with mounted(line):
        yield "walk, cold (files/s)", walk("mnt")
        yield "epoch, cold (files/s)", epoch("mnt")
        yield "stream, cold (MiB/s)", stream("mnt")
        yield from cached("mnt", "--read-only" not in line)
    with mounted(line):
        yield "mmap model load, cold (MiB/s)", 4 * rate(map_tensors, "mnt", shuffled(range(0, SHARD_MIB, 4)), RANKS)


def pinned_natively(line: str) -> Rows:
    with mounted(line):
        subprocess.run(["tierfs", "pin", "--native", "mnt"], stdout=subprocess.DEVNULL, check=True)
        try:
            yield from cached("mnt", False)
        finally:
            subprocess.run(["tierfs", "unpin", "mnt"], stdout=subprocess.DEVNULL, check=True)


def s5cmd(url: str, line: str) -> float:
    drop_page_cache()
    started = time.monotonic()
    subprocess.run(f"s5cmd --log error --endpoint-url {url} {line}".split(), env=ENVIRONMENT, check=True)
    return time.monotonic() - started


def copies(url: str) -> Rows:
    yield "epoch, cold (files/s)", SAMPLES / s5cmd(url, "--numworkers 96 cp s3://bench/samples/* copy/")
    yield "stream, cold (MiB/s)", SHARD_MIB / s5cmd(url, "cp -c 16 -p 16 s3://bench/shard copy/")
    shutil.rmtree("copy")


def import_into_juicefs(url: str) -> None:
    """It keeps files in a format of its own, and so cannot read the bucket that the others do."""
    line = f"juicefs --no-agent format --storage minio --bucket {url}/juicefs --trash-days 0 {JUICEFS_METADATA} bench"
    keys = {"ACCESS_KEY": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "SECRET_KEY": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
    subprocess.run(line.split(), env=ENVIRONMENT | keys, capture_output=True, check=True)
    with mounted(MOUNTS["juicefs"].removesuffix(" --writeback")):
        shutil.copytree("disk", "mnt", dirs_exist_ok=True)


def fill_bucket(url: str, shard_mebibytes: int) -> None:
    for number in range(SAMPLES):
        os.makedirs(os.path.dirname(sample("disk", number)), exist_ok=True)
        Path(sample("disk", number)).write_bytes(label(number) + os.urandom(SAMPLE_BYTES - 16))
    with open("disk/shard", "wb") as shard:
        shard.writelines(label(number) + os.urandom(MIB - 16) for number in range(shard_mebibytes))
    s5cmd(url, "mb s3://bench")
    s5cmd(url, "--numworkers 32 cp disk/ s3://bench/")


def main() -> None:
    found = [name for name, line in MOUNTS.items() if shutil.which(line.split()[0])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", default=["disk", "s5cmd", *found])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    random.seed(1)
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work), slow_store(Path(work) / "minio") as url:
        os.mkdir("mnt")
        fill_bucket(url, SHARD_MIB)
        if "juicefs" in options.systems:
            import_into_juicefs(url)
        for system in options.systems * options.rounds:
            baselines = {"disk": cached("disk", True), "s5cmd": copies(url)}
            measure = pinned_natively if system == "native" else on_mount
            for row, figure in baselines.get(system) or measure(MOUNTS[system].replace("URL", url)):
                figures[row][system].append(figure)
    print(f"| median of {options.rounds} | {' | '.join(options.systems)} |\n|---|{'---:|' * len(options.systems)}")
    for row, by_system in figures.items():
        cells = [f"{statistics.median(by_system[it]):,.0f}" if it in by_system else "" for it in options.systems]
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
