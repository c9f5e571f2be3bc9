// SPDX-License-Identifier: MPL-2.0
//! `flux pgrep` and `flux pkill`.

use std::ops::RangeInclusive;
use std::process::ExitCode;
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use ferroflux_client::{Client, Errno};
use ferroflux_format::JobId;
use ferroflux_job::Exception;
use ferroflux_wire::proto::job_list::{JobConstraint, JobFilter, JobInfo};
use ferroflux_wire::proto::job_manager::Raise;
use regex_lite::Regex;

use super::columns::{DEFAULT, DEPS, LONG};
use super::filter::{self, Statuses};
use super::nested::ListingQuery;
use super::row::JobRow;
use crate::command::Run;
use crate::output::{Builtin, NamedFormats, Style, counted, warning};

/// Exit code 1 means that no job matched.
const USAGE_EXIT_CODE: u8 = 2;

const FORMATS: NamedFormats = NamedFormats {
    file: "flux-jobs",
    table: None,
    variable: "FLUX_PGREP_FORMAT_DEFAULT",
    builtin: &[
        Builtin {
            name: "default",
            description: "Only the ids",
            format: "{id.f58}",
        },
        Builtin {
            name: "full",
            ..DEFAULT
        },
        LONG,
        DEPS,
    ],
};

#[derive(Clone)]
enum Expression {
    Name(Regex),
    Ids(RangeInclusive<JobId>),
}

impl FromStr for Expression {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((first, last)) = text.split_once("..")
            && let (Ok(first), Ok(last)) = (first.parse::<JobId>(), last.parse())
        {
            ensure!(first <= last, "the range of job ids runs backwards");
            return Ok(Expression::Ids(first..=last));
        }
        let pattern = text.strip_prefix("name:").unwrap_or(text);
        Regex::new(pattern)
            .map(Expression::Name)
            .map_err(|error| anyhow!("not a regular expression: {error}"))
    }
}

impl Expression {
    fn matches(&self, job: &JobInfo) -> bool {
        match self {
            Expression::Name(pattern) => pattern.is_match(job.name.as_deref().unwrap_or_default()),
            Expression::Ids(ids) => ids.contains(&job.id),
        }
    }
}

/// Which jobs both commands look for.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct Search {
    /// Include the jobs of every user
    #[arg(short = 'A')]
    all_users: bool,
    /// Look among the jobs of this user, or of `all`
    #[arg(short, long, value_name = "NAME|UID")]
    user: Option<String>,
    /// Look among jobs with these states or results [default: pending,running]
    #[arg(short, long, value_name = "STATE|RESULT,...")]
    filter: Vec<Statuses>,
    /// Look among jobs in these queues
    #[arg(short, long, value_name = "QUEUE,...", value_delimiter = ',')]
    queue: Vec<String>,
    /// Take only the first N jobs that match [default: all]
    #[arg(short, long, value_name = "N", default_value = "0", hide_default_value = true)]
    count: usize,
    /// Look among only the first N jobs [default: all]
    #[arg(long, value_name = "N", default_value = "0", hide_default_value = true)]
    max_entries: usize,
    /// A regular expression for the name, or a range FIRST..LAST of ids; a job must match all. `name:` before one
    /// makes it a pattern
    #[arg(value_name = "EXPRESSION", required = true)]
    expressions: Vec<Expression>,
}

