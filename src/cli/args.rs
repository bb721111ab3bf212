//! The command line's shape, with its help texts and examples.
//!
//! A new command also needs a place in one of the groups in `help`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, Args, FromArgMatches, Parser, Subcommand};

use super::bench::BenchArgs;
use super::help::{self, examples};
use super::profile::ProfileArgs;
use super::size::SizeArgs;
use crate::config::{Options, Rate, Span};
use crate::ledger::TransferKind;

const EPILOGUE: &str = "\n\nRun `tierfs COMMAND --help` for a command's flags and examples.\n\
    The exit status is 0 if the command succeeded, 1 if it or its check failed, and 2 if it was used wrongly.";
const SETTINGS_NOTE: &str =
    "\n\nEvery flag is also a key in the config file, and a variable such as TIERFS_CACHE_SIZE.";
/// The commands whose flags can also be given as `TIERFS_*` variables.
pub const COMMANDS_WITH_SETTINGS: [&str; 3] = ["mount", "serve", "doctor"];

/// Mount object-store buckets through a persistent, verified local cache.
#[derive(Parser)]
#[command(name = "tierfs", version, after_help = examples(
    "# Mount a bucket, fetch a dataset before training, and unmount afterwards.
     tierfs mount s3://bucket/prefix /mnt/data --cache-dir /nvme/tierfs
     tierfs warm /mnt/data/train
     tierfs unmount /mnt/data"
) + EPILOGUE)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the report as JSON.
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Mount a bucket or a folder, and return once the mount is ready.
    #[command(after_help = examples(
        "# Mount a prefix of a bucket, with the cache on a local disk.
         tierfs mount s3://bucket/prefix /mnt/data --cache-dir /nvme/tierfs --cache-size 500GiB
         # Mount a bucket of an S3-compatible server, read-only.
         tierfs mount s3://bucket /mnt/data --endpoint-url http://localhost:9000 --read-only
         # Mount the sources that a config file lists.
         tierfs mount --config /etc/tierfs/data.toml /mnt/data"
    ) + SETTINGS_NOTE)]
    Mount(Box<MountArgs>),

    /// Contribute this node's disk to a cache group, without mounting anything.
    #[command(mut_arg("mountpoint", |arg| arg.hide(true)), after_help = examples(
        "# Join the group that node1 is in.
         tierfs serve s3://bucket --cache-dir /nvme/tierfs --group-secret-file /etc/tierfs/secret --peers node1
         # Other commands then take the cache folder in place of a mount point.
         tierfs status /nvme/tierfs --group"
    ) + SETTINGS_NOTE)]
    Serve(Box<MountArgs>),

    /// Upload the pending writes, and then unmount.
    #[command(visible_alias = "umount", after_help = examples(
        "# If a write cannot be uploaded, this exits 1 and leaves the mount as it is.
         tierfs unmount /mnt/data
         # Unmount now. The next mount uploads what is left.
         tierfs unmount /mnt/data --force"
    ))]
    Unmount {
        /// Unmount this mount point. For a node that runs `tierfs serve`, give its cache folder.
        mountpoint: PathBuf,
        /// Unmount even if the mount is busy, and leave the pending uploads for the next mount.
        #[arg(long)]
        force: bool,
    },

    /// Read the config file again, and apply it to the running mount.
    #[command(after_help = examples(
        "# List what has changed. If the file is wrong, this exits 1 and changes nothing. SIGHUP reloads too.
         tierfs reload /mnt/data"
    ))]
    Reload {
        /// Reload this mount point. For a node that runs `tierfs serve`, give its cache folder.
        mountpoint: PathBuf,
    },

    /// Hand a live mount to the program that is now installed. Programs see only a pause.
    #[command(after_help = examples(
        "# After an upgrade. If the new program does not start, the old one serves on, and this exits 1.
         tierfs restart /mnt/data"
    ))]
    Restart {
        /// Restart the daemon of this mount point. For a node that runs `tierfs serve`, give its cache folder.
        mountpoint: PathBuf,
    },

    /// Show how much of a tree is cached, and the state of its mount.
    #[command(after_help = examples(
        "# See how much of a dataset is cached.
         tierfs status /mnt/data/train
         # See the health of each node of the cache group.
         tierfs status /mnt/data --group"
    ))]
    Status {
        /// Count this file or folder. Without it, every mount is shown and no tree is counted.
        path: Option<PathBuf>,
        /// Stop counting the tree after this long, and report what has been counted.
        #[arg(long, value_name = "DURATION", default_value = "10s")]
        scan_time: Span,
        /// Show each node of the mount's cache group instead.
        #[arg(long, requires = "path")]
        group: bool,
    },

    /// Fetch files into the cache, and exit 0 once all are cached and checked.
    #[command(visible_aliases = ["warmup", "prefetch"], after_help = examples(
        "# Fetch a dataset before a training job starts.
         tierfs warm /mnt/data/train
         # Fetch only some files, and limit the download rate.
         tierfs warm /mnt/data --include '*.tar' --exclude old --bandwidth 200MB/s
         # Fetch just ahead of a data loader whose order is known.
         tierfs warm /mnt/data/train --follow --background --from-file epoch-order.txt"
    ))]
    Warm(WarmArgs),

    /// Warm trees, and protect them from eviction. The mount's owner also freezes their listings.
    #[command(after_help = examples(
        "# Keep a dataset in the cache for a week.
         tierfs pin /mnt/data/train --for 7d"
    ))]
    Pin(PinArgs),

    /// Remove the pins at or below the given paths.
    #[command(after_help = examples(
        "# The files stay cached, but can be evicted again.
         tierfs unpin /mnt/data/train"
    ))]
    Unpin(TreeArgs),

    /// Drop files from the cache. The store is not changed.
    #[command(after_help = examples(
        "# This exits 1 if some of the files are pinned.
         tierfs evict /mnt/data/train
         # Drop them on every node of the cache group.
         tierfs evict /mnt/data/train --group"
    ))]
    Evict(TreeArgs),

    /// Ask the store again what trees contain, even if they are pinned.
    #[command(after_help = examples(
        "# Show the changes that others have made in the bucket.
         tierfs refresh /mnt/data/train"
    ))]
    Refresh(TreeArgs),

    /// List background jobs such as warm-ups, or wait for one or cancel it.
    #[command(after_help = examples(
        "# List the jobs, and then wait for the one whose id is 1.
         tierfs jobs /mnt/data
         tierfs jobs /mnt/data wait 1"
    ))]
    Jobs {
        /// Use the mount that this path is in.
        mountpoint: PathBuf,
        #[command(subcommand)]
        action: Option<JobAction>,
    },

    /// Wait until every earlier write in a tree is in the store.
    #[command(after_help = examples(
        "# If a write cannot be uploaded, this names the file and exits 1.
         tierfs sync /mnt/data/runs/1
         # Wait only for what one Slurm job has written.
         tierfs sync /mnt/data --job slurm:4711"
    ))]
    Sync {
        /// Wait for the writes at or below this path.
        path: PathBuf,
        /// Wait only for the writes of this training job. slurm:ID stands for slurm:ID:NAME too.
        #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        job: Option<String>,
    },

    /// List the changes that are not in the store yet, or resolve the stuck ones.
    #[command(after_help = examples(
        "# See what is pending, and why.
         tierfs uploads /mnt/data
         # Resolve a conflict: keep a copy of your version, and accept the store's.
         tierfs uploads /mnt/data/config.json save ~/rescue
         tierfs uploads /mnt/data/config.json discard"
    ))]
    Uploads {
        /// Take the changes below this folder. If it is a file, take its change even if that is not stuck.
        path: PathBuf,
        #[command(subcommand)]
        action: Option<UploadAction>,
    },

    /// Hash the cached blocks of a tree again, and exit 1 if any is damaged.
    #[command(after_help = examples(
        "# Check what is cached, and fetch the damaged blocks again.
         tierfs verify /mnt/data/train --repair
         # Check that the tree is exactly what a snapshot recorded.
         tierfs verify /mnt/data/train --snapshot train-v1"
    ))]
    Verify(VerifyArgs),

    /// Record a tree's names, sizes, versions and digests in a file, or compare two such files.
    #[command(after_help = examples(
        "# Record a dataset, and later mount exactly those bytes.
         tierfs snapshot /mnt/data/train -o train-v1
         tierfs mount --snapshot train-v1 /mnt/v1"
    ))]
    Snapshot(SnapshotArgs),

    /// Warm and pin a tree, and hard-link its files into an ordinary folder.
    #[command(after_help = examples(
        "# A data loader can then read /nvme/train without going through FUSE.
         tierfs export /mnt/data/train /nvme/train
         # Remove the export.
         tierfs export --release /nvme/train"
    ))]
    Export(ExportArgs),

    /// Show what was transferred, when, and for which training job.
    #[command(after_help = examples(
        "# Show the latest 50 records.
         tierfs ledger /mnt/data
         # List the last day's uploads as CSV.
         tierfs ledger /mnt/data/runs --kind drain --since 1d --csv"
    ))]
    Ledger(LedgerArgs),

    /// Show each dataset's owner, its use, and what is past retention. Nothing is deleted.
    #[command(after_help = examples(
        "# Find the datasets that have not been opened for two weeks.
         tierfs report /mnt/data --unused-for 14d"
    ))]
    Report {
        /// Report on the datasets at this path. It can be left out if there is only one mount.
        path: Option<PathBuf>,
        /// Count as unused what has not been opened for this long.
        #[arg(long, value_name = "DURATION", default_value = "30d")]
        unused_for: Span,
    },

    /// Watch a mount's throughput, cache hits, waiting readers and busiest files.
    #[command(after_help = examples(
        "# Watch until you press q.
         tierfs top /mnt/data
         # With --json, or if the output goes to a pipe, it reports one interval and exits.
         tierfs top /mnt/data --interval 5s --json"
    ))]
    Top {
        /// Watch the mount that this path is in. It can be left out if there is only one mount.
        path: Option<PathBuf>,
        /// Measure over intervals of this length, from 100ms to 10s.
        #[arg(long, value_name = "DURATION", default_value = "1s")]
        interval: Span,
    },

    /// Record how a training job uses a mount, and suggest settings.
    #[command(after_help = examples(
        "# Record a job that is already running, and list the files that it reads.
         tierfs profile /mnt/data --for 2m --list seen.txt
         # Run a command, and record until it ends.
         tierfs profile /mnt/data -- python train.py"
    ))]
    Profile(ProfileArgs),

    /// Check FUSE, passthrough, limits, the cache disks and the store.
    #[command(mut_arg("mountpoint", |arg| arg.hide(true)), after_help = examples(
        "# Before mounting, give it the source and the flags of `tierfs mount`.
         tierfs doctor s3://bucket --cache-dir /nvme/tierfs
         # On a store that is new to you, try writing too.
         tierfs doctor s3://bucket --endpoint-url https://store.example --write
         # For an existing mount, give it a path in the mount.
         tierfs doctor /mnt/data"
    ))]
    Doctor {
        /// Also try each kind of write in a scratch folder of the store, and show what it supports.
        #[arg(long)]
        write: bool,

        #[command(flatten)]
        mount: Box<MountArgs>,
    },

    /// Measure how many emulated accelerators a folder can feed, and how fast it takes a checkpoint.
    #[command(after_help = examples(
        "# Run every workload, and write a report with charts.
         tierfs bench /mnt/data --html report.html
         # Exit 1 unless cached data keeps 8 accelerators busy.
         tierfs bench /mnt/data --workload resnet50 --accelerators 8 --target warm"
    ))]
    Bench(BenchArgs),

    /// Calculate the bandwidth, cache and requests that a training job needs.
    #[command(after_help = examples(
        "# Calculate the read bandwidth, and the cache for each node.
         tierfs size --gpus 512 --batch 400 --sample-size 115kB --step-time 224ms --dataset-size 20TB
         # Calculate the write bandwidth for checkpoints.
         tierfs size --gpus 512 --parameters 70B"
    ))]
    Size(SizeArgs),

    /// Print the script that completes tierfs commands in a shell.
    #[command(after_help = examples(
        "# Install the completions for bash.
         tierfs completions bash > /etc/bash_completion.d/tierfs"
    ))]
    Completions {
        /// Print the script for this shell.
        shell: clap_complete::Shell,
    },

    /// Write the manual pages into a folder.
    #[command(after_help = examples(
        "# Install the pages for all users.
         tierfs manpages /usr/local/share/man/man1"
    ))]
    Manpages {
        /// Write the pages into this folder, which is made if it is missing.
        folder: PathBuf,
    },

    /// Make a random secret for --group-secret-file or --cache-key-file.
    #[command(after_help = examples(
        "# Make a cache group's secret, which you then copy to each node.
         tierfs secret /etc/tierfs/secret"
    ))]
    Secret {
        /// Write the secret to this file, which must not exist yet.
        file: PathBuf,
    },

    /// Have the cache group give up on a node that is gone, and on the writes that it has not sent.
    #[command(after_help = examples(
        "# Other nodes take over its stripes, and stop waiting for its writes.
         tierfs release /mnt/data 10.0.0.7:7420"
    ))]
    Release {
        /// Use the cache group of the mount that this path is in.
        mountpoint: PathBuf,
        /// Release the node with this address or id, as `tierfs status --group` shows it.
        node: String,
    },
}

