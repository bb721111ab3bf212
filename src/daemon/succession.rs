//! What a daemon gets from the one before it, or else makes and leaves for the next.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};

use crate::config::{InForce, Options, Role, Settings};
use crate::control::{self, Listener};
use crate::fuse::{Connection, MountRequest, MountSettings};
use crate::handover::records::ConnectionRecord;
use crate::handover::{Handover, Record};
use crate::supervisor::{CONTROL, DEVICE, KeptDescriptors, STATE, SupervisorLink, note};

const CONTROL_INODE: &str = "control-inode";
/// A note with the config in force.
const CONFIG: &str = "config";

/// The config that the daemon before this one ran with. It does not depend on the file, which may be wrong by now.
pub fn inherited_config(kept: &KeptDescriptors, role: Role, flags: &Options) -> anyhow::Result<Option<InForce>> {
    let Some(kept) = kept.get(CONFIG) else { return Ok(None) };
    let text = String::from_utf8(note::read(kept)?).context("the config in force is damaged")?;
    Ok(Some(InForce::from_text(role, flags.clone(), &text)?))
}

pub fn keep_config(link: &SupervisorLink, text: &str) {
    let kept = note::write(text.as_bytes()).and_then(|note| link.keep(CONFIG, note.as_fd()));
    // Without a supervisor, there will be no other daemon.
    if let Some(error) = kept.err().filter(|error| error.kind() != std::io::ErrorKind::BrokenPipe) {
        tracing::error!(%error, "cannot leave the config for the next daemon, which will get the one before");
    }
}

pub struct Succession {
    link: SupervisorLink,
    kept: KeptDescriptors,
    pub handover: Arc<Handover>,
}

impl Succession {
    pub fn begin(link: SupervisorLink, mut kept: KeptDescriptors, settings: &Settings) -> anyhow::Result<Self> {
        let state = match kept.remove(STATE) {
            Some(state) => {
                let staging = &settings.staging_dir;
                ensure!(staging.join("journal").exists(), "the journal in {} has been deleted", staging.display());
                File::from(state)
            }
            None => {
                let state = Handover::new_file().context("cannot make the hand-over state")?;
                link.keep(STATE, state.as_fd())?;
                state
            }
        };
        Ok(Self { link, kept, handover: Handover::open(state)? })
    }

    pub fn control_socket(&mut self, cache_dir: &Path) -> anyhow::Result<Listener> {
        let names = [CONTROL, CONTROL_INODE];
        if let [Some(socket), Some(inode)] = names.map(|name| self.kept.remove(name)) {
            return Ok(Listener::from_descriptors([socket, inode])?);
        }
        let listener = control::listen(cache_dir).context("cannot make the control socket")?;
        for (name, descriptor) in names.into_iter().zip(listener.descriptors()) {
            self.link.keep(name, descriptor)?;
        }
        Ok(listener)
    }

    /// Has the supervisor mount, unless it has already. Also returns the record of the connection's terms.
    pub fn connection(&mut self, settings: &MountSettings) -> anyhow::Result<(Connection, Record)> {
        match self.kept.remove(DEVICE) {
            Some(device) => self.inherited_connection(device),
            None => {
                let connection = self.link.mount(MountRequest::new(settings))?;
                let record = self.handover.keep(0, &connection.terms);
                Ok((connection, record))
            }
        }
    }

    fn inherited_connection(&self, device: OwnedFd) -> anyhow::Result<(Connection, Record)> {
        fail::fail_point!("take-over", |_| Err(anyhow::anyhow!("a test says so")));
        let (terms, record) =
            self.handover.inherit::<ConnectionRecord>().pop().context("the mount's terms are lost")?;
        Ok((Connection { device, terms }, record))
    }
}
