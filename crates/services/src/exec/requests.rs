// SPDX-License-Identifier: MPL-2.0
//! Requests about a running job, from the job manager and from the job's user.

use ferroflux_format::{Idset, JobId};
use ferroflux_job::WaitStatus;
use ferroflux_service::{Access, Caller, Context, Methods, Service};
use ferroflux_wire::proto::broker::GroupGet;
use ferroflux_wire::proto::exec::{
    CriticalRanks, Expiration, Kill, ListTasks, Reshape, Resize, RunTasks, ShellStdin, Stdin, StdinOnce, TasksInput,
    job_of_shell_topic,
};
use ferroflux_wire::proto::kvs::ReadMany;
use ferroflux_wire::proto::module::StatsGet;
use ferroflux_wire::proto::shell::{Action, Loss};
use ferroflux_wire::{Empty, Errno, Error, Rpc};

use super::job::{Job, Stage, Turn};
use super::queries::Query;
use super::stdio::Writer;
use super::{Exec, not_running, saved};
use crate::common::{check_job_access, unless_zero};

/// The signals whose default action is not to end a process.
const HARMLESS: [i32; 9] = [
    0,
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGSTOP,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGURG,
    libc::SIGWINCH,
];

pub(super) fn declare(methods: &mut Methods<Exec>) {
    methods.answer(Access::Owner, |exec: &mut Exec, Expiration { id, expiration }, caller, cx| {
        let expiration = unless_zero(expiration);
        exec.for_caller(id, caller, cx, |job, _| {
            job.set_expiration(expiration);
            Ok(Empty)
        })
    });
    methods.answer(Access::Anyone, |exec: &mut Exec, Kill { id, signum }, caller, cx| {
        exec.for_caller(id, caller, cx, |job, turn| job.take_signal(signum, turn))
    });
    methods.defer(Access::Owner, Exec::reshape);
    // They name the jobs of every user.
    methods.answer(Access::Owner, |exec: &mut Exec, StatsGet, _, _| Ok(exec.stats()));
    methods.defer(Access::Anyone, |exec: &mut Exec, CriticalRanks { id, ranks }, caller, cx| {
        exec.once_reattached(id, caller, cx, move |job, caller, turn| {
            job.set_critical(&ranks).map(|reply| turn.cx.reply(caller, reply))
        })
    });
    methods.defer(Access::Anyone, |exec: &mut Exec, input: Stdin, caller, cx| {
        exec.once_reattached(input.id, caller, cx, |job, caller, turn| {
            job.require_tasks().map(|()| job.input(input, Writer::Ours(caller.clone()), turn))
        })
    });
    methods.defer(Access::Anyone, |exec: &mut Exec, StdinOnce { writer, number, input }, caller, cx| {
        exec.once_reattached(input.id, caller, cx, move |job, caller, turn| {
            job.require_tasks().map(|()| job.input(input, Writer::Numbered(caller.clone(), writer, number), turn))
        })
    });
    methods.defer(Access::Anyone, Exec::classic_input);
    methods.answer(Access::Anyone, |exec: &mut Exec, Resize { id, rows, cols }, caller, cx| {
        exec.for_caller(id, caller, cx, |job, turn| {
            turn.order(job.step(), job.run.active.clone(), Action::Resize(rows, cols));
            Ok(Empty)
        })
    });
    methods.defer(Access::Anyone, |exec: &mut Exec, ListTasks { id }, caller, cx| {
        exec.once_reattached(id, caller, cx, |job, caller, turn| {
            let query = Query::Tasks(caller.clone());
            job.require_tasks().map(|()| job.ask(job.run.active.clone(), Action::ListTasks, query, turn))
        })
    });
    methods.defer(Access::Anyone, |exec: &mut Exec, request: RunTasks, caller, cx| {
        let id = request.id;
        exec.for_caller(id, caller, cx, |job, turn| {
            job.require_tasks().and_then(|()| job.add_step(request, caller, turn))
        })?;
        exec.with_added_steps.insert(id);
        Ok(())
    });
    methods.defer(Access::Anyone, |exec: &mut Exec, input: TasksInput, caller, cx| {
        exec.for_caller(input.id, caller, cx, |job, turn| job.feed_added(input, caller, turn))
    });
}

impl Exec {
    /// Acts on a job that the caller may act on.
    fn for_caller<R: Rpc, T>(
        &mut self,
        id: JobId,
        caller: &Caller<R>,
        cx: &mut Context<Self>,
        action: impl FnOnce(&mut Job, &mut Turn) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let checked = |job: &mut Job, turn: &mut Turn| {
            check_job_access(caller.cred(), id, job.userid, not_running)?;
            action(job, turn)
        };
        self.with_job(id, cx, checked).unwrap_or_else(|| Err(not_running(id)))
    }

