// SPDX-License-Identifier: MPL-2.0
//! `flux usage`: the node, core and GPU hours of jobs, summed by group.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ferroflux_client::{Client, Pending};
use ferroflux_format::{JobId, JobSelector, Timestamp, eventlog, json};
use ferroflux_job::{AttemptNumber, attempt_key};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::job_info::{Lookup, R_HISTORY};
use ferroflux_wire::proto::job_list::{AttemptSpan, Comparison, JobConstraint, JobFilter, JobInfo, Moment, Wanted};
use ferroflux_wire::{Bytes, Errno, Json};

use super::filter;
use super::named::list_named;
use super::nested::ListingQuery;
use super::row::username;
use crate::command::Run;
use crate::control::selection::IndexOption;
use crate::output::{Builtin, Column, NamedFormats, Row, Style, warning};

const FORMATS: NamedFormats = NamedFormats {
    file: "flux-usage",
    table: None,
    variable: "FLUX_USAGE_FORMAT_DEFAULT",
    builtin: &[Builtin {
        name: "default",
        description: "Jobs and hours",
        format: "?+:{user:<8} ?+:{queue:<8} ?+:{bank:<8} ?+:{name:<8} {njobs:>8} {node_hours:>12.2f} \
                 {core_hours:>12.2f} {gpu_hours:>12.2f}",
    }],
};

/// How many jobs' records are asked for at a time.
const LOOKUP_SLICE: usize = 512;

/// Sum the node, core and GPU hours of jobs that run or have run
///
/// Each attempt of a job counts from its allocation until its tasks have ended. Jobs that were purged are not counted.
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux usage\n  flux usage --by=queue,name --since=-7d")]
pub struct SumUsage {
    /// The keys to group jobs by
    #[arg(short, long, value_name = "KEY,...", value_delimiter = ',', default_value = "user")]
    by: Vec<GroupKey>,
    /// Count only the time after this, such as -7d or 2031-01-01
    #[arg(long, value_name = "WHEN", allow_hyphen_values = true, value_parser = filter::past_time)]
    since: Option<Timestamp>,
    /// Count only the time before this
    #[arg(long, value_name = "WHEN", allow_hyphen_values = true, value_parser = filter::past_time)]
    until: Option<Timestamp>,
    /// Count only this user's jobs
    #[arg(short, long, default_value = "all")]
    user: String,
    /// Count only the jobs of these queues
    #[arg(short, long, value_name = "QUEUE,...", value_delimiter = ',')]
    queue: Vec<String>,
    /// A format string, or the name of one; `help` lists the names
    #[arg(short = 'o', long)]
    format: Option<String>,
    /// Leave out the headings
    #[arg(short, long)]
    no_header: bool,
    #[command(flatten)]
    index: IndexOption,
    /// Count only these jobs; @JOBID is all of an array
    #[arg(value_name = "JOBID")]
    ids: Vec<JobSelector>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum GroupKey {
    User,
    Queue,
    Bank,
    Name,
    /// One total
    None,
}

/// The values that the jobs of a line share. A key that they are not grouped by is `None`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct UsageGroup {
    user: Option<&'static str>,
    queue: Option<String>,
    bank: Option<String>,
    name: Option<String>,
}

#[derive(Default)]
struct UsageLine {
    group: UsageGroup,
    jobs: u64,
    /// Of nodes, cores and GPUs.
    hours: [f64; 3],
}

impl Row for UsageLine {
    const COLUMNS: &'static [Column<Self>] = &[
        Column::new("user", "USER", |line| line.group.user.into()),
        Column::new("queue", "QUEUE", |line| line.group.queue.as_deref().into()),
        Column::new("bank", "BANK", |line| line.group.bank.as_deref().into()),
        Column::new("name", "NAME", |line| line.group.name.as_deref().into()),
        Column::new("njobs", "JOBS", |line| line.jobs.into()),
        Column::new("node_hours", "NODE-HOURS", |line| line.hours[0].into()),
        Column::new("core_hours", "CORE-HOURS", |line| line.hours[1].into()),
        Column::new("gpu_hours", "GPU-HOURS", |line| line.hours[2].into()),
    ];
}

