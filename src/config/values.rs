//! Sizes, rates, durations and modes, spelled alike in flags, variables and files.

use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use crate::cache::DiskSize;

/// A bare number in a file gets the same hint as on the command line.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text in quotes, such as \"500GiB\" or \"90s\"")]
pub enum Text {
    Words(String),
    Number(f64),
}

macro_rules! from_text {
    ($($name:ident),*) => {$(
        impl TryFrom<Text> for $name {
            type Error = String;

            fn try_from(text: Text) -> Result<Self, String> {
                match text {
                    Text::Words(words) => words.parse(),
                    Text::Number(number) => number.to_string().parse(),
                }
            }
        }
    )*};
}
from_text!(Size, SizeOrShare, Rate, Span);

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Text")]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text != "0" && text.parse::<f64>().is_ok() {
            return Err(format!("the size {text} needs a unit, as in {text}MiB or {text}GiB"));
        }
        let size: bytesize::ByteSize =
            text.parse().map_err(|_| format!("{text:?} is not a size such as 500GiB, 500G or 1.5 TB"))?;
        Ok(Self(size.0.min(1 << 62)))
    }
}

/// A size, or a percentage of something that the setting names.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Text")]
pub enum SizeOrShare {
    Bytes(u64),
    Percent(f64),
}

impl FromStr for SizeOrShare {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return text.parse().map(|Size(bytes)| Self::Bytes(bytes));
        };
        let percent = number.trim().parse().ok().filter(|percent| *percent > 0.0 && *percent <= 100.0);
        percent.map(Self::Percent).ok_or_else(|| format!("{text:?} is not a percentage above 0 and up to 100"))
    }
}

impl SizeOrShare {
    /// Bytes are split evenly among the disks; a percentage holds for each.
    pub fn for_one_of(size: Option<Self>, disks: usize) -> DiskSize {
        match size {
            Some(Self::Bytes(bytes)) => DiskSize::Bytes(bytes / disks as u64),
            Some(Self::Percent(percent)) => DiskSize::PercentOfDisk(percent),
            None => DiskSize::HalfOfFree,
        }
    }
}

/// Bytes per second.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Text")]
pub struct Rate(pub u64);

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount = text.trim().trim_end_matches("/s");
        // Networks are spoken of in bits. All in lower case, `mb` more likely means bytes.
        let in_bits = ["bit", "bps"]
            .iter()
            .find_map(|unit| amount.strip_suffix(unit))
            .or(amount.strip_suffix('b').filter(|rest| rest.ends_with(char::is_uppercase)));
        let Size(amount) =
            in_bits.unwrap_or(amount).parse().map_err(|error| format!("{error}; a rate reads 100MB/s or 10Gb/s"))?;
        let bytes = if in_bits.is_some() { amount / 8 } else { amount };
        if bytes < 1000 { Err("a rate must be at least 1kB/s".into()) } else { Ok(Self(bytes)) }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Text")]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "forever" => Ok(Self(Duration::MAX)),
            text => humantime::parse_duration(text)
                .map(Self)
                .map_err(|_| format!("{text:?} is not a duration such as 250ms, 90s, 1h or forever")),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Text")]
pub struct Permissions(pub u32);

impl FromStr for Permissions {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bits = u32::from_str_radix(text.trim().trim_start_matches("0o"), 8).ok().filter(|bits| *bits <= 0o7777);
        bits.map(Self).ok_or_else(|| format!("{text:?} is not an octal mode such as 644"))
    }
}

impl TryFrom<Text> for Permissions {
    type Error = String;

    fn try_from(text: Text) -> Result<Self, String> {
        match text {
            Text::Words(words) => words.parse(),
            // Once parsed, 0o644 cannot be told from 420.
            Text::Number(_) => Err("write a mode in quotes, as in \"644\"".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_the_manual_says() {
        let bytes = |text: &str| text.parse::<Size>().map(|size| size.0);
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
