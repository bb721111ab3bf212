//! The whole-object checksums that stores keep.

use base64::prelude::{BASE64_STANDARD, Engine};
use crc_fast::CrcAlgorithm;
use http::HeaderMap;
use sha2::Digest;

use super::http::header;

/// The cheapest comes first.
const BY_COST: [Algorithm; 5] =
    [Algorithm::Crc64Nvme, Algorithm::Crc32c, Algorithm::Crc32, Algorithm::Sha256, Algorithm::Md5];

#[derive(Clone, Copy)]
enum Algorithm {
    Crc64Nvme,
    Crc32c,
    Crc32,
    Sha256,
    Md5,
}

impl Algorithm {
    fn name(self) -> &'static str {
        match self {
            Self::Crc64Nvme => "CRC64NVME",
            Self::Crc32c => "CRC32C",
            Self::Crc32 => "CRC32",
            Self::Sha256 => "SHA-256",
            Self::Md5 => "MD5",
        }
    }

    fn digest_bytes(self) -> usize {
        match self {
            Self::Crc64Nvme => 8,
            Self::Crc32c | Self::Crc32 => 4,
            Self::Sha256 => 32,
            Self::Md5 => 16,
        }
    }

    fn hasher(self) -> Hasher {
        let crc = |algorithm| Hasher::Crc(Box::new(Crc::new(algorithm)));
        match self {
            Self::Crc64Nvme => crc(CrcAlgorithm::Crc64Nvme),
            Self::Crc32c => crc(CrcAlgorithm::Crc32Iscsi),
            Self::Crc32 => crc(CrcAlgorithm::Crc32IsoHdlc),
            Self::Sha256 => Hasher::Sha256(sha2::Sha256::new()),
            Self::Md5 => Hasher::Md5(md5::Md5::new()),
        }
    }

    /// The whole object's checksum in base64, from whichever store's header has it.
    fn value_in(self, headers: &HeaderMap) -> Option<&str> {
        match self {
            Self::Crc64Nvme => s3_checksum(headers, "x-amz-checksum-crc64nvme"),
            Self::Crc32c => s3_checksum(headers, "x-amz-checksum-crc32c").or_else(|| google_crc32c(headers)),
            Self::Crc32 => s3_checksum(headers, "x-amz-checksum-crc32"),
            Self::Sha256 => s3_checksum(headers, "x-amz-checksum-sha256"),
            Self::Md5 => azure_md5(headers),
        }
    }
}

fn s3_checksum<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let is_of_parts = header(headers, "x-amz-checksum-type") == Some("COMPOSITE");
    if is_of_parts { None } else { header(headers, name) }
}

fn google_crc32c(headers: &HeaderMap) -> Option<&str> {
    let values = headers.get_all("x-goog-hash").iter();
    let mut hashes = values.flat_map(|value| value.to_str().unwrap_or_default().split(','));
    hashes.find_map(|hash| hash.trim().strip_prefix("crc32c="))
}

fn azure_md5(headers: &HeaderMap) -> Option<&str> {
    if let Some(of_blob) = header(headers, "x-ms-blob-content-md5") {
        return Some(of_blob);
    }
    let is_whole_blob = headers.contains_key("x-ms-blob-type") && !headers.contains_key("content-range");
    if is_whole_blob { header(headers, "content-md5") } else { None }
}

/// The CRC of some adjacent bytes of an object.
#[derive(Clone, Copy, Default)]
pub struct PartialCrc {
    value: u64,
    bytes: u64,
}

#[derive(Clone)]
struct Crc {
    algorithm: CrcAlgorithm,
    /// Of all that came before the bytes in `digest`.
    earlier: PartialCrc,
    digest: crc_fast::Digest,
}

impl Crc {
    fn new(algorithm: CrcAlgorithm) -> Self {
        Self { algorithm, earlier: PartialCrc::default(), digest: crc_fast::Digest::new(algorithm) }
    }

    /// It takes as long as summing a megabyte or so, unless one part is empty.
    fn join(&self, first: PartialCrc, second: PartialCrc) -> PartialCrc {
        let value = match (first.bytes, second.bytes) {
            (0, _) => second.value,
            (_, 0) => first.value,
            _ => crc_fast::checksum_combine(self.algorithm, first.value, second.value, second.bytes),
        };
        PartialCrc { value, bytes: first.bytes + second.bytes }
    }

