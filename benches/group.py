#!/usr/bin/env python3
"""Measures a cache group: copies taken from the store, stalls under faults, and streams from a peer.

Run it as root. Needs tierfs, minio, s5cmd, etcd, nginx, curl, openssl, ip and tc on PATH. Each node gets
a network namespace on a private bridge, so nothing leaves the machine.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from slow_store import ENVIRONMENT, slow_store

MIB, GIB = 1 << 20, 1 << 30
HUB, NODES = "192.0.2.254", 4
DATASETS = {"small": (4000, 110 * 1024), "shards": (40, 24 * MIB), "stream": (1, GIB)}


def run(line: str) -> str:
    return subprocess.run(line.split(), env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True).stdout


def inside(node: int) -> str:
    return f"nsenter --net=/run/netns/tierfs-bench-{node}"


@contextlib.contextmanager
def network() -> Iterator[None]:
    for line in ["link set lo up", "link add switch up type bridge", f"address add {HUB}/24 dev switch"]:
        run(f"ip {line}")
    with contextlib.ExitStack() as stack:
        for node in range(NODES):
            name = f"tierfs-bench-{node}"
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
            run(f"ip link add port{node} up master switch type veth peer name eth0 netns {name}")
            for line in [f"address add 192.0.2.{node + 1}/24 dev eth0", "link set eth0 up", "link set lo up"]:
                run(f"ip -n {name} {line}")
        yield


@contextlib.contextmanager
def server(line: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(line.split(), stderr=subprocess.DEVNULL) as process:
        try:
            time.sleep(2)
            yield process
        finally:
            process.kill()


def cpu_seconds(pid: int) -> float:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rsplit(")")[1].split()[11:13])) / os.sysconf("SC_CLK_TCK")


class Bench:
    def __init__(self, work: Path, endpoint: str, rounds: int) -> None:
        self.work, self.endpoint, self.rounds = work, endpoint, rounds
        for name, (count, size) in DATASETS.items():
            (work / "data" / name).mkdir(parents=True)
            for index in range(count):
                (work / "data" / name / str(index)).write_bytes(os.urandom(size))
        run(f"s5cmd --log error --endpoint-url {endpoint} mb s3://bench")
        run(f"s5cmd --log error --endpoint-url {endpoint} --numworkers 32 cp {work}/data/ s3://bench/")
        run(f"tierfs secret {work}/secret")

    def at(self, node: int) -> Path:
        return self.work / f"mnt{node}"

    def mount(self, node: int, flags: str) -> None:
        with contextlib.suppress(OSError):
            self.at(node).mkdir()
        store = f"s3://bench {self.at(node)} --endpoint-url {self.endpoint} --cache-dir {self.work}/cache{node}"
        seeds = "" if "--etcd" in flags else "--peers 192.0.2.1"
        run(f"{inside(node)} tierfs mount {store} --group-secret-file {self.work}/secret {seeds} {flags}")

    @contextlib.contextmanager
    def group(self, *flags: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for node, own in enumerate(flags):
                self.mount(node, own)
                stack.callback(shutil.rmtree, self.work / f"cache{node}")
                stack.callback(run, f"tierfs unmount --force {self.at(node)}")
            yield

    def status(self, node: int) -> Any:
        return json.loads(run(f"tierfs status {self.at(node)} --json --scan-time 0s"))

    def downloaded(self) -> int:
        return sum(self.status(node)["counters"]["downloaded_bytes"] for node in range(NODES))

    def read(self, node: int, name: str) -> None:
        with open(self.at(node) / name, "rb") as file:
            assert file.read() == (self.work / "data" / name).read_bytes(), f"wrong bytes in {name}"
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def copies(self) -> None:
        for name in ["small", "shards"]:
            count, size = DATASETS[name]

            def epoch(reads: list[tuple[int, str]], total: int = count * size) -> float:
                before = self.downloaded()
                with ThreadPoolExecutor(4 * NODES) as pool:
                    list(pool.map(lambda read: self.read(*read), random.sample(reads, len(reads))))
                return (self.downloaded() - before) / total

            files = [f"{name}/{index}" for index in range(count)]
            with self.group(*["--cache-size 2GiB"] * NODES):
                copies = epoch([(node, file) for node in range(NODES) for file in files])
            with self.group(*[f"--cache-size {count * size * 2 // 5}B"] * NODES):
                epochs = [epoch([(random.randrange(NODES), file) for file in files]) for _ in range(4)]
            later = ", ".join(f"{share:.1%}" for share in epochs[1:])
            print(f"{name}: {copies:.3f} copies when all read it cold; at 2.5 caches, later epochs fetch {later}")

    def stalls(self) -> None:
        peer_url = f"http://{HUB}:2380"
        urls = f"--listen-client-urls http://{HUB}:2379 --advertise-client-urls http://{HUB}:2379"
        urls += f" --listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url}"
        owner = f"--etcd http://{HUB}:2379 --cache-size 2GiB"
        reader = f"--etcd http://{HUB}:2379 --consumer --cache-size 0"
        with (
            server(f"etcd --data-dir {self.work}/etcd {urls} --initial-cluster default={peer_url}") as etcd,
            self.group(reader, owner, owner, owner),
            ThreadPoolExecutor(4) as pool,
        ):
            run(f"tierfs warm --group {self.at(0)}/small {self.at(0)}/shards")
            waits: list[float] = []
            is_over = threading.Event()

            def keep_reading(name: str) -> None:
                while not is_over.is_set():
                    started = time.monotonic()
                    self.read(0, f"{name}/{random.randrange(DATASETS[name][0])}")
                    waits.append(time.monotonic() - started)

            def isolate_reader(verb: str) -> None:
                for node in range(1, NODES):
                    run(f"ip -n tierfs-bench-{node} route {verb} blackhole 192.0.2.1")

            readers = [pool.submit(keep_reading, name) for name in ["small", "small", "small", "shards"]]
            status = self.status(1)

            def signal_node(number: signal.Signals) -> None:
                # The supervisor would replace a daemon that alone was paused or killed.
                for process in ["supervisor_pid", "daemon_pid"]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(status[process], number)

            events: dict[str, Callable[[], object]] = {
                "no fault": lambda: None,
                "a node is paused": lambda: signal_node(signal.SIGSTOP),
                "it resumes": lambda: signal_node(signal.SIGCONT),
                "a node is cut off": lambda: run("ip link set port1 nomaster"),
                "it is connected again": lambda: run("ip link set port1 master switch"),
                "the reader is cut off from every peer": lambda: isolate_reader("add"),
                "the reader is connected again": lambda: isolate_reader("del"),
                "etcd is stopped": etcd.kill,
                "a node is killed": lambda: signal_node(signal.SIGKILL),
                "it restarts": lambda: self.mount(1, owner),
            }
            try:
                for name, event in events.items():
                    waits.clear()
                    event()
                    time.sleep(5)
                    print(f"{name}: the slowest of {len(waits)} whole-file reads took {max(waits):.2f} s")
            finally:
                is_over.set()
            for outcome in readers:
                outcome.result()

    def streams(self) -> None:
        work = self.work
        key = f"-newkey ed25519 -nodes -subj /CN=bench -keyout {work}/key.pem -out {work}/cert.pem"
        subprocess.run(f"openssl req -x509 {key}".split(), stderr=subprocess.DEVNULL, check=True)
        (work / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {work}/nginx.pid; error_log stderr; events {{}}"
            f"http {{ access_log off; server {{ listen 443 ssl; ssl_protocols TLSv1.3; root {work}/data;"
            f"ssl_certificate {work}/cert.pem; ssl_certificate_key {work}/key.pem; output_buffers 2 1m; }} }}"
        )
        curl = f"{inside(1)} curl -ksf --noproxy * --tls13-ciphers TLS_AES_128_GCM_SHA256 https://192.0.2.1/stream/0"

        def rate(line: str) -> float:
            os.sync()
            started = time.monotonic()
            run(line)
            return GIB / MIB / (time.monotonic() - started)

        def from_peer(flags: str) -> list[float]:
            self.mount(1, f"--consumer {flags}")
            pids = [self.status(node)["pid"] for node in range(2)]
            before = [cpu_seconds(pid) for pid in pids]
            speed = rate(f"dd if={self.at(1)}/stream/0 of=/dev/null bs=1M status=none")
            used = [cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True)]
            assert self.status(1)["counters"]["peer_received_bytes"] >= GIB
            run(f"tierfs unmount {self.at(1)}")
            shutil.rmtree(work / "cache1")
            return [speed, *used]

        with server(f"{inside(0)} nginx -c {work}/nginx.conf"), self.group(""):
            run(f"tierfs warm {self.at(0)}/stream")
            for link in ["unshaped", "10gbit", "5gbit", "2500mbit"]:
                if link != "unshaped":
                    run(f"{inside(0)} tc qdisc replace dev eth0 root tbf rate {link} burst 2mb latency 20ms")
                for name, flags in {"kept on disk": "", "not kept": "--cache-size 0"}.items():
                    rounds = [[rate(f"{curl} -o /dev/null"), *from_peer(flags)] for _ in range(self.rounds)]
                    plain, ours, owner, reader = map(statistics.median, zip(*rounds, strict=True))
                    ratio = statistics.median(figures[1] / figures[0] for figures in rounds)
                    print(f"{link}, {name}: {ours:.0f} MiB/s against TLS at {plain:.0f}, {ratio:.2f};", end=" ")
                    print(f"CPU s/GiB {owner:.2f} on the owner and {reader:.2f} on the reader")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["copies", "stalls", "streams"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if "TIERFS_BENCH_HUB" not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", sys.executable, *sys.argv], os.environ | {"TIERFS_BENCH_HUB": "1"})
    random.seed(1)
    with tempfile.TemporaryDirectory() as work, network(), slow_store(Path(work) / "minio", HUB) as endpoint:
        bench = Bench(Path(work), endpoint, options.rounds)
        for part in options.parts:
            {"copies": bench.copies, "stalls": bench.stalls, "streams": bench.streams}[part]()


if __name__ == "__main__":
    main()
