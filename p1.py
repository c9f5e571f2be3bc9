from ed import *
import os
os.chdir('/tmp/sched-work/crates/sched/src')
sub('lib.rs','mod grant;\n','mod grant;\nmod job;\n','pub use machine::','pub use job::{Account, Job, Share};\npub use machine::','{Explanation, GrowError, Job, ','{Decision, Explanation, GrowError, ')
sub('settings.rs','line_of','real_queue_of',"The queue in whose line the jobs of `queue` stand.","The queue in which the jobs of `queue` wait: itself, or its parent if it is virtual.","the queue in whose line its jobs stand","the queue in which its jobs wait","tried in order of their time limits","tried in the order of their expected run times")
sub('timeline.rs','Wish','ReservationRequest','wish','wanted')
sub('request.rs','use ferroflux_format::Count;','use ferroflux_format::{Count, Idset};',
'''    /// Those of them that are up.
''','''    /// The ranks to keep off while the other nodes will do.
    avoid: Idset,
    /// The allowed nodes that are up, less those that are being avoided.
''','/// Those that are up or away, if any is away.','/// The usable nodes and the allowed nodes that are away, if any is away.',
'''        limit: Option<SizeLimit>,
    )''','''        limit: Option<SizeLimit>,
        avoid: &Idset,
    )''','''            usable: NodeSet::default(),
''','''            avoid: avoid.clone(),
            usable: NodeSet::default(),
''')
between('request.rs','    /// Takes note that nodes have come up','    /// The nodes that a reservation','''    /// Updates the usable nodes after nodes have come up or gone down.
    pub fn note_up(&mut self, site: &Site) {
        let mut nodes = Cow::Borrowed(&self.allowed);
        // A job that only the avoided nodes can run is better tried there than left to wait.
        if !self.avoid.is_empty() && self.fits_elsewhere(site, &self.avoid) {
            nodes = Cow::Owned(self.allowed.difference(&site.machine.nodes_at(&self.avoid)));
        }
        self.usable = nodes.intersection(&site.up);
        self.expected = nodes.overlaps(&site.away).then(|| nodes.intersection(&site.up.union(&site.away)));
    }

    /// Whether the nodes that are up, other than `ranks`, could run the job if they were idle.
    pub fn fits_elsewhere(&self, site: &Site, ranks: &Idset) -> bool {
        self.fits_idle(site, &self.allowed.intersection(&site.up).difference(&site.machine.nodes_at(ranks)))
    }

    /// Whether `nodes` could run the job if they were idle.
    pub fn fits_idle(&self, site: &Site, nodes: &NodeSet) -> bool {
        Matcher::any(&site.machine, nodes).take(&self.least, &mut site.fresh.clone()).is_some()
    }

''')
f='scheduler/running.rs'
sub(f,'JobId, Timestamp}','Timestamp}','use ferroflux_format::{Timestamp};','use ferroflux_format::Timestamp;\nuse ferroflux_job::AttemptId;','JobId','AttemptId',
'//! What running jobs hold, and until when.','//! The resources that running jobs hold, and until when. Each attempt of a job has a holding of its own.',
'''#[derive(Debug)]
struct Holding {
    claims: Vec<Claim>,
    /// [`Timestamp::MAX`] if there is no end.
    end: Timestamp,
}
''','''/// When resources were given out, and when they are due and expected back.
#[derive(Clone, Copy, Debug)]
pub(super) struct HoldingTimes {
    pub start: Timestamp,
    /// The end of the time limit, or [`Timestamp::MAX`] if there is none.
    pub limit: Timestamp,
    /// The end of the job's estimate, if it has one.
    pub expected_end: Option<Timestamp>,
}

impl HoldingTimes {
    /// The best guess at the end. A job that has outrun its estimate is expected to run as long again as it has so far.
    fn likely_end(&self, now: Timestamp) -> Timestamp {
        match self.expected_end {
            None => self.limit,
            Some(end) if end > now => end.min(self.limit),
            Some(_) => (now + now.since(self.start)).min(self.limit),
        }
    }
}

#[derive(Debug)]
struct Holding {
    claims: Vec<Claim>,
    times: HoldingTimes,
}
''','by their jobs and by their ends','by their attempts and by their limits','Those that have an end.','Those that have a limit.',
'''claims: Vec<Claim>, end: Timestamp) {
        if end < Timestamp::MAX {
            self.ends.insert((end, job));
        }
        self.by_job.insert(job, Holding { claims, end });''','''holding: Holding) {
        if holding.times.limit < Timestamp::MAX {
            self.ends.insert((holding.times.limit, job));
        }
        self.by_job.insert(job, holding);''',
'''-> Option<Vec<Claim>> {
        let holding = self.by_job.remove(&job)?;
        self.ends.remove(&(holding.end, job));
        Some(holding.claims)''','''-> Option<Holding> {
        let holding = self.by_job.remove(&job)?;
        self.ends.remove(&(holding.times.limit, job));
        Some(holding)''','holding.end)','holding.times.limit)',
'''end: Timestamp) {
        self.in_use.insert(job, claims, end);''','''times: HoldingTimes) {
        self.in_use.insert(job, Holding { claims, times });''',
'''        let Some(claims) = self.in_use.remove(job) else { return false };
        self.in_use.insert(job, claims, end);''','''        let Some(mut holding) = self.in_use.remove(job) else { return false };
        holding.times.limit = end;
        self.in_use.insert(job, holding);''',
'''        claims.extend(self.in_cleanup.remove(job).unwrap_or_default());
        self.in_cleanup.insert(job, claims, end);''','''        if let Some(earlier) = self.in_cleanup.remove(job) {
            claims.extend(earlier.claims);
        }
        let times = HoldingTimes { start: used.times.start, limit: end, expected_end: None };
        self.in_cleanup.insert(job, Holding { claims, times });''',
'self.in_use.remove(job)?;','self.in_use.remove(job)?.claims;','claims.extend(left);','claims.extend(left.claims);',
'''            None => in_use.next(),
        })
    }
''','''            None => in_use.next(),
        })
    }

    /// Like [`Running::by_release`], with each job ending when it is likely to and not at its time limit.
    pub fn by_expected_release(&self, now: Timestamp, cleanup_time: Duration) -> Vec<(Timestamp, &[Claim])> {
        let mut releases: Vec<_> = self.in_cleanup.by_end().collect();
        for Holding { claims, times } in self.in_use.by_job.values() {
            let end = times.likely_end(now);
            if end < Timestamp::MAX {
                releases.push((end + cleanup_time, &claims[..]));
            }
        }
        releases.sort_unstable_by_key(|&(end, _)| end);
        releases
    }
''',
'/// What each job uses, until','/// The resources that each job uses, until','/// What jobs have left to be cleaned up.','/// The resources that jobs have left to an epilog or to housekeeping.',
'/// What a job uses.','/// The resources that a job uses.','/// What a job has left to be cleaned up.','/// The resources that a job has left to be cleaned up.',
'// What it holds above the nodes comes back','// Its resources above the nodes, such as licences, come back',
'/// What is held, with when it is expected back: the earliest first. What is held without end is left out.','/// The holdings that have a limit, each with the time by which it is free again, the earliest first.',
'When a job is over, if it runs.',"The end of a job's time limit, if it runs.",'Changes when a job is over,',"Changes the end of a job's time limit,",
'Takes note that a job has left `nodes` to be cleaned up, and that all it has left is expected back at `end`.',"Moves a job's resources on `nodes` to cleanup. All of its resources in cleanup are then expected back at `end`.")
sub('scheduler/grow.rs','use ferroflux_format::{JobId, Timestamp};','use ferroflux_format::{Idset, Timestamp};\nuse ferroflux_job::AttemptId;','JobId','AttemptId','let (machine, times, used) = (&self.site.machine, (now, end), ','let (machine, used) = (&self.site.machine, ','constraints, limit)?','constraints, limit, &Idset::new())?','Plan::outlook','Plan::reservations',
'grant.claims().for_each(|claim| self.vacancy.take(machine, claim));','for claim in grant.claims() {\n self.vacancy.take(machine, claim);\n}',
'''        Ok(Start { id, site: &self.site, pattern, grant: &grant, format: self.settings.match_format, times }
            .resources())''','''        let format = self.settings.match_format;
        Ok(Start { id, site: &self.site, pattern, grant: &grant, format, start: now, limit: end }.resources())''',
'What the job asked for is not to be had any more, or not that often.',"The resources that the job asked for no longer exist, or there are too few of them.")
f='scheduler/explain.rs'
sub(f,'Plan::outlook','Plan::forecast','Entry','RequestEntry','is_stalled','needs_down_nodes','self.unfit','self.set_aside','.demand.queue.as_deref()),\n            supplies: self','.needs.demand.queue.as_deref()),\n            supplies: self',
'''        if entry.request.has_nodes_away()
            && Matcher::any(machine, usable).take(least, &mut self.site.fresh.clone()).is_none()
        {''','        if entry.request.has_nodes_away() && !entry.request.fits_idle(&self.site, usable) {',
'''left.retain(&self.site.up));
''','''left.retain(&self.site.up));
        report("avoided, since jobs have failed there".to_owned(), left.retain(&request.usable));
''','''                let jobs = self.backlog.group(group).jobs.range(..position).filter(|job| !job.is_held());
                count += jobs.clone().count() as u64;
                first.extend(jobs.take(AHEAD_SHOWN));
            }
        }
        first.sort_unstable();
        (count, first.into_iter().take(AHEAD_SHOWN).map(|position: Position| position.job).collect())''','''                for job in self.backlog.jobs_ahead(group, position).filter(|job| !job.is_held()) {
                    count += 1;
                    if first.len() < AHEAD_SHOWN || first.last().is_some_and(|&last| job < last) {
                        first.insert(first.partition_point(|&earlier| earlier < job), job);
                        first.truncate(AHEAD_SHOWN);
                    }
                }
            }
        }
        (count, first.iter().map(Position::job).collect())''','let (mut count, mut first) = (0, Vec::new());','let mut count = 0;\n        let mut first: Vec<Position> = Vec::new();',
'    fn ahead(','    /// Counts the jobs before `position` that could use the nodes of `request`, and names the first few.\n    fn ahead(',
'When its reservation starts, if it has one.','When it is expected to start, if it has a reservation.')
f='scheduler/mod.rs'
between(f,'/// A job that asks for resources.','#[derive(Debug)]\nenum Freed','/// The resources that have been given back since the last pass.\n')
sub(f,'mod plan;\n','mod plan;\nmod restrictions;\n','{Idset, JobId, Timestamp};','{Idset, JobId, Rank, Timestamp, UserId};\nuse ferroflux_job::AttemptId;','use crate::{Refusal, RestoreError, Settings};','use crate::{Account, Job, Refusal, RestoreError, Settings, Share};','use running::Running;','use running::{HoldingTimes, Running};','pub use pass::Start;','pub use pass::{Decision, Start};',
'stirred','needs_pass','retry_unfit','retry_set_aside','unfit','set_aside','/// What no job holds, whether it is up or not.','/// The resources that no job holds, whether their nodes are up or not.',
'''    running: Running,
''','''    /// Jobs that have been dropped as impossible, which the next pass reports.
    denials: Vec<(AttemptId, Refusal)>,
    /// How many more jobs of a user a rank may take, where that is limited.
    restrictions: BTreeMap<(UserId, Rank), u32>,
    running: Running,
''','''        let (vacancy, backlog, running) = (site.fresh.clone(), Backlog::default(), Running::default());
        Scheduler {
            site,
            settings,
            vacancy,
            backlog,
            set_aside: BTreeMap::new(),
            running,''','''        Scheduler {
            vacancy: site.fresh.clone(),
            site,
            settings,
            backlog: Backlog::default(),
            set_aside: BTreeMap::new(),
            denials: Vec::new(),
            restrictions: BTreeMap::new(),
            running: Running::default(),''',
'let backlog = std::mem::take(&mut self.backlog);','let empty = self.backlog.without_jobs();\n let backlog = std::mem::replace(&mut self.backlog, empty);',
'nodes.spans().for_each(|span| site.up.set(span, up));','for span in nodes.spans() {\nsite.up.set(span, up);\n}',
'Returns the waiting jobs that can now never run, which are dropped.\n    pub fn shrink(&mut self, ranks: &Idset) -> Vec<(JobId, Refusal)> {','Waiting jobs that can now never run are denied.\n    pub fn shrink(&mut self, ranks: &Idset) {',
'self.backlog.review(&self.site).into_iter().map(|(job, refusal)| (job.id, refusal)).collect()','self.denials.extend(self.backlog.review(&self.site).into_iter().map(|(job, refusal)| (job.id, refusal)));',
'''Returns the waiting jobs that can now never run, which are dropped. Those of a
    /// queue that''','''Waiting jobs that can now never run are denied. But those of a queue
    /// that''','removed: &Properties) -> Vec<(JobId, Refusal)> {','removed: &Properties) {',
'removed.iter().for_each(|(name, ranks)| inventory.remove_property(name, ranks));','for (name, ranks) in removed {\ninventory.remove_property(name, ranks);\n}',
'        let mut denied = Vec::new();\n','','denied.push(','self.denials.push(','        denied\n','','set_aside.insert(job.id, ','set_aside.insert(job.id.job, ',
'(self.site.inventory.expiration, self.needs_pass) = (expiration, true);','self.site.inventory.expiration = expiration;\nself.needs_pass = true;',
'''demand).map(drop)
    }
''','''demand, &Idset::new()).map(drop)
    }

    /// Whether the nodes that are up, other than `ranks`, could run a job once they are idle.
    pub fn can_run_elsewhere(&mut self, demand: &Demand, ranks: &Idset) -> bool {
        let requests = &mut self.backlog.requests;
        let request = requests.intern(&self.site, &self.settings, demand, &Idset::new());
        request.is_ok_and(|id| requests.get(id).request.fits_elsewhere(&self.site, ranks))
    }

    /// Changes the share of an account. The cost does not depend on how many jobs it has.
    pub fn set_share(&mut self, account: Account, share: Share) {
        self.backlog.set_share(account, share);
        self.needs_pass = true;
    }
''','self.running.insert(job, claims, resources.expiration.unwrap_or(Timestamp::MAX));','''let start = resources.starttime.unwrap_or_default();
        let limit = resources.expiration.unwrap_or(Timestamp::MAX);
        self.running.insert(job, claims, HoldingTimes { start, limit, expected_end: None });''',
'''        (self.vacancy, self.backlog, self.running) = (self.site.fresh.clone(), Backlog::default(), Running::default());
''','''        self.vacancy = self.site.fresh.clone();
        self.backlog = Backlog::default();
        self.running = Running::default();
        self.denials.clear();
        self.restrictions.clear();
''','Forgets every job, whether it waits or runs.','Forgets every job, whether it waits or runs, and all shares and restrictions.',
'/// What jobs keep from others.','/// The resources that jobs hold and other jobs therefore can\'t have.','How many different demands the waiting jobs have.','How many groups of jobs with equal needs wait.',
'Takes note of a job that already holds `resources`, but for the ranks that it has `freed`.','Adds a running job that already holds `resources`, except on the ranks that it has `freed`.',
'Takes back what a job holds on some ranks. What it has above the nodes stays until it is [freed](Self::free).',"Takes back a job's resources on some ranks. It keeps those above the nodes until it is [freed](Self::free).",
'Takes note that a job has left `ranks` to its epilog or to housekeeping. All that it has left is expected back at\n    /// `end`, whatever its time limit.','Records that a job has left `ranks` to its epilog or to housekeeping. All ranks that it has left are expected back\n    /// at `end`, whatever its time limit.',
'Changes when a job ends, and',"Changes the end of a job's time limit, and",'job: JobId','job: AttemptId')
between(f,'    /// Whether a job waits or runs.','    /// Adds a running job','''    /// Whether this attempt holds resources, or any attempt of its job waits. Such an attempt is refused as a duplicate.
    ///
    /// An earlier attempt that still holds resources, such as nodes in housekeeping, is no obstacle to the next.
    pub fn knows(&self, id: AttemptId) -> bool {
        self.waiting_attempt(id.job).is_some() || self.running.end_of(id).is_some()
    }

    /// The attempt of a job that waits, if one does.
    pub fn waiting_attempt(&self, job: JobId) -> Option<AttemptId> {
        self.backlog.waiting_attempt(job).or_else(|| self.set_aside.get(&job).map(|(job, _)| job.id))
    }

    /// Withdraws an attempt, and tells whether it was waiting.
    pub fn cancel(&mut self, id: AttemptId) -> bool {
        if self.waiting_attempt(id.job) != Some(id) {
            return false;
        }
        self.backlog.remove(id.job);
        self.set_aside.remove(&id.job);
        self.needs_pass = true;
        true
    }

    /// Changes the priority of a job, if it is waiting.
    pub fn prioritize(&mut self, job: JobId, priority: u32) {
        self.needs_pass = true;
        self.backlog.prioritize(job, priority);
        if let Some((job, _)) = self.set_aside.get_mut(&job) {
            job.priority = priority;
        }
    }

''')
sub(f,'''        if self.knows(job) {
            return Err(RestoreError''','''        if self.running.end_of(job).is_some() {
            return Err(RestoreError''','pub fn waiting_attempt','fn waiting_attempt')
