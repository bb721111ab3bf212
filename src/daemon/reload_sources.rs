//! What a reload does to the sources: which stay, which get other credentials, and which come and go.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::node::Node;
use super::sources::{UnsavedRecord, connect_store};
use super::status;
use crate::config::{ConfigError, Place, Revision, SourceSettings};
use crate::control::protocol::{Action, Change};
use crate::jobs::Jobs;
use crate::namespace::Source;
use crate::paths::is_within;
use crate::runtime::Blocking;
use crate::store::{Limits, Store};
use crate::vfs::Vfs;
use crate::volume::{Volume, VolumeError, Volumes};
use crate::write::UploadStatus;

const PATHS_NAMED: usize = 20;

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("{place}: {reason}")]
    Connect { place: Place, reason: String },
    #[error("{0}: {error}", error = ConfigError::NeedsUnmount("the store of a source that is the whole mount"))]
    WholeMountMoves(Place),
    #[error("{0}: the mount is read-only, since all its sources were: to have a writable one, unmount and mount again")]
    MountIsReadOnly(Place),
    #[error("cannot remove or replace the source {name:?}, which has {uses}")]
    InUse { name: String, uses: String },
}

/// What becomes of one source of the new config.
enum SourceAction {
    Keep(Arc<Source>),
    /// The same objects are reached in another way. The store is connected with the new settings.
    Switch(Arc<Source>, Box<Store>, UnsavedRecord),
    Start(Arc<Source>, UnsavedRecord),
}

/// Every store in it has answered. Making one changes nothing.
pub struct SourcePlan {
    actions: Vec<SourceAction>,
    /// The names of the volumes that must stop. Another may start under the same name.
    leaving: Vec<String>,
}

impl SourcePlan {
    /// It sends no request for a source whose settings are the same, so a store that is down is no obstacle.
    pub async fn new(
        running: &[SourceSettings],
        revision: &Revision,
        volumes: &Volumes,
        limits: &Limits,
    ) -> Result<Self, SourceError> {
        let serving: Vec<Arc<Source>> = volumes.all().iter().map(|volume| volume.source.clone()).collect();
        let mut actions = Vec::new();
        for wanted in &revision.settings.sources {
            let before = running.iter().find(|settings| settings.name == wanted.name);
            let source = serving.iter().find(|source| source.name == wanted.name);
            actions.push(action_for(wanted, before.zip(source), revision, limits));
        }
        let actions = try_join_all(actions).await?;
        let stays = |source: &Arc<Source>| actions.iter().any(|action| Arc::ptr_eq(action.source(), source));
        let leaving = serving.iter().filter(|source| !stays(source)).map(|source| source.name.clone()).collect();
        Ok(Self { actions, leaving })
    }

    /// Those that the mount has afterwards.
    pub fn sources(&self) -> Vec<Arc<Source>> {
        self.actions.iter().map(|action| action.source().clone()).collect()
    }

    fn starting(&self) -> impl Iterator<Item = &Arc<Source>> {
        self.actions.iter().filter(|action| matches!(action, SourceAction::Start(..))).map(SourceAction::source)
    }

    pub fn check_adds_nothing_writable(&self, revision: &Revision) -> Result<(), SourceError> {
        match self.starting().find(|source| !source.read_only) {
            Some(source) => Err(SourceError::MountIsReadOnly(revision.place_of_source(&source.name))),
            None => Ok(()),
        }
    }

    /// Looks for what does not make a volume busy, and still could not be reached without it.
    pub async fn check_nothing_is_left_behind(&self, users: &SourceUsers) -> Result<(), SourceError> {
        for name in &self.leaving {
            if users.has_leftovers(name).await {
                return Err(users.refusal(name).await);
            }
        }
        Ok(())
    }

    /// After `VolumeError::InUse` nothing has changed, and `when_withdrawn` has not run. After another error the
    /// volumes have stopped all the same.
    pub async fn stop_volumes(
        &self,
        volumes: &Volumes,
        when_withdrawn: impl Future<Output = ()>,
    ) -> Result<(), VolumeError> {
        let names: Vec<&str> = self.leaving.iter().map(String::as_str).collect();
        let is_drained = |volume: &Volume| !volume.writer().is_ok_and(|writer| writer.has_changes());
        volumes.stop_all(&names, is_drained, when_withdrawn).await
    }

    /// With these, the next daemon takes over even if a store is down by then.
    pub fn save_records(&self, io: &Blocking) {
        for action in &self.actions {
            if let SourceAction::Switch(_, _, record) | SourceAction::Start(_, record) = action {
                record.save(io);
            }
        }
    }

    pub fn switch_credentials(&self, volumes: &Volumes) {
        for action in &self.actions {
            if let SourceAction::Switch(source, store, _) = action {
                volumes.node().fetcher.record_store(store);
                source.store.switch_to(store);
            }
        }
    }

    /// One that fails does not stop the others.
    pub fn start_volumes(&self, io: &Blocking, volumes: &Volumes) -> Result<(), VolumeError> {
        let mut outcome = Ok(());
        for source in self.starting() {
            outcome = outcome.and(volumes.start(io, source.clone()));
        }
        outcome
    }

