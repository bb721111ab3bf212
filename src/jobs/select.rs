//! Turns a background job's paths, list and globs into a stream of files, in bounded memory.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::stream::{BoxStream, FuturesOrdered};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::error::{FileError, JobFailure};
use super::list::{ListLine, ListReader, path_in_mount, readings};
use super::report::Problem;
use super::spec::{FileSet, ListKind, Spelling};
use crate::cache::{BlockIndex, CacheKey, EntryHandle};
use crate::clock::Timestamp;
use crate::globs::Globs;
use crate::namespace::{DirEntry, Kind, Namespace, Source, SourcePath, Walk};
use crate::paths;
use crate::read::CachedObject;
use crate::runtime::{Panicked, Pool, Task, spawn_owned};
use crate::snapshot::{SnapshotItem, SnapshotReader, walk_order};
use crate::store::Object;
use crate::volume::{UserView, Volume, VolumePath, Volumes};

const PARALLEL_LOOKUPS: usize = 64;
const QUEUED_ITEMS: usize = 1024;
/// Going to a pool costs more than reading a line does, so this many lines or items are read at a time.
const ITEMS_PER_READ: usize = 512;

pub enum Selected {
    /// A path or line that exists. Its files follow.
    Root(SourcePath),
    Folder(SourcePath),
    File(SelectedFile),
    Problem(Problem),
}

/// A file or symbolic link whose bytes are in the store.
#[derive(Clone)]
pub struct SelectedFile {
    pub volume: Arc<Volume>,
    pub path: SourcePath,
    pub object: Object,
    /// The line of the list that named it, or a folder above it.
    pub line: Option<u64>,
    pub modified: Timestamp,
    /// What the background job's snapshot says.
    pub expected_hash: Option<blake3::Hash>,
}

impl SelectedFile {
    pub fn size(&self) -> u64 {
        self.object.version.size
    }

    pub fn cache_key(&self) -> CacheKey {
        CacheKey::of(&self.object)
    }

    pub async fn cached(&self) -> Arc<CachedObject> {
        self.volume.reader.cached_object(self.object.clone()).await
    }

    /// Whether its volume has shown the right to read this entry, which must be its own.
    pub fn may_read(&self, entry: &EntryHandle) -> bool {
        self.size() == 0 || entry.may_be_read_by(self.object.store.principal())
    }

    /// A link's key has a suffix that its name does not.
    pub fn is_link(&self) -> bool {
        self.object.key != self.path.relative
    }

    /// The version id that the snapshot has for it, if its source is the mount of one.
    pub async fn recorded_version_id(&self) -> Option<String> {
        let snapshot = self.path.source.snapshot.as_ref()?;
        let block =
            Pool::Cache.run(|io| snapshot.block(io, &self.object.key, &self.object.version, BlockIndex(0))).await;
        block.ok().flatten()?.version_id
    }

    /// Its key, from a folder of the mount. A file that is that path itself keeps its name.
    pub fn key_from(&self, folder: &str) -> String {
        let key = [paths::as_folder(&self.path.source.name).as_str(), &self.object.key].concat();
        key.strip_prefix(&paths::as_folder(folder)).unwrap_or(paths::split(&key).1).to_owned()
    }

    pub fn problem(&self, error: FileError) -> Problem {
        Problem::new(self.path.in_mount(), self.line, error)
    }
}

#[derive(Clone, Copy, Default)]
pub struct SelectorOptions {
    /// Looks up the folders above each path too. A pin keeps them in view only if they are on record.
    pub resolves_ancestors: bool,
    /// Puts attributes on record, so that opening the files later takes no request.
    pub loads_attributes: bool,
    /// A file with changes that are not in the store is a problem, where it would otherwise be left out.
    pub reports_local_changes: bool,
    /// With a snapshot as the list, a file that the snapshot lacks is a problem.
    pub reports_extra_files: bool,
}

/// Goes through a `FileSet` as often as its background job needs.
#[derive(Clone)]
pub struct FileSelector {
    volumes: Arc<Volumes>,
    files: FileSet,
    list_path: PathBuf,
    options: SelectorOptions,
    view: Option<Arc<UserView>>,
}

