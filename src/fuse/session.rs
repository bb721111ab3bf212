//! One daemon's turn at serving the connection.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use fuser::{InitFlags, Session};
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::sync::oneshot;

use super::MountSettings;
use super::buffers::{Buffer, RequestBuffers};
use super::connection::{Connection, MAX_REQUEST_BYTES, MountRequest, StandIn};
use super::dispatch::Dispatcher;
use super::notify::KernelNotifier;
use super::operations::Operations;
use super::unanswered::UnansweredRequests;
use crate::backing::{BackingFile, PassthroughOff, Registrar, Registrations};
use crate::handover::{Handover, Record};
use crate::namespace::KernelInvalidation;
use crate::vfs::{self, Vfs};

/// Negotiation succeeds without privilege, so only a real registration tells.
fn probe_passthrough(registrations: &Arc<Registrations>, cache_dir: &Path) -> Result<BackingFile, PassthroughOff> {
    let flags = rustix::fs::OFlags::TMPFILE | rustix::fs::OFlags::RDWR | rustix::fs::OFlags::CLOEXEC;
    let file = rustix::fs::open(cache_dir, flags, rustix::fs::Mode::RUSR)
        .map(File::from)
        .or_else(|_| File::open(cache_dir.join(crate::cache::FORMAT_FILE)));
    file.and_then(|file| registrations.register(&file)).map_err(|error| match error.raw_os_error() {
        Some(libc::EPERM) => PassthroughOff::LacksPrivilege,
        _ => PassthroughOff::Refused(error),
    })
}

/// With SCHED_BATCH, a FUSE thread that wakes does not push a loader off its core, so requests get
/// served several to a wake-up. Threads that this one starts inherit it.
fn stop_preempting() {
    // SAFETY: all zeros is a valid sched_param, and it outlives the call. Pid 0 is this thread.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
}

/// Tells whether the FUSE threads are all stuck.
pub struct ProgressCheck {
    device: OwnedFd,
    vfs: Arc<Vfs>,
    finished: u64,
}

impl ProgressCheck {
    /// False if requests are waiting to be read, and none has been finished since the last call.
    pub fn has_progressed(&mut self) -> bool {
        let mut device = [PollFd::new(&self.device, PollFlags::IN)];
        let _ = rustix::event::poll(&mut device, Some(&Timespec::default()));
        let finished_before = std::mem::replace(&mut self.finished, self.vfs.activity.finished());
        self.finished > finished_before || !device[0].revents().contains(PollFlags::IN)
    }
}

/// A session that has everything back that the kernel holds, and has not read a request yet.
pub struct ReadySession {
    session: Session<Operations>,
    stand_in: StandIn,
    threads: usize,
    buffers: Arc<RequestBuffers>,
    buffer_reports: Receiver<Buffer>,
    unanswered: Arc<UnansweredRequests>,
    progress: ProgressCheck,
    is_inherited: bool,
}

impl ReadySession {
    /// `record` is that of the connection's terms.
    pub async fn new(
        settings: MountSettings,
        connection: Connection,
        record: Record,
        vfs: Arc<Vfs>,
        handover: Arc<Handover>,
        user_socket: Option<Vec<u8>>,
    ) -> io::Result<Self> {
        if connection.leaves_locks_to_daemon() {
            handover.require_lock_records();
        } else if settings.shares_locks {
            tracing::warn!("file locks hold on this node only, until it is unmounted and mounted again");
        }
        let registrations = Registrations::new(connection.device.try_clone()?, handover.clone());
        let unanswered = Arc::new(UnansweredRequests::new(&connection, record, handover.clone()));
        // Without writes, the requests that a program waits for fit in a page.
        let (buffers, buffer_reports) =
            RequestBuffers::new(if settings.read_only { 0 } else { MAX_REQUEST_BYTES as usize });
        let buffers = Arc::new(buffers);
        let operations = Operations {
            buffers: buffers.clone(),
            vfs: vfs.clone(),
            mountpoint: settings.mountpoint.clone(),
            dispatcher: Dispatcher::new(vfs.clone(), tokio::runtime::Handle::current(), unanswered.clone()),
            terms: connection.terms,
            registrations: registrations.clone(),
            user_socket,
            skips_opens: settings.skips_opens && connection.offers(InitFlags::FUSE_NO_OPEN_SUPPORT),
        };
        // More than the cores, because a thread waits while its hit is read from the disk.
        let threads = (4 * std::thread::available_parallelism().map_or(2, usize::from)).clamp(8, 64);
        let (session, stand_in) = connection.session(operations, &MountRequest::new(&settings), threads)?;

        let probe = settings.passthrough.and_then(|()| match connection.has_passthrough() {
            true => probe_passthrough(&registrations, &settings.cache_dir),
            false => Err(PassthroughOff::KernelTooOld),
        });
        let is_inherited = handover.is_inherited();
        if is_inherited {
            let backings = registrations.inherit(probe.as_ref().ok());
            vfs::take_over(&vfs, &backings).await;
            // Most were only kept for a later open, and there may be very many.
            std::thread::spawn(|| drop(backings));
        }
        vfs.files.set_passthrough(probe.map(drop));
        let progress = ProgressCheck { device: connection.device, vfs, finished: 0 };
        Ok(Self { session, stand_in, threads, buffers, buffer_reports, unanswered, progress, is_inherited })
    }

    /// Starts serving. The receiver gets the outcome when the filesystem has been unmounted.
    pub fn run(
        self,
        invalidations: Receiver<KernelInvalidation>,
    ) -> (oneshot::Receiver<io::Result<()>>, ProgressCheck) {
        let Self { session, stand_in, threads, buffers, buffer_reports, unanswered, progress, is_inherited } = self;
        let notifier = session.notifier();
        let descriptor = stand_in.descriptor;
        let (ended, outcome) = oneshot::channel();
        std::thread::spawn(move || {
            stop_preempting();
            ended.send(session.run())
        });
        buffers.pin_when_reported(&buffer_reports, threads);
        // SAFETY: the notifier keeps the session's descriptor open.
        if let Err(error) = unsafe { stand_in.replace_with(&progress.device) } {
            // The session then finds its socket closed, and ends.
            tracing::error!(%error, "cannot give the device to the session");
        }
        let notifier = KernelNotifier::start(notifier, descriptor);
        std::thread::spawn(move || notifier.run(invalidations));
        if is_inherited {
            // At the last moment, since a caller who is killed before its request is read again leaves its handle behind.
            for request in unanswered.resend_or_fail(progress.device.as_fd()) {
                progress.vfs.files.release_opened_by(request);
                progress.vfs.folders.release_opened_by(request);
            }
        }
        buffers.release_threads();
        (outcome, progress)
    }
}
