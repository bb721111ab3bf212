//! What a background job is asked to do.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::clock::Timestamp;
use crate::user::User;

/// One variant for each kind of background job. In JSON it is a flat `Spec`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Spec", into = "Spec")]
pub enum JobSpec {
    Warm(WarmSpec),
    Check(CheckSpec),
    Follow(FollowSpec),
    GroupWarm(GroupWarmSpec),
    Verify(VerifySpec),
    Snapshot(SnapshotSpec),
    Export(ExportSpec),
    NativePin(NativePinSpec),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct WarmSpec {
    pub files: FileSet,
    pub action: WarmAction,
    pub pin: Option<PinSpec>,
    pub bytes_per_second: Option<u64>,
    pub training_job: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WarmAction {
    #[default]
    Fetch,
    /// Counts the files, and neither fetches nor pins.
    DryRun,
    /// Lists the trees. A pin then freezes their listings and keeps no data.
    MetadataOnly,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CheckSpec {
    pub files: FileSet,
    pub training_job: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FollowSpec {
    pub files: FileSet,
    pub bytes_per_second: Option<u64>,
    pub training_job: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GroupWarmSpec {
    pub files: FileSet,
    pub action: GroupAction,
    pub pin: Option<PinSpec>,
    /// For all the nodes together.
    pub bytes_per_second: Option<u64>,
    pub training_job: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupAction {
    Fetch,
    /// Only this node does, for a tree that the group keeps.
    FetchOwnShare,
    Check,
    DryRun,
}

impl GroupAction {
    pub fn fetches(self) -> bool {
        matches!(self, Self::Fetch | Self::FetchOwnShare)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct VerifySpec {
    pub files: FileSet,
    pub repair: bool,
    pub compares_with_store: bool,
    pub training_job: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotSpec {
    /// The background job fails unless this is one folder in one source.
    pub paths: Vec<String>,
    pub training_job: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExportSpec {
    /// The background job fails unless this is one folder in one source.
    pub paths: Vec<String>,
    /// Where the command will make the links. The background job fails without it.
    pub folder: Option<String>,
    pub training_job: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NativePinSpec {
    /// The background job fails unless this is one folder in one source.
    pub paths: Vec<String>,
    pub expires: Option<Timestamp>,
    /// It brings back a pin of the last mount, and makes none. It is not stored, since this job never resumes.
    pub is_restore: bool,
    pub training_job: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PinSpec {
    pub expires: Option<Timestamp>,
}

/// The files that a background job works on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FileSet {
    /// From the mount point. With a list, the one path that its relative lines start from.
    pub paths: Vec<String>,
    /// The list itself is a file that is handed over with the spec.
    pub list: Option<ListKind>,
    /// For a list's absolute lines.
    pub spellings: Vec<Spelling>,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    /// Only what this user may read is in the set.
    pub user: Option<Arc<User>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListKind {
    /// One path a line.
    Paths,
    /// A snapshot of the one path.
    Snapshot,
}

/// One way to name a folder of the mount from outside it.
#[derive(Clone, Debug, PartialEq)]
pub struct Spelling {
    /// An absolute path or a store's URL.
    pub text: String,
    /// From the mount point.
    pub folder: String,
}

impl FileSet {
    /// Everything at or below the paths.
    pub fn trees(paths: Vec<String>) -> Self {
        Self { paths, ..Self::default() }
    }

    /// The path that a list starts from.
    pub fn base(&self) -> &str {
        self.paths.first().map_or("", String::as_str)
    }

    pub fn has_globs(&self) -> bool {
        !self.include.is_empty() || !self.exclude.is_empty()
    }

    pub fn is_snapshot(&self) -> bool {
        self.list == Some(ListKind::Snapshot)
    }
}

impl JobSpec {
    /// A plain warm-up of whole trees.
    pub fn warm(paths: Vec<String>) -> Self {
        Self::Warm(WarmSpec { files: FileSet::trees(paths), ..WarmSpec::default() })
    }

    #[cfg(test)]
    pub fn snapshot(path: String, training_job: Option<String>) -> Self {
        Self::Snapshot(SnapshotSpec { paths: vec![path], training_job })
    }

    #[cfg(test)]
    pub fn export(path: String, folder: String, training_job: Option<String>) -> Self {
        Self::Export(ExportSpec { paths: vec![path], folder: Some(folder), training_job })
    }

    /// Whether a list follows the request on the control socket.
    pub fn has_list(&self) -> bool {
        Spec::from(self.clone()).has_list
    }

    /// The other kinds are of no use without the command that was waiting for them, or, as native pins and a node's
    /// own shares, are started anew by each mount.
    pub fn resumes_after_remount(&self) -> bool {
        match self {
            Self::GroupWarm(spec) => spec.action != GroupAction::FetchOwnShare,
            _ => matches!(self, Self::Warm(_) | Self::Check(_) | Self::Follow(_)),
        }
    }
}

/// What JSON calls a background job's kind. A group warm-up has the mode of its action.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobMode {
    #[default]
    Warm,
    Check,
    DryRun,
    MetadataOnly,
    Follow,
    Verify,
    Snapshot,
    Export,
    NativePin,
}

/// A `JobSpec` as the control socket and the journal have it: the fields of every kind, side by side. Those that the
/// kind does not use are ignored when it is read, and have their defaults when it is written.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub mode: JobMode,
    pub paths: Vec<String>,
    pub has_list: bool,
    /// The `text` and the `folder` of each `Spelling`.
    pub spellings: Vec<(String, String)>,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    pub pin: bool,
    pub pin_expires: Option<Timestamp>,
    pub bytes_per_second: Option<u64>,
    pub group: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub own_share: bool,
    pub list_is_snapshot: bool,
    pub repair: bool,
    pub compares_with_store: bool,
    pub export_folder: Option<String>,
    /// The training job.
    pub job: Option<String>,
    /// The daemon sets this to the caller, unless that is the mount's owner or root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Arc<User>>,
}

impl Spec {
    fn new(mode: JobMode, files: FileSet, pin: Option<PinSpec>, training_job: Option<String>) -> Self {
        Self {
            mode,
            has_list: files.list.is_some(),
            list_is_snapshot: files.is_snapshot(),
            paths: files.paths,
            spellings: files.spellings.into_iter().map(|spelling| (spelling.text, spelling.folder)).collect(),
            include: files.include,
            exclude: files.exclude,
            user: files.user,
            pin: pin.is_some(),
            pin_expires: pin.and_then(|pin| pin.expires),
            job: training_job,
            ..Self::default()
        }
    }
}

impl From<Spec> for JobSpec {
    fn from(flat: Spec) -> Self {
        let Spec { bytes_per_second, repair, compares_with_store, job: training_job, .. } = flat;
        let list = match (flat.has_list, flat.list_is_snapshot) {
            (false, _) => None,
            (true, false) => Some(ListKind::Paths),
            (true, true) => Some(ListKind::Snapshot),
        };
        let spellings = flat.spellings.into_iter().map(|(text, folder)| Spelling { text, folder }).collect();
        let files = FileSet {
            paths: flat.paths,
            list,
            spellings,
            include: flat.include,
            exclude: flat.exclude,
            user: flat.user,
        };
        let pin = if flat.pin { Some(PinSpec { expires: flat.pin_expires }) } else { None };
        let on_this_node =
            |action, files, training_job| Self::Warm(WarmSpec { files, action, pin, bytes_per_second, training_job });
        let in_group = |action, files, training_job| {
            Self::GroupWarm(GroupWarmSpec { files, action, pin, bytes_per_second, training_job })
        };
        match flat.mode {
            JobMode::Warm if flat.own_share => in_group(GroupAction::FetchOwnShare, files, training_job),
            JobMode::Warm if flat.group => in_group(GroupAction::Fetch, files, training_job),
            JobMode::Check if flat.group => in_group(GroupAction::Check, files, training_job),
            JobMode::DryRun if flat.group => in_group(GroupAction::DryRun, files, training_job),
            JobMode::Warm => on_this_node(WarmAction::Fetch, files, training_job),
            JobMode::DryRun => on_this_node(WarmAction::DryRun, files, training_job),
            JobMode::MetadataOnly => on_this_node(WarmAction::MetadataOnly, files, training_job),
            JobMode::Check => Self::Check(CheckSpec { files, training_job }),
            JobMode::Follow => Self::Follow(FollowSpec { files, bytes_per_second, training_job }),
            JobMode::Verify => Self::Verify(VerifySpec { files, repair, compares_with_store, training_job }),
            JobMode::Snapshot => Self::Snapshot(SnapshotSpec { paths: files.paths, training_job }),
            JobMode::NativePin => Self::NativePin(NativePinSpec {
                paths: files.paths,
                expires: flat.pin_expires,
                is_restore: false,
                training_job,
            }),
            JobMode::Export => {
                Self::Export(ExportSpec { paths: files.paths, folder: flat.export_folder, training_job })
            }
        }
    }
}

impl From<JobSpec> for Spec {
    fn from(spec: JobSpec) -> Self {
        match spec {
            JobSpec::Warm(WarmSpec { files, action, pin, bytes_per_second, training_job }) => {
                let mode = match action {
                    WarmAction::Fetch => JobMode::Warm,
                    WarmAction::DryRun => JobMode::DryRun,
                    WarmAction::MetadataOnly => JobMode::MetadataOnly,
                };
                Self { bytes_per_second, ..Self::new(mode, files, pin, training_job) }
            }
            JobSpec::Check(CheckSpec { files, training_job }) => Self::new(JobMode::Check, files, None, training_job),
            JobSpec::Follow(FollowSpec { files, bytes_per_second, training_job }) => {
                Self { bytes_per_second, ..Self::new(JobMode::Follow, files, None, training_job) }
            }
            JobSpec::GroupWarm(GroupWarmSpec { files, action, pin, bytes_per_second, training_job }) => {
                let mode = match action {
                    GroupAction::Fetch | GroupAction::FetchOwnShare => JobMode::Warm,
                    GroupAction::Check => JobMode::Check,
                    GroupAction::DryRun => JobMode::DryRun,
                };
                let own_share = action == GroupAction::FetchOwnShare;
                Self { group: true, own_share, bytes_per_second, ..Self::new(mode, files, pin, training_job) }
            }
            JobSpec::Verify(VerifySpec { files, repair, compares_with_store, training_job }) => {
                Self { repair, compares_with_store, ..Self::new(JobMode::Verify, files, None, training_job) }
            }
            JobSpec::Snapshot(SnapshotSpec { paths, training_job }) => {
                Self::new(JobMode::Snapshot, FileSet::trees(paths), None, training_job)
            }
            JobSpec::NativePin(NativePinSpec { paths, expires, training_job, .. }) => {
                Self::new(JobMode::NativePin, FileSet::trees(paths), Some(PinSpec { expires }), training_job)
            }
            JobSpec::Export(ExportSpec { paths, folder, training_job }) => {
                Self { export_folder: folder, ..Self::new(JobMode::Export, FileSet::trees(paths), None, training_job) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const PLAIN_WARM_UP: &str = r#"{"mode":"warm","paths":["a"],"has_list":false,"spellings":[],"include":[],"exclude":[],"pin":false,"pin_expires":null,"bytes_per_second":null,"group":false,"list_is_snapshot":false,"repair":false,"compares_with_store":false,"export_folder":null,"job":null}"#;

    /// The plain warm-up's JSON, with some fields changed.
    fn flat(changes: &[&Value]) -> Value {
        let mut flat: Value = serde_json::from_str(PLAIN_WARM_UP).unwrap();
        for (field, value) in changes.iter().flat_map(|changes| changes.as_object().unwrap()) {
            flat[field] = value.clone();
        }
        flat
    }

    fn parse(flat: &Value) -> JobSpec {
        serde_json::from_value(flat.clone()).unwrap()
    }

    #[test]
    fn the_json_is_the_released_flat_record() {
        let spec = JobSpec::warm(vec!["a".into()]);
        assert_eq!(serde_json::to_string(&spec).unwrap(), PLAIN_WARM_UP);
        assert_eq!(serde_json::from_str::<JobSpec>(PLAIN_WARM_UP).unwrap(), spec);
        assert_eq!(parse(&json!({"paths": ["a"], "from_a_later_release": 1})), spec);
        assert_eq!(json!(JobSpec::snapshot("a".into(), None)), flat(&[&json!({"mode": "snapshot"})]));
        assert_eq!(
            json!(JobSpec::export("a".into(), "/x".into(), Some("run".into()))),
            flat(&[&json!({"mode": "export", "export_folder": "/x", "job": "run"})])
        );
    }

    #[test]
    fn what_the_commands_send_comes_back_unchanged() {
        let globs = json!({"spellings": [["/mnt", "sub"]], "include": ["*.a"], "exclude": ["b"], "job": "run"});
        let lists = [json!({}), json!({"has_list": true}), json!({"has_list": true, "list_is_snapshot": true})];
        let commands = [
            json!({"mode": "warm", "pin": true, "pin_expires": 7, "bytes_per_second": 9}),
            json!({"mode": "warm", "group": true, "pin": true, "bytes_per_second": 9}),
            json!({"mode": "dry-run", "pin": true, "pin_expires": 7, "bytes_per_second": 9}),
            json!({"mode": "dry-run", "group": true, "pin": true}),
            json!({"mode": "metadata-only", "pin": true, "pin_expires": 7, "bytes_per_second": 9}),
            json!({"mode": "check"}),
            json!({"mode": "check", "group": true, "bytes_per_second": 9}),
            json!({"mode": "follow", "bytes_per_second": 9}),
            json!({"mode": "verify", "repair": true}),
            json!({"mode": "verify", "compares_with_store": true}),
        ];
        for command in &commands {
            for list in &lists {
                let sent = flat(&[command, list, &globs]);
                assert_eq!(json!(parse(&sent)), sent);
                assert_eq!(parse(&sent).has_list(), sent["has_list"]);
            }
        }
    }

    #[test]
    fn a_flag_that_means_nothing_to_the_kind_is_accepted() {
        let check = CheckSpec { files: FileSet::trees(vec!["a".into()]), training_job: None };
        let sent = flat(&[&json!({"mode": "check", "bytes_per_second": 9, "pin_expires": 7})]);
        assert_eq!(parse(&sent), JobSpec::Check(check));
    }
}
