//! A mount namespace in which a test can install tierfs as the package does, and leave the machine as it was.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::mount::{MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use super::disks::run;

pub const INSTALLED: &str = "/usr/bin/tierfs";

/// Shows that this thread, and what it starts, has an empty `/run`, and its own `/usr/bin` and `/etc`.
pub struct PrivateRoot(std::marker::PhantomData<*const ()>);

impl PrivateRoot {
    /// It lasts until the thread ends.
    pub fn enter() -> Self {
        // SAFETY: the table of descriptors stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }.expect("this needs root");
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        detach_the_mounts_of_others();
        run(Command::new("mount").args(["-t", "tmpfs", "none", "/run"]));
        for folder in ["/usr/bin", "/etc"] {
            let layers = format!("/run/layers{folder}");
            fs::create_dir_all(format!("{layers}/upper")).unwrap();
            fs::create_dir_all(format!("{layers}/work")).unwrap();
            let options = format!("lowerdir={folder},upperdir={layers}/upper,workdir={layers}/work");
            run(Command::new("mount").args(["-t", "overlay", "-o", &options, "none", folder]));
        }
        let root = Self(std::marker::PhantomData);
        root.install_tierfs(0);
        root
    }

    /// Versions differ only in their size, by bytes at the end that the loader ignores.
    pub fn install_tierfs(&self, version: usize) {
        self.install(|file| {
            std::io::copy(&mut File::open(env!("CARGO_BIN_EXE_tierfs")).unwrap(), file).unwrap();
            file.write_all(&vec![0; version]).unwrap();
        });
    }

    pub fn install_script(&self, script: &str) {
        self.install(|file| file.write_all(script.as_bytes()).unwrap());
    }

    /// By a rename, as dpkg does.
    fn install(&self, write: impl FnOnce(&mut File)) {
        let unpacked = format!("{INSTALLED}.dpkg-new");
        write(&mut File::create(&unpacked).unwrap());
        fs::set_permissions(&unpacked, fs::Permissions::from_mode(0o755)).unwrap();
        fs::rename(unpacked, INSTALLED).unwrap();
    }

    /// Which of the versions that `install_tierfs` makes a process runs.
    pub fn version_of(&self, pid: u64) -> u64 {
        let size = |path: &str| fs::metadata(path).unwrap().len();
        size(&format!("/proc/{pid}/exe")) - size(env!("CARGO_BIN_EXE_tierfs"))
    }
}

/// A new namespace has a copy of each mount. That would keep other tests' mounts and disks alive after they have
/// unmounted them, and put the machine's own tierfs mounts within this test's reach.
fn detach_the_mounts_of_others() {
    let table = || String::from_utf8_lossy(&fs::read("/proc/thread-self/mountinfo").unwrap()).into_owned();
    let temporary = std::env::temp_dir();
    for line in table().lines().rev() {
        let escaped = line.split(' ').nth(4).unwrap();
        let point = escaped.replace("\\040", " ");
        let is_temporary = Path::new(&point).parent().is_some_and(|above| above.starts_with(&temporary));
        if line.contains(" tierfs:") || is_temporary {
            // It may have gone already, with the folder that it was on.
            let _ = rustix::mount::unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
    }
    assert!(!table().contains(" tierfs:"), "a tierfs mount is still in sight:\n{}", table());
}
