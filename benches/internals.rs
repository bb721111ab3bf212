//! Benchmarks that need the crate's insides, and so are in `src/measure`.

fn main() -> anyhow::Result<()> {
    tierfs::measure::run()
}
