//! Turns a job's paths, list and globs into a stream of files, in bounded memory.

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::list::{Lines, path_in_mount, readings};
use super::report::Problem;
use super::{Job, Jobs};
use crate::clock::Timestamp;
use crate::globs::Globs;
use crate::namespace::{Kind, Named, Namespace, Place};
use crate::store::Object;

const PARALLEL_LOOKUPS: usize = 64;

#[derive(Clone)]
pub struct Wanted {
    pub place: Place,
    pub object: Object,
    pub line: Option<u64>,
}

impl Wanted {
    pub fn problem(&self, reason: impl ToString) -> Problem {
        Problem { path: self.place.in_mount(), line: self.line, reason: reason.to_string() }
    }
}

pub enum Selected {
    File(Wanted),
    /// A path or line that exists. Its files follow.
    Root(Place),
    Problem(Problem),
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

    async fn resolve(&self, line: Option<u64>, text: &str) -> Result<Vec<(Place, Named)>, String> {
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
            for place in self.namespace.places(path) {
                let named = self.namespace.resolve(&place, self.asked).await.map_err(|error| error.to_string())?;
                for folder in crate::paths::folders_above(&place.path).filter(|_| self.job.spec.pin) {
// A pin keeps the folders above it in view only if they are on record.
let _ = self.namespace.resolve(&place.source.place(folder.trim_end_matches('/')), self.asked).await;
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

    async fn send_tree(&self, root: Place, named: Named, line: Option<u64>) -> Option<()> {
        self.output.send(Selected::Root(root.clone())).await.ok()?;
        // Globs see a file's path from the folder that the user named.
        let base = match (line, named.entry.kind) {
            (Some(_), _) => self.job.spec.paths.first().cloned().unwrap_or_default(),
            (None, Kind::Folder) if self.job.spec.paths.iter().any(String::is_empty) => String::new(),
            (None, Kind::Folder) => root.in_mount(),
            (None, _) => root.parent().in_mount(),
        };
        let base = crate::paths::as_folder(&base);
        if named.entry.kind != Kind::Folder {
            return self.send_file(root, &named, line, &base).await;
        }
        let mut walk = self.namespace.walk(root, self.asked);
        while let Some((place, named)) = walk.next().await {
            match named {
                Ok(named) => self.send_file(place, &named, line, &base).await?,
                Err(error) => self
                    .output
                    .send(Selected::Problem(Problem { path: place.in_mount(), line, reason: error.to_string() }))
                    .await
                    .ok()?,
            }
        }
        Some(())
    }

    async fn send_file(&self, place: Place, named: &Named, line: Option<u64>, base: &str) -> Option<()> {
        let ((include, exclude), path) = (&self.filter, place.in_mount());
        let path = path.strip_prefix(base).unwrap_or(&path);
        let is_wanted = (include.is_empty() || include.matches_at_or_above(path)) && !exclude.matches_at_or_above(path);
        match named.object(&place).filter(|_| is_wanted) {
            Some(object) => self.output.send(Selected::File(Wanted { place, object, line })).await.ok(),
            None => Some(()),
        }
    }
}
