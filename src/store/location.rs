//! Source URLs.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::paths;

#[derive(Clone)]
pub enum Location {
    Bucket { dialect: Dialect, bucket: String, prefix: String },
    Folder(PathBuf),
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (dialect, rest) = match text.split_once("://") {
            None if text.is_empty() => return Err("the source is empty".into()),
            None => return Ok(Self::Folder(text.into())),
            Some(("file", path)) if path.starts_with('/') => return Ok(Self::Folder(path.into())),
            Some(("file", _)) => return Err("a file URL takes an absolute path, as in file:///data".into()),
            Some(("s3" | "s3a", rest)) => (Dialect::S3, rest),
            Some(("gs" | "gcs", rest)) => (Dialect::Gcs, rest),
            Some(("az" | "azure", rest)) => (Dialect::Azure, rest),
            Some((scheme, _)) => {
                return Err(format!(
                    "unknown scheme {scheme:?}: use s3://, gs://, az:// or a folder (a server's address goes in --endpoint-url)"
                ));
            }
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty() || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._$".contains(c)) {
            return Err("the bucket's name is missing, or holds more than letters, digits, '-', '.' and '_'".into());
        }
        let prefix = prefix.trim_matches('/');
        if paths::normalize(prefix).as_deref() != Some(prefix) || prefix.contains(|c: char| c.is_ascii_control()) {
            return Err(format!("the prefix {prefix:?} holds '//', '.', '..' or a control character"));
        }
        Ok(Self::Bucket { dialect, bucket: bucket.into(), prefix: paths::as_folder(prefix) })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    S3,
    Gcs,
    Azure,
}

impl Dialect {
    pub(super) fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Gcs => "gs",
            Self::Azure => "az",
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bucket { dialect, bucket, prefix } => {
                formatter.write_str(format!("{}://{bucket}/{prefix}", dialect.scheme()).trim_end_matches('/'))
            }
            Self::Folder(path) => write!(formatter, "file://{}", path.display()),
        }
    }
}
