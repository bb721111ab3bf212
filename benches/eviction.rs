//! Replays traces of file opens against every eviction policy, and prints the hit rates.
//! It exits with 1 if `epoch` misses one of its targets.

#[path = "../src/cache/policy/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the crate uses more of it, and its unit tests have no harness here")]
mod policy;

use std::collections::{BTreeSet, HashMap};
use std::process::ExitCode;

use clap::ValueEnum;
use fastrand::Rng;
use policy::{Eviction, FRONT_FILES, Nanos, Policy, QueueActivity, Rank, RecentUses, Usage};

const FILES: u32 = 20_000;
const BETWEEN_OPENS: Nanos = 1_000_000;

/// A cache of equal files, which tells its policy what the real one does.
struct Cache {
    policy: &'static dyn Policy,
    queue: BTreeSet<(Rank, u32)>,
    activity: QueueActivity,
    /// Of the files that are not cached.
    history: HashMap<u32, RecentUses>,
    files: HashMap<u32, Usage>,
    capacity: usize,
    opens: u64,
}

impl Cache {
    fn new(eviction: Eviction, capacity: usize) -> Self {
        Self {
            policy: eviction.policy(),
            queue: BTreeSet::new(),
            activity: QueueActivity::default(),
            history: HashMap::new(),
            files: HashMap::new(),
            capacity,
            opens: 0,
        }
    }

    fn open(&mut self, file: u32) -> bool {
        self.opens += 1;
        let now = self.opens as Nanos * BETWEEN_OPENS;
        let cached = self.files.get(&file).copied();
        if let Some(usage) = &cached {
            if self.queue.iter().take(FRONT_FILES).any(|(_, queued)| *queued == file) {
                self.activity.front_last_hit = Some(now);
            }
            self.queue.remove(&(self.policy.rank(usage), file));
        } else if !self.admits(file, now) {
            return false;
        }
        let before = cached.unwrap_or(Usage { admitted: now, ..Usage::default() });
        let usage = Usage { last_used: now, uses: before.uses + 1, ..before };
        self.queue.insert((self.policy.rank(&usage), file));
        self.files.insert(file, usage);
        cached.is_some()
    }

    /// Evicts a file for it if it must.
    fn admits(&mut self, file: u32, now: Nanos) -> bool {
        let uses = self.history.entry(file).or_default();
        uses.record_open(now, self.opens);
        if let Some(&(_, victim)) = self.queue.first().filter(|_| self.files.len() >= self.capacity) {
            let usage = self.files[&victim];
            if !self.policy.replaces(&usage, self.activity, uses.earlier(), now) {
                return false;
            }
            self.queue.pop_first();
            self.files.remove(&victim);
            self.history.entry(victim).or_default().record_last_use(usage.last_used);
        }
        self.history.remove(&file);
        true
    }
}

struct Trace {
    name: String,
    cache_files: u32,
    warm_up: Vec<u32>,
    measured: Vec<u32>,
    /// The best possible hit rate, where it is known.
    bound: Option<f64>,
}

impl Trace {
    fn hit_percent(&self, eviction: Eviction) -> f64 {
        let mut cache = Cache::new(eviction, self.cache_files as usize);
        for &file in &self.warm_up {
            cache.open(file);
        }
        100.0 * self.measured.iter().filter(|&&file| cache.open(file)).count() as f64 / self.measured.len() as f64
    }
}

fn epochs(dataset: u32, count: usize, mut shuffle: Option<&mut Rng>) -> Vec<u32> {
    let epoch = |_| {
        let mut order: Vec<u32> = (dataset * FILES..(dataset + 1) * FILES).collect();
        if let Some(random) = &mut shuffle {
            random.shuffle(&mut order);
        }
        order
    };
    (0..count).flat_map(epoch).collect()
}

