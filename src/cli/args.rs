//! The command line's shape.

use std::path::PathBuf;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::{Options, Rate, Span};
use crate::ledger::TransferKind;

/// Mounts object-store buckets through a persistent, verified local cache.
#[derive(Parser)]
#[command(name = "tierfs", version, after_help = "Exit status: 0 done, 1 not done or the check failed, 2 wrong usage.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Report as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Mount a bucket or folder, and return once it serves
    #[command(after_help = "Every flag is also a key in the config file, and a variable such as TIERFS_CACHE_SIZE.")]
    Mount(Box<MountArgs>),
    /// Be a cache node of a group, with no mount; its cache folder then stands for a mount point
    #[command(mut_arg("mountpoint", |arg| arg.hide(true)))]
    Serve(Box<MountArgs>),
    /// Upload what is pending, then unmount
    #[command(visible_alias = "umount")]
    Unmount {
        mountpoint: PathBuf,
        /// Unmount even if it is busy, and leave pending uploads for the next mount
        #[arg(long)]
        force: bool,
    },
    /// Show how much of a tree is cached, and how its mount is doing
    Status {
        /// [default: every mount, with no tree counted]
        path: Option<PathBuf>,
        /// Stop counting the tree after this long
        #[arg(long, value_name = "DURATION", default_value = "10s")]
        scan_time: Span,
        /// Show each node of the cache group instead
        #[arg(long, requires = "path")]
        group: bool,
    },
    /// Fetch files into the cache; exit 0 once all are cached and checked
    #[command(visible_aliases = ["warmup", "prefetch"])]
    Warm(WarmArgs),
    /// Warm trees, keep them from eviction, and freeze their listings
    Pin {
        #[arg(required = true)]
        paths: Vec<PathBuf>,
        /// Unpin by itself after this long
        #[arg(long = "for", visible_alias = "expire", value_name = "DURATION")]
        duration: Option<Span>,
        /// Return at once; see `tierfs jobs`
        #[arg(long)]
        background: bool,
        /// Each stripe on its owner in the cache group
        #[arg(long)]
        group: bool,
        #[command(flatten)]
        job: JobName,
    },
    /// Remove the pins at or below these paths
    Unpin(Paths),
    /// Drop files from the cache; the store is not touched
    Evict(Paths),
    /// Ask the store again about these trees, pinned or not
    Refresh(Paths),
    /// List jobs such as warm-ups, or wait for or cancel one
    Jobs {
        mountpoint: PathBuf,
        #[command(subcommand)]
        action: Option<JobAction>,
    },
    /// Exit 0 once every earlier write below PATH is in the store
    Sync { path: PathBuf },
    /// List what is not in the store yet, or resolve what is stuck
    Uploads {
        path: PathBuf,
        #[command(subcommand)]
        action: Option<UploadAction>,
    },
    /// Hash what is cached again; exit 1 if damage was found
    Verify(VerifyArgs),
    /// Write a tree's names, sizes, versions and digests to a file, or compare two such files
    Snapshot(SnapshotArgs),
    /// Warm and pin a tree, and hard-link it into a plain folder on the cache disk
    Export(ExportArgs),
    /// Show what was moved where, when, and for which job
    Ledger(LedgerArgs),
    /// Sum up each dataset: its owner, its use, and what is past retention. Deletes nothing
    Report {
        /// [default: the only mount]
        path: Option<PathBuf>,
        /// What has not been opened for this long counts as unused
        #[arg(long, value_name = "DURATION", default_value = "30d")]
        unused_for: Span,
    },
    /// Watch throughput, hits, waits, jobs and the busiest files; into a pipe, one interval
    Top {
        /// [default: the only mount]
        path: Option<PathBuf>,
        #[arg(long, value_name = "DURATION", default_value = "1s")]
        interval: Span,
    },
    /// Record a job's I/O, and advise on settings
    Profile(super::profile::ProfileArgs),
    /// Check FUSE, passthrough, limits, the cache disk and the store; takes a mount's path, or the flags of `mount`
    #[command(mut_arg("mountpoint", |arg| arg.hide(true)))]
    Doctor(Box<MountArgs>),
    /// Feed emulated accelerators from a folder, and time a checkpoint burst in it
    Bench(super::bench::BenchArgs),
    /// Work out the bandwidth, cache and requests that a job needs
    Size(super::size::SizeArgs),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    Manpages { folder: PathBuf },
    /// Write a new random secret to a new file, for --group-secret-file or --cache-key-file
    Secret { file: PathBuf },
    /// Have the cache group give up on a node that is gone: its stripes, and its unsent writes
    Release {
        mountpoint: PathBuf,
        /// Its address or id, as `status --group` shows it
        node: String,
    },
}

#[derive(Args)]
pub struct Paths {
    #[arg(required = true)]
    pub paths: Vec<PathBuf>,
    /// On every node of the cache group
    #[arg(long)]
    pub group: bool,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Args)]
