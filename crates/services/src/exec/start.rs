// SPDX-License-Identifier: MPL-2.0
//! From a start request to the launch.
//!
//! No attempt starts twice, whatever is restarted in between. That rests on two rules. An attempt is launched only
//! after its execution eventlog is durable. And an attempt that has such an eventlog is never launched afresh: it is
//! resumed, or else it is lost. The job manager moves the eventlog away before it starts the job's next attempt.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::{Idset, Timestamp, duration, json};
use ferroflux_job::{Exception, RequeueCause, WaitStatus};
use ferroflux_jobspec::Object;
use ferroflux_jobspec::shell_options::{ExecOptions, MockOptions, MockPhase};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Caller, Context};
use ferroflux_wire::proto::exec::{ExecProgress, Raised, Start, StartResponse, TaskList};
use ferroflux_wire::proto::kvs::{KvsValues, Op, ReadMany};
use ferroflux_wire::proto::shell::{Action, Launch, StepId};
use ferroflux_wire::{Errno, Error};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::context::JobContext;
use super::durable::{self, Cause, Durable};
use super::earlier::{HAS_RUN_KEY, Inheritance};
use super::job::{Complete, EXEC, ExecJob, ExecStage};
use super::record::{self, Milestone};
use super::tasks::Logged;
use super::{Exec, lease};

/// How a job is run, as its jobspec says.
#[derive(Clone)]
pub(super) enum RunMethod {
    /// The built-in shell, or this one.
    Shell(Option<String>),
    Mock(MockOptions, Duration),
}

impl RunMethod {
    fn of(jobspec: &RawValue) -> Result<RunMethod, String> {
        #[derive(Deserialize)]
        struct Jobspec {
            attributes: Option<Attributes>,
        }
        #[derive(Deserialize)]
        struct Attributes {
            system: Option<System>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct System {
            duration: Option<f64>,
            exec: Object,
        }

        let jobspec: Jobspec = json::parse(jobspec.get().as_bytes()).map_err(|error| format!("jobspec: {error}"))?;
        let system = jobspec
            .attributes
            .and_then(|attributes| attributes.system)
            .unwrap_or_default();
        let options = ExecOptions::parse(&system.exec).map_err(|error| error.to_string())?;
        Ok(options.test.map_or(RunMethod::Shell(options.job_shell), |mock| {
            let seconds = mock
                .run_duration
                .map(|seconds| seconds.0)
                .or(system.duration)
                .unwrap_or(0.0);
            RunMethod::Mock(mock, duration::saturating(seconds))
        }))
    }
}

/// The keys of an attempt that decide whether it may start.
struct Stored {
    signed: Result<Bytes, Error>,
    eventlog: Result<Bytes, Error>,
    /// These are read only if the attempt may have been started before.
    cause: Option<Bytes>,
    task_list: Option<Bytes>,
    durable: Option<Bytes>,
}

impl Stored {
    fn request(start: &Start, is_resumable: bool) -> ReadMany {
        let mut keys = vec![
            start.id.kvs_key("J").into(),
            record::guest_key(start.id, record::EVENTLOG),
        ];
        if start.reattach {
            keys.extend([durable::cause_key(start.id), record::guest_key(start.id, TaskList::KEY)]);
            keys.extend(is_resumable.then(|| durable::key(start.id)));
        }
        ReadMany { keys }
    }

