//! What a daemon gets from the one before it, or else makes and leaves for the next.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

use crate::config::{InForce, Options, Role, Settings};
use crate::control::{self, Listener};
use crate::fuse::{Connection, MountRequest, MountSettings};
use crate::handover::records::ConnectionRecord;
use crate::handover::{Handover, Record};
use crate::supervisor::{CONFIG, CONTROL, DEVICE, KeptDescriptors, STATE, SupervisorLink, memfd};

const CONTROL_INODE: &str = "control-inode";

/// The config that the command or the daemon before has left. It does not depend on the file, which may be wrong by now.
pub fn inherited_config(kept: &KeptDescriptors, role: Role, flags: &Options) -> anyhow::Result<InForce> {
    let bytes = memfd::read(kept.get(CONFIG).context("the supervisor has no config")?)?;
    let text = String::from_utf8(bytes).context("the config in force is damaged")?;
    Ok(InForce::from_text(role, flags.clone(), &text)?)
}

/// Fails if no daemon of this program could take the mount over. The one before may still be serving.
pub fn check_take_over(kept: &KeptDescriptors, settings: &Settings) -> anyhow::Result<()> {
    let Some(state) = kept.get(STATE) else { return Ok(()) };
    Handover::check(&File::from(state.try_clone()?))?;
    for needed in [settings.staging_dir.join("journal"), settings.cache_dir().to_owned()] {
        let readable = std::fs::read_dir(&needed).and_then(|mut entries| entries.next().transpose());
        readable.with_context(|| format!("{} has been deleted, or its disk has failed", needed.display()))?;
    }
    Ok(())
}

pub fn keep_config(link: &SupervisorLink, config: &InForce) {
    let kept = memfd::write(config.to_text().as_bytes()).and_then(|file| link.keep(CONFIG, file.as_fd()));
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
    pub fn begin(link: SupervisorLink, mut kept: KeptDescriptors) -> anyhow::Result<Self> {
        let state = match kept.remove(STATE) {
            Some(state) => File::from(state),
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
