//! The kernel's side: mounting, passthrough, and the FUSE protocol.

mod bind;
mod caller;
mod dispatch;
mod errno;
mod interrupts;
mod notify;
mod operations;
mod replies;
mod self_access;
pub mod table;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;

use fuser::{BackingId, MountOption, Session, SessionACL};
use tokio::sync::oneshot;

pub use bind::MountBinder;

use crate::backing::PassthroughOff;
use crate::namespace::KernelInvalidation;
use crate::vfs::Vfs;

const DEVICE: &str = "/dev/fuse";
/// The default of 128 KiB makes eight requests of every block.
const KERNEL_READ_AHEAD_KIB: &str = "1024";
const STACKED_FILESYSTEMS: [rustix::fs::FsWord; 2] = [libc::OVERLAYFS_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC];

pub struct MountSettings {
    pub mountpoint: PathBuf,
    pub cache_dir: PathBuf,
    /// Every folder that may hold a backing file.
    pub data_dirs: Vec<PathBuf>,
    pub read_only: bool,
    pub allow_other: bool,
    pub skips_opens: bool,
    /// An error says why it is not wanted.
    pub passthrough: Result<(), PassthroughOff>,
}

#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error("{DEVICE} is missing: run `modprobe fuse`, or start the container with `--device {DEVICE}`")]
    NoDevice,
    #[error("cannot open {DEVICE}: {0} (it is normally mode 666; a container needs `--device {DEVICE}`)")]
    Device(io::Error),
    #[error("{0} is a tierfs mount already; `tierfs unmount` it first")]
    AlreadyMounted(PathBuf),
    #[error("cannot mount on {0}: {1} (the mount point must be an existing folder)")]
    Mountpoint(PathBuf, io::Error),
    #[error("cannot mount on {0}: {1} (mounting takes root, CAP_SYS_ADMIN, or fusermount3 from the fuse3 package)")]
    Refused(PathBuf, io::Error),
}

/// Checks what can be checked early, and clears away a mount whose daemon has died.
pub fn prepare(mountpoint: &Path) -> Result<(), MountError> {
    match File::options().read(true).write(true).open(DEVICE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(MountError::NoDevice),
        Err(error) => return Err(MountError::Device(error)),
        Ok(_) => {}
    }
    while table::mounted_at(mountpoint).is_some() {
        if !matches!(rustix::fs::statfs(mountpoint), Err(rustix::io::Errno::NOTCONN | rustix::io::Errno::CONNABORTED)) {
            return Err(MountError::AlreadyMounted(mountpoint.into()));
        }
        table::unmount(mountpoint, true).map_err(|error| MountError::Refused(mountpoint.into(), error))?;
    }
    std::fs::read_dir(mountpoint).map(drop).map_err(|error| MountError::Mountpoint(mountpoint.into(), error))
}

/// Negotiation succeeds without privilege, so only a real registration tells.
fn probe_passthrough(session: &Session<operations::Operations>, cache_dir: &Path) -> Result<(), PassthroughOff> {
    let flags = rustix::fs::OFlags::TMPFILE | rustix::fs::OFlags::RDWR | rustix::fs::OFlags::CLOEXEC;
    let file = rustix::fs::open(cache_dir, flags, rustix::fs::Mode::RUSR)
        .map(File::from)
        .or_else(|_| File::open(cache_dir.join(crate::cache::FORMAT_FILE)));
    match file.and_then(|file| BackingId::create_raw(session, file)) {
        Ok(_) => Ok(()),
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Err(PassthroughOff::LacksPrivilege),
        Err(error) => Err(PassthroughOff::Refused(error)),
    }
}

/// With SCHED_BATCH, a FUSE thread that wakes does not push a loader off its core, so requests get
/// served several to a wake-up. Threads that this one starts inherit it.
fn stop_preempting() {
    // SAFETY: all zeros is a valid sched_param, and it outlives the call. Pid 0 is this thread.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
}

/// Mounts and serves. The receiver gets the outcome when the filesystem has been unmounted.
pub fn mount(
    settings: MountSettings,
    vfs: Arc<Vfs>,
    invalidations: Receiver<KernelInvalidation>,
) -> Result<oneshot::Receiver<io::Result<()>>, MountError> {
    let mut config = fuser::Config::default();
    config.mount_options = vec![
        MountOption::FSName(table::source_name(&settings.cache_dir)),
        MountOption::Subtype("tierfs".into()),
        MountOption::DefaultPermissions,
        MountOption::NoSuid,
        MountOption::NoDev,
        MountOption::NoAtime,
        if settings.read_only { MountOption::RO } else { MountOption::RW },
    ];
    config.acl = if settings.allow_other { SessionACL::All } else { SessionACL::Owner };
    // More than the cores, because a thread waits while its hit is read from the disk.
    config.n_threads = Some((4 * std::thread::available_parallelism().map_or(2, usize::from)).clamp(8, 64));
    // Depth 2 only where it is needed, since nothing can be stacked on top of that.
    let is_stacked =
        |dir: &PathBuf| rustix::fs::statfs(dir).is_ok_and(|disk| STACKED_FILESYSTEMS.contains(&disk.f_type));
    let stack_depth = settings.passthrough.is_ok().then(|| 1 + u32::from(settings.data_dirs.iter().any(is_stacked)));
    let kernel_has_passthrough = Arc::new(AtomicBool::new(false));

    let operations = operations::Operations {
        vfs: vfs.clone(),
        mountpoint: settings.mountpoint.clone(),
        dispatcher: dispatch::Dispatcher::new(vfs.clone(), tokio::runtime::Handle::current()),
        stack_depth,
        skips_opens: settings.skips_opens,

        kernel_has_passthrough: kernel_has_passthrough.clone(),
    };
    let session = Session::new(operations, &settings.mountpoint, &config)
        .map_err(|error| MountError::Refused(settings.mountpoint.clone(), error))?;

    vfs.files.set_passthrough(settings.passthrough.and_then(|()| match kernel_has_passthrough.load(Relaxed) {
        true => probe_passthrough(&session, &settings.cache_dir),
        false => Err(PassthroughOff::KernelTooOld),
    }));
    if let Some(mount) = table::mounted_at(&settings.mountpoint) {
        // Only root may; everybody else keeps the default.
        let _ = std::fs::write(format!("/sys/class/bdi/{}/read_ahead_kb", mount.device), KERNEL_READ_AHEAD_KIB);
    }
    let device = session.as_fd().try_clone_to_owned().map_err(MountError::Device)?;
    let notifier = notify::KernelNotifier { notifier: session.notifier(), device };
    std::thread::spawn(move || notifier.run(invalidations));
    let (ended, outcome) = oneshot::channel();
    std::thread::spawn(move || {
        stop_preempting();
        ended.send(session.run())
    });
    Ok(outcome)
}
