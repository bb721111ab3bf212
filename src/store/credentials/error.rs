//! Why a login failed.

const HIDDEN: &str = "[secret]";
/// This much of a secret's start does not appear by chance.
const TELLING_CHARACTERS: usize = 16;

/// Why there is nothing to sign requests with. It never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CredentialsError {
    #[error("none were found")]
    NotFound,
    /// Like `NotFound`, with what came of the places that were tried.
    #[error("none were found: {0}")]
    NoneAnswered(String),
    #[error("the key id or token holds spaces or control characters")]
    Unprintable,
    #[error("no account is named")]
    NoAccount,
    /// `place` is a variable, or an entry in a file.
    #[error("{place} is not valid")]
    Invalid { place: String },
    #[error("{place} must name a file, and seems to hold the contents of one")]
    NotAFileName { place: String },
    #[error("{0} and {1} are both set")]
    Ambiguous(String, String),
    #[error("the endpoint is that of the account {of_endpoint}, and the source names the account {of_source}")]
    OtherAccount { of_endpoint: String, of_source: String },
    #[error("--requester-pays needs a project to bill, and none is named")]
    NoBillingProject,
    #[error("cannot read {bundle}: {reason}")]
    UnusableCaBundle { bundle: String, reason: String },
    /// `reason` is in the words of whatever refused, where it gave any.
    #[error("cannot log in with {identity}: {reason}")]
    LoginFailed { identity: String, reason: String },
}

/// Why one attempt at a login failed. The cache adds whose login it was.
#[derive(Debug)]
pub enum LoginError {
    /// The settings allow no attempt.
    Unusable(CredentialsError),
    /// Another attempt would fail too.
    Refused(String),
    /// The service is there, and another attempt may succeed.
    Unavailable(String),
    /// Nothing took the connection.
    Unreachable(String),
}

impl LoginError {
    /// A service or a parser may quote what it was given.
    pub fn without_secret(self, secret: &str) -> Self {
        if secret.is_empty() {
            return self;
        }
        let hide = |reason: String| with_secret_hidden(&reason, secret);
        match self {
            Self::Unusable(error) => Self::Unusable(error),
            Self::Refused(reason) => Self::Refused(hide(reason)),
            Self::Unavailable(reason) => Self::Unavailable(hide(reason)),
            Self::Unreachable(reason) => Self::Unreachable(hide(reason)),
        }
    }
}

impl From<CredentialsError> for LoginError {
    fn from(error: CredentialsError) -> Self {
        Self::Unusable(error)
    }
}

/// A long message is cut short, perhaps in the middle of the secret. Then all that follows the secret's start goes.
fn with_secret_hidden(text: &str, secret: &str) -> String {
    let text = text.replace(secret, HIDDEN);
    let start: String = secret.chars().take(TELLING_CHARACTERS).collect();
    match text.split_once(&start) {
        Some((before, _)) => format!("{before}{HIDDEN}"),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_even_if_only_its_start_is_quoted() {
        let secret = "0123456789abcdefghijklmnop";
        assert_eq!(with_secret_hidden(&format!("{secret} is old"), secret), "[secret] is old");
        assert_eq!(with_secret_hidden(&format!("cannot use {}", &secret[..20]), secret), "cannot use [secret]");
    }
}
