"""MinIO on loopback, behind a relay that delays each answer as a cloud store would."""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

DELAY_SECONDS = 0.03
CHUNK = 1 << 20
ENVIRONMENT = os.environ | {
    "AWS_ACCESS_KEY_ID": "bench-access",
    "AWS_SECRET_ACCESS_KEY": "bench-secret",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MINIO_ROOT_USER": "bench-access",
    "MINIO_ROOT_PASSWORD": "bench-secret",
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "MINIO_CI_CD": "1",
}


def pump(source: socket.socket, sink: socket.socket, asked: threading.Event, is_answer: bool) -> None:
    """Moves bytes one way. The first bytes that follow a request wait for the delay."""
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, CHUNK)
    with contextlib.suppress(OSError):
        while source.recv(1, socket.MSG_PEEK):
            count = os.splice(source.fileno(), writing, CHUNK)
            if not is_answer:
                asked.set()
            elif asked.is_set():
                asked.clear()
                time.sleep(DELAY_SECONDS)
            while count:
                count -= os.splice(reading, sink.fileno(), count)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(reading)
    os.close(writing)


def relay(listener: socket.socket, port: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            ends = (listener.accept()[0], socket.create_connection(("127.0.0.1", port)))
            asked = threading.Event()
            for index, end in enumerate(ends):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=(end, ends[1 - index], asked, index == 1), daemon=True).start()


@contextlib.contextmanager
def slow_store(folder: Path, host: str = "127.0.0.1") -> Iterator[str]:
    """Yields the endpoint's URL."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    server = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(300):
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster"):
                break
            time.sleep(0.1)
        with socket.create_server((host, 0), backlog=1024) as listener:
            # Not a thread, since a library may keep the interpreter's lock while it waits for the mount.
            relaying = multiprocessing.get_context("fork").Process(target=relay, args=(listener, port), daemon=True)
            relaying.start()
            try:
                yield f"http://{host}:{listener.getsockname()[1]}"
            finally:
                relaying.kill()
    finally:
        server.kill()
        server.wait()