#[derive(Args)]
pub struct TreeArgs {
    /// Act on these files, and on everything below these folders.
    #[arg(required = true)]
    pub paths: Vec<PathBuf>,
    /// Do it on every node of the cache group.
    #[arg(long)]
    pub group: bool,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Args)]
pub struct MountArgs {
    /// Read settings from this TOML file, which can put several sources under one mount point.
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Give flags as mount(8) takes them, as in ro,allow_other,uid=alice,cache_dir=/nvme/tierfs.
    // It is here for the help. `helper::expand_options` has replaced it by flags before it is parsed.
    #[arg(short = 'o', value_name = "OPTIONS")]
    mount_options: Vec<String>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args, Default)]
pub struct WarmArgs {
    /// Warm these files and folders, which must all be in one mount.
    #[arg(required_unless_present = "from_file")]
    pub paths: Vec<PathBuf>,
    /// Warm the paths in LIST, or in standard input for `-`. Each line is absolute, relative to PATH, or a store URL.
    #[arg(long, value_name = "LIST")]
    pub from_file: Option<PathBuf>,
    /// Warm only the files that match this glob, relative to PATH. It may be repeated.
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<String>,
    /// Leave out the files that match this glob, relative to PATH. It may be repeated.
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// List the folders, and fetch no data.
    #[arg(long, group = "mode")]
    pub metadata_only: bool,
    /// Fetch no data, and exit 0 only if all the files are cached and intact.
    #[arg(long, group = "mode", conflicts_with = "pin")]
    pub check: bool,
    /// Fetch no data, and report the size and the number of requests. Exit 1 if the files do not fit.
    #[arg(long, group = "mode")]
    pub dry_run: bool,
    /// Fetch just ahead of the readers, in the order of LIST. The files need not all fit in the cache.
    #[arg(long, group = "mode", requires = "from_file", conflicts_with = "pin")]
    pub follow: bool,
    /// Have each node of the cache group fetch its own share.
    #[arg(long, conflicts_with_all = ["follow", "metadata_only"])]
    pub group: bool,
    /// Also pin the files, which protects them from eviction.
    #[arg(long)]
    pub pin: bool,
    /// Let the pin expire after this long.
    #[arg(long, value_name = "DURATION", requires = "pin")]
    pub pin_for: Option<Span>,
    /// Print the warm-up's id for `tierfs jobs`, and return without waiting for it.
    #[arg(long)]
    pub background: bool,
    /// Limit this warm-up to a download rate, such as 100MB/s.
    #[arg(long, value_name = "RATE")]
    pub bandwidth: Option<Rate>,
    /// Warm the files that this snapshot of PATH lists, and exit 1 if any differs from it.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["from_file", "group", "follow"])]
    pub snapshot: Option<PathBuf>,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Args)]
