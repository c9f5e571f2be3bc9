// SPDX-License-Identifier: MPL-2.0
//! The helper process: starting it when it is first needed, handing it orders, and cleaning up after its death.

use std::mem;

use ferroflux_job::WaitStatus;
use ferroflux_service::{Caller, Step};
use ferroflux_wire::proto::broker::{self, HelperSignal, HelperStart};
use ferroflux_wire::proto::rexec::{FollowOrders, HELPER_COMMAND, Order};
use ferroflux_wire::{Errno, Error, Roles, Sender};

use super::{Cx, Rexec};

#[derive(Default)]
pub(super) enum Helper {
    #[default]
    Absent,
    /// It has yet to connect, and these orders wait for it.
    Starting(Vec<Order>),
    Following(Caller<FollowOrders>),
    /// The module is stopping, and waits for it to end its processes and exit.
    Dismissed,
}

impl Helper {
    pub fn order(&mut self, order: Order, cx: &mut Cx) {
        match self {
            Helper::Absent => {
                *self = Helper::Starting(vec![order]);
                cx.stream(HelperStart { program: None, arguments: vec![HELPER_COMMAND.into()] }, Rexec::watch_helper);
            }
            Helper::Starting(orders) => orders.push(order),
            Helper::Following(caller) => cx.reply(caller, order),
            Helper::Dismissed => {}
        }
    }

    pub fn is(&self, sender: &Sender) -> bool {
        matches!(self, Helper::Following(caller) if caller.sender() == sender)
    }

    /// A helper that is still starting exits when it finds the service gone.
    pub fn dismiss(&mut self, cx: &mut Cx) -> Step {
        match mem::replace(self, Helper::Dismissed) {
            Helper::Following(caller) => {
                cx.end(&caller);
                Step::Later
            }
            Helper::Absent | Helper::Starting(_) | Helper::Dismissed => Step::Done,
        }
    }
}

impl Rexec {
    pub(super) fn follow(&mut self, _: FollowOrders, caller: &Caller<FollowOrders>, cx: &mut Cx) -> Result<(), Error> {
        match &mut self.helper {
            Helper::Starting(orders) if caller.cred().roles.contains(Roles::LOCAL) => {
                for order in orders.drain(..) {
                    cx.reply(caller, order);
                }
                self.helper = Helper::Following(caller.clone());
                Ok(())
            }
            _ => Err(Error::new(Errno::EBUSY, "no helper is expected: only the broker starts this command")),
        }
    }

    fn watch_helper(&mut self, news: Result<broker::Helper, Error>, cx: &mut Cx) {
        match news {
            Ok(broker::Helper::Started { .. }) => {}
            Ok(broker::Helper::Exited { status }) => {
                let code = WaitStatus(status).exit_code();
                let cause = format_args!("`flux {HELPER_COMMAND}`, the parent of the process, ended with code {code}");
                self.lose_helper(&Error::new(Errno::EIO, cause), cx);
            }
            Err(error) if error.is_end() => {}
            Err(error) => self.lose_helper(&Error::new(Errno::EIO, error.context("cannot start the helper")), cx),
        }
    }

    /// Nothing can follow the processes of a dead helper, so they are killed. The next request starts a new one.
    fn lose_helper(&mut self, error: &Error, cx: &mut Cx) {
        match mem::take(&mut self.helper) {
            Helper::Dismissed => return cx.done(),
            Helper::Following(caller) => cx.end(&caller),
            Helper::Absent | Helper::Starting(_) => {}
        }
        let lost = self.processes.values().filter(|process| !process.is_over());
        for (serial, target) in lost.map(|process| (process.serial(), process.target())).collect::<Vec<_>>() {
            if let Some((pid, group)) = target {
                cx.call(HelperSignal { pid, group, signum: libc::SIGKILL }, |_, _, _| {});
            }
            self.fail(serial, error.clone(), cx);
        }
    }
}
