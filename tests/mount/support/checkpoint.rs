//! Checkpoints whose files name the step that saved them, so that a mixed one can be recognized.

use super::{Mount, Objects, S3, bytes};

/// The names of a checkpoint's files.
#[derive(Clone, Copy)]
pub struct Layout {
    pub shards: [&'static str; 2],
    pub marker: &'static str,
    pub shard_bytes: usize,
}

/// As `torch.distributed.checkpoint` saves.
pub const SHARDED: Layout = Layout { shards: ["shard0", "shard1"], marker: ".metadata", shard_bytes: 100 };

/// As the Trainer of `transformers` saves.
pub const TRAINER: Layout =
    Layout { shards: ["model.safetensors", "optimizer.pt"], marker: "trainer_state.json", shard_bytes: 100 };

impl Layout {
    pub fn marker_content(&self, step: u64) -> Vec<u8> {
        format!("step {step}\n").into_bytes()
    }

    /// It starts with the content of its marker.
    pub fn shard_content(&self, step: u64, rank: usize) -> Vec<u8> {
        [self.marker_content(step), bytes(step * 10 + rank as u64, self.shard_bytes)].concat()
    }

    /// Each file's path and content, in the order of saving.
    pub fn files(&self, folder: &str, step: u64) -> Vec<(String, Vec<u8>)> {
        let mut files = Vec::new();
        for (rank, name) in self.shards.iter().enumerate() {
            files.push((format!("{folder}/{name}"), self.shard_content(step, rank)));
        }
        files.push((format!("{folder}/{}", self.marker), self.marker_content(step)));
        files
    }

    /// Closes each file, with no fsync.
    pub fn save(&self, mount: &Mount, folder: &str, step: u64) {
        for (path, content) in self.files(folder, step) {
            mount.write(&path, content);
        }
    }

    /// Writes straight to the bucket.
    pub fn put(&self, s3: &S3, folder: &str, step: u64) {
        for (key, content) in self.files(folder, step) {
            s3.put(&key, content);
        }
    }

    /// The folders that have a commit marker.
    pub fn marked<'a>(&self, objects: &'a Objects) -> Vec<&'a str> {
        let suffix = format!("/{}", self.marker);
        objects.keys().filter_map(|key| key.strip_suffix(&suffix)).collect()
    }

    /// Every commit marker must have all of the shards of its own step beside it.
    pub fn check_whole(&self, objects: &Objects) -> Result<(), String> {
        for folder in self.marked(objects) {
            let marker = &objects[&format!("{folder}/{}", self.marker)];
            for name in self.shards {
                match objects.get(&format!("{folder}/{name}")) {
                    None => return Err(format!("{folder} is marked and lacks {name}")),
                    Some(shard) if !shard.starts_with(marker) => {
                        return Err(format!("the marker of {folder} is from another step than its {name}"));
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(())
    }

    /// As `check_whole`, and there must be at least one checkpoint.
    pub fn check_resumable(&self, objects: &Objects) -> Result<(), String> {
        if self.marked(objects).is_empty() {
            return Err("no checkpoint is left".into());
        }
        self.check_whole(objects)
    }
}
