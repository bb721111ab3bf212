//! A daemon with its own mount point, cache and home folder.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::{ACCESS_KEY, S3, SECRET_KEY, eventually};

#[derive(Clone, Copy, PartialEq)]
pub enum DataPath {
    Passthrough,
    Daemon,
}

pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), out: text(&output.stdout), err: text(&output.stderr) }
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0, &[])
    }

    #[track_caller]
    pub fn exits(self, code: i32, saying: &[&str]) -> Self {
        let is_right = self.code == code && saying.iter().all(|words| self.err.contains(words));
        assert!(is_right, "expected exit {code} and {saying:?}, got exit {}:\n{}{}", self.code, self.out, self.err);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

pub fn pid_of(number: &Value) -> Pid {
    Pid::from_raw(number.as_i64().unwrap() as i32).unwrap()
}

/// As `ps` spells them. A process that has gone has none.
pub fn thread_states(process: Pid) -> Vec<char> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    stats.filter_map(|stat| stat.rsplit_once(") ")?.1.chars().next()).collect()
}

pub struct Mount {
    pub home: tempfile::TempDir,
    /// What follows `tierfs mount`. Commands run in the home folder, where the mount point is `mnt`.
    /// This tree's, unless a test mixes releases.
    pub binary: PathBuf,
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The network namespace that the daemon runs in.
    pub network: Option<PathBuf>,
    /// It runs `serve`, and commands take its cache folder.
    pub is_cache_node: bool,
    wants_passthrough: bool,
    supervisor: Option<Child>,
    /// The one that the supervisor has started first.
    first_daemon: Option<Pid>,
}

