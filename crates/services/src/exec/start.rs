// SPDX-License-Identifier: MPL-2.0
//! From a start request to the launch.
//!
//! A job is launched only after its execution eventlog is durable, and only if it had none. One that has is resumed, or
//! else is lost. So no job starts twice, whatever was restarted in between.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::{Timestamp, duration, json};
use ferroflux_job::{Exception, WaitStatus};
use ferroflux_jobspec::Object;
use ferroflux_jobspec::shell_options::{ExecOptions, MockOptions, MockPhase};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Caller, Context};
use ferroflux_wire::proto::exec::{Progress, Start};
use ferroflux_wire::proto::kvs::{ReadMany, Values};
use ferroflux_wire::proto::shell::{Action, Launch, StepId};
use ferroflux_wire::{Errno, Error};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::containment::Claim;
use super::job::{Complete, EXEC, Job, Stage, Turn};
use super::record::{self, Milestone};
use super::run::Logged;
use super::{Exec, saved};

/// What runs a job, as its jobspec says.
#[derive(Clone)]
pub(super) enum Method {
    /// The built-in shell, or this one.
    Shell(Option<String>),
    Mock(MockOptions, Duration),
}

impl Method {
    fn of(jobspec: &RawValue) -> Result<Method, String> {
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
        let system = jobspec.attributes.and_then(|attributes| attributes.system).unwrap_or_default();
        let options = ExecOptions::parse(&system.exec).map_err(|error| error.to_string())?;
        Ok(options.test.map_or(Method::Shell(options.job_shell), |mock| {
            let seconds = mock.run_duration.map(|seconds| seconds.0).or(system.duration).unwrap_or(0.0);
            Method::Mock(mock, duration::saturating(seconds))
        }))
    }
}

impl Exec {
    pub(super) fn start_job(
        &mut self,
        request: Start,
        manager: &Caller<Start>,
        cx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let id = request.id;
        if self.manager.as_ref() != Some(manager.sender()) {
            self.manager = Some(manager.sender().clone());
        }
        if self.with_job(id, cx, |job, turn| job.adopt(&request, manager, turn)).is_some() {
            return Ok(());
        }
        let job = self.jobs.entry(id).insert_entry(Box::new(Job::new(&request, manager))).into_mut();
        job.claim = Claim::new(request.userid != self.owner, &request.jobspec, &self.settings);
        self.started += 1;
        match self.method_of(&request) {
            Err(why) => {
                self.with_job(id, cx, |job, turn| job.refuse(why, turn));
            }
            Ok(Method::Mock(mock, duration)) if !request.reattach => {
                self.with_job(id, cx, |job, turn| job.pretend(mock, duration, turn));
            }
            Ok(method) => {
                let mut keys = vec![id.kvs_key("J").into(), record::guest_key(id, record::EVENTLOG)];
                keys.extend(request.reattach.then(|| saved::cause_key(id)));
                keys.extend((request.reattach && self.nodes.is_resumable).then(|| saved::key(id)));
                cx.call(ReadMany { keys }, move |exec, values, cx| {
                    exec.with_job(id, cx, |job, turn| job.proceed(&request, method, values, turn));
                    exec.held.remove(&id).into_iter().flatten().for_each(|request| request(exec, cx));
                });
            }
        }
        Ok(())
    }

    fn method_of(&mut self, request: &Start) -> Result<Method, String> {
        // Jobs that were submitted together come one after another, with the same jobspec.
        let method = match &self.last_method {
            Some((jobspec, method)) if jobspec.get() == request.jobspec.get() => method.clone(),
            _ => self.last_method.insert((request.jobspec.clone(), Method::of(&request.jobspec)?)).1.clone(),
        };
        match method {
            _ if request.userid == self.owner => Ok(method),
            Method::Mock(..) if self.settings.testexec.allow_guests => Ok(method),
            Method::Mock(..) => Err("only the instance owner may run mock jobs".into()),
            Method::Shell(Some(_)) => {
                Err("a guest chooses a job shell with FLUX_SIGN_SHELL, not in the jobspec".into())
            }
            Method::Shell(None) if self.settings.imp.is_some() => Ok(method),
            Method::Shell(None) => Err("this instance can run only the jobs of its owner: exec.imp is not set".into()),
        }
    }
}

