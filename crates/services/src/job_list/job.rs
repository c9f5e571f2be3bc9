// SPDX-License-Identifier: MPL-2.0
//! One active job: the fold from its events to what listings show.
//!
//! A waiting job is about a hundred bytes. Its demand and summary are shared with the job manager and with its like.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Event, Exception, Fold, JobEvent, Object, State, object};
use ferroflux_jobspec::{Demand, Summary};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::Json;
use ferroflux_wire::proto::job_list::JobInfo;
use ferroflux_wire::proto::job_manager::Detail;

use crate::common::unless_zero;

/// The key of the annotations under which memos are shown (RFC 27).
const MEMOS: &str = "user";

#[derive(Default)]
pub struct Job {
    pub fold: Fold,
    /// It is `None` only if the jobspec could not be read.
    request: Option<(Arc<Demand>, Arc<Summary>)>,
    /// When it first entered DEPEND, PRIORITY and SCHED, or zero.
    queued: [Timestamp; 3],
    rest: Option<Box<Rest>>,
}

/// What most waiting jobs lack.
#[derive(Default)]
struct Rest {
    t_run: Option<Timestamp>,
    t_cleanup: Option<Timestamp>,
    t_inactive: Option<Timestamp>,
    resources: Option<Arc<ResourceSet>>,
    expiration: Option<Timestamp>,
    /// The first of the most severe.
    exception: Option<Arc<Exception>>,
    annotations: Option<Arc<Object>>,
    /// What it waits for, and the index of the event that added each. There may be very many.
    dependencies: BTreeMap<Arc<str>, u32>,
}

impl Job {
    pub fn queue(&self) -> Option<&str> {
        self.request.as_ref()?.0.queue.as_deref()
    }

    /// When it stopped waiting, if it has.
    pub fn left_queue(&self) -> Option<Timestamp> {
        self.rest.as_ref().and_then(|rest| rest.t_run.or(rest.t_cleanup))
    }

    /// Takes what the journal sends with an event, or what a job's record holds beside its eventlog.
    pub fn learn(&mut self, detail: Detail) {
        match detail {
            Detail::None | Detail::Usage(_) => {}
            Detail::Jobspec(demand, summary) => self.request = Some((demand, summary)),
            Detail::Resources(resources) => {
                let rest = self.rest();
                rest.expiration = Some(resources.expiration.unwrap_or(Timestamp::ZERO));
                rest.resources = Some(resources);
            }
        }
    }

    /// Takes the job's next event.
    pub fn apply(&mut self, event: &JobEvent) {
        if let Some(state) = self.fold.apply(event) {
            self.enter(state, event.timestamp);
        }
        match &event.event {
            Event::DependencyAdd(description) => {
                let index = self.fold.events;
                self.rest().dependencies.insert(description.clone(), index);
            }
            Event::DependencyRemove(description) => drop(self.rest().dependencies.remove(description)),
            Event::Exception(exception) => {
                let worst = self.rest().exception.get_or_insert_with(|| exception.clone());
                if exception.severity < worst.severity {
                    *worst = exception.clone();
                }
            }
            &Event::ResourceUpdate { expiration } => self.rest().expiration = Some(expiration),
            Event::Alloc { annotations: Some(annotations) } => self.annotate(annotations.clone()),
            Event::Alloc { annotations: None } => self.keep_only_memos(),
            Event::Memo(memo) => {
                let update = Object::from_iter([(MEMOS.to_owned(), Json::Object(Object::clone(memo)))]);
                object::merge(Arc::make_mut(self.rest().annotations.get_or_insert_default()), &update);
            }
            _ => {}
        }
    }

    /// Replaces the annotations.
    pub fn annotate(&mut self, annotations: Arc<Object>) {
        self.rest().annotations = Some(annotations);
    }

    fn enter(&mut self, state: State, time: Timestamp) {
        let first_time = |slot: &mut Timestamp| {
            if *slot == Timestamp::ZERO {
                *slot = time;
            }
        };
        match state {
            State::New => {}
            State::Depend => first_time(&mut self.queued[0]),
            State::Priority => first_time(&mut self.queued[1]),
            State::Sched => first_time(&mut self.queued[2]),
            State::Run => self.rest().t_run = Some(time),
            State::Cleanup => {
                self.rest().t_cleanup = Some(time);
                if !self.fold.was_allocated() {
                    self.keep_only_memos();
                }
            }
            State::Inactive => self.rest().t_inactive = Some(time),
        }
    }

    /// Drops what a scheduler said of the job while it waited.
    fn keep_only_memos(&mut self) {
        if let Some(annotations) = &mut self.rest().annotations {
            Arc::make_mut(annotations).retain(|key, _| key == MEMOS);
        }
    }

    fn rest(&mut self) -> &mut Rest {
        self.rest.get_or_insert_default()
    }

    /// All that is known of the job.
    pub fn info(&self, id: JobId) -> JobInfo {
        let fold = &self.fold;
        let [t_depend, t_priority, t_sched] = self.queued.map(unless_zero);
        let mut info = JobInfo {
            id,
            userid: fold.userid,
            urgency: fold.urgency,
            priority: fold.has_priority().then_some(fold.priority),
            state: fold.state,
            t_submit: fold.t_submit,
            t_depend,
            t_priority,
            t_sched,
            result: (fold.state == State::Inactive).then(|| fold.outcome.result()),
            waitstatus: fold.outcome.status,
            ..JobInfo::default()
        };
        if let Some((demand, summary)) = &self.request {
            describe_request(demand, summary, &mut info);
        }
        if let Some(rest) = &self.rest {
            rest.describe(self.request.as_ref().map(|(_, summary)| &**summary), &mut info);
        }
        info
    }
}

fn describe_request(demand: &Demand, summary: &Summary, info: &mut JobInfo) {
    info.name = Some(summary.name.clone());
    info.cwd.clone_from(&summary.cwd);
    info.project.clone_from(&summary.project);
    info.bank.clone_from(&summary.bank);
    (info.ntasks, info.ncores, info.nnodes) = (summary.ntasks, summary.ncores, summary.nnodes);
    info.queue.clone_from(&demand.queue);
    info.duration = Some(demand.duration.unwrap_or_default().as_secs_f64());
}

impl Rest {
    fn describe(&self, summary: Option<&Summary>, info: &mut JobInfo) {
        (info.t_run, info.t_cleanup, info.t_inactive) = (self.t_run, self.t_cleanup, self.t_inactive);
        info.expiration = self.expiration;
        let mut dependencies: Vec<_> = self.dependencies.iter().collect();
        dependencies.sort_unstable_by_key(|&(_, index)| index);
        info.dependencies = dependencies.into_iter().map(|(description, _)| description.to_string()).collect();
        let annotations = self.annotations.as_ref().filter(|annotations| !annotations.is_empty());
        info.annotations = annotations.and_then(|annotations| serde_json::to_string(annotations).ok());
        if let Some(exception) = &self.exception {
            info.exception_type = Some(exception.kind.clone());
            info.exception_severity = Some(exception.severity);
            info.exception_note = Some(exception.note.clone());
        }
        if let Some(resources) = &self.resources {
            let (nodes, cores) = (resources.node_count() as u64, resources.core_count() as u64);
            (info.nnodes, info.ncores) = (Some(nodes), Some(cores));
            info.ntasks =
                summary.and_then(|summary| summary.tasks_given(nodes, cores, resources.nslots.map(u64::from)));
            info.ranks = Some(resources.ranks().to_string());
            info.nodelist = Some(resources.hosts().to_string());
        }
    }
}