impl FileSelector {
    pub fn new(volumes: Arc<Volumes>, files: FileSet, list_path: PathBuf, options: SelectorOptions) -> Self {
        let view = files.user.clone().map(|user| Arc::new(UserView::new(user, volumes.clone())));
        Self { volumes, files, list_path, options, view }
    }

    /// Whether a pass has left out something that the user may not read.
    pub fn has_withheld(&self) -> bool {
        self.view.as_ref().is_some_and(|view| view.has_withheld())
    }

    pub fn files(&self) -> &FileSet {
        &self.files
    }

    /// Whether a pass can meet an object twice. The walk of one tree cannot.
    pub fn may_repeat(&self) -> bool {
        let trees = self.files.paths.iter().flat_map(|path| self.volumes.paths(path));
        self.files.list == Some(ListKind::Paths) || trees.count() > 1
    }

    /// Starts a pass. Listings that were valid at `asked` will do, so a second pass with the same time costs no
    /// requests.
    pub async fn select(&self, asked: Timestamp) -> Result<FileStream, JobFailure> {
        let mut list = None;
        if self.files.list.is_some() {
            let opened = Pool::Background.run(|io| io.run(|| File::open(&self.list_path))).await;
            list = Some(BufReader::new(opened.map_err(JobFailure::ListUnreadable)?));
        }
        let (output, items) = mpsc::channel(QUEUED_ITEMS);
        let producer = FileProducer {
            volumes: self.volumes.clone(),
            spellings: [self.files.spellings.clone(), url_spellings(&self.volumes)].concat(),
            include: Globs::new(&self.files.include)?,
            exclude: Globs::new(&self.files.exclude)?,
            files: self.files.clone(),
            options: self.options,
            view: self.view.clone(),
            asked,
            output,
        };
        Ok(FileStream { items, producer: Some(spawn_owned(producer.run(list))) })
    }
}

/// The URL of each source, by which a list may name its files.
fn url_spellings(volumes: &Volumes) -> Vec<Spelling> {
    let spelling = |source: &Source| Spelling { text: source.store.url().to_owned(), folder: source.name.clone() };
    volumes.all().iter().map(|volume| spelling(&volume.source)).collect()
}

/// One pass: the paths or lines in their order, and each tree in `walk_order`. Dropping it ends the pass.
///
/// It reports the end only if the pass was whole. Both ways to read it can be cancelled without losing an item.
pub struct FileStream {
    items: mpsc::Receiver<Selected>,
    /// `None` once its end has been seen.
    producer: Option<Task<()>>,
}

impl FileStream {
    pub async fn next(&mut self) -> Result<Option<Selected>, Panicked> {
        let item = self.items.recv().await;
        if item.is_none() {
            self.join_producer().await?;
        }
        Ok(item)
    }

    /// The items that are ready: at least one, and at most `limit`.
    pub async fn next_batch(&mut self, limit: usize) -> Result<Option<Vec<Selected>>, Panicked> {
        let mut batch = Vec::new();
        if self.items.recv_many(&mut batch, limit).await > 0 {
            return Ok(Some(batch));
        }
        self.join_producer().await?;
        Ok(None)
    }

    /// A panic closes the channel just as the end of the pass does.
    async fn join_producer(&mut self) -> Result<(), Panicked> {
        let Some(producer) = &mut self.producer else { return Ok(()) };
        let outcome = producer.await;
        self.producer = None;
        outcome
    }
}

/// The items of an iterator that reads a file.
fn read_in_batches<T: Send + 'static>(items: impl Iterator<Item = T> + Send + 'static) -> BoxStream<'static, T> {
    let batches = stream::unfold(items.fuse(), |mut items| async move {
        let batch: Vec<T> = Pool::Background.run(|io| io.run(|| items.by_ref().take(ITEMS_PER_READ).collect())).await;
        if batch.is_empty() { None } else { Some((stream::iter(batch), items)) }
    });
    batches.flatten().fuse().boxed()
}

