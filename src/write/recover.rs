//! Picks up what an earlier mount left undone.

use std::collections::HashSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use super::change::{Change, Standing, Trouble};
use super::journal::{CHANGES, Record, Subject};
use super::order::{Seq, path_of};
use super::{Lane, Result, Writer};
use crate::cache::{StagedFile, StagedId, Stamp};
use crate::catalog::Batch;
use crate::clock::boot_id;
use crate::namespace::{Content, Kind, Node};
use crate::paths;

/// A file that a crash may have torn. The mount shows the store's object instead.
pub struct SetAside {
    pub key: String,
    pub file: Arc<StagedFile>,
    pub record: Record,
}

impl SetAside {
    pub fn journal_key(&self, lane: &Lane) -> Vec<u8> {
        format!("{}\0{:x}", lane.source.store.address(&self.key), self.file.id.0).into_bytes()
    }
}

#[derive(Debug, PartialEq)]
enum Fate {
    Resume,
    /// It holds bytes that an fsync acknowledged, so it stays in view, but is not published.
    Hold,
    SetAside,
    Forget,
}

/// `stamp` is the staged file as it is now, if it is there at all.
fn fate(record: &Record, stamp: Option<Stamp>, same_boot: bool) -> Fate {
    let writing = &record.writing;
    let unchanged = stamp.is_some() && stamp == writing.whole_at;
    let is_whole = match same_boot {
        true => !writing.is_open || writing.is_log || unchanged || stamp == writing.closing_at,
        false => writing.is_sealed && unchanged,
    };
    match stamp {
        // A sealed file goes only once it has been uploaded or replaced.
        None if writing.is_sealed || same_boot => Fate::Forget,
        Some(_) if is_whole => Fate::Resume,
        Some(_) if writing.was_fsynced => Fate::Hold,
        _ => Fate::SetAside,
    }
}

fn interrupted(reason: &str) -> Option<Trouble> {
    Some(Trouble { standing: Standing::Interrupted, reason: reason.into() })
}

impl Writer {
    pub(super) fn recover(&self) -> Result<()> {
        let (mut known, mut foreign) = (HashSet::new(), 0);
        let mut by_lane: Vec<Vec<(String, Record)>> = self.lanes.iter().map(|_| Vec::new()).collect();
        for (address, record) in self.journal.catalog.rows(&CHANGES, b"")? {
            if let Subject::Staged(id) | Subject::SetAside(id) = record.subject {
                known.insert(id);
            }
            let address = String::from_utf8_lossy(&address);
            let key_in = |lane: &Arc<Lane>| address.strip_prefix(&lane.source.store.address(""))?.split('\0').next();
            match self.lanes.iter().enumerate().find_map(|(index, lane)| Some((index, key_in(lane)?))) {
                Some((index, key)) => by_lane[index].push((key.to_owned(), record)),
                None => foreign += 1,
            }
        }
        for (lane, records) in self.lanes.iter().zip(by_lane) {
            self.recover_lane(lane, records)?;
        }
        if foreign > 0 {
            tracing::warn!(
                "{foreign} pending changes are for a source that this mount cannot write; they are kept for one that can"
            );
        }
        self.foreign_changes.add(foreign);
        self.sweep_staging(&known)?;
        Ok(self.journal.sync()?)
    }

    /// `None` if the record is not about a staged file.
    fn fate_of(&self, lane: &Lane, key: &str, record: &Record) -> Option<Fate> {
        let Subject::Staged(id) = record.subject else { return None };
        let (stamp, same_boot) =
            (self.journal.staged(id).metadata().ok().as_ref().map(Stamp::from), record.boot == boot_id());
        let is_scratch = stamp.is_some() && same_boot && self.is_scratch(lane, key);
        Some(if is_scratch { Fate::Resume } else { fate(record, stamp, same_boot) })
    }

