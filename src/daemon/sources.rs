//! Turns the settings of a source into a `Source` that is ready to be started.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

use crate::config::SourceSettings;
use crate::namespace::{ImportedSnapshot, Source};
use crate::runtime::{Blocking, Pool};
use crate::store::{Limits, Store};

pub async fn connect(
    settings: SourceSettings,
    limits: Limits,
    cache_dir: &Path,
    snapshot_memory_bytes: u64,
) -> anyhow::Result<Arc<Source>> {
    let SourceSettings { name, mut store, read_only, access, snapshot: snapshot_path } = settings;
    let mut snapshot = None;
    if let Some(path) = snapshot_path {
        let import =
            |io: &Blocking| ImportedSnapshot::open(io, &path, &cache_dir.join("snapshot"), snapshot_memory_bytes);
        let imported = Pool::Background.run(import).await;
        let imported = imported.with_context(|| format!("cannot use the snapshot {}", path.display()))?;
        store.known_key = Some(imported.first_key.clone().unwrap_or("any".into()));
        snapshot = Some(Arc::new(imported));
    }
    Ok(Source::new(name, Store::connect(store, limits).await?, read_only, access, snapshot))
}
