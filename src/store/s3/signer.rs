//! Signs every request to one S3 bucket, whether object_store has made it or `rest` has.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::HeaderValue;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::{HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService};
use object_store::{ClientOptions, CredentialProvider};
use serde::Deserialize;

use super::address::BucketAddress;
use crate::clock::Instant;
use crate::store::credentials::AwsCredentials;
use crate::store::error::{ProtocolError, Result, StoreError};
use crate::store::http::read_document;
use crate::store::listing::parse_xml;
use crate::store::rest::unsendable;
use crate::store::settings::StoreSettings;

/// A directory bucket's session lasts five minutes, and a request must still have time to arrive.
const USE_SESSION_FOR: Duration = Duration::from_secs(240);

/// Clones share their keys.
#[derive(Clone)]
pub struct S3Signer {
    http: HttpClient,
    /// `None` for requests that go unsigned.
    keys: Option<Arc<Keys>>,
}

struct Keys {
    credentials: AwsCredentials,
    region: String,
    requester_pays: bool,
    /// Only a directory bucket has them.
    sessions: Option<Sessions>,
}

struct Sessions {
    url: String,
    /// Held while a session is being made, so that one is made for all who wait.
    current: tokio::sync::Mutex<Option<Arc<Session>>>,
}

/// Keys for one directory bucket, with which S3 answers faster than with the user's own.
struct Session {
    /// It has no token, since that goes into a header of its own.
    credential: AwsCredential,
    token: HeaderValue,
    asked_at: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SessionDocument {
    credentials: SessionKeys,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SessionKeys {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
}

impl S3Signer {
    /// It looks for the credentials when they are first needed.
    pub fn new(http: HttpClient, address: &BucketAddress, settings: &StoreSettings) -> Self {
        if settings.credentials.is_anonymous() {
            return Self { http, keys: None };
        }
        let credentials = settings.credentials.aws_provider(&address.region);
        let sessions = address
            .is_directory_bucket
            .then(|| Sessions { url: format!("{}?session", address.url), current: Default::default() });
        let keys =
            Keys { credentials, region: address.region.clone(), requester_pays: settings.requester_pays, sessions };
        Self { http, keys: Some(Arc::new(keys)) }
    }

    /// Finds the credentials, and sends no request to the store.
    pub async fn log_in(&self) -> Result<()> {
        if let Some(keys) = &self.keys {
            keys.credentials.get_credential().await?;
        }
        Ok(())
    }

    pub fn client(&self) -> HttpClient {
        HttpClient::new(self.clone())
    }

    /// True if a request would now be signed with other keys than at `since`.
    pub async fn renew(&self, since: Instant) -> bool {
        let Some(keys) = &self.keys else { return false };
        let has_new_keys = keys.credentials.renew(since).await;
        let Some(sessions) = &keys.sessions else { return has_new_keys };
        let mut current = sessions.current.lock().await;
        // A session made for the request that was denied is not to blame.
        let is_suspect = |session: &mut Arc<Session>| has_new_keys || session.asked_at < since;
        current.take_if(is_suspect).is_some() || has_new_keys
    }
}

impl Keys {
    async fn sign(&self, http: &HttpClient, request: &mut HttpRequest) -> Result<()> {
        // A copy may read another bucket, so S3 takes no session for it.
        let is_copy = request.headers().contains_key(super::copy::COPY_SOURCE);
        let Some(sessions) = self.sessions.as_ref().filter(|_| !is_copy) else {
            return self.sign_with(&*self.credentials.get_credential().await?, request);
        };
        let session = self.session(http, sessions).await?;
        request.headers_mut().insert("x-amz-s3session-token", session.token.clone());
        self.sign_with(&session.credential, request)
    }

    fn sign_with(&self, credential: &AwsCredential, request: &mut HttpRequest) -> Result<()> {
        let service = if self.sessions.is_some() { "s3express" } else { "s3" };
        let authorizer = AwsAuthorizer::new(credential, service, &self.region).with_request_payer(self.requester_pays);
        Ok(authorizer.try_authorize(request, None)?)
    }

    async fn session(&self, http: &HttpClient, sessions: &Sessions) -> Result<Arc<Session>> {
        let mut current = sessions.current.lock().await;
        if let Some(session) = current.as_ref().filter(|session| session.asked_at.elapsed() < USE_SESSION_FOR) {
            return Ok(session.clone());
        }
        let asked_at = Instant::now();
        let mut request = http::Request::get(&sessions.url).body(Bytes::new().into()).map_err(unsendable)?;
        self.sign_with(&*self.credentials.get_credential().await?, &mut request)?;
        let response = match http.execute(request).await.map_err(StoreError::from) {
            // It must not pass for the absence of the object that was about to be asked for.
            Err(StoreError::NotFound) => return Err(StoreError::NoBucket),
            response => response?,
        };
        let session = Session::parse(&read_document(response.into_body()).await?, asked_at)?;
        Ok(current.insert(Arc::new(session)).clone())
    }
}

impl Session {
    fn parse(body: &[u8], asked_at: Instant) -> Result<Self> {
        // The parser's own message might quote a secret.
        let unusable = || StoreError::Rejected(ProtocolError::NoSession.into());
        let keys = parse_xml::<SessionDocument>(body).map_err(|_| unusable())?.credentials;
        // The signer panics on a key id that cannot go into a header.
        HeaderValue::try_from(&keys.access_key_id).map_err(|_| unusable())?;
        let mut token = HeaderValue::try_from(keys.session_token).map_err(|_| unusable())?;
        token.set_sensitive(true);
        let credential = AwsCredential { key_id: keys.access_key_id, secret_key: keys.secret_access_key, token: None };
        Ok(Self { credential, token, asked_at })
    }
}

#[async_trait]
impl HttpService for S3Signer {
    async fn call(&self, mut request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        if let Some(keys) = &self.keys {
            keys.sign(&self.http, &mut request).await.map_err(StoreError::into_http_error)?;
        }
        self.http.execute(request).await
    }
}

impl HttpConnector for S3Signer {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.client())
    }
}

impl fmt::Debug for S3Signer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("S3Signer").finish_non_exhaustive()
    }
}