pub struct PinArgs {
    /// Pin these files and folders, which must all be in one mount.
    #[arg(required = true)]
    pub paths: Vec<PathBuf>,
    /// Let the pin expire after this long. Otherwise it lasts until `tierfs unpin`.
    #[arg(long = "for", visible_alias = "expire", value_name = "DURATION")]
    pub duration: Option<Span>,
    /// Print the warm-up's id for `tierfs jobs`, and return without waiting for it.
    #[arg(long)]
    pub background: bool,
    /// Have programs read this one folder with no FUSE in the way, at the same path. It is read-only until it is
    /// unpinned. The daemon needs CAP_SYS_ADMIN.
    #[arg(long, conflicts_with = "group")]
    pub native: bool,
    /// Have each node of the cache group fetch and pin its own share.
    #[arg(long)]
    pub group: bool,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Args, Default)]
pub struct JobName {
    /// Name this training job in the ledger. The default is TIERFS_JOB, or comes from Slurm or Kubernetes.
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
    /// Check this file, or everything below this folder.
    pub path: PathBuf,
    /// Fetch the damaged blocks again at once. The command still exits 1 if there were any.
    #[arg(long)]
    pub repair: bool,
    /// Also download the data that is cached, and compare the two.
    #[arg(long)]
    pub store: bool,
    /// Also check that the tree is exactly what this snapshot records. This downloads what is not cached.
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
    /// Record this folder of a mount. What is not cached is downloaded, in order to hash it.
    #[arg(required = true)]
    pub path: Option<PathBuf>,
    /// Write the snapshot to this file, and replace what is there.
    #[arg(long, short, value_name = "FILE", required = true)]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Subcommand)]
pub enum SnapshotAction {
    /// List the files that differ between two snapshots, and exit 1 if there are any.
    #[command(after_help = examples(
        "# See what has been added, removed or changed since train-v1.
         tierfs snapshot diff train-v1 train-v2"
    ))]
    Diff {
        /// Compare from this snapshot. A file that only it has counts as removed.
        old: PathBuf,
        /// Compare to this snapshot. A file that only it has counts as added.
        new: PathBuf,
    },
}