sub('backlog/mod.rs','''    /// Removes a job, and returns the attempt that was waiting.
    pub fn remove(&mut self, job: JobId) -> Option<AttemptId> {
        let waiting = self.jobs.remove(&job)?;''','''    /// Removes a job, if it is waiting.
    pub fn remove(&mut self, job: JobId) {
        let Some(waiting) = self.jobs.remove(&job) else { return };''','''        Some(AttemptId { job, number: waiting.attempt })
    }

    /// Changes the pri''','''    }

    /// Changes the pri''')
# replay
sub('replay/trace.rs','use ferroflux_resource::ResourceSet;','use ferroflux_format::UserId;\nuse ferroflux_resource::ResourceSet;','''    pub cores: u32,
}''','''    pub cores: u32,
    /// Its user. A job whose user the log does not give belongs to user 0.
    pub user: UserId,
}''','requested, limit, ..] = values','requested, limit, _, _, user, ..] = values','cores: cores.ceil() as u32 }','cores: cores.ceil() as u32, user: UserId(user as u32) }','TraceJob { submit, run, limit, cores };','TraceJob { submit, run, limit, cores, user: UserId(1) };')
f='replay/mod.rs'
sub(f,'JobId, Timestamp, duration};','JobId, Timestamp, UserId, duration};\nuse ferroflux_job::AttemptId;','use crate::{Job, QueuePolicy, Scheduler, Settings};','use crate::{Account, Decision, Job, QueuePolicy, Scheduler, Settings, Share};',
'/// How a policy did on a trace.','''/// The conditions under which a trace is replayed.
#[derive(Clone, Debug, Default)]
pub struct ReplayOptions {
    /// The queue policy.
    pub policy: QueuePolicy,
    /// Users whose jobs go before those of all others.
    pub favored_users: Vec<UserId>,
    /// Whether the scheduler is given each job's true run time as its estimate.
    pub exact_estimates: bool,
}

impl From<QueuePolicy> for ReplayOptions {
    fn from(policy: QueuePolicy) -> Self {
        ReplayOptions { policy, ..ReplayOptions::default() }
    }
}

/// How a policy did on a trace.''','''    /// Runs the jobs under a policy.
    pub fn replay(&self, policy: QueuePolicy) -> Report {
        self.replay_with(policy, || {})
    }

    /// Like [`Trace::replay`], calling `started` for each job.
    pub fn replay_with(&self, policy: QueuePolicy, started: impl FnMut()) -> Report {
        let starts = self.starts_with(policy, started);''','''    /// Runs the jobs, and calls `started` for each.
    pub fn replay(&self, options: &ReplayOptions, started: impl FnMut()) -> Report {
        let starts = self.starts(options, started);''','            policy,\n            cores','            policy: options.policy,\n            cores',
'''    /// When each job starts under a policy.
    pub fn starts(&self, policy: QueuePolicy) -> Vec<f64> {
        self.starts_with(policy, || {})
    }

    fn starts_with(&self, policy: QueuePolicy, mut''','''    /// Runs the jobs, calls `started` for each, and returns when each one started.
    pub fn starts(&self, options: &ReplayOptions, mut''','self.scheduler(policy)','self.scheduler(options)','submission(id, job))','submission(id, job, options))','(Timestamp, JobId)>>','(Timestamp, AttemptId)>>',
'''|start| {
''','''|decision| {
                // The machine never changes, so no job is denied.
                let Decision::Start(start) = decision else { return };
''','start.id.0','start.id.job.0','fn scheduler(&self, queue_policy: QueuePolicy)','fn scheduler(&self, options: &ReplayOptions)','Settings { queue_policy, ','Settings { queue_policy: options.policy, ','''true);
        scheduler
''','''true);
        for &user in &options.favored_users {
            scheduler.set_share(Account::of(user), Share::MAX);
        }
        scheduler
''','job: &TraceJob) -> Job','job: &TraceJob, options: &ReplayOptions) -> Job','Job { id, priority: 1, t_submit: Timestamp::from_secs_f64(job.submit), demand }','''Job {
        id: AttemptId::first(id),
        account: Account::of(job.user),
        priority: 1,
        t_submit: Timestamp::from_secs_f64(job.submit),
        demand,
        estimate: options.exact_estimates.then(|| duration::saturating(job.run)),
        avoid: Idset::new(),
    }''')
