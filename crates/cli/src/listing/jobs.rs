// SPDX-License-Identifier: MPL-2.0
//! `flux jobs`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, mem};

use anyhow::{Context, Result, ensure};
use ferroflux_client::Client;
use ferroflux_format::{JobSelector, Timestamp};
use ferroflux_job::{AttemptNumber, attempt_key};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::job_list::{Comparison, Counts, JobConstraint, JobFilter, JobStats, Moment, Wanted};
use ferroflux_wire::proto::resource::SchedStatusGet;
use serde::Serialize;

use super::arrays::{self, ArrayRow};
use super::columns::{CUTE, DEFAULT, DEPS, END_REASON, LONG};
use super::filter::{self, Statuses};
use super::named::{list_named, named_jobs};
use super::nested::{DEFAULT_THREADS, Instance, ListingQuery};
use super::row::JobRow;
use super::timeline::Timeline;
use crate::command::Run;
use crate::control::selection::{IndexOption, JobSelection};
use crate::output::{ColorOption, Format, NamedFormats, Style, safe, terminal_width, warning};
use ferroflux_client::job::{ArrayInfo, ListArrays};

const FORMATS: NamedFormats = NamedFormats {
    file: "flux-jobs",
    table: None,
    variable: "FLUX_JOBS_FORMAT_DEFAULT",
    builtin: &[DEFAULT, CUTE, LONG, DEPS, END_REASON],
};

/// The default format for the jobs of an array.
const ARRAY_JOBS_FORMAT: &str = "{id.f58:>12} +:{index:>5} {name:<10.10+} {status_abbrev:>2.2} {contextual_time!F:>8h} ?+:{input:<5} {contextual_info}";

const PLAIN_TABLE_JOBS: usize = 1000;

/// List jobs: by default your own that wait or run
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  flux jobs -a
  flux jobs --arrays
  flux jobs --filter=failed @ƒ2x8Tq
  flux jobs --filter=failed --since=-2h --format=endreason
  flux jobs -no '{id} {name:<12} {runtime!H} {nodelist}'")]
pub struct JobsArgs {
    /// Include inactive jobs
    #[arg(short = 'a')]
    all_states: bool,
    /// Include the jobs of every user
    #[arg(short = 'A')]
    all_users: bool,
    /// List the jobs of this user, or of `all`
    #[arg(short, long, value_name = "NAME|UID")]
    user: Option<String>,
    /// List jobs with these states or results, such as pending, running, inactive, completed or failed
    #[arg(short, long, value_name = "STATE|RESULT,...")]
    filter: Vec<Statuses>,
    /// List jobs with this name
    #[arg(long)]
    name: Option<String>,
    /// List jobs in these queues
    #[arg(short, long, value_name = "QUEUE,...", value_delimiter = ',')]
    queue: Vec<String>,
    /// List jobs that were given any of these hosts or ranks; implies -A
    #[arg(short, long, value_name = "HOSTS|RANKS")]
    include: Option<String>,
    /// List jobs that have been active since a time, such as -6h or yesterday; implies -a
    #[arg(long, value_name = "WHEN", allow_hyphen_values = true, value_parser = filter::past_time)]
    since: Option<Timestamp>,
    /// List no more than N jobs; 0 is no limit [default: 1000, but all with -n, -o, --json or --timeline]
    #[arg(short, long, value_name = "N")]
    count: Option<usize>,
    /// A format string or the name of one; `help` lists the names
    #[arg(short = 'o', long, value_name = "NAME|FORMAT")]
    format: Option<String>,
    /// Sort by these fields; a leading - reverses one
    #[arg(long, value_name = "KEY,...", allow_hyphen_values = true)]
    sort: Option<String>,
    /// Print no headings, and no warning that --count left jobs out
    #[arg(short, long, alias = "suppress-header")]
    no_header: bool,
    /// Cut lines at N columns, or without N at the width of the terminal
    #[arg(short, long, value_name = "N", num_args = 0..=1, default_missing_value = "0", allow_negative_numbers = true)]
    width: Option<isize>,
    #[command(flatten)]
    color: ColorOption,
    /// Print JSON
    #[arg(long, conflicts_with_all = ["stats", "stats_only"])]
    json: bool,
    /// Draw the jobs over nodes and time, in a file, or on standard output for -; implies -a
    #[arg(long, value_name = "FILE.svg", conflicts_with_all = ["json", "format", "stats", "stats_only", "recursive", "recurse_all"])]
    timeline: Option<PathBuf>,
    /// Print the numbers of jobs first
    #[arg(long)]
    stats: bool,
    /// Print only the numbers of jobs, and fail if none is active
    #[arg(long)]
    stats_only: bool,
    /// Also list the jobs inside jobs that are instances
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Like -R, and try the instances of other users too
    #[arg(long)]
    recurse_all: bool,
    /// With -R, go no more than N levels down
    #[arg(short = 'L', long, value_name = "N")]
    level: Option<usize>,
    /// Visit up to N instances at a time
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// List arrays, a line for each, in place of their jobs
    #[arg(long, conflicts_with_all = [
        "filter", "queue", "include", "timeline", "stats", "stats_only", "recursive", "recurse_all", "index"
    ])]
    arrays: bool,
    #[command(flatten)]
    index: IndexOption,
    /// List only these jobs; @JOBID is all of an array, or those of it that the options choose
    #[arg(value_name = "JOBID")]
    ids: Vec<JobSelector>,
}

