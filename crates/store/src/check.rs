// SPDX-License-Identifier: MPL-2.0
//! Finds the damage in a store, and repairs it by keeping everything that can be read (`flux fsck`).

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use ferroflux_wire::proto::kvs::{CheckReport, Key, PRIMARY};
use ferroflux_wire::{Errno, Error};
use rustc_hash::FxHashMap;

use crate::disk::Disk;
use crate::draft::Draft;
use crate::edit::Edit;
use crate::log::{self, Scan, Scanned};
use crate::open::Verify;
use crate::tree::{Directory, NodeId, NodeLink, Nodes, StoredValue, TreeEntry, ValueContent, ValuePart};
use crate::view::View;
use crate::{OWNER, StoreOptions, Writer, path};

const LOST_AND_FOUND: &str = "lost+found";
/// The result for a directory or value that took more reads than this is cached, so that its copies are not read again.
const REMEMBERED_READS: u64 = 64;

/// The check of a store that is in use.
pub struct LiveCheck {
    snapshot: View,
    end: u64,
    report: CheckReport,
}

impl Writer {
    /// Begins a check of all that has been committed.
    pub fn start_check(&self) -> LiveCheck {
        let damage = self.catalog.check().err().iter().map(log::describe).collect();
        LiveCheck {
            snapshot: self.head.clone(),
            end: self.log_size(),
            report: CheckReport {
                damage,
                keys: 0,
                bytes: 0,
            },
        }
    }
}

impl LiveCheck {
    /// Reads the whole log and every key. This takes long, and may run beside the writer.
    pub fn run(mut self) -> Result<CheckReport, Error> {
        let log = self.snapshot.nodes().log.clone();
        let mut scan = Scan::new(&log, self.end)?.up_to_synced();
        while let Some(scanned) = scan.next()? {
            if let Scanned::Damage(error) = scanned {
                self.report.damage.push(log::describe(&error));
            }
        }
        drop_unreadable(&mut self.snapshot, &mut self.report);
        Ok(self.report)
    }
}

/// How a repair treats the record of a job that has lost a key (RFC 16).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DamagedJobs {
    /// The rest stays where it is.
    Stay,
    /// The rest moves below `lost+found`, so that no service takes it for a job.
    SetAside,
}

/// A store that no broker has open, read as far as its damage allows.
pub struct Salvage {
    writer: Writer,
    report: CheckReport,
}

impl Salvage {
    /// Reads a store, and changes nothing.
    pub fn open(disk: Arc<dyn Disk>) -> Result<Salvage, Error> {
        let mut report = CheckReport::default();
        let mut note = |error: Error| {
            report.damage.push(log::describe(&error));
            Ok(())
        };
        let writer = Writer::load(disk, StoreOptions::default(), Verify::All, &mut note)?;
        writer.catalog.check().or_else(note)?;
        Ok(Salvage { writer, report })
    }

    /// The damage to the log and the catalog.
    pub fn damage(&self) -> &[String] {
        &self.report.damage
    }

    /// The contents of the store. Some of its keys may be unreadable.
    pub fn view(&self) -> &View {
        self.writer.view()
    }

    /// Reads every key.
    pub fn check(mut self) -> CheckReport {
        drop_unreadable(&mut self.writer.head, &mut self.report);
        self.report
    }

    /// Reads every key, and if anything is damaged, replaces the store by one that holds all that could be read.
    pub fn repair(mut self, jobs: DamagedJobs) -> Result<CheckReport, Error> {
        let lost = drop_unreadable(&mut self.writer.head, &mut self.report);
        if self.report.damage.is_empty() {
            return Ok(self.report);
        }
        if self.report.keys == 0 {
            // A wrong id or generation in the manifest looks like this, and the files may well be whole.
            return Err(log::damaged(
                "no key can be read, so a repair would keep nothing; the files are untouched",
            ));
        }
        if jobs == DamagedJobs::SetAside {
            for job in lost.iter().filter_map(job_directory).collect::<BTreeSet<_>>() {
                set_aside(&mut self.writer.head, job)?;
            }
        }
        self.writer.collect().map(|()| self.report)
    }
}

/// The directory of the job that a key belongs to: `job` and the four parts of its id.
fn job_directory(key: &Key) -> Option<String> {
    let names: Vec<_> = key.path.split('.').take(5).collect();
    (key.namespace == PRIMARY && matches!(names[..], ["job", _, _, _, _])).then(|| names.join("."))
}

/// Moves a job's directory below `lost+found`. This is not logged, since the collection that follows writes the whole
/// tree.
fn set_aside(view: &mut View, job: String) -> Result<(), Error> {
    let (mut draft, aside) = (Draft::default(), path::join(LOST_AND_FOUND, &job));
    match draft.apply(view, Edit::Copy(job.as_str().into(), aside.into()), OWNER) {
        Err(error) if error.errno == Errno::ENOENT => Ok(()),
        copied => copied.and_then(|()| draft.apply(view, Edit::Prune(job.into()), OWNER)),
    }
}

