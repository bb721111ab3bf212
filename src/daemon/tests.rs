//! Starting and stopping a node's parts in this process.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use futures_util::FutureExt;

use super::node::{Node, NodeStart};
use crate::cache::{Admission, BLOCK_BYTES};
use crate::config::{self, Role, Settings, SourceSettings};
use crate::counter::Counter;
use crate::fuse::{Connection, MountRequest, MountSettings, ReadySession, table};
use crate::handover::Handover;
use crate::handover::records::FolderHandleRecord;
use crate::jobs::JobSpec;
use crate::jobs::spec::{FileSet, WarmSpec};
use crate::namespace::{InodeId, KernelInvalidation, Source};
use crate::read::{FetchOptions, OpenPurpose, Priority};
use crate::runtime::on_own_thread;
use crate::store::{
    ByteStream, Checksum, Credentials, Get, Head, Limits, Object, ObjectVersion, Page, PageToken, ReadBackend, Store,
    StoreError,
};
use crate::vfs::Caller;
use crate::volume::{Volume, VolumeError};

const CONFIG: &str = "mountpoint = 'mnt'\ncache-dir = 'cache'\ncache-size = '64MiB'\n\
    [[sources]]\nname = 'staying'\nurl = 'file://ROOT/staying'\n\
    [[sources]]\nname = 'leaving'\nurl = 'file://ROOT/leaving'\n";

/// Unmounts even if the test fails.
struct Mounted(PathBuf);

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = table::unmount(&self.0, true);
    }
}

impl Mounted {
    /// Programs run in other processes, because one that waits for its own mount cannot be killed.
    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["-s", "KILL", "60", "sh", "-c", &format!("cd \"$0\" && {script}")]).arg(&self.0);
        command
    }

    fn output_of(&self, script: &str) -> String {
        String::from_utf8(self.shell(script).output().unwrap().stdout).unwrap()
    }
}

fn folders() -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("mnt")).unwrap();
    for name in ["staying", "leaving"] {
        fs::create_dir(root.path().join(name)).unwrap();
        fs::write(root.path().join(name).join("file"), name).unwrap();
    }
    root
}

fn settings(root: &Path) -> Settings {
    let file = root.join("tierfs.toml");
    fs::write(&file, CONFIG.replace("ROOT", root.to_str().unwrap())).unwrap();
    config::read_file(&file).unwrap().settings(Role::Mount).unwrap()
}

async fn connect(SourceSettings { name, store, read_only, access, .. }: SourceSettings) -> Arc<Source> {
    let store = Store::connect(store, Limits::new(None, None, 32 << 20)).await.unwrap();
    Source::new(name, store, read_only, access, None)
}

/// Mounts with no supervisor.
async fn serve(
    mount: MountSettings,
    node: &Node,
    invalidations: Receiver<KernelInvalidation>,
) -> tokio::sync::oneshot::Receiver<std::io::Result<()>> {
    let connection = Connection::mount(&MountRequest::new(&mount)).unwrap();
    let session =
        ReadySession::new(mount, connection, Default::default(), node.vfs.clone(), Arc::default(), None).await;
    session.unwrap().run(invalidations).0
}

