//! The key that a staged file had an object under, before it was renamed. Its upload takes that object's labels.

use super::journal::Journal;
use super::journal::records::FORMER_KEYS;
use crate::catalog::Batch;
use crate::runtime::Blocking;
use crate::staging::StagedId;
use crate::store::Store;

/// A row lasts until the file's next upload, or else until a mount finds the file gone. It is not written together
/// with the rename, and need not be: before the rename it names the file's own key.
pub struct FormerKeys<'a> {
    pub journal: &'a Journal,
    pub store: &'a Store,
}

fn row_key(file: StagedId) -> [u8; 8] {
    file.0.to_be_bytes()
}

impl FormerKeys<'_> {
    /// After several renames the first key counts, since the file has had no object under the others.
    pub fn record(&self, io: &Blocking, file: StagedId, key: &str) {
        if self.get(io, file).is_none() {
            // A journal that cannot be written fails the rename itself.
            let _ =
                self.journal.write(io, Batch::default().put(&FORMER_KEYS, &row_key(file), &self.store.address(key)));
        }
    }

    pub fn get(&self, io: &Blocking, file: StagedId) -> Option<String> {
        let address = self.journal.catalog.get(io, &FORMER_KEYS, &row_key(file)).ok()??;
        address.strip_prefix(&self.store.address("")).map(str::to_owned)
    }

    pub fn forget(&self, io: &Blocking, file: StagedId) {
        let _ = self.journal.write(io, Batch::default().delete(&FORMER_KEYS, &row_key(file)));
    }

    /// Forgets this store's files that are not staged any longer.
    pub fn sweep(&self, io: &Blocking, is_staged: impl Fn(StagedId) -> bool) {
        let root = self.store.address("");
        for (row_key, address) in self.journal.catalog.rows(io, &FORMER_KEYS, b"").unwrap_or_default() {
            let file = <[u8; 8]>::try_from(&row_key[..]).map(|id| StagedId(u64::from_be_bytes(id)));
            if let Some(file) = file.ok().filter(|file| address.starts_with(&root) && !is_staged(*file)) {
                self.forget(io, file);
            }
        }
    }
}