    fn new(values: KvsValues) -> Stored {
        let mut values = values.values.into_iter();
        let mut next = || values.next().unwrap_or_else(|| Err(Errno::ENOENT.into()));
        Stored {
            signed: next(),
            eventlog: next(),
            cause: next().ok(),
            task_list: next().ok(),
            durable: next().ok(),
        }
    }
}

impl Exec {
    pub(super) fn start_job(
        &mut self,
        request: Start,
        manager: &Caller<Start>,
        cx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let id = request.attempt_id();
        if self.manager.as_ref() != Some(manager.sender()) {
            self.manager = Some(manager.sender().clone());
        }
        if self
            .with_attempt(id, cx, |job, ctx| job.adopt(&request, manager, ctx))
            .is_some()
        {
            return Ok(());
        }
        if let Some(other) = self
            .jobs
            .get(&id.job)
            .filter(|job| !matches!(job.stage, ExecStage::Released))
        {
            let exception = Exception::fatal(EXEC, format!("attempt {} of the job is still running", other.id.number));
            for progress in [
                ExecProgress::Exception(exception.into()),
                ExecProgress::Release {
                    ranks: "all".into(),
                    last: true,
                },
            ] {
                let response = StartResponse {
                    id: id.job,
                    attempt: id.number,
                    progress,
                };
                cx.reply(manager, response);
            }
            return Ok(());
        }
        self.jobs.insert(
            id.job,
            Box::new(ExecJob::new(&request, manager, self.owner, &self.settings)),
        );
        self.started += 1;
        match self.method_of(&request) {
            Err(why) => _ = self.with_attempt(id, cx, |job, ctx| job.refuse(why, ctx)),
            // A mock job has no effects that a second start could repeat, so a new one reads nothing.
            Ok(RunMethod::Mock(mock, duration)) if !request.reattach => {
                self.with_attempt(id, cx, |job, ctx| job.start_mock(mock, duration, ctx));
            }
            Ok(method) if id.number.is_first() => self.read_stored(request, method, Ok(Inheritance::default()), cx),
            Ok(method) => Inheritance::default().read(id, cx, |exec, inheritance, cx| {
                exec.read_stored(request, method, inheritance, cx);
            }),
        }
        Ok(())
    }

    fn read_stored(
        &self,
        request: Start,
        method: RunMethod,
        inheritance: Result<Inheritance, String>,
        cx: &mut Context<Self>,
    ) {
        cx.call(
            Stored::request(&request, self.nodes.is_resumable),
            move |exec, values, cx| {
                exec.with_attempt(request.attempt_id(), cx, |job, ctx| match values {
                    Ok(values) => job.decide_start(&request, method, Stored::new(values), inheritance, ctx),
                    Err(error) => job.refuse(format!("can't read the job's record: {error}"), ctx),
                });
                exec.release_held(request.id, cx);
            },
        );
    }