/// Nobody reads the `FileStream` any more.
struct StreamDropped;

type SendResult = Result<(), StreamDropped>;

/// Something that the user has named.
enum NamedRoot {
    Path(String),
    Line(ListLine),
    UnreadableLine(io::Error),
}

/// A path that exists.
struct Resolved {
    volume: Arc<Volume>,
    path: SourcePath,
    entry: DirEntry,
    line: Option<u64>,
}

impl Resolved {
    fn is_folder(&self) -> bool {
        self.entry.info.kind == Kind::Folder
    }
}

/// The task that fills a `FileStream`.
struct FileProducer {
    volumes: Arc<Volumes>,
    files: FileSet,
    /// The command's, and those of the sources.
    spellings: Vec<Spelling>,
    include: Globs,
    exclude: Globs,
    options: SelectorOptions,
    view: Option<Arc<UserView>>,
    asked: Timestamp,
    output: mpsc::Sender<Selected>,
}

impl FileProducer {
    async fn run(self, list: Option<BufReader<File>>) {
        // The only error is that nobody is left to tell.
        let _ = match list {
            Some(list) if self.files.list == Some(ListKind::Snapshot) => self.send_snapshot(list).await,
            Some(list) => {
                let lines =
                    ListReader::new(list).map(|line| line.map_or_else(NamedRoot::UnreadableLine, NamedRoot::Line));
                self.send_roots(read_in_batches(lines)).await
            }
            None => {
                let paths: Vec<NamedRoot> = self.files.paths.iter().cloned().map(NamedRoot::Path).collect();
                self.send_roots(stream::iter(paths).boxed()).await
            }
        };
    }

    async fn send_roots(&self, mut roots: BoxStream<'static, NamedRoot>) -> SendResult {
        let mut lookups = FuturesOrdered::new();
        loop {
            while lookups.len() < PARALLEL_LOOKUPS
                && let Some(root) = roots.next().await
            {
                lookups.push_back(self.resolve_root(root));
            }
            match lookups.next().await {
                None => return Ok(()),
                Some(Err(problem)) => self.send(Selected::Problem(problem)).await?,
                Some(Ok(trees)) => {
                    for tree in trees {
                        self.send_tree(tree).await?;
                    }
                }
            }
        }
    }

    async fn resolve_root(&self, root: NamedRoot) -> Result<Vec<Resolved>, Problem> {
        match root {
            NamedRoot::Path(path) => {
                let resolved = self.resolve_path(&path, None).await;
                resolved.map_err(|error| Problem::new(path.trim().to_owned(), None, error))
            }
            NamedRoot::Line(line) => {
                let resolved = self.resolve_line(&line).await;
                resolved.map_err(|error| Problem::new(line.text.trim().to_owned(), Some(line.number), error))
            }
            NamedRoot::UnreadableLine(error) => {
                Err(Problem::new(format!("(the rest of the list: {error})"), None, FileError::NotFound))
            }
        }
    }

    /// Takes the first reading of the line that names something.
    async fn resolve_line(&self, line: &ListLine) -> Result<Vec<Resolved>, FileError> {
        let mut likeliest = None;
        for reading in readings(&line.text) {
            let path = match path_in_mount(reading, self.files.base(), &self.spellings) {
                Some(path) => path,
                None if likeliest.is_none() => return Err(FileError::OutsideMount),
                None => continue,
            };
            match self.resolve_path(&path, Some(line.number)).await {
                Err(FileError::NotFound) => likeliest = likeliest.or(Some(path)),
                found_or_failed => return found_or_failed,
            }
        }
        Err(likeliest.map_or(FileError::NotFound, FileError::NotFoundAt))
    }

