//! The connection to the kernel, which outlives any one daemon.
//!
//! The kernel sends `FUSE_INIT` once, and the supervisor answers it when it mounts. fuser cannot serve without one, so
//! each daemon plays that request to its session again before it gives it the real device.

use std::ffi::OsString;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use fuser::{Filesystem, INodeNo, InitFlags, KernelConfig, MountOption, Request, Session, SessionACL};
use rustix::io::DupFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::{MountError, MountSettings, table};
use crate::handover::records::ConnectionRecord;

/// Read-ahead that waits on the store must not use up the slots that RELEASE needs too.
const MAX_BACKGROUND_REQUESTS: u16 = 1024;
pub const MAX_REQUEST_BYTES: u32 = 1 << 20;
/// The default of 128 KiB makes eight requests of every block.
const KERNEL_READ_AHEAD_KIB: &str = "1024";
const STACKED_FILESYSTEMS: [rustix::fs::FsWord; 2] = [libc::OVERLAYFS_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC];
const LOCK_FLAGS: InitFlags = InitFlags::FUSE_POSIX_LOCKS.union(InitFlags::FUSE_FLOCK_LOCKS);
const FUSE_STATFS: u32 = 17;
const FUSE_INIT: u32 = 26;
const FUSE_MAJOR_VERSION: u32 = 7;

/// What a daemon asks its supervisor to mount.
#[derive(Debug, Serialize, Deserialize)]
pub struct MountRequest {
    pub mountpoint: OsString,
    source_name: String,
    read_only: bool,
    allow_other: bool,
    /// `None` if passthrough is not wanted.
    stack_depth: Option<u32>,
    #[serde(default)]
    shares_locks: bool,
}

impl MountRequest {
    /// The cache folders must exist.
    pub fn new(settings: &MountSettings) -> Self {
        let is_stacked = |dir| rustix::fs::statfs(dir).is_ok_and(|disk| STACKED_FILESYSTEMS.contains(&disk.f_type));
        // Depth 2 only where it is needed, since nothing can be stacked on top of that.
        let stack_depth = 1 + u32::from(settings.data_dirs.iter().any(is_stacked));
        Self {
            mountpoint: settings.mountpoint.clone().into(),
            source_name: table::source_name(&settings.source_urls, &settings.cache_dir),
            read_only: settings.read_only,
            allow_other: settings.allow_other,
            stack_depth: settings.passthrough.is_ok().then_some(stack_depth),
            shares_locks: settings.shares_locks,
        }
    }

    fn config(&self) -> fuser::Config {
        let mut config = fuser::Config::default();
        config.mount_options = vec![
            MountOption::FSName(self.source_name.clone()),
            MountOption::Subtype("tierfs".into()),
            MountOption::DefaultPermissions,
            MountOption::NoSuid,
            MountOption::NoDev,
            MountOption::NoAtime,
            if self.read_only { MountOption::RO } else { MountOption::RW },
        ];
        config.acl = if self.allow_other { SessionACL::All } else { SessionACL::Owner };
        config
    }
}

/// A filesystem that only answers `FUSE_INIT`.
struct Negotiation {
    stack_depth: Option<u32>,
    shares_locks: bool,
    terms: Arc<OnceLock<ConnectionRecord>>,
}

impl Filesystem for Negotiation {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_READDIRPLUS_AUTO
            | InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_ASYNC_DIO
            | InitFlags::FUSE_CACHE_SYMLINKS
            // Without it, the kernel asks for an extended attribute before every write.
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        let offered = config.capabilities();
        let mut requested = wanted & offered;
        if self.shares_locks {
            requested |= LOCK_FLAGS & offered;
        }
        if self.stack_depth.is_some_and(|depth| config.set_max_stack_depth(depth).is_ok()) {
            requested |= InitFlags::FUSE_PASSTHROUGH & offered;
        }
        let terms = ConnectionRecord {
            minor_version: config.kernel_abi().1,
            offered: offered.bits(),
            requested: requested.bits(),
        };
        let _ = self.terms.set(terms);
        apply_terms(&terms, config)
    }
}

/// Some requests are laid out according to what was agreed, so every daemon must agree to exactly the same.
pub fn apply_terms(terms: &ConnectionRecord, config: &mut KernelConfig) -> io::Result<()> {
    let _ = config.set_max_background(MAX_BACKGROUND_REQUESTS);
    let _ = config.set_max_write(MAX_REQUEST_BYTES);
    let refused = |flags| io::Error::other(format!("this tierfs cannot serve a mount that has {flags:?}"));
    config.add_capabilities(InitFlags::from_bits_retain(terms.requested)).map_err(refused)
}

