//! A real systemd that knows only the project's unit.
//!
//! It runs as a user's manager, because one that is process 1 changes the kernel's settings for the whole machine.
//! It has a cgroup of its own, and sees no other. Its sockets are where `systemctl` looks for the system's manager.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use super::{Mount, PrivateRoot, eventually};

const START: &str = r#"
    echo $$ >"$CGROUP/cgroup.procs"
    mkdir -p /run/systemd/system /run/no-generators
    cd /run/units
    cp /usr/lib/systemd/user/exit.target /usr/lib/systemd/user/shutdown.target .
    cp /usr/lib/systemd/user/systemd-exit.service .
    echo '[Unit]' >basic.target
    export XDG_RUNTIME_DIR=/run SYSTEMD_UNIT_PATH=/run/units
    export SYSTEMD_GENERATOR_PATH=/run/no-generators SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/no-generators
    exec unshare --cgroup sh -ec '
        mount -t tmpfs none /sys/fs/cgroup
        mount -t cgroup2 none /sys/fs/cgroup
        exec /usr/lib/systemd/systemd --user --unit basic.target --log-target console \
            --default-standard-output inherit --default-standard-error inherit'
"#;

pub struct Systemd {
    manager: Child,
    /// The test's own cgroup, whose path the manager's mount hides.
    _parent: File,
    cgroup: PathBuf,
}

impl Systemd {
    pub const UNIT_FILE: &str = "/run/units/tierfs@.service";

    /// Its services get the variables of `mount`, and write to its log.
    pub fn start(_: &PrivateRoot, mount: &Mount) -> Self {
        fs::create_dir("/run/units").unwrap();
        fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/config/tierfs@.service"), Self::UNIT_FILE).unwrap();
        let parent = File::open(own_cgroup()).unwrap();
        let name = format!("tierfs-test-{:x}", fastrand::u32(..));
        let cgroup = PathBuf::from(format!("/proc/{}/fd/{}/{name}", std::process::id(), parent.as_raw_fd()));
        fs::create_dir(&cgroup).unwrap();

        let log = File::options().create(true).append(true).open(mount.file("log")).unwrap();
        let mut command = mount.program("sh");
        command.args(["-ec", START]).env("CGROUP", &cgroup);
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let mut systemd = Self { manager: command.spawn().unwrap(), _parent: parent, cgroup };
        eventually("systemd answers", || {
            assert!(systemd.manager.try_wait().unwrap().is_none(), "systemd ended: {}", mount.log());
            mount.shell("systemctl is-active basic.target").code == 0
        });
        systemd
    }
}

impl Drop for Systemd {
    fn drop(&mut self) {
        let _ = fs::write(self.cgroup.join("cgroup.kill"), "1");
        let _ = self.manager.kill();
        let _ = self.manager.wait();
        eventually("its cgroup is empty", || remove_cgroup(&self.cgroup).is_ok());
    }
}

fn own_cgroup() -> PathBuf {
    let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
    let hierarchy = mounts.lines().find(|line| line.contains(" cgroup2 ")).expect("this test needs cgroup v2");
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = memberships.lines().find_map(|line| line.strip_prefix("0::/")).unwrap();
    Path::new(hierarchy.split(' ').nth(1).unwrap()).join(own)
}

fn remove_cgroup(cgroup: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let path = entry?.path();
        if path.is_dir() {
            remove_cgroup(&path)?;
        }
    }
    fs::remove_dir(cgroup)
}
