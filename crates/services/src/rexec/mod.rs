// SPDX-License-Identifier: MPL-2.0
//! The subprocess server of RFC 42, on every rank: it runs the owner's commands outside any job, for `flux exec`.
//!
//! The processes are children of a helper, `flux rexec-host`, which is started for the first of them. This service
//! keeps the protocol's state. Input is bounded by the caller's credit and output by the helper's, so a slow reader
//! slows the process and fills no memory.

mod helper;
mod process;
mod request;

use std::collections::BTreeMap;

use ferroflux_format::Rank;
use ferroflux_service::{
    Access, CallKey, Caller, Config, Context, Hosted, Methods, ModuleSpec, PhaseStatus, Ranks, Service,
};
use ferroflux_wire::proto::rexec::{
    HelperAction, HelperOrder, HelperReport, List, ProcessList, RexecAttach, RexecKill, RexecStart, RexecWait, Serial,
    Which, Write,
};
use ferroflux_wire::{Empty, Errno, Error, Json, Roles, Rpc, Sender};
use helper::HelperLink;
use process::ManagedProcess;

type Cx = Context<Rexec>;

/// The module.
pub const MODULE: ModuleSpec = ModuleSpec {
    ranks: Ranks::All,
    ..ModuleSpec::new("rexec", |setup| {
        Ok(Hosted::boxed(Rexec::new(setup.rank, &setup.config)))
    })
};

const LAST_SIGNAL: i32 = 64;

struct Rexec {
    rank: Rank,
    /// In a multi-user instance, a compute node that was broken into must not be able to run commands on rank 0.
    local_only: bool,
    helper: HelperLink,
    last: Serial,
    processes: BTreeMap<Serial, ManagedProcess>,
    /// The processes that live as long as the request that started them.
    foreground: BTreeMap<CallKey, Serial>,
}

impl Service for Rexec {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Owner, Rexec::exec);
        methods.defer(Access::Owner, Rexec::attach);
        methods.defer(Access::Owner, Rexec::write);
        methods.answer(Access::Owner, Rexec::kill);
        methods.defer(Access::Owner, Rexec::wait);
        methods.answer(Access::Owner, Rexec::list);
        methods.defer(Access::Owner, Rexec::follow);
        methods.defer(Access::Owner, Rexec::report);
    }

    fn stop(&mut self, cx: &mut Cx) -> PhaseStatus {
        self.helper.dismiss(cx)
    }

    fn disconnect(&mut self, sender: &Sender, cx: &mut Cx) {
        let ended: Vec<_> = self
            .foreground
            .iter()
            .filter(|(key, _)| key.sender == *sender)
            .map(|(_, s)| *s)
            .collect();
        for serial in ended {
            self.remove(serial);
            self.helper.order(HelperOrder(serial, HelperAction::Abandon), cx);
        }
        for process in self.processes.values_mut() {
            process.forget(sender);
        }
    }

    fn reconfigure(&mut self, config: &Config, _: &mut Cx) {
        self.local_only = is_local_only(self.rank, config);
    }

    fn stats(&self) -> Json {
        serde_json::json!({ "processes": self.processes.len(), "started": self.last.0 })
    }
}

fn is_local_only(rank: Rank, config: &Config) -> bool {
    rank == Rank(0) && config.get("access.allow-guest-user") == Some(&Json::Bool(true))
}

impl Rexec {
    fn new(rank: Rank, config: &Config) -> Rexec {
        Rexec {
            rank,
            local_only: is_local_only(rank, config),
            helper: HelperLink::Absent,
            last: Serial::default(),
            processes: BTreeMap::new(),
            foreground: BTreeMap::new(),
        }
    }

    fn exec(&mut self, request: RexecStart, caller: &Caller<RexecStart>, cx: &mut Cx) -> Result<(), Error> {
        self.admit(caller)?;
        let plan = request::check(request, caller.is_streaming())?;
        if let Some(label) = &plan.command.label
            && self.processes.values().any(|process| process.label() == Some(label))
        {
            return Err(Error::new(
                Errno::EEXIST,
                format_args!("another process has the label {label:?}"),
            ));
        }
        if caller.is_streaming() && self.foreground.contains_key(caller.key()) {
            return Err(Error::protocol("the matchtag is that of a process that still runs"));
        }
        self.last.0 += 1;
        self.helper
            .order(HelperOrder(self.last, HelperAction::Spawn(plan.spawn())), cx);
        if caller.is_streaming() {
            self.foreground.insert(caller.key().clone(), self.last);
        }
        self.processes.insert(
            self.last,
            ManagedProcess::new(self.last, self.rank, plan, caller.clone(), cx),
        );
        Ok(())
    }

