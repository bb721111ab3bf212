//! The config that a daemon runs with, which may differ from what its file says by now.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::changes::{self, SOURCES};
use super::file::{ConfigFile, read_text};
use super::findings::Findings;
use super::layout::Layout;
use super::paths::absolute;
use super::{ConfigError, Options, Place, Result, Role, Settings, SourceSettings};
use crate::control::protocol::{Action, Change};
use crate::runtime::Blocking;
use crate::store::ServerDefaults;

const TEXT_VERSION: u32 = 1;

/// All that a daemon's settings come from, but for the environment.
///
/// It has no `Debug`, since a URL in it may have a password.
#[derive(Clone)]
pub struct InForce {
    role: Role,
    /// With the `TIERFS_*` variables. They never change.
    flags: Options,
    working_folder: PathBuf,
    /// It is absolute, and keeps its symlinks: a new file may be put in place by changing one.
    path: Option<PathBuf>,
    /// The keys of the file. After a reload, those that wait for a restart still have their old values.
    values: Table,
    findings: Findings,
    /// By source: the server that its profile has named.
    servers: BTreeMap<String, ServerDefaults>,
}

/// An `InForce` on its way to another process, which has the same flags. That may be of a later release, so fields
/// are only added, with defaults.
#[derive(Serialize, Deserialize)]
struct SerializedConfig {
    version: u32,
    working_folder: OsString,
    path: Option<OsString>,
    /// As TOML.
    values: String,
    findings: Findings,
    servers: BTreeMap<String, ServerDefaults>,
}

/// A config file that has been read again and found right.
pub struct Revision {
    /// What is in force once it has been applied.
    pub config: InForce,
    pub settings: Settings,
    /// The keys that differ. Whether sources come or go is not among them.
    pub changes: Vec<Change>,
    pub path: PathBuf,
    text: String,
}

impl Revision {
    /// Where the file has a source.
    pub fn place_of_source(&self, name: &str) -> Place {
        let index = changes::sources(&self.config.values).position(|source| changes::name_of(source) == name);
        let file = ConfigFile::parse(&self.path, &self.text).ok();
        let line = file.zip(index).and_then(|(file, index)| file.line_of_table(SOURCES, index));
        Place { path: self.path.clone(), line }
    }
}

impl InForce {
    /// For a mount that starts. Relative paths start from `working_folder`, now and from now on.
    pub fn read(
        io: &Blocking,
        role: Role,
        flags: Options,
        path: Option<&Path>,
        working_folder: PathBuf,
    ) -> Result<Self> {
        let path = path.map(|path| absolute(&working_folder, path));
        let values = match &path {
            Some(path) => checked_values(&ConfigFile::parse(path, &read_text(io, path)?)?)?,
            None => Table::new(),
        };
        Ok(Self { role, flags, working_folder, path, values, findings: Findings::default(), servers: BTreeMap::new() })
    }

    /// It leaves out the flags. It must not be logged.
    pub fn to_text(&self) -> String {
        let serialized = SerializedConfig {
            version: TEXT_VERSION,
            working_folder: self.working_folder.clone().into(),
            path: self.path.clone().map(Into::into),
            values: self.values.to_string(),
            findings: self.findings.clone(),
            servers: self.servers.clone(),
        };
        serde_json::json!(serialized).to_string()
    }

    /// Takes back what `to_text` gave for the same role and flags. It reads no file.
    pub fn from_text(role: Role, flags: Options, text: &str) -> Result<Self> {
        // The parsers' own messages quote their input.
        let damaged = || ConfigError::HandOver("it is damaged".into());
        let SerializedConfig { version, working_folder, path, values, findings, servers } =
            serde_json::from_str(text).map_err(|_| damaged())?;
        if version > TEXT_VERSION {
            return Err(ConfigError::HandOver(format!("it has version {version}, from a newer tierfs")));
        }
        let values = values.parse().map_err(|_| damaged())?;
        let path = path.map(Into::into);
        Ok(Self { role, flags, working_folder: working_folder.into(), path, values, findings, servers })
    }

    pub fn has_file(&self) -> bool {
        self.path.is_some()
    }

