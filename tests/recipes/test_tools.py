"""Tools that know nothing of object stores, on two mounts of one bucket that are in no cache group."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cluster import DEADLINE_SECONDS, MOUNT_POINTS, Cluster, Node
from ordinary_tools import APPENDS, ROWS

TOOLS = Path(__file__).with_name("ordinary_tools.py")
GIT = "git -c user.name=tierfs -c user.email=tierfs@example.invalid"


@pytest.fixture
def nodes(cluster: Cluster) -> Iterator[list[Node]]:
    with cluster.fresh_nodes(MOUNT_POINTS, ()) as nodes:
        yield nodes


def shell(node: Node, script: str, deadline: int = DEADLINE_SECONDS) -> str:
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["sh", "-ec", f"cd {node.root}; {script}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=deadline)
    assert done.returncode == 0, f"{script}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def tool(node: Node, arguments: str) -> str:
    return shell(node, f"python {TOOLS} {arguments}")


def hand_over(writer: Node, reader: Node) -> None:
    writer.tierfs("sync")
    reader.tierfs("refresh")


@pytest.mark.parametrize("library", ["lance", "delta"])
def test_two_nodes_append_to_one_table_at_once_and_lose_no_commit(nodes: list[Node], library: str) -> None:
    a, b = nodes
    tool(a, f"{library}_append table first 1")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: tool(node, f"{library}_append table {node.root.name} {APPENDS}"), nodes))
    # No sync comes first: a commit that has returned is in the store with its data.
    for node in (a, b):
        node.tierfs("refresh")
        assert tool(node, f"{library}_count table") == str([ROWS, APPENDS * ROWS, APPENDS * ROWS])


def test_nested_zarr_groups(nodes: list[Node]) -> None:
    a, b = nodes
    tool(a, "zarr_write store.zarr x")
    hand_over(a, b)
    tool(b, "zarr_write store.zarr yy")
    hand_over(b, a)
    assert tool(a, "zarr_sum store.zarr") == str([("x", 64), ("yy", 128)])


def test_pyarrow_reads_a_table_that_has_hadoops_markers(cluster: Cluster, nodes: list[Node]) -> None:
    a, b = nodes
    tool(a, "parquet_write table one")
    for folder in ("table", "table/writer%3Done", "table/writer%3Dnone"):
        cluster.bucket.put(f"/{folder}_%24folder%24", "")
    hand_over(a, b)
    assert tool(b, "parquet_count table") == str(ROWS)


def test_lmdb_readers_on_two_nodes_upload_no_data_and_do_not_conflict(nodes: list[Node]) -> None:
    a, b = nodes
    tool(a, "lmdb_write db")
    hand_over(a, b)
    uploaded = [node.counters()["uploaded_bytes"] for node in nodes]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda node: tool(node, "lmdb_read db"), nodes)) == ["2000", "2000"]
    for node, before in zip(nodes, uploaded, strict=True):
        node.tierfs("sync")
        assert node.counters()["uploaded_bytes"] - before < 100_000


def test_a_uv_venv_runs_on_another_node(nodes: list[Node]) -> None:
    a, b = nodes
    # uv links a venv's files to those in its cache.
    uv = "uv --offline --no-config --cache-dir uv-cache"
    project = '[project]\nname = "hello"\nversion = "1"\nscripts = { hello = "hello:main" }\n'
    project += '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    shell(a, f"mkdir -p hello/src/hello; echo '{project}' > hello/pyproject.toml")
    shell(a, "echo 'def main(): print(\"hello\")' > hello/src/hello/__init__.py")
    shell(a, f"{uv} venv --relocatable --python {sys.executable} venv; {uv} pip install --python venv ./hello")
    hand_over(a, b)
    assert shell(b, "venv/bin/hello") == "hello"


def test_a_git_clone_is_clean_on_another_node(nodes: list[Node]) -> None:
    a, b = nodes
    shell(a, "git init -q origin; cd origin; echo true > run; chmod +x run; ln -s run alias; echo text > notes")
    shell(a, f"cd origin; git add .; {GIT} commit -qm First; cd ..; git clone -q origin clone")
    hand_over(a, b)
    assert shell(b, "cd clone; git status --porcelain; git fsck --no-progress; ./alias") == ""
    shell(b, f"cd clone; echo more >> notes; {GIT} commit -qam Second; git gc -q")
    hand_over(b, a)
    assert shell(a, "cd clone; git status --porcelain; git log --format=%s") == "Second\nFirst"


def test_a_data_loader_with_tmpdir_on_the_mount(nodes: list[Node]) -> None:
    # A socket's path has at most 107 bytes.
    assert shell(nodes[0], f"mkdir tmp; TMPDIR=/proc/$$/cwd/tmp python {TOOLS} loader_sum") == "4950"


def test_the_trainers_rotation_on_another_node_removes_the_oldest_checkpoint(nodes: list[Node]) -> None:
    a, b = nodes
    # Unless the times span a second, it goes by the numbers.
    shell(
        a,
        "for step in 800 900 1000; do mkdir -p run/checkpoint-$step; date > run/checkpoint-$step/model; sleep 1; done",
    )
    hand_over(a, b)
    tool(b, "trainer_rotate run")
    assert shell(b, "ls run") == "checkpoint-1000\ncheckpoint-900"
