#!/usr/bin/env python3
"""Measures the pause when the daemon is replaced, and what grows when that happens often. Needs tierfs on PATH."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import resource
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import made_up_store
from made_up_store import MIB, PAGE
from scale import WORKERS, Bench, read_file, seconds, status

# The supervisor gives up on daemons that keep ending within 100 ms.
SHORTEST_LIFE_SECONDS = 0.15
CONTENT = b" " * 9


def sample(number: int) -> str:
    return f"mnt/{number // PAGE:08}/{number % PAGE:08}"


def stat_share(count: int, worker: int) -> None:
    for number in range(worker, count, WORKERS):
        os.stat(sample(number))


def hold_open(numbers: range, parent: Connection) -> None:
    """Reads every file each time that it is asked to."""
    descriptors = [os.open(sample(number), os.O_RDONLY) for number in numbers]
    parent.send(None)
    while True:
        parent.recv()
        parent.send(all(os.pread(descriptor, 100, 0) == CONTENT for descriptor in descriptors))


def time_opens(count: int, parent: Connection) -> None:
    """Each time that it is asked, gives the longest wait since it was last asked. Every open goes to the daemon."""
    parent.send(None)
    longest = 0.0
    number = 0
    while True:
        started = time.monotonic()
        read_file(sample(number))
        longest = max(longest, time.monotonic() - started)
        number = (number + 7919) % count
        if parent.poll(0.001):
            parent.recv()
            parent.send(longest)
            longest = 0.0


@contextlib.contextmanager
def child(work: Callable[[Connection], None]) -> Iterator[Connection]:
    """Open files are kept out of this process, since each command that it starts would have to close them all."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=work, args=(theirs,))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        process.kill()
        process.join()


def ask(connection: Connection) -> float:
    connection.send(None)
    return float(connection.recv())


def crash() -> None:
    killed = status()["daemon_pid"]
    os.kill(killed, signal.SIGKILL)
    while status()["daemon_pid"] == killed:
        time.sleep(0.01)


def restart() -> None:
    seconds("tierfs restart mnt")


def resident_mebibytes(pid: int, field: str = "VmRSS") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def sizes_beside_cached_data() -> list[int]:
    sizes = []
    for folder, subfolders, names in os.walk("cache"):
        if folder == "cache":
            subfolders.remove("data")
        for name in names:
            # The databases remove files at any time.
            with contextlib.suppress(FileNotFoundError):
                sizes.append(os.stat(os.path.join(folder, name)).st_blocks * 512)
    return sizes


def footprint() -> dict[str, float]:
    now = status()
    sizes = sizes_beside_cached_data()
    return {
        "supervisor MiB": resident_mebibytes(now["supervisor_pid"]),
        "daemon MiB": resident_mebibytes(now["daemon_pid"]),
        "hand-over MiB": now["counters"]["handover_bytes"] / MIB,
        "supervisor descriptors": len(os.listdir(f"/proc/{now['supervisor_pid']}/fd")),
        "daemon descriptors": len(os.listdir(f"/proc/{now['daemon_pid']}/fd")),
        "backing files": now["counters"]["backing_files"],
        "other files": len(sizes),
        "other files MiB": sum(sizes) / MIB,
    }


@contextlib.contextmanager
def busy_mount(url: str, files: int, open_files: int, flags: str) -> Iterator[Connection]:
    """Every file is cached and has been looked up, and some are open. Yields the process that times opens."""
    with Bench(url, None).mounted(f"tree-{files}-{len(CONTENT)}", f"--cache-size 20GB {flags}"):
        seconds("tierfs warm mnt")
        with multiprocessing.Pool(WORKERS) as pool:
            pool.starmap(stat_share, [(files, worker) for worker in range(WORKERS)])
        held = range(0, files, files // open_files)[:open_files]
        with child(lambda parent: hold_open(held, parent)) as holder:
            counters = status()["counters"]
            assert (counters["files_in_cache"], counters["open_files"]) == (files, open_files)
            print(f"{files:,} cached files, {counters['inodes']:,} inodes held, {open_files:,} files open", flush=True)
            with child(lambda parent: time_opens(files, parent)) as timer:
                yield timer
            assert ask(holder), "an open file gave wrong bytes"
            assert status()["counters"]["files_in_cache"] == files


def pause(url: str, arguments: argparse.Namespace) -> None:
    events: dict[str, Callable[[], None]] = {"no restart": lambda: None, "SIGKILL": crash, "tierfs restart": restart}
    with busy_mount(url, arguments.files, arguments.open_files, arguments.flags) as timer:
        for name, event in events.items():
            pauses = []
            for _ in range(arguments.rounds):
                ask(timer)
                event()
                # Work that the new daemon has put off may stall a later call.
                time.sleep(2)
                pauses.append(ask(timer))
            median = statistics.median(pauses)
            print(f"{name}: the longest open took {median:.3f} s in the median round, {max(pauses):.3f} s at most")
        now = status()
        resident, own = (resident_mebibytes(now["supervisor_pid"], field) for field in ("VmRSS", "RssAnon"))
        shared = now["counters"]["handover_bytes"] / MIB
        print(f"the supervisor: {resident:.1f} MiB resident, {own:.1f} MiB of it its own")
        print(f"the hand-over state: {shared:.1f} MiB", flush=True)


def growth(url: str, arguments: argparse.Namespace) -> None:
    """On a smaller mount, so that each restart is short. Crashes and `tierfs restart` take turns."""
    columns = {}
    with busy_mount(url, 10 * PAGE, PAGE, arguments.flags) as timer:
        for done in range(1, arguments.restarts + 1):
            (crash if done % 2 else restart)()
            time.sleep(SHORTEST_LIFE_SECONDS)
            ask(timer)
            if done == 10 or done % 100 == 0 or done == arguments.restarts:
                # The new daemon may still be tidying up.
                time.sleep(2)
                columns[done] = footprint()
    print(f"{'after restarts':24}" + "".join(f"{done:>9}" for done in columns))
    for name in columns[arguments.restarts]:
        print(f"{name:24}" + "".join(f"{round(column[name], 2):>9}" for column in columns.values()))


def main() -> None:
    parts = {"pause": pause, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help="pause, growth, or by default both")
    parser.add_argument("--files", type=int, default=1_000_000, help="cached files, in whole thousands, for pause")
    parser.add_argument("--open-files", type=int, default=10_000, help="for pause")
    parser.add_argument("--rounds", type=int, default=5, help="restarts of each kind, for pause")
    parser.add_argument("--restarts", type=int, default=500, help="for growth")
    parser.add_argument("--flags", default="", help="for the mount, as in --flags='--passthrough off'")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error("the parts are pause and growth")
    if arguments.files % PAGE or not 0 < arguments.open_files <= arguments.files:
        parser.error("--files takes whole thousands, and --open-files from 1 to that many")
    if min(arguments.rounds, arguments.restarts) < 1:
        parser.error("--rounds and --restarts take at least 1")
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        url = made_up_store.start()
        os.mkdir("mnt")
        for part in arguments.parts:
            parts[part](url, arguments)


if __name__ == "__main__":
    main()