#[test]
fn a_volume_leaves_a_kernel_mount_and_comes_back_while_another_serves() {
    let root = folders();
    let root = root.path();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut first_settings = settings(root);
    let mount = first_settings.mount.take().unwrap();
    let (node, invalidations) = runtime.block_on(Node::open(first_settings, NodeStart::default())).unwrap();
    let mounted = Mounted(mount.mountpoint.clone());
    let unmounted = runtime.block_on(serve(mount, &node, invalidations));
    let stop = || runtime.block_on(node.volumes.stop("leaving"));

    let mut holder = mounted.shell("exec 3<leaving/file && echo && read _");
    let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(holder.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    assert!(matches!(stop(), Err(VolumeError::InUse(_))));
    assert_eq!(mounted.output_of("cat leaving/file"), "leaving");
    // This closes its input, and so ends it.
    holder.wait().unwrap();

    assert_eq!(mounted.output_of("printf saved > leaving/new && ls"), "leaving\nstaying\n");
    let source = Arc::downgrade(&node.volumes.paths("leaving")[0].volume.source);
    stop().unwrap();
    runtime.block_on(node.volumes.kernel().caught_up());
    assert_eq!(source.strong_count(), 0, "something of the volume is left");
    assert_eq!(mounted.output_of("ls; cat leaving/file staying/file"), "staying\nstaying");

    let source = runtime.block_on(connect(settings(root).sources.pop().unwrap()));
    runtime.block_on(async { on_own_thread(|io| node.volumes.start(io, source)) }).unwrap();
    runtime.block_on(node.volumes.kernel().caught_up());
    assert_eq!(mounted.output_of("cat leaving/file leaving/new"), "leavingsaved");
    let left = runtime.block_on(super::TreeActions::sync(&node.volumes.paths("")));
    assert_eq!(left.pending_uploads, 0);
    assert_eq!(fs::read(root.join("leaving/new")).unwrap(), b"saved");

    drop(mounted);
    runtime.block_on(unmounted).unwrap().unwrap();
    runtime.block_on(node.close(true));
}

#[test]
fn closing_a_node_leaves_a_running_warm_up_unfinished_for_the_next_mount() {
    let root = folders();
    fs::write(root.path().join("staying/large"), vec![1; 8 << 20]).unwrap();
    let settings = settings(root.path());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let (node, _) = Node::open(settings, NodeStart::default()).await.unwrap();
        let files = FileSet::trees(vec!["staying/large".into()]);
        let slow = JobSpec::Warm(WarmSpec { files, bytes_per_second: Some(1000), ..WarmSpec::default() });
        let runner = node.jobs.runner();
        let id = on_own_thread(|io| runner.submit(io, slow, None)).unwrap().id;
        node.close(true).await;
        let report = runner.wait(id, Duration::from_secs(1)).await.unwrap();
        assert!(!report.state.has_ended(), "{}", report.state);
    });
}

/// An empty bucket, with only the methods that every backend must have. It never answers a GET.
struct OnlyReads;

#[async_trait::async_trait]
impl ReadBackend for OnlyReads {
    async fn list(&self, _: &str, _: Option<&PageToken>, _: Option<usize>) -> Result<Page, StoreError> {
        Ok(Page { items: Vec::new(), next: None })
    }

    async fn head(&self, _: &str) -> Result<Head, StoreError> {
        Err(StoreError::NotFound)
    }

    async fn get(&self, _: Get<'_>) -> Result<(ByteStream, Option<Checksum>), StoreError> {
        std::future::pending().await
    }
}

fn source_that_only_reads(SourceSettings { name, access, .. }: SourceSettings) -> Arc<Source> {
    let limits = Limits::new(None, None, 32 << 20);
    let store =
        Store::new(Box::new(OnlyReads), "test://".into(), "test", String::new(), Duration::from_secs(5), limits);
    Source::new(name, store, false, access, None)
}

#[test]
fn closing_a_file_ends_its_fetches_although_readers_hold_every_permit() {
    let root = folders();
    let mut settings = settings(root.path());
    let source = source_that_only_reads(settings.sources.pop().unwrap());
    let object = |key: &str| Object {
        store: source.store.clone(),
        key: key.into(),
        version: ObjectVersion::new("etag", 2000 * BLOCK_BYTES),
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let (node, _) = Node::open(settings, NodeStart::default()).await.unwrap();
        on_own_thread(|io| node.volumes.start(io, source.clone())).unwrap();
        let volume = node.volumes.of(&source).unwrap();
        let busy = volume.reader.cached_object(object("busy")).await;
        let open = volume.reader.open(object("closed"), OpenPurpose::Other).await;

        let demand = FetchOptions::new(Priority::Demand, Admission::Demand);
        let read = |block| Box::pin(busy.fill(block..block + 1, &demand, |_| true));
        let mut reads: Vec<_> = (0..busy.blocks()).map(read).collect();
        assert!(reads.iter_mut().all(|read| read.now_or_never().is_none()));

        let file = open.file.clone();
        let read_ahead = FetchOptions::new(Priority::ReadAhead, Admission::Demand);
        let mut fetch = Box::pin(file.fill(0..1, &read_ahead, |_| true));
        assert!(fetch.as_mut().now_or_never().is_none());
        drop(open);
        tokio::time::timeout(Duration::from_secs(60), fetch).await.unwrap().unwrap();
        assert_eq!(file.entry.missing_blocks(), file.blocks());

        drop(reads);
        node.close(true).await;
    });
}

