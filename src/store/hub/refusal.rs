//! What the Hub's errors mean, and what a user can do about them.

use http::{HeaderMap, HeaderValue, StatusCode};

use super::location::RepoId;
use super::token::Token;
use crate::store::classify::error_response;
use crate::store::error::{Cause, StoreError};
use crate::store::http::header;

/// The Hub answers 401 both to a bad token and to a stranger who asks for a private repository. Only its message tells
/// them apart.
const BAD_TOKEN_SIGNS: [&str; 3] = ["invalid credentials", "expired", "revoked"];

/// Explains the errors of the requests for one repository.
pub struct Refusals<'a> {
    pub endpoint: &'a str,
    pub repo: RepoId,
    pub token: &'a Token,
}

pub fn advised(problem: String, advice: impl Into<String>) -> Cause {
    Cause::Advised { problem, advice: advice.into() }
}

impl Refusals<'_> {
    /// `sent` is the request's `Authorization`. `NotFound` is left for the caller, who knows what it has asked for.
    pub fn explain(&self, status: StatusCode, headers: &HeaderMap, sent: Option<&HeaderValue>) -> StoreError {
        let code = without_token(header(headers, "x-error-code").unwrap_or_default(), sent);
        let message = without_token(header(headers, "x-error-message").unwrap_or_default(), sent);
        let blames_token = BAD_TOKEN_SIGNS.iter().any(|sign| message.to_ascii_lowercase().contains(sign));
        let response = error_response(status, &code, &message);
        match (status.as_u16(), code.as_str()) {
            (401, code) if sent.is_some() && (blames_token || code.is_empty()) => self.bad_token(),
            (_, "GatedRepo") => self.gated(),
            (_, "RepoNotFound") | (401, _) => self.missing_repository(),
            (_, "RevisionNotFound") => self.missing_commit(),
            (403, _) => {
                let advice = format!("check {}/{}, and that the token may read it", self.endpoint, self.repo);
                StoreError::Denied(advised(response.to_string(), advice))
            }
            // Any other 404 may be a proxy's, and must not make a folder look empty.
            (404, "EntryNotFound") => StoreError::NotFound,
            (408 | 500.., _) => StoreError::Unavailable(Cause::Response(response)),
            _ => StoreError::Rejected(Cause::Response(response)),
        }
    }

    fn name(&self) -> String {
        format!("{} {}", self.repo.kind.singular(), self.repo.name)
    }

    fn bad_token(&self) -> StoreError {
        let problem = format!("the Hub rejects {} as invalid or expired", self.token.describe());
        let advice = format!(
            "make a new one at {}/settings/tokens, and {}; for a public repository, add --no-sign-request",
            self.endpoint,
            self.token.how_to_set()
        );
        StoreError::Denied(advised(problem, advice))
    }

    pub fn gated(&self) -> StoreError {
        let page = format!("{}/{}", self.endpoint, self.repo);
        let advice = if self.token.is_set() {
            format!("ask for access at {page}, and check that {} may read gated repositories", self.token.describe())
        } else {
            format!("ask for access at {page}, and then {}", self.token.how_to_set())
        };
        StoreError::Denied(advised(format!("the {} is gated", self.name()), advice))
    }

    /// It is a denial, because the Hub says the same of a private repository.
    fn missing_repository(&self) -> StoreError {
        let problem = format!("the {} was not found: it does not exist, or is private", self.name());
        let if_private = if self.token.is_set() {
            format!("check that {} may read it", self.token.describe())
        } else {
            self.token.how_to_set()
        };
        let advice =
            format!("check its name, and whether it needs datasets/ or spaces/; if it is private, {if_private}");
        StoreError::Denied(advised(problem, advice))
    }

    /// Once a revision has been resolved, requests name its commit.
    pub fn missing_commit(&self) -> StoreError {
        let problem = format!("the {} no longer has the commit that is mounted", self.name());
        StoreError::Rejected(advised(problem, "its history may have been rewritten: run `tierfs refresh`"))
    }

    pub fn unknown_revision(&self, revision: &str) -> StoreError {
        let problem = format!("the revision {revision:?} was not found in the {}", self.name());
        let advice = "name a branch, a tag or a commit, and write a slash in a branch's name as %2F";
        StoreError::Rejected(advised(problem, advice))
    }

    /// For a mirror, which may not say which of the two it lacks.
    pub fn unknown_repository_or_revision(&self, revision: &str) -> StoreError {
        let problem = format!("the {} was not found, or has no revision {revision:?}", self.name());
        StoreError::Rejected(advised(problem, format!("check both, and that {} is the Hub or a mirror", self.endpoint)))
    }

    pub fn missing_folder(&self, folder: &str, revision: &str) -> StoreError {
        let folder = folder.trim_end_matches('/');
        let problem =
            format!("the folder {folder:?} was not found at the revision {revision:?} of the {}", self.name());
        StoreError::Rejected(advised(problem, "the path must name a folder, and not a file"))
    }
}

/// A gateway in front of the Hub may quote the request.
fn without_token(text: &str, sent: Option<&HeaderValue>) -> String {
    match sent.and_then(|value| value.to_str().ok()?.strip_prefix("Bearer ")) {
        Some(secret) => text.replace(secret, "[token]"),
        None => text.to_owned(),
    }
}
