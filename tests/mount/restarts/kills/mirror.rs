//! Random operations, each made on the mount and on a local folder, which must answer alike.
//!
//! A request that took effect twice shows as an EEXIST or an ENOENT that the local folder does not give, or as bytes
//! that were appended twice.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use fastrand::Rng;
use memmap2::MmapMut;

use super::{Workload, close, in_mount};
use crate::model::{change, outcome, tree};
use crate::support::*;

pub const FOLDER: &str = "mirror";
pub const REFERENCE: &str = "reference";
const MOST_HELD: usize = 8;

type Answer = io::Result<Vec<u8>>;

#[derive(Clone, Copy, Debug)]
enum Action {
    CreateExclusively,
    Append,
    Truncate,
    Read,
    Unlink,
    Rename,
    Symlink,
    MakeFolder,
    RemoveFolder,
    RenameFolder,
    Hold,
    HoldForAppending,
    HoldUnlinked,
    WriteHeld,
    ReadHeld,
    TruncateHeld,
    SyncHeld,
    MapHeld,
    WriteMapped,
    ReadMapped,
    CloseHeld,
}

/// Those that are here twice come twice as often.
const ACTIONS: &[Action] = {
    use Action::*;
    &[
        CreateExclusively,
        CreateExclusively,
        Append,
        Append,
        Truncate,
        Read,
        Unlink,
        Unlink,
        Rename,
        Rename,
        Symlink,
        MakeFolder,
        RemoveFolder,
        RenameFolder,
        Hold,
        HoldForAppending,
        HoldUnlinked,
        WriteHeld,
        WriteHeld,
        ReadHeld,
        TruncateHeld,
        SyncHeld,
        MapHeld,
        WriteMapped,
        ReadMapped,
        CloseHeld,
    ]
};

/// Each action uses only some of the fields.
#[derive(Debug)]
struct Operation {
    action: Action,
    folders: [String; 2],
    names: [String; 2],
    slot: usize,
    offset: usize,
    length: usize,
    content_seed: u64,
}

impl Operation {
    fn random(random: &mut Rng) -> Self {
        Self {
            action: ACTIONS[random.usize(..ACTIONS.len())],
            folders: [(); 2].map(|()| format!("folder{}", random.u8(..3))),
            names: [(); 2].map(|()| format!("name{}", random.u8(..4))),
            slot: random.usize(..MOST_HELD),
            offset: random.usize(..200 * KIB),
            length: random.usize(1..100 * KIB),
            content_seed: random.u64(..),
        }
    }

    fn content(&self) -> Vec<u8> {
        bytes(self.content_seed, self.length)
    }
}

/// A file that stays open across operations, whatever happens to its name.
struct Held {
    mapping: Option<MmapMut>,
    file: File,
}

impl Held {
    fn read(&self) -> io::Result<Vec<u8>> {
        let mut content = vec![0; self.file.metadata()?.len() as usize];
        self.file.read_exact_at(&mut content, 0)?;
        Ok(content)
    }

    /// The part of the mapping that the file still has. To touch the rest would be a SIGBUS.
    fn mapped(&mut self) -> io::Result<&mut [u8]> {
        let size = self.file.metadata()?.len() as usize;
        let mapping = self.mapping.as_deref_mut().unwrap_or_default();
        let end = size.min(mapping.len());
        Ok(&mut mapping[..end])
    }

    fn apply(&mut self, operation: &Operation) -> io::Result<Vec<u8>> {
        match operation.action {
            Action::WriteHeld => self.file.write_all_at(&operation.content(), operation.offset as u64)?,
            Action::ReadHeld => return self.read(),
            Action::TruncateHeld => self.file.set_len(operation.offset as u64)?,
            Action::SyncHeld => self.file.sync_all()?,
            // SAFETY: only this thread uses the file, and `mapped` keeps within its size.
            Action::MapHeld => self.mapping = Some(unsafe { MmapMut::map_mut(&self.file) }?),
            Action::ReadMapped => return Ok(self.mapped()?.to_vec()),
            Action::WriteMapped => {
                let mapped = self.mapped()?;
                let start = operation.offset % mapped.len().max(1);
                let length = operation.length.min(mapped.len() - start);
                mapped[start..start + length].copy_from_slice(&operation.content()[..length]);
            }
            other => unreachable!("{other:?} is not for an open file"),
        }
        Ok(Vec::new())
    }

    /// Returns its last content.
    fn close(self) -> io::Result<Vec<u8>> {
        let content = self.read()?;
        drop(self.mapping);
        close(self.file)?;
        Ok(content)
    }
}

/// The mount, or the local folder.
struct Side {
    root: PathBuf,
    held: [Option<Held>; MOST_HELD],
    held_by_model: Vec<File>,
}

impl Side {
    fn new(root: PathBuf) -> Self {
        fs::create_dir_all(root.join("model")).unwrap();
        fs::create_dir(root.join("folder0")).unwrap();
        fs::create_dir(root.join("folder1")).unwrap();
        Self { root, held: Default::default(), held_by_model: Vec::new() }
    }

    fn close_slot(&mut self, slot: usize) -> io::Result<Vec<u8>> {
        self.held[slot].take().map_or(Ok(Vec::new()), Held::close)
    }

    /// Returns the last content of the file that was in the slot.
    fn hold(&mut self, slot: usize, file: File) -> io::Result<Vec<u8>> {
        let replaced = self.close_slot(slot);
        self.held[slot] = Some(Held { mapping: None, file });
        replaced
    }

