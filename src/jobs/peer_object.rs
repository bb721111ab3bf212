//! Which volume serves the blocks that a peer asks for.

use crate::group::wire::StripeRange;
use crate::namespace::Kind;
use crate::volume::{VolumeObject, VolumePath, Volumes};

/// Like `Volumes::object_of`. Two revisions of a repository have the same addresses, and each can fetch only its own
/// versions, so where both are mounted this finds the one that has the version.
pub async fn object_for_peer(volumes: &Volumes, range: &StripeRange) -> Option<VolumeObject> {
    let any = volumes.object_of(range)?;
    if any.object.store.repository().is_none() {
        return Some(any);
    }
    let paths = volumes.paths_at(&range.address);
    if paths.len() > 1 {
        for VolumePath { volume, path } in paths {
            let object = path.object(Kind::File, range.version.clone());
            if object.store.head(&object.key).await.is_ok_and(|head| head.version == object.version) {
                return Some(VolumeObject { volume, object });
            }
        }
    }
    Some(any)
}
