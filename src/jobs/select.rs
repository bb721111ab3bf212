//! Turns a job's paths, list and globs into a stream of files, in bounded memory.

use std::cmp::Ordering;
use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::list::{Lines, path_in_mount, readings};
use super::report::{Mode, Problem};
use super::{Job, Jobs};
use crate::clock::Timestamp;
use crate::globs::Globs;
use crate::namespace::{DirEntry, Kind, Namespace, SourcePath};
use crate::paths;
use crate::snapshot::{Item, SnapshotReader, walk_order};
use crate::store::Object;

const PARALLEL_LOOKUPS: usize = 64;
pub const DIFFERS: &str = "its bytes differ from the snapshot's";

#[derive(Clone)]
pub struct Wanted {
    pub place: SourcePath,
    pub object: Object,
    pub line: Option<u64>,
    pub modified: Timestamp,
    /// What the job's snapshot says.
    pub expected: Option<blake3::Hash>,
}

impl Wanted {
    /// On a mount of a snapshot.
    pub fn recorded_version_id(&self) -> Option<String> {
        self.place
            .source
            .snapshot
            .as_ref()?
            .proof(&self.object.key, &self.object.version, crate::cache::BlockIndex(0))
            .ok()??
            .version_id
    }

    /// Its key, from a folder of the mount. A file that is that path itself keeps its name.
    pub fn key_from(&self, folder: &str) -> String {
        let key = [paths::as_folder(&self.place.source.name).as_str(), &self.object.key].concat();
        key.strip_prefix(&paths::as_folder(folder)).unwrap_or(paths::split(&key).1).to_owned()
    }

    pub fn problem(&self, reason: impl ToString) -> Problem {
        Problem { path: self.place.in_mount(), line: self.line, reason: reason.to_string() }
    }
}

pub enum Selected {
    File(Wanted),
    /// A path or line that exists. Its files follow.
    Root(SourcePath),
    Folder(SourcePath),
    Problem(Problem),
}

impl Selected {
    pub fn file(self) -> Option<Wanted> {
        if let Self::File(wanted) = self { Some(wanted) } else { None }
    }
}

pub struct Selection {
    pub items: mpsc::Receiver<Selected>,
    producer: AbortOnDropHandle<Option<()>>,
}

impl Selection {
    /// Call this after the last item: a panic also closes the channel.
    pub async fn finish(self) -> Result<(), String> {
        self.producer.await.map(drop).map_err(|error| error.to_string())
    }
}

struct Selector {
    namespace: Arc<Namespace>,
    job: Arc<Job>,
    spellings: Vec<(String, String)>,
    filter: (Globs, Globs),
    /// Listings that were valid then will do, so a second pass costs no requests.
    asked: Timestamp,
    output: mpsc::Sender<Selected>,
}

impl Jobs {
    pub(super) fn select(&self, job: &Arc<Job>, asked: Timestamp) -> Result<Selection, String> {
        let globs = |patterns: &[String]| Globs::new(patterns).map_err(|error| error.to_string());
        let urls = self.namespace.sources.iter().map(|source| (source.store.url().to_owned(), source.name.clone()));
        let list = job.spec.has_list.then(|| File::open(self.list_path(job.id))).transpose();
        let list = list.map_err(|error| format!("cannot read the job's list: {error}"))?;
        let (output, items) = mpsc::channel(1024);
        let selector = Selector {
            namespace: self.namespace.clone(),
            spellings: job.spec.spellings.iter().cloned().chain(urls).collect(),
            filter: (globs(&job.spec.include)?, globs(&job.spec.exclude)?),
            job: job.clone(),
            asked,
            output,
        };
        Ok(Selection { items, producer: AbortOnDropHandle::new(tokio::spawn(Arc::new(selector).run(list))) })
    }
}

