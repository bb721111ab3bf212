//! The logins that Google's own library makes: federation and impersonation.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use google_cloud_auth::credentials::{external_account, external_account_authorized_user, impersonated};
use google_cloud_auth::errors::CredentialsError as LibraryError;
use http::StatusCode;
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::Value;

use crate::causes::describe;
use crate::store::credentials::cache::Lifetime;
use crate::store::credentials::error::LoginError;
use crate::store::credentials::files::read_for_login;
use crate::store::credentials::source::CredentialSource;
use crate::store::credentials::token::{Token, refusal};

/// The library's credentials are built anew each time, because they keep a token even after the store has denied it.
pub async fn token(kind: &str, mut key: Value, source: &CredentialSource) -> Result<Token, LoginError> {
    // The library panics if it has to sign and there is no default. This fails only if there is one already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let subject_token = SubjectToken::substitute(&mut key, source).await?;
    let credentials = match kind {
        "external_account" => external_account::Builder::new(key).build_access_token_credentials(),
        "external_account_authorized_user" => {
            external_account_authorized_user::Builder::new(key).build_access_token_credentials()
        }
        "impersonated_service_account" => impersonated::Builder::new(key).build_access_token_credentials(),
        _ => return Err(LoginError::Refused(format!("the type {kind:?} is not supported"))),
    };
    let credentials = credentials.map_err(|error| LoginError::Refused(describe(&error)))?;
    let secret = subject_token.as_ref().map_or("", |token| &token.text);
    let token = credentials.access_token().await.map_err(|error| login_error(&error).without_secret(secret))?;
    // The library does not tell when it expires.
    Token::new(&token.token, Lifetime::Short { expiry: None })
}

/// A clean copy, in memory, of the file with the token that is to be exchanged. The library would send a final newline
/// as part of the token, would not name a missing file, and would look for a relative path in the wrong folder.
struct SubjectToken {
    text: String,
    _copy: File,
}

impl SubjectToken {
    /// Makes the key name the copy, if it names a file.
    async fn substitute(key: &mut Value, source: &CredentialSource) -> Result<Option<Self>, LoginError> {
        let pointers = ["/credential_source/file", "/source_credentials/credential_source/file"];
        let pointer = pointers.into_iter().find(|pointer| key.pointer(pointer).is_some());
        let Some(name) = pointer.and_then(|pointer| key.pointer_mut(pointer)) else { return Ok(None) };
        let Some(path) = name.as_str().and_then(|path| source.resolve(path)) else { return Ok(None) };
        let text = read_for_login(&path).await?;
        let copy = copy_in_memory(&text).map_err(|error| LoginError::Unavailable(error.to_string()))?;
        *name = format!("/proc/self/fd/{}", copy.as_raw_fd()).into();
        Ok(Some(Self { text, _copy: copy }))
    }
}

fn copy_in_memory(text: &str) -> std::io::Result<File> {
    let mut file = File::from(memfd_create("subject-token", MemfdFlags::CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    Ok(file)
}

/// Finds the service's answer among the library's layers, which each add advice for programmers.
fn login_error(error: &LibraryError) -> LoginError {
    let first: &(dyn Error + 'static) = error;
    let causes: Vec<_> = std::iter::successors(Some(first), |&cause| cause.source()).collect();
    if let Some((status, body)) = service_answer(&causes) {
        return refusal(status, &body);
    }
    let innermost = causes.last().map(ToString::to_string).unwrap_or_default();
    // The library ends each of its own messages by saying whether another attempt may succeed.
    let reason = [" and future attempts", " but future attempts"].iter().find_map(|end| innermost.split_once(end));
    let reason = reason.map_or(innermost.as_str(), |(reason, _)| reason);
    let request = causes.iter().find_map(|cause| cause.downcast_ref::<reqwest::Error>());
    match request.and_then(|request| request.url()?.host_str()) {
        Some(host) if error.is_transient() => LoginError::Unreachable(format!("no answer from {host}: {reason}")),
        _ => LoginError::Refused(reason.to_owned()),
    }
}

fn service_answer(causes: &[&(dyn Error + 'static)]) -> Option<(StatusCode, Vec<u8>)> {
    let mut calls = causes.iter().filter_map(|cause| cause.downcast_ref::<google_cloud_gax::error::Error>());
    if let Some((status, body)) = calls.find_map(|call| call.http_status_code().zip(call.http_payload())) {
        return Some((StatusCode::from_u16(status).ok()?, body.to_vec()));
    }
    let status = causes.iter().find_map(|cause| cause.downcast_ref::<reqwest::Error>()?.status())?;
    // For a token exchange, the library keeps the body only in its message.
    let body = causes.iter().find_map(|cause| {
        let message = cause.to_string();
        let (_, rest) = message.split_once("body=<")?;
        Some(rest.rsplit_once('>')?.0.as_bytes().to_vec())
    });
    Some((status, body.unwrap_or_default()))
}
