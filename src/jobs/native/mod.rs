//! `pin --native`: a tree's cached files, linked into a folder that is mounted read-only over the tree's own path.
//!
//! The journal records only which trees are pinned. Each mount checks the files, mends the links and makes the bind
//! mount anew, and the tree is served through FUSE until then. So no byte is read natively that has not been checked
//! since the mount.

mod links;
mod restore;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::JobFailure;
use super::export::{Exporter, Rights};
use super::progress::JobProgress;
use super::runner::JobRunner;
use super::spec::NativePinSpec;
use crate::cache::{Cache, NativePin};
use crate::catalog::CatalogError;
use crate::clock::Timestamp;
use crate::paths;
use crate::runtime::{Blocking, Pool};
use crate::sync::Mutex;
use crate::volume::{VolumePath, Volumes};
use links::LinkTree;
pub use restore::Restorer;

/// In the first cache folder. The table of mounts tells the bind mounts of native pins by this name.
pub const NATIVE_FOLDER: &str = "native";
/// Each takes a background job at every mount.
const MAX_NATIVE_PINS: usize = 16;
const TEND_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum NativeError {
    #[error("a cache node has no mount to pin natively in; `tierfs export` gives its files a folder of their own")]
    NoMount,
    #[error(
        "the daemon cannot make a read-only bind mount ({0}), which takes CAP_SYS_ADMIN and Linux 5.12; `tierfs export` gives the files a folder of their own without either"
    )]
    CannotBind(io::Error),
    #[error("this mount caches on several filesystems, and a native pin is made of hard links to the cached files")]
    SeveralFilesystems,
    #[error("/{0} is pinned natively, and native pins cannot lie inside each other or show the same files")]
    Overlaps(String),
    #[error("something else is mounted at {}", .0.display())]
    OtherMount(PathBuf),
    #[error("it has been unpinned meanwhile")]
    Unpinned,
    #[error("{MAX_NATIVE_PINS} trees are pinned natively already; unpin them, and pin a folder above them instead")]
    TooMany,
    #[error("/{0} is being pinned natively; wait for that job, or cancel it with `tierfs jobs`")]
    Building(String),
    #[error("a program has a file open in /{0}, or its working folder there")]
    Busy(String),
    #[error("cannot link the files in the cache folder: {0}")]
    Links(io::Error),
    #[error("cannot change the mount at /{0}: {1}")]
    Mount(String, io::Error),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
}

/// Mounts folders over paths of one FUSE mount. `in_mount` is always from that mount's root.
pub trait Binder: Send + Sync {
    /// Fails as `bind` would for lack of a privilege, and changes nothing.
    fn check(&self, io: &Blocking, folder: &Path) -> io::Result<()>;

    /// A mount inside the tree or over it that is no native pin's. A bind mount would hide that, and its end remove it.
    fn other_mount(&self, io: &Blocking, in_mount: &str) -> Option<PathBuf>;

    /// Read-only. It does nothing if the folder is mounted there already.
    fn bind(&self, io: &Blocking, folder: &Path, in_mount: &str) -> io::Result<()>;

    fn is_bound(&self, io: &Blocking, folder: &Path, in_mount: &str) -> bool;

    /// Fails with `ResourceBusy` if the bind mount is in use. Other mount namespaces lose theirs once the kernel has
    /// caught up with its invalidations.
    fn unbind(&self, io: &Blocking, folder: &Path, in_mount: &str) -> io::Result<()>;

    /// Whether the FUSE mount lets other users in.
    fn allows_others(&self) -> bool;
}

/// A native pin in `status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct NativePinReport {
    /// From the mount point.
    pub path: String,
    /// If not, the tree is read through FUSE for now.
    pub bound: bool,
}

/// How far this mount has got with a native pin. A pin of the last mount has no stage until a job claims it.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Building,
    Bound,
    /// Its bind mount was gone at the last look. That may be the start of an unmount.
    Missing,
    /// The job that was to make it has failed or been cancelled.
    Abandoned,
}

