#!/usr/bin/env python3
"""Measures tierfs at size, against a store that makes its keys and bytes up. Needs tierfs on PATH."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import Pool, Process
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from slow_store import ENVIRONMENT

MIB = 1 << 20
PAGE, FILLER = 1000, os.urandom(MIB - 16)


class Store(BaseHTTPRequestHandler):
    """The bucket `flat-N-SIZE` has N keys of SIZE bytes, and `tree-N-SIZE` has them in folders of 1,000."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: Any) -> None:
        pass

    def answer(self, status: int, length: int, headers: str = "") -> None:
        head = f'HTTP/1.1 {status} OK\r\nContent-Length: {length}\r\nETag: "1"\r\n{headers}'
        self.wfile.write(f"{head}Last-Modified: Tue, 14 Nov 2023 22:13:20 GMT\r\n\r\n".encode())

    def listing(self, shape: str, count: int, size: int, query: dict[str, list[str]]) -> None:
        folder, slash, start = query.get("prefix", [""])[0].rpartition("/")
        is_folders = shape == "tree" and not folder
        count = count if shape == "flat" else count // PAGE if is_folders else PAGE
        first = int(start or query.get("continuation-token", ["0"])[0]) if not start or start.isdigit() else count
        end = min(count, first + (1 if start else PAGE))
        entry = f"<Contents><Key>{folder}{slash}%08d</Key><Size>{size}</Size><ETag>1</ETag></Contents>"
        entry = "<CommonPrefixes><Prefix>%08d/</Prefix></CommonPrefixes>" if is_folders else entry
        body = f"<ListBucketResult><IsTruncated>{str(end < count and not start).lower()}</IsTruncated>"
        body += f"<NextContinuationToken>{end}</NextContinuationToken>"
        body += "".join(entry % number for number in range(first, end)) + "</ListBucketResult>"
        self.answer(200, len(body))
        self.wfile.write(body.encode())

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        shape, count, size = url.path.split("/")[1].split("-")
        if url.query:
            return self.listing(shape, int(count), int(size), parse_qs(url.query))
        wanted = self.headers.get("Range")
        first, last = map(int, wanted[6:].split("-")) if wanted else (0, int(size) - 1)
        self.answer(206 if wanted else 200, last + 1 - first, f"Content-Range: bytes {first}-{last}/{size}\r\n")
        for offset in range(first, last + 1, MIB) if self.command == "GET" else []:
            self.wfile.write((b"%16d" % offset + FILLER)[: last + 1 - offset])

    do_HEAD = do_GET


def seconds(line: str) -> float:
    started = time.monotonic()
    subprocess.run(line, shell=True, env=ENVIRONMENT, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def status() -> Any:
    return json.loads(subprocess.check_output("tierfs status mnt --json --scan-time 0s".split()))


def peak() -> str:
    kibibytes = Path(f"/proc/{status()['pid']}/status").read_text().split("VmHWM:")[1].split()[0]
    return f"at most {int(kibibytes) // 1024} MiB resident"


def hold_open(numbers: range) -> None:
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(f"mnt/{number:08}", "rb")) for number in numbers]
        while not os.path.exists("all-open"):
            time.sleep(0.1)
        assert all(file.read() == (b"%16d" % 0 + FILLER)[:100_000] for file in files)


class Bench:
    def __init__(self, url: str) -> None:
        self.url = url

    @contextlib.contextmanager
    def mounted(self, bucket: str, flags: str = "", keeps_cache: bool = False) -> Iterator[float]:
        line = f"tierfs mount s3://{bucket} mnt --endpoint-url {self.url} --cache-dir cache --metadata-ttl 1h {flags}"
        taken = seconds(line)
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

    def inodes(self) -> None:
        with self.mounted("tree-1000000-9"):
            seconds("tierfs warm mnt --metadata-only")
            before, taken = status()["counters"]["resident_bytes"], seconds("find mnt -size +1")
            counters = status()["counters"]
            each = (counters["resident_bytes"] - before) / counters["inodes"]
            print(f"a million files walked and stat'ed in {taken:.0f} s: {each:.0f} B for each inode held")

    def files(self) -> None:
        for count in [100_000, 1_000_000]:
            with self.mounted(f"tree-{count}-9", keeps_cache=True):
                print(f"{count:,} files: cached at {seconds('tierfs warm mnt') / count * 1e6:.0f} us each,", end=" ")
                print(f"{peak()};", end=" ")
            with self.mounted(f"tree-{count}-9") as taken:
                served = taken + seconds(f"cat mnt/{count // PAGE - 1:08}/00000999")
                loaded = served + seconds("tierfs status mnt --scan-time 0s")
                assert status()["counters"]["downloaded_bytes"] == 0
                print(f"remounted and read in {served:.2f} s, all accounts loaded in {loaded:.2f} s, {peak()}")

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
                assert file.readinto(buffer) == MIB and buffer == b"%16d" % offset + FILLER
            speed, final = size / MIB / (time.monotonic() - started), status()
            fetched, used = final["counters"]["downloaded_bytes"] / size, final["disks"][0]["used_bytes"] / (1 << 30)
            print(f"100 GiB through 5 GiB: {speed:.0f} MiB/s, {fetched:.3f} copies, {used:.2f} GiB kept, {peak()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["keys", "inodes", "files", "handles", "huge"])
    parts, (_, descriptors) = parser.parse_args().parts, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    ThreadingHTTPServer.request_queue_size = 1024
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Store)
        Process(target=server.serve_forever, daemon=True).start()
        os.mkdir("mnt")
        for part in parts:
            getattr(Bench(f"http://127.0.0.1:{server.server_port}"), part)()


if __name__ == "__main__":
    main()