    fn method_of(&mut self, request: &Start) -> Result<RunMethod, String> {
        // Jobs that were submitted together come one after another, with the same jobspec.
        let method = match &self.last_method {
            Some((jobspec, method)) if jobspec.get() == request.jobspec.get() => method.clone(),
            _ => self
                .last_method
                .insert((request.jobspec.clone(), RunMethod::of(&request.jobspec)?))
                .1
                .clone(),
        };
        match method {
            _ if request.userid == self.owner => Ok(method),
            RunMethod::Mock(..) if self.settings.testexec.allow_guests => Ok(method),
            RunMethod::Mock(..) => Err("only the instance owner may run mock jobs".into()),
            RunMethod::Shell(Some(_)) => {
                Err("a guest chooses a job shell with FLUX_SIGN_SHELL, not in the jobspec".into())
            }
            RunMethod::Shell(None) if self.settings.imp.is_some() => Ok(method),
            RunMethod::Shell(None) => {
                Err("this instance can run only the jobs of its owner: exec.imp is not set".into())
            }
        }
    }
}

impl ExecJob {
    /// Decides whether the attempt is launched, is resumed, or has ended. Only the stored keys decide that: the flag
    /// `reattach` merely says that the attempt may have started.
    fn decide_start(
        &mut self,
        request: &Start,
        method: RunMethod,
        stored: Stored,
        inheritance: Result<Inheritance, String>,
        ctx: &mut JobContext,
    ) {
        // An earlier service was ending the attempt. With the cause raised first, no path below launches anything.
        if let Some(Ok(cause)) = stored.cause.as_deref().map(json::parse::<Cause>) {
            self.raise(cause.raised.clone(), ctx);
            self.cause = Some(cause);
        }
        let (has_run, inheritance_error) = match inheritance {
            Ok(Inheritance { input, has_run }) => {
                self.input.inherit(input.unwrap_or_default());
                (has_run, None)
            }
            Err(why) => (true, Some(why)),
        };

        // Case 1: the key `exec` exists, so the attempt was opened and its end is not stored. It names the hosts, and
        // each of them knows whether it has launched the attempt.
        if let (RunMethod::Shell(job_shell), Some(durable)) = (&method, &stored.durable) {
            let launch = stored
                .signed
                .ok()
                .map(|signed| self.new_launch(request, signed, job_shell, has_run, ctx));
            return self.reattach(durable, &stored.eventlog.unwrap_or_default(), launch, ctx);
        }

        // Case 2: there is an eventlog and no such key, so the attempt has ended or nobody can tell what became of it.
        // An eventlog that can't be read may exist, and counts the same: only ENOENT proves that nothing was launched.
        if !stored
            .eventlog
            .as_ref()
            .is_err_and(|error| error.errno == Errno::ENOENT)
        {
            let task_list = stored.task_list.and_then(|text| json::parse::<TaskList>(&text).ok());
            self.usage = task_list.and_then(|list| list.usage);
            return self.recover(method, &stored.eventlog.unwrap_or_default(), ctx);
        }

        // Case 3: there is no eventlog, so no task of this attempt has ever started.
        match (method, stored.signed, inheritance_error) {
            (RunMethod::Mock(mock, duration), ..) => self.start_mock(mock, duration, ctx),
            (_, Err(error), _) => self.refuse(format!("can't read the job's J: {error}"), ctx),
            (_, _, Some(why)) => self.refuse(why, ctx),
            (RunMethod::Shell(job_shell), Ok(signed), None) => {
                self.stage = ExecStage::Waiting(self.new_launch(request, signed, &job_shell, has_run, ctx));
            }
        }
    }

    fn refuse(&mut self, why: String, ctx: &mut JobContext) {
        self.raise(Exception::fatal(EXEC, why), ctx);
        self.release(ctx);
    }

    fn start_mock(&mut self, mock: MockOptions, duration: Duration, ctx: &mut JobContext) {
        self.record.event(ctx.wall_time(), "init", &());
        if mock.mock_exception == Some(MockPhase::Init) {
            self.raise(Exception::fatal(EXEC, "a mock exception before the start"), ctx);
        }
        if self.ended_by.is_some() {
            return self.close(ctx);
        }
        self.record.event(ctx.wall_time(), "starting", &());
        self.stage = ExecStage::Mock(ctx.now() + duration, WaitStatus(mock.wait_status.into()));
        self.announce_start(ctx);
        if mock.mock_exception == Some(MockPhase::Run) {
            self.raise(Exception::fatal(EXEC, "a mock exception after the start"), ctx);
        }
    }

    fn new_launch(
        &self,
        request: &Start,
        signed: Bytes,
        job_shell: &Option<String>,
        appends_output: bool,
        ctx: &JobContext,
    ) -> Arc<Launch> {
        let job_shell = job_shell.clone().or_else(|| ctx.settings.job_shell.clone());
        let shares_port = self.resources.node_count() > 1 && job_shell.is_none();
        Arc::new(Launch {
            signed,
            jobspec: Some(Bytes::copy_from_slice(request.jobspec.get().as_bytes())),
            containment: self.cgroup_needs.containment(&self.resources, ctx.settings),
            resources: for_hosts(&self.resources),
            port_chooser: self.resources.ranks().ranks().next().filter(|_| shares_port),
            job_shell,
            appends_output,
        })
    }

    /// The lease that the tasks get under the present configuration.
    fn new_lease(&self, ctx: &JobContext) -> Option<Duration> {
        if self.may_rerun {
            lease::duration(ctx.nodes.timeout(ctx.settings))
        } else {
            None
        }
    }

