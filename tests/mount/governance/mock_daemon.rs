//! A daemon of the user `nobody` that answers whatever a test tells it to, and files that it must not reach.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{Gid, Uid};
use serde_json::{Value, json};

use crate::support::*;

pub const NOBODY: u32 = 65534;
pub const SECRET_TEXT: &str = "only root may read this";

/// Gives this thread, and the commands that it starts, a table of mounts with no other test's mount in it.
pub fn hide_other_mounts() {
    // SAFETY: the table of descriptors stays shared with the other threads.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }.unwrap();
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    let table = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    for line in table.lines().filter(|line| line.contains(" tierfs:")) {
        let _ = rustix::mount::unmount(line.split(' ').nth(4).unwrap(), UnmountFlags::DETACH);
    }
}

/// A temporary folder that holds `vault`, which is root's alone, and `user`, which is `nobody`'s.
pub struct Machine {
    /// It has no daemon of its own, and runs commands as root.
    pub root: Mount,
    mountpoints: Vec<PathBuf>,
}

impl Machine {
    pub fn new() -> Self {
        hide_other_mounts();
        let root = Mount::with_arguments("");
        let script = format!(
            "chmod 755 .; mkdir -m 700 vault vault/folder; printf '{SECRET_TEXT}' >vault/secret; : >vault/empty
            mkdir -p user/cache/set user/mnt; chown -R {NOBODY}:{NOBODY} user"
        );
        root.shell(&script).succeeds();
        Self { root, mountpoints: Vec::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.file(name)
    }

    /// Everything about the vault that a command could change.
    pub fn vault(&self) -> String {
        self.root.shell("find vault -printf '%p %U:%G %m %n %s\\n' | sort").succeeds().out
    }

    pub fn inode(&self, name: &str) -> u64 {
        self.path(name).metadata().unwrap().ino()
    }

    /// Writes an export's list of links as a file of the user's.
    pub fn list_links(&self, links: &[Value]) -> PathBuf {
        let path = self.path("user/cache/links");
        fs::write(&path, links.iter().map(|link| format!("{link}\n")).collect::<String>()).unwrap();
        chown(&path, Some(NOBODY), Some(NOBODY)).unwrap();
        path
    }

    /// Adds the entry to the table of mounts that `fusermount3` would add for the user. Nothing serves it.
    pub fn mount_as_user(&mut self, mountpoint: &str, cache_dir: &Path) {
        let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = format!("fd={},rootmode=40000,user_id={NOBODY},group_id={NOBODY}", device.as_raw_fd());
        let options = CString::new(options).unwrap();
        let source = format!("tierfs:{}", cache_dir.display());
        rustix::mount::mount(source, self.path(mountpoint), "fuse.tierfs", MountFlags::empty(), &*options).unwrap();
        self.mountpoints.push(self.path(mountpoint));
    }

    /// A status with one cache disk, and nothing else of note.
    pub fn status(&self, disk: &str) -> Value {
        let disk = json!({
            "dir": self.path(disk), "tier": "hot", "limit_bytes": 1, "capacity_bytes": 1, "used_bytes": 0,
            "failed": false,
        });
        let mut status = json!({
            "mountpoint": self.path("user/mnt"), "path": "", "passthrough": true, "sources": [], "disks": [disk],
            "running_jobs": [], "exports": [], "counters": {}, "version": "0.1.0", "pid": 1,
        });
        status.as_object_mut().unwrap().append(backlog(&[]).as_object_mut().unwrap());
        status
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        for mountpoint in &self.mountpoints {
            let _ = rustix::mount::unmount(mountpoint, UnmountFlags::DETACH);
        }
    }
}

pub fn backlog(uploads: &[Value]) -> Value {
    json!({
        "pending_uploads": uploads.len(), "pending_upload_bytes": 0, "failed_uploads": 0, "held_uploads": 0,
        "conflicts": 0, "interrupted_uploads": 0, "scratch_bytes": 0, "oldest_upload_seconds": 0.0, "uploads": uploads,
    })
}

pub struct MockDaemon {
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockDaemon {
    /// Listens in `folder`. `reply` gets the name of each request, and runs as the user.
    pub fn start(folder: &Path, reply: impl Fn(&str) -> Value + Send + 'static) -> Self {
        let socket = folder.join("control.sock");
        let _ = fs::remove_file(&socket);
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        let (listening, is_listening) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            become_nobody();
            let listener = UnixListener::bind(&socket).unwrap();
            fs::set_permissions(&socket, fs::Permissions::from_mode(0o777)).unwrap();
            listening.send(()).unwrap();
            for mut stream in listener.incoming().flatten() {
                let mut line = String::new();
                let _ = BufReader::new(&stream).read_line(&mut line);
                let Ok(envelope) = serde_json::from_str::<Value>(&line) else { continue };
                let name = match &envelope["body"] {
                    Value::Object(body) => body.keys().next().unwrap().clone(),
                    name => name.as_str().unwrap().to_owned(),
                };
                seen.lock().unwrap().push(name.clone());
                let _ = writeln!(stream, "{}", json!({ "version": 1, "body": { "Ok": reply(&name) } }));
            }
        });
        is_listening.recv().unwrap();
        Self { requests }
    }

    /// Answers as if each job had ended at once, and had left `output` for the command.
    pub fn with_job_output(machine: &Machine, output: &Path) -> Self {
        let status = machine.status("user/cache");
        let report = json!({ "id": 1, "state": "done", "output": output });
        Self::start(&machine.path("user/cache"), move |request| match request {
            "status" => status.clone(),
            "submit" | "wait_for_job" => report.clone(),
            _ => Value::Null,
        })
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

/// Changes this thread only.
fn become_nobody() {
    let gid = Gid::from_raw(NOBODY);
    let uid = Uid::from_raw(NOBODY);
    rustix::thread::set_thread_groups(&[]).unwrap();
    rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
    rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
}
