// SPDX-License-Identifier: MPL-2.0
//! The requests that wait for the tree to change.
//!
//! Commits enter the view one at a time, and the requests that one affects are polled before the next. While there
//! is a watch, every transaction makes a version of its own, so a watch misses none however commits are grouped.

use std::collections::BTreeMap;

use ferroflux_service::CallKey;
use ferroflux_store::{Commit, LastLink, Touch, TreeEntry, View, no_namespace};
use ferroflux_wire::proto::kvs::Key;
use ferroflux_wire::{Cred, Error, Sender};

use super::interest::{Interests, KeyPrefix, WaitScope, WritePosition};
use super::plain::{WaitingRead, WaitingVersion};
use super::watch::KeyWatcher;
use super::{Cx, Kvs};

/// The writes that have made a waiting request be polled.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WakeCause {
    /// How the key itself was written, if it was.
    pub direct: Option<Touch>,
    /// The key, or a directory above it, was unlinked.
    pub unlinked: bool,
}

/// Whether a request goes on waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WaitState {
    Waiting,
    Ended,
}

pub(super) enum WaitingRequest {
    Read(WaitingRead),
    Version(WaitingVersion),
    Watch(Box<KeyWatcher>),
}

struct IndexedRequest {
    request: WaitingRequest,
    /// Its key, and each that a link on the way has led to.
    places: Vec<KeyPrefix>,
}

#[derive(Default)]
pub(super) struct WaitingRequests {
    waiters: BTreeMap<CallKey, IndexedRequest>,
    interests: Interests,
    /// How many watches have been made, which numbers them.
    pub watches: u64,
    /// How many of the waiters are watches.
    watchers: usize,
}

/// Finds a key, and notes the places on the way.
pub(super) struct KeyFinder<'a> {
    pub view: &'a View,
    places: Vec<KeyPrefix>,
}

impl KeyFinder<'_> {
    pub fn find(&mut self, key: &Key, last: LastLink, cred: Cred) -> Result<TreeEntry, Error> {
        self.view.trace(key, last, cred, |namespace, path| {
            self.places.push(KeyPrefix::new(namespace, path))
        })
    }
}

impl WaitingRequests {
    pub fn count(&self) -> usize {
        self.waiters.len()
    }

    pub fn has_watchers(&self) -> bool {
        self.watchers > 0
    }

    pub fn get(&self, call: &CallKey) -> Option<&WaitingRequest> {
        self.waiters.get(call).map(|waiter| &waiter.request)
    }

    pub fn take(&mut self, call: &CallKey) -> Option<WaitingRequest> {
        let IndexedRequest { request, places } = self.waiters.remove(call)?;
        for place in &places {
            self.interests.remove(place, call);
        }
        self.watchers -= usize::from(matches!(request, WaitingRequest::Watch(_)));
        Some(request)
    }

    pub fn remove_all_of(&mut self, sender: &Sender) {
        while let Some((call, _)) = self.waiters.range(CallKey::all_of(sender.clone())).next() {
            self.take(&call.clone());
        }
    }

    /// Runs a function on a watch, if it is still there.
    pub fn with_watcher(&mut self, call: &CallKey, work: impl FnOnce(&mut KeyWatcher) -> WaitState) {
        if let Some(IndexedRequest {
            request: WaitingRequest::Watch(watcher),
            ..
        }) = self.waiters.get_mut(call)
            && work(watcher) == WaitState::Ended
        {
            self.take(call);
        }
    }

    fn affected_by(&self, touched: &[(Key, Touch)]) -> BTreeMap<CallKey, WakeCause> {
        let (mut causes, mut place) = (BTreeMap::<CallKey, WakeCause>::new(), KeyPrefix::default());
        for (key, touch) in touched {
            place.set(&key.namespace, &key.path);
            for (call, relation) in self.interests.affected(&place) {
                let cause = causes.entry(call.clone()).or_default();
                cause.direct = cause.direct.max((relation == WritePosition::Same).then_some(*touch));
                cause.unlinked |= *touch == Touch::Unlink && relation != WritePosition::Below;
            }
        }
        causes
    }
}

impl Kvs {
    /// Polls a request, and keeps it if it must wait.
    pub(super) fn serve(&mut self, call: CallKey, mut request: WaitingRequest, cause: WakeCause, cx: &mut Cx) {
        let mut finder = KeyFinder {
            view: &self.view,
            places: Vec::new(),
        };
        let (fate, scope) = match &mut request {
            WaitingRequest::Read(read) => (read.poll(&mut finder, cause, cx), WaitScope::Key),
            WaitingRequest::Version(version) => (version.poll(&mut finder, &mut self.rounds, cx), WaitScope::Tree),
            WaitingRequest::Watch(watcher) => (watcher.poll(&mut finder, cause, &mut self.rounds, cx), watcher.scope()),
        };
        if fate == WaitState::Waiting {
            // A caller that gives two requests one tag cannot tell their answers apart, and keeps the later.
            self.waiting.take(&call);
            for place in &finder.places {
                self.waiting.interests.add(place, scope, &call);
            }
            self.waiting.watchers += usize::from(matches!(request, WaitingRequest::Watch(_)));
            let indexed = IndexedRequest {
                request,
                places: finder.places,
            };
            self.waiting.waiters.insert(call, indexed);
        }
    }

    /// Polls a waiting request again.
    pub(super) fn wake(&mut self, call: CallKey, cause: WakeCause, cx: &mut Cx) {
        if let Some(request) = self.waiting.take(&call) {
            self.serve(call, request, cause, cx);
        }
    }

    /// Brings a commit into the view, and gives its version.
    pub(super) fn publish(
        &mut self,
        Commit {
            version,
            changed,
            removed,
            touched,
        }: Commit,
        cx: &mut Cx,
    ) -> u64 {
        // A removed namespace stays in the view until its waiters have been polled, so that they see its last writes.
        // A job's final output and the removal of its namespace can be in one commit.
        for (name, namespace) in changed {
            self.view.set(name, Some(namespace));
        }
        let mut orphans = Vec::new();
        if !self.waiting.waiters.is_empty() {
            for name in &removed {
                let root = KeyPrefix::new(name, "");
                orphans.extend(
                    self.waiting
                        .interests
                        .affected(&root)
                        .map(|(call, _)| (call.clone(), no_namespace(name))),
                );
            }
            for (call, cause) in self.waiting.affected_by(&touched) {
                self.wake(call, cause, cx);
            }
        }
        for name in removed {
            self.quotas.forget(&name);
            self.output_quota.forget(&name);
            self.view.set(name, None);
        }
        for (call, error) in orphans {
            self.end_orphan(&call, error, cx);
        }
        version
    }

    /// Ends a request whose namespace has gone.
    fn end_orphan(&mut self, call: &CallKey, error: Error, cx: &mut Cx) {
        if let Some(WaitingRequest::Watch(_)) = self.waiting.get(call) {
            return self.waiting.with_watcher(call, |watcher| watcher.end(error, cx));
        }
        match self.waiting.take(call) {
            Some(WaitingRequest::Read(read)) => cx.reject(&read.caller, error),
            Some(WaitingRequest::Version(version)) => version.reject(error, cx),
            Some(WaitingRequest::Watch(_)) | None => {}
        }
    }
}