impl Run for JobsArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        if self.arrays {
            return self.list_arrays();
        }
        let selection = self.index.select(&self.ids)?;
        let has_own_default = env::var_os(FORMATS.variable).is_some_and(|format| !format.is_empty());
        let default = (selection.has_arrays() && !has_own_default).then_some(ARRAY_JOBS_FORMAT);
        let Some(mut format) = FORMATS.select::<JobRow>(self.format.as_deref().or(default))? else {
            return Ok(ExitCode::SUCCESS);
        };
        if let Some(keys) = &self.sort {
            format.set_sort_keys(keys)?;
        }
        let mut flux = Client::connect()?;
        let queues = filter::with_virtual_queues(&mut flux, &self.queue)?;
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        if self.stats || self.stats_only {
            let counts = counts_of(&flux.job_stats()?, &queues);
            writeln!(out, "{}, {} inactive purged", summary(&counts), counts.inactive_purged)?;
            if self.stats_only {
                out.flush()?;
                return Ok(u8::from(counts.pending() + counts.running() == 0).into());
            }
        }
        let query = self.query(&format, &queues, &selection)?;
        if let Some(path) = &self.timeline {
            return self
                .draw_timeline(&mut flux, &query, &selection, path)
                .map(|()| ExitCode::SUCCESS);
        }
        let has_plain_ids = selection.plain_ids().next().is_some();
        if self.count() == 0 && !has_plain_ids && !self.json && query.levels == 0 && format.can_stream() {
            self.stream(&mut flux, &query, &selection, &format, &mut out)?;
            out.flush()?;
            return Ok(ExitCode::SUCCESS);
        }
        let (mut rows, truncated) = list(&mut flux, &query, &selection)?;
        if self.json {
            self.write_json(&format, &mut rows, &selection, &mut out)?;
        } else {
            JobTable {
                options: &self,
                format,
                queues,
            }
            .write(&mut rows, truncated, "", &mut out)?;
        }
        out.flush()?;
        Ok(u8::from(rows.is_empty() && has_plain_ids).into())
    }
}

impl JobsArgs {
    /// The most jobs to list, or 0 for all. Only the plain table has a limit by default: a person reads that, and sees
    /// the warning below it. A program that reads any other form would mistake a part for the whole.
    fn count(&self) -> usize {
        let is_plain_table = !self.no_header && self.format.is_none() && !self.json && self.timeline.is_none();
        self.count.unwrap_or(if is_plain_table { PLAIN_TABLE_JOBS } else { 0 })
    }

    fn query(
        &self,
        format: &Format<JobRow>,
        queues: &BTreeSet<String>,
        selection: &JobSelection,
    ) -> Result<ListingQuery> {
        let recursive = self.recursive || self.recurse_all;
        let chooses = !self.filter.is_empty() || self.user.is_some() || self.name.is_some() || self.since.is_some();
        if selection.plain_ids().next().is_some()
            && !recursive
            && (chooses || self.include.is_some() || !queues.is_empty())
        {
            warning!("flux-jobs: warning: the options that choose jobs don't apply to jobs that are named by id");
        }
        let since = self.since.unwrap_or(Timestamp::ZERO);
        let filter = JobFilter {
            max_entries: self.count(),
            since,
            constraint: self.constraint(queues, selection.has_arrays())?,
        };
        let mut query = ListingQuery::for_fields(filter, format.fields());
        query.reasons |= self.json;
        query.stats |= self.stats && recursive;
        query.levels = if recursive { self.level.unwrap_or(usize::MAX) } else { 0 };
        query.all_users = self.recurse_all;
        query.threads = self.threads.map_or(DEFAULT_THREADS, NonZeroUsize::get);
        Ok(query)
    }

