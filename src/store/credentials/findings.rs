//! What connecting to one store has found out about its credentials.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::sync::Mutex;

/// Who logs in, in words for the user. It holds no secret.
#[derive(Clone)]
pub struct Identity {
    /// With where it came from, such as "the key AKIA1 from the profile "lab"".
    pub name: String,
    /// What to do if its login is refused.
    pub remedy: String,
}

/// The steps of a connection that read files and log in write it. The later steps, which may do neither, read it.
///
/// A clone is a copy and shares nothing, since the clone of a source's settings may go on to name another store.
#[derive(Default)]
pub struct Findings(Arc<Mutex<Found>>);

#[derive(Clone, Default)]
struct Found {
    identity: Option<Identity>,
    profile_ca_bundle: Option<PathBuf>,
    is_proven: bool,
}

impl Findings {
    /// A handle to the same record, for a login that runs later.
    pub fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// That of the latest login, whether or not it succeeded.
    pub fn identity(&self) -> Option<Identity> {
        self.0.lock().identity.clone()
    }

    pub fn record_identity(&self, name: impl Into<String>, remedy: impl Into<String>) {
        self.0.lock().identity = Some(Identity { name: name.into(), remedy: remedy.into() });
    }

    pub fn profile_ca_bundle(&self) -> Option<PathBuf> {
        self.0.lock().profile_ca_bundle.clone()
    }

    pub fn record_profile_ca_bundle(&self, path: Option<PathBuf>) {
        self.0.lock().profile_ca_bundle = path;
    }

    /// Whether an earlier mount has connected with the same settings.
    pub fn is_proven(&self) -> bool {
        self.0.lock().is_proven
    }

    pub fn record_proven(&self) {
        self.0.lock().is_proven = true;
    }
}

impl Clone for Findings {
    fn clone(&self) -> Self {
        Self(Arc::new(Mutex::new(self.0.lock().clone())))
    }
}

impl fmt::Debug for Findings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Findings").finish_non_exhaustive()
    }
}