    /// The root of a mount with several sources resolves to several paths.
    async fn resolve_path(&self, mount_path: &str, line: Option<u64>) -> Result<Vec<Resolved>, FileError> {
        let mut resolved = Vec::new();
        let trees = match &self.view {
            Some(view) => view.readable(mount_path, self.asked).await?,
            None => self.volumes.paths(mount_path),
        };
        for VolumePath { volume, path } in trees {
            let namespace = &volume.namespace;
            let entry = self.resolve_name(namespace, &path).await?;
            if self.options.resolves_ancestors {
                for folder in paths::folders_above(&path.relative) {
                    let _ = self.resolve_name(namespace, &path.source.path(folder.trim_end_matches('/'))).await;
                }
            }
            if let Some(entry) = entry {
                resolved.push(Resolved { volume, path, entry, line });
            }
        }
        if resolved.is_empty() { Err(FileError::NotFound) } else { Ok(resolved) }
    }

    async fn resolve_name(&self, namespace: &Namespace, path: &SourcePath) -> Result<Option<DirEntry>, FileError> {
        let entry = namespace.resolve(path, self.asked).await?;
        if let Some(mut entry) = entry.clone().filter(|_| self.options.loads_attributes) {
            namespace.attributes.load(path, &mut entry).await?;
        }
        Ok(entry)
    }

    fn walk(&self, volume: &Arc<Volume>, folder: SourcePath) -> Walk {
        match &self.view {
            Some(view) => view.walk(&VolumePath { volume: volume.clone(), path: folder }, self.asked),
            None => volume.namespace.walk(folder, self.asked),
        }
    }

    /// Globs see a file's path from the folder that the user named.
    fn glob_base(&self, root: &Resolved) -> String {
        let folder = if root.line.is_some() {
            self.files.base().to_owned()
        } else if !root.is_folder() {
            root.path.parent().in_mount()
        } else if self.files.paths.iter().any(String::is_empty) {
            String::new()
        } else {
            root.path.in_mount()
        };
        paths::as_folder(&folder)
    }

    async fn send_tree(&self, root: Resolved) -> SendResult {
        self.send(Selected::Root(root.path.clone())).await?;
        let base = self.glob_base(&root);
        if !root.is_folder() {
            return self.send_entry(root, &base, None).await;
        }
        let Resolved { volume, path, line, .. } = root;
        let mut walk = self.walk(&volume, path);
        while let Some(mut batch) = walk.next_batch().await {
            batch.retain(|(path, entry)| entry.is_err() || self.passes_globs(&path.in_mount(), &base));
            if self.options.loads_attributes {
                volume.namespace.attributes.load_walked(&mut batch).await;
            }
            for (path, entry) in batch {
                match entry {
                    Ok(entry) => {
                        self.send_entry(Resolved { volume: volume.clone(), path, entry, line }, &base, None).await?
                    }
                    Err(error) => {
                        self.send(Selected::Problem(Problem::new(path.in_mount(), line, error.into()))).await?
                    }
                }
            }
        }
        Ok(())
    }

    async fn send_entry(&self, resolved: Resolved, base: &str, expected_hash: Option<blake3::Hash>) -> SendResult {
        let Resolved { volume, path, entry, line } = resolved;
        let mount_path = path.in_mount();
        if !self.passes_globs(&mount_path, base) {
            return Ok(());
        }
        if entry.info.kind == Kind::Folder {
            return self.send(Selected::Folder(path)).await;
        }
        if entry.local.is_some() && (self.options.reports_local_changes || expected_hash.is_some()) {
            return self.send_problem(mount_path, FileError::NotUploaded).await;
        }
        // A staged file has no object, and needs no fetching.
        let Some(object) = entry.object(&path) else { return Ok(()) };
        let modified = entry.info.modified;
        self.send(Selected::File(SelectedFile { volume, path, object, line, modified, expected_hash })).await
    }

    fn passes_globs(&self, mount_path: &str, base: &str) -> bool {
        let path = mount_path.strip_prefix(base).unwrap_or(mount_path);
        (self.include.is_empty() || self.include.matches_at_or_above(path)) && !self.exclude.matches_at_or_above(path)
    }