/// A job's claim on a tree, which lasts until the job ends in any way.
struct Claim<'a> {
    pins: &'a NativePins,
    address: String,
    /// What the tree is left as.
    outcome: Option<Stage>,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.pins.set_stage(&self.address, self.outcome);
    }
}

/// The native pins of a mount, by the address of each tree.
pub struct NativePins {
    volumes: Arc<Volumes>,
    cache: Arc<Cache>,
    binder: OnceLock<Arc<dyn Binder>>,
    /// Held while a tree is claimed, bound again or released. It is taken before `stages`.
    changing: tokio::sync::Mutex<()>,
    stages: Mutex<BTreeMap<String, Stage>>,
}

impl NativePins {
    pub fn new(volumes: Arc<Volumes>) -> Self {
        let cache = volumes.node().cache.clone();
        Self { volumes, cache, binder: OnceLock::new(), changing: Default::default(), stages: Mutex::default() }
    }

    /// Once there is a mount.
    pub fn start(&self, io: &Blocking, binder: Arc<dyn Binder>) {
        // Those of a mount that this daemon has taken over. Their files have been checked since the mount.
        for (address, pin) in self.cache.pins().native() {
            if binder.is_bound(io, &self.folder_of(&address), &pin.in_mount) {
                self.set_stage(&address, Some(Stage::Bound));
            }
        }
        let _ = self.binder.set(binder);
        let in_use: Vec<PathBuf> = self.cache.pins().native().keys().map(|address| self.folder_of(address)).collect();
        links::remove_all_but(io, &self.cache.first_folder().join(NATIVE_FOLDER), &in_use);
    }

    /// The jobs that would bring back the pins of the last mount that are not back yet.
    fn to_restore(&self) -> Vec<NativePinSpec> {
        let mut pins = self.cache.pins().native();
        pins.retain(|address, _| self.stage(address).is_none());
        // With other sources, the path may now be that of another tree.
        pins.retain(|address, pin| self.volumes.paths(&pin.in_mount).iter().any(|at| address_of(at) == *address));
        let job = |NativePin { in_mount, expires }| NativePinSpec {
            paths: vec![in_mount],
            expires,
            is_restore: true,
            training_job: None,
        };
        pins.into_values().map(job).collect()
    }

    pub fn reports(&self) -> Vec<NativePinReport> {
        let report = |(address, pin): (String, NativePin)| NativePinReport {
            path: pin.in_mount,
            bound: self.stage(&address) == Some(Stage::Bound),
        };
        self.cache.pins().native().into_iter().map(report).collect()
    }

    /// The work of a job. `exporter` must be of the tree at `root`, and `list` is a file for it to write.
    pub(super) async fn pin(
        &self,
        root: &VolumePath,
        spec: &NativePinSpec,
        exporter: Exporter,
        list: &Path,
        progress: &JobProgress,
    ) -> Result<(), JobFailure> {
        let binder = self.binder.get().ok_or(NativeError::NoMount)?;
        if !self.cache.is_on_one_filesystem() {
            return Err(NativeError::SeveralFilesystems.into());
        }
        Pool::Background
            .run(|io| binder.check(io, self.cache.first_folder()))
            .await
            .map_err(NativeError::CannotBind)?;
        let pin = NativePin { in_mount: root.path.in_mount(), expires: spec.expires };
        if let Some(other) = Pool::Background.run(|io| binder.other_mount(io, &pin.in_mount)).await {
            return Err(NativeError::OtherMount(other).into());
        }
        let mut claim = self.claim(root, spec.is_restore).await?;
        let address = claim.address.clone();
        let build = async {
            let planned = exporter.prepare().await?;
            // A file that is being written is a problem, and its writer must not find the tree read-only in vain.
            if progress.problem_count() > 0 {
                return Ok(false);
            }
            if !spec.is_restore {
                Pool::Background.run(|io| self.cache.set_native_pin(io, &address, Some(pin.clone()))).await?;
                self.volumes.changes_under_way.wait_for_earlier().await;
            }
            exporter.fetch_and_list(planned, list).await?;
            if progress.problem_count() > 0 {
                return Ok(false);
            }
            let folder = self.folder_of(&address);
            let rights = self.rights_of(root, binder.allows_others()).await?;
            LinkTree::new(folder.clone(), root.clone()).build(list, rights).await.map_err(NativeError::Links)?;
            let bound = Pool::Background.run(|io| binder.bind(io, &folder, &pin.in_mount)).await;
            bound.map_err(|error| NativeError::Mount(pin.in_mount.clone(), error))?;
            Ok(true)
        };
        let outcome = build.await;
        if matches!(outcome, Ok(true)) {
            claim.outcome = Some(Stage::Bound);
        }
        drop(claim);
        // So that the tree can be written again by the time that the command reports the failure.
        self.release_if(&address, |stage| stage == Some(Stage::Abandoned)).await?;
        outcome.map(drop)
    }

