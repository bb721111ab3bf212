//! The requests of the control protocol, each tied to the type of its reply. Paths are from the mount point.
//!
//! To add one, define its struct, give it a line in `requests!`, and implement `Handler` for it in the daemon.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::protocol::{Backlog, Export, GroupStatus, LedgerPage, Ping, Reloaded, Restarted, Status};
use crate::cache::Evicted;
use crate::datasets::DatasetReport;
use crate::group::wire::{TreeAction, TreeReport};
use crate::jobs::{JobId, JobReport, Spec};
use crate::ledger::Filter;
use crate::store::TrialReport;
use crate::vfs::{Extent, Recording};

/// A command sends one request on a connection. The daemon owes it either a `Reply` or the reason why it refuses.
pub trait Request: Into<AnyRequest> {
    type Reply: Serialize + DeserializeOwned;
}

/// Defines `AnyRequest`, and implements `Request` for each struct. A variant's name is the request's name in JSON.
macro_rules! requests {
    (
        without_fields { $($unit_variant:ident($unit:ident) -> $unit_reply:ty;)* }
        with_fields { $($variant:ident($request:ident) -> $reply:ty;)* }
    ) => {
        /// A request as it travels.
        #[derive(Debug, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum AnyRequest {
            $($unit_variant,)*
            $($variant($request),)*
            /// The type of its reply depends on its action; see `InGroup`.
            InGroup { action: TreeAction, path: String, job: Option<String> },
        }

        $(
            impl Request for $unit {
                type Reply = $unit_reply;
            }

            impl From<$unit> for AnyRequest {
                fn from(_: $unit) -> Self {
                    Self::$unit_variant
                }
            }
        )*

        $(
            impl Request for $request {
                type Reply = $reply;
            }

            impl From<$request> for AnyRequest {
                fn from(request: $request) -> Self {
                    Self::$variant(request)
                }
            }
        )*
    };
}

requests! {
    without_fields {
        UploadedBytes(GetUploadedBytes) -> u64;
        Jobs(ListJobs) -> Vec<JobReport>;
        Ping(PingStores) -> Vec<Ping>;
        TryWrites(TryWrites) -> Vec<TrialReport>;
        Reload(Reload) -> Reloaded;
        Exports(ListExports) -> Vec<Export>;
        GroupStatus(GetGroupStatus) -> GroupStatus;
    }
    with_fields {
        Status(GetStatus) -> Status;
        GroupTree(CountInGroup) -> BTreeMap<String, TreeReport>;
        Submit(SubmitJob) -> JobReport;
        WaitForJob(WaitForJob) -> JobReport;
        CancelJob(CancelJob) -> JobReport;
        Evict(Evict) -> Evicted;
        Unpin(Unpin) -> u64;
        Refresh(Refresh) -> u64;
        Retry(RetryUploads) -> u64;
        Discard(DiscardUploads) -> u64;
        Ledger(ReadLedger) -> LedgerPage;
        Report(ReportDatasets) -> Vec<DatasetReport>;
        Watch(Watch) -> Recording;
        ReleaseExport(ReleaseExport) -> ();
        Release(ReleaseNode) -> u64;
        Uploads(ListUploads) -> Backlog;
        Sync(SyncUploads) -> Backlog;
        SyncJob(SyncJob) -> Backlog;
        ReadUpload(ReadUpload) -> String;
        Leave(Leave) -> Backlog;
        Restart(Restart) -> Restarted;
    }
}

impl AnyRequest {
    /// Whether it does no harm to carry it out twice. A job would run twice, and a second discard would find the
    /// changes that the first has brought back into view.
    pub fn is_repeatable(&self) -> bool {
        !matches!(self, Self::Submit(_) | Self::Discard(_))
    }
}

/// Asks how many bytes the daemon has sent to the stores. The count falls only when a source is removed.
pub struct GetUploadedBytes;

pub struct ListJobs;

/// Has the daemon time a few requests to each source's store.
pub struct PingStores;

/// Has the daemon try each kind of write on the store of each source that is not read-only.
pub struct TryWrites;

/// Has the daemon read its config file again, and apply it.
pub struct Reload;

pub struct ListExports;

pub struct GetGroupStatus;

#[derive(Debug, Serialize, Deserialize)]
pub struct GetStatus {
    pub path: String,
    /// How long the tree may be counted for. With `None` it is not counted.
    pub scan_millis: Option<u64>,
}

