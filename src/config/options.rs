//! Every setting of a mount, as given. One struct serves flags, `TIERFS_*` variables and the file.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Deserializer};

use super::values::{Permissions, Rate, Size, SizeOrShare, Span};
use crate::cache::{Eviction, Tier, Verify};
use crate::store::Encryption;
use crate::write::Durability;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AttributeSource {
    Listing,
    Object,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Passthrough {
    Auto,
    Off,
}

#[derive(Clone, Default, Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// s3://bucket/prefix, gs://…, az://…, file:///dir or a plain folder
    pub source: Option<String>,
    /// An existing folder
    pub mountpoint: Option<PathBuf>,
    /// Stay in the foreground, and log to standard error
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL")]
    pub foreground: Option<bool>,
    /// error, warn, info, debug, or a tracing filter [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<String>,
    /// A size, or a share of the machine's memory [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<SizeOrShare>,

    /// The job that the ledger names where a process names none [default: from Slurm's or Kubernetes' variables]
    #[arg(long, value_name = "NAME")]
    pub job: Option<String>,

    /// Serve /metrics, /healthz and /readyz here; a bare port is on loopback
    #[arg(long, value_name = "ADDR")]
    #[serde(deserialize_with = "text_or_number")]
    pub metrics: Option<String>,

    /// The server, for stores other than AWS, Google and Azure
    #[arg(long, value_name = "URL", help_heading = "Store")]
    pub endpoint_url: Option<String>,
    /// [default: found from the bucket]
    #[arg(long, help_heading = "Store")]
    pub region: Option<String>,
    /// A profile in ~/.aws
    #[arg(long, help_heading = "Store")]
    pub profile: Option<String>,
    /// Use no credentials
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL", help_heading = "Store")]
    pub no_sign_request: Option<bool>,
    /// Stands for the endpoint in cache keys, where one store has several addresses
    #[arg(long, value_name = "NAME", help_heading = "Store")]
    pub store_identity: Option<String>,
    /// How long a failing request is retried [default: 60s]
    #[arg(long, value_name = "DURATION", help_heading = "Store")]
    pub store_timeout: Option<Span>,
    /// For example 100MB/s
    #[arg(long, value_name = "RATE", help_heading = "Store")]
    pub download_limit: Option<Rate>,
    /// For example 100MB/s
    #[arg(long, value_name = "RATE", help_heading = "Store")]
    pub upload_limit: Option<Rate>,

    /// Check downloads against the checksums that the store keeps [default: on]
    #[arg(long, help_heading = "Store")]
    pub store_checksums: Option<Switch>,
    /// Server-side encryption for uploads to S3 [default: the bucket's]
    #[arg(long, help_heading = "Store")]
    pub sse: Option<Encryption>,
    /// The KMS key for that
    #[arg(long, value_name = "ID", help_heading = "Store")]
    pub sse_kms_key_id: Option<String>,
    /// For uploads, such as STANDARD_IA, NEARLINE or Cool
    #[arg(long, value_name = "CLASS", help_heading = "Store")]
    pub storage_class: Option<String>,

    /// Repeat it for several disks [default: a folder per mount in ~/.cache/tierfs]
    #[arg(long, value_name = "DIR", help_heading = "Cache")]
    #[serde(deserialize_with = "one_or_many")]
    pub cache_dir: Option<Vec<PathBuf>>,
    /// A size, or a share of the disk [default: half of the free space]
    #[arg(long, value_name = "SIZE", help_heading = "Cache")]
    pub cache_size: Option<SizeOrShare>,
    /// A slower, larger disk that takes what the cache evicts; may be repeated
    #[arg(long, value_name = "DIR", help_heading = "Cache")]
    #[serde(deserialize_with = "one_or_many")]
    pub warm_tier_dir: Option<Vec<PathBuf>>,
    /// Like --cache-size, for the warm tier
    #[arg(long, value_name = "SIZE", help_heading = "Cache")]
    pub warm_tier_size: Option<SizeOrShare>,
    /// [default: epoch]
    #[arg(long, help_heading = "Cache")]
    pub eviction: Option<Eviction>,
    /// Fetch the rest of files and datasets that are being sampled [default: on]
    #[arg(long, help_heading = "Cache")]
    pub prefetch: Option<Switch>,
    /// Check a block once per mount, or at every read from disk [default: first]
    #[arg(long, help_heading = "Cache")]
    pub verify: Option<Verify>,
    /// Let the kernel use cached and staged files directly [default: auto]
    #[arg(long, help_heading = "Cache")]
    pub passthrough: Option<Passthrough>,
    /// Start warming this path of the mount; may be repeated
    #[arg(long, value_name = "PATH", help_heading = "Cache")]
    #[serde(deserialize_with = "one_or_many")]
    pub warm: Option<Vec<String>>,

    /// Encrypt the cache and staging folders with this key; `tierfs secret FILE` makes one
    #[arg(long, value_name = "FILE", help_heading = "Cache")]
    pub cache_key_file: Option<PathBuf>,
    /// How often the whole cache is hashed again; `forever` is never [default: 7d]
    #[arg(long, value_name = "DURATION", help_heading = "Cache")]
    pub scrub_every: Option<Span>,
    /// How fast [default: 20MB/s]
    #[arg(long, value_name = "RATE", help_heading = "Cache")]
    pub scrub_rate: Option<Rate>,

    /// Serve exactly the tree of this snapshot, read-only
    #[arg(long, value_name = "FILE", help_heading = "Files")]
    pub snapshot: Option<PathBuf>,
    /// Refuse all writes
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL", help_heading = "Files")]
    pub read_only: Option<bool>,
    /// With --read-only: no request for each open. Faster for small files that fit in memory; turns passthrough off
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL", help_heading = "Files")]
    pub no_open: Option<bool>,
    /// Let other users in, as far as the modes allow
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL", help_heading = "Files")]
    pub allow_other: Option<bool>,
    /// The owner of objects that name none [default: you]
    #[arg(long, value_name = "N", help_heading = "Files")]
    pub uid: Option<u32>,
    /// The group of objects that name none [default: yours]
    #[arg(long, value_name = "N", help_heading = "Files")]
    pub gid: Option<u32>,
    /// [default: 644]
    #[arg(long, value_name = "MODE", help_heading = "Files")]
    pub file_mode: Option<Permissions>,
    /// [default: 755]
    #[arg(long, value_name = "MODE", help_heading = "Files")]
    pub dir_mode: Option<Permissions>,
    /// How long names and listings are trusted [default: 60s]
    #[arg(long, value_name = "DURATION", help_heading = "Files")]
    pub metadata_ttl: Option<Span>,
    /// How long a name's absence is trusted [default: 1s]
    #[arg(long, value_name = "DURATION", help_heading = "Files")]
    pub negative_ttl: Option<Span>,
    /// With `object`, pay one HEAD per object for its mode, owner and mtime [default: listing]
    #[arg(long, help_heading = "Files")]
    pub attributes: Option<AttributeSource>,

    /// Where the bytes are when fsync returns [default: store]
    #[arg(long, help_heading = "Writes")]
    pub fsync: Option<Durability>,
    /// Where the bytes are when close returns [default: local]
    #[arg(long, help_heading = "Writes")]
    pub close: Option<Durability>,
    /// Holds files until they are uploaded [default: in the cache folder]
    #[arg(long, value_name = "DIR", help_heading = "Writes")]
    pub staging_dir: Option<PathBuf>,
    /// Paths that never upload; may be repeated
    #[arg(long, value_name = "GLOB", help_heading = "Writes")]
    #[serde(deserialize_with = "one_or_many")]
    pub scratch: Option<Vec<String>>,
    /// More files to upload only after those closed before them in their folder; may be repeated
    #[arg(long, value_name = "GLOB", help_heading = "Writes")]
    #[serde(deserialize_with = "one_or_many")]
    pub marker: Option<Vec<String>>,
    /// More files to upload while they are open; may be repeated
    #[arg(long, value_name = "GLOB", help_heading = "Writes")]
    #[serde(deserialize_with = "one_or_many")]
    pub live_log: Option<Vec<String>>,
    /// How often live logs upload [default: 10s]
    #[arg(long, value_name = "DURATION", help_heading = "Writes")]
    pub live_log_interval: Option<Span>,

    /// The secret that every node shares; `tierfs secret FILE` makes one
    #[arg(long, value_name = "FILE", help_heading = "Cache group")]
    pub group_secret_file: Option<PathBuf>,
    /// Other nodes: addresses, or a DNS name that stands for several
    #[arg(long, value_name = "ADDR,...", help_heading = "Cache group")]
    #[serde(deserialize_with = "one_or_many")]
    pub peers: Option<Vec<String>>,
    /// Find the other nodes through etcd
    #[arg(long, value_name = "URL,...", help_heading = "Cache group")]
    #[serde(deserialize_with = "one_or_many")]
    pub etcd: Option<Vec<String>>,
    /// Keeps groups apart that share a secret or an etcd [default: default]
    #[arg(long, value_name = "NAME", help_heading = "Cache group")]
    pub group: Option<String>,
    /// Where peers connect [default: 0.0.0.0:7420]
    #[arg(long, value_name = "ADDR", help_heading = "Cache group")]
    #[serde(deserialize_with = "text_or_number")]
    pub listen: Option<String>,
    /// The address that peers should use, such as one on a storage network
    #[arg(long, value_name = "ADDR", help_heading = "Cache group")]
    pub advertise: Option<String>,
    /// How many nodes own each stripe [default: 1]
    #[arg(long, value_name = "N", help_heading = "Cache group")]
    pub replicas: Option<usize>,
    /// Read from the group, and own no stripes
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL", help_heading = "Cache group")]
    pub consumer: Option<bool>,
    /// How long a peer may be silent before a read goes elsewhere [default: 750ms]
    #[arg(long, value_name = "DURATION", help_heading = "Cache group")]
    pub peer_timeout: Option<Span>,
    /// How long an absent node keeps its stripes [default: 5m]
    #[arg(long, value_name = "DURATION", help_heading = "Cache group")]
    pub peer_grace: Option<Span>,
    /// For an etcd with authentication
    #[arg(long, value_name = "NAME", help_heading = "Cache group")]
    pub etcd_user: Option<String>,
    /// That user's password
    #[arg(long, value_name = "FILE", help_heading = "Cache group")]
    pub etcd_password_file: Option<PathBuf>,
    /// The authority that signed etcd's certificate, as PEM
    #[arg(long, value_name = "FILE", help_heading = "Cache group")]
    pub etcd_ca_file: Option<PathBuf>,
    /// A client certificate for etcd, as PEM
    #[arg(long, value_name = "FILE", help_heading = "Cache group")]
    pub etcd_cert_file: Option<PathBuf>,
    /// Its key, if that is in another file
    #[arg(long, value_name = "FILE", help_heading = "Cache group")]
    pub etcd_key_file: Option<PathBuf>,

    #[arg(skip)]
    pub sources: Option<Vec<SourceOptions>>,
    #[arg(skip)]
    pub disks: Option<Vec<DiskOptions>>,
    #[arg(skip)]
    pub rules: Option<Vec<RuleOptions>>,
    #[arg(skip)]
    pub datasets: Option<Vec<DatasetOptions>>,
}