    fn attach(&mut self, request: RexecAttach, caller: &Caller<RexecAttach>, cx: &mut Cx) -> Result<(), Error> {
        self.admit(caller)?;
        let process = self.find(&request.which, Errno::ENOENT)?;
        process.attach(caller.clone(), request.flags, cx)?;
        let serial = process.serial();
        self.settle(serial, cx);
        Ok(())
    }

    /// There is no response to carry an error, so one ends the process: its input would have a hole.
    fn write(&mut self, request: Write, caller: &Caller<Write>, cx: &mut Cx) -> Result<(), Error> {
        let Some(&serial) = self.foreground.get(&caller.key_of(request.matchtag)) else {
            return Ok(());
        };
        match self.processes.get_mut(&serial).map(|process| process.write(request.io)) {
            Some(Ok(actions)) => {
                for action in actions {
                    self.helper.order(HelperOrder(serial, action), cx);
                }
            }
            Some(Err(error)) => {
                self.helper.order(HelperOrder(serial, HelperAction::Abandon), cx);
                self.fail(serial, error, cx);
            }
            None => {}
        }
        Ok(())
    }

    fn kill(
        &mut self,
        RexecKill { which, signum }: RexecKill,
        caller: &Caller<RexecKill>,
        cx: &mut Cx,
    ) -> Result<Empty, Error> {
        self.admit(caller)?;
        if !(0..=LAST_SIGNAL).contains(&signum) {
            return Err(Error::invalid(format_args!("there is no signal {signum}")));
        }
        let process = self.find(&which, Errno::ESRCH)?;
        if process.is_over() {
            return Err(Error::new(Errno::ESRCH, "the process has ended"));
        }
        let order = HelperOrder(process.serial(), HelperAction::Signal(signum));
        self.helper.order(order, cx);
        Ok(Empty)
    }

    fn wait(&mut self, RexecWait(which): RexecWait, caller: &Caller<RexecWait>, cx: &mut Cx) -> Result<(), Error> {
        self.admit(caller)?;
        let process = self.find(&which, Errno::ESRCH)?;
        process.wait(caller.clone())?;
        let serial = process.serial();
        self.settle(serial, cx);
        Ok(())
    }

    fn list(&mut self, _: List, caller: &Caller<List>, _: &mut Cx) -> Result<ProcessList, Error> {
        self.admit(caller)?;
        Ok(ProcessList {
            rank: self.rank,
            procs: self.processes.values().filter_map(ManagedProcess::listed).collect(),
        })
    }

    fn report(
        &mut self,
        HelperReport(serial, news): HelperReport,
        caller: &Caller<HelperReport>,
        cx: &mut Cx,
    ) -> Result<(), Error> {
        if let Some(process) = self
            .processes
            .get_mut(&serial)
            .filter(|_| self.helper.is(caller.sender()))
        {
            match process.on_report(news, cx) {
                Ok(()) => self.settle(serial, cx),
                Err(error) => self.fail(serial, error, cx),
            }
        }
        Ok(())
    }

    fn admit<R: Rpc>(&self, caller: &Caller<R>) -> Result<(), Error> {
        if self.local_only && !caller.cred().roles.contains(Roles::LOCAL) {
            return Err(Error::denied(
                "in a multi-user instance, rank 0 runs commands only for its own clients",
            ));
        }
        Ok(())
    }

    fn find(&mut self, which: &Which, errno: Errno) -> Result<&mut ManagedProcess, Error> {
        // The newest first: one that is over may have had the same id.
        self.processes
            .values_mut()
            .rev()
            .find(|process| process.is(which))
            .ok_or_else(|| match &which.label {
                Some(label) => Error::new(errno, format_args!("no process has the label {label:?}")),
                None => Error::new(errno, format_args!("the broker has started no process {}", which.pid)),
            })
    }

    /// Tells those who wait for a process that it is over, if it is.
    fn settle(&mut self, serial: Serial, cx: &mut Cx) {
        let Some(process) = self.processes.get_mut(&serial).filter(|process| process.is_over()) else {
            return;
        };
        if let Some(key) = process.foreground_key() {
            self.foreground.remove(key);
        }
        if process.conclude(cx) {
            self.remove(serial);
        }
    }

    fn fail(&mut self, serial: Serial, error: Error, cx: &mut Cx) {
        if let Some(process) = self.remove(serial) {
            process.fail(&error, cx);
        }
    }

    fn remove(&mut self, serial: Serial) -> Option<ManagedProcess> {
        let process = self.processes.remove(&serial)?;
        if let Some(key) = process.foreground_key() {
            self.foreground.remove(key);
        }
        Some(process)
    }
}