    /// The flags, laid over the file.
    pub fn options(&self) -> Result<Options> {
        Ok(self.flags.clone().over_file(self.options_of_file()?, self.role))
    }

    /// The first call reads the files that the settings name, such as the group's secret. Later ones go by that.
    pub fn settings(&mut self, io: &Blocking) -> Result<Settings> {
        let options = self.options()?;
        let paths = options.paths(io, &self.working_folder, self.findings.clone());
        let settings = options.check(&paths, self.role)?;
        self.findings = paths.into_findings();
        Ok(settings)
    }

    /// Gives each source the server that its profile named when it was connected, or else the one that it names now.
    pub async fn choose_servers(&mut self, sources: &mut [SourceSettings]) {
        let mut earlier = std::mem::take(&mut self.servers);
        for source in sources {
            source.store.defaults = earlier.remove(&source.name);
            self.servers.insert(source.name.clone(), source.store.server_defaults().await);
        }
    }

    /// For a source that is about to be connected anew.
    pub fn forget_server(&mut self, source: &str) {
        self.servers.remove(source);
    }

    pub fn retain_sources(&mut self, keeps: impl Fn(&str) -> bool) {
        if let Some(Value::Array(sources)) = self.values.get_mut(SOURCES) {
            sources.retain(|source| source.as_table().is_some_and(|source| keeps(changes::name_of(source))));
        }
    }

    /// Reads the file again, for a reload. An error names the line that is to blame.
    pub fn revise(&self, io: &Blocking) -> Result<Revision> {
        let (path, text) = self.read_again(io)?;
        let file = ConfigFile::parse(path, &text)?;
        let edited = self.check_edit(io, &file, path)?;
        let merged = |edited: &Self| self.with_values(changes::with_restart_keys(&edited.values, &self.values));
        self.or_blame(&edited, &file, path, |edited| merged(edited).settings(io))?;
        let mut config = merged(&edited);
        let settings = config.settings(io)?;
        let changes = self.changes_to(&edited);
        Ok(Revision { config, settings, changes, path: path.to_owned(), text })
    }

    /// This config, with the keys that wait for a restart as the file has them now. If the file is wrong, it is this
    /// config unchanged, and the reload that follows the restart says why.
    pub fn for_restart(&self, io: &Blocking) -> Self {
        let mut fresh = self.clone();
        fresh.findings.forget_readable_texts(io);
        let base = if fresh.settings(io).is_ok() { &fresh } else { self };
        base.with_restart_keys(io).unwrap_or_else(|_| base.clone())
    }

    fn with_restart_keys(&self, io: &Blocking) -> Result<Self> {
        let (path, text) = self.read_again(io)?;
        let file = ConfigFile::parse(path, &text)?;
        let edited = self.check_edit(io, &file, path)?;
        let merged = |edited: &Self| self.with_values(changes::with_restart_keys(&self.values, &edited.values));
        self.or_blame(&edited, &file, path, |edited| merged(edited).settings(io))?;
        Ok(merged(&edited))
    }

    fn with_values(&self, values: Table) -> Self {
        Self { values, ..self.clone() }
    }

    fn options_of_file(&self) -> Result<Options> {
        let Some(path) = &self.path else { return Ok(Options::default()) };
        Options::from_file(&ConfigFile::parse(path, &self.values.to_string())?)
    }

    fn layout(&self, io: &Blocking) -> Result<Layout> {
        let options = self.options()?;
        options.layout(&options.paths(io, &self.working_folder, self.findings.clone()), self.role)
    }

    fn read_again(&self, io: &Blocking) -> Result<(&Path, String)> {
        let path = self.path.as_deref().ok_or(ConfigError::NoConfigFile)?;
        let to_open = self.options()?.paths(io, &self.working_folder, self.findings.clone()).to_open(path)?;
        // A pipe would be empty, or never answer.
        if io.run(|| to_open.metadata()).is_ok_and(|metadata| !metadata.is_file()) {
            return Err(ConfigError::NotAFile(path.to_owned()));
        }
        Ok((path, read_text(io, &to_open)?))
    }

