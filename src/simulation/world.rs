//! What all the nodes of one run share: the seed, the bucket, the oracle and the trace.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use fastrand::Rng;
use parking_lot::Mutex;

use super::bucket::{Bucket, Dialect};
use super::oracle::Oracle;
use crate::clock::Timestamp;

pub struct World {
    seed: u64,
    pub bucket: Mutex<Bucket>,
    /// Locked after `bucket`.
    pub oracle: Mutex<Oracle>,
    /// The kernel's RELEASE comes a while after `close` has returned, as it does on a busy machine.
    pub has_late_releases: bool,
    /// Daemons also die by themselves, and the next one takes the mount over under the programs.
    pub has_supervisors: bool,
    left_out: BTreeSet<usize>,
    steps_offered: AtomicUsize,
    trace: Option<Mutex<Vec<String>>>,
}

impl World {
    pub fn new(seed: u64, left_out: BTreeSet<usize>, is_traced: bool) -> Arc<Self> {
        Self::with_supervisors(seed, left_out, is_traced, false)
    }

    pub fn with_supervisors(seed: u64, left_out: BTreeSet<usize>, is_traced: bool, has_supervisors: bool) -> Arc<Self> {
        Arc::new(Self {
            has_supervisors,
            seed,
            bucket: Mutex::new(Bucket::new(Dialect::random(&mut stream(seed, "dialect", 0)))),
            oracle: Mutex::default(),
            has_late_releases: seed % 4 == 3,
            left_out,
            steps_offered: AtomicUsize::new(0),
            trace: is_traced.then(Mutex::default),
        })
    }

    /// Each purpose has random numbers of its own, so that leaving one step out changes no other.
    pub fn random(&self, purpose: &str, index: usize) -> Rng {
        stream(self.seed, purpose, index)
    }

    /// The random numbers for a workload's next step, or `None` if it is left out to shorten a trace.
    pub fn next_step(&self) -> Option<Rng> {
        let step = self.steps_offered.fetch_add(1, Relaxed);
        (!self.left_out.contains(&step)).then(|| self.random("step", step))
    }

    pub fn steps_offered(&self) -> usize {
        self.steps_offered.load(Relaxed)
    }

    pub fn log(&self, line: impl FnOnce() -> String) {
        if let Some(trace) = &self.trace {
            let seconds = (Timestamp::now().0 / 1_000_000 % 10_000_000) as f64 / 1000.0;
            trace.lock().push(format!("{seconds:9.3} {}", line()));
        }
    }

    pub fn take_trace(&self) -> Vec<String> {
        self.trace.as_ref().map(|trace| std::mem::take(&mut *trace.lock())).unwrap_or_default()
    }
}

fn stream(seed: u64, purpose: &str, index: usize) -> Rng {
    let hash = blake3::hash(format!("{seed} {purpose} {index}").as_bytes());
    Rng::with_seed(u64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at])))
}

/// Bytes that no other file has. Whole content ends in `>`, so a file that was cut short shows.
pub fn content(random: &mut Rng, length: usize) -> Bytes {
    let mut bytes = format!("<{:08x}", random.u32(..)).into_bytes();
    bytes.resize(length.max(bytes.len()), b'.');
    bytes.push(b'>');
    bytes.into()
}

/// Content, short enough for a trace.
pub fn brief(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(1000)]).replace('.', "")
}
