//! What ordinary tools expect of a filesystem, on two mounts of one bucket.

mod attributes;
mod folder_markers;
mod habits;
mod links;
mod opening;
mod read_only_keys;
mod special_files;

use crate::support::Mount;

/// What `stat` prints for some paths of a mount.
#[track_caller]
fn stat(mount: &Mount, format: &str, paths: &str) -> String {
    mount.shell(&format!("cd mnt; stat -c '{format}' {paths}")).succeeds().out
}
