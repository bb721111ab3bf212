//! The ways in which stores that speak S3's protocol differ from Amazon's, for the bucket in memory to play.

use bytes::Bytes;
use http::{Request, Response};

use super::server::{Seen, Verb, error_saying};

/// A bucket that is named in the host name is below this domain.
pub const DOMAIN: &str = "store.localhost";
pub const DIRECTORY_BUCKET: &str = "data--usw2-az1--x-s3";
const SESSION_KEY: &str = "session-key";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Conditions {
    #[default]
    Enforced,
    Ignored,
    /// With a 501.
    Refused,
    /// With a 412, even if they hold.
    Misread,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect {
    pub refuses_path_style: bool,
    /// The endpoint that a mount is given answers everything with a 301 and a `Location`.
    pub has_moved: bool,
    pub on_puts: Conditions,
    pub on_completions: Conditions,
    pub on_copies: Conditions,
    pub on_deletes: Conditions,
    pub fails_quoted_etags: bool,
    pub ignores_source_conditions: bool,
    pub refuses_multipart_etags: bool,
    pub completes_without_etag: bool,
    pub drops_tags_of_copies_and_parts: bool,
    pub denies_missing_keys: bool,
    pub cannot_copy_parts: bool,
    pub composes_names: bool,
    pub has_object_lock: bool,
    pub requester_pays: bool,
    /// Its listings have no order and take only whole folders, and it wants a session.
    pub is_directory_bucket: bool,
    pub lists_in_no_order: bool,
}

impl Dialect {
    /// Each has all that is known of the stores that it is named after. `.ci/run` runs the tests against each.
    pub fn named(name: &str) -> Self {
        let plain = Self::default();
        let ignoring = Self {
            on_puts: Conditions::Ignored,
            on_completions: Conditions::Ignored,
            on_copies: Conditions::Ignored,
            on_deletes: Conditions::Ignored,
            ..plain
        };
        match name {
            "spaces" => Self {
                on_puts: Conditions::Enforced,
                fails_quoted_etags: true,
                ignores_source_conditions: true,
                completes_without_etag: true,
                drops_tags_of_copies_and_parts: true,
                denies_missing_keys: true,
                ..ignoring
            },
            "wasabi" => Self { has_moved: true, ignores_source_conditions: true, ..ignoring },
            "gcs-through-s3" => Self { refuses_multipart_etags: true, cannot_copy_parts: true, ..ignoring },
            "r2-and-coreweave" => {
                Self { refuses_path_style: true, composes_names: true, on_copies: Conditions::Ignored, ..plain }
            }
            "b2-with-object-lock" => Self {
                on_puts: Conditions::Refused,
                on_completions: Conditions::Refused,
                on_copies: Conditions::Refused,
                on_deletes: Conditions::Refused,
                has_object_lock: true,
                ..plain
            },
            "express" => Self { is_directory_bucket: true, lists_in_no_order: true, ..plain },
            _ => panic!("there is no dialect {name:?}"),
        }
    }

    fn conditions_on(&self, seen: &Seen) -> Conditions {
        match seen.verb {
            Verb::Put => self.on_puts,
            Verb::Complete => self.on_completions,
            Verb::Copy => self.on_copies,
            Verb::Delete => self.on_deletes,
            _ => Conditions::Enforced,
        }
    }

    /// The answer to a request that never gets as far as the bucket. `session` is the only valid token.
    pub fn intercept(&self, request: &Request<Bytes>, seen: &Seen, session: &str) -> Option<Response<Bytes>> {
        let header = |name: &str| seen.headers.get(name).map(|value| value.to_str().unwrap());
        let has_condition = header("if-match").or(header("if-none-match")).is_some();
        let etag_conditions = [header("x-amz-copy-source-if-match"), header("if-match").filter(|_| !seen.writes())];
        let refusals = [
            (
                self.refuses_path_style && !is_virtual(request),
                (400, "PathStyleRequestNotAllowed", "Use virtual-hosted requests."),
            ),
            (self.requester_pays && header("x-amz-request-payer") != Some("requester"), (403, "AccessDenied", "")),
            (has_condition && self.conditions_on(seen) == Conditions::Refused, (501, "NotImplemented", "")),
            (has_condition && self.conditions_on(seen) == Conditions::Misread, (412, "PreconditionFailed", "")),
            (
                self.fails_quoted_etags
                    && seen.verb == Verb::Put
                    && header("if-match").is_some_and(|it| it.contains('"')),
                (412, "PreconditionFailed", ""),
            ),
            (
                self.refuses_multipart_etags && etag_conditions.iter().flatten().any(|etag| etag.contains('-')),
                (400, "InvalidArgument", "Invalid argument."),
            ),
            (
                self.cannot_copy_parts && seen.verb == Verb::Copy && seen.query.contains("partNumber"),
                (400, "NotImplemented", "A header you provided implies functionality that is not implemented."),
            ),
            (
                self.has_object_lock && matches!(seen.verb, Verb::Put | Verb::Part) && header("content-md5").is_none(),
                (400, "InvalidRequest", "Content-MD5 is required for requests with Object Lock parameters."),
            ),
        ];
        if let Some((_, (status, code, message))) = refusals.into_iter().find(|(applies, _)| *applies) {
            return Some(error_saying(status, code, message));
        }
        if self.is_directory_bucket { intercept_for_directory_bucket(seen, session) } else { None }
    }
}

pub fn is_virtual(request: &Request<Bytes>) -> bool {
    request.headers().get("host").is_some_and(|host| host.to_str().unwrap().contains(&format!(".{DOMAIN}")))
}

fn intercept_for_directory_bucket(seen: &Seen, session: &str) -> Option<Response<Bytes>> {
    let header = |name: &str| seen.headers.get(name).map_or("", |value| value.to_str().unwrap());
    let takes_own_keys = matches!(seen.verb, Verb::Session | Verb::Copy);
    let key = if takes_own_keys { super::ACCESS_KEY } else { SESSION_KEY };
    let is_signed = header("authorization").contains(&format!("Credential={key}/"))
        && header("authorization").contains("/s3express/aws4_request")
        && header("x-amz-s3session-token") == if takes_own_keys { "" } else { session };
    if !is_signed {
        return Some(error_saying(403, "AccessDenied", "The session is not valid."));
    }
    if seen.verb == Verb::Session {
        let keys = format!("<AccessKeyId>{SESSION_KEY}</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>");
        let credentials = format!("<Credentials><SessionToken>{session}</SessionToken>{keys}</Credentials>");
        return Some(Response::new(format!("<CreateSessionResult>{credentials}</CreateSessionResult>").into()));
    }
    let is_unsupported = url::form_urlencoded::parse(seen.query.as_bytes())
        .any(|(name, value)| name == "start-after" || (name == "prefix" && !value.is_empty() && !value.ends_with('/')));
    is_unsupported.then(|| error_saying(400, "InvalidRequest", "A directory bucket lists only whole directories."))
}