sub('lib.rs','{Report, ','{ReplayOptions, Report, ')
os.chdir('/tmp/sched-work/crates')
sub('cli/src/sched/simulate.rs','use ferroflux_format::text;','use ferroflux_format::{UserId, text};','{QueuePolicy, Report','{QueuePolicy, ReplayOptions, Report','''    /// Print a line of JSON''','''    /// Put the jobs of this user of the log, by number, before all others; may be repeated
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    favor: Vec<u32>,
    /// Tell the scheduler each job's true run time as its estimate, by which easy-shortest orders backfill
    #[arg(long)]
    exact_estimates: bool,
    /// Print a line of JSON''','''        let replay = |''','''        let favored_users: Vec<UserId> = self.favor.iter().copied().map(UserId).collect();
        for user in &favored_users {
            ensure!(trace.jobs().iter().any(|job| job.user == *user), "--favor: the log has no job of user {user}");
        }
        let options = ReplayOptions { favored_users, exact_estimates: self.exact_estimates, ..ReplayOptions::default() };
        let replay = |''','{Context, Result}','{Context, Result, ensure}','trace.replay_with(policy, ','trace.replay(&ReplayOptions { policy, ..options.clone() }, ','''            reports
                .iter()
                .try_for_each(|report| Ok::<_, io::Error>(writeln!(out, "{}", serde_json::to_string(report)?)?))?;''','''            for report in &reports {
                writeln!(out, "{}", serde_json::to_string(report)?)?;
            }''','reports.iter().try_for_each(|Report { policy, mean_bounded_slowdown, wait, utilisation, .. }| {','for Report { policy, mean_bounded_slowdown, wait, utilisation, .. } in reports {','''max, utilisation])
    })''','''max, utilisation])?;
    }
    Ok(())''')
