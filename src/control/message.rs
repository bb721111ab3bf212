//! The framing of the control protocol: each message is one line of JSON, with the protocol's version.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// Ends a list that follows its request, so that a list cut short is not taken for whole.
pub const END_OF_LIST: u8 = 0;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    body: T,
}

#[derive(Debug, thiserror::Error)]
pub enum MessageError {
    #[error("a malformed message: {0}")]
    Malformed(serde_json::Error),
    #[error("control protocol {0} is newer than {VERSION}: use the same tierfs for the mount and this command")]
    NewerVersion(u32),
    #[error("a message from another version of tierfs: {0}")]
    Unrecognized(serde_json::Error),
}

pub fn encode(body: impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Envelope { version: VERSION, body })?;
    line.push(b'\n');
    Ok(line)
}

/// The version is checked before the body is looked at, since a newer body may have any shape.
pub fn decode<T: DeserializeOwned>(line: &[u8]) -> Result<T, MessageError> {
    let envelope: Envelope<serde_json::Value> = serde_json::from_slice(line).map_err(MessageError::Malformed)?;
    if envelope.version > VERSION {
        return Err(MessageError::NewerVersion(envelope.version));
    }
    serde_json::from_value(envelope.body).map_err(MessageError::Unrecognized)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_version_is_told_from_a_damaged_or_unknown_message() {
        assert!(matches!(decode::<u64>(br#"{"version":2,"body":"new"}"#), Err(MessageError::NewerVersion(2))));
        assert!(matches!(decode::<u64>(br#"{"version":1,"body":"new"}"#), Err(MessageError::Unrecognized(_))));
        assert!(matches!(decode::<u64>(br#"{"version":1,"bo"#), Err(MessageError::Malformed(_))));
    }
}
