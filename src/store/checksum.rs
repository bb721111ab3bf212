//! The whole-object checksums that stores keep.

use base64::prelude::{BASE64_STANDARD, Engine};
use crc_fast::CrcAlgorithm;
use http::HeaderMap;
use sha2::Digest;

use super::http::header;

#[derive(Clone)]
enum State {
    Crc(Box<crc_fast::Digest>),
    Md5(md5::Md5),
    Sha256(sha2::Sha256),
}

/// What the store says an object sums to, and the sum of the bytes seen so far.
#[derive(Clone)]
pub struct Checksum {
    pub name: &'static str,
    expected: Vec<u8>,
    state: State,
}

impl Checksum {
    /// The cheapest one on offer. An ETag is never used: it only sometimes is an MD5.
    pub(super) fn offered(headers: &HeaderMap) -> Option<Self> {
        let crc = |algorithm| State::Crc(Box::new(crc_fast::Digest::new(algorithm)));
        let amazon = |name: &str| {
            header(headers, &format!("x-amz-checksum-{name}"))
                .filter(|_| header(headers, "x-amz-checksum-type") != Some("COMPOSITE"))
        };
        let google = headers
            .get_all("x-goog-hash")
            .iter()
            .flat_map(|value| value.to_str().unwrap_or_default().split(','))
            .find_map(|hash| hash.trim().strip_prefix("crc32c="));
        let is_whole_blob = headers.contains_key("x-ms-blob-type") && !headers.contains_key("content-range");
        let azure =
            header(headers, "x-ms-blob-content-md5").or(header(headers, "content-md5").filter(|_| is_whole_blob));
        let offers = [
            ("CRC64NVME", 8, amazon("crc64nvme"), crc(CrcAlgorithm::Crc64Nvme)),
            ("CRC32C", 4, amazon("crc32c").or(google), crc(CrcAlgorithm::Crc32Iscsi)),
            ("CRC32", 4, amazon("crc32"), crc(CrcAlgorithm::Crc32IsoHdlc)),
            ("SHA-256", 32, amazon("sha256"), State::Sha256(Default::default())),
            ("MD5", 16, azure, State::Md5(Default::default())),
        ];
        // A checksum of the parts' checksums ends in `-N`, and so is not base64.
        offers.into_iter().find_map(|(name, length, text, state)| {
            Some(Self { name, expected: BASE64_STANDARD.decode(text?).ok().filter(|it| it.len() == length)?, state })
        })
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.state {
            State::Crc(crc) => crc.update(bytes),
            State::Md5(md5) => md5.update(bytes),
            State::Sha256(sha) => sha.update(bytes),
        }
    }

    pub fn matches(self) -> bool {
        match self.state {
            State::Crc(crc) => crc_fast::Digest::finalize(&crc).to_be_bytes().ends_with(&self.expected),
            State::Md5(md5) => md5.finalize()[..] == self.expected,
            State::Sha256(sha) => sha.finalize()[..] == self.expected,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stores_checksum_of_the_standard_check_string_matches() {
        let offer = |name: &'static str, value: &str| {
            Checksum::offered(&HeaderMap::from_iter([(http::HeaderName::from_static(name), value.parse().unwrap())]))
        };
        for (name, value) in [
            ("x-amz-checksum-crc64nvme", "rosUhgp5mIg="),
            ("x-amz-checksum-crc32c", "4waSgw=="),
            ("x-amz-checksum-crc32", "y/Q5Jg=="),
            ("x-amz-checksum-sha256", "FeKw08M4keuw8e9gnsQZQgwg4yDOlMZfvIwzEkSOsiU="),
            ("x-goog-hash", "md5=AAAA, crc32c=4waSgw=="),
            ("x-ms-blob-content-md5", "JfnnlDI7RTiF9RgfG2JNCw=="),
        ] {
            let mut checksum = offer(name, value).unwrap();
            checksum.update(b"12345678");
            assert!(!checksum.clone().matches(), "{name}");
            checksum.update(b"9");
            assert!(checksum.matches(), "{name}");
        }
        assert!(offer("x-amz-checksum-crc32", "y/Q5Jg==-3").is_none());
    }
}