impl Job {
    fn refuse(&mut self, why: String, turn: &mut Turn) {
        self.raise(Exception::fatal(EXEC, why), turn);
        self.release(turn);
    }

    fn pretend(&mut self, mock: MockOptions, duration: Duration, turn: &mut Turn) {
        self.record.event(turn.wall_time(), "init", &());
        if mock.mock_exception == Some(MockPhase::Init) {
            self.raise(Exception::fatal(EXEC, "a mock exception before the start"), turn);
        }
        if self.ended_by.is_some() {
            return self.close(turn);
        }
        self.record.event(turn.wall_time(), "starting", &());
        self.stage = Stage::Pretending(turn.now() + duration, WaitStatus(mock.wait_status.into()));
        self.announce_start(turn);
        if mock.mock_exception == Some(MockPhase::Run) {
            self.raise(Exception::fatal(EXEC, "a mock exception after the start"), turn);
        }
    }

    /// Goes on with the job's J, its execution eventlog and what was saved of it, as far as they exist.
    fn proceed(&mut self, request: &Start, method: Method, values: Result<Values, Error>, turn: &mut Turn) {
        let mut values = match values {
            Ok(Values { values, .. }) => values.into_iter(),
            Err(error) => return self.refuse(format!("can't read the job's record: {error}"), turn),
        };
        let [signed, events, cause, saved] =
            [(); 4].map(|()| values.next().unwrap_or_else(|| Err(Errno::ENOENT.into())));
        cause.iter().filter_map(|text| json::parse(text).ok()).for_each(|cause| self.raise(cause, turn));
        match (method, signed, events) {
            (Method::Shell(job_shell), signed, events) if saved.is_ok() => {
                let launch = signed.ok().map(|signed| self.describe_launch(request, signed, job_shell, turn));
                self.reattach(&saved.unwrap_or_default(), &events.unwrap_or_default(), launch, turn);
            }
            (method, _, Ok(events)) => self.recover(method, &events, turn),
            (method, _, Err(error)) if error.errno != Errno::ENOENT => self.recover(method, b"", turn),
            (Method::Mock(mock, duration), ..) => self.pretend(mock, duration, turn),
            (_, Err(error), _) => self.refuse(format!("can't read the job's J: {error}"), turn),
            (Method::Shell(job_shell), Ok(signed), _) => {
                self.stage = Stage::Waiting(self.describe_launch(request, signed, job_shell, turn));
            }
        }
    }

    fn describe_launch(&self, request: &Start, signed: Bytes, job_shell: Option<String>, turn: &Turn) -> Arc<Launch> {
        let jobspec = Some(Bytes::copy_from_slice(request.jobspec.get().as_bytes()));
        let job_shell = job_shell.or_else(|| turn.settings.job_shell.clone());
        let containment = self.claim.containment(&self.resources, turn.settings);
        Arc::new(Launch {
            signed,
            jobspec,
            containment,
            resources: for_hosts(&self.resources),
            job_shell,
            appends_output: false,
        })
    }

    /// Begins the record of a job that waits, if its nodes can be reached or it has ended.
    pub(super) fn open(&mut self, turn: &mut Turn) {
        let Stage::Waiting(launch) = &self.stage else { return };
        let launch = launch.clone();
        if !self.awaits_nodes(turn) {
            self.record.create_namespace(self.id, self.userid);
            self.record.event(turn.wall_time(), "init", &());
            self.record.event(turn.wall_time(), "starting", &());
            if self.ended_by.is_some() {
                return self.close(turn);
            }
            self.tie(&launch, turn);
            self.record.mark(Milestone::Opened);
            self.stage = Stage::Opening(launch);
        }
    }