# wire
f='wire/src/proto/sched/alloc.rs'
A='''    /// The job and the attempt.
    #[serde(flatten, with = "id_and_attempt")]
    pub id: AttemptId,'''
sub(f,'    /// The job.\n    pub id: JobId,',A,'{Object, Priority}','{AttemptId, AttemptNumber, Object, Priority}','use crate::{Empty, ','use crate::proto::id_and_attempt;\nuse crate::{Empty, ',
'gives them back (RFC 27).\n','gives them back (RFC 27).\n//!\n//! Resources belong to one attempt of a job. The key `attempt` is ours, and is left out for the first attempt. An outside\n//! scheduler knows only job ids, so every request to it names attempt 0.\n',
'''pub struct Answer {
'''+A,'''pub struct Answer {
    /// The job and the attempt.
    pub id: AttemptId,''',
'''    pub readmit: bool,
}
''','''    pub readmit: bool,
    /// Ours: the bank that the job names. The user and the bank make up the job's account.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bank: Option<String>,
    /// Ours: how long the job is expected to run, if more is known than its time limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Duration>,
    /// Ours: ranks that the job is kept off, for as long as other nodes that are up could run it.
    #[serde(default, skip_serializing_if = "Idset::is_empty")]
    pub avoid: Idset,
}

impl Alloc {
    /// The request as RFC 27 defines it: with the job's whole jobspec, and with none of our keys.
    pub fn for_outside_scheduler(&self, jobspec: Box<RawValue>) -> AllocWhole {
        AllocWhole {
            id: AttemptId::first(self.id.job),
            priority: self.priority,
            userid: self.userid,
            t_submit: self.t_submit,
            jobspec,
            readmit: false,
            bank: None,
            estimate: None,
            avoid: Idset::new(),
        }
    }
}
''','''    id: JobId,
    #[serde(rename = "type")]''','''    id: JobId,
    #[serde(default, skip_serializing_if = "AttemptNumber::is_first")]
    attempt: AttemptNumber,
    #[serde(rename = "type")]''','WireAnswer { id, kind, resources: None','WireAnswer { id: id.job, attempt: id.number, kind, resources: None','WireAnswer { id, kind, resources, ','WireAnswer { id, attempt, kind, resources, ','Ok(Answer { id, verdict })','Ok(Answer { id: AttemptId { job: id, number: attempt }, verdict })',
'Cancel(JobId)','Cancel(AttemptId)','Prioritize(JobId, Priority),','Prioritize(AttemptId, Priority),','''    CleanupTime(Duration),
}
''','''    CleanupTime(Duration),
    /// Limits how many more of a user's jobs a node gets.
    Restrict(Restriction),
}

/// Ours: limits how many more of a user's jobs a node gets, while the job manager tests whether the node makes them fail.
/// Once the limit is used up, the user's jobs treat the node as if it were in [`Alloc::avoid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restriction {
    /// The user.
    pub userid: UserId,
    /// The node.
    pub rank: Rank,
    /// How many more jobs it may get. `None` lifts the limit.
    pub jobs: Option<u32>,
}
''','JobId, Timestamp, UserId','JobId, Rank, Timestamp, UserId','''            json!({"id": 7, "type": 3}),
''','''            json!({"id": 7, "type": 3}),
            json!({"id": 7, "attempt": 2, "type": 3}),
''','''    #[test]
    fn a_free_with''','''    #[test]
    fn an_outside_scheduler_gets_only_the_keys_of_rfc_27() {
        let jobspec = json!({"resources": [{"type": "slot", "count": 1, "label": "a", "with": [{"type": "core", "count": 1}]}]});
        let plain = json!({"id": 7, "priority": 16, "userid": 5, "t_submit": 1.5, "jobspec": jobspec});
        let mut ours = plain.clone();
        for (key, value) in [("attempt", json!(2)), ("bank", json!("physics")), ("avoid", json!("1-2"))] {
            ours[key] = value;
        }
        let alloc: Alloc = from_value(ours).unwrap();
        assert_eq!((alloc.id.number, alloc.avoid.len()), (AttemptNumber(2), 2));
        let sent = alloc.for_outside_scheduler(serde_json::value::to_raw_value(&jobspec).unwrap());
        let text = serde_json::to_string(&sent).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), plain);
        assert_eq!(serde_json::from_str::<AllocWhole>(&text).unwrap().id, AttemptId::first(JobId(7)));
    }

    #[test]
    fn a_free_with''',
'/// What it asks for.','/// The resources that it asks for.','/// What the scheduler says of it.',"/// The scheduler's answer.","/// What a scheduler says of a request. All","/// A scheduler's answer to a request. All",'/// What is given back, without','/// The resources that are given back, without','/// What the job asked for when it was submitted.',"/// The job's request, as it was submitted.",'/// What was added, on','/// The resources that were added, on')
sub('wire/src/proto/sched/query.rs','{JobId, Timestamp}','{Idset, JobId, Timestamp}','empty_body! {','''/// Ours: asks whether the nodes that are up, other than some, could run a job once they are idle.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CanRunElsewhere {
    /// The resources that the job asks for.
    pub jobspec: Arc<Demand>,
    /// The ranks to leave out.
    pub avoid: Idset,
}

/// The answer to [`CanRunElsewhere`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Elsewhere {
    /// Whether they could.
    pub can_run: bool,
}

empty_body! {''','rpc!(Feasibility =>','json_body!(CanRunElsewhere, Elsewhere);\nrpc!(CanRunElsewhere => Elsewhere, "sched.can-run-elsewhere");\nrpc!(Feasibility =>','When the job will start at the latest,','When the job is expected to start,',
'/// What the job asks for.','/// The resources that the job asks for.','/// All that is scheduled.','/// All resources that are scheduled.','/// What jobs hold.','/// The resources that jobs hold.','/// What the job needs of each',"/// The job's need of each",'/// What the amounts count, such as `B`, unless it is whole resources.','/// The unit of the amounts, such as `B`, unless they count whole resources.','/// What is wrong with the nodes, such','/// The reason why the nodes are of no use, such')
f='services/src/sched/alloc.rs'
sub(f,'use ferroflux_format::{JobId, Timestamp};','use ferroflux_format::Timestamp;\nuse ferroflux_job::AttemptId;','JobId','AttemptId','{GrowError, Job, Refusal','{Account, Decision, GrowError, Job, Refusal','Prioritize, Verdict','Prioritize, Restriction, Verdict',
'''        sched.apply(jobs.into_iter().map(|(id, priority)| Change::Prioritize(id, priority)))''','''        sched.apply(jobs.into_iter().map(|(id, priority)| Change::Prioritize(AttemptId::first(id), priority)))''',
'''match scheduler.set_end(id, unless_zero(expiration)) {
            true => Ok(Empty),
            false => Err(Error::not_found(format_args!("job {id} holds no resources"))),
        })''','''{
            if !scheduler.set_end(id, unless_zero(expiration)) {
                return Err(Error::not_found(format_args!("job {id} holds no resources")));
            }
            Ok(Empty)
        })''','''Alloc { id, priority, t_submit, jobspec: demand, readmit, .. }) => {
                    let job = Job { id, priority: priority.0, t_submit, demand };''','''Alloc { id, priority, userid, t_submit, jobspec, readmit, bank, estimate, avoid }) => {
                    let account = Account { user: userid, bank };
                    let job = Job { id, account, priority: priority.0, t_submit, demand: jobspec, estimate, avoid };''','self.deny(id, &refusal);','self.counters.denied += 1;\n self.outbox.answers.push(denial(id, &refusal));','self.outbox.answers.extend(scheduler.cancel(id).then_some(Answer { id, verdict: Verdict::Cancel }));','if scheduler.cancel(id) {\nself.outbox.answers.push(Answer { id, verdict: Verdict::Cancel });\n}','scheduler.prioritize(id, ','scheduler.prioritize(id.job, ','''                Change::Free(Free { id, resources, .. }) => {
                    resources.iter().for_each(|resources| scheduler.free_ranks(id, resources.ranks()));
                }
''','''                Change::Free(Free { id, resources: Some(resources), .. }) => scheduler.free_ranks(id, resources.ranks()),
                Change::Free(Free { resources: None, .. }) => {}
                Change::Restrict(Restriction { userid, rank, jobs }) => scheduler.restrict(userid, rank, jobs),
''','cx.reply(caller, Answer { id, verdict: Verdict::Deny(Some(Refusal::Duplicate.to_string())) });','cx.reply(caller, denial(id, &Refusal::Duplicate));','answer.id.kvs_key','answer.id.job.kvs_key','/// Outside a batch it is for the scheduler to commit R before it answers.','''fn denial(id: AttemptId, refusal: &Refusal) -> Answer {
    Answer { id, verdict: Verdict::Deny(Some(refusal.to_string())) }
}

/// Answers a request that came outside a batch. RFC 27 has the scheduler commit R before it does so.''')
between(f,'    pub(super) fn deny','    /// Starts the jobs','')
between(f,'        scheduler.schedule(cx','        if !singles','''        scheduler.schedule(cx.wall_time(), |decision| match decision {
            Decision::Start(start) => {
                self.counters.allocated += 1;
                let verdict = Verdict::Success { resources: Some(Arc::new(start.resources())), annotations: None };
                answers.push(Answer { id: start.id, verdict });
            }
            Decision::Deny(id, refusal) => {
                self.counters.denied += 1;
                answers.push(denial(id, &refusal));
            }
        });
''')
sub('services/src/sched/handshake.rs','let mut denied = update.shrink.map_or(Vec::new(), |ranks| scheduler.shrink(&ranks));','if let Some(ranks) = &update.shrink {\nscheduler.shrink(ranks);\n}','denied.extend(scheduler.change_properties(&update.property_add, &update.property_remove));','scheduler.change_properties(&update.property_add, &update.property_remove);','        denied.into_iter().for_each(|(id, refusal)| self.deny(id, &refusal));\n','','Raise { id, ','Raise { id: id.job, ')
sub('services/src/sched/query.rs','    Explain, Explanation','    CanRunElsewhere, Elsewhere, Explain, Explanation','    // A listing does not wait','''    methods.defer(Access::Owner, |sched, CanRunElsewhere { jobspec, avoid }, caller, cx| {
        sched.answer_with_jobs(caller, cx, move |scheduler, _| {
            Ok(Elsewhere { can_run: scheduler.can_run_elsewhere(&jobspec, &avoid) })
        })
    });
    // A listing does not wait''')
