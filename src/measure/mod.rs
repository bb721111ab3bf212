//! Benchmarks that need the crate's insides. `benches/internals.rs` runs them.
//!
//! This exists only with the feature `measure`, which the crate turns on for its own tests and benchmarks. It is no part
//! of the supported interface.

mod opens;

use std::path::PathBuf;

use clap::Parser;

use crate::cache;
use crate::config::{self, Role};
use crate::daemon::Node;

#[derive(Parser)]
enum Benchmark {
    /// Opens, reads and closes cached files from 1 to 64 threads, with no kernel.
    Opens,
    /// Gives the cache of the mount in a config file the rows of this many files, and no files.
    FillIndex { config: PathBuf, files: u64 },
}

pub fn run() -> anyhow::Result<()> {
    // Cargo adds `--bench`.
    let mut arguments: Vec<String> = std::env::args().filter(|argument| argument != "--bench").collect();
    if arguments.len() == 1 {
        arguments.push("opens".into());
    }
    match Benchmark::parse_from(arguments) {
        Benchmark::Opens => opens::print_table(),
        Benchmark::FillIndex { config, files } => {
            let runtime = tokio::runtime::Runtime::new()?;
            let settings = config::read_file(&config)?.settings(Role::Mount)?;
            let (node, _) = runtime.block_on(Node::open(settings, Default::default()))?;
            let root = node.volumes.all()[0].source.store.address("");
            let address_of = |number| format!("{root}{:08}/{:08}", number / 1000, number % 1000);
            let cache = &node.volumes.node().cache;
            crate::runtime::on_own_thread(|io| cache::make_up_files(io, cache, (0..files).map(address_of)))?;
            runtime.block_on(node.close(true));
            Ok(())
        }
    }
}
