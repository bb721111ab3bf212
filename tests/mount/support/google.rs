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

/// Refuses what Google would, with a status and a code, and puts the rest in S3's terms.
pub fn admit(request: &mut Request<Bytes>, current: Option<&Stored>) -> Result<(), (u16, &'static str)> {
    let (headers, query) = (request.headers(), request.uri().query().unwrap_or_default());
    let differs = |name: &str, expected: String| headers.get(name).is_some_and(|value| *value != expected);
    let has_condition = ["if-match", "if-none-match"].iter().any(|name| headers.contains_key(*name));
    let is_conditional_multipart = query.contains("upload") && headers.contains_key("x-goog-if-generation-match");
    let refusals = [
        (
            headers.get("authorization").is_none_or(|value| *value != format!("Bearer {TOKEN}")),
            (401, "AuthenticationRequired"),
        ),
        (headers.keys().any(|name| name.as_str().starts_with("x-amz-")), (400, "ExcessHeaderValues")),
        ((has_condition && !request.method().is_safe()) || is_conditional_multipart, (400, "NotImplemented")),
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

pub fn answer_headers(headers: &HeaderMap, current: Option<&Stored>) -> HeaderMap {
    let mut headers = renamed(headers, "x-amz-meta-", "x-goog-meta-");
    if let Some(object) = current {
        headers.insert("x-goog-generation", object.generation.into());
        headers.insert("x-goog-hash", object.google_hash.get_or_init(|| crc32c(&object.body)).parse().unwrap());
    }
    headers
}