    /// The jobs of a named array are listed whatever their state and user, unless an option says otherwise.
    fn constraint(&self, queues: &BTreeSet<String>, has_arrays: bool) -> Result<JobConstraint> {
        if self.all_states && !self.filter.is_empty() {
            warning!("flux-jobs: warning: --filter chooses the states, so -a has no effect");
        }
        let default = if self.all_states || has_arrays || self.since.is_some() || self.timeline.is_some() {
            Statuses::ALL
        } else {
            Statuses::ACTIVE
        };
        let everyone = self.all_users || ((self.include.is_some() || has_arrays) && self.user.is_none());
        let user = filter::of_user(if everyone { Some("all") } else { self.user.as_deref() })?;
        let statuses = Statuses::union_or(&self.filter, default);
        let statuses = if has_arrays { statuses.in_array() } else { statuses };
        let mut terms = vec![user, statuses.constraint()];
        terms.extend(self.name.clone().map(|name| JobConstraint::Names([name].into())));
        terms.extend((!queues.is_empty()).then(|| JobConstraint::Queues(queues.clone())));
        terms.extend(self.include.as_deref().map(filter::on_targets).transpose()?);
        Ok(JobConstraint::And(terms))
    }

    fn style(&self, header: bool) -> Style {
        let width = self.width.and_then(|width| {
            if width == 0 {
                terminal_width()
            } else {
                width.try_into().ok()
            }
        });
        Style {
            header: header && !self.no_header,
            color: self.color.enabled(),
            width,
        }
    }

    fn draw_timeline(
        &self,
        flux: &mut Client,
        query: &ListingQuery,
        selection: &JobSelection,
        path: &Path,
    ) -> Result<()> {
        let is_svg = path
            .extension()
            .is_none_or(|extension| extension.eq_ignore_ascii_case("svg"));
        ensure!(
            is_svg,
            "{}: the timeline is drawn only as SVG, so name a .svg file",
            path.display()
        );
        let mut query = query.clone();
        // Jobs that wait are not drawn, so they must not use up the count.
        let has_started = JobConstraint::Time(Moment::Run, Comparison::After, Timestamp::ZERO);
        query.filter.constraint = JobConstraint::And(vec![query.filter.constraint, has_started]);
        let (rows, truncated) = list(flux, &query, selection)?;
        if truncated {
            warning!(
                "flux-jobs: warning: drawing only {} jobs; --count=0 draws them all",
                self.count()
            );
        }
        let machine = flux.call(&SchedStatusGet)?.all.without_scheduling();
        let read_r = |row: &JobRow, number: AttemptNumber| {
            let is_past = usize::from(number.0) < row.job.past_attempts.len();
            let key = if is_past {
                attempt_key(number, "R")
            } else {
                "R".to_owned()
            };
            ResourceSet::from_json(&flux.job_key(row.job.id, &key).ok()?).ok()
        };
        let timeline =
            Timeline::new(&rows, &machine, read_r).context("there is nothing to draw: none of the jobs has started")?;
        if path == Path::new("-") {
            return Ok(io::stdout().write_all(timeline.to_string().as_bytes())?);
        }
        std::fs::write(path, timeline.to_string()).with_context(|| path.display().to_string())
    }

    /// Prints jobs as they arrive, so that any number take little memory.
    fn stream(
        &self,
        flux: &mut Client,
        query: &ListingQuery,
        selection: &JobSelection,
        format: &Format<JobRow>,
        out: &mut impl Write,
    ) -> Result<()> {
        let style = self.style(false);
        if !selection.is_empty() {
            // The headings wait for the first jobs, so that a wrong id prints none.
            let mut header = true;
            list_named(flux, selection, &query.filter, query, |mut rows| {
                format.write(&mut rows, self.style(mem::take(&mut header)), out)
            })?;
            return Ok(());
        }
        format.write(&mut [], self.style(true), out)?;
        flux.fetch_job_pages(Wanted::Filter(query.filter.clone()), query.reasons, |jobs| {
            format.write(&mut query.visit_instances(jobs), style, out)
        })
    }

