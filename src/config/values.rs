//! Sizes, rates, durations, modes and owners, spelled alike in flags, variables and files.

use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use crate::cache::DiskSize;

const LARGEST_SIZE: u64 = 1 << 62;
const LOWEST_BYTES_PER_SECOND: u64 = 1000;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ValueError {
    #[error("the size {0} needs a unit, as in {0}MiB or {0}GiB")]
    SizeWithoutUnit(String),
    #[error("{0:?} is not a size such as 500GiB, 500G or 1.5 TB")]
    NotASize(String),
    #[error("{0:?} is not a percentage above 0 and up to 100")]
    NotAPercentage(String),
    /// It holds what is wrong with the rate's amount.
    #[error("{0}; a rate reads 100MB/s or 10Gb/s")]
    NotARate(Box<ValueError>),
    #[error("a rate must be at least 1kB/s")]
    RateTooLow,
    #[error("{0:?} is not a duration such as 250ms, 90s, 1h or forever")]
    NotADuration(String),
    #[error("{0:?} is not an octal mode such as 644")]
    NotAMode(String),
    #[error("write a mode in quotes, as in \"644\"")]
    UnquotedMode,
    #[error("there is no user {0:?}")]
    NoSuchUser(String),
    #[error("there is no group {0:?}")]
    NoSuchGroup(String),
}

/// A value in the config file. A bare number is taken too, so that it gets the same hint as on the command line.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text in quotes, such as \"500GiB\" or \"90s\"")]
pub enum Text {
    Quoted(String),
    Number(f64),
}

impl Text {
    pub fn into_string(self) -> String {
        match self {
            Self::Quoted(text) => text,
            Self::Number(number) => number.to_string(),
        }
    }
}

macro_rules! from_text {
    ($($name:ident),*) => {$(
        impl TryFrom<Text> for $name {
            type Error = ValueError;

            fn try_from(text: Text) -> Result<Self, ValueError> {
                text.into_string().parse()
            }
        }
    )*};
}
from_text!(Size, SizeOrShare, Rate, Span, UserId, GroupId);

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Text")]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let text = text.trim();
        if text != "0" && text.parse::<f64>().is_ok() {
            return Err(ValueError::SizeWithoutUnit(text.to_owned()));
        }
        let size: bytesize::ByteSize = text.parse().map_err(|_| ValueError::NotASize(text.to_owned()))?;
        Ok(Self(size.0.min(LARGEST_SIZE)))
    }
}

/// A size, or a percentage of something that the setting names.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Text")]
pub enum SizeOrShare {
    Bytes(u64),
    Percent(f64),
}

impl FromStr for SizeOrShare {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let Some(number) = text.trim().strip_suffix('%') else {
            let Size(bytes) = text.parse()?;
            return Ok(Self::Bytes(bytes));
        };
        match number.trim().parse() {
            Ok(percent) if percent > 0.0 && percent <= 100.0 => Ok(Self::Percent(percent)),
            _ => Err(ValueError::NotAPercentage(text.to_owned())),
        }
    }
}

impl SizeOrShare {
    /// Bytes are split evenly among the disks; a percentage holds for each.
    pub fn for_one_of(self, disks: usize) -> DiskSize {
        match self {
            Self::Bytes(bytes) => DiskSize::Bytes(bytes / disks as u64),
            Self::Percent(percent) => DiskSize::PercentOfDisk(percent),
        }
    }
}

/// Bytes per second.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Text")]
pub struct Rate(pub u64);

impl FromStr for Rate {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let amount = text.trim().trim_end_matches("/s");
        let parse = |amount: &str| amount.parse::<Size>().map_err(|error| ValueError::NotARate(error.into()));
        let bytes = match without_unit_of_bits(amount) {
            Some(bits) => parse(bits)?.0 / 8,
            None => parse(amount)?.0,
        };
        if bytes < LOWEST_BYTES_PER_SECOND { Err(ValueError::RateTooLow) } else { Ok(Self(bytes)) }
    }
}

/// `10G` for `10Gbit`, `10Gbps` and `10Gb`. All in lower case, `mb` more likely means bytes.
fn without_unit_of_bits(amount: &str) -> Option<&str> {
    if let Some(rest) = amount.strip_suffix("bit").or(amount.strip_suffix("bps")) {
        return Some(rest);
    }
    amount.strip_suffix('b').filter(|rest| rest.ends_with(char::is_uppercase))
}

/// A length of time. `forever` is `Duration::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Text")]
pub struct Span(pub Duration);

impl Span {
    pub(super) fn or_default(given: Option<Self>, default: Duration) -> Duration {
        given.map_or(default, |span| span.0)
    }
}

impl FromStr for Span {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match text.trim() {
            "forever" => Ok(Self(Duration::MAX)),
            text => humantime::parse_duration(text).map(Self).map_err(|_| ValueError::NotADuration(text.to_owned())),
        }
    }
}

/// The permission bits of a mode.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Text")]
pub struct Permissions(pub u32);

impl FromStr for Permissions {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match u32::from_str_radix(text.trim().trim_start_matches("0o"), 8) {
            Ok(bits) if bits <= 0o7777 => Ok(Self(bits)),
            _ => Err(ValueError::NotAMode(text.to_owned())),
        }
    }
}

impl TryFrom<Text> for Permissions {
    type Error = ValueError;

    fn try_from(text: Text) -> Result<Self, ValueError> {
        match text {
            Text::Quoted(text) => text.parse(),
            // Once parsed, 0o644 cannot be told from 420.
            Text::Number(_) => Err(ValueError::UnquotedMode),
        }
    }
}

/// A user's id, given as that or as the user's name.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Text")]
pub struct UserId(pub u32);

impl FromStr for UserId {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let by_name = || Some(nix::unistd::User::from_name(text).ok()??.uid.as_raw());
        parse_id(text).or_else(by_name).map(Self).ok_or_else(|| ValueError::NoSuchUser(text.to_owned()))
    }
}

/// The kernel takes the largest number for no id at all.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// The same for a group.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Text")]
pub struct GroupId(pub u32);

impl FromStr for GroupId {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let by_name = || Some(nix::unistd::Group::from_name(text).ok()??.gid.as_raw());
        parse_id(text).or_else(by_name).map(Self).ok_or_else(|| ValueError::NoSuchGroup(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_the_manual_says() {
        let bytes = |text: &str| text.parse::<Size>().map(|size| size.0).map_err(|error| error.to_string());
        assert_eq!(
            [bytes("500GiB"), bytes("500G"), bytes(" 1.5 TB ")],
            [Ok(500 << 30), Ok(500_000_000_000), Ok(1_500_000_000_000)]
        );
        assert!(bytes("500").unwrap_err().contains("500GiB"));
        assert!(["", "-1G", "lots", "nan", "1e400G"].iter().all(|text| bytes(text).is_err()));
        assert!(["0%", "101%", "nan%"].iter().all(|text| text.parse::<SizeOrShare>().is_err()));
        assert_eq!("2 MiB/s".parse::<Rate>().map(|rate| rate.0), Ok(2 << 20));
    }
}
