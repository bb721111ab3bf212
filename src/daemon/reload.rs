//! Reads the config file again, and applies it to a node that goes on serving.
//!
//! A reload first does all that may be refused: it checks the file, connects to the stores that are new, and waits for
//! the volumes that must go to be idle. Only then does anything change.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::signal::unix::Signal;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::logs;
use super::node::{Node, rules_by_address};
use super::reload_sources::{SourceError, SourcePlan, SourceUsers};
use super::succession::keep_config;
use super::supervised::Supervised;
use crate::cache::DiskSize;
use crate::config::{ConfigError, InForce, Revision, Settings, SourceSettings};
use crate::control::protocol::{Action, Change, Reloaded};
use crate::datasets::Datasets;
use crate::paths::printable;
use crate::runtime::{Blocking, Pool};
use crate::store::Limits;
use crate::supervisor::SupervisorLink;
use crate::volume::{Volume, VolumeError, Volumes};

#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    #[error("{0}; nothing has changed")]
    Config(#[from] ConfigError),
    #[error("{0}; nothing has changed")]
    Source(#[from] SourceError),
    #[error("{}; only the credentials have been read again", ConfigError::NoConfigFile)]
    NoConfigFile,
    #[error("the daemon is stopping; nothing has changed")]
    Stopping,
    #[error("a source could not be stopped or started: {0}; the rest has been applied, so reload again")]
    Incomplete(VolumeError),
}

/// What the node runs with, as far as a reload compares it.
pub struct Running {
    config: InForce,
    /// Those of the volumes, each as it was last connected.
    sources: Vec<SourceSettings>,
    disk_sizes: Vec<DiskSize>,
    /// The kernel then refuses every write, whatever the source.
    is_mounted_read_only: bool,
}

impl Running {
    /// `settings` are those that the node is about to be opened with.
    pub fn new(config: InForce, settings: &Settings) -> Self {
        Self {
            config,
            sources: settings.sources.clone(),
            disk_sizes: settings.disks.iter().map(|disk| disk.size).collect(),
            is_mounted_read_only: settings.mount.as_ref().is_some_and(|mount| mount.read_only),
        }
    }

    pub fn keep_for_next_daemon(&self, link: &SupervisorLink) {
        keep_config(link, &self.config);
    }
}

pub struct Reloader {
    volumes: Arc<Volumes>,
    users: SourceUsers,
    datasets: Arc<Datasets>,
    limits: Limits,
    failed_disks: Vec<PathBuf>,
    /// Held through a reload, so that reloads take turns.
    running: tokio::sync::Mutex<Running>,
    stopped: CancellationToken,
    /// Why the reload that follows a restart has failed, if it has.
    after_restart: OnceCell<Option<String>>,
    link: SupervisorLink,
}

impl Reloader {
    pub fn new(node: &Node, running: Running, link: SupervisorLink) -> Self {
        Self {
            volumes: node.volumes.clone(),
            users: SourceUsers::new(node),
            datasets: node.datasets.clone(),
            limits: node.limits.clone(),
            failed_disks: node.failed_disks.clone(),
            running: running.into(),
            stopped: CancellationToken::new(),
            after_restart: OnceCell::new(),
            link,
        }
    }

    /// The outcome is in the log too. The future must be polled to its end.
    pub async fn reload(&self) -> Result<Reloaded, ReloadError> {
        let outcome = self.try_reload().await;
        match &outcome {
            Ok(Reloaded { config, changes }) => {
                for change in changes {
                    tracing::info!("reload: {}", printable(&change.to_string()));
                }
                tracing::info!(config, changes = changes.len(), "reloaded");
            }
            Err(error) => tracing::error!("cannot reload: {}", printable(&error.to_string())),
        }
        outcome
    }

    /// A restarted daemon starts with the sources of the one before, since programs have their files open, and then
    /// applies the config file. Every call waits for that one reload, and returns its error.
    pub async fn reload_after_restart(&self) -> Option<String> {
        let reload = async || {
            if !self.running.lock().await.config.has_file() {
                return None;
            }
            self.reload().await.err().map(|error| error.to_string())
        };
        self.after_restart.get_or_init(reload).await.clone()
    }

    /// For each SIGHUP to this process or to its supervisor. It runs until the process ends.
    pub async fn reload_when_signalled(self: Arc<Self>, mut hangups: Signal, supervised: Arc<Supervised>) {
        loop {
            tokio::select! {
                Some(()) = hangups.recv() => {}
                () = supervised.reload_asked.notified() => {}
            }
            let _ = self.reload().await;
        }
    }

    /// Returns once no reload is changing anything. Later ones are refused.
    pub async fn stop(&self) {
        self.stopped.cancel();
        drop(self.running.lock().await);
    }

    async fn try_reload(&self) -> Result<Reloaded, ReloadError> {
        let mut running = self.running.lock().await;
        let prepared = self.stopped.run_until_cancelled(self.prepare(&running)).await;
        let (revision, plan) = prepared.ok_or(ReloadError::Stopping)??;
        let Revision { config, settings, changes: edits, path, .. } = revision;

        // When this runs, the sources that go have no open file and can get none, and those that come cannot be reached
        // yet. So whenever the daemon dies, the next one gets a config with the source of every open file.
        let announce = Pool::Background.run(|io| {
            plan.save_records(io);
            io.run(|| keep_config(&self.link, &config));
        });
        let stopped = match plan.stop_volumes(&self.volumes, announce).await {
            Err(VolumeError::InUse(name)) => return Err(self.users.refusal(&name).await.into()),
            outcome => outcome,
        };
        running.config = config;
        plan.switch_credentials(&self.volumes);
        Pool::Background.run(|io| self.apply_to_node(io, &settings, &plan, &mut running.disk_sizes)).await;
        let started = Pool::Background.run(|io| plan.start_volumes(io, &self.volumes)).await;
        running.sources = settings.sources;
        if started.is_err() {
            // The next reload adds a source that has failed to start. The next daemon must not fail on it.
            let is_serving = |name: &str| !self.volumes.paths(name).is_empty();
            running.sources.retain(|source| is_serving(&source.name));
            running.config.retain_sources(is_serving);
            Pool::Background.run(|io| io.run(|| running.keep_for_next_daemon(&self.link))).await;
        }
        plan.wait_for_kernel(&self.volumes).await;
        stopped.and(started).map_err(ReloadError::Incomplete)?;

        let mut changes = plan.changes();
        changes.extend(edits);
        changes.extend(self.renew_credentials().await);
        Ok(Reloaded { config: path.display().to_string(), changes })
    }

    /// It changes nothing that the config sets, so it may be dropped at any point.
    async fn prepare(&self, running: &Running) -> Result<(Revision, SourcePlan), ReloadError> {
        let mut revision = match Pool::Background.run(|io| running.config.revise(io)).await {
            Err(ConfigError::NoConfigFile) => {
                self.renew_credentials().await;
                return Err(ReloadError::NoConfigFile);
            }
            outcome => outcome?,
        };
        for before in &running.sources {
            let is_same =
                |wanted: &SourceSettings| wanted.name == before.name && wanted.store.connects_like(&before.store);
            if !revision.settings.sources.iter().any(is_same) {
                revision.config.forget_server(&before.name);
            }
        }
        revision.config.choose_servers(&mut revision.settings.sources).await;
        let plan = SourcePlan::new(&running.sources, &revision, &self.volumes, &self.limits).await?;
        if running.is_mounted_read_only {
            plan.check_adds_nothing_writable(&revision)?;
        }
        plan.check_nothing_is_left_behind(&self.users).await?;
        Ok((revision, plan))
    }

    /// All but the sources. It comes before the new ones start, so that their first files follow their rules.
    fn apply_to_node(&self, io: &Blocking, settings: &Settings, plan: &SourcePlan, disk_sizes: &mut [DiskSize]) {
        let node = self.volumes.node();
        logs::set_level(&settings.log_level);
        self.limits.set_rates(settings.download_limit, settings.upload_limit);
        // A size such as half of the free space would come out differently each time.
        let mut new_sizes = Vec::new();
        for (disk, size) in settings.disks.iter().zip(disk_sizes) {
            let has_changed = std::mem::replace(size, disk.size) != disk.size;
            if !self.failed_disks.contains(&disk.dir) {
                new_sizes.push(has_changed.then_some(disk.size));
            }
        }
        node.cache.resize(io, &new_sizes);
        node.cache.set_rules(rules_by_address(&settings.rules, &plan.sources()));
        self.datasets.declare(io, settings.datasets.clone());
        if let Some((group, group_settings)) = node.group.as_ref().zip(settings.group.as_ref()) {
            group.set_capacity(node.cache.totals().limit_bytes());
            group.set_seeds(group_settings.peers.clone());
        }
    }

    /// A login that fails leaves the old credentials in use, and says so in the log.
    async fn renew_credentials(&self) -> Vec<Change> {
        let renew = |volume: Arc<Volume>| async move {
            let is_new = self.stopped.run_until_cancelled(volume.source.store.renew_credentials()).await?;
            is_new.then(|| Change::of_source(Action::Renewed, &volume.source.name))
        };
        join_all(self.volumes.all().into_iter().map(renew)).await.into_iter().flatten().collect()
    }
}
