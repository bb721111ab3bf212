//! A real ext4 disk that can fill up, fail, and lose power.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;

use super::eventually;

const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587d_u32 as libc::Ioctl;
const WITHOUT_FLUSHING_ANYTHING: u32 = 2;

pub struct SmallDisk {
    folder: tempfile::TempDir,
}

pub fn run(command: &mut Command) {
    let output = command.output().expect("this test needs the packages that scripts/test installs");
    assert!(output.status.success(), "{command:?} (this test needs root): {}", String::from_utf8_lossy(&output.stderr));
}

impl SmallDisk {
    pub fn new(mebibytes: u64) -> Self {
        Self::with_features(mebibytes, "extent")
    }

    pub fn with_features(mebibytes: u64, features: &str) -> Self {
        let disk = Self { folder: tempfile::tempdir().unwrap() };
        File::create(disk.image()).unwrap().set_len(mebibytes << 20).unwrap();
        run(Command::new("mkfs.ext4").args(["-q", "-m", "0", "-b", "4096", "-O", features]).arg(disk.image()));
        std::fs::create_dir(disk.path("")).unwrap();
        disk.mount();
        disk
    }

    pub fn image(&self) -> PathBuf {
        self.folder.path().join("image")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("disk").join(name)
    }

    fn mount(&self) {
        run(Command::new("mount").args(["-o", "loop"]).arg(self.image()).arg(self.path("")));
    }

    /// From now on every operation fails, and whatever was not synced is lost.
    pub fn cut_power(&self) {
        let root = File::open(self.path("")).unwrap();
        // SAFETY: the descriptor is open, and the ioctl reads one u32 that outlives the call.
        assert_eq!(unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_SHUTDOWN, &WITHOUT_FLUSHING_ANYTHING) }, 0);
    }

    pub fn reboot(&self) {
        eventually("the disk is free", || {
            rustix::mount::unmount(self.path(""), rustix::mount::UnmountFlags::empty()).is_ok()
        });
        self.mount();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(self.path(""), rustix::mount::UnmountFlags::DETACH);
    }
}