impl Selector {
    async fn run(self: Arc<Self>, list: Option<File>) -> Option<()> {
        let roots: Box<dyn Iterator<Item = (Option<u64>, String)> + Send> = match list {
            Some(file) if self.job.spec.list_is_snapshot => return self.send_snapshot(file).await,
            Some(file) => Box::new(Lines::new(BufReader::new(file)).scan(false, |failed, line| {
                // One unreadable line is reported as missing, and ends the list.
                let line = Some(line).filter(|_| !*failed)?.inspect_err(|_| *failed = true);
                Some(line.map_or_else(
                    |error| (None, format!("(the rest of the list: {error})")),
                    |(number, text)| (Some(number), text),
                ))
            })),
            None => Box::new(self.job.spec.paths.clone().into_iter().map(|path| (None, path))),
        };
        let resolve = |(line, text): (Option<u64>, String)| {
            let selector = self.clone();
            async move {
                (
                    line,
                    selector.resolve(line, &text).await.map_err(|reason| Problem {
                        path: text.trim().to_owned(),
                        line,
                        reason,
                    }),
                )
            }
        };
        let mut resolved = stream::iter(roots).map(resolve).buffered(PARALLEL_LOOKUPS);
        while let Some((line, roots)) = resolved.next().await {
            match roots {
                Err(problem) => self.output.send(Selected::Problem(problem)).await.ok()?,
                Ok(roots) => {
                    for (place, named) in roots {
                        self.send_tree(place, named, line).await?;
                    }
                }
            }
        }
        Some(())
    }

