//! The ways in which one S3-compatible store has turned out to differ from Amazon's.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// Each but `UnorderedListings` is recorded only once a refused request has succeeded in its other form, since only
/// then is it certain what the store refused.
#[derive(Clone, Copy)]
pub enum Quirk {
    /// It fails a write's `If-Match` unless the ETag has no quotes.
    BareEtags,
    /// It takes an upload only with a checksum, as a bucket with Object Lock does.
    NeedsChecksums,
    NoPartCopies,
    /// It refuses an ETag as the condition on a copy's source, at least that of a multipart upload.
    NoEtagOnCopySource,
    /// The same, for a read.
    NoEtagOnReads,
    UnorderedListings,
}

impl Quirk {
    const ALL: [Self; 6] = [
        Self::BareEtags,
        Self::NeedsChecksums,
        Self::NoPartCopies,
        Self::NoEtagOnCopySource,
        Self::NoEtagOnReads,
        Self::UnorderedListings,
    ];

    fn bit(self) -> u8 {
        1 << self as u8
    }

    fn in_words(self) -> &'static str {
        match self {
            Self::BareEtags => "conditions name an ETag without its quotes",
            Self::NeedsChecksums => "uploads carry a Content-MD5",
            Self::NoPartCopies => "a large object is copied in one request",
            Self::NoEtagOnCopySource => "the source of a copy is pinned by its time, not its ETag",
            Self::NoEtagOnReads => "a read's version is checked in the answer alone",
            Self::UnorderedListings => "listings have no order, so a folder is listed whole before it is shown",
        }
    }
}

/// A quirk is never forgotten while the store is mounted.
#[derive(Default)]
pub struct Dialect(AtomicU8);

impl Dialect {
    pub fn has(&self, quirk: Quirk) -> bool {
        self.0.load(Relaxed) & quirk.bit() != 0
    }

    pub fn record(&self, quirk: Quirk) {
        if self.0.fetch_or(quirk.bit(), Relaxed) & quirk.bit() == 0 {
            tracing::info!("for this store, {}", quirk.in_words());
        }
    }

    pub fn in_words(&self) -> impl Iterator<Item = &'static str> {
        Quirk::ALL.into_iter().filter(|quirk| self.has(*quirk)).map(Quirk::in_words)
    }
}
