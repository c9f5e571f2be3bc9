// SPDX-License-Identifier: MPL-2.0
//! The helper process: starting it when it is first needed, handing it orders, and cleaning up after its death.

use std::mem;

use ferroflux_job::WaitStatus;
use ferroflux_service::{Caller, PhaseStatus};
use ferroflux_wire::proto::broker::{self, HelperSignal, HelperStart};
use ferroflux_wire::proto::rexec::{FollowOrders, HELPER_COMMAND, HelperOrder};
use ferroflux_wire::{Errno, Error, Roles, Sender};

use super::{Cx, Rexec};

#[derive(Default)]
pub(super) enum HelperLink {
    #[default]
    Absent,
    /// It has yet to connect, and these orders wait for it.
    Starting(Vec<HelperOrder>),
    Following(Caller<FollowOrders>),
    /// The module is stopping, and waits for it to end its processes and exit.
    Dismissed,
}

impl HelperLink {
    pub fn order(&mut self, order: HelperOrder, cx: &mut Cx) {
        match self {
            HelperLink::Absent => {
                *self = HelperLink::Starting(vec![order]);
                let request = HelperStart {
                    program: None,
                    arguments: vec![HELPER_COMMAND.into()],
                };
                cx.stream(request, Rexec::watch_helper);
            }
            HelperLink::Starting(orders) => orders.push(order),
            HelperLink::Following(caller) => cx.reply(caller, order),
            HelperLink::Dismissed => {}
        }
    }

    pub fn is(&self, sender: &Sender) -> bool {
        matches!(self, HelperLink::Following(caller) if caller.sender() == sender)
    }

    /// A helper that is still starting exits when it finds the service gone.
    pub fn dismiss(&mut self, cx: &mut Cx) -> PhaseStatus {
        match mem::replace(self, HelperLink::Dismissed) {
            HelperLink::Following(caller) => {
                cx.end(&caller);
                PhaseStatus::Later
            }
            HelperLink::Absent | HelperLink::Starting(_) | HelperLink::Dismissed => PhaseStatus::Done,
        }
    }
}

impl Rexec {
    pub(super) fn follow(&mut self, _: FollowOrders, caller: &Caller<FollowOrders>, cx: &mut Cx) -> Result<(), Error> {
        match &mut self.helper {
            HelperLink::Starting(orders) if caller.cred().roles.contains(Roles::LOCAL) => {
                for order in orders.drain(..) {
                    cx.reply(caller, order);
                }
                self.helper = HelperLink::Following(caller.clone());
                Ok(())
            }
            _ => Err(Error::new(
                Errno::EBUSY,
                "no helper is expected: only the broker starts this command",
            )),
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
            HelperLink::Dismissed => return cx.done(),
            HelperLink::Following(caller) => cx.end(&caller),
            HelperLink::Absent | HelperLink::Starting(_) => {}
        }
        let lost = self.processes.values().filter(|process| !process.is_over());
        for (serial, target) in lost
            .map(|process| (process.serial(), process.target()))
            .collect::<Vec<_>>()
        {
            if let Some((pid, group)) = target {
                let request = HelperSignal {
                    pid,
                    group,
                    signum: libc::SIGKILL,
                };
                cx.call(request, |_, _, _| {});
            }
            self.fail(serial, error.clone(), cx);
        }
    }
}
