//! `size`: what a job asks of its storage, with each formula shown.

use serde::Serialize;

use super::output::{Output, table};
use super::{Outcome, UsageError};
use crate::config::{Rate, Size, Span};

/// The longest GET, the smallest part of an upload, and a page of a listing.
const BYTES_PER_GET: f64 = (crate::read::MAX_RUN_BLOCKS * crate::cache::BLOCK_BYTES) as f64;
const BYTES_PER_PART: f64 = (8 << 20) as f64;
const KEYS_PER_LIST: f64 = 1000.0;

#[derive(clap::Args)]
pub struct SizeArgs {
    /// In the whole job
    #[arg(long, value_name = "N", value_parser = count)]
    gpus: Option<f64>,
    #[arg(long, value_name = "N", value_parser = count, default_value = "8")]
    gpus_per_node: f64,
    /// Samples per GPU and step
    #[arg(long, value_name = "N", value_parser = count, requires_all = ["gpus", "sample_size", "step_time"])]
    batch: Option<f64>,
    #[arg(long, value_name = "SIZE")]
    sample_size: Option<Size>,
    #[arg(long, value_name = "DURATION", requires = "batch")]
    step_time: Option<Span>,
    #[arg(long, value_name = "SIZE")]
    dataset_size: Option<Size>,
    /// Where samples are packed into shards [default: one sample a file]
    #[arg(long, value_name = "SIZE")]
    file_size: Option<Size>,
    /// Of the model, such as 70B
    #[arg(long, visible_alias = "params", value_name = "N", value_parser = count)]
    parameters: Option<f64>,
    /// Weights and the optimizer's state
    #[arg(long, value_name = "N", value_parser = count, default_value = "16")]
    bytes_per_parameter: f64,
    /// The time that saving a checkpoint may take
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    checkpoint_window: Span,
    /// Headroom on the checkpoint's bandwidth
    #[arg(long, value_name = "N", value_parser = count, default_value = "2")]
    safety_factor: f64,
    /// What one node gets from the store
    #[arg(long, value_name = "RATE", default_value = "1GB/s")]
    store_bandwidth: Rate,
    /// In the cache group
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    replicas: f64,
}

fn count(text: &str) -> Result<f64, String> {
    let text = text.trim().replace([',', '_'], "").to_uppercase();
    let scaled = [('K', 1e3), ('M', 1e6), ('B', 1e9), ('T', 1e12)]
        .iter()
        .find_map(|(letter, scale)| Some((text.strip_suffix(*letter)?, *scale)));
    let (digits, scale) = scaled.unwrap_or((&text, 1.0));
    let number =
        digits.trim().parse::<f64>().ok().map(|number| number * scale).filter(|number| *number > 0.0 && *number < 1e18);
    number.ok_or("it takes a number above zero, such as 8, 350M, 70B or 7e10".into())
}

#[derive(Serialize)]
struct Figure {
    name: &'static str,
    value: f64,
    text: String,
    formula: String,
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
    humantime::format_duration(std::time::Duration::from_secs(seconds.ceil() as u64)).to_string()
}