    async fn resolve(&self, line: Option<u64>, text: &str) -> Result<Vec<(SourcePath, DirEntry)>, String> {
        let base = self.job.spec.paths.first().map_or("", String::as_str);
        let paths: Vec<String> = match line {
            Some(_) => {
                readings(text).into_iter().filter_map(|text| path_in_mount(text, base, &self.spellings)).collect()
            }
            None => vec![text.to_owned()],
        };
        let is_outside = line.is_some() && path_in_mount(readings(text)[0], base, &self.spellings).is_none();
        for path in paths.iter().filter(|_| !is_outside) {
            let mut found = Vec::new();
            for place in self.namespace.source_paths(path) {
                let named = self.namespace.resolve(&place, self.asked).await.map_err(|error| error.to_string())?;
                for folder in paths::folders_above(&place.relative)
                    .filter(|_| self.job.spec.pin || self.job.spec.mode == Mode::Export)
                {
                    // A pin keeps the folders above it in view only if they are on record.
                    let _ = self.namespace.resolve(&place.source.path(folder.trim_end_matches('/')), self.asked).await;
                }
                found.extend(named.map(|named| (place, named)));
            }
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Err(match paths.first() {
            _ if is_outside => "it is outside the mount".into(),
            Some(path) if line.is_some() => format!("no such file or folder (looked for /{path} in the mount)"),
            _ => "no such file or folder".into(),
        })
    }

    async fn send_tree(&self, root: SourcePath, named: DirEntry, line: Option<u64>) -> Option<()> {
        self.output.send(Selected::Root(root.clone())).await.ok()?;
        // Globs see a file's path from the folder that the user named.
        let base = match (line, named.info.kind) {
            (Some(_), _) => self.job.spec.paths.first().cloned().unwrap_or_default(),
            (None, Kind::Folder) if self.job.spec.paths.iter().any(String::is_empty) => String::new(),
            (None, Kind::Folder) => root.in_mount(),
            (None, _) => root.parent().in_mount(),
        };
        let base = paths::as_folder(&base);
        if named.info.kind != Kind::Folder {
            return self.send_file(root, &named, line, &base, None).await;
        }
        let mut walk = self.namespace.walk(root, self.asked);
        while let Some((place, named)) = walk.next().await {
            match named {
                Ok(named) => self.send_file(place, &named, line, &base, None).await?,
                Err(error) => self
                    .output
                    .send(Selected::Problem(Problem { path: place.in_mount(), line, reason: error.to_string() }))
                    .await
                    .ok()?,
            }
        }
        Some(())
    }

    async fn send_file(
        &self,
        place: SourcePath,
        named: &DirEntry,
        line: Option<u64>,
        base: &str,
        expected: Option<blake3::Hash>,
    ) -> Option<()> {
        let path = place.in_mount();
        let is_wanted = self.is_wanted(path.strip_prefix(base).unwrap_or(&path));
        let needs_all = matches!(self.job.spec.mode, Mode::Snapshot | Mode::Export) || expected.is_some();
        let selected = match named.object(&place) {
            _ if !is_wanted => return Some(()),
            _ if named.info.kind == Kind::Folder => Selected::Folder(place),
            _ if needs_all && named.local.is_some() => {
                return self
                    .send_problem(
                        place.in_mount(),
                        "it has changes that are not in the store yet; run `tierfs sync` first",
                    )
                    .await;
            }
            Some(object) => Selected::File(Wanted { place, object, line, modified: named.info.modified, expected }),
            None => return Some(()),
        };
        self.output.send(selected).await.ok()
    }

    fn is_wanted(&self, path: &str) -> bool {
        let (include, exclude) = &self.filter;
        (include.is_empty() || include.matches_at_or_above(path)) && !exclude.matches_at_or_above(path)
    }

    async fn send_problem(&self, path: String, reason: impl ToString) -> Option<()> {
        self.output.send(Selected::Problem(Problem { path, line: None, reason: reason.to_string() })).await.ok()
    }

    /// Walks the tree beside the snapshot. Both come in the same order.
    async fn send_snapshot(&self, snapshot: File) -> Option<()> {
        let base = self.job.spec.paths.first().cloned().unwrap_or_default();
        let root = match self.resolve(None, &base).await.as_deref() {
            Ok([(root, named)]) if named.info.kind == Kind::Folder => root.clone(),
            Ok(_) => return self.send_problem(base, "a snapshot is of one folder in one source").await,
            Err(reason) => return self.send_problem(base, reason).await,
        };
        let mut items = match SnapshotReader::new(BufReader::new(snapshot)) {
            Ok(items) => items,
            Err(error) => return self.send_problem(base, error).await,
        };
        let (mut walk, base) = (self.namespace.walk(root.clone(), self.asked), paths::as_folder(&root.in_mount()));
        self.output.send(Selected::Root(root)).await.ok()?;
        let (mut item, mut entry) = (items.next(), walk.next().await);
        loop {
            let order = match (&item, &entry) {
                (None, None) => return Some(()),
                (Some(Err(error)), _) => return self.send_problem(base, error).await,
                (_, Some((place, Err(error)))) => return self.send_problem(place.in_mount(), error).await,
                (Some(Ok(item)), Some((place, _))) => walk_order(&item.path, &place.in_mount()[base.len()..]),
                (item, entry) => entry.is_some().cmp(&item.is_some()),
            };
            let recorded = item.take_if(|_| order != Ordering::Greater).and_then(Result::ok);
            let found =
                entry.take_if(|_| order != Ordering::Less).and_then(|(place, named)| Some((place, named.ok()?)));
            match (recorded, found) {
                (Some(item), _) if !self.is_wanted(&item.path) => {}
                (Some(Item { content: Some(content), .. }), Some((place, named))) => {
                    let kind = if content.is_link { Kind::Symlink } else { Kind::File };
                    match (named.info.kind, named.info.version.size) == (kind, content.version.size) {
                        true => self.send_file(place, &named, None, &base, Some(content.hash())).await?,
                        false => self.send_problem(place.in_mount(), DIFFERS).await?,
                    }
                }
                (Some(Item { path, content: Some(_) }), None) => {
                    self.send_problem(format!("{base}{path}"), "it is in the snapshot, and not in the tree").await?
                }
                (_, Some((place, named))) if named.info.kind != Kind::Folder && self.job.spec.mode == Mode::Verify => {
                    self.send_problem(place.in_mount(), "it is in the tree, and not in the snapshot").await?
                }
                _ => {}
            }
            if order != Ordering::Greater {
                item = items.next();
            }
            if order != Ordering::Less {
                entry = walk.next().await;
            }
        }
    }
}
