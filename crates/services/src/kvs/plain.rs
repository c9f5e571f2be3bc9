// SPDX-License-Identifier: MPL-2.0
//! Our topics, which carry plain bytes and hash nothing.

use ferroflux_service::{Access, Caller, Methods};
use ferroflux_store::{LastLink, OWNER, StoreTransaction, StoredValue, View};
use ferroflux_wire::proto::kvs::{
    Applied, Apply, ApplyFromReserve, DirectoryListing, Key, KvsData, KvsValues, ListDirectory, Read, ReadCancel,
    ReadMany, Stat, Version, WaitVersion,
};
use ferroflux_wire::{Bytes, Cred, Errno, Error, Hop, Rpc};

use super::guests::max_answer_for;
use super::rounds::Rounds;
use super::waiting::{KeyFinder, WaitState, WaitingRequest, WakeCause};
use super::{Cx, Kvs, classic};

/// The most bytes of values in one answer, so that it fits in a message.
pub(super) const MAX_ANSWER: u64 = 1 << 29;

pub(super) fn methods(methods: &mut Methods<Kvs>) {
    methods.defer(Access::Anyone, |kvs, Apply { ops }, caller, _| {
        apply(kvs, StoreTransaction::new(ops, caller.cred()), caller)
    });
    methods.defer(Access::Owner, |kvs, ApplyFromReserve(Apply { ops }), caller, _| {
        let transaction = StoreTransaction {
            ops,
            cred: caller.cred(),
            ends_job: true,
        };
        apply(kvs, transaction, caller)
    });
    methods.defer(Access::Anyone, read);
    methods.defer(Access::Anyone, |kvs, ReadCancel { matchtag }, caller, cx| {
        let call = caller.key_of(matchtag);
        if let Some(WaitingRequest::Read(read)) = kvs.waiting.get(&call) {
            cx.reject(&read.caller, Errno::ECANCELED);
            kvs.waiting.take(&call);
        }
        Ok(())
    });
    methods.answer(Access::Anyone, |kvs, ReadMany { keys }, caller, _| {
        Ok(read_many(&kvs.view, &keys, caller.cred(), max_answer_to(caller)))
    });
    methods.answer(Access::Anyone, |kvs, ListDirectory { key }, caller, _| {
        Ok(DirectoryListing {
            entries: kvs.view.list(&key, caller.cred())?,
        })
    });
    methods.answer(Access::Anyone, |kvs, Stat { key }, caller, _| {
        Ok(kvs.view.find(&key, LastLink::Keep, caller.cred())?.kind())
    });
    methods.defer(Access::Anyone, |kvs, Version { namespace, at_least }, caller, cx| {
        let request = WaitingVersion {
            namespace,
            at_least,
            caller: VersionCaller::Plain(caller.clone()),
        };
        kvs.serve(
            caller.key().clone(),
            WaitingRequest::Version(request),
            WakeCause::default(),
            cx,
        );
        Ok(())
    });
}

fn apply<R: Rpc<Reply = Applied>>(
    kvs: &mut Kvs,
    transaction: StoreTransaction,
    caller: &Caller<R>,
) -> Result<(), Error> {
    let caller = caller.clone();
    kvs.commit_within_quotas(transaction, move |_, version, cx| {
        cx.respond(&caller, version.map(|rootseq| Applied { rootseq }));
    })
}

/// Refuses an answer of `size` bytes, if there is room for fewer.
pub(super) fn check_size(key: &Key, size: u64, room: u64) -> Result<(), Error> {
    if size > room {
        return Err(Error::new(
            Errno::EFBIG,
            format_args!("{key} has too many bytes for one answer: read it in parts"),
        ));
    }
    Ok(())
}

fn read(kvs: &mut Kvs, request: Read, caller: &Caller<Read>, cx: &mut Cx) -> Result<(), Error> {
    if request.wait {
        // One write may end many waits at once.
        caller.hold(|| request.limit.min(max_answer_for(caller.cred())) as usize)?;
        let read = WaitingRead {
            request,
            caller: caller.clone(),
        };
        kvs.serve(
            caller.key().clone(),
            WaitingRequest::Read(read),
            WakeCause::default(),
            cx,
        );
    } else {
        cx.reply(
            caller,
            data(
                &kvs.view,
                &kvs.view.value(&request.key, caller.cred())?,
                &request,
                caller.cred(),
            )?,
        );
    }
    Ok(())
}

