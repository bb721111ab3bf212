//! Turns the settings of a source into a `Source` that is ready to be started.
//!
//! | the cache | a new mount | a take-over |
//! |---|---|---|
//! | has a record of the source | asks the store for a few seconds, and does without it if it is down | asks nothing |
//! | has only its names | the same | as a new mount |
//! | does not know it | waits for the store, and fails without it | as a new mount |

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;

use super::source_record::{Remembered, SourceRecord};
use crate::catalog::Catalog;
use crate::config::SourceSettings;
use crate::namespace::{ImportedSnapshot, IndexedSource, Source};
use crate::runtime::{Blocking, Pool};
use crate::store::{ConnectError, Discovered, Limits, Principal, Store, StoreBuilder};

/// In the cache folder.
pub const INDEX_FOLDER: &str = "index";
const SNAPSHOT_FOLDER: &str = "snapshot";
/// Between the attempts to reach a store that was down at the start.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// The daemon must hold the cache folder. With `takes_over`, the source goes on as the daemon before has left it.
///
/// If the store is down and the cache knows the source, its `Store` says that it `is_down` until it is back.
pub async fn connect(
    settings: SourceSettings,
    limits: Limits,
    cache_dir: &Path,
    snapshot_memory_bytes: u64,
    takes_over: bool,
) -> anyhow::Result<Arc<Source>> {
    let SourceSettings { name, store, read_only, access, snapshot: snapshot_path } = settings;
    // The index does not say whose rights have listed its names, so they vouch only for the mount's own.
    let may_go_by_index = store.credentials.principal() == Principal::NODE && snapshot_path.is_none();
    let mut builder = StoreBuilder::new(store, limits).await?;
    let source_id = Source::id_of(&name, &builder.root_address());
    let record = SourceRecord::new(cache_dir, source_id, snapshot_path.is_some(), builder.fingerprint());
    let remembered = Pool::Background.run(|io| record.read(io)).await;
    let resumes = takes_over && matches!(remembered, Remembered::Usable(_));

    let mut snapshot = None;
    if let Some(path) = snapshot_path {
        let import = |io: &Blocking| open_snapshot(io, &path, cache_dir, snapshot_memory_bytes, resumes);
        let imported = Pool::Background.run(import).await?;
        builder.set_known_key(known_key(&imported));
        snapshot = Some(Arc::new(imported));
    }
    let known = match remembered {
        Remembered::Usable(discovered) => Some(discovered),
        Remembered::Missing if may_go_by_index => Pool::Background.run(|io| in_index(io, cache_dir, source_id)).await,
        Remembered::Missing | Remembered::Unusable => None,
    };
    let store = match &known {
        Some(known) if resumes => builder.build(known).await?,
        known => connect_or_fall_back(&builder, &record, known.as_ref()).await?,
    };
    let store = if takes_over { store.keeping_commit() } else { store };
    let source = Source::new(name, store, read_only, access, snapshot);
    if let Some(known) = known.filter(|_| source.store.is_down()) {
        source.tasks.spawn(wait_for_store(Arc::downgrade(&source.store), builder, record, known));
    }
    Ok(source)
}

/// What a store that has answered a reload leaves for the next daemon. A reload that is refused must not write it, since
/// it would replace the record of the settings that stay in force.
pub struct UnsavedRecord(SourceRecord, Discovered);

impl UnsavedRecord {
    pub fn save(&self, io: &Blocking) {
        self.0.write(io, self.1.clone());
    }
}

/// For a source that a reload adds or changes, whose store must answer. `snapshot` is the one that it has already.
pub async fn connect_store(
    settings: &SourceSettings,
    snapshot: Option<&ImportedSnapshot>,
    limits: Limits,
    cache_dir: &Path,
) -> Result<(Store, UnsavedRecord), ConnectError> {
    let mut builder = StoreBuilder::new(settings.store.clone(), limits).await?;
    let source_id = Source::id_of(&settings.name, &builder.root_address());
    let record = SourceRecord::new(cache_dir, source_id, snapshot.is_some(), builder.fingerprint());
    if let Some(snapshot) = snapshot {
        builder.set_known_key(known_key(snapshot));
    }
    let (store, discovered) = builder.connect().await?;
    Ok((store, UnsavedRecord(record, discovered)))
}

fn known_key(snapshot: &ImportedSnapshot) -> String {
    snapshot.first_key.clone().unwrap_or("any".into())
}

/// A mount that `resumes` shows the snapshot that it had, even if the file has been replaced since.
fn open_snapshot(
    io: &Blocking,
    path: &Path,
    cache_dir: &Path,
    memory_bytes: u64,
    resumes: bool,
) -> anyhow::Result<ImportedSnapshot> {
    let folder = cache_dir.join(SNAPSHOT_FOLDER);
    if resumes && let Some(imported) = ImportedSnapshot::reopen(io, &folder, memory_bytes) {
        return Ok(imported);
    }
    let imported = ImportedSnapshot::open(io, path, &folder, memory_bytes);
    imported.with_context(|| format!("cannot use the snapshot {}", path.display()))
}

/// What can stand in for the record of a source, if the index has names of it.
fn in_index(io: &Blocking, cache_dir: &Path, source_id: [u8; 8]) -> Option<Discovered> {
    let index = Catalog::open_read_only(io, &cache_dir.join(INDEX_FOLDER)).ok()?;
    Some(Discovered::only_commit(IndexedSource::find(io, &index, source_id)?.commit))
}

async fn connect_or_fall_back(
    builder: &StoreBuilder,
    record: &SourceRecord,
    known: Option<&Discovered>,
) -> Result<Store, ConnectError> {
    let outcome = if known.is_some() { builder.connect_quickly().await } else { builder.connect().await };
    let error = match outcome {
        Ok((store, discovered)) => {
            Pool::Background.run(|io| record.write(io, discovered)).await;
            return Ok(store);
        }
        Err(error) => error,
    };
    let Some(known) = known.filter(|_| error.is_outage()) else { return Err(error) };
    let Ok(store) = builder.build(known).await else { return Err(error) };
    store.set_down(true);
    tracing::warn!("{} is unreachable, so only what is cached is served until it is back: {error}", store.url());
    Ok(store)
}

/// Without this, a mount that serves only from its cache would never learn that its store is back.
async fn wait_for_store(store: Weak<Store>, builder: StoreBuilder, record: SourceRecord, known: Discovered) {
    let mut pause = FIRST_PAUSE;
    let mut has_told_of_refusal = false;
    loop {
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
        let Some(store) = store.upgrade() else { return };
        match builder.check(&store).await {
            // A reload has reached the store with other settings, and has made their record.
            _ if store.has_switched() => return,
            Ok(corrected) => {
                Pool::Background.run(|io| record.write(io, corrected.unwrap_or(known))).await;
                store.set_down(false);
                tracing::info!("{} is reachable again", store.url());
                return;
            }
            Err(error) if error.is_outage() || has_told_of_refusal => tracing::debug!("{error}"),
            Err(error) => {
                tracing::warn!("{error}");
                has_told_of_refusal = true;
            }
        }
    }
}