    fn so_far(&self) -> PartialCrc {
        self.join(self.earlier, PartialCrc { value: self.digest.finalize(), bytes: self.digest.get_amount() })
    }
}

#[derive(Clone)]
enum Hasher {
    Crc(Box<Crc>),
    Md5(md5::Md5),
    Sha1(sha1::Sha1),
    Sha256(sha2::Sha256),
}

/// What the store says an object sums to, and the sum of the bytes seen so far.
#[derive(Clone)]
pub struct Checksum {
    pub name: &'static str,
    expected: Vec<u8>,
    hasher: Hasher,
}

impl Checksum {
    /// The cheapest one on offer. An ETag is never used: it only sometimes is an MD5.
    pub(super) fn offered(headers: &HeaderMap) -> Option<Self> {
        for algorithm in BY_COST {
            // A checksum of the parts' checksums ends in `-N`, and so is not base64.
            if let Some(text) = algorithm.value_in(headers)
                && let Ok(expected) = BASE64_STANDARD.decode(text)
                && expected.len() == algorithm.digest_bytes()
            {
                return Some(Self { name: algorithm.name(), expected, hasher: algorithm.hasher() });
            }
        }
        None
    }

    /// From the id in hex that git gives a file of `size` bytes: the SHA-256 of LFS, or else the SHA-1 of its blob.
    pub(super) fn of_git_object(id: &str, size: u64) -> Option<Self> {
        let expected = hex::decode(id).ok()?;
        let (name, hasher) = match expected.len() {
            20 => ("git SHA-1", Hasher::Sha1(sha1::Sha1::new_with_prefix(format!("blob {size}\0")))),
            32 => (Algorithm::Sha256.name(), Algorithm::Sha256.hasher()),
            _ => return None,
        };
        Some(Self { name, expected, hasher })
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.hasher {
            Hasher::Crc(crc) => crc.digest.update(bytes),
            Hasher::Md5(md5) => md5.update(bytes),
            Hasher::Sha1(sha) => sha.update(bytes),
            Hasher::Sha256(sha) => sha.update(bytes),
        }
    }

    /// Only then can parts of the object be summed apart, and joined.
    pub fn is_crc(&self) -> bool {
        matches!(self.hasher, Hasher::Crc(_))
    }

    /// Of the bytes seen so far.
    pub fn partial_crc(&self) -> Option<PartialCrc> {
        let Hasher::Crc(crc) = &self.hasher else { return None };
        Some(crc.so_far())
    }

    /// Like `update`, with the bytes that a clone of this checksum has summed.
    pub fn append(&mut self, part: PartialCrc) {
        debug_assert!(self.is_crc(), "only a CRC has parts");
        if let Hasher::Crc(crc) = &mut self.hasher {
            **crc = Crc { earlier: crc.join(crc.so_far(), part), ..Crc::new(crc.algorithm) };
        }
    }

    pub fn matches(self) -> bool {
        match self.hasher {
            Hasher::Crc(crc) => crc.so_far().value.to_be_bytes().ends_with(&self.expected),
            Hasher::Md5(md5) => md5.finalize()[..] == self.expected,
            Hasher::Sha1(sha) => sha.finalize()[..] == self.expected,
            Hasher::Sha256(sha) => sha.finalize()[..] == self.expected,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_git_blob_is_summed_with_its_header() {
        let mut checksum = Checksum::of_git_object("ce013625030ba8dba906f756967f9e9ca394464a", 6).unwrap();
        assert!(!checksum.clone().matches());
        checksum.update(b"hello\n");
        assert!(checksum.matches());
        assert!(Checksum::of_git_object("ce0136", 6).is_none());
    }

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

            let mut joined = offer(name, value).unwrap();
            let mut middle = joined.clone();
            middle.update(b"3456");
            if let Some(part) = middle.partial_crc() {
                joined.update(b"12");
                joined.append(part);
                joined.update(b"789");
            }
            assert_eq!(joined.matches(), name.contains("crc") || value.contains("crc"), "{name}");
        }
        assert!(offer("x-amz-checksum-crc32", "y/Q5Jg==-3").is_none());
    }
}
