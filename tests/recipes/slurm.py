"""A Slurm cluster of one node, on loopback, with all of its state in one folder. It takes root."""

from __future__ import annotations

import os
import socket
import subprocess
from pathlib import Path

from cluster import DEADLINE_SECONDS, wait_until

CONFIG = """
ClusterName=tierfs
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
Prolog={script}
Epilog={script}
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, folder: Path, script: Path) -> None:
        self.folder, self.servers = folder, []
        folder.mkdir(mode=0o755)
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            ports = {"controller_port": first.getsockname()[1], "node_port": second.getsockname()[1]}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, script=script, **ports))
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}

    def __enter__(self) -> Slurm:
        key = self.folder / "munge.key"
        key.touch(mode=0o600)
        key.write_bytes(os.urandom(128))
        files = [f"--{name}={self.folder}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
        try:
            self.start("munged", "--foreground", "--force", f"--key-file={key}", *files)
            wait_until("munge listens", (self.folder / "munge.socket").exists)
            # Each binds the address of the host's name, and that must be loopback.
            for server in ("slurmctld -D", "slurmd -D -N localhost"):
                self.start("unshare", "--uts", "sh", "-c", f"hostname localhost && exec {server}")
            wait_until("the node is idle", lambda: self.node_state() == "idle")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        subprocess.run(["scancel", "--partition=all"], env=self.environment, timeout=DEADLINE_SECONDS)
        for server in reversed(self.servers):
            server.terminate()
            server.wait(DEADLINE_SECONDS)

    def start(self, *command: str) -> None:
        self.servers.append(subprocess.Popen(command, env=self.environment))

    def run(self, *command: str) -> str:
        done = subprocess.run(
            command, env=self.environment, cwd="/", capture_output=True, text=True, timeout=DEADLINE_SECONDS
        )
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def node_state(self) -> str:
        """It is empty while the controller is starting."""
        command = ["sinfo", "--noheader", "--format=%T"]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
        return done.stdout.strip()

    def submit(self, user: str, script: str, *flags: str) -> str:
        submit = ["sbatch", "--parsable", "--output=/dev/null", *flags, f"--wrap=set -e; {script}"]
        return self.run("runuser", "--user", user, "--", *submit)

    def wait(self, job: str) -> str:
        """Returns the job's last state, once its epilog has ended."""

        def state() -> str:
            return self.run("squeue", "--noheader", "--states=all", f"--job={job}", "--format=%T")

        wait_until(f"job {job} has ended", lambda: state() in ("COMPLETED", "FAILED", "CANCELLED"))
        return state()

    def cancel(self, job: str) -> None:
        self.run("scancel", job)
        self.wait(job)