impl Search {
    /// The jobs that match, with the details that `fields` need.
    fn run<'a>(
        &self,
        flux: &mut Client,
        program: &str,
        default: Statuses,
        fields: impl IntoIterator<Item = &'a str>,
    ) -> Result<Vec<JobRow>> {
        let user = filter::of_user(if self.all_users {
            Some("all")
        } else {
            self.user.as_deref()
        })?;
        let mut terms = vec![user, Statuses::union_or(&self.filter, default).constraint()];
        let queues = filter::with_virtual_queues(flux, &self.queue)?;
        terms.extend((!queues.is_empty()).then_some(JobConstraint::Queues(queues)));
        let filter = JobFilter {
            max_entries: self.max_entries,
            constraint: JobConstraint::And(terms),
            ..JobFilter::default()
        };
        let (mut rows, _) = ListingQuery::for_fields(filter, fields).list(flux)?;
        rows.retain(|row| self.expressions.iter().all(|expression| expression.matches(&row.job)));
        if self.count > 0 && rows.len() > self.count {
            warning!(
                "{program}: warning: taking {} of {} jobs; --count=0 takes them all",
                self.count,
                rows.len()
            );
            rows.truncate(self.count);
        }
        Ok(rows)
    }
}

/// Find jobs by name or by a range of ids; fail if there are none
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux pgrep '^sim-[0-9]+$'\n  flux pgrep -a --format=full $first..$last")]
pub struct Pgrep {
    /// Include inactive jobs
    #[arg(short = 'a')]
    all_states: bool,
    #[command(flatten)]
    search: Search,
    /// A format string of `flux jobs` or the name of one; `help` lists the names
    #[arg(short = 'o', long, value_name = "NAME|FORMAT")]
    format: Option<String>,
    /// Print no headings
    #[arg(short, long, alias = "suppress-header")]
    no_header: bool,
}

impl Run for Pgrep {
    const USAGE_EXIT_CODE: u8 = USAGE_EXIT_CODE;

    fn run(self) -> Result<ExitCode> {
        let Some(format) = FORMATS.select::<JobRow>(self.format.as_deref())? else {
            return Ok(ExitCode::SUCCESS);
        };
        let default = if self.all_states {
            Statuses::ALL
        } else {
            Statuses::ACTIVE
        };
        let mut rows = self
            .search
            .run(&mut Client::connect()?, "flux-pgrep", default, format.fields())?;
        if rows.is_empty() {
            return Ok(ExitCode::FAILURE);
        }
        let only_ids = format.fields().eq(["id.f58"]);
        let style = Style {
            header: !self.no_header && !only_ids,
            ..Style::default()
        };
        format.print(&mut rows, style)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Cancel jobs by name or by a range of ids; fail if there are none
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux pkill --wait '^sim-'")]
pub struct Pkill {
    #[command(flatten)]
    search: Search,
    /// Wait until the jobs are inactive
    #[arg(short, long)]
    wait: bool,
}

impl Run for Pkill {
    const USAGE_EXIT_CODE: u8 = USAGE_EXIT_CODE;

    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let ids: Vec<_> = self
            .search
            .run(&mut flux, "flux-pkill", Statuses::ACTIVE, [])?
            .iter()
            .map(|row| row.job.id)
            .collect();
        // The jobs that wait come first, so none starts in the place of one that is canceled.
        let cancel = |&id| {
            flux.queue(&Raise {
                id,
                exception: Exception::fatal(Exception::CANCEL, "flux-pkill"),
            })
        };
        let requests = ids.iter().map(cancel).collect::<Result<Vec<_>, _>>()?;
        let (mut canceled, mut refused) = (Vec::new(), false);
        for (&id, request) in ids.iter().zip(&requests) {
            match flux.wait(request) {
                Ok(_) => canceled.push(id),
                // It has ended meanwhile, perhaps with a job that it depended on.
                Err(error) if error.errno == Errno::ENOENT => {}
                Err(error) => {
                    warning!("flux-pkill: {id}: {error}");
                    refused = true;
                }
            }
        }
        if !ids.is_empty() {
            warning!("flux-pkill: Canceled {}", counted(canceled.len(), "job"));
        }
        for &id in canceled.iter().filter(|_| self.wait) {
            match flux.job_outcome(id) {
                Err(error) if error.errno != Errno::ENOENT => return Err(error.into()),
                _ => {}
            }
        }
        Ok(u8::from(refused || ids.is_empty()).into())
    }
}
