//! The settings under "Files": what programs see in the mount, and what they may do there.

use std::time::Duration;

use clap::Args;
use serde::Deserialize;

use super::MemoryPlan;
use super::sources::SourceOptions;
use super::syntax::{BooleanFlag, first_set};
use super::values::{GroupId, Permissions, Span, UserId};
use crate::namespace::{Access, AttributeSource, NamespaceSettings};

pub const HEADING: &str = "Files";
const DEFAULT_METADATA_TTL: Duration = Duration::from_secs(60);
const DEFAULT_NEGATIVE_TTL: Duration = Duration::from_secs(1);

#[derive(Clone, Default, PartialEq, Args, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct FileOptions {
    /// Refuse all writes, which also makes small files faster to read. This is off by default.
    #[arg(long, boolean(), help_heading = HEADING, verbatim_doc_comment)]
    read_only: Option<bool>,

    /// Let the kernel open files without asking the daemon, which is faster for small files that
    /// fit in memory. It needs --read-only, and turns passthrough off. This is off by default.
    #[arg(long, boolean(), help_heading = HEADING, verbatim_doc_comment)]
    no_open: Option<bool>,

    /// Let other users into the mount, as far as the modes allow. Unless you are root, it needs
    /// user_allow_other in /etc/fuse.conf. This is off by default.
    #[arg(long, boolean(), help_heading = HEADING, verbatim_doc_comment)]
    allow_other: Option<bool>,

    /// Show this user, by name or id, as the owner of objects that name none. The default is you.
    #[arg(long, value_name = "USER", help_heading = HEADING, verbatim_doc_comment)]
    uid: Option<UserId>,

    /// Show this group, by name or id, as the group of objects that name none. The default is yours.
    #[arg(long, value_name = "GROUP", help_heading = HEADING, verbatim_doc_comment)]
    gid: Option<GroupId>,

    /// Show this octal mode for files that have none of their own. The default is 644.
    #[arg(long, value_name = "MODE", help_heading = HEADING, verbatim_doc_comment)]
    file_mode: Option<Permissions>,

    /// Show this octal mode for folders that have none of their own. The default is 755.
    #[arg(long, value_name = "MODE", help_heading = HEADING, verbatim_doc_comment)]
    dir_mode: Option<Permissions>,

    /// Trust names and listings for this long without asking the store, such as 5s, 1h or
    /// forever. The default is 60s.
    #[arg(long, value_name = "DURATION", help_heading = HEADING, verbatim_doc_comment)]
    metadata_ttl: Option<Span>,

    /// Trust for this long that a name does not exist. The default is 1s, or --metadata-ttl if
    /// that is shorter.
    #[arg(long, value_name = "DURATION", help_heading = HEADING, verbatim_doc_comment)]
    negative_ttl: Option<Span>,

    /// Choose which objects cost one HEAD request, which reads their mode, owner and mtime:
    /// those in folders that tierfs has written in (auto, the default), none (listing), or all (object).
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    attributes: Option<AttributeSource>,
}

impl FileOptions {
    pub fn or(self, other: Self) -> Self {
        first_set!(self, other, {
            read_only, no_open, allow_other, uid, gid, file_mode, dir_mode, metadata_ttl, negative_ttl, attributes,
        })
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only == Some(true)
    }

    pub fn skips_opens(&self) -> bool {
        self.no_open == Some(true)
    }

    pub fn allows_other_users(&self) -> bool {
        self.allow_other == Some(true)
    }

    pub fn takes_attributes_from_objects(&self) -> bool {
        self.attributes == Some(AttributeSource::Object)
    }

    /// A source's own owner and modes, over these.
    pub fn access(&self, source: &SourceOptions) -> Access {
        Access {
            uid: source.uid.or(self.uid).map_or(rustix::process::geteuid().as_raw(), |user| user.0),
            gid: source.gid.or(self.gid).map_or(rustix::process::getegid().as_raw(), |group| group.0),
            file_mode: source.file_mode.or(self.file_mode).map_or(0o644, |mode| mode.0),
            folder_mode: source.dir_mode.or(self.dir_mode).map_or(0o755, |mode| mode.0),
        }
    }

    pub fn namespace_settings(&self, memory: &MemoryPlan) -> NamespaceSettings {
        let metadata_ttl = Span::or_default(self.metadata_ttl, DEFAULT_METADATA_TTL);
        NamespaceSettings {
            metadata_ttl,
            negative_ttl: Span::or_default(self.negative_ttl, DEFAULT_NEGATIVE_TTL.min(metadata_ttl)),
            attributes: self.attributes.unwrap_or(AttributeSource::Auto),
            memory_bytes: memory.names,
            max_inodes: memory.max_inodes,
        }
    }
}