    fn write_json(
        &self,
        format: &Format<JobRow>,
        rows: &mut [JobRow],
        selection: &JobSelection,
        out: &mut impl Write,
    ) -> Result<()> {
        #[derive(Serialize)]
        struct Listing<'a> {
            jobs: &'a [JobRow],
        }
        if self.sort.is_some() {
            format.sort(rows);
        }
        match (selection.is_one_job(), &*rows) {
            (true, []) => {}
            (true, [only]) => safe::write_json(out, only)?,
            (_, jobs) => safe::write_json(out, &Listing { jobs })?,
        }
        Ok(())
    }

    /// `flux jobs --arrays`.
    fn list_arrays(&self) -> Result<ExitCode> {
        let Some(mut format) = arrays::FORMATS.select::<ArrayRow>(self.format.as_deref())? else {
            return Ok(ExitCode::SUCCESS);
        };
        if let Some(keys) = &self.sort {
            format.set_sort_keys(keys)?;
        }
        let (mut rows, unknown) = self.fetch_arrays(&mut Client::connect()?)?;
        let is_truncated = self.count() > 0 && rows.len() > self.count();
        if is_truncated {
            rows.truncate(self.count());
        }
        if self.json {
            format.sort(&mut rows);
            safe::write_json(&mut io::stdout().lock(), &BTreeMap::from([("arrays", &rows)]))?;
        } else {
            format.print(&mut rows, self.style(true))?;
        }
        if is_truncated && !self.no_header {
            warning!(
                "flux-jobs: warning: output truncated at {} arrays; --count=0 lists them all",
                self.count()
            );
        }
        Ok(u8::from(unknown > 0).into())
    }

    /// The arrays that the options choose, and how many of the named jobs are in none.
    fn fetch_arrays(&self, flux: &mut Client) -> Result<(Vec<ArrayRow>, usize)> {
        let (mut found, mut unknown) = (Vec::<ArrayInfo>::new(), 0);
        for id in self.ids.iter().map(|selector| selector.id()) {
            match flux.array_of(id)? {
                Some(array) => found.push(array),
                None => {
                    warning!("flux-jobs: no array has the job {id}");
                    unknown += 1;
                }
            }
        }
        let mut seen = BTreeSet::new();
        found.retain(|array| seen.insert(array.id));
        if self.ids.is_empty() {
            let user = if self.all_users {
                Some("all")
            } else {
                self.user.as_deref()
            };
            let is_filtered_here = self.name.is_some() || self.since.is_some();
            found = flux.arrays(&ListArrays {
                ids: None,
                userid: filter::of_user(user)?.sole_user(),
                only_active: !self.all_states && self.since.is_none(),
                max_entries: (self.count() > 0 && !is_filtered_here).then(|| self.count().saturating_add(1)),
            })?;
            found.retain(|array| {
                self.name.as_ref().is_none_or(|name| *name == array.name)
                    && array.t_inactive.zip(self.since).is_none_or(|(end, since)| end > since)
            });
        }
        let now = Timestamp::now();
        Ok((
            found.into_iter().map(|array| ArrayRow { array, now }).collect(),
            unknown,
        ))
    }
}

/// The jobs that are named, or else those that pass the query's filter, and whether there are more.
fn list(flux: &mut Client, query: &ListingQuery, selection: &JobSelection) -> Result<(Vec<JobRow>, bool)> {
    if selection.is_empty() {
        Ok(query.list(flux)?)
    } else {
        named_jobs(flux, selection, &query.filter, query)
    }
}

/// The counts of `queues` together, or with none those of the instance.
fn counts_of(stats: &JobStats, queues: &BTreeSet<String>) -> Counts {
    let mut counts = if queues.is_empty() {
        stats.all
    } else {
        Counts::default()
    };
    for queue in stats.queues.iter().filter(|queue| queues.contains(&queue.name)) {
        counts += queue.counts;
    }
    counts
}

fn summary(counts: &Counts) -> String {
    let (running, failed, pending) = (counts.running(), counts.unsuccessful(), counts.pending());
    format!(
        "{running} running, {} completed, {failed} failed, {pending} pending",
        counts.successful
    )
}

struct JobTable<'a> {
    options: &'a JobsArgs,
    format: Format<JobRow>,
    queues: BTreeSet<String>,
}

impl JobTable<'_> {
    /// Writes the jobs of the instance at `path`, and then those of the instances among them.
    fn write(&self, rows: &mut [JobRow], truncated: bool, path: &str, out: &mut impl Write) -> Result<()> {
        let JobsArgs { no_header, ids, .. } = self.options;
        let header = path.is_empty() && (ids.is_empty() || !rows.is_empty());
        self.format.write(rows, self.options.style(header), out)?;
        if truncated && !no_header {
            out.flush()?;
            warning!(
                "flux-jobs: warning: output truncated at {} jobs; --count=0 lists them all",
                self.options.count()
            );
        }
        for row in rows {
            let Some(Instance {
                jobs: Some(jobs),
                stats,
                truncated,
                ..
            }) = row.instance.as_deref_mut()
            else {
                continue;
            };
            let path = format!("{path}{}", row.job.id);
            writeln!(out, "\n{path}:")?;
            if let Some(stats) = stats.as_ref().filter(|_| self.options.stats) {
                writeln!(out, "{}", summary(&counts_of(stats, &self.queues)))?;
            }
            self.write(jobs, *truncated, &format!("{path}/"), out)?;
        }
        Ok(())
    }
}