#[test]
fn a_backend_that_cannot_write_is_read_only_without_being_configured_so() {
    let root = folders();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut settings = settings(root.path());
    let mount = settings.mount.take().unwrap();
    let source = source_that_only_reads(settings.sources.pop().unwrap());
    let (node, invalidations) = runtime.block_on(Node::open(settings, NodeStart::default())).unwrap();
    runtime.block_on(async { on_own_thread(|io| node.volumes.start(io, source)) }).unwrap();
    let mounted = Mounted(mount.mountpoint.clone());
    let unmounted = runtime.block_on(serve(mount, &node, invalidations));

    assert_eq!(mounted.output_of("touch staying/new 2>&1"), "");
    assert!(mounted.output_of("LC_ALL=C touch leaving/new 2>&1").ends_with("Read-only file system\n"));

    drop(mounted);
    runtime.block_on(unmounted).unwrap().unwrap();
    runtime.block_on(node.close(true));
}

/// A server on loopback that is an empty bucket and a Hub with one empty repository, or else denies everything.
#[derive(Default)]
struct Remote {
    requests: Counter,
    denies: AtomicBool,
    /// The id of the branch's commit is this number.
    commit: Counter,
}

impl Remote {
    /// Returns its URL too.
    fn start() -> (Arc<Self>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let remote = Arc::new(Self::default());
        let serving = remote.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming() {
                let _ = serving.answer(connection.unwrap());
            }
        });
        (remote, url)
    }

    fn commit_id(&self) -> String {
        format!("{:040}", self.commit.get())
    }

    fn answer(&self, mut connection: TcpStream) -> std::io::Result<()> {
        self.requests.add(1);
        let request: String =
            BufReader::new(&connection).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let (status, body) = match request {
            _ if self.denies.load(SeqCst) => (403, String::new()),
            _ if request.contains("/revision/") => (200, format!(r#"{{"sha":"{}","gated":false}}"#, self.commit_id())),
            _ if request.contains("/tree/") => (200, "[]".into()),
            _ => (200, "<Result><IsTruncated>false</IsTruncated></Result>".into()),
        };
        write!(connection, "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
    }
}

fn node_start(takes_over: bool) -> NodeStart {
    let state = Handover::new_file().unwrap();
    if takes_over {
        Handover::open(state.try_clone().unwrap()).unwrap();
    }
    NodeStart { handover: Handover::open(state).unwrap(), ..NodeStart::default() }
}

#[test]
fn the_next_daemon_is_told_that_a_folder_has_been_closed_although_a_read_still_holds_it() {
    let root = folders();
    let mut settings = settings(root.path());
    settings.sources.truncate(1);
    settings.sources[0].name.clear();
    let state = Handover::new_file().unwrap();
    let start = NodeStart { handover: Handover::open(state.try_clone().unwrap()).unwrap(), ..NodeStart::default() };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (node, _) = Node::open(settings, start).await.unwrap();
        let folders = &node.vfs.folders;
        let [closed, open] = [(); 2].map(|()| folders.open(InodeId::ROOT, Caller::default()).unwrap());
        let mut read = Box::pin(folders.read(closed, 0, 1, false, Caller::default()));
        assert!(read.as_mut().now_or_never().is_none());
        folders.release(closed);

        let records = Handover::open(state).unwrap().inherit::<FolderHandleRecord>();
        let is_released = BTreeMap::from_iter(records.iter().map(|(kept, record)| (kept.id, record.counter() > 0)));
        assert_eq!(is_released, [(closed.0, true), (open.0, false)].into());
        drop(read);
        node.close(true).await;
    });
}

