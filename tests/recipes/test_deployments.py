"""The recipes of docs/recipes.md, with their commands taken from that page."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import DEADLINE_SECONDS, Bucket, wait_until
from slurm import Slurm
from test_group import Hub
from transformers import GPT2Config, GPT2LMHeadModel

PROJECT = Path(__file__).parents[2]
PAGE = (PROJECT / "docs/recipes.md").read_text()
# Every Debian system has these two.
ALICE, BOB = "daemon", "bin"


class Site:
    """A folder that stands for the root of a machine, and a bucket that stands for each one that the page names."""

    def __init__(self, root: Path) -> None:
        self.root, self.bucket = root, Bucket()
        self.tierfs = shutil.copy(os.environ["TIERFS"], root / "tierfs")
        self.environment = os.environ | {"TIERFS_ENDPOINT_URL": self.bucket.endpoint}

    def localize(self, text: str) -> str:
        text = re.sub(r"s3://my-", f"s3://{self.bucket.name}/", text)
        text = re.sub(r"(?<![\w/])/(mnt|nvme|etc/tierfs)/", rf"{self.root}/\1/", text)
        for mountpoint in re.findall(rf"{self.root}/mnt/\w+", text):
            Path(mountpoint).mkdir(parents=True, exist_ok=True)
        return text

    def run(self, *command: str | Path, **variables: str) -> str:
        environment = self.environment | variables
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    def follow(self, start: str, **variables: str) -> None:
        """Runs the one command of the page that starts so."""
        [line] = [line for line in PAGE.replace("\\\n", "").splitlines() if line.startswith(start)]
        self.run(*shlex.split(self.localize(line), comments=True), **variables)

    def unmount_all(self) -> None:
        for line in Path("/proc/self/mountinfo").read_text().splitlines():
            if (mountpoint := line.split()[4]).startswith(str(self.root)):
                self.run("tierfs", "unmount", "--force", mountpoint)


@pytest.fixture
def site() -> Iterator[Site]:
    # Other users cannot enter pytest's own folders.
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        site = Site(Path(root))
        yield site
        site.unmount_all()


def test_two_users_share_a_slurm_node(site: Site) -> None:
    site.bucket.put("/datasets/train/part-0", "data")
    config, script = site.root / "etc/tierfs/data.toml", site.root / "prolog.sh"
    config.parent.mkdir(parents=True)
    config.write_text(site.localize((PROJECT / "config/shared-node.toml").read_text()))
    prolog = site.localize((PROJECT / "config/slurm-prolog.sh").read_text())
    script.write_text(prolog.replace("/usr/bin/tierfs", str(site.tierfs)))
    script.chmod(0o755)
    site.follow("tierfs mount --config")
    data = site.root / "mnt/data"

    with Slurm(site.root / "slurm", script) as slurm:
        # Bob's job has a file open, half written, for as long as Alice's jobs come and go.
        writing = f"mkdir -m 700 {data}/runs/bob; cd {data}/runs/bob; echo x >secret; exec 3>open; echo half >&3"
        bobs = slurm.submit(BOB, f"{writing}; sleep {5 * DEADLINE_SECONDS}")
        wait_until("Bob's file is open", lambda: "runs/bob/open" in site.run("tierfs", "uploads", data))

        training = f"cat {data}/datasets/train/part-0 >{data}/runs/result"
        for tree in ("datasets/train", "runs/bob"):
            assert slurm.wait(slurm.submit(ALICE, training, f"--comment=warm={data}/{tree}")) == "COMPLETED"
        assert site.bucket.get("/runs/result") == b"data"
        wait_until("the node is in service", lambda: slurm.node_state() in ("mixed", "allocated"))

        allowed, refused = json.loads(site.run("tierfs", "jobs", data, "--json"))
        assert (allowed["done_files"], allowed["user"]) == (1, 1)
        assert allowed["job"].startswith("slurm:")
        assert refused["missing"][0]["reason"] == "permission denied"

        slurm.cancel(bobs)
        assert site.bucket.get("/runs/bob/open") == b"half\n"
        wait_until("the node is idle", lambda: slurm.node_state() == "idle")


def test_one_node_fills_a_hub_cache_and_the_next_needs_no_hub(site: Site) -> None:
    files = {"config.json": b"{}", "model.safetensors": os.urandom(1 << 20)}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    load = [sys.executable, Path(__file__).with_name("fill_hf_home.py"), "owner/model", *files]
    variables = dict(re.findall(r"^export (HF_\w+)=(\S+)", site.localize(PAGE), re.MULTILINE))
    assert set(variables) == {"HF_HOME", "HF_TOKEN_PATH"}

    site.follow("tierfs mount s3://my-huggingface")
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        online = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        try:
            assert json.loads(site.run(*load, **variables, **online)) == digests
        finally:
            hub.shutdown()
    assert hub.gets == Counter(files.keys())
    site.follow("tierfs sync /mnt/huggingface")

    site.unmount_all()
    shutil.rmtree(site.root / "nvme")
    site.follow("tierfs mount s3://my-huggingface")
    assert json.loads(site.run(*load, **variables, HF_HUB_OFFLINE="1")) == digests


def is_ready(port: int) -> bool:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz", timeout=DEADLINE_SECONDS):
            return True
    except urllib.error.HTTPError:
        return False


def test_a_server_that_starts_once_the_mount_is_ready_downloads_nothing(site: Site) -> None:
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=64))
    model.save_pretrained(site.root / "saved")
    for file in (site.root / "saved").iterdir():
        site.bucket.put(f"/models/chat/v1/{file.name}", f"@{file}")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    site.follow("tierfs mount s3://my-models", TIERFS_METRICS=f"127.0.0.1:{port}")
    wait_until("it is ready", lambda: is_ready(port))
    site.follow("tierfs pin /mnt/models")

    def downloaded_bytes() -> int:
        return json.loads(site.run("tierfs", "status", site.root / "mnt/models", "--json"))["counters"][
            "downloaded_bytes"
        ]

    before = downloaded_bytes()
    load = "import sys, transformers; print(transformers.AutoModel.from_pretrained(sys.argv[1]).num_parameters())"
    assert int(site.run(sys.executable, "-c", load, site.root / "mnt/models/chat/v1")) == model.num_parameters()
    assert downloaded_bytes() == before


def test_the_command_for_those_who_come_from_other_mounts_works(site: Site) -> None:
    site.bucket.put("/bucket/prefix/file", "x")
    site.follow("tierfs mount s3://my-bucket/prefix")
    assert site.run("stat", "-c", "%U %a", site.root / "mnt/data/file") == "nobody 640\n"


def test_each_flag_in_the_table_of_other_mounts_exists() -> None:
    table = PAGE.partition("## Coming from")[2]
    ours = [line.split("|")[-2] for line in table.splitlines() if line.startswith("| ")]
    flags = set(re.findall(r"--[a-z-]+", " ".join(ours)))
    usage = subprocess.run(["tierfs", "mount", "--help"], capture_output=True, text=True, check=True).stdout
    assert len(flags) > 10
    assert flags <= set(re.findall(r"--[a-z-]+", usage))