    /// Like [`Exec::for_caller`], but waits for a job that the job manager is about to reattach.
    fn once_reattached<R: Rpc>(
        &mut self,
        id: JobId,
        caller: &Caller<R>,
        cx: &mut Context<Self>,
        action: impl FnOnce(&mut Job, &Caller<R>, &mut Turn) -> Result<(), Error> + 'static,
    ) -> Result<(), Error> {
        let is_known = move |exec: &Exec| exec.jobs.get(&id).is_some_and(|job| !matches!(job.stage, Stage::Reading));
        if !self.nodes.is_resumable || is_known(self) {
            return self.for_caller(id, caller, cx, |job, turn| action(job, caller, turn));
        }
        let caller = caller.clone();
        self.held.entry(id).or_default().push(Box::new(move |exec, cx| {
            let result = exec.for_caller(id, &caller, cx, |job, turn| action(job, &caller, turn));
            result.unwrap_or_else(|error| cx.reject(&caller, error));
        }));
        cx.call(ReadMany { keys: vec![saved::key(id)] }, move |exec, found, cx| {
            if !found.is_ok_and(|found| found.values.iter().all(Result::is_ok)) || is_known(exec) {
                exec.held.remove(&id).into_iter().flatten().for_each(|request| request(exec, cx));
            }
        });
        Ok(())
    }

    fn classic_input(
        &mut self,
        ShellStdin(mut io): ShellStdin,
        caller: &Caller<ShellStdin>,
        cx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let id = job_of_shell_topic(caller.topic()).ok_or(Errno::ENOSYS)?;
        let ranks = (io.rank != "all").then(|| io.rank.parse()).transpose().map_err(Error::protocol)?;
        let input = Stdin { id, ranks, data: io.take_bytes()?.into(), eof: io.eof };
        let writer = Writer::Classic(caller.clone());
        let taken =
            self.for_caller(id, caller, cx, |job, turn| job.require_tasks().map(|()| job.input(input, writer, turn)));
        // To flux-core's commands, a shell that has ended is a service that has gone.
        taken
            .map_err(|error| if error.errno == Errno::ENOENT { Error { errno: Errno::ENOSYS, ..error } } else { error })
    }

    fn reshape(&mut self, request: Reshape, caller: &Caller<Reshape>, cx: &mut Context<Self>) -> Result<(), Error> {
        self.for_caller(request.id, caller, cx, |job, turn| {
            match job.stage {
                Stage::Running => {
                    job.check_survives(&request.resources)?;
                    job.reshape(request.resources, caller, turn);
                }
                Stage::Pretending(..) => {
                    job.resources = request.resources;
                    turn.cx.reply(caller, Empty);
                }
                _ => return Err(not_running(job.id)),
            }
            Ok(())
        })?;
        self.watch_grown_jobs(cx);
        Ok(())
    }

    /// The relays report the loss of nodes that run tasks. That of a node which a job has grown by is found here.
    pub(super) fn watch_grown_jobs(&mut self, cx: &mut Context<Self>) {
        let grown_by = |job: &Job| match job.stage {
            Stage::Running => job.run.grown.clone(),
            _ => Idset::new(),
        };
        if self.nodes.is_resumable || self.watches_brokers || self.jobs.values().all(|job| grown_by(job).is_empty()) {
            return;
        }
        self.watches_brokers = true;
        cx.stream(GroupGet { name: GroupGet::ONLINE.into() }, move |exec, online, cx| {
            let Ok(online) = online else { return exec.watches_brokers = false };
            let gone = exec.jobs.values().map(|job| (job.id, grown_by(job).difference(&online.members)));
            for (id, ranks) in gone.filter(|(_, ranks)| !ranks.is_empty()).collect::<Vec<_>>() {
                exec.with_job(id, cx, |job, turn| job.lose(&ranks, &Loss::Node, turn));
            }
        });
    }
}

impl Job {
    fn require_tasks(&self) -> Result<(), Error> {
        match self.stage {
            Stage::Running => Ok(()),
            Stage::Pretending(..) => Err(Error::not_found(format_args!("job {} is a mock, and has no tasks", self.id))),
            _ => Err(not_running(self.id)),
        }
    }

    fn take_signal(&mut self, signum: i32, turn: &mut Turn) -> Result<Empty, Error> {
        if !(0..=libc::SIGRTMAX()).contains(&signum) {
            return Err(Error::invalid(format_args!("there is no signal {signum}")));
        }
        match self.stage {
            Stage::Pretending(..) if HARMLESS.contains(&signum) => {}
            Stage::Pretending(..) => self.stage = Stage::Pretending(turn.now(), WaitStatus(signum)),
            Stage::Reading | Stage::Waiting(_) | Stage::Opening(_) => self.early_signals.push(signum),
            _ => self.signal(signum, turn),
        }
        Ok(Empty)
    }

    fn set_critical(&mut self, positions: &Idset) -> Result<Empty, Error> {
        let ranks = if self.run.ranks.is_empty() { self.resources.ranks() } else { &self.run.ranks };
        if positions.last().is_some_and(|last| last as usize >= ranks.len()) {
            return Err(Error::invalid(format_args!(
                "the job has {} nodes, so {positions} is not among them",
                ranks.len()
            )));
        }
        let critical = (0..).zip(ranks.iter()).filter(|(position, _)| positions.contains(*position));
        self.run.critical = Some(critical.map(|(_, rank)| rank).collect());
        self.unsaved.note();
        Ok(Empty)
    }
}