/// Opens a node with one source, has `work` use that, and closes it.
fn with_source<T>(
    root: &Path,
    url: &str,
    endpoint: &str,
    takes_over: bool,
    work: impl AsyncFnOnce(&Volume) -> T,
) -> anyhow::Result<T> {
    let mut settings = settings(root);
    settings.sources.truncate(1);
    let store = &mut settings.sources[0].store;
    store.location = url.parse().unwrap();
    store.endpoint = Some(endpoint.to_owned());
    let keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "GOOGLE_BEARER_TOKEN"];
    store.credentials = Credentials::from_variables(keys.map(|name| (name.into(), "dummy".into())).into(), false);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let (node, invalidations) = Node::open(settings, node_start(takes_over)).await?;
        drop(invalidations);
        let outcome = work(&node.volumes.all()[0]).await;
        node.close(true).await;
        Ok(outcome)
    })
}

#[test]
fn a_take_over_sends_no_request_and_so_cannot_be_refused() {
    for url in ["s3://data", "gs://data", "hf://lab/model"] {
        let root = folders();
        let (remote, endpoint) = Remote::start();
        let open = |takes_over| with_source(root.path(), url, &endpoint, takes_over, async |_| ());
        // With no record, it connects as any mount does.
        open(true).unwrap();
        let requests = remote.requests.get();
        assert!(requests > 0, "{url}");

        remote.denies.store(true, SeqCst);
        open(true).unwrap();
        assert_eq!(remote.requests.get(), requests, "{url}");
        assert!(open(false).is_err(), "{url}");

        remote.denies.store(false, SeqCst);
        let ping = async |volume: &Volume| volume.source.store.ping().await;
        with_source(root.path(), url, &endpoint, true, ping).unwrap().unwrap();
    }
}

#[test]
fn a_take_over_keeps_the_commit_that_was_shown() {
    let root = folders();
    let (remote, endpoint) = Remote::start();
    let shown = async |volume: &Volume| volume.source.store.repository().unwrap().commit().id;
    let commit_after = |takes_over| with_source(root.path(), "hf://lab/model", &endpoint, takes_over, shown).unwrap();
    let refresh = async |volume: &Volume| {
        remote.commit.add(1);
        let newer = volume.namespace.newer_commit().await.unwrap().unwrap();
        volume.namespace.move_to(newer).await
    };
    with_source(root.path(), "hf://lab/model", &endpoint, false, refresh).unwrap().unwrap();
    let refreshed = remote.commit_id();
    remote.commit.add(1);
    assert_eq!(commit_after(true), refreshed);

    fs::remove_dir_all(root.path().join("cache/sources")).unwrap();
    assert_eq!(commit_after(true), refreshed);

    fail::cfg("moving-commit", "return").unwrap();
    with_source(root.path(), "hf://lab/model", &endpoint, true, refresh).unwrap().unwrap_err();
    fail::remove("moving-commit");
    let half_moved = remote.commit_id();
    remote.commit.add(1);
    assert_eq!(commit_after(true), half_moved);
    assert_eq!(commit_after(false), remote.commit_id());
}

#[test]
fn a_take_over_does_not_warm_again() {
    let root = folders();
    let jobs_after = |takes_over| {
        let settings = Settings { warm: vec!["staying".into()], ..settings(root.path()) };
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let (node, _) = Node::open(settings, node_start(takes_over)).await.unwrap();
            let runner = node.jobs.runner();
            let report = runner.wait(node.first_warm_up.unwrap(), Duration::from_secs(60)).await.unwrap();
            assert!(report.state.has_ended());
            node.close(true).await;
            runner.reports().len()
        })
    };
    assert_eq!([false, true, false].map(jobs_after), [1, 1, 2]);
}
