// SPDX-License-Identifier: MPL-2.0
//! When a request to the job manager is served, and when it is answered.

use ferroflux_service::{Access, Caller, Methods};
use ferroflux_wire::{Error, Rpc};

use super::{Cx, JobManager};

/// A function that takes a request of type `R`.
type Handler<R, T> = fn(&mut JobManager, R, &Caller<R>, &mut Cx) -> Result<T, Error>;

/// The job manager's table of topics. A request that arrives while the jobs are being read from the KVS is held back.
pub(super) struct Topics<'a>(pub &'a mut Methods<JobManager>);

impl Topics<'_> {
    /// Serves a request whose handler responds by itself, unless it fails.
    pub fn defer<R: Rpc>(
        &mut self,
        access: Access,
        handler: impl Fn(&mut JobManager, R, &Caller<R>, &mut Cx) -> Result<(), Error> + Copy + 'static,
    ) {
        self.0.defer(access, move |manager, request, caller, cx| {
            let Some(restart) = &mut manager.restart else { return handler(manager, request, caller, cx) };
            let caller = caller.clone();
            restart.held.push(Box::new(move |manager, cx| {
                handler(manager, request, &caller, cx).unwrap_or_else(|error| cx.reject(&caller, error));
            }));
            Ok(())
        });
    }

    /// Serves a request that writes nothing, and is answered at once.
    pub fn query<R: Rpc>(&mut self, access: Access, handler: Handler<R, R::Reply>) {
        self.defer(access, move |manager, request, caller, cx| {
            handler(manager, request, caller, cx).map(|reply| cx.reply(caller, reply))
        });
    }

    /// Serves a request that is answered once what it changed is committed.
    pub fn command<R: Rpc>(&mut self, access: Access, handler: Handler<R, R::Reply>) {
        self.defer(access, move |manager, request, caller, cx| {
            let caller = caller.clone();
            manager.with_disk_tried(cx, move |manager, cx| {
                match manager.commits.check_writable().and_then(|()| handler(manager, request, &caller, cx)) {
                    Ok(reply) => manager.reply_after_commit(&caller, reply),
                    Err(error) => cx.reject(&caller, error),
                }
            });
            Ok(())
        });
    }

    /// Like [`Topics::command`], for a request whose handler decides whether a disk that fails refuses it.
    pub fn cancellation<R: Rpc>(&mut self, access: Access, handler: Handler<R, R::Reply>) {
        self.defer(access, move |manager, request, caller, cx| {
            let caller = caller.clone();
            manager.with_disk_tried(cx, move |manager, cx| match handler(manager, request, &caller, cx) {
                Ok(reply) => {
                    manager.reply_after_commit(&caller, reply);
                    manager.with_disk_tried(cx, |_, _| {});
                }
                Err(error) => cx.reject(&caller, error),
            });
            Ok(())
        });
    }

    /// Like [`Topics::command`], for a request that makes room, and so is taken when the disk is full.
    pub fn removal<R: Rpc>(&mut self, access: Access, handler: Handler<R, R::Reply>) {
        self.defer(access, move |manager, request, caller, cx| {
            handler(manager, request, caller, cx).map(|reply| manager.reply_after_commit(caller, reply))?;
            manager.with_disk_tried(cx, |_, _| {});
            Ok(())
        });
    }
}