pub struct MountArgs {
    /// A TOML file of settings; it can put several sources under one mount point
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args, Default)]
pub struct WarmArgs {
    /// Files or folders in one mount
    #[arg(required_unless_present = "from_file")]
    pub paths: Vec<PathBuf>,
    /// One path a line: absolute, relative to PATH, or a store URL. `-` is standard input
    #[arg(long, value_name = "LIST")]
    pub from_file: Option<PathBuf>,
    /// Only files that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<String>,
    /// No files that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// List the trees and fetch no data
    #[arg(long, group = "mode")]
    pub metadata_only: bool,
    /// Fetch nothing; exit 0 only if all of it is cached
    #[arg(long, group = "mode", conflicts_with = "pin")]
    pub check: bool,
    /// Report the size, whether it fits, and the requests it takes
    #[arg(long, group = "mode")]
    pub dry_run: bool,
    /// Keep a window ahead of readers, in LIST's order
    #[arg(long, group = "mode", requires = "from_file", conflicts_with = "pin")]
    pub follow: bool,
    /// Each stripe on its owner in the cache group
    #[arg(long, conflicts_with_all = ["follow", "metadata_only"])]
    pub group: bool,
    /// Also pin it
    #[arg(long)]
    pub pin: bool,
    /// Unpin by itself after this long
    #[arg(long, value_name = "DURATION", requires = "pin")]
    pub pin_for: Option<Span>,
    /// Return at once; see `tierfs jobs`
    #[arg(long)]
    pub background: bool,
    /// For example 100MB/s
    #[arg(long, value_name = "RATE")]
    pub bandwidth: Option<Rate>,
    /// The files of this snapshot of PATH; exit 1 if any differs from it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["from_file", "group", "follow"])]
    pub snapshot: Option<PathBuf>,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Args, Default)]
pub struct JobName {
    /// For the ledger [default: from TIERFS_JOB, or Slurm's or Kubernetes' variables]
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
}

impl JobName {
    pub fn name(&self) -> Option<String> {
        self.job.clone().or_else(|| crate::ledger::job_in(|name| std::env::var(name).ok()))
    }
}

#[derive(Args)]
pub struct VerifyArgs {
    pub path: PathBuf,
    /// Fetch damaged blocks again
    #[arg(long)]
    pub repair: bool,
    /// Also download what is cached, and compare
    #[arg(long)]
    pub store: bool,
    /// Also check that the tree is exactly this snapshot's, downloading what is not cached
    #[arg(long, value_name = "FILE")]
    pub snapshot: Option<PathBuf>,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct SnapshotArgs {
    #[command(subcommand)]
    pub action: Option<SnapshotAction>,
    /// A folder in a mount
    #[arg(required = true)]
    pub path: Option<PathBuf>,
    #[arg(long, short, value_name = "FILE", required = true)]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Subcommand)]
pub enum SnapshotAction {
    /// List the files that differ; exit 1 if any does
    Diff { old: PathBuf, new: PathBuf },
}

#[derive(Args)]
pub struct ExportArgs {
    /// A folder in a mount
    #[arg(required_unless_present = "release")]
    pub path: Option<PathBuf>,
    /// A new or empty folder on the cache's filesystem
    #[arg(required_unless_present = "release")]
    pub dir: Option<PathBuf>,
    /// Remove this export's links, and unpin its tree
    #[arg(long, value_name = "DIR", conflicts_with = "path")]
    pub release: Option<PathBuf>,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Args)]
pub struct LedgerArgs {
    /// Only what touched this tree [default: the only mount]
    pub path: Option<PathBuf>,
    /// May be repeated
    #[arg(long, value_delimiter = ',')]
    pub kind: Vec<TransferKind>,
    /// Only jobs whose name holds this
    #[arg(long, value_name = "NAME")]
    pub job: Option<String>,
    /// Only what ended within this long
    #[arg(long, value_name = "DURATION")]
    pub since: Option<Span>,
    /// Only failed and partial transfers
    #[arg(long)]
    pub failed: bool,
    /// The latest so many [default: 50, and all of them with --json or --csv]
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Report as CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
}

#[derive(Subcommand)]
pub enum JobAction {
    /// Wait until a job ends, and exit as it would have
    Wait { id: u64 },
    /// Stop a job; what it has fetched stays cached
    Cancel { id: u64 },
}

#[derive(Subcommand)]
pub enum UploadAction {
    /// Upload stuck files as they are, over whatever the store has
    Retry,
    /// Copy the bytes of stuck files into a folder
    Save { folder: PathBuf },
    /// Drop stuck changes, so that the mount shows what the store has
    Discard,
}

pub fn parse(words: Vec<std::ffi::OsString>) -> Cli {
    let with_variable = |arg: clap::Arg| {
        let name = format!("TIERFS_{}", arg.get_id().as_str().to_uppercase());
        // An empty variable counts as unset.
        if std::env::var_os(&name).is_some_and(|value| !value.is_empty()) { arg.env(name).hide_env(true) } else { arg }
    };
    let command = ["mount", "serve", "doctor"]
        .iter()
        .fold(Cli::command(), |cli, name| cli.mut_subcommand(name, |it| it.mut_args(with_variable)));
    Cli::from_arg_matches(&command.get_matches_from(words)).unwrap_or_else(|error| error.exit())
}
