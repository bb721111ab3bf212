//! The user's token, from where the Hub's own tools keep it.

use std::io::ErrorKind;
use std::path::PathBuf;

use http::HeaderValue;

use crate::clock::Instant;
use crate::runtime::{Blocking, Pool};
use crate::store::credentials::Credentials;
use crate::store::error::{CredentialsError, Result};
use crate::sync::Mutex;

/// The first that is set counts.
const VARIABLES: [&str; 2] = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"];

enum Origin {
    /// `--no-sign-request`.
    Withheld,
    Variable(&'static str),
    File(PathBuf),
    /// No variable is set, and there is no file to look in.
    Nowhere,
}

struct Current {
    secret: Option<String>,
    changed: Option<Instant>,
}

/// It has no `Debug`, and its secret leaves it only in a header that is marked as sensitive.
pub struct Token {
    origin: Origin,
    current: Mutex<Current>,
}

impl Token {
    pub fn find(io: &Blocking, credentials: &Credentials) -> Self {
        let in_variable = VARIABLES.into_iter().find_map(|name| Some((name, credentials.variable(name)?)));
        let (origin, secret) = if credentials.is_anonymous() {
            (Origin::Withheld, None)
        } else if let Some((name, secret)) = in_variable {
            (Origin::Variable(name), Some(secret))
        } else if let Some(path) = file_of(credentials) {
            let secret = read(io, &path);
            (Origin::File(path), secret)
        } else {
            (Origin::Nowhere, None)
        };
        Self { origin, current: Mutex::new(Current { secret, changed: None }) }
    }

    pub fn is_set(&self) -> bool {
        self.current.lock().secret.is_some()
    }

    /// The value of `Authorization`.
    pub fn header(&self) -> Result<Option<HeaderValue>> {
        let Some(secret) = self.current.lock().secret.clone() else { return Ok(None) };
        let is_printable = secret.bytes().all(|byte| byte.is_ascii_graphic());
        let value = HeaderValue::try_from(format!("Bearer {secret}")).ok().filter(|_| is_printable);
        let mut value = value.ok_or(CredentialsError::Unprintable)?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    /// Reads the file again. True if the token now differs from the one that was in use at `since`.
    pub async fn renew(&self, since: Instant) -> bool {
        let Origin::File(path) = &self.origin else { return false };
        let secret = Pool::Store.run(|io| read(io, path)).await;
        let mut current = self.current.lock();
        if current.secret != secret {
            *current = Current { secret, changed: Some(Instant::now()) };
        }
        current.changed.is_some_and(|changed| changed >= since)
    }

    /// For a message, as in "the token in HF_TOKEN".
    pub fn describe(&self) -> String {
        match &self.origin {
            Origin::Variable(name) => format!("the token in {name}"),
            Origin::File(path) => format!("the token in {}", path.display()),
            Origin::Withheld | Origin::Nowhere => "the token".into(),
        }
    }

    /// How to have requests carry a token, or another one.
    pub fn how_to_set(&self) -> String {
        match &self.origin {
            Origin::Withheld => "drop --no-sign-request and set HF_TOKEN".into(),
            Origin::Variable(name) => format!("set {name}"),
            Origin::File(_) => "run `hf auth login` or set HF_TOKEN".into(),
            Origin::Nowhere => "set HF_TOKEN".into(),
        }
    }
}

/// Given variables name no file, since through one a tenant could borrow the node's token.
fn file_of(credentials: &Credentials) -> Option<PathBuf> {
    if !credentials.uses_environment() {
        return None;
    }
    let path_in = |name| {
        let path = credentials.variable(name)?;
        match path.strip_prefix("~/") {
            Some(in_home) => Some(std::env::home_dir()?.join(in_home)),
            None => Some(PathBuf::from(path)),
        }
    };
    let caches = || path_in("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let hub_home = || path_in("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    let path = path_in("HF_TOKEN_PATH").or_else(|| Some(hub_home()?.join("token")))?;
    std::path::absolute(path).ok()
}

/// A public repository needs no token, so a file that cannot be read is no error.
fn read(io: &Blocking, path: &std::path::Path) -> Option<String> {
    match io.run(|| std::fs::read_to_string(path)) {
        Ok(text) => Some(text.trim().to_owned()).filter(|secret| !secret.is_empty()),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => {
            tracing::warn!(path = %path.display(), %error, "cannot read the Hub's token; going on without one");
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::on_own_thread;

    fn header_with(variables: &[(&str, &str)]) -> Result<Option<HeaderValue>> {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        on_own_thread(|io| Token::find(io, &Credentials::from_variables(variables, false)).header())
    }

    #[test]
    fn given_variables_give_their_own_token_and_never_one_from_a_file() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("token");
        std::fs::write(&path, "hf_node").unwrap();
        let files = [("HF_TOKEN_PATH", path.to_str().unwrap()), ("HF_HOME", home.path().to_str().unwrap())];
        assert_eq!(header_with(&files), Ok(None));
        assert_eq!(header_with(&[("HF_TOKEN", "hf_tenant\n")]).unwrap().unwrap(), "Bearer hf_tenant");
        assert_eq!(header_with(&[("HF_TOKEN", "two words")]), Err(CredentialsError::Unprintable.into()));
    }
}