    /// Walks the tree beside the snapshot. Both come in the same order, and an error in either ends the pass.
    async fn send_snapshot(&self, snapshot: BufReader<File>) -> SendResult {
        let named = self.files.base().to_owned();
        let Resolved { volume, path: root, .. } = match self.resolve_path(&named, None).await {
            Ok(mut resolved) if resolved.len() == 1 && resolved[0].is_folder() => resolved.remove(0),
            Ok(_) => return self.send_problem(named, FileError::NotOneFolder).await,
            Err(error) => return self.send_problem(named, error).await,
        };
        let mut items = match Pool::Background.run(|io| io.run(|| SnapshotReader::new(snapshot))).await {
            Ok(reader) => read_in_batches(reader),
            Err(error) => return self.send_problem(named, error.into()).await,
        };
        let base = paths::as_folder(&root.in_mount());
        let mut walk = self.walk(&volume, root.clone());
        self.send(Selected::Root(root)).await?;

        let mut recorded: Option<SnapshotItem> = None;
        let mut found: Option<Resolved> = None;
        loop {
            if recorded.is_none() {
                match items.next().await.transpose() {
                    Ok(item) => recorded = item,
                    Err(error) => return self.send_problem(base, error.into()).await,
                }
            }
            if found.is_none()
                && let Some((path, entry)) = walk.next().await
            {
                match entry {
                    Ok(entry) => found = Some(Resolved { volume: volume.clone(), path, entry, line: None }),
                    Err(error) => return self.send_problem(path.in_mount(), error.into()).await,
                }
            }
            let order = match (&recorded, &found) {
                (None, None) => return Ok(()),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
                (Some(recorded), Some(found)) => walk_order(&recorded.path, &found.path.in_mount()[base.len()..]),
            };
            match order {
                Ordering::Less => self.send_comparison(recorded.take(), None, &base).await?,
                Ordering::Equal => self.send_comparison(recorded.take(), found.take(), &base).await?,
                Ordering::Greater => self.send_comparison(None, found.take(), &base).await?,
            }
        }
    }

    /// Compares what the snapshot and the tree have at one path.
    async fn send_comparison(&self, recorded: Option<SnapshotItem>, found: Option<Resolved>, base: &str) -> SendResult {
        match (recorded, found) {
            (Some(item), _) if !self.passes_globs(&item.path, "") => Ok(()),
            (Some(SnapshotItem { content: Some(content), .. }), Some(found)) => {
                let kind = if content.is_link { Kind::Symlink } else { Kind::File };
                if found.entry.info.kind == kind && found.entry.info.version.size == content.version.size {
                    self.send_entry(found, base, Some(content.hash())).await
                } else {
                    self.send_problem(found.path.in_mount(), FileError::DiffersFromSnapshot).await
                }
            }
            (Some(SnapshotItem { path, content: Some(_) }), None) => {
                let error =
                    if self.view.is_some() { FileError::OnlyInSnapshotForUser } else { FileError::OnlyInSnapshot };
                self.send_problem(format!("{base}{path}"), error).await
            }
            (_, Some(found)) if !found.is_folder() && self.options.reports_extra_files => {
                self.send_problem(found.path.in_mount(), FileError::OnlyInTree).await
            }
            _ => Ok(()),
        }
    }

    async fn send_problem(&self, path: String, error: FileError) -> SendResult {
        self.send(Selected::Problem(Problem::new(path, None, error))).await
    }

    async fn send(&self, selected: Selected) -> SendResult {
        self.output.send(selected).await.map_err(|_| StreamDropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_pass_that_panics_does_not_look_like_a_short_one() {
        let (output, items) = mpsc::channel::<Selected>(1);
        let producer = spawn_owned(async move {
            let _output = output;
            panic!("in the middle of a pass");
        });
        assert!(FileStream { items, producer: Some(producer) }.next().await.is_err());
    }

    #[tokio::test]
    async fn reading_in_batches_keeps_every_item_in_order() {
        let count = 2 * ITEMS_PER_READ + 1;
        let mut items = read_in_batches(0..count);
        assert_eq!(items.by_ref().collect::<Vec<_>>().await, Vec::from_iter(0..count));
        assert_eq!(items.next().await, None);
    }
}