/// What is left out is taken from the mount's own settings.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct SourceOptions {
    pub name: String,
    pub url: String,
    pub endpoint_url: Option<String>,
    pub region: Option<String>,
    pub profile: Option<String>,
    pub no_sign_request: Option<bool>,
    pub store_identity: Option<String>,
    pub read_only: Option<bool>,
    pub sse: Option<Encryption>,
    pub sse_kms_key_id: Option<String>,
    pub storage_class: Option<String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub file_mode: Option<Permissions>,
    pub dir_mode: Option<Permissions>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct DatasetOptions {
    pub name: Option<String>,
    pub path: String,
    pub owner: Option<String>,
    pub purpose: Option<String>,
    pub retention: Option<Span>,
    pub max_age: Option<Span>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct DiskOptions {
    pub dir: PathBuf,
    pub size: Option<SizeOrShare>,
    #[serde(default)]
    pub tier: Tier,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct RuleOptions {
    pub path: String,
    #[serde(default)]
    pub priority: i32,
    pub quota: Option<Size>,
    pub max_age: Option<Span>,
    #[serde(default)]
    pub never_cache: bool,
}

/// A port may be written bare.
fn text_or_number<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(Some(match super::values::Text::deserialize(input)? {
        super::values::Text::Words(words) => words,
        super::values::Text::Number(number) => number.to_string(),
    }))
}

fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Option<Vec<T>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected text in quotes, or a list of such")]
    enum Either<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(Some(match Either::deserialize(input)? {
        Either::One(one) => vec![one],
        Either::Many(many) => many,
    }))
}

impl Options {
    /// Takes from `other` whatever is not set here.
    pub fn or(self, other: Self) -> Self {
        macro_rules! merged {
            ($($field:ident)*) => { Self { $($field: self.$field.or(other.$field)),* } };
        }
        merged! {
            source mountpoint foreground log_level memory endpoint_url region profile no_sign_request store_identity
            store_timeout download_limit upload_limit cache_dir cache_size warm_tier_dir warm_tier_size eviction
            prefetch verify passthrough warm read_only allow_other uid gid file_mode dir_mode metadata_ttl negative_ttl
            attributes fsync close staging_dir scratch marker live_log live_log_interval sources disks rules
            group_secret_file peers etcd group listen advertise replicas consumer peer_timeout peer_grace etcd_user
            etcd_password_file etcd_ca_file etcd_cert_file etcd_key_file store_checksums sse sse_kms_key_id
            storage_class cache_key_file scrub_every scrub_rate snapshot job datasets metrics no_open
        }
    }
}