    /// Tells the relays to renew the lease of a step. It must follow each order that starts or resumes the step's
    /// tasks.
    pub(super) fn send_lease(&self, step: StepId, ranks: &Idset, ctx: &mut JobContext) {
        if let Some(lease) = self.durable.lease {
            ctx.outbox.send(step, ranks.clone(), Action::Lease(lease));
        }
    }

    /// Writes the first events of a job that waits for its nodes, once all its hosts are known or it has been ended.
    pub(super) fn open(&mut self, ctx: &mut JobContext) {
        let ExecStage::Waiting(launch) = &self.stage else {
            return;
        };
        let launch = launch.clone();
        self.resume
            .wait_for(ctx.nodes.absent(self.resources.ranks()), ctx.now(), true);
        if !self.resume.is_in_sync() && self.ended_by.is_none() {
            return;
        }
        self.record.create_namespace(self.id.job, self.userid);
        self.record.event(ctx.wall_time(), "init", &());
        self.record.event(ctx.wall_time(), "starting", &());
        if !self.id.number.is_first() {
            self.record
                .put(self.id.job, HAS_RUN_KEY, durable::json_line(&launch.appends_output));
        }
        let (input, _, mut logs) = self.stdio(ctx);
        input.record_inherited(&mut logs);
        if self.ended_by.is_some() {
            return self.close(ctx);
        }
        self.durable.lease = self.new_lease(ctx);
        if ctx.nodes.is_resumable {
            let hosts = self
                .resources
                .ranks()
                .ranks()
                .filter_map(|rank| Some((rank, ctx.nodes.host(rank)?)));
            if let Some(op) = self.durable.create(self.id.job, hosts.collect()) {
                self.record.add(op);
            }
            self.resume.launch = Some(launch.clone());
        }
        self.record.mark(Milestone::Opened);
        self.stage = ExecStage::Opening(launch);
    }

    /// Launches the job, whose execution eventlog is now durable.
    pub(super) fn launch(&mut self, ctx: &mut JobContext) {
        match std::mem::replace(&mut self.stage, ExecStage::Running) {
            ExecStage::Opening(launch) if self.ended_by.is_none() => {
                let ranks = self.resources.ranks();
                self.tasks.begin(ranks);
                self.output.begin(ranks);
                ctx.outbox.send(self.step(), ranks.clone(), Action::Launch(launch));
                self.send_lease(self.step(), ranks, ctx);
                self.send_early_signals(ctx);
                self.announce_start(ctx);
            }
            _ => self.close(ctx),
        }
    }

    fn send_early_signals(&mut self, ctx: &mut JobContext) {
        for signum in std::mem::take(&mut self.early_signals) {
            self.signal(signum, ctx);
        }
    }

    /// Resumes an attempt that was launched before the broker restarted, and whose tasks its hosts may still run.
    fn reattach(&mut self, saved: &[u8], events: &[u8], launch: Option<Arc<Launch>>, ctx: &mut JobContext) {
        let job = self.id.job;
        self.record.create_namespace(job, self.userid);
        self.record.event(ctx.wall_time(), "reattach", &());
        self.manager.send(ExecProgress::Reattached {}, ctx.cx);
        self.durable = match Durable::parse(saved) {
            Ok(durable) => durable,
            Err(error) => {
                self.record.add(Op::Unlink(durable::key(job)));
                return self.give_up(
                    format!("the job was lost in a restart: {}: {error}", job.kvs_key("exec")),
                    ctx,
                );
            }
        };
        let logged = Logged::in_eventlog(events);
        let ranks: Idset = self.durable.hosts().keys().copied().collect();
        let state = &mut self.durable.state;
        state.status.get_or_insert(WaitStatus::SUCCESS);
        // The header of the output is written with `shell.init`, and the key may not have been written since.
        state.headers.0 |= logged.init;
        self.output.begin(&ranks);
        self.tasks.begin(&ranks);
        self.tasks.active.remove_all(&state.abandoned);
        self.tasks.grown = self.resources.ranks().difference(&ranks).difference(&state.lost);
        self.tasks.logged = logged;
        self.resume.launch = launch.filter(|_| !logged.start && ranks == *self.resources.ranks());
        self.resume.reattached_at = Some(ctx.now());
        self.stage = ExecStage::Running;
        if !self.durable.state.abandoned.is_empty() {
            // The earlier service may have been waiting for this lease.
            self.await_short_lease();
        }

        self.resume_hosts(&self.tasks.active.clone(), ctx);
        self.on_ranks_gone(&self.tasks.grown.difference(ctx.nodes.present()), true, ctx);
        self.send_early_signals(ctx);
        let shrunk = self.tasks.active.difference(self.resources.ranks());
        match self.ended_by {
            Some(signum) => self.terminate_ranks(self.tasks.active.clone(), signum, ctx),
            None if !shrunk.is_empty() => self.terminate_ranks(shrunk, ctx.settings.term_signal, ctx),
            None => {}
        }
    }