fn data(
    view: &View,
    value: &StoredValue,
    Read { key, offset, limit, .. }: &Read,
    cred: Cred,
) -> Result<KvsData, Error> {
    let size = value.size();
    check_size(key, size.saturating_sub(*offset).min(*limit), max_answer_for(cred))?;
    Ok(KvsData {
        bytes: view
            .reader
            .read(value, *offset, *limit)
            .map_err(|error| error.context(key))?,
        size,
    })
}

/// An answer to a module of this broker is never encoded, so it needs no size limit. With one, jobs with large records
/// could not be read back at a restart.
fn max_answer_to(caller: &Caller<ReadMany>) -> u64 {
    if matches!(caller.sender().0[..], [Hop::Module(..)]) {
        u64::MAX
    } else {
        max_answer_for(caller.cred())
    }
}

fn read_many(view: &View, keys: &[Key], cred: Cred, mut room: u64) -> KvsValues {
    let read = |key: &Key| -> Result<Bytes, Error> {
        let value = view.value(key, cred)?;
        check_size(key, value.size(), room)?;
        room -= value.size();
        view.reader
            .read(&value, 0, u64::MAX)
            .map_err(|error| error.context(key))
    };
    KvsValues {
        values: keys.iter().map(read).collect(),
    }
}

/// A read that is held until there are bytes for it.
pub(super) struct WaitingRead {
    request: Read,
    pub caller: Caller<Read>,
}

impl WaitingRead {
    pub fn poll(&self, finder: &mut KeyFinder, cause: WakeCause, cx: &mut Cx) -> WaitState {
        let Read { key, offset, .. } = &self.request;
        match finder
            .find(key, LastLink::Follow, self.caller.cred())
            .and_then(|entry| entry.into_value(key))
        {
            Ok(value) if value.size() <= *offset => return WaitState::Waiting,
            Err(error) if error.errno == Errno::ENOENT && !cause.unlinked && *offset == 0 => return WaitState::Waiting,
            found => cx.respond(
                &self.caller,
                found.and_then(|value| data(finder.view, &value, &self.request, self.caller.cred())),
            ),
        }
        WaitState::Ended
    }
}

pub(super) enum VersionCaller {
    Plain(Caller<Version>),
    Classic(Caller<WaitVersion>),
}

/// A wait for a namespace to reach a version.
pub(super) struct WaitingVersion {
    pub namespace: String,
    pub at_least: u64,
    pub caller: VersionCaller,
}

impl WaitingVersion {
    pub fn poll(&self, finder: &mut KeyFinder, rounds: &mut Rounds, cx: &mut Cx) -> WaitState {
        let cred = match &self.caller {
            VersionCaller::Plain(caller) => caller.cred(),
            VersionCaller::Classic(caller) => caller.cred(),
        };
        let found = finder.find(&Key::new(self.namespace.clone(), ""), LastLink::Keep, cred);
        match (
            found.and_then(|_| finder.view.namespace(&self.namespace, OWNER)),
            &self.caller,
        ) {
            (Err(error), _) => self.reject(error, cx),
            (Ok(namespace), _) if namespace.version < self.at_least => return WaitState::Waiting,
            (Ok(namespace), VersionCaller::Plain(caller)) => cx.reply(
                caller,
                Applied {
                    rootseq: namespace.version,
                },
            ),
            (Ok(_), VersionCaller::Classic(caller)) => {
                let caller = caller.clone();
                classic::hash_root(rounds, self.namespace.clone(), None, cred, move |root, cx| {
                    cx.respond(&caller, root.map(classic::committed));
                });
            }
        }
        WaitState::Ended
    }

    pub fn reject(&self, error: Error, cx: &mut Cx) {
        match &self.caller {
            VersionCaller::Plain(caller) => cx.reject(caller, error),
            VersionCaller::Classic(caller) => cx.reject(caller, error),
        }
    }
}
