//! Answers the control socket.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::members::{GroupCommands, NotDoneEverywhere};
use super::node::Node;
use super::reload::{ReloadError, Reloader};
use super::shutdown::Shutdown;
use super::status::{self, StatusReporter, backlog};
use super::supervised::{RestartError, Supervised};
use super::trees::{TreeActions, TreeError};
use crate::cache::Evicted;
use crate::catalog::CatalogError;
use crate::causes::describe;
use crate::control::protocol::{Backlog, Export, GroupStatus, LedgerPage, Ping, Reloaded, Restarted, Status};
use crate::control::request::{
    AnyRequest, CancelJob, CountInGroup, DiscardUploads, Evict, GetGroupStatus, GetStatus, GetUploadedBytes, InGroup,
    ListExports, ListJobs, ListUploads, PingStores, ReadLedger, Refresh, ReleaseExport, ReleaseNode, Reload,
    ReportDatasets, Request, Restart, RetryUploads, SubmitJob, SyncJob, SyncUploads, TryWrites, Unpin, WaitForJob,
    Watch,
};
use crate::control::{Exchange, Listener};
use crate::datasets::{DatasetReport, Datasets};
use crate::group::GroupError;
use crate::group::wire::{EvictTree, RefreshTree, TreeAction, TreeReport, UnpinTree};
use crate::jobs::{JobError, JobReport, JobSpec, Jobs, Spec};
use crate::namespace::NamespaceError;
use crate::paths;
use crate::runtime::{Blocking, Pool, Tasks};
use crate::store::{IfIdle, Store, TrialReport, try_writes};
use crate::vfs::{Recording, Vfs};
use crate::volume::{VolumePath, Volumes};
use crate::write::{AuthorFilter, WriteError};