/// The numbers of nodes, cores and GPUs that an attempt held from some time on.
type Holding = (Timestamp, [f64; 3]);

/// The sums so far.
struct Sums<'a> {
    by: &'a [GroupKey],
    since: Timestamp,
    until: Timestamp,
    lines: BTreeMap<UsageGroup, UsageLine>,
    /// Jobs whose R the caller may not read.
    unread: u64,
}

impl Sums<'_> {
    /// The part of an attempt's run that counts, unless it has none.
    fn counted_part(&self, attempt: &AttemptSpan) -> Option<(Timestamp, Timestamp)> {
        let (start, end) = (
            attempt.t_run.max(self.since),
            attempt.t_cleanup.unwrap_or(self.until).min(self.until),
        );
        (start <= end).then_some((start, end))
    }

    /// A listing has neither an attempt's GPUs nor its size before a resize, so those are read from its keys.
    fn add_all(&mut self, flux: &mut Client, jobs: &[JobInfo]) -> Result<()> {
        let mut asked = Vec::with_capacity(jobs.len());
        for job in jobs {
            for (number, attempt) in (0..=u16::MAX).map(AttemptNumber).zip(job.attempt_spans()) {
                let Some(part) = self.counted_part(&attempt) else {
                    continue;
                };
                // flux-core does not count attempts, and has only the plain keys.
                let key = |name: &str| {
                    if job.attempts.is_some() {
                        attempt_key(number, name)
                    } else {
                        name.to_owned()
                    }
                };
                let lookups = [
                    KeyLookup::send(flux, job.id, key("R"))?,
                    KeyLookup::send(flux, job.id, key(R_HISTORY))?,
                ];
                asked.push((job, attempt, part, lookups));
            }
        }
        let mut previous = None;
        for (job, attempt, part, [resources, history]) in asked {
            let is_new_job = previous.replace(job.id) != Some(job.id);
            let holdings = match (resources.wait(flux)?, history.wait(flux)?) {
                (_, Some(history)) => holdings_of(&history),
                (Some(resources), None) => holding_of(&resources),
                (None, None) => {
                    self.unread += u64::from(is_new_job);
                    Ok(vec![(
                        Timestamp::ZERO,
                        [attempt.nnodes as f64, attempt.ncores as f64, 0.0],
                    )])
                }
            };
            let line = self.line_of(job);
            line.jobs += u64::from(is_new_job);
            line.add(
                part,
                &holdings.with_context(|| format!("the R of job {} is damaged", job.id))?,
            );
        }
        Ok(())
    }

    fn line_of(&mut self, job: &JobInfo) -> &mut UsageLine {
        let wanted = |key, value: &Option<String>| value.as_ref().filter(|_| self.by.contains(&key)).cloned();
        let group = UsageGroup {
            user: self.by.contains(&GroupKey::User).then(|| username(job.userid)),
            queue: wanted(GroupKey::Queue, &job.queue),
            bank: wanted(GroupKey::Bank, &job.bank),
            name: wanted(GroupKey::Name, &job.name),
        };
        self.lines.entry(group.clone()).or_insert_with(|| UsageLine {
            group,
            ..UsageLine::default()
        })
    }
}

impl UsageLine {
    /// Adds the hours of one attempt from `start` to `end`. Each holding lasts until the next.
    fn add(&mut self, (start, end): (Timestamp, Timestamp), holdings: &[Holding]) {
        let ends = holdings.iter().skip(1).map(|&(from, _)| from).chain([end]);
        for (&(from, counts), to) in holdings.iter().zip(ends) {
            let hours = to.min(end).since(from.max(start)).as_secs_f64() / 3600.0;
            for (sum, count) in self.hours.iter_mut().zip(counts) {
                *sum += hours * count;
            }
        }
    }
}

/// A lookup of one key that has been sent.
struct KeyLookup {
    id: JobId,
    key: String,
    pending: Pending<Lookup>,
}

