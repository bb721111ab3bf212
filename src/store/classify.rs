//! What an error response means, for every kind of bucket.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use url::Url;

use super::error::{Cause, ErrorResponse, StoreError};
use super::http::header;
use crate::clock::Timestamp;

const MAX_MESSAGE_CHARACTERS: usize = 400;

/// The codes with which S3 and its relatives say "not now", whatever the status. Several come with a 400.
const TRANSIENT_CODES: [&str; 19] = [
    "BadDigest",
    "BandwidthLimitExceeded",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "KMS.ThrottlingException",
    "Md5Mismatch",
    "OperationAborted",
    "PendingCopyOperation",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "XAmzContentSHA256Mismatch",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorDocument {
    code: String,
    message: String,
    /// Google names the identity and the missing permission here.
    details: String,
    region: Option<String>,
}

/// How token services, and gateways in front of stores, report an error.
#[derive(Deserialize)]
#[serde(untagged)]
enum JsonError {
    OAuth {
        error: String,
        #[serde(default)]
        error_description: String,
    },
    Nested {
        error: JsonMessage,
    },
    Plain(JsonMessage),
}

#[derive(Deserialize)]
struct JsonMessage {
    #[serde(alias = "Message")]
    message: String,
}

impl ErrorDocument {
    /// A body that is neither JSON nor XML gives an empty document.
    fn parse(body: &[u8]) -> Self {
        match serde_json::from_slice(body) {
            Ok(JsonError::OAuth { error, error_description }) => {
                Self { code: error, message: error_description, ..Self::default() }
            }
            Ok(JsonError::Nested { error } | JsonError::Plain(error)) => {
                Self { message: error.message, ..Self::default() }
            }
            Err(_) => quick_xml::de::from_reader(body).unwrap_or_default(),
        }
    }
}

pub fn classify(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> StoreError {
    let document = ErrorDocument::parse(body);
    let code = header(headers, "x-ms-error-code").unwrap_or(&document.code);
    let region = header(headers, "x-amz-bucket-region").map(str::to_owned).or(document.region);
    let message = format!("{} {}", document.message, document.details);
    let response = ErrorResponse { retry_after: retry_after(headers), ..error_response(status, code, message.trim()) };
    let cause = Cause::Response(response);
    if status.is_redirection()
        && let Some(location) = header(headers, "location").and_then(|location| Url::parse(location).ok())
    {
        return StoreError::Moved { origin: location.origin().ascii_serialization(), region };
    }
    match (status.as_u16(), code) {
        (_, "NoSuchBucket" | "ContainerNotFound") => StoreError::NoBucket,
        (_, "InvalidObjectState" | "BlobArchived") => StoreError::Archived,
        (301, _) | (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException" | "InvalidRegion") => {
            StoreError::WrongRegion(region)
        }
        _ if TRANSIENT_CODES.contains(&code) => StoreError::Unavailable(cause),
        (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken" | "TokenRefreshRequired") => StoreError::Denied(cause),
        (404, _) => StoreError::NotFound,
        // Azure has a family of codes for a blob that somebody has leased. The blob itself has not changed.
        (412, _) if code.starts_with("Lease") => StoreError::Rejected(cause),
        (412 | 416, _) | (_, "BlobAlreadyExists") => StoreError::Changed,
        (501, _) | (_, "NotImplemented") => StoreError::Unsupported(cause),
        (408 | 429 | 500.., _) => StoreError::Unavailable(cause),
        _ => StoreError::Rejected(cause),
    }
}

/// The header holds either seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = header(headers, "retry-after")?.trim();
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = chrono::DateTime::parse_from_rfc2822(value).ok()?;
    Some(Timestamp::from_parts(date.timestamp(), 0).since(Timestamp::now()))
}

pub fn error_response(status: StatusCode, code: &str, message: &str) -> ErrorResponse {
    let message: String = message.chars().take(MAX_MESSAGE_CHARACTERS).collect();
    let refuses_condition = status == StatusCode::BAD_REQUEST && complains_of_condition(code, &message);
    ErrorResponse { status, code: code.to_owned(), message, refuses_condition, retry_after: None }
}

/// Stores have no common codes for the three complaints below, and some make them only in prose. These are the only
/// places that read a store's message, and what they find only ever leads to another try.
fn mentions(code: &str, message: &str, signs: &[&str]) -> bool {
    let text = format!("{code}: {message}").to_ascii_lowercase();
    signs.iter().any(|sign| text.contains(sign))
}

fn complains_of_condition(code: &str, message: &str) -> bool {
    const SIGNS: [&str; 6] =
        ["notimplemented", "unsupportedheader", "condition", "if-match", "if-none-match", "generation-match"];
    // `PreconditionFailed` means a condition that was understood and does not hold.
    !mentions(code, message, &["preconditionfailed"]) && mentions(code, message, &SIGNS)
}

pub fn asks_for_checksum(response: &ErrorResponse) -> bool {
    mentions(&response.code, &response.message, &["content-md5", "contentmd5", "checksum"])
}

pub fn asks_for_virtual_host(response: &ErrorResponse) -> bool {
    mentions(&response.code, &response.message, &["virtual", "pathstyle", "path style", "path-style"])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_for(status: u16, code: &str, message: &str) -> StoreError {
        let body = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
        classify(StatusCode::from_u16(status).unwrap(), &HeaderMap::new(), body.as_bytes())
    }

    #[test]
    fn an_error_keeps_the_status_the_code_and_the_message() {
        let error = error_for(503, "SlowDown", "Reduce your request rate.");
        assert_eq!(error.to_string(), "HTTP 503 SlowDown: Reduce your request rate.");
        assert!(error.has_code("SlowDown"));
        let StoreError::Unavailable(Cause::Response(response)) = error else { panic!("{error}") };
        assert_eq!(response.status, StatusCode::SERVICE_UNAVAILABLE);
        assert_eq!(response.message, "Reduce your request rate.");
    }

    #[test]
    fn the_text_leaves_out_what_is_missing_and_cannot_forge_a_log_line() {
        assert_eq!(error_for(403, "", "").to_string(), "access denied (HTTP 403)");
        assert_eq!(error_for(409, "Busy", "").to_string(), "HTTP 409 Busy");
        assert_eq!(error_for(409, "Busy", "one\ntwo").to_string(), "HTTP 409 Busy: one\\ntwo");
    }

    #[test]
    fn a_reason_is_kept_from_json_and_from_googles_details() {
        let text = |body: &str| classify(StatusCode::BAD_REQUEST, &HeaderMap::new(), body.as_bytes()).to_string();
        let oauth = r#"{"error":"invalid_grant","error_description":"Token has been revoked."}"#;
        assert_eq!(text(oauth), "HTTP 400 invalid_grant: Token has been revoked.");
        assert!(text(r#"{"error":{"code":400,"message":"No such pool."}}"#).ends_with("No such pool."));
        let google =
            "<Error><Code>C</Code><Message>No.</Message><Details>a@b lacks storage.objects.list</Details></Error>";
        assert_eq!(text(google), "HTTP 400 C: No. a@b lacks storage.objects.list");
    }

    #[test]
    fn throttling_is_retried_whatever_its_status_and_says_for_how_long() {
        assert!(matches!(error_for(400, "ThrottlingException", ""), StoreError::Unavailable(_)));
        let wait = |value: &str| {
            let headers = HeaderMap::from_iter([(http::header::RETRY_AFTER, value.parse().unwrap())]);
            classify(StatusCode::TOO_MANY_REQUESTS, &headers, b"").retry_after()
        };
        assert_eq!(wait("7"), Some(Duration::from_secs(7)));
        assert_eq!(wait("Tue, 14 Nov 2023 22:13:20 GMT"), Some(Duration::ZERO));
        assert_eq!(wait("soon"), None);
    }

    #[test]
    fn a_code_matches_only_as_a_whole() {
        assert!(!error_for(400, "InvalidUri: or not", "InvalidUri").has_code("InvalidUri"));
    }

    #[test]
    fn a_refused_condition_is_told_from_a_failed_one() {
        assert!(error_for(501, "", "").refuses_condition());
        assert!(error_for(400, "UnsupportedHeader", "").refuses_condition());
        assert!(error_for(400, "InvalidArgument", "If-Match is not supported here.").refuses_condition());
        assert!(!error_for(400, "PreconditionFailed", "The condition does not hold.").refuses_condition());
        assert!(!error_for(400, "InvalidArgument", "The key is too long.").refuses_condition());
        assert!(!error_for(409, "Conflict", "Another conditional request is running.").refuses_condition());
    }
}