    /// Launches the job, whose namespace now exists.
    pub(super) fn launch(&mut self, turn: &mut Turn) {
        match std::mem::replace(&mut self.stage, Stage::Running) {
            Stage::Opening(launch) if self.ended_by.is_none() => {
                self.run.begin(self.resources.ranks());
                turn.order(
                    StepId::main(ferroflux_job::AttemptId::first(self.id)),
                    self.resources.ranks().clone(),
                    Action::Launch(launch),
                );
                self.send_early_signals(turn);
                self.announce_start(turn);
            }
            _ => self.close(turn),
        }
    }

    fn send_early_signals(&mut self, turn: &mut Turn) {
        std::mem::take(&mut self.early_signals).into_iter().for_each(|signum| self.signal(signum, turn));
    }

    /// Takes up a job that an earlier broker has left to its hosts.
    fn reattach(&mut self, saved: &[u8], events: &[u8], launch: Option<Arc<Launch>>, turn: &mut Turn) {
        let logged = Logged::in_eventlog(events);
        self.record.create_namespace(self.id, self.userid);
        self.record.event(turn.wall_time(), "reattach", &());
        self.respond(Progress::Reattached {}, turn);
        if let Err(error) = self.restore(saved, logged.init) {
            return self.give_up(format!("the job was lost in a restart: {}: {error}", self.id.kvs_key("exec")), turn);
        }
        self.run.tether.launch = launch.filter(|_| !logged.start && self.run.ranks == *self.resources.ranks());
        (self.run.logged, self.stage) = (logged, Stage::Running);
        self.resume(&self.run.active.clone(), turn);
        self.miss(&self.run.grown.difference(turn.nodes.present()), true, turn);
        self.send_early_signals(turn);
        let taken = self.run.active.difference(self.resources.ranks());
        match self.ended_by {
            Some(signum) => self.doom(self.run.active.clone(), signum, turn),
            None if !taken.is_empty() => self.doom(taken, turn.settings.term_signal, turn),
            None => {}
        }
    }

    fn give_up(&mut self, why: String, turn: &mut Turn) {
        self.status = Some(WaitStatus(libc::SIGKILL));
        self.run.ranks = self.resources.ranks().clone();
        turn.order(self.step(), self.run.ranks.clone(), Action::Abandon);
        self.raise(Exception::fatal(EXEC, why), turn);
        self.close(turn);
    }

    /// Deals with a job that an execution service started, which neither handed it over nor saved it.
    fn recover(&mut self, method: Method, events: &[u8], turn: &mut Turn) {
        let events: Vec<RawEntry> = eventlog::lines(events).filter_map(|line| RawEntry::parse(line).ok()).collect();
        let find = |name: &str| events.iter().find(|event| event.name == name);
        if find("done").is_some() {
            self.status = find("complete").and_then(|event| event.context_as().ok()).map(|Complete { status }| status);
            self.status.into_iter().for_each(|_| self.respond(Progress::Reattached {}, turn));
            if turn.nodes.is_resumable {
                turn.order(self.step(), turn.nodes.present().intersection(self.resources.ranks()), Action::Forget);
            }
            return self.release(turn);
        }
        self.record.event(turn.wall_time(), "reattach", &());
        self.respond(Progress::Reattached {}, turn);
        if let Method::Mock(mock, duration) = method {
            let began = find("starting").map_or(Timestamp::ZERO, |event| event.timestamp);
            self.status = Some(WaitStatus::SUCCESS);
            self.stage = match self.ended_by {
                Some(signum) => Stage::Pretending(turn.now(), WaitStatus(signum)),
                None => Stage::Pretending(began + duration, WaitStatus(mock.wait_status.into())),
            };
        } else {
            self.record.create_namespace(self.id, self.userid);
            self.give_up("the job was lost in a restart".to_owned(), turn);
        }
    }
}

/// R as hosts need it.
pub(super) fn for_hosts(resources: &ResourceSet) -> Bytes {
    let json = match resources.scheduling {
        Some(_) => serde_json::to_vec(&resources.without_scheduling()),
        None => serde_json::to_vec(resources),
    };
    json.expect("R's keys are all strings").into()
}
