//! A lasting, bounded record of what moved where, and for which training job.

mod job;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use job::{JobNames, job_in};

use crate::catalog::{self, Batch, Catalog, Table, TableId};
use crate::clock::{Timestamp, as_text};
use crate::paths;
use crate::runtime::Blocking;
use crate::sync::Mutex;

/// Keyed by ring and number. Each is JSON, which lets it gain fields.
const LEDGER: Table<String> = Table::new(TableId::Ledger);
/// The drain has a ring of its own, as do demotions, so that neither pushes out the rare records.
pub const RINGS: u8 = 3;
const RECORDS_PER_PAGE: usize = 2000;
const MAX_PATHS: usize = 16;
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
    /// The user whose file or background job it was. Of the mount's other users, only that one is shown the record.
    #[serde(default)]
    pub user: Option<u32>,
}

impl Transfer {
    pub fn begin(kind: TransferKind, job: Option<String>) -> Self {
        let start = Timestamp::now();
        Self {
            kind,
            paths: Vec::new(),
            source: String::new(),
            destination: String::new(),
            files: 0,
            bytes: 0,
            digest: None,
            start,
            end: start,
            outcome: Outcome::Done,
            reason: None,
            job,
            user: None,
        }
    }

    /// Sets the outcome. With an error, it is partial if anything had moved.
    pub fn unless(self, error: Option<String>) -> Self {
        let outcome = match error {
            None => Outcome::Done,
            Some(_) if self.files + self.bytes > 0 => Outcome::Partial,
            Some(_) => Outcome::Failed,
        };
        Self { outcome, reason: error, ..self }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub path: String,
    pub kinds: Vec<TransferKind>,
    pub job: Option<String>,
    pub since: Option<Timestamp>,
    #[serde(rename = "only_troubled")]
    pub only_failed: bool,
    /// The daemon sets it.
    #[serde(skip)]
    pub user: Option<u32>,
}

impl Filter {
    fn admits(&self, transfer: &Transfer) -> bool {
        let touches = |path: &String| paths::is_within(path, &self.path) || paths::is_within(&self.path, path);
        (self.path.is_empty() || transfer.paths.iter().any(touches))
            && (self.kinds.is_empty() || self.kinds.contains(&transfer.kind))
            && self.job.as_ref().is_none_or(|job| transfer.job.as_ref().is_some_and(|its| its.contains(job)))
            && (self.user.is_none() || transfer.user == self.user)
            && self.since.is_none_or(|since| transfer.end >= since)
            && (!self.only_failed || transfer.outcome != Outcome::Done)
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
    pub fn open(io: &Blocking, journal: Arc<Catalog>, mounts_job: Option<String>) -> catalog::Result<Self> {
        let mut next = [0; RINGS as usize];
        for (ring, next) in (0..).zip(&mut next) {
            if let Some((newest, _)) = journal.scan(io, &LEDGER, &[ring]).expecting(1).next().transpose()? {
                *next = number_in(&newest) + 1;
            }
        }
        Ok(Self { journal, next: Mutex::new(next), jobs: JobNames::new(mounts_job) })
    }

    /// The transfer ends now. A record that cannot be written must not stop the work, so it is only logged.
    pub fn record(&self, io: &Blocking, mut transfer: Transfer) {
        let ring = match transfer.kind {
            TransferKind::Drain => 0,
            TransferKind::Demotion => 1,
            _ => 2,
        };
        transfer.end = Timestamp::now();
        transfer.job = transfer.job.or_else(|| self.jobs.of_mount());
        transfer.paths.truncate(MAX_PATHS);
        for text in [&mut transfer.source, &mut transfer.destination].into_iter().chain(&mut transfer.reason) {
            *text = format!("{text:.MAX_TEXT_CHARACTERS$}");
        }
        let number = self.take_number(ring);
        let json = serde_json::json!(transfer).to_string();
        let mut batch = Batch::default();
        batch.put(&LEDGER, &key(ring, number), &json);
        if let Some(oldest) = number.checked_sub(records_per_ring()) {
            batch.delete(&LEDGER, &key(ring, oldest));
        }
        if let Err(error) = self.journal.write(io, &batch) {
            tracing::warn!(%error, transfer = %json, "cannot write to the ledger");
        }
    }

    fn take_number(&self, ring: u8) -> u64 {
        let next = &mut self.next.lock()[usize::from(ring)];
        std::mem::replace(next, *next + 1)
    }

    /// Records of one ring up to a number, newest first, and the number to go on from.
    pub fn page(
        &self,
        io: &Blocking,
        filter: &Filter,
        ring: u8,
        up_to: u64,
    ) -> catalog::Result<(Vec<Transfer>, Option<u64>)> {
        let mut found = Vec::new();
        for row in self.journal.scan(io, &LEDGER, &[ring]).starting_at(&key(ring, up_to)) {
            let (key, json) = row?;
            if found.len() == RECORDS_PER_PAGE {
                return Ok((found, Some(number_in(&key))));
            }
            if let Ok(transfer) = serde_json::from_str(&json)
                && filter.admits(&transfer)
            {
                found.push(transfer);
            }
        }
        Ok((found, None))
    }
}