impl KeyLookup {
    fn send(flux: &mut Client, id: JobId, key: String) -> Result<Self> {
        Ok(KeyLookup {
            id,
            pending: flux.queue(&Lookup::one(id, &key, 0))?,
            key,
        })
    }

    /// The value, unless the key is missing or the caller may not read it.
    fn wait(self, flux: &mut Client) -> Result<Option<Bytes>> {
        match flux.wait(&self.pending) {
            Err(error) if matches!(error.errno, Errno::ENOENT | Errno::EPERM) => Ok(None),
            Err(error) if error.errno == Errno::EFBIG => Ok(Some(flux.job_key_without_updates(self.id, &self.key)?)),
            found => Ok(Some(found?.take(&self.key)?)),
        }
    }
}

/// An R without its graph, which may take hundreds of megabytes and says nothing more of the counts.
#[derive(serde::Deserialize, serde::Serialize)]
struct WithoutGraph {
    version: Json,
    execution: Json,
}

fn counts(resources: &WithoutGraph) -> Result<[f64; 3]> {
    let set = ResourceSet::from_json(&serde_json::to_vec(resources)?)?;
    Ok([set.node_count() as f64, set.core_count() as f64, set.gpu_amount()])
}

fn holding_of(resources: &[u8]) -> Result<Vec<Holding>> {
    Ok(vec![(
        Timestamp::ZERO,
        counts(&json::parse(resources.strip_suffix(b"\0").unwrap_or(resources))?)?,
    )])
}

fn holdings_of(history: &[u8]) -> Result<Vec<Holding>> {
    #[derive(serde::Deserialize)]
    struct Held {
        #[serde(rename = "R")]
        resources: WithoutGraph,
    }
    let holding = |line| {
        let entry = eventlog::RawEntry::parse(line)?;
        Ok((entry.timestamp, counts(&entry.context_as::<Held>()?.resources)?))
    };
    eventlog::lines(history).map(holding).collect()
}

impl Run for SumUsage {
    fn run(self) -> Result<ExitCode> {
        let Some(format) = FORMATS.select(self.format.as_deref())? else {
            return Ok(ExitCode::SUCCESS);
        };
        let (since, until) = (
            self.since.unwrap_or(Timestamp::ZERO),
            self.until.unwrap_or_else(Timestamp::now),
        );
        ensure!(since <= until, "--since is later than --until");
        let (mut listing, mut records) = (Client::connect()?, Client::connect()?);
        let has_run = JobConstraint::Time(Moment::Run, Comparison::After, Timestamp::ZERO);
        let mut terms = vec![has_run, filter::of_user(Some(&self.user))?];
        if !self.queue.is_empty() {
            terms.push(JobConstraint::Queues(filter::with_virtual_queues(
                &mut listing,
                &self.queue,
            )?));
        }
        let mut sums = Sums {
            by: &self.by,
            since,
            until,
            lines: BTreeMap::new(),
            unread: 0,
        };
        let filter = JobFilter {
            max_entries: 0,
            since,
            constraint: JobConstraint::And(terms),
        };
        let mut add_page = |page: Vec<JobInfo>| {
            page.chunks(LOOKUP_SLICE)
                .try_for_each(|jobs| sums.add_all(&mut records, jobs))
        };
        let selection = self.index.select(&self.ids)?;
        if selection.is_empty() {
            listing.fetch_job_pages(Wanted::Filter(filter), false, add_page)?;
        } else {
            list_named(&mut listing, &selection, &filter, &ListingQuery::default(), |rows| {
                add_page(rows.into_iter().map(|row| row.job).collect())
            })?;
        }
        let mut lines: Vec<_> = sums.lines.into_values().collect();
        lines.sort_by(|a, b| b.hours[1].total_cmp(&a.hours[1]));
        let style = Style {
            header: !self.no_header,
            ..Style::default()
        };
        format.print(&mut lines, style)?;
        if sums.unread > 0 {
            warning!(
                "flux-usage: the GPUs of {} jobs are left out: you cannot read their R",
                sums.unread
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}