    fn recover_lane(&self, lane: &Lane, records: Vec<(String, Record)>) -> Result<()> {
        // Files that had been closed and are now lost. What depends on them must not go ahead alone.
        let is_lost = |(key, record): &&(String, Record)| self.fate_of(lane, key, record) == Some(Fate::SetAside);
        let lost: Vec<(Seq, String)> =
            records.iter().filter(is_lost).filter_map(|(key, it)| Some((it.item.owed_since?, key.clone()))).collect();
        let (mut batch, mut queue) = (Batch::default(), lane.queue.lock());
        for (key, mut record) in records {
            let address = lane.source.store.address(&key);
            let marks = |(at, lost): &(Seq, String)| *at < record.item.closed && lost.starts_with(paths::split(&key).0);
            let orphaned_marker = record.item.is_marker && lost.iter().any(marks);
            let content = match record.subject.clone() {
                Subject::SetAside(id) => {
                    lane.set_aside.lock().push(SetAside { key, file: self.journal.staged(id), record });
                    continue;
                }
                // Even an earlier delete: the file that replaced its object may have been replaced in turn.
                Subject::Delete | Subject::Copy(_)
                    if !lost.is_empty() && (record.item.is_delete || orphaned_marker) =>
                {
                    tracing::warn!(key, "undoing a delete or a marker, because a file was lost in a crash");
                    batch.delete(&CHANGES, address.as_bytes());
                    continue;
                }
                Subject::Delete => None,
                Subject::Folder => Some(Content::Clean(Default::default())),
                Subject::Copy(version) => Some(match record.item.copy_from.clone().filter(|from| *from != key) {
                    Some(from) => Content::Elsewhere(Box::new((from, version))),
                    None => Content::Clean(version),
                }),
                Subject::Staged(id) => {
                    let file = self.journal.staged(id);
                    let stamp = file.metadata().ok().as_ref().map(Stamp::from);
                    let fate = match self.fate_of(lane, &key, &record).unwrap_or(Fate::Forget) {
                        Fate::Resume | Fate::Hold if orphaned_marker => Fate::SetAside,
                        fate => fate,
                    };
                    match fate {
                        Fate::Resume => record.writing.whole_at = stamp,
                        Fate::Hold => {
                            record.trouble =
                                interrupted("a crash came after its last fsync, while it was being written")
                        }
                        Fate::SetAside | Fate::Forget => drop(batch.delete(&CHANGES, address.as_bytes())),
                    }
                    if fate == Fate::SetAside {
                        let reason = match stamp {
                            None => "its bytes were lost in a crash",
                            Some(_) if orphaned_marker => "a file that it marks was lost in a crash",
                            Some(_) => "a crash may have left it incomplete",
                        };
                        let record = Record { subject: Subject::SetAside(id), trouble: interrupted(reason), ..record };
                        tracing::warn!(key, "setting an unfinished write aside: {reason}");

                        let set_aside = SetAside { key, file, record };
                        batch.put(&CHANGES, &set_aside.journal_key(lane), &set_aside.record);
                        lane.set_aside.lock().push(set_aside);
                        continue;
                    }
                    if fate == Fate::Forget {
                        continue;
                    }
                    Some(Content::Staged(file))
                }
            };
            self.restore(lane, &mut queue, &key, content, record);
        }
        queue.order.raise_delete_fence();
        self.journal.write(&batch)?;
        Ok(self.journal.save(&lane.source, &mut queue)?)
    }

    pub(super) fn restore(
        &self,
        lane: &Lane,
        queue: &mut super::Queue,
        key: &str,
        content: Option<Content>,
        record: Record,
    ) {
        let place = lane.source.place(path_of(key));
        let kind = Kind::ALL.into_iter().rfind(|kind| key.ends_with(kind.suffix())).unwrap_or(Kind::File);
        let node = content.map(|content| {
            let node = Node::new(Some(lane.source.clone()), None, "", self.namespace.new_entry(kind));
            let mut state = node.state();
            (state.content, state.attributes) = (content, record.attributes);
            drop(state);
            node
        });
        // One name can have a delete under one key and a put under another.
        if node.is_some() || self.namespace.local(&place).is_none() {
            self.namespace.set_local(&place, node.clone());
        }
        let mut change = Change::new(node, record.base);
        (change.writing, change.trouble, change.base_is_uncertain) = (record.writing, record.trouble, true);
        (change.writing.is_open, change.is_scratch) = (false, change.node.is_some() && self.is_scratch(lane, key));
        let is_owed = !change.is_scratch && record.item.owed_since.is_none();
        queue.restore(key, change, record.item);
        queue.unsealed.insert(key.to_owned());
        if is_owed {
            queue.close(key);
        }
        queue.schedule(key, Duration::ZERO);
    }

    /// A file with no record was on its way out, unless the journal itself has lost something.
    fn sweep_staging(&self, known: &HashSet<StagedId>) -> Result<()> {
        for entry in fs::read_dir(self.journal.files_folder())? {
            let entry = entry?;
            let id = entry.file_name().to_str().and_then(|name| u64::from_str_radix(name, 16).ok());
            if id.is_none_or(|id| known.contains(&StagedId(id))) {
                continue;
            }
            if self.journal.may_lack_records && entry.metadata()?.len() > 0 {
                let found = self.journal.folder.path.join("lost+found");
                tracing::warn!(folder = ?found, "keeping a staged file whose name was lost");
                fs::create_dir_all(&found)?;
                fs::rename(entry.path(), found.join(entry.file_name()))?;
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}