/// Removes every unreadable key from `view`. Returns those keys, and the directories that have lost entries.
fn drop_unreadable(view: &mut View, report: &mut CheckReport) -> Vec<Key> {
    let (lost, buffer, directories, values) = Default::default();
    let mut walk = TreeChecker {
        nodes: &view.reader.0,
        namespace: "",
        report,
        lost,
        buffer,
        reads: 0,
        directories,
        values,
    };
    for (name, namespace) in &mut view.namespaces {
        walk.namespace = name;
        if let Some(root) = walk.directory(&namespace.root, "") {
            namespace.root = root;
        }
    }
    walk.lost
}

struct TreeChecker<'a> {
    nodes: &'a Nodes,
    namespace: &'a str,
    report: &'a mut CheckReport,
    lost: Vec<Key>,
    buffer: Vec<u8>,
    /// How many entries and pieces of values it has read.
    reads: u64,
    directories: FxHashMap<NodeId, Checked>,
    /// The long values that were found intact, by the ids of their parts. Each is kept alive so that no id is reused.
    values: FxHashMap<Vec<NodeId>, StoredValue>,
}

/// The cached result of checking a directory.
#[derive(Clone)]
struct Checked {
    /// Kept alive so that its [`NodeId`], which may be a memory address, is not reused.
    _directory: Directory,
    keys: u64,
    bytes: u64,
    rest: Option<Directory>,
}

impl TreeChecker<'_> {
    /// Checks a directory. If part of it is lost, returns a directory of the readable rest.
    ///
    /// Results are cached because copies share their nodes: a few nested copies can make more keys than could ever be
    /// visited one by one.
    fn directory(&mut self, directory: &Directory, path: &str) -> Option<Directory> {
        let id = directory.link.as_ref().map(NodeLink::id)?;
        let (keys, bytes) = (mem::take(&mut self.report.keys), mem::take(&mut self.report.bytes));
        let checked = if let Some(checked) = self.directories.get(&id).cloned() {
            if checked.rest.is_some() {
                self.note(path, &Error::new(Errno::EIO, "it is a copy of a damaged directory"));
            }
            checked
        } else {
            let (reads, rest) = (self.reads, self.entries(directory, path));
            let checked = Checked {
                _directory: directory.clone(),
                keys: self.report.keys,
                bytes: self.report.bytes,
                rest,
            };
            if self.reads - reads > REMEMBERED_READS {
                self.directories.insert(id, checked.clone());
            }
            checked
        };
        self.report.keys = keys.saturating_add(checked.keys);
        self.report.bytes = bytes.saturating_add(checked.bytes);
        checked.rest
    }

    fn value(&mut self, value: &StoredValue) -> Result<(), Error> {
        let id = |part: &ValuePart| match part {
            ValuePart::Run { link, .. } => Some(link.id()),
            ValuePart::Bytes {
                content: ValueContent::Stored(extent),
                ..
            } => Some(NodeId::Stored(extent.address)),
            ValuePart::Bytes {
                content: ValueContent::Inline(_),
                ..
            } => None,
        };
        let (parts, reads) = (value.0.iter().filter_map(id).collect(), self.reads);
        if self.values.contains_key(&parts) {
            return Ok(());
        }
        for piece in value.pieces(0, self.nodes) {
            self.reads += 1;
            self.buffer.clear();
            piece?.content.read(self.nodes, &mut self.buffer)?;
        }
        if self.reads - reads > REMEMBERED_READS {
            self.values.insert(parts, value.clone());
        }
        Ok(())
    }

    fn entries(&mut self, directory: &Directory, parent: &str) -> Option<Directory> {
        self.reads += directory.length as u64;
        let (mut entries, lost) = directory.readable_entries(self.nodes);
        let reported = self.report.damage.len();
        if let Some(error) = lost {
            let count = directory.length - entries.len();
            self.note(
                parent,
                &error.context(format_args!("{count} of its {} entries are lost", directory.length)),
            );
        }
        entries.retain_mut(|(name, entry)| self.entry(entry, &path::join(parent, name)));
        (self.report.damage.len() > reported).then(|| Directory::from_sorted(entries, 0))
    }

    /// Gives whether the entry is kept.
    fn entry(&mut self, entry: &mut TreeEntry, path: &str) -> bool {
        match entry {
            TreeEntry::Directory(directory) => {
                if let Some(rest) = self.directory(directory, path) {
                    *directory = rest;
                }
                return true;
            }
            TreeEntry::Value(value) => {
                if let Err(error) = self.value(value) {
                    self.note(path, &error);
                    return false;
                }
                self.report.bytes = self.report.bytes.saturating_add(value.size());
            }
            TreeEntry::Symlink(_) => {}
        }
        self.report.keys = self.report.keys.saturating_add(1);
        true
    }

    fn note(&mut self, path: &str, error: &Error) {
        let key = Key::new(self.namespace.to_owned(), if path.is_empty() { "." } else { path });
        self.report.damage.push(format!("key {key}: {}", log::describe(error)));
        self.lost.push(key);
    }
}