    /// The config that the whole file gives, if a new mount could start with it and this one could become that.
    fn check_edit(&self, io: &Blocking, file: &ConfigFile, path: &Path) -> Result<Self> {
        let edited = self.with_values(checked_values(file)?);
        self.or_blame(&edited, file, path, |edited| edited.clone().settings(io)?.check_trees())?;
        let layout = self.layout(io)?;
        self.or_blame(&edited, file, path, |edited| match layout.difference(&edited.layout(io)?) {
            Some(what) => Err(ConfigError::NeedsUnmount(what)),
            None => Ok(()),
        })?;
        Ok(edited)
    }

    /// Runs `check` on `edited`. The checks know values and not lines, so an error's line is found by making the edits
    /// one after the other, until the same error appears.
    fn or_blame<T>(
        &self,
        edited: &Self,
        file: &ConfigFile,
        path: &Path,
        check: impl Fn(&Self) -> Result<T>,
    ) -> Result<T> {
        let error = match check(edited) {
            Ok(outcome) => return Ok(outcome),
            Err(error) => error,
        };
        let message = error.to_string();
        let has_error =
            |values: Table| check(&self.with_values(values)).is_err_and(|other| other.to_string() == message);
        let mut keys = Vec::from_iter(changes::differing_keys(&self.values, &edited.values));
        // Then the error is not in the edits, but in a file that the settings name.
        if has_error(self.values.clone()) {
            keys.clear();
        }
        keys.sort_by_key(|key| file.line_of(key));
        let mut values = self.values.clone();
        let key = keys.into_iter().find(|key| {
            changes::copy_key(key, &edited.values, &mut values);
            has_error(values.clone())
        });
        let line = key.and_then(|key| {
            let entries = values.get(key).and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
            let is_right_up_to = |count: usize| {
                let mut shortened = values.clone();
                shortened.insert(key.to_owned(), entries[..count].to_vec().into());
                !has_error(shortened)
            };
            let first_wrong = Vec::from_iter(1..=entries.len()).partition_point(|count| is_right_up_to(*count));
            file.line_of_table(key, first_wrong).or(file.line_of(key))
        });
        Err(ConfigError::At { place: Place { path: path.to_owned(), line }, error: error.into() })
    }

    /// It leaves out the keys that are only spelled in another way.
    fn changes_to(&self, edited: &Self) -> Vec<Change> {
        let mut found = changes::within_sources(&self.values, &edited.values);
        for key in changes::differing_keys(&self.values, &edited.values) {
            let mut values = self.values.clone();
            changes::copy_key(key, &edited.values, &mut values);
            let with_edit = self.with_values(values);
            if key == SOURCES || with_edit.options_of_file().ok() == self.options_of_file().ok() {
                continue;
            }
            let is_overridden = with_edit.options().ok() == self.options().ok();
            let action = if is_overridden { Some(Action::Overridden) } else { changes::action_for(key) };
            found.extend(action.map(|action| changes::report(action, key, edited.values.get(key))));
        }
        found
    }
}

