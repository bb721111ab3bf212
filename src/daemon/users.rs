//! Answers the other users of a mount with `--allow-other`.
//!
//! A request that is not listed in `dispatch` is refused. Every path is judged as the user, and every reply holds only
//! the user's own jobs, changes and records, and the node's totals.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::node::Node;
use super::requests::{ACCEPT_RETRY_DELAY, RequestError, Result, respond, submit_job, trees_at};
use super::status::{self, StatusReporter};
use super::trees::{TreeActions, TreeError};
use super::user_uploads::UserUploads;
use crate::cache::UserPin;
use crate::clock::Timestamp;
use crate::control::protocol::{LedgerPage, Status};
use crate::control::request::{
    AnyRequest, CancelJob, DiscardUploads, GetStatus, GetUploadedBytes, ListJobs, ListUploads, ReadLedger, ReadUpload,
    Refresh, RetryUploads, SubmitJob, SyncJob, SyncUploads, Unpin, WaitForJob, Watch,
};
use crate::control::{Exchange, UserListener};
use crate::jobs::{JobError, JobId, JobMode, JobReport, Jobs, Spec};
use crate::ledger::Filter;
use crate::namespace::NamespaceError;
use crate::paths;
use crate::runtime::{Blocking, Pool, Tasks};
use crate::store::IfIdle;
use crate::user::User;
use crate::vfs::{Recording, Vfs};
use crate::volume::{UserView, VolumePath, Volumes};

const MAX_REQUESTS_PER_USER: usize = 256;
const MAX_REQUESTS: usize = 2048;

/// A request that holds a list on disk or a large reply in memory counts as so many more.
fn extra_weight(request: &AnyRequest) -> u32 {
    match request {
        AnyRequest::Submit(request) if request.spec.has_list => 31,
        AnyRequest::ReadUpload(_) | AnyRequest::Ledger(_) => 15,
        _ => 0,
    }
}

pub struct UserService {
    volumes: Arc<Volumes>,
    vfs: Arc<Vfs>,
    jobs: Arc<Jobs>,
    trees: TreeActions,
    reporter: Arc<StatusReporter>,
    tasks: Tasks,
}

impl UserService {
    pub fn new(node: &Node, reporter: Arc<StatusReporter>) -> Arc<Self> {
        Arc::new(Self {
            volumes: node.volumes.clone(),
            vfs: node.vfs.clone(),
            jobs: node.jobs.clone(),
            trees: TreeActions::new(node.volumes.clone(), &node.jobs),
            reporter,
            tasks: node.tasks.clone(),
        })
    }