/// An open `/dev/fuse` that has been mounted, and what was agreed on it.
pub struct Connection {
    pub device: OwnedFd,
    pub terms: ConnectionRecord,
}

impl Connection {
    /// It stays mounted, and its requests wait for a daemon, until this process ends.
    pub fn mount(request: &MountRequest) -> Result<Self, MountError> {
        let mountpoint = Path::new(&request.mountpoint);
        let refused = |error| MountError::Refused(mountpoint.into(), error);
        let terms = Arc::new(OnceLock::new());
        let negotiation =
            Negotiation { stack_depth: request.stack_depth, shares_locks: request.shares_locks, terms: terms.clone() };
        let session = Session::new(negotiation, mountpoint, &request.config()).map_err(refused)?;
        let device = session.as_fd().try_clone_to_owned().map_err(MountError::Device)?;
        let terms = *terms.get().ok_or_else(|| refused(io::ErrorKind::NotConnected.into()))?;
        // Its destructor would unmount.
        std::mem::forget(session);
        if let Some(mount) = table::mounted_at(mountpoint) {
            // Only root may; everybody else keeps the default.
            let _ = std::fs::write(format!("/sys/class/bdi/{}/read_ahead_kb", mount.device), KERNEL_READ_AHEAD_KIB);
        }
        Ok(Self { device, terms })
    }

    pub fn offers(&self, flag: InitFlags) -> bool {
        self.terms.offered & flag.bits() != 0
    }

    pub fn has_passthrough(&self) -> bool {
        self.terms.requested & InitFlags::FUSE_PASSTHROUGH.bits() != 0
    }

    pub fn leaves_locks_to_daemon(&self) -> bool {
        self.terms.requested & LOCK_FLAGS.bits() != 0
    }

    fn init_request(&self) -> Vec<u8> {
        let ConnectionRecord { minor_version, offered, .. } = self.terms;
        let flags = offered | InitFlags::FUSE_INIT_EXT.bits();
        let mut fields = [0; 16];
        fields[..5].copy_from_slice(&[
            FUSE_MAJOR_VERSION,
            minor_version,
            MAX_REQUEST_BYTES,
            flags as u32,
            (flags >> 32) as u32,
        ]);
        made_up_request(FUSE_INIT, 0, &fields)
    }

    /// A session that is ready to run, with a stand-in for the device. The filesystem's `init` must call `apply_terms`.
    /// Each of its threads can then read one `statfs`.
    pub fn session<F: Filesystem>(
        &self,
        filesystem: F,
        request: &MountRequest,
        threads: usize,
    ) -> io::Result<(Session<F>, StandIn)> {
        let (kernel, stand_in) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        rustix::io::write(&kernel, &self.init_request())?;
        for thread in 0..threads as u64 {
            rustix::io::write(&kernel, &made_up_request(FUSE_STATFS, 1 + thread, &[]))?;
        }
        let mut config = request.config();
        // They all read one descriptor. A request that was read from a clone would fail when its daemon died.
        config.n_threads = Some(threads);
        let session = Session::from_fd(filesystem, stand_in, config.acl, config)?;
        let descriptor = session.as_fd().as_raw_fd();
        Ok((session, StandIn { _kernel: kernel, descriptor }))
    }
}

/// As the kernel lays it out. The kernel's own ids never get as high as this one's.
fn made_up_request(opcode: u32, number: u64, fields: &[u32]) -> Vec<u8> {
    const HEADER_BYTES: usize = 40;
    let mut request = Vec::new();
    request.extend([(HEADER_BYTES + size_of_val(fields)) as u32, opcode].map(u32::to_ne_bytes).as_flattened());
    request.extend([(1 << 62) + 2 * number, INodeNo::ROOT.0].map(u64::to_ne_bytes).as_flattened());
    request.extend([rustix::process::geteuid().as_raw(), 0, 0, 0].map(u32::to_ne_bytes).as_flattened());
    request.extend(fields.iter().copied().flat_map(u32::to_ne_bytes));
    request
}

/// The socket that a session reads until it gets the device.
pub struct StandIn {
    _kernel: OwnedFd,
    /// The session's.
    pub descriptor: RawFd,
}

impl StandIn {
    /// # Safety
    ///
    /// The session's descriptor must still be open.
    pub unsafe fn replace_with(self, device: &OwnedFd) -> io::Result<()> {
        // SAFETY: the descriptor is open, and the session stays its only owner, since this one is never dropped.
        let mut descriptor = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(self.descriptor) });
        Ok(rustix::io::dup3(device, &mut descriptor, DupFlags::CLOEXEC)?)
    }
}
