//! The two clocks: wall-clock time in a form that can be stored and compared across mounts, and a
//! monotonic one. The simulation drives both, and Clippy bans the standard library's.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
pub use tokio::time::Instant;

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// Nanoseconds since 1970. Arithmetic saturates, so `Duration::MAX` works as "forever".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub const LONG_AGO: Self = Self(i64::MIN);

    #[expect(clippy::disallowed_methods, reason = "this is the one place that may")]
    pub fn now() -> Self {
        #[cfg(test)]
        if let Some(now) = crate::runtime::simulated::now() {
            return now;
        }
        SystemTime::now().into()
    }

    pub fn from_parts(seconds: i64, nanos: i64) -> Self {
        Self(seconds.saturating_mul(NANOS_PER_SECOND).saturating_add(nanos))
    }

    pub fn seconds(self) -> i64 {
        self.0.div_euclid(NANOS_PER_SECOND)
    }

    pub fn subsec_nanos(self) -> i64 {
        self.0.rem_euclid(NANOS_PER_SECOND)
    }

    pub fn plus(self, span: Duration) -> Self {
        Self(i64::try_from(span.as_nanos()).map_or(i64::MAX, |nanos| self.0.saturating_add(nanos)))
    }

    pub fn minus(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(Self(0).plus(span).0))
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        match time.duration_since(UNIX_EPOCH) {
            Ok(after) => Self(0).plus(after),
            Err(before) => Self(-Self(0).plus(before.duration()).0),
        }
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        let span = Duration::from_nanos(time.0.unsigned_abs());
        if time.0 < 0 { UNIX_EPOCH - span } else { UNIX_EPOCH + span }
    }
}

/// Changes at every boot. Bytes that were never synced can be trusted only while it is the same.
pub fn boot_id() -> String {
    #[cfg(test)]
    if let Some(id) = crate::runtime::simulated::boot_id() {
        return id;
    }
    static ID: LazyLock<String> = LazyLock::new(|| {
        fail::fail_point!("rebooted", |id: Option<String>| id.unwrap_or_default());
        // With no way to tell, every start counts as a reboot.
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| fastrand::u64(..).to_string())
    });
    ID.clone()
}

/// A time in JSON that people read: RFC 3339, in UTC.
pub mod as_text {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::Timestamp;

    pub fn serialize<S: Serializer>(time: &Timestamp, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&format_args!("{time:#}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Timestamp, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(input)?).map(Timestamp::from).map_err(D::Error::custom)
    }
}

/// To the second, or with `#` to the millisecond.
impl std::fmt::Display for Timestamp {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The formatter panics on a time before 1970, which a store may well report.
        let time = SystemTime::from(Self(self.0.max(0)));
        if formatter.alternate() {
            humantime::format_rfc3339_millis(time).fmt(formatter)
        } else {
            humantime::format_rfc3339_seconds(time).fmt(formatter)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forever_does_not_wrap_around() {
        assert_eq!(Timestamp(1).plus(Duration::MAX), Timestamp(i64::MAX));
        assert_eq!(Timestamp::LONG_AGO.minus(Duration::MAX), Timestamp::LONG_AGO);
        assert_eq!(Timestamp::LONG_AGO.since(Timestamp(1)), Duration::ZERO);
    }

    #[test]
    fn any_time_can_be_shown() {
        assert_eq!(Timestamp::LONG_AGO.to_string(), "1970-01-01T00:00:00Z");
        assert_eq!(format!("{:#}", Timestamp(i64::MAX)), "2262-04-11T23:47:16.854Z");
    }
}
