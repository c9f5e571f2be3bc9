// SPDX-License-Identifier: MPL-2.0
//! Applies the edits of one transaction to a view, in a way that can be undone.
//!
//! A commit and its replay after a restart both go through here, so they cannot differ.

use std::borrow::Cow;
use std::collections::BTreeMap;

use ferroflux_format::UserId;
use ferroflux_wire::proto::kvs::{Key, PRIMARY};
use ferroflux_wire::{Cred, Errno, Error};
use smol_str::SmolStr;

use crate::edit::Edit;
use crate::path;
use crate::tree::{Directory, Nodes, StoredValue, TreeEntry};
use crate::view::{self, LastLink, Namespace, View};

/// The changes that a transaction made.
#[derive(Debug, Default)]
pub struct Commit {
    /// The new version of the namespace in which a key was last changed; of the primary one if there is none.
    pub version: u64,
    /// The last state of each namespace that it changed, even of one that it then removed.
    pub changed: Vec<(SmolStr, Namespace)>,
    /// The namespaces that it removed.
    pub removed: Vec<SmolStr>,
    /// The keys that it wrote, as normal paths with no links in them. A new namespace counts as a write of its root.
    pub touched: Vec<(Key, Touch)>,
}

/// How a key was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Touch {
    /// It was appended to.
    Append,
    /// It was replaced.
    Set,
    /// It was removed.
    Unlink,
}

/// The earlier states of the namespaces that were changed. These share their nodes with the tree, so a change copies a
/// node and leaves the earlier state intact.
#[derive(Default)]
pub(crate) struct Undo(BTreeMap<SmolStr, Option<Namespace>>);

impl Undo {
    /// Notes how a namespace was, unless an earlier state is known. Gives whether this was its first change.
    pub fn save(&mut self, name: &str, before: Option<&Namespace>) -> bool {
        !self.0.contains_key(name) && self.0.insert(name.into(), before.cloned()).is_none()
    }

    pub fn restore(self, view: &mut View) {
        for (name, before) in self.0 {
            view.set(name, before);
        }
    }
}

#[derive(Default)]
pub(crate) struct Draft {
    undo: Undo,
    /// The last states of the namespaces that were removed.
    removed: BTreeMap<SmolStr, Namespace>,
    touched: Vec<(Key, Touch)>,
}

impl Draft {
    pub fn touched(&self) -> &[(Key, Touch)] {
        &self.touched
    }

    /// Applies one edit. After an error the caller must call [`Draft::abandon`].
    pub fn apply(&mut self, view: &mut View, edit: Edit, cred: Cred) -> Result<(), Error> {
        match edit {
            Edit::Set(key, entry) => self.write(view, key, KeyChange::Set(entry), cred),
            Edit::Append(key, value) => self.write(view, key, KeyChange::Append(value), cred),
            Edit::Unlink(key) => self.write(view, key, KeyChange::Unlink { prune: false }, cred),
            Edit::Prune(key) => self.write(view, key, KeyChange::Unlink { prune: true }, cred),
            Edit::Copy(from, to) => match view.find(&from, LastLink::Keep, cred)? {
                TreeEntry::Directory(root) if path::normalize(&to.path)?.is_empty() => {
                    *self.open(view, &to.namespace, cred)?.0 = root;
                    self.touched.push((Key::new(to.namespace, ""), Touch::Set));
                    Ok(())
                }
                entry => self.write(view, to, KeyChange::Set(entry), cred),
            },
            Edit::CreateNamespace(name, owner) => self.create(view, name, owner),
            Edit::RemoveNamespace(name) => self.remove(view, name),
        }
    }

    pub fn abandon(self, view: &mut View) {
        self.undo.restore(view);
    }

    /// Ends the transaction, and adds its undo information to `batch`. The caller fills in the version.
    pub fn finish(mut self, view: &View, batch: &mut Undo) -> Commit {
        let mut commit = Commit {
            touched: self.touched,
            ..Commit::default()
        };
        for (name, before) in self.undo.0 {
            batch.save(&name, before.as_ref());
            let now = view.namespaces.get(&name).cloned();
            if now.is_none() {
                commit.removed.push(name.clone());
            }
            commit.changed.extend(
                now.or_else(|| self.removed.remove(&name))
                    .map(|namespace| (name, namespace)),
            );
        }
        commit
    }

    fn create(&mut self, view: &mut View, name: SmolStr, owner: UserId) -> Result<(), Error> {
        path::check_text(&name)?;
        if name.is_empty() {
            return Err(Error::invalid("a namespace needs a name"));
        }
        if view.namespaces.contains_key(&name) {
            return Err(Error::new(
                Errno::EEXIST,
                format_args!("the namespace {name} exists already"),
            ));
        }
        self.undo.save(&name, None);
        self.touched.push((Key::new(name.to_string(), ""), Touch::Set));
        view.namespaces.insert(name, Namespace::new(owner));
        Ok(())
    }

