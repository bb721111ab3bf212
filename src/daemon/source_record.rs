//! What the cache folder remembers of a source from the last time that its store answered a mount.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::runtime::Blocking;
use crate::store::Discovered;

const FOLDER: &str = "sources";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// The `StoreBuilder::fingerprint` of the settings that it holds for.
    settings: String,
    discovered: Discovered,
}

/// What a record says of a source with today's settings.
pub enum Remembered {
    /// There is no record, as in a cache folder from a release that kept none.
    Missing,
    /// It is for other settings, damaged, or from a newer release.
    Unusable,
    Usable(Discovered),
}

/// The record of one source. Like the source's names in the index, it is that of the latest mount alone.
///
/// Nothing but a start without the store depends on it, so one that cannot be read or written is never an error.
pub struct SourceRecord {
    path: PathBuf,
    settings: String,
}

impl SourceRecord {
    /// A snapshot has names of its own, and so a record of its own.
    pub fn new(cache_dir: &Path, source_id: [u8; 8], is_snapshot: bool, settings: String) -> Self {
        let name = format!("{}{}.json", hex::encode(source_id), if is_snapshot { "-snapshot" } else { "" });
        Self { path: cache_dir.join(FOLDER).join(name), settings }
    }

    pub fn read(&self, io: &Blocking) -> Remembered {
        let Ok(bytes) = io.run(|| fs::read(&self.path)) else { return Remembered::Missing };
        match serde_json::from_slice::<Stored>(&bytes) {
            Ok(stored) if stored.version != VERSION => {
                tracing::warn!("{} has format {}, and is ignored", self.path.display(), stored.version);
                Remembered::Unusable
            }
            Ok(stored) if stored.settings == self.settings => Remembered::Usable(stored.discovered),
            Ok(_) => Remembered::Unusable,
            Err(error) => {
                tracing::warn!(%error, "{} cannot be read, and is ignored", self.path.display());
                Remembered::Unusable
            }
        }
    }

    pub fn write(&self, io: &Blocking, discovered: Discovered) {
        let stored = Stored { version: VERSION, settings: self.settings.clone(), discovered };
        if let Err(error) = io.run(|| self.replace(&stored)) {
            tracing::warn!(%error, "cannot write {}, so the next mount may need the store", self.path.display());
        }
    }

    fn replace(&self, stored: &Stored) -> io::Result<()> {
        let bytes = serde_json::to_vec_pretty(stored)?;
        if fs::read(&self.path).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        if let Some(folder) = self.path.parent() {
            fs::create_dir_all(folder)?;
        }
        let draft_path = self.path.with_extension("new");
        let mut draft = File::create(&draft_path)?;
        draft.write_all(&bytes)?;
        draft.sync_all()?;
        fs::rename(draft_path, &self.path)
    }
}