# tests
os.chdir('sched/tests/sched')
import glob
for t in glob.glob('*.rs'):
    s=open(t).read()
    if t!='support.rs': s=re.sub(r'JobId\((\w+)\)',r'attempt(\1)',s)
    s=re.sub(r'JobId(?!\()','AttemptId',s)
    s=s.replace('use ferroflux_format::AttemptId;','use ferroflux_job::AttemptId;').replace('use ferroflux_format::{Idset, AttemptId};','use ferroflux_format::Idset;')
    s=re.sub(r'\.explain\((\*?)(\w+(\(\d+\))?), ',r'.explain(\2.job, ',s)
    s=re.sub(r'\.prioritize\((\w+), ',r'.prioritize(\1.job, ',s)
    open(t,'w').write(s)
sub('support.rs','{Idset, AttemptId, Rank, Timestamp};','{Idset, JobId, Rank, Timestamp, UserId};\nuse ferroflux_job::AttemptId;','{Job, QueuePolicy','{Account, Decision, Job, QueuePolicy','pub fn ids(','''/// The first attempt of the job with this number.
pub fn attempt(job: u64) -> AttemptId {
    AttemptId::first(JobId(job))
}

/// A job of user 0 with the default priority.
pub fn job(id: AttemptId, demand: Demand) -> Job {
    let (account, demand) = (Account::of(UserId(0)), Arc::new(demand));
    Job { id, account, priority: 16, t_submit: EPOCH, demand, estimate: None, avoid: Idset::new() }
}

pub fn ids(''','    settings: Settings,\n    submitted','    /// The jobs that were denied while they waited, with the causes.\n    pub denied: Vec<(AttemptId, String)>,\n    settings: Settings,\n    submitted','BTreeMap::new(), settings','BTreeMap::new(), denied: Vec::new(), settings','|start| assert!(self.running.insert(start.id, start.resources()).is_none()));','''|decision| match decision {
            Decision::Start(start) => assert!(self.running.insert(start.id, start.resources()).is_none()),
            Decision::Deny(id, refusal) => self.denied.push((id, refusal.to_string())),
        });''','''        self.submitted += 1;
        let id = JobId(self.submitted);
        let job = Job { id, priority: 16, t_submit: self.now, demand: Arc::new(demand) };
''','''        self.try_submit_with(demand, |_| {})
    }

    /// Submits a job after `change` has been applied to it.
    pub fn try_submit_with(&mut self, demand: Demand, change: impl FnOnce(&mut Job)) -> Result<AttemptId, String> {
        self.submitted += 1;
        let mut job = Job { t_submit: self.now, ..job(attempt(self.submitted), demand) };
        change(&mut job);
        let id = job.id;
''','reasons(&[id]','reasons(&[id.job]')
sub('changes.rs','EPOCH, demand','EPOCH, attempt, demand')
between('changes.rs','    let denied = |','    site.scheduler.set_up(&ids("2")','''    site.scheduler.change_properties(&Properties::new(), &fast);
    site.scheduler.shrink(&ids("2"));
    site.pass();
    let lost_property = (second, "no node meets the constraint 'fast'".into());
    let lost_node = (wide, "the job asks for 3 nodes, but the instance has 2 nodes".into());
    assert_eq!(site.denied, [lost_property, lost_node]);
''')
sub('limits.rs','    let job = |id, demand: Demand| Job { id: attempt(id), priority: 16, t_submit: EPOCH, demand: Arc::new(demand) };\n','','job(90','job(attempt(90)','job(91','job(attempt(91)','use ferroflux_job::AttemptId;\n','','use std::sync::Arc;\n\n','')
sub('main.rs','mod arbitrary;\n','mod accounts;\nmod arbitrary;\nmod attempts;\n')