#[derive(Args)]
pub struct ExportArgs {
    /// Export this folder of a mount.
    #[arg(required_unless_present = "release")]
    pub path: Option<PathBuf>,
    /// Make the links in this folder, which must be new or empty, and on the same filesystem as the cache.
    #[arg(required_unless_present = "release")]
    pub dir: Option<PathBuf>,
    /// Remove the links of the export in this folder, and unpin its tree.
    #[arg(long, value_name = "DIR", conflicts_with = "path")]
    pub release: Option<PathBuf>,
    #[command(flatten)]
    pub job: JobName,
}

#[derive(Args)]
pub struct LedgerArgs {
    /// Show only the transfers that touched this tree. It can be left out if there is only one mount.
    pub path: Option<PathBuf>,
    /// Show only this kind of record. It may be repeated.
    #[arg(long, value_delimiter = ',')]
    pub kind: Vec<TransferKind>,
    /// Show only the training jobs whose name contains this text.
    #[arg(long, value_name = "NAME")]
    pub job: Option<String>,
    /// Show only the transfers that ended at most this long ago.
    #[arg(long, value_name = "DURATION")]
    pub since: Option<Span>,
    /// Show only the transfers that failed, wholly or in part.
    #[arg(long)]
    pub failed: bool,
    /// Show only the latest N records. The default is 50, or all of them with --json or --csv.
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Print the records as CSV.
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
}

