"""The only test that leaves loopback: it mounts a small public model from the Hugging Face Hub."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEADLINE_SECONDS = 600


def test_a_mounted_model_gives_the_outputs_of_a_downloaded_one(tmp_path: Path, online: dict[str, str]) -> None:
    def run(*command: str | Path) -> str:
        done = subprocess.run(command, env=online, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    mount = tmp_path / "mount"
    mount.mkdir()
    run("tierfs", "mount", f"hf://{MODEL}", mount, "--cache-dir", tmp_path / "cache", "--cache-size", "1GiB")
    try:
        commit = json.loads(run("tierfs", "status", mount, "--json"))["sources"][0]["commit"]
        run(sys.executable, Path(__file__).with_name("compare_with_hub.py"), mount, MODEL, commit)
        assert json.loads(run("tierfs", "status", mount, "--json"))["counters"]["checksum_mismatches"] == 0
    finally:
        run("tierfs", "unmount", mount, "--force")
