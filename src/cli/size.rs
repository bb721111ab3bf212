//! `size`: what a training job asks of its storage, with each formula shown.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::output::{Output, table};
use super::{CommandResult, UsageError};
use crate::config::{Rate, Size, Span};

/// The longest GET.
const BYTES_PER_GET: f64 = (crate::read::MAX_RUN_BLOCKS * crate::cache::BLOCK_BYTES) as f64;
/// What a cache group places on one node.
const BYTES_PER_STRIPE: f64 = (crate::group::wire::STRIPE_BLOCKS * crate::cache::BLOCK_BYTES) as f64;
/// The smallest part of an upload.
const BYTES_PER_PART: f64 = (8 << 20) as f64;
/// A page of a listing.
const KEYS_PER_LIST: f64 = 1000.0;
/// How much more than an even share the fullest node of a cache group holds.
const IMBALANCE: f64 = 1.15;

#[derive(clap::Args)]
pub struct SizeArgs {
    /// The whole job has this many GPUs.
    #[arg(long, value_name = "N", value_parser = parse_count)]
    gpus: Option<f64>,
    /// Each node has this many GPUs.
    #[arg(long, value_name = "N", value_parser = parse_count, default_value = "8")]
    gpus_per_node: f64,
    /// Each GPU reads this many samples in a step. Give it to get the read bandwidth.
    #[arg(long, value_name = "N", value_parser = parse_count, requires_all = ["gpus", "sample_size", "step_time"])]
    batch: Option<f64>,
    /// One sample is this large.
    #[arg(long, value_name = "SIZE")]
    sample_size: Option<Size>,
    /// One training step takes this long.
    #[arg(long, value_name = "DURATION", requires = "batch")]
    step_time: Option<Span>,
    /// The dataset is this large. Give it to get the cache that each node needs, and the time to fill it.
    #[arg(long, value_name = "SIZE")]
    dataset_size: Option<Size>,
    /// The samples are packed into files of this size. By default each sample is a file.
    #[arg(long, value_name = "SIZE")]
    file_size: Option<Size>,
    /// The model has this many parameters, such as 70B. Give it to get the write bandwidth for checkpoints.
    #[arg(long, visible_alias = "params", value_name = "N", value_parser = parse_count)]
    parameters: Option<f64>,
    /// A checkpoint takes this many bytes for each parameter, for its weight and the optimizer's state.
    #[arg(long, value_name = "N", value_parser = parse_count, default_value = "16")]
    bytes_per_parameter: f64,
    /// Saving a checkpoint may take this long.
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    checkpoint_window: Span,
    /// Multiply the write bandwidth by this factor, for headroom.
    #[arg(long, value_name = "N", value_parser = parse_count, default_value = "2")]
    safety_factor: f64,
    /// One node transfers data to or from the store at this rate.
    #[arg(long, value_name = "RATE", default_value = "1GB/s")]
    store_bandwidth: Rate,
    /// A cache group keeps this many copies of the data.
    #[arg(long, value_name = "N", value_parser = parse_count, default_value = "1")]
    replicas: f64,
}

#[derive(Debug, thiserror::Error)]
#[error("it takes a number above zero, such as 8, 350M, 70B or 7e10")]
struct InvalidCount;

fn parse_count(text: &str) -> Result<f64, InvalidCount> {
    let mut text = text.trim().replace([',', '_'], "").to_uppercase();
    let mut scale = 1.0;
    for (suffix, factor) in [('K', 1e3), ('M', 1e6), ('B', 1e9), ('T', 1e12)] {
        if text.ends_with(suffix) {
            text.pop();
            scale = factor;
            break;
        }
    }
    let number = text.trim().parse::<f64>().map_err(|_| InvalidCount)? * scale;
    if number > 0.0 && number < 1e18 { Ok(number) } else { Err(InvalidCount) }
}

impl SizeArgs {
    fn check(&self) -> Result<(), UsageError> {
        let sizes = [self.sample_size, self.dataset_size, self.file_size];
        let spans = [self.step_time, Some(self.checkpoint_window)];
        if sizes.iter().flatten().any(|size| size.0 == 0) || spans.iter().flatten().any(|span| span.0.is_zero()) {
            return Err(UsageError::ZeroAmount);
        }
        if self.batch.is_none() && self.parameters.is_none() && self.dataset_size.is_none() {
            return Err(UsageError::NothingToSize);
        }
        Ok(())
    }