#[derive(Subcommand)]
pub enum JobAction {
    /// Wait until a background job ends, and exit as its command would have.
    #[command(after_help = examples(
        "# Start a warm-up, which prints its id, and wait for it later.
         tierfs warm /mnt/data/train --background
         tierfs jobs /mnt/data wait 1"
    ))]
    Wait {
        /// Wait for the job with this id, as `tierfs jobs` shows it.
        id: u64,
    },
    /// Stop a background job. What it has fetched stays in the cache.
    #[command(after_help = examples(
        "# Stop the job whose id is 1.
         tierfs jobs /mnt/data cancel 1"
    ))]
    Cancel {
        /// Stop the job with this id, as `tierfs jobs` shows it.
        id: u64,
    },
}

#[derive(Subcommand)]
pub enum UploadAction {
    /// Upload the stuck files as they are, and overwrite what the store has.
    #[command(after_help = examples(
        "# Resolve a conflict in favour of your version.
         tierfs uploads /mnt/data/config.json retry"
    ))]
    Retry,
    /// Copy the stuck files into a folder, so that you still have them after a discard.
    #[command(after_help = examples(
        "# Keep a copy of every stuck file.
         tierfs uploads /mnt/data save ~/rescue"
    ))]
    Save {
        /// Put each copy in this folder, under its path from the mount point. Nothing is overwritten.
        folder: PathBuf,
    },
    /// Drop the stuck changes, so that the mount shows what the store has.
    #[command(after_help = examples(
        "# Resolve a conflict in favour of the store's version.
         tierfs uploads /mnt/data/config.json discard"
    ))]
    Discard,
}

/// Prints the help or a usage error and exits, if that is what the arguments come to.
pub fn parse(arguments: Vec<OsString>) -> Cli {
    let mut command = help::command();
    for name in COMMANDS_WITH_SETTINGS {
        command = command.mut_subcommand(name, |subcommand| subcommand.mut_args(with_variable));
    }
    Cli::from_arg_matches(&command.get_matches_from(arguments)).unwrap_or_else(|error| error.exit())
}

/// Lets a flag take its value from a `TIERFS_*` variable. An empty variable counts as unset.
fn with_variable(arg: Arg) -> Arg {
    let name = format!("TIERFS_{}", arg.get_id().as_str().to_uppercase());
    // `doctor --write` is no setting, and nothing should write to a bucket because of a variable.
    let is_setting = arg.get_id() != "write" && arg.get_id() != "mount_options";
    if is_setting && std::env::var_os(&name).is_some_and(|value| !value.is_empty()) {
        arg.env(name).hide_env(true)
    } else {
        arg
    }
}
