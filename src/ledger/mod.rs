//! A lasting, bounded record of what moved where, and for which job.

mod job;

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use job::{JobNames, job_in};

use crate::catalog::{self, Batch, Catalog, Table, TableId};
use crate::clock::{Timestamp, as_text};
use crate::paths;
use crate::runtime::Blocking;

/// Keyed by ring and number. Each is JSON, which lets it gain fields.
const LEDGER: Table<String> = Table::new(TableId::Ledger);
/// The drain has a ring of its own, as do demotions, so that neither pushes out the rare records.
pub const RINGS: u8 = 3;
const RECORDS_PER_PAGE: usize = 2000;
const MAX_TEXT_CHARACTERS: usize = 2000;

fn records_per_ring() -> u64 {
    fail::fail_point!("small-ledger", |_| 5);
    50_000
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TransferKind {
    Warm,
    Drain,
    Demotion,
    Eviction,
    Repair,
    Verify,
    Snapshot,
    Export,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Done,
    Partial,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transfer {
    pub kind: TransferKind,
    /// From the mount point.
    pub paths: Vec<String>,
    pub source: String,
    pub destination: String,
    pub files: u64,
    pub bytes: u64,
    /// A file's BLAKE3, or a tree's dataset digest.
    pub digest: Option<String>,
    #[serde(with = "as_text")]
    pub start: Timestamp,
    #[serde(with = "as_text")]
    pub end: Timestamp,
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub job: Option<String>,
}

impl Transfer {
    pub fn begin(kind: TransferKind, job: Option<String>) -> Self {
        let (paths, source, destination, files, bytes, digest, reason) = Default::default();
        let (start, outcome) = (Timestamp::now(), Outcome::Done);
        Self { kind, paths, source, destination, files, bytes, digest, start, end: start, outcome, reason, job }
    }

    /// It is partial if anything had moved.
    pub fn unless(self, trouble: Option<String>) -> Self {
        let outcome = match trouble {
            None => Outcome::Done,
            Some(_) if self.files + self.bytes > 0 => Outcome::Partial,
            Some(_) => Outcome::Failed,
        };
        Self { outcome, reason: trouble, ..self }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub path: String,
    pub kinds: Vec<TransferKind>,
    pub job: Option<String>,
    pub since: Option<Timestamp>,
    pub only_troubled: bool,
}

impl Filter {
    fn admits(&self, it: &Transfer) -> bool {
        let touches = |path: &String| paths::is_within(path, &self.path) || paths::is_within(&self.path, path);
        (self.path.is_empty() || it.paths.iter().any(touches))
            && (self.kinds.is_empty() || self.kinds.contains(&it.kind))
            && self.job.as_ref().is_none_or(|job| it.job.as_ref().is_some_and(|its| its.contains(job)))
            && self.since.is_none_or(|since| it.end >= since)
            && (!self.only_troubled || it.outcome != Outcome::Done)
    }
}

pub struct Ledger {
    journal: Arc<Catalog>,
    next: Mutex<[u64; RINGS as usize]>,
    pub jobs: JobNames,
}

/// Inverted, so that the newest comes first.
fn key(ring: u8, number: u64) -> Vec<u8> {
    [&[ring], &(!number).to_be_bytes()[..]].concat()
}

fn number_in(key: &[u8]) -> u64 {
    key[1..].try_into().map_or(0, |bytes| !u64::from_be_bytes(bytes))
}

impl Ledger {
    pub fn open(journal: Arc<Catalog>, mounts_job: Option<String>) -> catalog::Result<Self> {
        let mut next = [0; RINGS as usize];
        for (ring, next) in (0..).zip(&mut next) {
            journal.scan(Blocking::assumed(), &LEDGER, &[ring], b"", |key, _| {
                *next = number_in(key) + 1;
                false
            })?;
        }
        Ok(Self { journal, next: Mutex::new(next), jobs: JobNames::new(mounts_job) })
    }

    /// It ends now. A record that cannot be written must not stop the work, so it is only logged.
    pub fn record(&self, mut transfer: Transfer) {
        let ring = match transfer.kind {
            TransferKind::Drain => 0,
            TransferKind::Demotion => 1,
            _ => 2,
        };
        (transfer.end, transfer.job) = (Timestamp::now(), transfer.job.or_else(|| self.jobs.of_mount()));
        transfer.paths.truncate(16);
        for text in [&mut transfer.source, &mut transfer.destination].into_iter().chain(&mut transfer.reason) {
            *text = format!("{text:.MAX_TEXT_CHARACTERS$}");
        }
        let number = {
            let next = &mut self.next.lock()[usize::from(ring)];
            std::mem::replace(next, *next + 1)
        };
        let mut batch = Batch::default();
        batch.put(&LEDGER, &key(ring, number), &serde_json::json!(transfer).to_string());
        number.checked_sub(records_per_ring()).map(|oldest| batch.delete(&LEDGER, &key(ring, oldest)));
        if let Err(error) = self.journal.write(Blocking::assumed(), &batch) {
            tracing::warn!(%error, ?transfer, "cannot write to the ledger");
        }
    }

    /// Records of one ring up to a number, newest first, and the number to go on from.
    pub fn page(&self, filter: &Filter, ring: u8, up_to: u64) -> catalog::Result<(Vec<Transfer>, Option<u64>)> {
        let (mut found, mut rest) = (Vec::new(), None);
        self.journal.scan(Blocking::assumed(), &LEDGER, &[ring], &key(ring, up_to), |key, json| {
            if found.len() == RECORDS_PER_PAGE {
                rest = Some(number_in(key));
                return false;
            }
            found.extend(serde_json::from_str(&json).ok().filter(|transfer| filter.admits(transfer)));
            true
        })?;
        Ok((found, rest))
    }
}