    /// Returns once programs no longer find the folders of the volumes that have stopped.
    pub async fn wait_for_kernel(&self, volumes: &Volumes) {
        if !self.leaving.is_empty() {
            volumes.kernel().caught_up().await;
        }
    }

    /// The sources that come and go.
    pub fn changes(&self) -> Vec<Change> {
        let mut changes = Vec::new();
        for name in &self.leaving {
            let is_replaced = self.starting().any(|source| source.name == *name);
            changes.push(Change::of_source(if is_replaced { Action::Replaced } else { Action::Removed }, name));
        }
        for source in self.starting().filter(|source| !self.leaving.contains(&source.name)) {
            changes.push(Change::of_source(Action::Added, &source.name));
        }
        changes
    }
}

impl SourceAction {
    fn source(&self) -> &Arc<Source> {
        let (Self::Keep(source) | Self::Switch(source, ..) | Self::Start(source, _)) = self;
        source
    }
}

/// `serving` is the source of that name so far, with its settings.
async fn action_for(
    wanted: &SourceSettings,
    serving: Option<(&SourceSettings, &Arc<Source>)>,
    revision: &Revision,
    limits: &Limits,
) -> Result<SourceAction, SourceError> {
    let serving = serving.filter(|(before, _)| before.read_only == wanted.read_only);
    if let Some((before, source)) = serving
        && before.store.connects_like(&wanted.store)
    {
        return Ok(SourceAction::Keep(source.clone()));
    }
    let place = || revision.place_of_source(&wanted.name);
    let snapshot = serving.and_then(|(_, source)| source.snapshot.as_deref());
    let connected = connect_store(wanted, snapshot, limits.clone(), revision.settings.cache_dir()).await;
    let (store, record) =
        connected.map_err(|error| SourceError::Connect { place: place(), reason: error.to_string() })?;
    // Only now is the address known, since a profile may name an endpoint.
    if let Some((_, source)) = serving
        && source.store.url() == store.url()
        && source.store.address("") == store.address("")
    {
        return Ok(SourceAction::Switch(source.clone(), Box::new(store), record));
    }
    if wanted.name.is_empty() {
        return Err(SourceError::WholeMountMoves(place()));
    }
    Ok(SourceAction::Start(Source::new(wanted.name.clone(), store, wanted.read_only, wanted.access, None), record))
}

/// Finds out what stands in the way of removing a source.
pub struct SourceUsers {
    volumes: Arc<Volumes>,
    vfs: Arc<Vfs>,
    jobs: Arc<Jobs>,
}

impl SourceUsers {
    pub fn new(node: &Node) -> Self {
        Self { volumes: node.volumes.clone(), vfs: node.vfs.clone(), jobs: node.jobs.clone() }
    }

    /// Whether it has native pins, or files that were set aside after a crash.
    async fn has_leftovers(&self, name: &str) -> bool {
        let pending = status::pending(&self.volumes.paths(name)).await;
        pending.iter().any(|change| change.state == UploadStatus::Interrupted) || !self.native_pins(name).is_empty()
    }

    fn native_pins(&self, name: &str) -> BTreeSet<String> {
        self.jobs.native().reports().into_iter().map(|pin| pin.path).filter(|path| is_within(path, name)).collect()
    }

    pub async fn refusal(&self, name: &str) -> SourceError {
        let pending = status::pending(&self.volumes.paths(name)).await;
        let (scratch, uploads): (Vec<_>, Vec<_>) =
            pending.into_iter().partition(|change| change.state == UploadStatus::Scratch);
        let open = [self.vfs.files.paths(), self.vfs.folders.paths()].concat();
        let open = open.iter().filter(|path| path.source.name == name).map(|path| path.in_mount());
        let mut jobs = self.jobs.runner().reports();
        jobs.retain(|job| {
            !job.state.has_ended() && job.paths.iter().any(|path| path.is_empty() || is_within(path, name))
        });
        let uses = [
            list("pending uploads", uploads.into_iter().map(|change| change.path).collect(), "see `tierfs uploads`"),
            list("scratch files", scratch.into_iter().map(|change| change.path).collect(), "remove them"),
            list("open files", open.collect(), "close them"),
            list("native pins", self.native_pins(name), "unpin them"),
            list("background jobs", jobs.iter().map(|job| job.id.0.to_string()).collect(), "see `tierfs jobs`"),
        ];
        let mut uses: Vec<String> = uses.into_iter().flatten().collect();
        if uses.is_empty() {
            uses.push("a call under way, or an unlinked file that is still open (try again later)".into());
        }
        SourceError::InUse { name: name.to_owned(), uses: uses.join(" and ") }
    }
}

/// `None` if there are no items.
fn list(kind: &str, items: BTreeSet<String>, way_out: &str) -> Option<String> {
    let mut named: Vec<String> = items.iter().take(PATHS_NAMED).cloned().collect();
    if items.len() > PATHS_NAMED {
        named.push(format!("{} more", items.len() - PATHS_NAMED));
    }
    (!named.is_empty()).then(|| format!("{kind} ({}: {way_out})", named.join(", ")))
}
