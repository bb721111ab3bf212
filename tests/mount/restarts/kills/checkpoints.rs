//! A training job that saves and rotates checkpoints, and what the bucket must look like meanwhile.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use fastrand::Rng;

use super::{Workload, close, in_mount};
use crate::support::*;

const KEPT: u64 = 2;

/// The marker is listed last, so `remove_dir_all` removes it last. Some shards are large enough to go in parts.
fn layout(step: u64) -> Layout {
    Layout { shard_bytes: if step % 16 == 3 { 9 * MIB } else { 100 * KIB }, ..TRAINER }
}

fn files(step: u64) -> Vec<(String, Vec<u8>)> {
    layout(step).files(&format!("run/{step}"), step)
}

/// What a key below `run/` must hold, under a temporary name too.
fn content_of(key: &str) -> Option<Vec<u8>> {
    let key = key.replace(".tmp", "");
    let step = key.split('/').nth(1)?.parse().ok()?;
    files(step).into_iter().find(|(path, _)| *path == key).map(|(_, content)| content)
}

pub fn put_the_first(s3: &S3) {
    layout(0).put(s3, "run/0", 0);
}

/// No file is torn, each marker has its shards, and there is always a checkpoint.
pub fn invariant() -> impl FnMut(&Objects) -> Result<(), String> + Send {
    // It runs at each request, so it compares each body only once. Holding a body keeps its address unique.
    let mut checked = Objects::new();
    move |objects| {
        let run = objects.range("run/".to_owned().."run0".to_owned());
        let run: Objects = run.map(|(key, body)| (key.clone(), body.clone())).collect();
        for (key, body) in &run {
            let is_checked = checked.get(key).is_some_and(|known| std::ptr::eq(&known[..], &body[..]));
            if !is_checked && content_of(key).is_none_or(|content| content != body[..]) {
                return Err(format!("{key} is torn, with {} bytes", body.len()));
            }
        }
        checked = run;
        TRAINER.check_resumable(&checked)
    }
}

/// What the bucket must hold after a `sync`.
pub fn kept_after(newest: u64) -> Vec<(String, Vec<u8>)> {
    (newest.saturating_sub(KEPT - 1)..=newest).flat_map(files).collect()
}

fn save_file(path: &str, content: &[u8], random: &mut Rng) -> anyhow::Result<()> {
    let first_name = if random.bool() { format!("{path}.tmp") } else { path.to_owned() };
    let mut file = File::create_new(in_mount(&first_name)).context("create")?;
    for piece in content.chunks(content.len().div_ceil(4)) {
        file.write_all(piece).context("write")?;
        // So that many kills find it half written.
        std::thread::sleep(Duration::from_millis(10));
    }
    if random.u8(..3) == 0 {
        file.sync_all().context("fsync")?;
    }
    close(file).context("close")?;
    if first_name != path {
        fs::rename(in_mount(&first_name), in_mount(path)).context("rename")?;
    }
    Ok(())
}

fn save(step: u64, random: &mut Rng) -> anyhow::Result<()> {
    let last_name = format!("run/{step}");
    let folder = if random.u8(..3) == 0 { format!("{last_name}.tmp") } else { last_name.clone() };
    fs::create_dir(in_mount(&folder)).with_context(|| format!("mkdir {folder}"))?;
    for (path, content) in layout(step).files(&folder, step) {
        save_file(&path, &content, random).with_context(|| format!("save {path}"))?;
    }
    if folder != last_name {
        fs::rename(in_mount(&folder), in_mount(&last_name)).with_context(|| format!("rename {folder}"))?;
    }
    Ok(())
}

#[derive(Default)]
pub struct Checkpoints {
    newest: u64,
}

impl Workload for Checkpoints {
    fn step(&mut self, random: &mut Rng) -> anyhow::Result<()> {
        let step = self.newest + 1;
        save(step, random)?;
        self.newest = step;
        if random.u8(..8) == 0 {
            let ran = Ran::of(Command::new(env!("CARGO_BIN_EXE_tierfs")).args(["sync", "mnt/run"]), b"");
            ensure!(ran.code == 0, "sync after run/{step}: {}", ran.err);
        }
        if let Some(old) = step.checked_sub(KEPT) {
            fs::remove_dir_all(in_mount(&format!("run/{old}"))).with_context(|| format!("remove run/{old}"))?;
        }
        for (path, content) in files(step) {
            let read = fs::read(in_mount(&path)).with_context(|| format!("read {path}"))?;
            ensure!(read == content, "read {path}: wrong bytes");
        }
        Ok(())
    }
}