/// The reply is by node id, and leaves out the nodes that have not answered.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountInGroup {
    pub path: String,
    pub scan_millis: u64,
}

/// Starts a background job. If the spec has a list, the list follows the request on the connection.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SubmitJob {
    pub spec: Spec,
}

/// The reply comes when the job ends, or after `millis` if that is sooner.
#[derive(Debug, Serialize, Deserialize)]
pub struct WaitForJob {
    pub id: JobId,
    pub millis: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CancelJob {
    pub id: JobId,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Evict {
    pub path: String,
    /// The training job that the ledger names.
    pub job: Option<String>,
}

/// The reply counts the pins that were removed.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Unpin {
    pub path: String,
}

/// The reply counts the folders that were listed again.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Refresh {
    pub path: String,
}

/// The reply counts the changes that will be sent again.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RetryUploads {
    pub path: String,
}

/// The reply counts the changes that were dropped.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DiscardUploads {
    pub path: String,
}

/// Reads one ring of the ledger, newest first, from the record with the number `up_to`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadLedger {
    pub filter: Filter,
    pub ring: u8,
    pub up_to: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReportDatasets {
    pub path: String,
    pub unused_for_seconds: u64,
}

/// Starts the recording with this id or keeps it going, and takes as much of it as `extent` says.
#[derive(Debug, Serialize, Deserialize)]
pub struct Watch {
    pub id: u64,
    pub sees_every_read: bool,
    pub extent: Extent,
}

/// Unpins an export's tree. Its links are the command's to remove.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ReleaseExport {
    pub folder: String,
}

/// Has the group give up on a member. The reply counts the members that were released.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ReleaseNode {
    /// Its address or its id.
    pub node: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ListUploads {
    pub path: String,
}

/// Sends what is pending. The reply is what could not be sent.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SyncUploads {
    pub path: String,
}

/// The same for the changes of one training job.
#[derive(Debug, Serialize, Deserialize)]
pub struct SyncJob {
    pub path: String,
    pub job: String,
}

/// For a user who cannot open a staged file. The reply is a piece of it in base64, and is empty at its end.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadUpload {
    pub path: String,
    pub staged_file: String,
    pub offset: u64,
}

/// The reply is what is still pending, and comes just before the daemon exits.
#[derive(Debug, Serialize, Deserialize)]
pub struct Leave {
    /// If it is set, the daemon unmounts and exits without draining. Otherwise the command must unmount.
    pub now: bool,
}

/// A daemon that hands the mount over does not reply. The request then goes to the next one, which does.
#[derive(Debug, Serialize, Deserialize)]
pub struct Restart {
    /// The mount's `daemon_restarts` before the request was first sent.
    pub earlier_restarts: u64,
}

/// A request about a tree that a whole cache group can carry out too.
pub trait TreeRequest: Request {
    const ACTION: TreeAction;

    fn new(path: String, job: Option<String>) -> Self;
}

impl TreeRequest for Evict {
    const ACTION: TreeAction = TreeAction::Evict;

    fn new(path: String, job: Option<String>) -> Self {
        Self { path, job }
    }
}

impl TreeRequest for Unpin {
    const ACTION: TreeAction = TreeAction::Unpin;

    fn new(path: String, _job: Option<String>) -> Self {
        Self { path }
    }
}

impl TreeRequest for Refresh {
    const ACTION: TreeAction = TreeAction::Refresh;

    fn new(path: String, _job: Option<String>) -> Self {
        Self { path }
    }
}

/// Has every node of the cache group carry out an `R`. The reply is the list of their replies.
pub struct InGroup<R> {
    pub path: String,
    pub job: Option<String>,
    request: PhantomData<R>,
}

impl<R: TreeRequest> InGroup<R> {
    pub fn new(path: String, job: Option<String>) -> Self {
        Self { path, job, request: PhantomData }
    }
}

impl<R: TreeRequest> Request for InGroup<R> {
    type Reply = Vec<R::Reply>;
}