const PINGS: usize = 7;
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Why a request is refused. The command gets its text, followed by that of each of its sources.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("the path leads out of the mount")]
    OutsideMount,
    #[error("no such file or folder")]
    NotFound,
    #[error("this mount is not in a cache group; see --peers")]
    NoGroup,
    #[error("too many are watching this mount")]
    TooManyWatchers,
    #[error("only the mount's owner and root may {0}")]
    OwnerOnly(&'static str),
    #[error("too many commands are under way on this mount; wait for some to end")]
    TooManyRequests,
    #[error("cannot read the staged file")]
    StagedFile(#[source] io::Error),
    #[error(transparent)]
    Namespace(#[from] NamespaceError),
    #[error("the mount is ending")]
    Stopping,
    #[error(transparent)]
    Restart(#[from] RestartError),
    #[error("cannot take the list")]
    List(#[source] io::Error),
    #[error(transparent)]
    Peers(#[from] NotDoneEverywhere),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(transparent)]
    Group(#[from] GroupError),
    #[error(transparent)]
    Job(#[from] JobError),
    #[error(transparent)]
    Reload(#[from] ReloadError),
    #[error(transparent)]
    Tree(#[from] TreeError),
    #[error(transparent)]
    Write(#[from] WriteError),
}

pub type Result<T, E = RequestError> = std::result::Result<T, E>;

/// Carries out one kind of request. The caller has checked who sent it, and sends the reply or the error. A request
/// is carried through even if its command has gone.
trait Handler<R: Request> {
    fn handle(&self, request: R) -> impl Future<Output = Result<R::Reply>> + Send;
}

pub async fn respond<R: Request>(exchange: Exchange, outcome: Result<R::Reply>) {
    match outcome {
        Ok(reply) => exchange.reply::<R>(reply).await,
        Err(error) => exchange.refuse(describe(&error)).await,
    }
}

/// What a path from the mount point stands for: a path in one source, or the roots of several. For the mount point
/// itself the list may be empty: while a reload replaces the only source, there is briefly none.
pub fn trees_at(volumes: &Volumes, path: &str) -> Result<Vec<VolumePath>> {
    let path = paths::normalize(path).ok_or(RequestError::OutsideMount)?;
    let trees = volumes.paths(&path);
    if trees.is_empty() && !path.is_empty() {
        return Err(RequestError::NotFound);
    }
    Ok(trees)
}

/// Takes the job's list from the connection, if it has one.
pub async fn submit_job(jobs: &Jobs, spec: Spec, exchange: &mut Exchange) -> Result<JobReport> {
    let spec = JobSpec::from(spec);
    if !spec.has_list() {
        return Ok(Pool::Staging.run(|io| jobs.runner().submit(io, spec, None)).await?);
    }
    let list = jobs.incoming_list_path();
    let outcome = match exchange.receive_list(&list).await {
        Ok(()) => Pool::Staging.run(|io| jobs.runner().submit(io, spec, Some(&list))).await.map_err(Into::into),
        Err(error) => Err(RequestError::List(error)),
    };
    // A job that has started has moved the list away, so this removes only one that was not taken.
    let _ = Pool::Staging.run(|io| io.run(|| std::fs::remove_file(&list))).await;
    outcome
}

/// Times a few requests to a store.
pub async fn ping(store: &Store) -> Ping {
    let url = store.url().to_owned();
    let mut times = Vec::new();
    for _ in 0..PINGS {
        match store.ping().await {
            Ok(time) => times.push(time),
            Err(error) => return Ping { url, times: Err(error.to_string()) },
        }
    }
    Ping { url, times: Ok(times) }
}

/// Takes each request to the part of the daemon that it is for. It has no state of its own.
pub struct ControlService {
    volumes: Arc<Volumes>,
    vfs: Arc<Vfs>,
    jobs: Arc<Jobs>,
    datasets: Arc<Datasets>,
    trees: TreeActions,
    group: Option<GroupCommands>,
    reporter: Arc<StatusReporter>,
    shutdown: Arc<Shutdown>,
    reloader: Arc<Reloader>,
    supervised: Arc<Supervised>,
    tasks: Tasks,
}

impl ControlService {
    pub fn new(
        node: &Node,
        reporter: Arc<StatusReporter>,
        shutdown: Arc<Shutdown>,
        reloader: Arc<Reloader>,
        supervised: Arc<Supervised>,
    ) -> Arc<Self> {
        Arc::new(Self {
            volumes: node.volumes.clone(),
            vfs: node.vfs.clone(),
            jobs: node.jobs.clone(),
            datasets: node.datasets.clone(),
            trees: TreeActions::new(node.volumes.clone(), &node.jobs),
            group: node.volumes.node().group.clone().map(|group| GroupCommands::new(group, node.volumes.clone())),
            reporter,
            shutdown,
            reloader,
            supervised,
            tasks: node.tasks.clone(),
        })
    }

    pub async fn serve(self: Arc<Self>, listener: Listener) {
        loop {
            let Ok(mut exchange) = listener.accept().await else {
                // The process has most likely run out of descriptors.
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let service = self.clone();
            self.tasks.spawn(async move {
                match exchange.receive_request().await {
                    Ok(request) => service.dispatch(request, exchange).await,
                    Err(error) => exchange.refuse(error).await,
                }
            });
        }
    }

    async fn dispatch(&self, request: AnyRequest, exchange: Exchange) {
        match request {
            AnyRequest::UploadedBytes => self.answer(GetUploadedBytes, exchange).await,
            AnyRequest::Jobs => self.answer(ListJobs, exchange).await,
            AnyRequest::Ping => self.answer(PingStores, exchange).await,
            AnyRequest::TryWrites => self.answer(TryWrites, exchange).await,
            AnyRequest::Exports => self.answer(ListExports, exchange).await,
            AnyRequest::GroupTree(request) => self.answer(request, exchange).await,
            AnyRequest::GroupStatus => self.answer(GetGroupStatus, exchange).await,
            AnyRequest::Reload => self.answer(Reload, exchange).await,
            AnyRequest::Status(request) => self.answer(request, exchange).await,
            AnyRequest::WaitForJob(request) => self.answer(request, exchange).await,
            AnyRequest::CancelJob(request) => self.answer(request, exchange).await,
            AnyRequest::Evict(request) => self.answer(request, exchange).await,
            AnyRequest::Unpin(request) => self.answer(request, exchange).await,
            AnyRequest::Refresh(request) => self.answer(request, exchange).await,
            AnyRequest::Retry(request) => self.answer(request, exchange).await,
            AnyRequest::Discard(request) => self.answer(request, exchange).await,
            AnyRequest::Ledger(request) => self.answer(request, exchange).await,
            AnyRequest::Report(request) => self.answer(request, exchange).await,
            AnyRequest::Watch(request) => self.answer(request, exchange).await,
            AnyRequest::ReleaseExport(request) => self.answer(request, exchange).await,
            AnyRequest::Release(request) => self.answer(request, exchange).await,
            AnyRequest::Uploads(request) => self.answer(request, exchange).await,
            AnyRequest::Sync(request) => self.answer(request, exchange).await,
            AnyRequest::SyncJob(request) => self.answer(request, exchange).await,
            AnyRequest::ReadUpload(_) => {
                exchange.refuse("the mount's owner and root open staged files themselves").await
            }
            AnyRequest::Restart(request) => self.answer(request, exchange).await,
            AnyRequest::InGroup { action, path, job } => match action {
                TreeAction::Evict => self.answer(InGroup::<Evict>::new(path, job), exchange).await,
                TreeAction::Unpin => self.answer(InGroup::<Unpin>::new(path, job), exchange).await,
                TreeAction::Refresh => self.answer(InGroup::<Refresh>::new(path, job), exchange).await,
            },
            // These two have no `Handler`, since they need the connection itself.
            AnyRequest::Submit(request) => self.serve_submit(request, exchange).await,
            AnyRequest::Leave(request) => self.shutdown.add_waiter(request, exchange),
        }
    }

    async fn answer<R: Request>(&self, request: R, exchange: Exchange)
    where
        Self: Handler<R>,
    {
        respond::<R>(exchange, self.handle(request).await).await;
    }

    async fn serve_submit(&self, request: SubmitJob, mut exchange: Exchange) {
        let outcome = submit_job(&self.jobs, request.spec, &mut exchange).await;
        respond::<SubmitJob>(exchange, outcome).await;
    }

    fn trees_at(&self, path: &str) -> Result<Vec<VolumePath>> {
        trees_at(&self.volumes, path)
    }

    fn group(&self) -> Result<&GroupCommands> {
        self.group.as_ref().ok_or(RequestError::NoGroup)
    }
}

impl Handler<GetStatus> for ControlService {
    async fn handle(&self, request: GetStatus) -> Result<Status> {
        let trees = self.trees_at(&request.path)?;
        let tree = match request.scan_millis {
            Some(millis) => Some(self.trees.count(&trees, Duration::from_millis(millis)).await?),
            None => None,
        };
        Ok(Status { tree, ..self.reporter.status(request.path, &trees, IfIdle::Trust).await })
    }
}

impl Handler<GetUploadedBytes> for ControlService {
    async fn handle(&self, _: GetUploadedBytes) -> Result<u64> {
        Ok(status::sum_over_stores(&self.volumes, |store| store.traffic.uploaded_bytes.get()))
    }
}

impl Handler<Restart> for ControlService {
    async fn handle(&self, request: Restart) -> Result<Restarted> {
        if self.shutdown.has_begun() {
            return Err(RequestError::Stopping);
        }
        self.supervised.restart(&request).await?;
        Ok(Restarted {
            version: env!("CARGO_PKG_VERSION").into(),
            daemon_pid: std::process::id(),
            daemon_restarts: self.supervised.restarts,
            config_error: self.reloader.reload_after_restart().await,
        })
    }
}

impl Handler<ListJobs> for ControlService {
    async fn handle(&self, _: ListJobs) -> Result<Vec<JobReport>> {
        Ok(self.jobs.runner().reports())
    }
}

impl Handler<WaitForJob> for ControlService {
    async fn handle(&self, request: WaitForJob) -> Result<JobReport> {
        Ok(self.jobs.runner().wait(request.id, Duration::from_millis(request.millis)).await?)
    }
}

impl Handler<CancelJob> for ControlService {
    async fn handle(&self, request: CancelJob) -> Result<JobReport> {
        Ok(self.jobs.runner().cancel(request.id).await?)
    }
}

impl Handler<Evict> for ControlService {
    async fn handle(&self, request: Evict) -> Result<Evicted> {
        Ok(self.trees.evict(&self.trees_at(&request.path)?, request.job).await?)
    }
}

impl Handler<Unpin> for ControlService {
    async fn handle(&self, request: Unpin) -> Result<u64> {
        Ok(self.trees.unpin(&self.trees_at(&request.path)?).await?)
    }
}

impl Handler<Refresh> for ControlService {
    async fn handle(&self, request: Refresh) -> Result<u64> {
        Ok(self.trees.refresh(&self.trees_at(&request.path)?).await?)
    }
}

impl Handler<InGroup<Evict>> for ControlService {
    async fn handle(&self, request: InGroup<Evict>) -> Result<Vec<Evicted>> {
        let trees = self.trees_at(&request.path)?;
        let group = self.group()?;
        group.end_warm_ups(&trees).await;
        let mut replies = vec![self.trees.evict(&trees, request.job.clone()).await?];
        replies.extend(group.call_peers(&trees, request.job, EvictTree).await?);
        Ok(replies)
    }
}

impl Handler<InGroup<Unpin>> for ControlService {
    async fn handle(&self, request: InGroup<Unpin>) -> Result<Vec<u64>> {
        let trees = self.trees_at(&request.path)?;
        let group = self.group()?;
        let mut replies = vec![self.trees.unpin(&trees).await?];
        let of_peers = group.call_peers(&trees, request.job, UnpinTree).await;
        // A node that has missed the call learns of this when it is back.
        group.end_pins(&trees).await;
        replies.extend(of_peers?);
        Ok(replies)
    }
}

impl Handler<InGroup<Refresh>> for ControlService {
    async fn handle(&self, request: InGroup<Refresh>) -> Result<Vec<u64>> {
        let trees = self.trees_at(&request.path)?;
        let group = self.group()?;
        let mut replies = vec![self.trees.refresh(&trees).await?];
        replies.extend(group.call_peers(&trees, request.job, RefreshTree).await?);
        Ok(replies)
    }
}

impl Handler<ReadLedger> for ControlService {
    async fn handle(&self, request: ReadLedger) -> Result<LedgerPage> {
        let read = |io: &Blocking| self.volumes.node().ledger.page(io, &request.filter, request.ring, request.up_to);
        let (transfers, next) = Pool::Background.run(read).await?;
        Ok(LedgerPage { transfers, next })
    }
}

impl Handler<ReportDatasets> for ControlService {
    async fn handle(&self, request: ReportDatasets) -> Result<Vec<DatasetReport>> {
        let unused_for = Duration::from_secs(request.unused_for_seconds);
        Ok(self.datasets.report(&request.path, unused_for, &self.volumes).await)
    }
}

impl Handler<Watch> for ControlService {
    async fn handle(&self, request: Watch) -> Result<Recording> {
        let watch = || self.vfs.activity.watch(None, request.id, request.sees_every_read, request.extent);
        Pool::Background.run(|io| io.run(watch)).await.ok_or(RequestError::TooManyWatchers)
    }
}

impl Handler<PingStores> for ControlService {
    async fn handle(&self, _: PingStores) -> Result<Vec<Ping>> {
        Ok(join_all(self.volumes.all().iter().map(|volume| ping(&volume.source.store))).await)
    }
}

impl Handler<TryWrites> for ControlService {
    async fn handle(&self, _: TryWrites) -> Result<Vec<TrialReport>> {
        let mut reports = Vec::new();
        for volume in self.volumes.all().iter().filter(|volume| !volume.source.read_only) {
            let (sender, report) = tokio::sync::oneshot::channel();
            let store = volume.source.store.clone();
            // As a task it cleans up even if the command has gone.
            volume.source.tasks.spawn(async move {
                let report = try_writes(&store, || sender.is_closed()).await;
                let _ = sender.send(report);
            });
            reports.extend(report.await);
        }
        Ok(reports)
    }
}

impl Handler<Reload> for ControlService {
    async fn handle(&self, _: Reload) -> Result<Reloaded> {
        Ok(self.reloader.reload().await?)
    }
}

impl Handler<ListExports> for ControlService {
    async fn handle(&self, _: ListExports) -> Result<Vec<Export>> {
        let export = |folder: String| Export { links: self.jobs.links_path(&folder).display().to_string(), folder };
        Ok(self.volumes.node().cache.pins().exports().into_keys().map(export).collect())
    }
}

impl Handler<ReleaseExport> for ControlService {
    async fn handle(&self, request: ReleaseExport) -> Result<()> {
        Ok(Pool::Background.run(|io| self.jobs.end_export(io, &request.folder)).await?)
    }
}

impl Handler<CountInGroup> for ControlService {
    async fn handle(&self, request: CountInGroup) -> Result<BTreeMap<String, TreeReport>> {
        let trees = self.trees_at(&request.path)?;
        let group = self.group()?;
        let time_limit = Duration::from_millis(request.scan_millis);
        let (own, mut reports) =
            tokio::join!(self.trees.count(&trees, time_limit), group.count_on_peers(&trees, time_limit));
        reports.insert(group.group().me().id.to_string(), own?.into());
        Ok(reports)
    }
}

impl Handler<GetGroupStatus> for ControlService {
    async fn handle(&self, _: GetGroupStatus) -> Result<GroupStatus> {
        Ok(self.group()?.status().await)
    }
}

impl Handler<ReleaseNode> for ControlService {
    async fn handle(&self, request: ReleaseNode) -> Result<u64> {
        Ok(self.group()?.group().release(&request.node).await? as u64)
    }
}

impl Handler<ListUploads> for ControlService {
    async fn handle(&self, request: ListUploads) -> Result<Backlog> {
        let trees = self.trees_at(&request.path)?;
        Ok(backlog(status::pending(&trees).await, usize::MAX))
    }
}

impl Handler<SyncUploads> for ControlService {
    async fn handle(&self, request: SyncUploads) -> Result<Backlog> {
        Ok(TreeActions::sync(&self.trees_at(&request.path)?).await)
    }
}

impl Handler<SyncJob> for ControlService {
    async fn handle(&self, request: SyncJob) -> Result<Backlog> {
        let filter = AuthorFilter { user: None, job: Some(request.job) };
        Ok(TreeActions::sync_report(TreeActions::left_after_sync(&self.trees_at(&request.path)?, &filter).await))
    }
}

impl Handler<RetryUploads> for ControlService {
    async fn handle(&self, request: RetryUploads) -> Result<u64> {
        let mut retried = 0;
        for tree in self.trees_at(&request.path)? {
            retried += tree.volume.writer()?.retry(&tree.path.relative, None).await? as u64;
        }
        Ok(retried)
    }
}

impl Handler<DiscardUploads> for ControlService {
    /// A source that refuses does not stop the others.
    async fn handle(&self, request: DiscardUploads) -> Result<u64> {
        let mut outcomes = Vec::new();
        for tree in self.trees_at(&request.path)? {
            outcomes.push(tree.volume.writer()?.discard(&tree.path.relative, None).await);
        }
        self.volumes.kernel().caught_up().await;
        Ok(outcomes.into_iter().sum::<Result<usize, WriteError>>()? as u64)
    }
}