#[derive(Default)]
struct Sheet(Vec<(&'static str, Figure)>);

impl Sheet {
    /// Returns the value.
    fn add(
        &mut self,
        (key, name): (&'static str, &'static str),
        value: f64,
        write: fn(f64) -> String,
        formula: String,
    ) -> f64 {
        self.0.push((key, Figure { name, value, text: write(value), formula }));
        value
    }
}

fn figures(args: &SizeArgs) -> Sheet {
    let (mut sheet, amount) = (Sheet::default(), |size: Option<Size>| size.map(|size| size.0 as f64));
    let nodes = args.gpus.map_or(1.0, |gpus| {
        sheet.add(
            ("nodes", "nodes"),
            (gpus / args.gpus_per_node).ceil(),
            whole,
            format!("{gpus} GPUs / {} a node", args.gpus_per_node),
        )
    });
    let (file, mut on_each_node) = (amount(args.file_size.or(args.sample_size)), Vec::new());
    let gets = |file: f64| (file / BYTES_PER_GET).ceil();
    if let (Some(gpus), Some(batch), Some(sample), Some(step)) =
        (args.gpus, args.batch, amount(args.sample_size), args.step_time.map(|span| span.0.as_secs_f64()))
    {
        let read = sheet.add(
            ("read_bytes_per_second", "read bandwidth"),
            gpus * batch * sample / step,
            rate,
            format!("{gpus} GPUs x {batch} samples x {} / {step} s", bytes(sample)),
        );
        sheet.add(
            ("node_read_bytes_per_second", "  per node"),
            read / nodes,
            rate,
            format!("{} / {nodes} nodes", rate(read)),
        );
        let file = file.unwrap_or(sample);
        sheet.add(
            ("uncached_gets_per_second", "  GETs a second, uncached"),
            read / file * gets(file),
            whole,
            format!("{} / {} a file x {} a file", rate(read), bytes(file), gets(file)),
        );
    }
    if let Some(parameters) = args.parameters {
        let (each, safety, window) =
            (args.bytes_per_parameter, args.safety_factor, args.checkpoint_window.0.as_secs_f64());
        let checkpoint = sheet.add(
            ("checkpoint_bytes", "checkpoint"),
            parameters * each,
            bytes,
            format!("{} billion parameters x {each} B", parameters / 1e9),
        );
        let write = sheet.add(
            ("write_bytes_per_second", "write bandwidth"),
            checkpoint * safety / window,
            rate,
            format!("{} x {safety} for safety / {window} s", bytes(checkpoint)),
        );
        sheet.add(
            ("node_write_bytes_per_second", "  per node, to its disk"),
            write / nodes,
            rate,
            format!("{} / {nodes} nodes", rate(write)),
        );
        let store = args.store_bandwidth.0 as f64;
        sheet.add(
            ("drain_seconds", "  until it is in the store"),
            checkpoint / nodes / store,
            time,
            format!("{} / ({nodes} nodes x {})", bytes(checkpoint), rate(store)),
        );
        sheet.add(
            ("checkpoint_requests", "  PUTs"),
            checkpoint / BYTES_PER_PART,
            whole,
            format!("{} / 8 MiB a part", bytes(checkpoint)),
        );
        on_each_node
            .push((2.0 * checkpoint / nodes, format!(" + 2 checkpoints x {} / {nodes} nodes", bytes(checkpoint))));
    }
    if let Some(dataset) = amount(args.dataset_size) {
        let ((staging, plus), replicas, store) =
            (on_each_node.pop().unwrap_or_default(), args.replicas.min(nodes), args.store_bandwidth.0 as f64);
        sheet.add(
            ("node_cache_bytes_alone", "cache per node, alone"),
            dataset + staging,
            bytes,
            format!("{}{plus}", bytes(dataset)),
        );
        sheet.add(
            ("warm_seconds_alone", "  warm-up"),
            dataset / store,
            time,
            format!("{} / {}", bytes(dataset), rate(store)),
        );
        sheet.add(
            ("node_cache_bytes_in_group", "cache per node, in a group"),
            dataset * replicas / nodes * 1.15 + staging,
            bytes,
            format!("{} x {replicas} / {nodes} nodes x 1.15 for imbalance{plus}", bytes(dataset)),
        );
        sheet.add(
            ("warm_seconds_in_group", "  warm-up"),
            dataset / nodes / store,
            time,
            format!("{} / ({nodes} nodes x {})", bytes(dataset), rate(store)),
        );
        if let Some(file) = file {
            let files = sheet.add(
                ("files", "files"),
                (dataset / file).ceil(),
                whole,
                format!("{} / {}", bytes(dataset), bytes(file)),
            );
            sheet.add(
                ("warm_requests", "  requests to warm them"),
                files * gets(file) + (files / KEYS_PER_LIST).ceil(),
                whole,
                format!("{files} x {} GETs of up to 16 MiB + 1 LIST per 1,000", gets(file)),
            );
        }
    }
    sheet
}

pub fn size(args: SizeArgs, output: Output) -> Outcome {
    let (sizes, spans) =
        ([args.sample_size, args.dataset_size, args.file_size], [args.step_time, Some(args.checkpoint_window)]);
    if sizes.iter().flatten().any(|size| size.0 == 0) || spans.iter().flatten().any(|span| span.0.is_zero()) {
        return Err(UsageError("sizes and durations must be above zero".into()).into());
    }
    if args.batch.is_none() && args.parameters.is_none() && args.dataset_size.is_none() {
        return Err(UsageError("give --parameters for checkpoints, --dataset-size for the cache, or --gpus, --batch, --sample-size and --step-time for reads".into()).into());
    }
    let Sheet(figures) = figures(&args);
    let by_key: std::collections::BTreeMap<_, _> = figures.iter().map(|(key, figure)| (key, figure)).collect();
    output.report(&by_key, || {
        table(
            ["", "needed", "formula"],
            figures.iter().map(|(_, it)| [it.name.to_owned(), it.text.clone(), it.formula.clone()]),
        )
    });
    Ok(true)
}
