// SPDX-License-Identifier: MPL-2.0
//! The requests that wait for the tree to change.
//!
//! Commits enter the view one at a time, and each request that one concerns looks again before the next. While there
//! is a watch, every transaction makes a version of its own, so a watch misses none however commits are grouped.

use std::collections::BTreeMap;

use ferroflux_service::CallKey;
use ferroflux_store::{Commit, Entry, LastLink, Touch, View, no_namespace};
use ferroflux_wire::proto::kvs::Key;
use ferroflux_wire::{Cred, Error, Sender};

use super::interest::{Interests, Place, Reach, Relation};
use super::plain::{WaitingRead, WaitingVersion};
use super::watch::Watcher;
use super::{Cx, Kvs};

/// Why a request looks at its key.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cause {
    /// How the key itself was written, if it was.
    pub direct: Option<Touch>,
    /// The key, or a directory above it, was unlinked.
    pub unlinked: bool,
}

/// Whether a request goes on waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Waits,
    Ended,
}

pub(super) enum Request {
    Read(WaitingRead),
    Version(WaitingVersion),
    Watch(Box<Watcher>),
}

struct Waiter {
    request: Request,
    /// Its key, and each that a link on the way has led to.
    places: Vec<Place>,
}

#[derive(Default)]
pub(super) struct Waiting {
    waiters: BTreeMap<CallKey, Waiter>,
    interests: Interests,
    /// How many watches there have been.
    pub watches: u64,
    /// How many of the waiters are watches.
    watchers: usize,
}

/// Finds a key, and notes the places on the way.
pub(super) struct Finder<'a> {
    pub view: &'a View,
    places: Vec<Place>,
}

impl Finder<'_> {
    pub fn find(&mut self, key: &Key, last: LastLink, cred: Cred) -> Result<Entry, Error> {
        self.view.trace(key, last, cred, |namespace, path| self.places.push(Place::new(namespace, path)))
    }
}

impl Waiting {
    pub fn count(&self) -> usize {
        self.waiters.len()
    }

    pub fn has_watchers(&self) -> bool {
        self.watchers > 0
    }

    pub fn get(&self, call: &CallKey) -> Option<&Request> {
        self.waiters.get(call).map(|waiter| &waiter.request)
    }

    pub fn take(&mut self, call: &CallKey) -> Option<Request> {
        let Waiter { request, places } = self.waiters.remove(call)?;
        places.iter().for_each(|place| self.interests.remove(place, call));
        self.watchers -= usize::from(matches!(request, Request::Watch(_)));
        Some(request)
    }

    pub fn remove_all_of(&mut self, sender: &Sender) {
        while let Some((call, _)) = self.waiters.range(CallKey::all_of(sender.clone())).next() {
            self.take(&call.clone());
        }
    }

    /// Runs a function on a watch, if it is still there.
    pub fn with_watcher(&mut self, call: &CallKey, work: impl FnOnce(&mut Watcher) -> Fate) {
        if let Some(Waiter { request: Request::Watch(watcher), .. }) = self.waiters.get_mut(call)
            && work(watcher) == Fate::Ended
        {
            self.take(call);
        }
    }

    fn concerned_by(&self, touched: &[(Key, Touch)]) -> BTreeMap<CallKey, Cause> {
        let (mut causes, mut place) = (BTreeMap::<CallKey, Cause>::new(), Place::default());
        for (key, touch) in touched {
            place.set(&key.namespace, &key.path);
            for (call, relation) in self.interests.concerned(&place) {
                let cause = causes.entry(call.clone()).or_default();
                cause.direct = cause.direct.max((relation == Relation::Same).then_some(*touch));
                cause.unlinked |= *touch == Touch::Unlink && relation != Relation::Below;
            }
        }
        causes
    }
}

impl Kvs {
    /// Lets a request look at its key, and keeps it if it must wait.
    pub(super) fn serve(&mut self, call: CallKey, mut request: Request, cause: Cause, cx: &mut Cx) {
        let mut finder = Finder { view: &self.view, places: Vec::new() };
        let (fate, reach) = match &mut request {
            Request::Read(read) => (read.look(&mut finder, cause, cx), Reach::Key),
            Request::Version(version) => (version.look(&mut finder, &mut self.rounds, cx), Reach::Tree),
            Request::Watch(watcher) => (watcher.look(&mut finder, cause, &mut self.rounds, cx), watcher.reach()),
        };
        if fate == Fate::Waits {
            // A caller that gives two requests one tag cannot tell their answers apart, and keeps the later.
            self.waiting.take(&call);
            finder.places.iter().for_each(|place| self.waiting.interests.add(place, reach, &call));
            self.waiting.watchers += usize::from(matches!(request, Request::Watch(_)));
            self.waiting.waiters.insert(call, Waiter { request, places: finder.places });
        }
    }

    /// Has a request that waits look again.
    pub(super) fn wake(&mut self, call: CallKey, cause: Cause, cx: &mut Cx) {
        if let Some(request) = self.waiting.take(&call) {
            self.serve(call, request, cause, cx);
        }
    }

    /// Brings a commit into the view, and gives its version.
    pub(super) fn publish(&mut self, Commit { version, changed, removed, touched }: Commit, cx: &mut Cx) -> u64 {
        // A namespace that goes stays in the view for one more look, so that its last changes are seen.
        changed.into_iter().for_each(|(name, namespace)| self.view.set(name, Some(namespace)));
        let mut orphans = Vec::new();
        if !self.waiting.waiters.is_empty() {
            for name in &removed {
                let root = Place::new(name, "");
                orphans.extend(
                    self.waiting.interests.concerned(&root).map(|(call, _)| (call.clone(), no_namespace(name))),
                );
            }
            self.waiting.concerned_by(&touched).into_iter().for_each(|(call, cause)| self.wake(call, cause, cx));
        }
        for name in &removed {
            self.quotas.forget(name);
            self.output_quota.forget(name);
        }
        removed.into_iter().for_each(|name| self.view.set(name, None));
        orphans.into_iter().for_each(|(call, error)| self.orphan(&call, error, cx));
        version
    }

    /// Ends a request whose namespace has gone.
    fn orphan(&mut self, call: &CallKey, error: Error, cx: &mut Cx) {
        if let Some(Request::Watch(_)) = self.waiting.get(call) {
            return self.waiting.with_watcher(call, |watcher| watcher.end(error, cx));
        }
        match self.waiting.take(call) {
            Some(Request::Read(read)) => cx.reject(&read.caller, error),
            Some(Request::Version(version)) => version.reject(error, cx),
            Some(Request::Watch(_)) | None => {}
        }
    }
}
