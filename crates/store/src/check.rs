// SPDX-License-Identifier: MPL-2.0
//! Finds what is damaged in a store, and makes a sound one of the rest.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferroflux_wire::proto::kvs::{CheckReport, Key, PRIMARY};
use ferroflux_wire::{Errno, Error};

use crate::disk::Disk;
use crate::draft::Draft;
use crate::edit::Edit;
use crate::log::{self, Scan, Scanned};
use crate::tree::{Directory, Entry, Nodes};
use crate::view::View;
use crate::{OWNER, Options, Writer, path};

const LOST_AND_FOUND: &str = "lost+found";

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
            report: CheckReport { damage, keys: 0, bytes: 0 },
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

/// What a repair does with the record of a job that has lost a key (RFC 16).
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
        let writer = Writer::load(disk, Options::default(), &mut note)?;
        writer.catalog.check().or_else(note)?;
        Ok(Salvage { writer, report })
    }

    /// The damage to the log and the catalog.
    pub fn damage(&self) -> &[String] {
        &self.report.damage
    }

    /// What the store holds. Some of its keys may be unreadable.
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
            return Err(log::damaged("no key can be read, so a repair would keep nothing; the files are untouched"));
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

/// This is not logged: the collection that follows writes the whole tree.
fn set_aside(view: &mut View, job: String) -> Result<(), Error> {
    let (mut draft, aside) = (Draft::default(), path::join(LOST_AND_FOUND, &job));
    match draft.apply(view, Edit::Copy(job.as_str().into(), aside.into()), OWNER) {
        Err(error) if error.errno == Errno::ENOENT => Ok(()),
        copied => copied.and_then(|()| draft.apply(view, Edit::Prune(job.into()), OWNER)),
    }
}

/// Gives the keys that were dropped, or are directories that have lost entries.
fn drop_unreadable(view: &mut View, report: &mut CheckReport) -> Vec<Key> {
    let mut lost = Vec::new();
    for (name, namespace) in &mut view.namespaces {
        let mut walk = Walk { nodes: &view.reader.0, namespace: name, report, lost: &mut lost, buffer: Vec::new() };
        if let Some(root) = walk.directory(&namespace.root, "") {
            namespace.root = root;
        }
    }
    lost
}

struct Walk<'a> {
    nodes: &'a Nodes,
    namespace: &'a str,
    report: &'a mut CheckReport,
    lost: &'a mut Vec<Key>,
    buffer: Vec<u8>,
}

impl Walk<'_> {
    /// Gives what is left of a directory, if any of it is lost.
    fn directory(&mut self, directory: &Directory, parent: &str) -> Option<Directory> {
        let (mut entries, lost) = directory.readable_entries(self.nodes);
        let reported = self.report.damage.len();
        if let Some(error) = lost {
            let count = directory.length - entries.len();
            self.note(parent, &error.context(format_args!("{count} of its {} entries are lost", directory.length)));
        }
        entries.retain_mut(|(name, entry)| self.entry(entry, &path::join(parent, name)));
        (self.report.damage.len() > reported).then(|| Directory::from_sorted(entries, 0))
    }

    /// Gives whether the entry is kept.
    fn entry(&mut self, entry: &mut Entry, path: &str) -> bool {
        match entry {
            Entry::Directory(directory) => {
                if let Some(rest) = self.directory(directory, path) {
                    *directory = rest;
                }
                return true;
            }
            Entry::Value(value) => {
                let read = value.pieces(0, self.nodes).try_for_each(|piece| {
                    self.buffer.clear();
                    piece?.content.read(self.nodes, &mut self.buffer)
                });
                if let Err(error) = read {
                    self.note(path, &error);
                    return false;
                }
                self.report.bytes += value.size();
            }
            Entry::Symlink(_) => {}
        }
        self.report.keys += 1;
        true
    }

    fn note(&mut self, path: &str, error: &Error) {
        let key = Key::new(self.namespace.to_owned(), if path.is_empty() { "." } else { path });
        self.report.damage.push(format!("key {key}: {}", log::describe(error)));
        self.lost.push(key);
    }
}
