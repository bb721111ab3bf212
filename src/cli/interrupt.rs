//! Ctrl-C, for commands that have something to clean up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Ctrl-C then only sets a flag, so that the command can clean up. A second one kills it.
pub fn catch_interrupt() {
    extern "C" fn record_signal(signal: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
        // SAFETY: signal() is async-signal-safe.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic and calls signal().
        unsafe { libc::signal(signal, record_signal as *const () as libc::sighandler_t) };
    }
}

pub fn is_interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}
