//! Requests to the Hub, and to the hosts that it redirects to.

use std::ops::Range;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, LOCATION, RANGE};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Response;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::location::{RepoId, RepoKind, is_commit_id};
use super::pauses::{Pauses, Quota};
use super::refusal::{Refusals, advised};
use super::token::Token;
use crate::causes::describe;
use crate::clock::Timestamp;
use crate::runtime::Blocking;
use crate::store::classify::error_response;
use crate::store::client::http_client;
use crate::store::credentials::Credentials;
use crate::store::error::{Cause, Result, StoreError};
use crate::store::http::header;
use crate::sync::Mutex;

const MAX_REDIRECTS: usize = 8;
/// A mirror may ignore `expand`, and name every file of a huge dataset.
const MAX_DOCUMENT_BYTES: usize = 64 << 20;
const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

/// What the Hub says of a revision.
pub struct Revision {
    pub commit_id: String,
    pub made: Timestamp,
    pub may_be_gated: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RevisionDocument {
    id: Option<String>,
    sha: String,
    last_modified: Option<String>,
    /// False, or the way in which access is granted.
    #[serde(default)]
    gated: serde_json::Value,
}

/// Where the Hub's own redirects have led.
pub enum Hop {
    Answer(Response),
    /// It is on another host, and has not been asked.
    Elsewhere(Url),
}

/// Each call is one attempt. The token goes only to the scheme, host and port of the endpoint, and no error holds a URL
/// that the Hub has given.
pub struct HubClient {
    http: reqwest::Client,
    /// With no slash at the end.
    endpoint: String,
    origin: url::Origin,
    /// It follows a rename, which saves a redirect for each request.
    repo: Mutex<RepoId>,
    token: Token,
    pauses: Pauses,
}

impl HubClient {
    pub fn new(io: &Blocking, endpoint: &str, repo: RepoId, credentials: &Credentials) -> Result<Self> {
        Ok(Self {
            http: http_client(io, credentials)?,
            endpoint: endpoint.to_owned(),
            origin: parse(endpoint)?.origin(),
            repo: Mutex::new(repo),
            token: Token::find(io, credentials),
            pauses: Pauses::default(),
        })
    }

    pub fn token(&self) -> &Token {
        &self.token
    }

    pub fn refusals(&self) -> Refusals<'_> {
        Refusals { endpoint: &self.endpoint, repo: self.repo(), token: &self.token }
    }

    fn repo(&self) -> RepoId {
        self.repo.lock().clone()
    }

