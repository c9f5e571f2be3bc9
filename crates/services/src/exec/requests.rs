// SPDX-License-Identifier: MPL-2.0
//! Requests about a running job, from the job manager and from the job's user.

use ferroflux_format::{Idset, JobId};
use ferroflux_job::WaitStatus;
use ferroflux_service::{Access, Caller, Context, Methods, Service};
use ferroflux_wire::proto::broker::GroupGet;
use ferroflux_wire::proto::exec::{
    CriticalRanks, ExecExpiration, ExecKill, GetUsage, ListTasks, Reshape, ResizeTerminal, RunTasks, ShellStdin, Stdin,
    StdinOnce, TasksInput, job_of_shell_topic,
};
use ferroflux_wire::proto::kvs::ReadMany;
use ferroflux_wire::proto::module::StatsGet;
use ferroflux_wire::proto::shell::{Action, Loss, StepId};
use ferroflux_wire::{Empty, Errno, Error, Rpc};

use super::context::JobContext;
use super::job::{ExecJob, ExecStage};
use super::news::Query;
use super::stdio::InputWriter;
use super::{Exec, durable, not_running};
use crate::common::{check_job_access, unless_zero};

/// The signals whose default action is not to end a process.
const NON_FATAL_SIGNALS: [i32; 9] = [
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

pub(super) fn methods(methods: &mut Methods<Exec>) {
    methods.answer(
        Access::Owner,
        |exec: &mut Exec, ExecExpiration { id, expiration }, caller, cx| {
            let expiration = unless_zero(expiration);
            exec.for_caller(id, caller, cx, |job, _| {
                job.set_expiration(expiration);
                Ok(Empty)
            })
        },
    );
    methods.answer(
        Access::Anyone,
        |exec: &mut Exec, ExecKill { id, signum }, caller, cx| {
            exec.for_caller(id, caller, cx, |job, ctx| job.on_signal(signum, ctx))
        },
    );
    methods.defer(Access::Owner, Exec::reshape);
    // The statistics name the jobs of every user.
    methods.answer(Access::Owner, |exec: &mut Exec, StatsGet, _, _| Ok(exec.stats()));
    methods.defer(
        Access::Anyone,
        |exec: &mut Exec, CriticalRanks { id, ranks }, caller, cx| {
            exec.once_reattached(id, caller, cx, move |job, caller, ctx| {
                job.set_critical(&ranks)?;
                ctx.cx.reply(caller, Empty);
                Ok(())
            })
        },
    );
    methods.defer(Access::Anyone, |exec: &mut Exec, input: Stdin, caller, cx| {
        exec.once_reattached(input.id, caller, cx, |job, caller, ctx| {
            job.on_input(input, InputWriter::Plain(caller.clone()), ctx)
        })
    });
    methods.defer(
        Access::Anyone,
        |exec: &mut Exec, StdinOnce { writer, number, input }, caller, cx| {
            exec.once_reattached(input.id, caller, cx, move |job, caller, ctx| {
                job.on_input(input, InputWriter::Numbered(caller.clone(), writer, number), ctx)
            })
        },
    );
    methods.defer(Access::Anyone, Exec::classic_input);
    methods.answer(
        Access::Anyone,
        |exec: &mut Exec, ResizeTerminal { id, rows, cols }, caller, cx| {
            exec.for_caller(id, caller, cx, |job, ctx| {
                ctx.outbox
                    .send(job.step(), job.tasks.active.clone(), Action::Resize(rows, cols));
                Ok(Empty)
            })
        },
    );
    methods.defer(Access::Anyone, |exec: &mut Exec, ListTasks { id }, caller, cx| {
        exec.once_reattached(id, caller, cx, |job, caller, ctx| {
            job.require_tasks()?;
            job.ask(
                job.tasks.active.clone(),
                Action::ListTasks,
                Query::Tasks(caller.clone()),
                ctx,
            );
            Ok(())
        })
    });
    methods.defer(Access::Anyone, |exec: &mut Exec, GetUsage { id }, caller, cx| {
        exec.once_reattached(id, caller, cx, |job, caller, ctx| {
            job.require_tasks()?;
            let away = job.resume.away();
            let targets = job
                .steps()
                .map(|(step, ranks)| (step, ranks.difference(&away)))
                .collect();
            let query = Query::Usage(caller.clone(), job.durable.state.added_usage);
            job.queries.ask(targets, Action::ListTasks, query, ctx.outbox);
            Ok(())
        })
    });
    methods.defer(Access::Anyone, |exec: &mut Exec, request: RunTasks, caller, cx| {
        let id = request.id;
        exec.for_caller(id, caller, cx, |job, ctx| {
            job.require_tasks()?;
            job.add_step(request, caller, ctx)
        })?;
        exec.with_added_steps.insert(id);
        Ok(())
    });
    methods.defer(
        Access::Anyone,
        |exec: &mut Exec, TasksInput { id, step, data }, caller, cx| {
            exec.for_caller(id, caller, cx, |job, ctx| {
                job.added.write_input(
                    StepId {
                        attempt: job.id,
                        number: step,
                    },
                    data,
                    caller,
                    ctx.outbox,
                )
            })
        },
    );
}

impl Exec {
    /// Acts on a job that the caller may act on.
    fn for_caller<R: Rpc, T>(
        &mut self,
        id: JobId,
        caller: &Caller<R>,
        cx: &mut Context<Self>,
        action: impl FnOnce(&mut ExecJob, &mut JobContext) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let checked = |job: &mut ExecJob, ctx: &mut JobContext| {
            check_job_access(caller.cred(), id, job.userid, not_running)?;
            action(job, ctx)
        };
        self.with_job(id, cx, checked).unwrap_or_else(|| Err(not_running(id)))
    }

    /// Like [`Exec::for_caller`], but waits for a job that the job manager is about to reattach.
    fn once_reattached<R: Rpc>(
        &mut self,
        id: JobId,
        caller: &Caller<R>,
        cx: &mut Context<Self>,
        action: impl FnOnce(&mut ExecJob, &Caller<R>, &mut JobContext) -> Result<(), Error> + 'static,
    ) -> Result<(), Error> {
        let is_known = move |exec: &Exec| {
            exec.jobs
                .get(&id)
                .is_some_and(|job| !matches!(job.stage, ExecStage::Reading))
        };
        if !self.nodes.is_resumable || is_known(self) {
            return self.for_caller(id, caller, cx, |job, ctx| action(job, caller, ctx));
        }
        self.held.entry(id).or_default().hold(caller, move |exec, caller, cx| {
            exec.for_caller(id, caller, cx, |job, ctx| action(job, caller, ctx))
        });
        cx.call(
            ReadMany {
                keys: vec![durable::key(id)],
            },
            move |exec, found, cx| {
                if !found.is_ok_and(|found| found.values.iter().all(Result::is_ok)) || is_known(exec) {
                    exec.release_held(id, cx);
                }
            },
        );
        Ok(())
    }

    pub(super) fn release_held(&mut self, id: JobId, cx: &mut Context<Self>) {
        if let Some(gate) = self.held.remove(&id) {
            gate.release(self, cx);
        }
    }

    fn classic_input(
        &mut self,
        ShellStdin(mut io): ShellStdin,
        caller: &Caller<ShellStdin>,
        cx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let id = job_of_shell_topic(caller.topic()).ok_or(Errno::ENOSYS)?;
        let ranks = (io.rank != "all")
            .then(|| io.rank.parse())
            .transpose()
            .map_err(Error::protocol)?;
        let input = Stdin {
            id,
            ranks,
            data: io.take_bytes()?.into(),
            eof: io.eof,
        };
        let writer = InputWriter::Classic(caller.clone());
        let taken = self.for_caller(id, caller, cx, |job, ctx| job.on_input(input, writer, ctx));
        // flux-core's commands expect `ENOSYS` from a shell that has ended, since its service is then gone.
        taken.map_err(|error| {
            if error.errno == Errno::ENOENT {
                Error {
                    errno: Errno::ENOSYS,
                    ..error
                }
            } else {
                error
            }
        })
    }

    fn reshape(&mut self, request: Reshape, caller: &Caller<Reshape>, cx: &mut Context<Self>) -> Result<(), Error> {
        self.for_caller(request.id, caller, cx, |job, ctx| {
            match job.stage {
                ExecStage::Running => job.reshape(request.resources, caller, ctx)?,
                ExecStage::Mock(..) => {
                    job.resources = request.resources;
                    ctx.cx.reply(caller, Empty);
                }
                _ => return Err(not_running(job.id.job)),
            }
            Ok(())
        })?;
        self.watch_grown_jobs(cx);
        Ok(())
    }

    /// Watches for the loss of nodes that jobs have grown by. The relays report only the loss of nodes that run tasks.
    pub(super) fn watch_grown_jobs(&mut self, cx: &mut Context<Self>) {
        let grown_by = |job: &ExecJob| match job.stage {
            ExecStage::Running => job.tasks.grown.clone(),
            _ => Idset::new(),
        };
        if self.nodes.is_resumable || self.watches_brokers || self.jobs.values().all(|job| grown_by(job).is_empty()) {
            return;
        }
        self.watches_brokers = true;
        cx.stream(
            GroupGet {
                name: GroupGet::ONLINE.into(),
            },
            move |exec, online, cx| {
                let Ok(online) = online else {
                    exec.watches_brokers = false;
                    return;
                };
                let gone = exec
                    .jobs
                    .values()
                    .map(|job| (job.id.job, grown_by(job).difference(&online.members)));
                for (id, ranks) in gone.filter(|(_, ranks)| !ranks.is_empty()).collect::<Vec<_>>() {
                    exec.with_job(id, cx, |job, ctx| job.on_loss(&ranks, &Loss::Node, ctx));
                }
            },
        );
    }
}

impl ExecJob {
    fn require_tasks(&self) -> Result<(), Error> {
        match self.stage {
            ExecStage::Running => Ok(()),
            ExecStage::Mock(..) => Err(Error::not_found(format_args!(
                "job {} is a mock, and has no tasks",
                self.id.job
            ))),
            _ => Err(not_running(self.id.job)),
        }
    }

    fn on_input(&mut self, piece: Stdin, writer: InputWriter, ctx: &mut JobContext) -> Result<(), Error> {
        self.require_tasks()?;
        self.write_input(piece, writer, ctx);
        Ok(())
    }

    fn on_signal(&mut self, signum: i32, ctx: &mut JobContext) -> Result<Empty, Error> {
        if !(0..=libc::SIGRTMAX()).contains(&signum) {
            return Err(Error::invalid(format_args!("there is no signal {signum}")));
        }
        match self.stage {
            ExecStage::Mock(..) if NON_FATAL_SIGNALS.contains(&signum) => {}
            ExecStage::Mock(..) => self.stage = ExecStage::Mock(ctx.now(), WaitStatus(signum)),
            ExecStage::Reading | ExecStage::Waiting(_) | ExecStage::Opening(_) => self.early_signals.push(signum),
            _ => self.signal(signum, ctx),
        }
        Ok(Empty)
    }

    fn set_critical(&mut self, positions: &Idset) -> Result<(), Error> {
        let ranks = if self.tasks.ranks.is_empty() {
            self.resources.ranks()
        } else {
            &self.tasks.ranks
        };
        if positions.last().is_some_and(|last| last as usize >= ranks.len()) {
            return Err(Error::invalid(format_args!(
                "the job has {} nodes, so {positions} is not among them",
                ranks.len()
            )));
        }
        let critical = (0..)
            .zip(ranks.iter())
            .filter(|(position, _)| positions.contains(*position));
        self.durable.state.critical = Some(critical.map(|(_, rank)| rank).collect());
        self.durable.mark_changed();
        Ok(())
    }
}
