"""Network namespaces on a bridge of their own. The only way out of one is to the test's store."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import threading
import urllib.parse
import uuid
from concurrent.futures import ThreadPoolExecutor


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True, timeout=60)


def copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def forward(listener: socket.socket, address: tuple[str, int]) -> None:
    """Runs until the listener is shut down."""
    with contextlib.suppress(OSError):
        while True:
            inner, _ = listener.accept()
            outer = socket.create_connection(address)
            for pair in ((inner, outer), (outer, inner)):
                threading.Thread(target=copy, args=pair, daemon=True).start()


class Network:
    def __init__(self, hosts: int, store_url: str) -> None:
        self.name = f"tierfs-test-{uuid.uuid4().hex[:8]}"
        self.cleanup = contextlib.ExitStack()
        store = urllib.parse.urlsplit(store_url)
        self.add_namespace(self.name)
        ip(f"-n {self.name} link add switch up type bridge")
        for host in range(hosts):
            name = f"{self.name}-{host}"
            self.add_namespace(name)
            ip(f"-n {self.name} link add port{host} up master switch type veth peer name eth0 netns {name}")
            ip(f"-n {name} address add {self.address(host)}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
            self.show_store(host, (store.hostname, store.port))

    def add_namespace(self, name: str) -> None:
        ip(f"netns add {name}")
        self.cleanup.callback(ip, f"netns delete {name}")

    def show_store(self, host: int, address: tuple[str, int]) -> None:
        def listen() -> socket.socket:
            with open(f"/run/netns/{self.name}-{host}") as namespace:
                os.setns(namespace, os.CLONE_NEWNET)
            return socket.create_server(address)

        # Only that thread enters the namespace, and the socket stays in it.
        with ThreadPoolExecutor(1) as thread:
            listener = self.cleanup.enter_context(thread.submit(listen).result())
        self.cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=forward, args=(listener, address), daemon=True).start()

    def address(self, host: int) -> str:
        return f"192.0.2.{host + 1}"

    def enter(self, host: int) -> list[str]:
        """What to put before a command to run it on a host."""
        return ["nsenter", f"--net=/run/netns/{self.name}-{host}"]

    def cut_off(self, host: int) -> None:
        """Its packets vanish with no error, as when a machine is switched off."""
        ip(f"-n {self.name} link set port{host} nomaster")

    def close(self) -> None:
        self.cleanup.close()