/// The keys of a file, once each is known and has a value of the right form.
fn checked_values(file: &ConfigFile) -> Result<Table> {
    Options::from_file(file)?;
    file.values()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use clap::{Args, Command, FromArgMatches};

    use super::*;
    use crate::cache::{DiskSize, Eviction};
    use crate::store::Location;

    const IO: fn() -> &'static Blocking = Blocking::in_test;
    const SOURCE: &str = "[[sources]]\nname = 'a'\nurl = 's3://data'\n";

    fn flags(line: &str) -> Options {
        let command = Options::augment_args(Command::new("mount")).no_binary_name(true);
        Options::from_arg_matches(&command.get_matches_from(line.split(' '))).unwrap()
    }

    /// A working folder with a config file in it.
    struct Home(tempfile::TempDir);

    impl Home {
        fn start(line: &str, text: &str) -> (Self, InForce) {
            let home = Self(tempfile::tempdir().unwrap());
            home.edit(text);
            let config = InForce::read(IO(), Role::Mount, flags(line), Some(Path::new("c.toml")), home.path(""));
            (home, config.unwrap())
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().canonicalize().unwrap().join(name)
        }

        fn edit(&self, text: &str) {
            fs::write(self.path("c.toml"), text).unwrap();
        }
    }

    #[test]
    fn the_text_gives_the_same_settings_with_the_file_and_the_working_folder_gone() {
        let line = "mnt --cache-dir ../cache --warm mnt/a/set";
        let (home, config) = Home::start(line, "cache-size = '1GiB'\n[[sources]]\nname = 'a'\nurl = 'folder'");
        let folder = home.path("");
        drop(home);
        let settings = InForce::from_text(Role::Mount, flags(line), &config.to_text()).unwrap().settings(IO()).unwrap();
        assert_eq!(settings.cache_dir(), folder.parent().unwrap().join("cache"));
        assert_eq!(settings.disks[0].size, DiskSize::Bytes(1 << 30));
        assert_eq!(settings.warm, ["a/set"]);
        assert!(settings.sources[0].store.location == Location::Folder(folder.join("folder")));
        assert_eq!(settings.mount.unwrap().mountpoint, folder.join("mnt"));

        let newer = config.to_text().replace("\"version\":1", "\"version\":2");
        assert!(InForce::from_text(Role::Mount, flags(line), &newer).is_err());
    }

    #[test]
    fn a_reload_takes_the_live_keys_and_a_restart_the_others() {
        let (home, config) = Home::start("mnt --cache-dir cache --upload-limit 1MB/s", &format!("{SOURCE}uid = 7"));
        let keys = "cache-size = '1GiB'\neviction = 'lru'\nupload-limit = '2MB/s'\nallow-other = false\n";
        home.edit(&format!("{keys}endpoint-url = 'http://me:hunter2@host'\n{SOURCE}uid = 8"));
        let Revision { config, settings, changes, .. } = config.revise(IO()).unwrap();
        assert_eq!(
            Vec::from_iter(changes.iter().map(Change::to_string)),
            [
                "sources.a.uid = 8 takes effect at the next `tierfs restart`",
                "changed cache-size = 1GiB",
                "changed endpoint-url",
                "eviction = lru takes effect at the next `tierfs restart`",
                "upload-limit = 2MB/s has no effect: a flag or a variable overrides it",
            ]
        );
        let summary = |settings: Settings| (settings.disks[0].size, settings.eviction, settings.sources[0].access.uid);
        assert_eq!(settings.upload_limit, Some(1_000_000));
        assert_eq!(summary(settings), (DiskSize::Bytes(1 << 30), Eviction::Epoch, 7));

        home.edit(&format!("cache-size = '2GiB'\neviction = 'lru'\n{SOURCE}uid = 8"));
        let mut restarted = config.for_restart(IO());
        assert_eq!(summary(restarted.settings(IO()).unwrap()), (DiskSize::Bytes(1 << 30), Eviction::Lru, 8));

        home.edit(&format!("eviction = 'lru'\nmemory = '1MiB'\n{SOURCE}"));
        let restarted = config.for_restart(IO());
        assert_eq!(restarted.to_text(), config.to_text());
    }

    #[test]
    fn every_kind_of_error_names_its_line() {
        let (home, config) = Home::start("mnt", &format!("cache-dir = 'cache'\n{SOURCE}"));
        let with = |keys: &str, tables: &str| format!("cache-dir = 'cache'\n{keys}\n{SOURCE}{tables}");
        for (text, expected) in [
            (with("cache-size = ", ""), "line 2: "),
            (with("job = 'j'\nlog-level = 'loud'\nuid = 1", ""), "line 3: \"loud\" is no log level"),
            (with("", &format!("{SOURCE}[[sources]]\nname = 'b'\nurl = 's3://b'")), "line 6: two sources are named"),
            (with("", "[[rules]]\npath = 'a'\n[[rules]]\npath = 'b'"), "line 8: the rule for \"b\""),
            (with("job = 'j'\nallow-other = true", ""), "line 3: `allow-other` cannot change"),
            (with("", "[[disks]]\ndir = 'more'"), "line 6: the cache folders cannot change"),
            ("cache-dir = 'cache'\nsource = 's3://data'".into(), "line 2: a source that is the whole mount"),
            (SOURCE.into(), "c.toml: the cache folders cannot change"),
        ] {
            home.edit(&text);
            let error = config.revise(IO()).err().unwrap().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
