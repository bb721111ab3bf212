//! Names that are not in Unicode's composed form, on a store that composes them. There both spellings reach one file,
//! which is listed under the composed one, as on a Mac. The store is also asked here whether it keeps a backslash.

use std::time::Duration;

use tokio::sync::oneshot;
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::resolver::Resolver;
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::paths;
use crate::store::StoreError;

/// Writing must go on while the store is slow or down. The name is then taken as it is.
const ASK_FOR_AT_MOST: Duration = Duration::from_secs(10);

/// Whether the store may know the path's name under another spelling.
pub fn may_have_twin(path: &SourcePath) -> bool {
    path.source.store.spelling.composes() != Some(false) && !is_nfc(path.name())
}

fn composed(path: &SourcePath) -> Option<SourcePath> {
    may_have_twin(path).then(|| path.parent().child(&path.name().nfc().collect::<String>()))
}

/// For a path that has been found absent: the path under which the store has it, if there is one.
pub async fn existing_twin(resolver: &Resolver, path: &SourcePath) -> super::error::Result<Option<SourcePath>> {
    let Some(twin) = composed(path) else { return Ok(None) };
    let store = &path.source.store;
    let entry = match store.is_failing_now() {
        true => resolver.peek(&twin).await,
        false => resolver.find(&twin, Timestamp::now()).await?.entry(),
    };
    if entry.is_none() {
        return Ok(None);
    }
    Ok(store.spelling.ask_by_reading(store, &path.relative, &twin.relative).await?.then_some(twin))
}

/// The name that a change to `path` must use in place of its own, if any. With `may_be_new`, the store is asked if
/// need be, by writing a trial object, and also whether it keeps the name at all. Otherwise the lookup that found the name has done that.
pub async fn ask_how_stored(resolver: &Resolver, path: &SourcePath, may_be_new: bool) -> Option<String> {
    let spelling = &path.source.store.spelling;
    let twin = composed(path);
    let is_in_doubt = path.name().contains('\\') && spelling.keeps_backslashes().is_none();
    if (twin.is_none() && !is_in_doubt) || resolver.peek(path).await.is_some() {
        return None;
    }
    if may_be_new && !path.source.store.is_failing_now() {
        ask_by_writing(path).await;
    }
    twin.filter(|_| spelling.composes() == Some(true)).map(|twin| twin.name().to_owned())
}

async fn ask_by_writing(path: &SourcePath) {
    let (done, is_done) = oneshot::channel();
    let own_path = path.clone();
    // As a task it goes on after the wait has ended, and so still deletes what it has written.
    path.source.tasks.spawn(async move {
        let store = &own_path.source.store;
        let folder = paths::as_folder(&own_path.parent().relative);
        let asking = async {
            if may_have_twin(&own_path) {
                store.spelling.ask_about_composing(store, &folder).await?;
            }
            if own_path.name().contains('\\') {
                store.spelling.ask_about_backslashes(store, &folder).await?;
            }
            Ok::<(), StoreError>(())
        };
        if let Err(error) = asking.await {
            tracing::warn!(path = own_path.in_mount(), %error, "cannot find out how the store would spell this name");
        }
        let _ = done.send(());
    });
    let _ = tokio::time::timeout(ASK_FOR_AT_MOST, is_done).await;
}