    async fn claim(&self, root: &VolumePath, is_restore: bool) -> Result<Claim<'_>, NativeError> {
        let address = address_of(root);
        let _changing = self.changing.lock().await;
        let pins = self.cache.pins().native();
        let mut stages = self.stages.lock();
        let is_building = |other: &&String| stages.get(*other) == Some(&Stage::Building);
        let others: Vec<&String> = pins.keys().chain(stages.keys().filter(is_building)).collect();
        let name = |other: &str| pins.get(other).map_or(other, |pin| &pin.in_mount).to_owned();
        let overlaps = |other: &str| paths::is_within(other, &address) || paths::is_within(&address, other);
        if let Some(other) = others.iter().find(|other| ***other != address && overlaps(other)) {
            return Err(NativeError::Overlaps(name(other)));
        }
        // Two sources can show one tree.
        if pins.get(&address).is_some_and(|pin| pin.in_mount != root.path.in_mount()) {
            return Err(NativeError::Overlaps(name(&address)));
        }
        if is_building(&&address) {
            return Err(NativeError::Building(name(&address)));
        }
        let is_new = !pins.contains_key(&address);
        if is_new && is_restore {
            return Err(NativeError::Unpinned);
        }
        if is_new && others.iter().collect::<std::collections::BTreeSet<_>>().len() >= MAX_NATIVE_PINS {
            return Err(NativeError::TooMany);
        }
        // A pin that was there before outlasts a job that fails, as it outlasts a store that is down at a mount.
        let before = stages.insert(address.clone(), Stage::Building);
        Ok(Claim { pins: self, address, outcome: if is_new { Some(Stage::Abandoned) } else { before } })
    }

    async fn rights_of(&self, root: &VolumePath, allows_others: bool) -> Result<Rights, JobFailure> {
        let entry = root.volume.namespace.resolve(&root.path, Timestamp::now()).await?;
        let rights = Rights::of(&root.path, &entry.ok_or_else(|| JobFailure::Gone(root.path.in_mount()))?);
        if allows_others || !root.path.in_mount().is_empty() {
            return Ok(rights);
        }
        // The FUSE mount keeps other users out, and this would cover all of it.
        Ok(Rights { mode: 0o700, uid: rustix::process::geteuid().as_raw(), ..rights })
    }

    /// Ends the native pins at or below an address, and returns their number.
    pub async fn release_within(&self, tree: &str, runner: &JobRunner) -> Result<u64, NativeError> {
        let mut pins = self.cache.pins().native();
        pins.retain(|address, _| paths::is_within(address, tree));
        for (address, pin) in &pins {
            // A user who cancelled this job by hand would find it started again.
            runner.cancel_where(|job| restore::brings_back(job, pin)).await;
            self.release_if(address, |_| true).await?;
        }
        Ok(pins.len() as u64)
    }

    /// The pin goes last. After a crash on the way, the next mount brings it back whole.
    async fn release_if(&self, address: &str, is_wanted: impl Fn(Option<Stage>) -> bool) -> Result<(), NativeError> {
        let _changing = self.changing.lock().await;
        let stage = self.stage(address);
        if !is_wanted(stage) {
            return Ok(());
        }
        if let Some(NativePin { in_mount, .. }) = self.cache.pins().native().remove(address) {
            if stage == Some(Stage::Building) {
                return Err(NativeError::Building(in_mount));
            }
            let folder = self.folder_of(address);
            // If nothing was ever bound, unbinding could only take other mounts from containers.
            let was_never_bound = |io: &Blocking, binder: &dyn Binder| {
                stage == Some(Stage::Abandoned) && !binder.is_bound(io, &folder, &in_mount)
            };
            if let Some(binder) = self.binder.get()
                && !Pool::Background.run(|io| was_never_bound(io, &**binder)).await
            {
                match Pool::Background.run(|io| binder.unbind(io, &folder, &in_mount)).await {
                    Ok(()) => self.volumes.kernel().caught_up().await,
                    Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                        return Err(NativeError::Busy(in_mount));
                    }
                    Err(error) => return Err(NativeError::Mount(in_mount, error)),
                }
            }
            self.set_stage(address, None);
            Pool::Background.run(|io| links::remove(io, &folder)).await.map_err(NativeError::Links)?;
            Pool::Background.run(|io| self.cache.set_native_pin(io, address, None)).await?;
        } else if stage == Some(Stage::Abandoned) {
            self.set_stage(address, None);
        }
        Ok(())
    }

    /// Ends the pins that have expired or were abandoned, and brings back bind mounts that have gone. It runs until it
    /// is dropped.
    pub async fn tend(&self) {
        loop {
            tokio::time::sleep(TEND_EVERY).await;
            for (address, pin) in self.cache.pins().native() {
                let has_expired = pin.expires.is_some_and(|expiry| expiry <= Timestamp::now());
                match self.release_if(&address, |stage| has_expired || stage == Some(Stage::Abandoned)).await {
                    Ok(()) | Err(NativeError::Busy(_) | NativeError::Building(_)) => {}
                    Err(error) => tracing::warn!(%error, "cannot end a native pin"),
                }
                self.bind_again_if_gone(&address, &pin.in_mount).await;
            }
        }
    }

    /// An unmount that is refused may have taken the bind mounts away first, and the kernel drops one when the lookup
    /// of its path fails.
    async fn bind_again_if_gone(&self, address: &str, in_mount: &str) {
        let _changing = self.changing.lock().await;
        let (Some(stage @ (Stage::Bound | Stage::Missing)), Some(binder)) = (self.stage(address), self.binder.get())
        else {
            return;
        };
        let folder = self.folder_of(address);
        let next_stage = |io: &Blocking| match stage {
            Stage::Bound if !binder.is_bound(io, &folder, in_mount) => Stage::Missing,
            Stage::Missing if binder.bind(io, &folder, in_mount).is_err() => Stage::Missing,
            _ => Stage::Bound,
        };
        self.set_stage(address, Some(Pool::Background.run(next_stage).await));
    }

    fn stage(&self, address: &str) -> Option<Stage> {
        self.stages.lock().get(address).copied()
    }

    fn set_stage(&self, address: &str, stage: Option<Stage>) {
        let mut stages = self.stages.lock();
        match stage {
            Some(stage) => stages.insert(address.to_owned(), stage),
            None => stages.remove(address),
        };
    }

    fn folder_of(&self, address: &str) -> PathBuf {
        let hash = blake3::hash(address.as_bytes()).to_hex();
        self.cache.first_folder().join(NATIVE_FOLDER).join(&hash[..32])
    }
}

fn address_of(tree: &VolumePath) -> String {
    tree.path.address().trim_end_matches('/').to_owned()
}