/// The first job opens `speed` files for each one of the second's.
fn two_jobs(speed: usize, count: usize, random: &mut Rng) -> Vec<u32> {
    let fast = epochs(0, count * speed, Some(random));
    let slow = epochs(1, count, Some(random));
    fast.chunks(speed).zip(slow).flat_map(|(fast, slow)| fast.iter().copied().chain([slow])).collect()
}

fn zipf(exponent: f64, opens: usize, random: &mut Rng) -> Vec<u32> {
    let weights = (1..=FILES).map(|rank| f64::from(rank).powf(-exponent));
    let totals: Vec<f64> =
        weights.scan(0.0, |sum, weight| Some(std::mem::replace(sum, *sum + weight) + weight)).collect();
    let draw = |point: f64| totals.partition_point(|&total| total < point * totals[totals.len() - 1]) as u32;
    std::iter::repeat_with(|| draw(random.f64())).take(opens).collect()
}

fn traces(random: &mut Rng) -> Vec<Trace> {
    let mut traces = Vec::new();
    let mut add = |name: String, percent: u32, warm_up, measured, bound| {
        traces.push(Trace { name, cache_files: FILES / 100 * percent, warm_up, measured, bound });
    };
    for percent in [10, 50, 90] {
        let bound = Some(percent.into());
        add(
            format!("shuffled epochs, {percent}% cache"),
            percent,
            epochs(0, 1, Some(random)),
            epochs(0, 5, Some(random)),
            bound,
        );
        add(format!("fixed-order epochs, {percent}% cache"), percent, epochs(0, 1, None), epochs(0, 5, None), bound);
    }
    add("two jobs, 50% cache".into(), 100, two_jobs(1, 1, random), two_jobs(1, 5, random), Some(50.0));
    add(
        "two jobs, one three times as fast, 50% cache".into(),
        100,
        two_jobs(3, 2, random),
        two_jobs(3, 4, random),
        Some(75.0),
    );
    let mut switches = |datasets: &[u32]| -> Vec<u32> {
        let (&last, earlier) = datasets.split_last().expect("there is a dataset");
        earlier
            .iter()
            .map(|&dataset| (dataset, 4))
            .chain([(last, 2)])
            .flat_map(|(dataset, count)| epochs(dataset, count, Some(random)))
            .collect()
    };
    let to_new = switches(&[0, 1]);
    let to_old = switches(&[1, 0, 1]);
    add("third epoch after a switch, 50% cache".into(), 50, to_new, epochs(1, 1, Some(random)), Some(50.0));
    add("third epoch after a switch back, 50% cache".into(), 50, to_old, epochs(1, 1, Some(random)), Some(50.0));
    for exponent in [0.8, 1.1] {
        add(
            format!("Zipf {exponent}, 10% cache"),
            10,
            zipf(exponent, 50_000, random),
            zipf(exponent, 200_000, random),
            None,
        );
    }
    traces
}

fn main() -> ExitCode {
    let policies = Eviction::value_variants();
    let names: Vec<_> =
        policies.iter().map(|policy| policy.to_possible_value().unwrap().get_name().to_owned()).collect();
    println!("| hit rate (%) | bound | {} |", names.join(" | "));
    println!("|---|---:|{}", "---:|".repeat(policies.len()));
    let mut missed = Vec::new();
    for trace in traces(&mut Rng::with_seed(1)) {
        let hits: Vec<_> = policies.iter().map(|&policy| trace.hit_percent(policy)).collect();
        let cells: Vec<_> = hits.iter().map(|percent| format!("{percent:.1}")).collect();
        let bound = trace.bound.map(|bound| format!("{bound:.0}")).unwrap_or_default();
        println!("| {} | {bound} | {} |", trace.name, cells.join(" | "));
        let target = trace.bound.map_or(hits[Eviction::Lru as usize] - 3.0, |bound| bound - 5.0);
        if hits[Eviction::Epoch as usize] < target {
            missed.push(trace.name);
        }
    }
    for name in &missed {
        eprintln!("epoch missed its target on: {name}");
    }
    ExitCode::from(u8::from(!missed.is_empty()))
}