    fn nodes(&self) -> f64 {
        self.gpus.map_or(1.0, |gpus| (gpus / self.gpus_per_node).ceil())
    }

    fn file_bytes(&self) -> Option<f64> {
        self.file_size.or(self.sample_size).map(|size| size.0 as f64)
    }

    fn checkpoint_bytes(&self) -> Option<f64> {
        self.parameters.map(|parameters| parameters * self.bytes_per_parameter)
    }
}

pub fn size(args: SizeArgs, output: Output) -> CommandResult {
    args.check()?;
    let mut figures = Vec::new();
    if let Some(gpus) = args.gpus {
        let formula = format!("{gpus} GPUs / {} a node", args.gpus_per_node);
        figures.push(Figure::new("nodes", "nodes", args.nodes(), whole, formula));
    }
    figures.extend(read_figures(&args));
    figures.extend(checkpoint_figures(&args));
    figures.extend(cache_figures(&args));
    figures.extend(request_figures(&args));

    let by_key: BTreeMap<&str, &Figure> = figures.iter().map(|figure| (figure.key, figure)).collect();
    let row = |figure: &Figure| [figure.name.to_owned(), figure.text.clone(), figure.formula.clone()];
    output.report(&by_key, || table(["", "needed", "formula"], figures.iter().map(row)));
    Ok(true)
}

/// One result, with the formula that gave it.
#[derive(Serialize)]
struct Figure {
    /// Its name in JSON.
    #[serde(skip)]
    key: &'static str,
    name: &'static str,
    value: f64,
    text: String,
    formula: String,
}

impl Figure {
    fn new(key: &'static str, name: &'static str, value: f64, format: fn(f64) -> String, formula: String) -> Self {
        Self { key, name, value, text: format(value), formula }
    }
}

fn bytes(amount: f64) -> String {
    bytesize::ByteSize(amount as u64).display().si().to_string()
}

fn rate(amount: f64) -> String {
    bytes(amount) + "/s"
}

fn whole(amount: f64) -> String {
    format!("{:.0}", amount.ceil())
}

fn time(seconds: f64) -> String {
    humantime::format_duration(Duration::from_secs(seconds.ceil() as u64)).to_string()
}

fn gets_per_file(file_bytes: f64) -> f64 {
    (file_bytes / BYTES_PER_GET).ceil()
}

fn read_figures(args: &SizeArgs) -> Vec<Figure> {
    let Some(gpus) = args.gpus else { return Vec::new() };
    let Some(batch) = args.batch else { return Vec::new() };
    let Some(sample) = args.sample_size.map(|size| size.0 as f64) else { return Vec::new() };
    let Some(step) = args.step_time.map(|span| span.0.as_secs_f64()) else { return Vec::new() };
    let nodes = args.nodes();
    let file = args.file_bytes().unwrap_or(sample);
    let gets = gets_per_file(file);
    let read = gpus * batch * sample / step;
    vec![
        Figure::new(
            "read_bytes_per_second",
            "read bandwidth",
            read,
            rate,
            format!("{gpus} GPUs x {batch} samples x {} / {step} s", bytes(sample)),
        ),
        Figure::new(
            "node_read_bytes_per_second",
            "  per node",
            read / nodes,
            rate,
            format!("{} / {nodes} nodes", rate(read)),
        ),
        Figure::new(
            "uncached_gets_per_second",
            "  GETs a second, uncached",
            read / file * gets,
            whole,
            format!("{} / {} a file x {gets} a file", rate(read), bytes(file)),
        ),
    ]
}

