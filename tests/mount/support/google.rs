//! Google Cloud Storage's XML API, as its documentation has it, in front of the bucket in memory.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderMap, Method, Request};
use md5::Digest;

use super::bucket::Stored;

pub const TOKEN: &str = "test-token";

fn crc32c(body: &[u8]) -> String {
    format!("crc32c={}", BASE64_STANDARD.encode(crc_fast::crc32_iscsi(body).to_be_bytes()))
}

fn renamed(headers: &HeaderMap, from: &str, to: &str) -> HeaderMap {
    headers.iter().map(|(name, value)| (name.as_str().replace(from, to).parse().unwrap(), value.clone())).collect()
}

/// The key that a request copies from.
pub fn copy_source(headers: &HeaderMap) -> Option<String> {
    let (_, key) = headers.get("x-goog-copy-source")?.to_str().unwrap().split_once('/')?;
    Some(percent_encoding::percent_decode_str(key).decode_utf8_lossy().into_owned())
}

/// Refuses what Google would, with a status and a code, and puts the rest in S3's terms.
pub fn admit(
    request: &mut Request<Bytes>,
    current: Option<&Stored>,
    source: Option<&Stored>,
) -> Result<(), (u16, &'static str)> {
    let (headers, query) = (request.headers(), request.uri().query().unwrap_or_default());
    let differs = |name: &str, expected: String| headers.get(name).is_some_and(|value| *value != expected);
    let has_condition = ["if-match", "if-none-match"].iter().any(|name| headers.contains_key(*name));
    let is_conditional_multipart = query.contains("upload") && headers.contains_key("x-goog-if-generation-match");
    let names_multipart_etag = |name| headers.get(name).is_some_and(|etag| etag.as_bytes().contains(&b'-'));
    let refusals = [
        (
            headers.get("authorization").is_none_or(|value| *value != format!("Bearer {TOKEN}")),
            (401, "AuthenticationRequired"),
        ),
        (headers.keys().any(|name| name.as_str().starts_with("x-amz-")), (400, "ExcessHeaderValues")),
        ((has_condition && !request.method().is_safe()) || is_conditional_multipart, (400, "NotImplemented")),
        (
            names_multipart_etag("x-goog-copy-source-if-match") || names_multipart_etag("if-match"),
            (400, "InvalidArgument"),
        ),
        (
            differs("x-goog-copy-source-if-generation-match", source.map_or(0, |object| object.generation).to_string()),
            (412, "PreconditionFailed"),
        ),
        (
            headers.get("x-goog-encryption-kms-key-name").is_some_and(|key| key.to_str().unwrap().contains("Versions")),
            (400, "InvalidArgument"),
        ),
        (differs("x-goog-hash", crc32c(request.body())), (400, "BadDigest")),
        (
            headers.contains_key("content-md5")
                && differs("content-md5", BASE64_STANDARD.encode(md5::Md5::digest(request.body()))),
            (400, "BadDigest"),
        ),
        (
            differs("x-goog-if-generation-match", current.map_or(0, |object| object.generation).to_string()),
            (412, "PreconditionFailed"),
        ),
        (request.method() == Method::DELETE && query.is_empty() && current.is_none(), (404, "NoSuchKey")),
    ];
    refusals.into_iter().find(|refusal| refusal.0).map_or(Ok(()), |refusal| Err(refusal.1))?;
    *request.headers_mut() = renamed(headers, "x-goog-", "x-amz-");
    Ok(())
}

pub fn answer_headers(headers: &HeaderMap, current: Option<&Stored>, is_head: bool) -> HeaderMap {
    let mut headers = renamed(headers, "x-amz-", "x-goog-");
    if let Some(key) = headers.get_mut("x-goog-encryption-kms-key-name") {
        *key = format!("{}/cryptoKeyVersions/1", key.to_str().unwrap()).parse().unwrap();
    }
    if let Some(object) = current {
        headers.insert("x-goog-generation", object.generation.into());
        headers.insert("x-goog-stored-content-length", object.body.len().into());
        if is_head && object.label("content-encoding") == Some("gzip") {
            headers.remove("content-length");
        }
        headers.insert("x-goog-hash", object.google_hash.get_or_init(|| crc32c(&object.body)).parse().unwrap());
    }
    headers
}
