//! `snapshot`: hash a tree, and write its manifest for the command to pick up.

use std::fs::File;
use std::io::BufWriter;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use super::report::{Problem, State};
use super::select::{Selected, Wanted};
use super::{Job, Jobs};
use crate::cache::Admission;
use crate::clock::Timestamp;
use crate::namespace::{Kind, SourcePath};
use crate::paths;
use crate::read::{FetchOptions, Priority};
use crate::snapshot::{Content, Item, SnapshotWriter};
use crate::store::StoreError;

impl Jobs {
    /// The job's one path, which must be a folder in one source.
    pub(super) async fn only_folder(&self, job: &Job) -> Result<SourcePath, String> {
        let places: Vec<_> = job.spec.paths.iter().flat_map(|path| self.namespace.source_paths(path)).collect();
        let [place] = <[SourcePath; 1]>::try_from(places).map_err(|_| "name one folder in one source")?;
        let named = self.namespace.resolve(&place, Timestamp::now()).await.map_err(|error| error.to_string())?;
        named
            .filter(|named| named.info.kind == Kind::Folder)
            .map(|_| place)
            .ok_or(format!("there is no such folder as /{} in the mount", job.spec.paths.concat()))
    }

    pub(super) async fn snapshot(self: &Arc<Self>, job: &Arc<Job>) -> Result<(), String> {
        let (root, path) = (self.only_folder(job).await?, self.list_path(job.id).with_extension("snapshot"));
        let outcome = self.write_snapshot(job, &root, &path).await;
        let mut report = job.report.lock();
        if outcome.is_ok() && report.missing_count == 0 {
            report.output = Some(path.display().to_string());
        } else {
            (report.digest, _) = (None, std::fs::remove_file(path));
        }
        outcome
    }

    async fn write_snapshot(
        self: &Arc<Self>,
        job: &Arc<Job>,
        root: &SourcePath,
        path: &std::path::Path,
    ) -> Result<(), String> {
        let unwritable = |error: std::io::Error| format!("cannot write the snapshot in the staging folder: {error}");
        let mut writer = File::create(path)
            .and_then(|file| SnapshotWriter::new(BufWriter::new(file), &root.url()))
            .map_err(unwritable)?;
        let (mut selection, skip) = (self.select(job, Timestamp::now())?, paths::as_folder(&root.relative).len());
        job.report.lock().state = State::Running;
        let describe = |selected| {
            let (jobs, job) = (self.clone(), job.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                Ok::<_, Problem>(match selected {
                    Selected::Root(_) => None,
                    Selected::Problem(problem) => return Err(problem),
                    Selected::Folder(place) => Some(Item { path: place.relative[skip..].to_owned(), content: None }),
                    Selected::File(wanted) => Some(Item {
                        content: Some(jobs.content_of(&job, &wanted).await.map_err(|error| wanted.problem(error))?),
                        path: wanted.place.relative[skip..].to_owned(),
                    }),
                })
            }))
        };
        let mut items = stream::poll_fn(|context| selection.items.poll_recv(context))
            .map(describe)
            .buffered(self.reader.parallelism());
        while let Some(item) = items.next().await {
            match item.map_err(|error| error.to_string())? {
                Ok(item) => item.iter().try_for_each(|item| writer.add(item)).map_err(unwritable)?,
                Err(problem) => {
                    job.report.lock().note(problem);
                    if root.source.store.is_down() {
                        return Err("the store is unavailable".into());
                    }
                }
            }
        }
        drop(items);
        job.report.lock().digest = Some(writer.finish().map_err(unwritable)?.1.hex());
        selection.finish().await
    }

    async fn content_of(&self, job: &Job, wanted: &Wanted) -> Result<Content, StoreError> {
        let Wanted { place, object, modified, .. } = wanted;
        {
            let mut report = job.report.lock();
            (report.files, report.bytes) = (report.files + 1, report.bytes.saturating_add(object.version.size));
        }
        // A listing has no version ids, and may be out of date.
        let version_id = async {
            if place.source.snapshot.is_some() {
                return Ok(wanted.recorded_version_id());
            }
            let head = object.store.head(&object.key).await?;
            if head.version == object.version {
                Ok(head.version_id)
            } else {
                Err(StoreError::Rejected("it has changed since it was listed; run `tierfs refresh`".into()))
            }
        };
        let (file, options) = (
            self.reader.cached_object(object.clone()),
            FetchOptions { admission: Admission::Prefetch, ..job.options(Priority::Warm) },
        );
        let (version_id, digests) = tokio::try_join!(version_id, self.reader.digests(&file, &options))?;
        job.report.lock().done_files += 1;
        Ok(Content {
            is_link: object.key != place.relative,
            version: object.version.clone(),
            version_id,
            modified: *modified,
            digests,
        })
    }
}
