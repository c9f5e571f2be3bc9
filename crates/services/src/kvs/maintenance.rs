// SPDX-License-Identifier: MPL-2.0
//! Work on the whole log: `flux gc`, `flux fsck`, and the audit, which verifies the part that the start did not read.
//!
//! Each works on a snapshot on another thread, so jobs go on meanwhile.

use std::mem;
use std::task::Poll;
use std::time::Duration;

use ferroflux_service::{Access, Caller, Methods};
use ferroflux_store::{Audit, Collection, LiveCheck, Writer};
use ferroflux_wire::proto::content;
use ferroflux_wire::proto::kvs::{Check, Collect, Collected};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error};

use super::{Cx, Kvs};

/// The audit begins once the services have read what they need.
const AUDIT_DELAY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Maintenance {
    /// The audit, until it begins.
    pub audit: Option<Audit>,
    /// Garbage is being collected.
    pub is_collecting: bool,
    /// Holes are about to be punched in the log. A check that began before would take them for damage.
    is_hollowing: bool,
    /// How many checks and audits are reading the log.
    readers: usize,
}

/// The continuation of a garbage collection. It gets the size of the store.
trait AfterCollection: FnOnce(&mut Kvs, Result<u64, Error>, &mut Cx) + Send + 'static {}
impl<F: FnOnce(&mut Kvs, Result<u64, Error>, &mut Cx) + Send + 'static> AfterCollection for F {}

pub(super) fn methods(methods: &mut Methods<Kvs>) {
    methods.defer(Access::Owner, check);
    methods.defer(Access::Owner, collect);
}

fn check(kvs: &mut Kvs, _: Check, caller: &Caller<Check>, _: &mut Cx) -> Result<(), Error> {
    if kvs.maintenance.is_hollowing {
        return Err(Error::new(
            Errno::EBUSY,
            "garbage is being collected in place: try again after that",
        ));
    }
    let caller = caller.clone();
    let answer = move |kvs: &mut Kvs, report, cx: &mut Cx| {
        kvs.maintenance.readers -= 1;
        cx.respond(&caller, report);
    };
    let run = |_: &mut Kvs, check: Result<LiveCheck, Error>, cx: &mut Cx| cx.offload(|| check?.run(), answer);
    kvs.maintenance.readers += 1;
    kvs.rounds.task(|writer| Poll::Ready(Ok(writer.start_check())), run);
    Ok(())
}

fn collect(kvs: &mut Kvs, _: Collect, caller: &Caller<Collect>, _: &mut Cx) -> Result<(), Error> {
    if mem::replace(&mut kvs.maintenance.is_collecting, true) {
        return Err(Error::new(Errno::EBUSY, "garbage is being collected already"));
    }
    let caller = caller.clone();
    let begin = move |kvs: &mut Kvs, before: Result<u64, Error>, _: &mut Cx| {
        let answer = move |kvs: &mut Kvs, after: Result<u64, Error>, cx: &mut Cx| {
            kvs.maintenance.is_collecting = false;
            cx.send(content::DropCache);
            cx.respond(
                &caller,
                before.and_then(|size_before| {
                    Ok(Collected {
                        size_before,
                        size_after: after?,
                    })
                }),
            );
        };
        // A collection copies the live data to a new log. With no room for that, it punches holes in the old log first,
        // which is safe only while nothing reads an older snapshot.
        kvs.copy_store(|kvs, copied, cx| match copied {
            Err(error) if error.errno == Errno::ENOSPC && (kvs.maintenance.readers > 0 || kvs.admin.is_exporting()) => {
                answer(
                    kvs,
                    Err(error.context("try again once the store is not being dumped or checked")),
                    cx,
                );
            }
            Err(error) if error.errno == Errno::ENOSPC => kvs.hollow_store(answer),
            copied => answer(kvs, copied, cx),
        });
    };
    kvs.rounds.task(|writer| Poll::Ready(writer.disk_size()), begin);
    Ok(())
}

impl Kvs {
    pub(super) fn schedule_audit(&mut self, cx: &mut Cx) {
        if self.maintenance.audit.is_some() {
            cx.after(AUDIT_DELAY, |kvs, cx| {
                if let Some(audit) = kvs.maintenance.audit.take() {
                    kvs.audit(audit, cx);
                }
            });
        }
    }

    /// Verifies the log a step at a time. Damage ends the instance, as it would have stopped the start.
    fn audit(&mut self, audit: Audit, cx: &mut Cx) {
        let then = |kvs: &mut Kvs, left: Result<Option<Audit>, Error>, cx: &mut Cx| {
            kvs.maintenance.readers -= 1;
            match left {
                Ok(Some(audit)) => kvs.audit(audit, cx),
                Ok(None) => cx.log(Level::Info, "the whole log of the store is sound"),
                Err(error) => cx.halt(error),
            }
        };
        self.maintenance.readers += 1;
        cx.offload(|| audit.step(), then);
    }

    fn copy_store(&mut self, then: impl AfterCollection) {
        let switch = |kvs: &mut Kvs, copied: Result<Collection, Error>, _: &mut Cx| {
            kvs.rounds.switch(|writer| writer.finish_collection(copied), then);
        };
        let copy =
            |_: &mut Kvs, started: Result<Collection, Error>, cx: &mut Cx| cx.offload(|| started?.copy(), switch);
        self.rounds.task(|writer| Poll::Ready(writer.start_collection()), copy);
    }

    /// Frees what can be freed in place, and then makes the copy if there is room for it now.
    fn hollow_store(&mut self, then: impl AfterCollection) {
        self.maintenance.audit = None;
        self.maintenance.is_hollowing = true;
        self.rounds.switch(Writer::collect_in_place, |kvs, hollowed, _| {
            kvs.maintenance.is_hollowing = false;
            kvs.copy_store(|kvs, copied, cx| match copied {
                Err(error) if error.errno == Errno::ENOSPC => then(kvs, hollowed, cx),
                copied => then(kvs, copied, cx),
            });
        });
    }
}