    pub fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.origin
    }

    fn api_url(&self, rest: &str) -> Result<Url> {
        let RepoId { kind, name } = self.repo();
        parse(&format!("{}/api/{}/{name}{rest}", self.endpoint, kind.plural()))
    }

    /// Of the first page of a folder's listing.
    pub fn tree_url(&self, commit: &str, folder: &str, is_recursive: bool) -> Result<Url> {
        let path = format!("/tree/{commit}/{}", utf8_percent_encode(folder, ESCAPED_IN_PATH));
        let query = if is_recursive { "?recursive=true" } else { "" };
        self.api_url(&[path.trim_end_matches('/'), query].concat())
    }

    pub fn file_url(&self, commit: &str, key: &str) -> Result<Url> {
        let path = utf8_percent_encode(key, ESCAPED_IN_PATH);
        parse(&format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.repo()))
    }

    pub async fn revision(&self, revision: &str) -> Result<Revision> {
        let kind = self.repo().kind;
        // Without `expand` the answer names every file. A space cannot be gated, and the Hub refuses the question.
        let gated = if kind == RepoKind::Space { "" } else { "&expand=gated" };
        let escaped = utf8_percent_encode(revision, ESCAPED_IN_SEGMENT);
        let url = self.api_url(&format!("/revision/{escaped}?expand=sha&expand=lastModified{gated}"))?;
        let response = match self.follow(Method::GET, url.clone(), None, Quota::Api).await {
            Ok(response) => response,
            Err(error) if error == self.refusals().missing_commit() => {
                return Err(self.refusals().unknown_revision(revision));
            }
            Err(error) if error == StoreError::NotFound || error.has_status(StatusCode::NOT_FOUND) => {
                return Err(self.refusals().unknown_repository_or_revision(revision));
            }
            Err(error) => return Err(error),
        };
        let has_moved = *response.url() != url && self.is_hub(response.url());
        let document: RevisionDocument = read_json(response).await?;
        if !is_commit_id(&document.sha) {
            return Err(not_the_hubs("it names no commit"));
        }
        if has_moved && let Some(renamed) = document.id.and_then(|name| RepoId::new(kind, &name)) {
            *self.repo.lock() = renamed;
        }
        let made = document.last_modified.and_then(|text| chrono::DateTime::parse_from_rfc3339(&text).ok());
        Ok(Revision {
            commit_id: document.sha,
            made: Timestamp::from_parts(made.map_or(0, |made| made.timestamp()), 0),
            may_be_gated: kind != RepoKind::Space && document.gated != false,
        })
    }

    /// Follows every redirect, to a successful answer.
    pub async fn follow(&self, method: Method, url: Url, range: Option<&Range<u64>>, quota: Quota) -> Result<Response> {
        match self.send_while(method, url, range, quota, |_| true).await? {
            Hop::Answer(response) => Ok(response),
            Hop::Elsewhere(_) => Err(not_the_hubs("its redirects lead nowhere")),
        }
    }

    /// Follows the redirects of a request for all of a file for as long as they stay on the Hub.
    pub async fn follow_on_hub(&self, method: Method, url: Url) -> Result<Hop> {
        self.send_while(method, url, None, Quota::Files, |url| self.is_hub(url)).await
    }

    async fn send_while(
        &self,
        method: Method,
        mut url: Url,
        range: Option<&Range<u64>>,
        quota: Quota,
        may_ask: impl Fn(&Url) -> bool,
    ) -> Result<Hop> {
        for _ in 0..=MAX_REDIRECTS {
            if !may_ask(&url) {
                return Ok(Hop::Elsewhere(url));
            }
            let response = self.send(method.clone(), url, range, quota).await?;
            if response.status().is_success() {
                return Ok(Hop::Answer(response));
            }
            let target = header(response.headers(), LOCATION.as_str());
            url = linked_url(response.url(), target.ok_or_else(|| not_the_hubs("a redirect has no target"))?)?;
            // A connection is used again only if its body has been read.
            let _ = read_body(response).await;
        }
        Err(not_the_hubs("its redirects do not end"))
    }

    /// One request, whose answer is a success or a redirect.
    async fn send(&self, method: Method, url: Url, range: Option<&Range<u64>>, quota: Quota) -> Result<Response> {
        let is_hub = self.is_hub(&url);
        let host = url.origin().ascii_serialization();
        let mut request = self.http.request(method, url).header(ACCEPT_ENCODING, "identity");
        let mut authorization = None;
        if is_hub {
            self.pauses.check(quota, self.token.is_set())?;
            authorization = self.token.header()?;
        }
        if let Some(authorization) = &authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        if let Some(range) = range {
            request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end.saturating_sub(1)));
        }
        let response = request.send().await.map_err(|error| unanswered(error, &host))?;
        let status = response.status();
        if status.is_success() || status.is_redirection() {
            Ok(response)
        } else if status == StatusCode::TOO_MANY_REQUESTS {
            // Another host's limit is not the Hub's, and holds back nothing else.
            let own = Pauses::default();
            let pauses = if is_hub { &self.pauses } else { &own };
            Err(pauses.begin(quota, response.headers(), self.token.is_set()))
        } else if is_hub || matches!(quota, Quota::Api) {
            Err(self.refusals().explain(status, response.headers(), authorization.as_ref()))
        } else {
            // Its own words may quote the signed URL.
            let response = error_response(status, "", &format!("{host} did not send the file"));
            Err(StoreError::Unavailable(Cause::Response(response)))
        }
    }
}

fn parse(url: &str) -> Result<Url> {
    Url::parse(url).map_err(|_| StoreError::Rejected(Cause::UnusableEndpoint))
}

/// The target of a redirect or of a link, which may be relative.
pub fn linked_url(from: &Url, target: &str) -> Result<Url> {
    let url = from.join(target).map_err(|_| not_the_hubs("a link in it is not a URL"))?;
    if url.scheme() == "https" || url.scheme() == from.scheme() {
        Ok(url)
    } else {
        Err(not_the_hubs("a link in it does not use HTTPS"))
    }
}

pub fn not_the_hubs(why: &str) -> StoreError {
    StoreError::Rejected(advised(format!("the answer is not the Hub's: {why}"), "check --endpoint-url and HF_ENDPOINT"))
}

fn unanswered(error: reqwest::Error, host: &str) -> StoreError {
    let is_refusal = error.is_connect() && !error.is_timeout();
    let text = format!("{host}: {}", describe(&error.without_url()));
    StoreError::Unavailable(if is_refusal { Cause::Unreachable(text) } else { Cause::Transport(text) })
}

async fn read_body(response: Response) -> Result<Bytes> {
    let body = http::Response::from(response).into_body().map_err(reqwest::Error::without_url);
    match Limited::new(body, MAX_DOCUMENT_BYTES).collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(not_the_hubs("it is too long")),
        Err(error) => Err(StoreError::Unavailable(Cause::Transport(describe(&*error)))),
    }
}

pub async fn read_json<T: DeserializeOwned>(response: Response) -> Result<T> {
    // The parser's message may quote the answer, and that may quote the request.
    serde_json::from_slice(&read_body(response).await?)
        .map_err(|_| not_the_hubs("it is not the JSON that was expected"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_may_be_relative_but_may_not_leave_https() {
        let from = Url::parse("https://hub.test/a/b").unwrap();
        assert_eq!(linked_url(&from, "/c?d").unwrap().as_str(), "https://hub.test/c?d");
        for target in ["http://hub.test/c", "file:///c", "https://["] {
            assert!(linked_url(&from, target).is_err(), "{target}");
        }
    }
}
