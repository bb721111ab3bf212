//! Why a login failed.

/// Why there is nothing to sign requests with. It never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CredentialsError {
    #[error("none were found")]
    NotFound,
    #[error("looking for them took too long")]
    TimedOut,
    #[error("the key id or token holds spaces or control characters")]
    Unprintable,
    #[error("no account is named")]
    NoAccount,
    /// The value of one of the given variables cannot be used.
    #[error("{variable} is not valid")]
    Invalid { variable: &'static str },
    /// The library that looks for credentials failed, and this is its account of why.
    #[error("{0}")]
    Provider(String),
}
