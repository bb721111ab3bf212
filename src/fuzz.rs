//! Feeds bytes to every parser that this crate wrote. None may panic. Only tests and the fuzzer have it.

use crate::group::wire::{CallEnvelope, GetBlocks, Replicate};
use crate::{control, jobs, namespace, snapshot, store, write};

/// The first byte picks the parser.
pub fn parse(bytes: &[u8]) {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let text = String::from_utf8_lossy(bytes);
    match choice % 7 {
        0 => read_snapshot(bytes),
        1 => read_snapshot(snapshot::with_checks(&text).as_bytes()),
        2 => jobs::fuzz_list(bytes),
        3 => {
            if let Ok(CallEnvelope::Blocks(GetBlocks { range, .. }) | CallEnvelope::Replicate(Replicate(range))) =
                serde_json::from_slice(bytes)
            {
                assert!(!range.is_valid() || range.bytes() > 0);
            }
        }
        4 => {
            let _ = control::decode::<control::request::AnyRequest>(bytes);
        }
        5 => {
            write::fuzz_record(bytes);
            let _ = postcard::from_bytes::<namespace::FileInfo>(bytes);
        }
        _ => {
            let keys = text.lines().map(|key| store::Listed {
                key: key.into(),
                version: store::ObjectVersion::new("", 1),
                ..Default::default()
            });
            namespace::fuzz_keys(store::fuzz_page(bytes).unwrap_or_else(|| keys.collect()));
        }
    }
}

fn read_snapshot(bytes: &[u8]) {
    if let Ok(reader) = snapshot::SnapshotReader::new(bytes) {
        for _item in reader {}
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_mutation_of_the_seeds_panics() {
        let seeds = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz/seeds")).unwrap();
        let seeds: Vec<_> = seeds.map(|entry| std::fs::read(entry.unwrap().path()).unwrap()).collect();
        assert!(seeds.len() >= 7);
        for seed in seeds {
            let mut random = fastrand::Rng::with_seed(1);
            for changes in (0..4).cycle().take(2000) {
                let mut bytes = seed.clone();
                for _ in 0..changes {
                    bytes[random.usize(1..seed.len())] = seed[random.usize(..seed.len())];
                }
                super::parse(&bytes);
            }
        }
    }
}