impl Mount {
    /// Not started yet.
    pub fn with_arguments(arguments: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join("mnt")).unwrap();
        let mount = Self {
            home,
            arguments: Vec::new(),
            variables: Vec::new(),
            network: None,
            is_cache_node: false,
            binary: env!("CARGO_BIN_EXE_tierfs").into(),
            wants_passthrough: false,
            supervisor: None,
            first_daemon: None,
        };
        // With no credentials, each cloud's client would look for a metadata server.
        mount
            .flags(arguments)
            .variable("GOOGLE_BEARER_TOKEN", super::google::TOKEN)
            .variable("AZURE_STORAGE_ACCOUNT_NAME", super::server::AZURE_ACCOUNT)
            .variable("AZURE_STORAGE_ACCOUNT_KEY", super::server::AZURE_KEY)
            .variable("AWS_ACCESS_KEY_ID", ACCESS_KEY)
            .variable("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    }

    /// Not started yet. The defaults are variables, so that a flag overrides them.
    pub fn of(s3: &S3) -> Self {
        let mount = Self::with_arguments(&format!("{}://{} mnt --endpoint-url {}", s3.scheme, s3.bucket, s3.url));
        mount
            .variable("TIERFS_CACHE_DIR", "cache")
            .variable("TIERFS_METADATA_TTL", "1h")
            .variable("TIERFS_PREFETCH", "off")
    }

    pub fn on(s3: &S3, path: DataPath, flags: &str) -> Self {
        Self::of(s3).path_is(path).flags(flags).started()
    }

    pub fn new(s3: &S3, flags: &str) -> Self {
        Self::of(s3).flags(flags).started()
    }

    pub fn path_is(mut self, path: DataPath) -> Self {
        self.wants_passthrough = path == DataPath::Passthrough;
        self.variable("TIERFS_PASSTHROUGH", if path == DataPath::Daemon { "off" } else { "auto" })
    }

    pub fn flags(mut self, flags: &str) -> Self {
        self.arguments.extend(flags.split_whitespace().map(str::to_owned));
        self
    }

    pub fn variable(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.set(name, value);
        self
    }

    /// The first daemon that comes to this step is killed there.
    pub fn killed_once_at(self, crash_point: &str) -> Self {
        self.variable("FAILPOINTS", format!("{crash_point}=return(first-daemon)"))
    }

    /// An empty value unsets it.
    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.variables.retain(|(other, _)| other != name);
        self.variables
            .extend(value.as_ref().to_str().filter(|it| !it.is_empty()).map(|it| (name.to_owned(), it.to_owned())));
    }

    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.home.path()).env_clear().envs(self.variables.iter().cloned());
        command.env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", self.home.path());
        command.env("AWS_EC2_METADATA_DISABLED", "true").env("TIERFS", env!("CARGO_BIN_EXE_tierfs"));
        command
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(&self.binary);
        command.args(line.split_whitespace());
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut self.command(line), b"")
    }

    pub fn shell(&self, script: &str) -> Ran {
        Ran::of(self.program("sh").args(["-ec", script]), b"")
    }

    /// As the user `nobody`, who gets a copy of the program, since its own folder may be private.
    pub fn shell_as_another_user(&self, script: &str) -> Ran {
        self.shell("chmod 755 .; [ -e tierfs ] || cp \"$TIERFS\" tierfs").succeeds();
        Ran::of(
            self.program("setpriv").args(["--reuid=65534", "--regid=65534", "--clear-groups", "sh", "-ec", script]),
            b"",
        )
    }

    /// Adds a config file.
    pub fn configured(self, text: &str) -> Self {
        fs::write(self.file("config.toml"), text).unwrap();
        self.flags("--config config.toml")
    }

    /// Mounts in the background, as a user would.
    pub fn try_mount(&self) -> Ran {
        Ran::of(self.command("mount").args(&self.arguments), b"")
    }

    pub fn started(mut self) -> Self {
        self.start();
        self
    }

    pub fn start(&mut self) {
        let log = File::options().create(true).append(true).open(self.file("log")).unwrap();
        let mut command = self.program("nsenter");
        command.args(self.network.iter().map(|path| format!("--net={}", path.display())));
        command.arg(&self.binary).args([if self.is_cache_node { "serve" } else { "mount" }, "--foreground"]);
        let mut daemon =
            command.args(&self.arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn().unwrap();
        let mut status = None;
        eventually("the mount serves", || {
            assert!(daemon.try_wait().unwrap().is_none(), "the daemon ended");
            // Where nothing is mounted, `status` looks for a cache folder's socket. If the mount came at that moment,
            // the lookup would reach the store, and spoil a test's count of requests.
            if !self.is_cache_node && !self.is_mounted() {
                return false;
            }
            status =
                Some(self.run(&format!("status {} --json --scan-time 0s", self.target()))).filter(|ran| ran.code == 0);
            status.is_some()
        });
        self.supervisor = Some(daemon);
        let status = status.unwrap().json();
        self.first_daemon = Some(pid_of(&status["pid"]));
        if self.wants_passthrough && status["passthrough"] != true {
            let complaint =
                format!("NO PASSTHROUGH ({}), so this test ran on the daemon path", status["passthrough_off_reason"]);
            assert!(std::env::var_os("CI").is_none(), "{complaint}");
            // Past the test runner's capture, so that it is seen.
            let _ = fs::write("/dev/tty", format!("{complaint}\n"));
        }
    }

    fn target(&self) -> &str {
        if self.is_cache_node { "cache" } else { "mnt" }
    }

    pub fn daemon_pid(&self) -> Pid {
        pid_of(&self.glance()["daemon_pid"])
    }

    /// The supervisor's. It asks nobody, so it also works while they are stopped.
    fn children(&self) -> Vec<Pid> {
        let children = format!("/proc/{0}/task/{0}/children", self.supervisor.as_ref().unwrap().id());
        let children = fs::read_to_string(children).unwrap();
        children.split_whitespace().filter_map(|child| Pid::from_raw(child.parse().unwrap())).collect()
    }

    /// From files and from the kernel's requests. What it receives from sockets is not counted.
    pub fn bytes_read_by_daemon(&self) -> usize {
        let counts = fs::read_to_string(format!("/proc/{}/io", self.children()[0])).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
    }

    /// It goes to the process that was started. A stop or a continue goes to its daemon too, as from a terminal.
    pub fn signal(&self, signal: Signal) {
        let daemons = if [Signal::STOP, Signal::CONT].contains(&signal) { self.children() } else { Vec::new() };
        for process in daemons.iter().copied().chain([Pid::from_child(self.supervisor.as_ref().unwrap())]) {
            rustix::process::kill_process(process, signal).unwrap();
        }
        if signal == Signal::STOP {
            // One thread takes the signal and stops the rest, which serve on until it gets a core.
            eventually("it has stopped", || {
                daemons.iter().flat_map(|daemon| thread_states(*daemon)).all(|state| state == 'T')
            });
        }
    }

    /// Kills the daemon alone, and returns when the next one answers.
    pub fn crash(&self) {
        let killed = self.daemon_pid();
        rustix::process::kill_process(killed, Signal::KILL).unwrap();
        eventually("another daemon answers", || self.daemon_pid() != killed);
    }

    /// `None` if a signal ended it.
    pub fn wait_for_exit(&mut self) -> Option<i32> {
        eventually("the daemon exits", || self.supervisor.as_mut().unwrap().try_wait().unwrap().is_some());
        self.wait_for_daemon();
        self.supervisor.take().unwrap().wait().unwrap().code()
    }

    /// A daemon dies a moment after a supervisor that is killed.
    fn wait_for_daemon(&self) {
        let is_running = |daemon| thread_states(daemon).iter().any(|state| !"ZD".contains(*state));
        eventually("the daemon has ended", || !self.first_daemon.is_some_and(is_running));
    }

    /// Kills the supervisor and so the daemon, which leaves a dead mount behind.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait_for_exit();
    }

    pub fn unmount(&mut self) {
        // A process that another thread is starting holds our descriptors for a moment.
        eventually("it unmounts", || {
            let ran = self.run(&format!("unmount {}", self.target()));
            !ran.err.contains("resource busy") && ran.succeeds().code == 0
        });
        assert_eq!(self.wait_for_exit(), Some(0));
    }

    pub fn remount(&mut self) {
        self.unmount();
        self.start();
    }

    pub fn is_mounted(&self) -> bool {
        fs::read_to_string("/proc/thread-self/mountinfo")
            .unwrap()
            .contains(&format!(" {} ", self.file("mnt").display()))
    }

    pub fn detach(&self) {
        let _ = rustix::mount::unmount(self.file("mnt"), rustix::mount::UnmountFlags::DETACH);
    }

    /// In the home folder.
    pub fn file(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// In the mount.
    pub fn path(&self, path: &str) -> PathBuf {
        self.file("mnt").join(path)
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> Vec<u8> {
        fs::read(self.path(path)).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
    }

    #[track_caller]
    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), bytes).unwrap();
    }

    #[track_caller]
    pub fn sync(&self) {
        self.run("sync mnt").succeeds();
    }

    pub fn status(&self, path: &str) -> Value {
        self.run(&format!("status mnt/{path} --json")).succeeds().json()
    }

    /// Lists nothing, and so sends no request.
    pub fn glance(&self) -> Value {
        self.run(&format!("status {} --json --scan-time 0s", self.target())).succeeds().json()
    }

    /// What `tierfs uploads` says of a path: null if the store does not lack it.
    pub fn upload(&self, path: &str) -> Value {
        let report = self.run("uploads mnt --json").succeeds().json();
        report["uploads"].as_array().unwrap().iter().find(|it| it["path"] == path).cloned().unwrap_or_default()
    }

    pub fn counter(&self, name: &str) -> usize {
        self.glance()["counters"][name].as_u64().unwrap() as usize
    }

    pub fn log(&self) -> String {
        ["log", "cache/tierfs.log"].map(|name| fs::read_to_string(self.file(name)).unwrap_or_default()).concat()
    }

    pub fn cache_files(&self) -> Vec<PathBuf> {
        super::files_below(&self.file("cache/data"))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        match self.supervisor.take() {
            Some(mut supervisor) => {
                let _ = (supervisor.kill(), supervisor.wait());
                if !std::thread::panicking() {
                    self.wait_for_daemon();
                }
            }
            None if self.is_mounted() => drop(self.run("unmount mnt --force")),
            None => {}
        }
        self.detach();
        // The first may have been a native pin of the whole mount.
        self.detach();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("the end of the daemon's log:\n{}", log.lines().rev().take(15).collect::<Vec<_>>().join("\n"));
        }
    }
}
