//! `unpin`, `evict` and `refresh`.

use serde_json::json;

use super::CommandResult;
use super::args::TreeArgs;
use super::mount_path::MountPath;
use super::output::{Output, complain, counted, size};
use crate::cache::Evicted;
use crate::control::request::{Evict, InGroup, Refresh, TreeRequest, Unpin};

/// Returns a reply for each path and each node. Every path is found before any is acted on.
fn ask_each<R: TreeRequest>(args: &TreeArgs) -> anyhow::Result<Vec<R::Reply>> {
    let trees = args.paths.iter().map(|path| MountPath::find(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let mut replies = Vec::new();
    for tree in trees {
        if args.group {
            replies.extend(tree.ask(InGroup::<R>::new(tree.in_mount(), args.job.name()))?);
        } else {
            replies.push(tree.ask(R::new(tree.in_mount(), args.job.name()))?);
        }
    }
    Ok(replies)
}

pub fn unpin(args: &TreeArgs, output: Output) -> CommandResult {
    let pins: u64 = ask_each::<Unpin>(args)?.iter().sum();
    output.report(&json!({ "removed_pins": pins }), || vec![format!("removed {}", counted(pins, "pin"))]);
    Ok(true)
}

pub fn refresh(args: &TreeArgs, output: Output) -> CommandResult {
    let folders: u64 = ask_each::<Refresh>(args)?.iter().sum();
    output.report(&json!({ "listed_folders": folders }), || {
        vec![format!("refreshed; listed {} again", counted(folders, "folder"))]
    });
    Ok(true)
}

pub fn evict(args: &TreeArgs, output: Output) -> CommandResult {
    let mut total = Evicted::default();
    for evicted in ask_each::<Evict>(args)? {
        total.files += evicted.files;
        total.bytes += evicted.bytes;
        total.pinned_files += evicted.pinned_files;
        total.open_files += evicted.open_files;
    }
    let mut line = format!("evicted {} ({})", counted(total.files, "file"), size(total.bytes));
    if total.open_files > 0 {
        line += &format!("; {} will go once closed", counted(total.open_files, "open file"));
    }
    output.report(&total, || vec![line]);
    if total.pinned_files > 0 {
        let kept = counted(total.pinned_files, "pinned file");
        complain(format!("kept {kept}; unpin them, or release their export, first"));
    }
    Ok(total.pinned_files == 0)
}