impl<R: TreeRequest> From<InGroup<R>> for AnyRequest {
    fn from(request: InGroup<R>) -> Self {
        Self::InGroup { action: R::ACTION, path: request.path, job: request.job }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::message::{decode, encode};

    /// Checks the line that is sent for a request, and that the daemon reads the same request back from it.
    #[track_caller]
    fn assert_sent_as(request: impl Request, body: &str) {
        let line = format!("{{\"version\":1,\"body\":{body}}}\n");
        let text_of = |request: AnyRequest| String::from_utf8(encode(request).unwrap()).unwrap();
        assert_eq!(text_of(request.into()), line);
        assert_eq!(text_of(decode(line.as_bytes()).unwrap()), line);
    }

    #[test]
    fn requests_have_the_bytes_of_version_1() {
        let path = || "a/b".to_owned();
        assert_sent_as(GetUploadedBytes, r#""uploaded_bytes""#);
        assert_sent_as(ListJobs, r#""jobs""#);
        assert_sent_as(PingStores, r#""ping""#);
        assert_sent_as(ListExports, r#""exports""#);
        assert_sent_as(GetGroupStatus, r#""group_status""#);
        assert_sent_as(
            GetStatus { path: path(), scan_millis: None },
            r#"{"status":{"path":"a/b","scan_millis":null}}"#,
        );
        assert_sent_as(WaitForJob { id: JobId(4), millis: 5 }, r#"{"wait_for_job":{"id":4,"millis":5}}"#);
        assert_sent_as(CancelJob { id: JobId(4) }, r#"{"cancel_job":4}"#);
        assert_sent_as(Evict { path: path(), job: None }, r#"{"evict":{"path":"a/b","job":null}}"#);
        assert_sent_as(Unpin { path: path() }, r#"{"unpin":"a/b"}"#);
        assert_sent_as(Refresh { path: path() }, r#"{"refresh":"a/b"}"#);
        assert_sent_as(RetryUploads { path: path() }, r#"{"retry":"a/b"}"#);
        assert_sent_as(DiscardUploads { path: path() }, r#"{"discard":"a/b"}"#);
        assert_sent_as(ReleaseExport { folder: "/out".into() }, r#"{"release_export":"/out"}"#);
        assert_sent_as(ReleaseNode { node: "n:1".into() }, r#"{"release":"n:1"}"#);
        assert_sent_as(ListUploads { path: path() }, r#"{"uploads":"a/b"}"#);
        assert_sent_as(SyncUploads { path: path() }, r#"{"sync":"a/b"}"#);
        assert_sent_as(Leave { now: true }, r#"{"leave":{"now":true}}"#);
        assert_sent_as(
            ReportDatasets { path: path(), unused_for_seconds: 9 },
            r#"{"report":{"path":"a/b","unused_for_seconds":9}}"#,
        );
        assert_sent_as(
            Watch { id: 1, sees_every_read: false, extent: Extent::AllAndStop },
            r#"{"watch":{"id":1,"sees_every_read":false,"extent":"all_and_stop"}}"#,
        );
        assert_sent_as(
            ReadLedger { filter: Filter::default(), ring: 2, up_to: 7 },
            concat!(
                r#"{"ledger":{"filter":{"path":"","kinds":[],"job":null,"since":null,"only_troubled":false},"#,
                r#""ring":2,"up_to":7}}"#,
            ),
        );
        assert_sent_as(
            InGroup::<Evict>::new(path(), None),
            r#"{"in_group":{"action":"evict","path":"a/b","job":null}}"#,
        );
        assert_sent_as(
            InGroup::<Unpin>::new(path(), Some("j".into())),
            r#"{"in_group":{"action":"unpin","path":"a/b","job":"j"}}"#,
        );
        assert_sent_as(
            InGroup::<Refresh>::new(path(), None),
            r#"{"in_group":{"action":"refresh","path":"a/b","job":null}}"#,
        );
    }

    #[test]
    fn a_job_is_submitted_with_the_bytes_of_version_1() {
        let body = concat!(
            r#"{"submit":{"mode":"dry-run","paths":["a"],"has_list":true,"spellings":[["/mnt",""]],"include":["*.a"],"#,
            r#""exclude":[],"pin":false,"pin_expires":null,"bytes_per_second":9,"group":false,"#,
            r#""list_is_snapshot":false,"repair":false,"compares_with_store":false,"export_folder":null,"job":"j"}}"#,
        );
        let Ok(AnyRequest::Submit(request)) = serde_json::from_str(body) else { panic!("it is not a submission") };
        assert_sent_as(request, body);
    }
}
