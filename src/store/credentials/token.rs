//! Asks a token service for a bearer token, and reads its answer.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, Limited};
use reqwest::RequestBuilder;
use serde_json::Value;

use super::cache::Lifetime;
use super::error::{CredentialsError, LoginError};
use super::fits_in_header;
use crate::causes::describe;
use crate::clock::Timestamp;
use crate::store::classify::classify;
use crate::store::client::certificate_problem;
use crate::store::error::{Cause, StoreError};

const MAX_ANSWER_BYTES: usize = 1 << 20;

pub struct Token {
    pub text: String,
    pub lifetime: Lifetime,
}

impl Token {
    pub fn new(text: &str, lifetime: Lifetime) -> Result<Self, LoginError> {
        let text = text.trim();
        if !fits_in_header(text) {
            return Err(CredentialsError::Unprintable.into());
        }
        Ok(Self { text: text.to_owned(), lifetime })
    }

    /// From the JSON of an OAuth service, a metadata service or the Azure CLI. An error never quotes it.
    pub fn parse(answer: &[u8]) -> Result<Self, LoginError> {
        let answer: Value = serde_json::from_slice(answer).unwrap_or_default();
        let text = answer["access_token"].as_str().or(answer["accessToken"].as_str()).unwrap_or_default();
        if text.is_empty() {
            return Err(LoginError::Refused("the answer holds no token".into()));
        }
        // Azure's services write some numbers as strings.
        let number = |name: &str| answer[name].as_u64().or_else(|| answer[name].as_str()?.parse().ok());
        let after = |start: Timestamp, name: &str| Some(start.plus(Duration::from_secs(number(name)?)));
        let expiry = after(Timestamp::default(), "expires_on").or_else(|| after(Timestamp::now(), "expires_in"));
        Self::new(text, expiry.map_or(Lifetime::Short { expiry: None }, Lifetime::Until))
    }
}

/// A token service's answer, whatever its status.
pub struct Answer {
    pub status: StatusCode,
    body: Bytes,
}

impl Answer {
    pub async fn to(request: RequestBuilder) -> Result<Self, LoginError> {
        let response = http::Response::from(request.send().await.map_err(unanswered)?);
        let status = response.status();
        match Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await {
            Ok(body) => Ok(Self { status, body: body.to_bytes() }),
            Err(_) => Err(LoginError::Unavailable("the answer was cut short, or is too long".into())),
        }
    }

    pub fn into_body(self) -> Result<Bytes, LoginError> {
        if self.status.is_success() { Ok(self.body) } else { Err(refusal(self.status, &self.body)) }
    }

    pub fn into_token(self) -> Result<Token, LoginError> {
        Token::parse(&self.into_body()?)
    }
}

/// It names the host only, since the rest of a URL may hold a secret.
fn unanswered(error: reqwest::Error) -> LoginError {
    if error.is_builder() {
        return LoginError::Refused("its settings cannot be put in a request".into());
    }
    let host = error.url().and_then(|url| url.host_str()).unwrap_or("the service").to_owned();
    if let Some(problem) = certificate_problem(&error) {
        return LoginError::Unreachable(format!(
            "{host}: {problem}; a private one goes in the file AWS_CA_BUNDLE names"
        ));
    }
    let is_connect = error.is_connect();
    let reason = format!("no answer from {host}: {}", describe(&error.without_url()));
    if is_connect { LoginError::Unreachable(reason) } else { LoginError::Unavailable(reason) }
}

/// What a token service means by an error, in its own words.
pub fn refusal(status: StatusCode, body: &[u8]) -> LoginError {
    // With the real status, a 404 would be taken for a missing object and lose its message.
    let (code, message) = match classify(StatusCode::BAD_REQUEST, &HeaderMap::new(), body) {
        StoreError::Rejected(Cause::Response(response))
        | StoreError::Denied(Cause::Response(response))
        | StoreError::Unavailable(Cause::Response(response)) => (response.code, response.message),
        _ => Default::default(),
    };
    let mut words = [code, message].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ");
    if words.is_empty() {
        words = plain_text(body).unwrap_or_default().to_owned();
    }
    // Entra puts the ids of a request on further lines.
    let words = words.lines().next().unwrap_or_default();
    let reason = format!("HTTP {} {words}", status.as_u16()).trim_end().to_owned();
    match status.as_u16() {
        408 | 410 | 429 | 500.. => LoginError::Unavailable(reason),
        _ => LoginError::Refused(reason),
    }
}

/// Google's metadata server gives its reasons as plain text. A web page, or JSON of an unknown shape, is left out.
fn plain_text(body: &[u8]) -> Option<&str> {
    let text = str::from_utf8(body).ok()?.trim();
    (!text.starts_with(['<', '{', '['])).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expiry_is_read_in_each_services_form_and_no_number_overflows() {
        let expiry = |fields: &str| {
            let answer = format!(r#"{{"access_token":"t",{fields}}}"#);
            Token::parse(answer.as_bytes()).unwrap().lifetime.expiry()
        };
        assert_eq!(expiry(r#""expires_on":"7","expires_in":"3600""#), Some(Timestamp::from_parts(7, 0)));
        assert!(expiry(r#""expires_in":3600"#) > Some(Timestamp::now()));
        assert_eq!(expiry(r#""expires_in":18446744073709551615"#), Some(Timestamp(i64::MAX)));
        assert_eq!(expiry(r#""expiresOn":"2030-01-01 10:00:00.000000""#), None);
    }
}
