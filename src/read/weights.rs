//! Files of model weights. Their loaders read all of them, but in an order that shows no pattern, so they are known by
//! their names.

use std::sync::Arc;

use futures_util::future::join_all;

use super::fetcher::FetchOptions;
use super::object::CachedObject;
use super::scheduler::Priority;
use crate::cache::Admission;
use crate::paths;

const EXTENSIONS: [&str; 5] = [".safetensors", ".pt", ".pth", ".ckpt", ".gguf"];
/// Other numbered files are often a dataset's shards, of which each rank reads its own.
const SHARDED_EXTENSIONS: [&str; 3] = ["safetensors", "bin", "gguf"];
/// How many of the shards that follow a file are prefetched for it, at most.
const LATER_SHARDS: usize = 32;
/// So much of them is prefetched, or half as much as the file has if that is more.
const LATER_BLOCKS: u64 = 256;

pub fn is_weights(key: &str) -> bool {
    let name = paths::split(key).1;
    // Other `.bin` files are often tokens, of which a loader reads only a share.
    let is_pickled_model = name.starts_with("pytorch_model") && name.ends_with(".bin");
    is_pickled_model || EXTENSIONS.iter().any(|extension| name.ends_with(extension))
}

/// The keys that follow one like `model-00002-of-00005.safetensors`.
fn later_shards(key: &str) -> Option<impl Iterator<Item = String>> {
    let (numbered, rest) = key.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let (count, _) = rest.split_once('.').filter(|(_, extension)| SHARDED_EXTENSIONS.contains(extension))?;
    let width = number.len();
    let later = number.parse::<u32>().ok()?.checked_add(1)?..=count.parse().ok()?;
    Some(later.take(LATER_SHARDS).map(move |number| format!("{stem}-{number:0width$}-of-{rest}")))
}

async fn find_later_shards(file: &CachedObject) -> Vec<Arc<CachedObject>> {
    let keys = later_shards(&file.object.key).into_iter().flatten();
    join_all(keys.map(|key| file.in_same_volume(key))).await.into_iter().flatten().collect()
}

/// A failure is met again, and reported, by the read that needs the block.
async fn prefetch(shard: Arc<CachedObject>, blocks: u64) {
    if shard.fits_in_free_space() {
        let _ = shard.fill(0..blocks, &FetchOptions::new(Priority::Prefetch, Admission::Prefetch), |_| true).await;
    }
}

/// For when a cold shard is opened. A loader opens the others next, one by one, to read their headers.
pub async fn prefetch_later_headers(file: Arc<CachedObject>) {
    let shards = find_later_shards(&file).await;
    join_all(shards.into_iter().filter(|shard| shard.blocks() > 0).map(|shard| prefetch(shard, 1))).await;
}

/// For when the last of a shard has been asked for, so that the link does not idle until the loader gets to the next.
pub async fn prefetch_later_weights(file: Arc<CachedObject>) {
    let mut budget = LATER_BLOCKS.max(file.blocks() / 2);
    let mut fetches = Vec::new();
    for shard in find_later_shards(&file).await {
        let blocks = shard.blocks().min(budget);
        budget -= blocks;
        fetches.push(prefetch(shard, blocks));
    }
    join_all(fetches).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn later(key: &str) -> Vec<String> {
        later_shards(key).into_iter().flatten().collect()
    }

    #[test]
    fn later_shards_follow_from_the_name_alone() {
        let expected = ["a-b/model-00010-of-00011.safetensors", "a-b/model-00011-of-00011.safetensors"];
        assert_eq!(later("a-b/model-00009-of-00011.safetensors"), expected);
        assert_eq!(later("m-1-of-4000000000.gguf").len(), LATER_SHARDS);
        for last in ["m-2-of-2.bin", "m-4294967295-of-1.bin", "m-1-of-2.d/m.bin", "best-of-3.bin", "m-1-of-3.pt"] {
            assert_eq!(later(last), [""; 0], "{last}");
        }
    }
}