    fn remove(&mut self, view: &mut View, name: SmolStr) -> Result<(), Error> {
        if name == PRIMARY {
            return Err(Error::new(Errno::ENOTSUP, "the primary namespace cannot be removed"));
        }
        if let Some(namespace) = view.namespaces.remove(&name) {
            self.undo.save(&name, Some(&namespace));
            self.removed.insert(name, namespace);
        }
        Ok(())
    }

    /// The root of a namespace, to be changed.
    fn open<'a>(
        &mut self,
        view: &'a mut View,
        name: &str,
        cred: Cred,
    ) -> Result<(&'a mut Directory, &'a Nodes), Error> {
        let namespace = view.namespaces.get_mut(name).ok_or_else(|| view::no_namespace(name))?;
        view::admit(cred, name, namespace)?;
        if self.undo.save(name, Some(namespace)) {
            namespace.version += 1;
        }
        Ok((&mut namespace.root, &view.reader.0))
    }

    fn write(&mut self, view: &mut View, mut key: Key, action: KeyChange, cred: Cred) -> Result<(), Error> {
        let (root, nodes) = self.open(view, &key.namespace, cred)?;
        let (touch, depth) = match &action {
            KeyChange::Set(entry) => (Touch::Set, entry.depth()),
            KeyChange::Append(_) => (Touch::Append, 0),
            KeyChange::Unlink { .. } => (Touch::Unlink, 0),
        };
        for _ in 0..=path::MAX_LINKS {
            if let Cow::Owned(normal) = path::normalize(&key.path)? {
                key.path = normal;
            }
            if key.path.is_empty() {
                return Err(Error::invalid("the root of a namespace cannot be written or removed"));
            }
            path::check_depth(&key.path, depth)?;
            let mut descent = Descent {
                key: &key,
                action: &action,
                nodes,
                redirect: None,
            };
            descent.enter(root, &key.path)?;
            match descent.redirect {
                Some(target) if target.namespace == key.namespace => key = target,
                Some(target) => {
                    let cause = format_args!("{key} leads into the namespace {}: write it there", target.namespace);
                    return Err(Error::invalid(cause));
                }
                None => {
                    self.touched.push((key, touch));
                    return Ok(());
                }
            }
        }
        Err(path::link_loop(&key))
    }
}

enum KeyChange {
    Set(TreeEntry),
    Append(StoredValue),
    Unlink { prune: bool },
}

/// Walks from the root down to one key, and applies an action there.
struct Descent<'a> {
    key: &'a Key,
    action: &'a KeyChange,
    nodes: &'a Nodes,
    /// Set if the walk met a link: the key at which to try again. Nothing has been changed in that case.
    redirect: Option<Key>,
}

impl Descent<'_> {
    fn enter(&mut self, directory: &mut Directory, path: &str) -> Result<(), Error> {
        let (name, rest) = path::split_first(path);
        directory.update(name, self.nodes, &mut |slot| {
            if rest.is_empty() {
                self.act(slot)
            } else {
                self.pass(slot, rest)
            }
        })
    }

    fn pass(&mut self, slot: &mut Option<TreeEntry>, rest: &str) -> Result<(), Error> {
        match (&mut *slot, self.action) {
            (Some(TreeEntry::Directory(directory)), action) => {
                self.enter(directory, rest)?;
                if directory.length == 0 && matches!(action, KeyChange::Unlink { prune: true }) {
                    *slot = None;
                }
            }
            (Some(TreeEntry::Symlink(link)), _) => self.redirect = Some(path::follow(link, &self.key.namespace, rest)),
            (_, KeyChange::Unlink { .. }) => {}
            // As in flux-core, a value that is in the way is replaced.
            (None | Some(TreeEntry::Value(_)), _) => {
                let mut directory = Directory::default();
                self.enter(&mut directory, rest)?;
                *slot = Some(TreeEntry::Directory(directory));
            }
        }
        Ok(())
    }

    fn act(&self, slot: &mut Option<TreeEntry>) -> Result<(), Error> {
        *slot = match (self.action, &*slot) {
            (KeyChange::Set(entry), _) => Some(entry.clone()),
            (KeyChange::Unlink { .. }, _) => None,
            (KeyChange::Append(more), None) => Some(TreeEntry::Value(StoredValue::default().extended(&more.0))),
            (KeyChange::Append(more), Some(TreeEntry::Value(value))) => Some(TreeEntry::Value(value.extended(&more.0))),
            (KeyChange::Append(_), Some(TreeEntry::Directory(_))) => return Err(view::is_directory(self.key)),
            (KeyChange::Append(_), Some(TreeEntry::Symlink(_))) => {
                return Err(Error::new(
                    Errno::ENOTSUP,
                    format_args!("{} is a link: append to its target", self.key),
                ));
            }
        };
        Ok(())
    }
}
