//! Answers the control socket.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde_json::{Value, json};

use super::Daemon;
use super::status::backlog;
use crate::cache::Evicted;
use crate::control::protocol::{Backlog, Export, Request};
use crate::control::{Call, Listener};
use crate::group::wire::TreeAction;
use crate::jobs::Spec;
use crate::ledger::{Transfer, TransferKind};
use crate::namespace::SourcePath;
use crate::paths;
use crate::runtime::legacy_blocking;
use crate::write::UploadStatus;

const UPLOADS_NAMED_BY_SYNC: usize = 1000;

impl Daemon {
    pub(super) async fn serve_control(self: Arc<Self>, listener: Listener) {
        loop {
            let Ok(mut call) = listener.accept().await else {
                // Out of descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let daemon = self.clone();
            tokio::spawn(async move {
                let answer = match call.request().await {
                    Ok(Request::Leave { now }) => return daemon.note_leaving(call, now),
                    Ok(request) => daemon.answer(request, &mut call).await.map_err(|error| format!("{error:#}")),
                    Err(error) => Err(error),
                };
                call.answer(answer).await;
            });
        }
    }

    fn note_leaving(&self, call: Call, now: bool) {
        self.awaiting_exit.lock().push(call);
        if now {
            self.stop_now.cancel();
        }
    }

    fn source_paths(&self, path: &str) -> anyhow::Result<Vec<SourcePath>> {
        let source_paths =
            self.namespace.source_paths(&paths::normalize(path).context("the path leads out of the mount")?);
        ensure!(!source_paths.is_empty(), "no such file or folder");
        Ok(source_paths)
    }

    async fn answer(&self, request: Request, call: &mut Call) -> anyhow::Result<Value> {
        Ok(match request {
            Request::Status { path, scan_millis } => {
                let source_paths = self.source_paths(&path)?;
                json!(
                    self.status(path, &source_paths, scan_millis.map(Duration::from_millis))
                        .await
                        .map_err(|error| anyhow!(error))?
                )
            }
            Request::UploadedBytes => json!(self.over_stores(|store| store.traffic.uploaded_bytes.get())),
            Request::Submit(spec) => self.submit(spec, call).await?,
            Request::WaitForJob { id, millis } => json!(self.jobs.wait(id, Duration::from_millis(millis)).await?),
            Request::CancelJob(id) => json!(self.jobs.cancel(id).await?),
            Request::Jobs => json!(self.jobs.reports()),
            Request::Evict { path, job } => self.act_on(&self.source_paths(&path)?, TreeAction::Evict, job).await?,
            Request::Unpin(path) => self.act_on(&self.source_paths(&path)?, TreeAction::Unpin, None).await?,
            Request::Refresh(path) => self.act_on(&self.source_paths(&path)?, TreeAction::Refresh, None).await?,
            Request::InGroup { action, path, job } => {
                json!(self.act_in_group(&self.source_paths(&path)?, action, job).await?)
            }
            Request::Ledger { filter, ring, up_to } => json!(self.ledger.page(&filter, ring, up_to)?),
            Request::Report { path, unused_for_seconds } => json!(
                self.datasets
                    .report(&path, Duration::from_secs(unused_for_seconds), &self.namespace, &self.cache)
                    .await
            ),
            Request::Watch { id, sees_every_read, extent } => json!(
                legacy_blocking(|| self.vfs.activity.watch(id, sees_every_read, extent))
                    .context("too many are watching this mount")?
            ),
            Request::Ping => json!(
                futures_util::future::join_all(self.namespace.sources.iter().map(|source| super::ping(&source.store)))
                    .await
            ),
            Request::Exports => {
                let export =
                    |folder: String| Export { links: self.jobs.links_path(&folder).display().to_string(), folder };
                json!(self.cache.pins.exports().into_keys().map(export).collect::<Vec<_>>())
            }
            Request::ReleaseExport(folder) => json!(legacy_blocking(|| self.jobs.release_export(&folder))?),
            Request::GroupStatus => json!(self.group_status().await?),
            Request::Release(member) => json!(self.group()?.release(&member).await?),
            Request::Retry(path) => {
                let mut retried = 0;
                for path in self.source_paths(&path)? {
                    retried += self.writer.of_source(&path.source)?.retry(&path.relative).await?;
                }
                json!(retried)
            }
            Request::Discard(path) => {
                let mut counts = Vec::new();
                for path in self.source_paths(&path)? {
                    counts.push(self.writer.of_source(&path.source)?.discard(&path.relative).await);
                }
                self.namespace.kernel_caught_up().await;
                json!(counts.into_iter().sum::<Result<usize, _>>()?)
            }
            Request::Uploads(path) => json!(backlog(self.pending(&self.source_paths(&path)?), usize::MAX)),
            Request::Sync(path) => json!(self.sync(&self.source_paths(&path)?).await),
            Request::Leave { .. } => Value::Null,
        })
    }

    async fn submit(&self, spec: Spec, call: &mut Call) -> anyhow::Result<Value> {
        if !spec.has_list {
            return Ok(json!(self.jobs.submit(spec, None)?));
        }
        let list = self.jobs.incoming_list_path();
        let received = call.receive_list(&list).await.context("cannot take the list");
        let submitted = received.and_then(|()| Ok(self.jobs.submit(spec, Some(&list))?));
        let _ = std::fs::remove_file(list);
        Ok(json!(submitted?))
    }

    pub(super) async fn act_on(
        &self,
        source_paths: &[SourcePath],
        action: TreeAction,
        job: Option<String>,
    ) -> anyhow::Result<Value> {
        let (mut evicted, mut count) = (Evicted::default(), 0);
        for path in source_paths {
            let address = path.address();
            match action {
                TreeAction::Evict => legacy_blocking(|| self.evict(path, job.clone(), &mut evicted))?,
                TreeAction::Refresh => count += self.namespace.refresh(path).await?,
                TreeAction::Unpin => {
                    count +=
                        legacy_blocking(|| self.cache.unpin_where(|tree, _| paths::is_within(tree, &address)))? as u64;
                    ensure!(
                        !self.cache.pins.is_exported(&address),
                        "it is exported; `tierfs export --release DIR` ends that"
                    );
                    ensure!(!self.cache.pins.freezes(&address), "a folder above it is pinned; unpin that instead");
                }
            }
        }
        if matches!(action, TreeAction::Refresh) {
            self.namespace.kernel_caught_up().await;
        }
        Ok(if matches!(action, TreeAction::Evict) { json!(evicted) } else { json!(count) })
    }

    fn evict(&self, path: &SourcePath, job: Option<String>, evicted: &mut Evicted) -> anyhow::Result<()> {
        let (begun, before) = (Transfer::begin(TransferKind::Eviction, job), *evicted);
        let outcome = self.cache.evict_tree(&path.address(), evicted);
        let (files, bytes, pinned) =
            (evicted.files - before.files, evicted.bytes - before.bytes, evicted.pinned_files - before.pinned_files);
        let trouble = outcome
            .as_ref()
            .err()
            .map(ToString::to_string)
            .or((pinned > 0).then(|| format!("pinned files were kept: {pinned}")));
        self.ledger.record(
            Transfer {
                paths: vec![path.in_mount()],
                source: "cache".into(),
                destination: "evicted".into(),
                files,
                bytes,
                ..begun
            }
            .unless(trouble),
        );
        Ok(outcome?)
    }

    /// Returns what could not be sent.
    pub(super) async fn sync(&self, source_paths: &[SourcePath]) -> Backlog {
        let sync = async |path: &SourcePath| {
            let Ok(writer) = self.writer.of_source(&path.source) else { return Vec::new() };
            let mut left = writer.sync(&path.relative).await;
            left.retain(|it| it.state != UploadStatus::Scratch);
            left
        };
        backlog(futures_util::future::join_all(source_paths.iter().map(sync)).await.concat(), UPLOADS_NAMED_BY_SYNC)
    }
}