    pub async fn serve(self: Arc<Self>, listener: UserListener) {
        let mut allowances = HashMap::<u32, Arc<Semaphore>>::new();
        let of_all = Arc::new(Semaphore::new(MAX_REQUESTS));
        loop {
            let Ok((user, mut exchange)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            // Each request that is under way holds its user's semaphore.
            allowances.retain(|_, allowance| Arc::strong_count(allowance) > 1);
            let allowance = allowances.entry(user.uid).or_insert_with(|| Semaphore::new(MAX_REQUESTS_PER_USER).into());
            let (Ok(permit), Ok(place)) = (allowance.clone().try_acquire_owned(), of_all.clone().try_acquire_owned())
            else {
                // A reply this short never waits.
                exchange.refuse(RequestError::TooManyRequests).await;
                continue;
            };
            let service = self.clone();
            self.tasks.spawn(async move {
                let _place = place;
                let request = match exchange.receive_request().await {
                    Ok(request) => request,
                    Err(error) => return exchange.refuse(error).await,
                };
                match permit.semaphore().try_acquire_many(extra_weight(&request)) {
                    Ok(_extra) => service.dispatch(user, request, exchange).await,
                    Err(_) => exchange.refuse(RequestError::TooManyRequests).await,
                };
            });
        }
    }

    async fn dispatch(&self, user: User, request: AnyRequest, mut exchange: Exchange) {
        let uid = user.uid;
        let view = &UserView::new(Arc::new(user), self.volumes.clone());
        let uploads = UserUploads { volumes: &self.volumes, view };
        match request {
            AnyRequest::Status(request) => respond::<GetStatus>(exchange, self.status(view, request).await).await,
            AnyRequest::UploadedBytes => {
                let bytes = status::sum_over_stores(&self.volumes, |store| store.traffic.uploaded_bytes.get());
                respond::<GetUploadedBytes>(exchange, Ok(bytes)).await;
            }
            AnyRequest::Jobs => respond::<ListJobs>(exchange, Ok(self.jobs_of(uid))).await,
            AnyRequest::Submit(request) => {
                let outcome = self.submit(view, request.spec, &mut exchange).await;
                respond::<SubmitJob>(exchange, outcome).await;
            }
            AnyRequest::WaitForJob(request) => respond::<WaitForJob>(exchange, self.wait(uid, request).await).await,
            AnyRequest::CancelJob(request) => respond::<CancelJob>(exchange, self.cancel(uid, request).await).await,
            AnyRequest::Unpin(request) => respond::<Unpin>(exchange, self.unpin(uid, request).await).await,
            AnyRequest::Refresh(request) => respond::<Refresh>(exchange, self.refresh(view, request).await).await,
            AnyRequest::Ledger(request) => respond::<ReadLedger>(exchange, self.read_ledger(uid, request).await).await,
            AnyRequest::Watch(request) => respond::<Watch>(exchange, self.watch(uid, request).await).await,
            AnyRequest::Uploads(request) => {
                respond::<ListUploads>(exchange, uploads.list(&request.path, usize::MAX).await).await;
            }
            AnyRequest::Sync(request) => {
                respond::<SyncUploads>(exchange, uploads.sync(&request.path, None).await).await
            }
            AnyRequest::SyncJob(request) => {
                respond::<SyncJob>(exchange, uploads.sync(&request.path, Some(request.job)).await).await;
            }
            AnyRequest::Retry(request) => respond::<RetryUploads>(exchange, uploads.retry(&request.path).await).await,
            AnyRequest::Discard(request) => {
                respond::<DiscardUploads>(exchange, uploads.discard(&request.path).await).await;
            }
            AnyRequest::ReadUpload(request) => respond::<ReadUpload>(exchange, uploads.read(request).await).await,
            _ => exchange.refuse(RequestError::OwnerOnly("do this")).await,
        }
    }

    async fn readable_trees(&self, view: &UserView, path: &str) -> Result<Vec<VolumePath>> {
        let path = paths::normalize(path).ok_or(RequestError::OutsideMount)?;
        let trees = view.readable(&path, Timestamp::now()).await?;
        if trees.is_empty() && !path.is_empty() { Err(RequestError::NotFound) } else { Ok(trees) }
    }

    async fn status(&self, view: &UserView, request: GetStatus) -> Result<Status> {
        let uid = view.user().uid;
        let trees = self.readable_trees(view, &request.path).await?;
        let tree = match request.scan_millis {
            Some(millis) => Some(self.trees.count_for(Some(view), &trees, Duration::from_millis(millis)).await?),
            None => None,
        };
        let uploads = UserUploads { volumes: &self.volumes, view };
        let backlog = uploads.list(&request.path, status::UPLOADS_IN_STATUS).await?;
        let mut status = self.reporter.status(request.path, &[], IfIdle::Trust).await;

        let roots = view.readable("", Timestamp::now()).await?;
        status.sources.retain(|source| roots.iter().any(|root| root.volume.source.name == source.name));
        for problem in &mut status.problems {
            problem.text += " (this is about the whole node, so tell the mount's owner)";
        }
        status.running_jobs.retain(|job| job.user == Some(uid));
        status.user_pins.retain(|usage| usage.user == uid);
        let mut native_pins = Vec::new();
        for pin in std::mem::take(&mut status.native_pins) {
            if view.known_part(&pin.path, "").await == pin.path {
                native_pins.push(pin);
            }
        }
        Ok(Status { tree, backlog, native_pins, exports: Vec::new(), warnings: Vec::new(), ..status })
    }

    fn jobs_of(&self, uid: u32) -> Vec<JobReport> {
        self.jobs.runner().reports().into_iter().filter(|job| job.user == Some(uid)).collect()
    }

    /// Another user's job is as good as none.
    fn check_own(&self, uid: u32, id: JobId) -> Result<()> {
        if self.jobs.runner().user_of(id) == Some(uid) { Ok(()) } else { Err(JobError::Unknown(id).into()) }
    }

    async fn submit(&self, view: &UserView, spec: Spec, exchange: &mut Exchange) -> Result<JobReport> {
        let refused = match spec.mode {
            _ if spec.group || spec.own_share => Some("act on the group"),
            JobMode::MetadataOnly if spec.pin => Some("pin listings"),
            JobMode::Snapshot => Some("make a snapshot"),
            JobMode::Export => Some("export"),
            JobMode::NativePin => Some("pin natively"),
            JobMode::Warm
            | JobMode::Check
            | JobMode::DryRun
            | JobMode::MetadataOnly
            | JobMode::Follow
            | JobMode::Verify => None,
        };
        if let Some(action) = refused {
            return Err(RequestError::OwnerOnly(action));
        }
        submit_job(&self.jobs, Spec { user: Some(view.user().clone()), ..spec }, exchange).await
    }

    async fn wait(&self, uid: u32, request: WaitForJob) -> Result<JobReport> {
        self.check_own(uid, request.id)?;
        Ok(self.jobs.runner().wait(request.id, Duration::from_millis(request.millis)).await?)
    }

    async fn cancel(&self, uid: u32, request: CancelJob) -> Result<JobReport> {
        self.check_own(uid, request.id)?;
        Ok(self.jobs.runner().cancel(request.id).await?)
    }

    /// A user may end their pin of a tree that has gone, or that they may no longer read.
    async fn unpin(&self, uid: u32, request: Unpin) -> Result<u64> {
        let cache = &self.volumes.node().cache;
        let addresses: Vec<_> =
            trees_at(&self.volumes, &request.path)?.iter().map(|tree| tree.path.address()).collect();
        let is_named = |pin: &UserPin| pin.uid == uid && addresses.iter().any(|tree| paths::is_within(&pin.tree, tree));
        let removed = Pool::Background.run(|io| cache.unpin_for_users(io, is_named)).await?;
        let is_above = |pin: &UserPin| pin.uid == uid && addresses.iter().any(|tree| paths::is_within(tree, &pin.tree));
        if cache.pins().of_users().iter().any(is_above) {
            return Err(TreeError::PinnedAbove.into());
        }
        Ok(removed as u64)
    }

    /// What the owner has frozen, by a pin or at a repository's commit, stays as it is.
    async fn refresh(&self, view: &UserView, request: Refresh) -> Result<u64> {
        let pins = self.volumes.node().cache.pins();
        let mut listed = 0;
        for tree in trees_at(&self.volumes, &request.path)? {
            // A name that is absent here may have appeared in the store, so only a refusal counts.
            match view.exists(&tree, Timestamp::now()).await {
                Err(NamespaceError::PermissionDenied) if request.path.is_empty() => continue,
                judged => judged?,
            };
            let address = tree.path.address();
            if tree.path.source.store.repository().is_some() {
                return Err(RequestError::OwnerOnly("move a repository to another commit"));
            }
            if pins.freezes(&address) || pins.any_below(&address) {
                return Err(RequestError::OwnerOnly("refresh a tree in which they have pinned something"));
            }
            let may_list = |path| {
                let folder = VolumePath { volume: tree.volume.clone(), path };
                async move { view.exists(&folder, Timestamp::now()).await.unwrap_or(false) }
            };
            listed += tree.volume.namespace.refresh_where(&tree.path, may_list).await?;
        }
        self.volumes.kernel().caught_up().await;
        Ok(listed)
    }

    async fn read_ledger(&self, uid: u32, request: ReadLedger) -> Result<LedgerPage> {
        let filter = Filter { user: Some(uid), ..request.filter };
        let read = |io: &Blocking| self.volumes.node().ledger.page(io, &filter, request.ring, request.up_to);
        let (transfers, next) = Pool::Background.run(read).await?;
        Ok(LedgerPage { transfers, next })
    }

    async fn watch(&self, uid: u32, request: Watch) -> Result<Recording> {
        let watch = || self.vfs.activity.watch(Some(uid), request.id, request.sees_every_read, request.extent);
        Pool::Background.run(|io| io.run(watch)).await.ok_or(RequestError::TooManyWatchers)
    }
}
