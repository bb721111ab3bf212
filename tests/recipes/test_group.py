"""Real libraries on a cache group whose nodes each have a network namespace."""

from __future__ import annotations

import hashlib
import json
import os
import random
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import toy
from cluster import DEADLINE_SECONDS, Cluster, Node, wait_until
from network import Network

HOSTS = 16
HERE = Path(__file__).parent


@pytest.fixture
def network(cluster: Cluster) -> Iterator[Network]:
    network = Network(HOSTS, cluster.bucket.endpoint)
    yield network
    network.close()


def start_group(cluster: Cluster, network: Network, mounts: int, cache_nodes: int = 0) -> list[Node]:
    secret = cluster.folder / "secret"
    subprocess.run(["tierfs", "secret", secret], check=True, timeout=DEADLINE_SECONDS)
    # On a busy test machine, a peer that is only slow must not count as down.
    flags = ["--group-secret-file", secret, "--peers", network.address(0), "--peer-timeout", "5s", "--memory", "256MiB"]
    for host in range(mounts + cache_nodes):
        cluster.fresh_node(f"mount-{host}", flags, network.enter(host), has_mount=host < mounts)

    def has_met_all(node: Node) -> bool:
        group = node.status()["group"]
        return group["members"] - group["unreachable"] == len(cluster.nodes)

    wait_until("every node sees every other", lambda: all(map(has_met_all, cluster.nodes)))
    return cluster.nodes


def test_a_job_on_sixteen_nodes_goes_on_while_an_idle_node_and_a_cache_node_die(
    cluster: Cluster, network: Network
) -> None:
    *ranks, idle, cache_node = start_group(cluster, network, HOSTS - 1, cache_nodes=1)
    stop = cluster.folder / "stop"
    job = cluster.start(HERE / "save_and_reload.py", ranks, str(stop))

    def run_for(steps: int) -> None:
        for _ in range(steps):
            done = len(job.digests("reloaded"))
            job.runs_until("another step is done", lambda done=done: len(job.digests("reloaded")) > done)

    run_for(2)
    network.cut_off(HOSTS - 2)
    idle.kill()
    run_for(1)
    assert cache_node.counters()["peer_sent_bytes"] > 0, "the job never needed it"
    cache_node.kill()
    run_for(2)
    stop.touch()
    last = max(job.wait().digests("reloaded"))

    shards = [f"__{rank}_0.distcp" for rank in range(len(ranks))]
    kept = [f"step-{step}/{name}" for step in range(last - toy.KEEP + 1, last + 1) for name in [".metadata", *shards]]
    wait_until("the bucket has the last checkpoints alone", lambda: sorted(cluster.bucket.files()) == sorted(kept))
    assert ranks[0].status()["group"]["unreachable"] == 2
    assert not any(node.counters()["called_off_checkpoints"] for node in ranks)


class Hub(ThreadingHTTPServer):
    """It sends a file only once both nodes have asked about it, so that each finds it missing."""

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.files = files
        self.heads: Counter[str] = Counter()
        self.gets: Counter[str] = Counter()
        self.counted = threading.Condition()


class HubRequest(BaseHTTPRequestHandler):
    server: Hub

    def answer(self, counter: Counter[str]) -> bytes:
        name = self.path.rpartition("/")[2]
        if name not in self.server.files:
            self.send_error(404)
            return b""
        with self.server.counted:
            counter[name] += 1
            self.server.counted.notify_all()
            assert self.server.counted.wait_for(lambda: self.server.heads[name] >= 2, DEADLINE_SECONDS)
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_HEAD(self) -> None:
        self.answer(self.server.heads)

    def do_GET(self) -> None:
        self.wfile.write(self.answer(self.server.gets))


def test_two_nodes_fill_one_hf_home_and_download_each_file_once(cluster: Cluster, network: Network) -> None:
    nodes = start_group(cluster, network, 2)
    files = {f"part-{number}.bin": random.Random(number).randbytes(100 << number) for number in range(16)}
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        environment["HF_HUB_ETAG_TIMEOUT"] = str(DEADLINE_SECONDS)
        command = [sys.executable, HERE / "fill_hf_home.py", "owner/model", *files]
        homes = [environment | {"HF_HOME": str(node.root / "huggingface")} for node in nodes]
        fillers = [subprocess.Popen(command, env=home, stdout=subprocess.PIPE) for home in homes]
        try:
            outputs = [filler.communicate(timeout=DEADLINE_SECONDS)[0] for filler in fillers]
        finally:
            for filler in fillers:
                filler.kill()
            hub.shutdown()
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert [json.loads(output) for output in outputs] == [digests, digests]
    assert hub.gets == Counter(files.keys())
    for node in nodes:
        node.tierfs("sync")
