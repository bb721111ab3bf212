//! Runs each workload in a process of its own.
//!
//! A page fault on the mount can hold its process's memory lock while the daemon asks the store, so a mapping must not
//! be in the process that serves the store. It also makes each workload a training job of its own, so that the deletes
//! of one do not wait for the files of another.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use anyhow::{bail, ensure};
use fastrand::Rng;

use super::{Workload, workload_named};
use crate::support::Mount;

const DONE: &str = "done";
const CLOSE: &str = "close";

/// A request is a line with a step's seed, or `CLOSE`. The answer is a line with `DONE`, or with the error.
pub struct Process {
    pub name: &'static str,
    pub steps: u64,
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Process {
    /// It runs in the mount's home folder.
    pub fn start(mount: &Mount, name: &'static str) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (_, module) = module_path!().split_once("::").unwrap();
        let mut command = mount.program(std::env::current_exe().unwrap());
        command.args(["--ignored", "--nocapture", "--exact", &format!("{module}::serve_a_workload")]);
        command.env("TIERFS_JOB", name).env("WORKLOAD", name);
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
        Self { name, steps: 0, child, socket: BufReader::new(ours) }
    }

    fn ask(&mut self, request: &str) -> anyhow::Result<()> {
        writeln!(self.socket.get_mut(), "{request}")?;
        let mut answer = String::new();
        if self.socket.read_line(&mut answer)? == 0 {
            // A failed read of a mapping is a SIGBUS.
            bail!("its process ended with {}", self.child.wait()?);
        }
        ensure!(answer.trim_end() == DONE, "{}", answer.trim_end());
        Ok(())
    }
}

impl Workload for Process {
    fn step(&mut self, random: &mut Rng) -> anyhow::Result<()> {
        self.ask(&random.u64(..).to_string())?;
        self.steps += 1;
        Ok(())
    }

    fn close(&mut self) -> anyhow::Result<()> {
        self.ask(CLOSE)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "the entry point of the processes that the kill tests start"]
fn serve_a_workload() {
    let mut workload = workload_named(&std::env::var("WORKLOAD").expect("only the kill tests run this"));
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    for request in BufReader::new(&socket).lines() {
        let outcome = match request.unwrap().as_str() {
            CLOSE => workload.close(),
            seed => workload.step(&mut Rng::with_seed(seed.parse().unwrap())),
        };
        let answer = outcome.map_or_else(|error| format!("{error:#}").replace('\n', " "), |()| DONE.to_owned());
        writeln!(&socket, "{answer}").unwrap();
    }
}