    /// Ends an attempt whose hosts are not known. Its tasks are certain to have stopped only when their lease has run
    /// out.
    fn give_up(&mut self, why: String, ctx: &mut JobContext) {
        self.durable.state.status = Some(WaitStatus(libc::SIGKILL));
        self.durable.lease = self.new_lease(ctx);
        self.lost_tasks.add(ctx.now(), &mut self.durable);
        self.tasks.ranks = self.resources.ranks().clone();
        ctx.outbox.send(self.step(), self.tasks.ranks.clone(), Action::Abandon);
        let exception = Exception::fatal(EXEC, why);
        let raised = Raised {
            exception,
            fault: None,
            cut: Some(RequeueCause::NodeLost),
        };
        self.raise(raised, ctx);
        self.close_after_lease(false, ctx);
    }

    /// Deals with an attempt that an earlier service started, and neither handed over nor saved.
    fn recover(&mut self, method: RunMethod, events: &[u8], ctx: &mut JobContext) {
        let events: Vec<RawEntry> = eventlog::lines(events)
            .filter_map(|line| RawEntry::parse(line).ok())
            .collect();
        let find = |name: &str| events.iter().find(|event| event.name == name);
        if find("done").is_some() {
            // The attempt is over, and only the job manager's record of that is missing.
            if let Some(Ok(Complete { status })) = find("complete").map(|event| event.context_as()) {
                self.durable.state.status = Some(status);
                self.manager.send(ExecProgress::Reattached {}, ctx.cx);
            }
            if ctx.nodes.is_resumable {
                ctx.outbox.send(
                    self.step(),
                    ctx.nodes.present().intersection(self.resources.ranks()),
                    Action::Forget,
                );
            }
            return self.release(ctx);
        }
        self.record.event(ctx.wall_time(), "reattach", &());
        self.manager.send(ExecProgress::Reattached {}, ctx.cx);
        if let RunMethod::Mock(mock, duration) = method {
            let began = find("starting").map_or(Timestamp::ZERO, |event| event.timestamp);
            self.durable.state.status = Some(WaitStatus::SUCCESS);
            self.stage = match self.ended_by {
                Some(signum) => ExecStage::Mock(ctx.now(), WaitStatus(signum)),
                None => ExecStage::Mock(began + duration, WaitStatus(mock.wait_status.into())),
            };
        } else {
            self.record.create_namespace(self.id.job, self.userid);
            self.give_up("the job was lost in a restart".to_owned(), ctx);
        }
    }
}

/// R without its `scheduling` key, which the hosts don't need.
pub(super) fn for_hosts(resources: &ResourceSet) -> Bytes {
    let json = match resources.scheduling {
        Some(_) => serde_json::to_vec(&resources.without_scheduling()),
        None => serde_json::to_vec(resources),
    };
    json.expect("R's keys are all strings").into()
}
