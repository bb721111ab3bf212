//! Source URLs.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::paths;

/// Where a source is. A bucket's `prefix` is empty or ends with a slash.
#[derive(Clone)]
pub enum Location {
    Bucket { provider: Provider, bucket: String, prefix: String },
    Folder(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub enum LocationError {
    #[error("the source is empty")]
    Empty,
    #[error("a file URL takes an absolute path, as in file:///data")]
    RelativeFileUrl,
    #[error("unknown scheme {0:?}: use s3://, gs://, az:// or a folder (a server's address goes in --endpoint-url)")]
    UnknownScheme(String),
    #[error("the bucket's name is missing, or holds more than letters, digits, '-', '.' and '_'")]
    InvalidBucket,
    #[error("the prefix {0:?} holds '//', '.', '..' or a control character")]
    InvalidPrefix(String),
}

impl FromStr for Location {
    type Err = LocationError;

    fn from_str(text: &str) -> Result<Self, LocationError> {
        if text.is_empty() {
            return Err(LocationError::Empty);
        }
        let Some((scheme, rest)) = text.split_once("://") else { return Ok(Self::Folder(text.into())) };
        let provider = match scheme {
            "file" if rest.starts_with('/') => return Ok(Self::Folder(rest.into())),
            "file" => return Err(LocationError::RelativeFileUrl),
            "s3" | "s3a" => Provider::S3,
            "gs" | "gcs" => Provider::Gcs,
            "az" | "azure" => Provider::Azure,
            _ => return Err(LocationError::UnknownScheme(scheme.to_owned())),
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty() || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._$".contains(c)) {
            return Err(LocationError::InvalidBucket);
        }
        let prefix = prefix.trim_matches('/');
        if paths::normalize(prefix).as_deref() != Some(prefix) || prefix.contains(|c: char| c.is_ascii_control()) {
            return Err(LocationError::InvalidPrefix(prefix.to_owned()));
        }
        Ok(Self::Bucket { provider, bucket: bucket.into(), prefix: paths::as_folder(prefix) })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bucket { provider, bucket, prefix } => {
                let url = format!("{}://{bucket}/{prefix}", provider.scheme());
                formatter.write_str(url.trim_end_matches('/'))
            }
            Self::Folder(path) => write!(formatter, "file://{}", path.display()),
        }
    }
}

/// Whose protocol a bucket speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    S3,
    Gcs,
    Azure,
}

impl Provider {
    pub(super) fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Gcs => "gs",
            Self::Azure => "az",
        }
    }
}