fn checkpoint_figures(args: &SizeArgs) -> Vec<Figure> {
    let Some(parameters) = args.parameters else { return Vec::new() };
    let Some(checkpoint) = args.checkpoint_bytes() else { return Vec::new() };
    let nodes = args.nodes();
    let window = args.checkpoint_window.0.as_secs_f64();
    let store = args.store_bandwidth.0 as f64;
    let write = checkpoint * args.safety_factor / window;
    vec![
        Figure::new(
            "checkpoint_bytes",
            "checkpoint",
            checkpoint,
            bytes,
            format!("{} billion parameters x {} B", parameters / 1e9, args.bytes_per_parameter),
        ),
        Figure::new(
            "write_bytes_per_second",
            "write bandwidth",
            write,
            rate,
            format!("{} x {} for safety / {window} s", bytes(checkpoint), args.safety_factor),
        ),
        Figure::new(
            "node_write_bytes_per_second",
            "  per node, to its disk",
            write / nodes,
            rate,
            format!("{} / {nodes} nodes", rate(write)),
        ),
        Figure::new(
            "drain_seconds",
            "  until it is in the store",
            checkpoint / nodes / store,
            time,
            format!("{} / ({nodes} nodes x {})", bytes(checkpoint), rate(store)),
        ),
        Figure::new(
            "checkpoint_requests",
            "  PUTs",
            checkpoint / BYTES_PER_PART,
            whole,
            format!("{} / 8 MiB a part", bytes(checkpoint)),
        ),
    ]
}

fn cache_figures(args: &SizeArgs) -> Vec<Figure> {
    let Some(dataset) = args.dataset_size.map(|size| size.0 as f64) else { return Vec::new() };
    let nodes = args.nodes();
    let replicas = args.replicas.min(nodes);
    let store = args.store_bandwidth.0 as f64;
    // Each node also stages its share of two checkpoints.
    let staging = 2.0 * args.checkpoint_bytes().unwrap_or(0.0) / nodes;
    let plus_staging = match args.checkpoint_bytes() {
        Some(checkpoint) => format!(" + 2 checkpoints x {} / {nodes} nodes", bytes(checkpoint)),
        None => String::new(),
    };
    vec![
        Figure::new(
            "node_cache_bytes_alone",
            "cache per node, alone",
            dataset + staging,
            bytes,
            format!("{}{plus_staging}", bytes(dataset)),
        ),
        Figure::new(
            "warm_seconds_alone",
            "  warm-up",
            dataset / store,
            time,
            format!("{} / {}", bytes(dataset), rate(store)),
        ),
        Figure::new(
            "node_cache_bytes_in_group",
            "cache per node, in a group",
            dataset * replicas / nodes * IMBALANCE + staging,
            bytes,
            format!("{} x {replicas} / {nodes} nodes x {IMBALANCE} for imbalance{plus_staging}", bytes(dataset)),
        ),
        Figure::new(
            "warm_seconds_in_group",
            "  warm-up",
            dataset / nodes / store,
            time,
            format!("{} / ({nodes} nodes x {})", bytes(dataset), rate(store)),
        ),
    ]
}

fn request_figures(args: &SizeArgs) -> Vec<Figure> {
    let Some(dataset) = args.dataset_size.map(|size| size.0 as f64) else { return Vec::new() };
    let Some(file) = args.file_bytes() else { return Vec::new() };
    let files = (dataset / file).ceil();
    let gets = gets_per_file(file);
    let stripes = (file / BYTES_PER_STRIPE).ceil();
    let nodes = args.nodes();
    let replicas = args.replicas.min(nodes);
    vec![
        Figure::new("files", "files", files, whole, format!("{} / {}", bytes(dataset), bytes(file))),
        Figure::new("node_inodes_alone", "  inodes per node, alone", files, whole, format!("{files} files x 1 inode")),
        Figure::new(
            "node_inodes_in_group",
            "  inodes per node, in a group",
            files.min(files * stripes * replicas / nodes * IMBALANCE),
            whole,
            format!(
                "{files} x {stripes} stripes a file x {replicas} / {nodes} nodes x {IMBALANCE}, and at most {files}"
            ),
        ),
        Figure::new(
            "warm_requests",
            "  requests to warm them",
            files * gets + (files / KEYS_PER_LIST).ceil(),
            whole,
            format!("{files} x {gets} GETs of up to 16 MiB + 1 LIST per 1,000"),
        ),
    ]
}
