//! `unpin`, `evict` and `refresh`.

use serde::de::DeserializeOwned;
use serde_json::json;

use super::Outcome;
use super::args::Paths;
use super::output::{Output, complain, counted, size};
use super::target::Target;
use crate::cache::Evicted;
use crate::control::protocol::Request;
use crate::group::wire::TreeAction;

/// Every path is found before any is acted on.
fn ask_each<T: DeserializeOwned>(args: &Paths, action: TreeAction) -> anyhow::Result<Vec<T>> {
    let targets = args.paths.iter().map(|path| Target::find(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let mut answers = Vec::new();
    for target in targets {
        let (path, job) = (target.path.clone(), args.job.name());
        match action {
            _ if args.group => answers.extend(target.ask::<Vec<T>>(&Request::InGroup { action, path, job })?),
            TreeAction::Unpin => answers.push(target.ask(&Request::Unpin(path))?),
            TreeAction::Evict => answers.push(target.ask(&Request::Evict { path, job })?),
            TreeAction::Refresh => answers.push(target.ask(&Request::Refresh(path))?),
        }
    }
    Ok(answers)
}

pub fn unpin(args: &Paths, output: Output) -> Outcome {
    let pins: u64 = ask_each::<u64>(args, TreeAction::Unpin)?.iter().sum();
    output.report(&json!({ "removed_pins": pins }), || vec![format!("removed {}", counted(pins, "pin"))]);
    Ok(true)
}

pub fn refresh(args: &Paths, output: Output) -> Outcome {
    let folders: u64 = ask_each::<u64>(args, TreeAction::Refresh)?.iter().sum();
    output.report(&json!({ "listed_folders": folders }), || {
        vec![format!("refreshed; listed {} again", counted(folders, "folder"))]
    });
    Ok(true)
}

pub fn evict(args: &Paths, output: Output) -> Outcome {
    let each: Vec<Evicted> = ask_each(args, TreeAction::Evict)?;
    let sum = |figure: fn(&Evicted) -> u64| each.iter().map(figure).sum();
    let all = Evicted {
        files: sum(|it| it.files),
        bytes: sum(|it| it.bytes),
        pinned_files: sum(|it| it.pinned_files),
        open_files: sum(|it| it.open_files),
    };
    let later = if all.open_files > 0 {
        format!("; {} will go once closed", counted(all.open_files, "open file"))
    } else {
        String::new()
    };
    output.report(&all, || vec![format!("evicted {} ({}){later}", counted(all.files, "file"), size(all.bytes))]);
    if all.pinned_files > 0 {
        complain(format!(
            "kept {}; unpin them, or release their export, first",
            counted(all.pinned_files, "pinned file")
        ));
    }
    Ok(all.pinned_files == 0)
}
