// SPDX-License-Identifier: MPL-2.0
//! When a request to the job manager is served, and when it is answered.

use ferroflux_service::{Access, Caller, Methods};
use ferroflux_wire::{Error, Rpc};

use super::restart::Restart;
use super::{Cx, JobManager, commit};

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
        self.0
            .gated(|manager, _| manager.restart.as_mut().map(Restart::gate))
            .defer(access, handler);
    }

    /// Serves a request that writes nothing, and is answered at once.
    pub fn query<R: Rpc>(&mut self, access: Access, handler: Handler<R, R::Reply>) {
        self.0
            .gated(|manager, _| manager.restart.as_mut().map(Restart::gate))
            .answer(access, handler);
    }

    /// Serves a request that is answered once its changes are committed. It is refused while the disk fails.
    pub fn command<R: Rpc>(&mut self, access: Access, handler: Handler<R, R::Reply>) {
        self.defer(access, move |manager, request, caller, cx| {
            run_command(manager, handler, request, caller.clone(), cx);
            Ok(())
        });
    }

    /// Like [`Topics::command`], for a request that may cancel jobs. Its handler decides whether a failing disk refuses
    /// it.
    pub fn cancellation<R: Rpc>(&mut self, access: Access, handler: Handler<R, R::Reply>) {
        self.defer(access, move |manager, request, caller, cx| {
            let caller = caller.clone();
            commit::after_write_retry(manager, cx, move |manager, cx| {
                match handler(manager, request, &caller, cx) {
                    Ok(reply) => {
                        manager.commits.reply_after_commit(&caller, reply);
                        manager.commits.retry_now(cx);
                    }
                    Err(error) => cx.reject(&caller, error),
                }
            });
            Ok(())
        });
    }

    /// Like [`Topics::command`], for a request that frees disk space, and so is accepted when the disk is full.
    pub fn removal<R: Rpc>(&mut self, access: Access, handler: Handler<R, R::Reply>) {
        self.defer(access, move |manager, request, caller, cx| {
            let reply = handler(manager, request, caller, cx)?;
            manager.commits.reply_after_commit(caller, reply);
            manager.commits.retry_now(cx);
            Ok(())
        });
    }
}

/// Takes a request as [`Topics::command`] does, for a topic that has to wait for something else first.
pub(super) fn run_command<R: Rpc>(
    manager: &mut JobManager,
    handler: Handler<R, R::Reply>,
    request: R,
    caller: Caller<R>,
    cx: &mut Cx,
) {
    commit::after_write_retry(manager, cx, move |manager, cx| {
        match manager
            .commits
            .check_writable()
            .and_then(|()| handler(manager, request, &caller, cx))
        {
            Ok(reply) => manager.commits.reply_after_commit(&caller, reply),
            Err(error) => cx.reject(&caller, error),
        }
    });
}