    fn apply(&mut self, operation: &Operation) -> io::Result<Vec<u8>> {
        let [folder, other_folder] = operation.folders.each_ref().map(|name| self.root.join(name));
        let path = folder.join(&operation.names[0]);
        let mut options = File::options();
        options.read(true).write(true).create(true);
        let write_and_close = |mut file: File| file.write_all(&operation.content()).and_then(|()| close(file));
        match operation.action {
            Action::CreateExclusively => write_and_close(File::create_new(path)?)?,
            Action::Append => write_and_close(options.append(true).open(path)?)?,
            Action::Truncate => options.open(path)?.set_len(operation.offset as u64)?,
            Action::Read => return fs::read(path),
            Action::Unlink => fs::remove_file(path)?,
            Action::Rename => fs::rename(path, other_folder.join(&operation.names[1]))?,
            Action::Symlink => symlink("/nowhere/at/all", path)?,
            Action::MakeFolder => fs::create_dir(folder)?,
            Action::RemoveFolder if operation.slot == 0 => fs::remove_dir_all(folder)?,
            Action::RemoveFolder => fs::remove_dir(folder)?,
            Action::RenameFolder => fs::rename(folder, other_folder)?,
            Action::Hold => return self.hold(operation.slot, options.open(path)?),
            Action::HoldForAppending => return self.hold(operation.slot, options.append(true).open(path)?),
            Action::HoldUnlinked => {
                let file = options.open(&path)?;
                fs::remove_file(path)?;
                return self.hold(operation.slot, file);
            }
            Action::CloseHeld => return self.close_slot(operation.slot),
            _ => return self.held[operation.slot].as_mut().map_or(Ok(Vec::new()), |held| held.apply(operation)),
        }
        Ok(Vec::new())
    }

    fn holds(&self, path: &Path) -> bool {
        let mut files = self.held.iter().flatten().map(|held| &held.file).chain(&self.held_by_model);
        path.metadata().is_ok_and(|named| files.any(|file| file.metadata().is_ok_and(|held| held.ino() == named.ino())))
    }

    /// The model's operations have larger files, deeper folders, and names that are commit markers.
    fn apply_the_models(&mut self, seed: u64) -> (String, io::Result<Vec<u8>>) {
        self.held_by_model.truncate(MOST_HELD);
        change(&mut Rng::with_seed(seed), &self.root.join("model"), &mut self.held_by_model)
    }
}

/// The open file that each call so far has given up waiting for, from the daemon's log.
fn files_waited_for_in_vain() -> Vec<PathBuf> {
    let log = fs::read_to_string("log").unwrap();
    let errors = log.lines().filter_map(|line| line.split_once("a file operation failed error=\""));
    let paths =
        errors.filter_map(|(_, error)| error.strip_suffix(" is not in the store: it is still open for writing\""));
    paths.map(in_mount).collect()
}

pub struct Mirror {
    mount: Side,
    local: Side,
    vain_waits: usize,
}

impl Mirror {
    pub fn new() -> Self {
        Self { mount: Side::new(in_mount(FOLDER)), local: Side::new(REFERENCE.into()), vain_waits: 0 }
    }

    /// With or without kills, a call that waits for the store fails if it is behind a delete that waits for a file which
    /// this workload is rewriting (W7). It has taken effect on the mount all the same. The log must name a file that is
    /// really open, so that a close which a kill has lost is no excuse.
    fn has_waited_for_its_own_file(&mut self) -> bool {
        let files = files_waited_for_in_vain();
        let is_new = files.len() > std::mem::replace(&mut self.vain_waits, files.len());
        is_new && files.last().is_some_and(|path| self.mount.holds(path))
    }

    fn compare(&mut self, what: &str, actual: Answer, expected: Answer) -> anyhow::Result<()> {
        let is_eio = actual.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EIO));
        if is_eio && expected.is_ok() && self.has_waited_for_its_own_file() {
            return Ok(());
        }
        let describe = |answer: &Answer| match answer {
            Ok(content) => format!("{} bytes", content.len()),
            Err(error) => error.to_string(),
        };
        let difference = format!("the mount gave {}, and the local folder {}", describe(&actual), describe(&expected));
        ensure!(outcome(actual) == outcome(expected), "{what}: they differ: {difference}");
        Ok(())
    }
}

/// What the bucket must hold after a `sync`.
pub fn objects_for(reference: &Path) -> Vec<(String, Vec<u8>)> {
    let object = |path: PathBuf| {
        let key = format!("{FOLDER}/{}", path.strip_prefix(reference).unwrap().display());
        match path.read_link() {
            Ok(target) => (format!("{key}.rclonelink"), target.into_os_string().into_encoded_bytes()),
            Err(_) => (key, fs::read(path).unwrap()),
        }
    };
    files_below(reference).into_iter().map(object).collect()
}

impl Workload for Mirror {
    fn step(&mut self, random: &mut Rng) -> anyhow::Result<()> {
        match random.u16(..500) {
            0 => {
                let actual = tree(&self.mount.root);
                let expected = tree(&self.local.root);
                ensure!(actual == expected, "the mount has {actual:?}, and the local folder {expected:?}");
                Ok(())
            }
            1..50 => {
                let seed = random.u64(..);
                let (what, expected) = self.local.apply_the_models(seed);
                let (_, actual) = self.mount.apply_the_models(seed);
                self.compare(&format!("the model's {what}"), actual, expected)
            }
            _ => {
                let operation = Operation::random(random);
                let actual = self.mount.apply(&operation);
                let expected = self.local.apply(&operation);
                self.compare(&format!("{operation:?}"), actual, expected)
            }
        }
    }

    fn close(&mut self) -> anyhow::Result<()> {
        self.mount.held_by_model.clear();
        self.local.held_by_model.clear();
        for slot in 0..MOST_HELD {
            let actual = self.mount.close_slot(slot);
            let expected = self.local.close_slot(slot);
            self.compare(&format!("close slot {slot}"), actual, expected)?;
        }
        Ok(())
    }
}
