// SPDX-License-Identifier: MPL-2.0
//! `flux pstree`.

use std::collections::HashMap;
use std::env;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use ferroflux_client::Client;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::State;
use ferroflux_wire::proto::job_list::{JobConstraint, JobFilter, JobInfo};

use super::filter::{self, Statuses};
use super::named::named_jobs;
use super::nested::{Instance, ListingQuery};
use super::row::JobRow;
use crate::command::Run;
use crate::control::selection::IndexOption;
use crate::control::targets::myself;
use crate::output::{Format, Style, terminal_width};
use ferroflux_format::JobSelector;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Details {
    Default,
    Resources,
    Progress,
    Stats,
}

impl Details {
    fn format(self) -> &'static str {
        match self {
            Details::Default => {
                "{id.f58:>12} {username:<8.8} {status_abbrev:>2.2} {ntasks:>6} {nnodes:>6h} {runtime!F:>8}"
            }
            Details::Resources => {
                "{id.f58:>12} {instance.resources.all.nnodes:>5} {instance.resources.allocated.nnodes:>5} \
                 {instance.resources.all.ncores:>5} {instance.resources.allocated.ncores:>5} \
                 {instance.resources.all.ngpus:>5} {instance.resources.allocated.ngpus:>5}"
            }
            Details::Progress => {
                "{id.f58:>12} {ntasks:>6} {instance.stats.total:>6} {instance.progress!P:>5} \
                 {instance.utilization!P:>5} {instance.gpu_utilization!P:>5} {runtime!H:>10}"
            }
            Details::Stats => "{id.f58:>12} {instance.stats:^25} {runtime!H:>10}",
        }
    }
}

/// Show running jobs as a tree, with the jobs inside those that are instances
#[derive(clap::Parser)]
#[command(
    after_help = "Examples:\n  flux pstree -a\n  flux pstree --details=progress\n  flux pstree --parent-label='{name} {instance.stats}'"
)]
pub struct Pstree {
    /// Include jobs in every state
    #[arg(short, long)]
    all: bool,
    /// Include jobs with these states or results [default: running]
    #[arg(short, long, value_name = "STATE|RESULT,...")]
    filter: Vec<Statuses>,
    /// Show no more than N jobs of each instance [default: all]
    #[arg(short, long, value_name = "N", default_value = "0", hide_default_value = true)]
    count: usize,
    /// Go no more than N levels into instances
    #[arg(short = 'L', long, value_name = "N")]
    level: Option<usize>,
    /// Label jobs with this format string of `flux jobs` [default: {name}]
    #[arg(short = 'o', long, value_name = "FORMAT")]
    label: Option<String>,
    /// Label instances with this one
    #[arg(long, value_name = "FORMAT")]
    parent_label: Option<String>,
    /// Put the id before the label of each instance
    #[arg(short, long)]
    parent_ids: bool,
    /// Short for --details=default
    #[arg(short = 'x', long)]
    extended: bool,
    /// Print a table to the left of the tree
    #[arg(short, long, alias = "detail", value_name = "NAME")]
    details: Option<Details>,
    /// Print a table with this format string to the left of the tree
    #[arg(long, value_name = "FORMAT")]
    detail_format: Option<String>,
    /// Print no headings over the table
    #[arg(short, long)]
    no_header: bool,
    /// Give each job a line, even if others have the same label
    #[arg(short = 'X', long)]
    no_combine: bool,
    /// Whether to leave out this instance [default: with a table or job ids]
    #[arg(long, value_name = "yes|no", num_args = 0..=1, default_missing_value = "yes", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    skip_root: Option<bool>,
    /// Don't cut lines at the width of the terminal
    #[arg(short, long)]
    long: bool,
    /// Draw shorter branches
    #[arg(short = 'C', long)]
    compact: bool,
    /// Draw branches in ASCII
    #[arg(long)]
    ascii: bool,
    #[command(flatten)]
    index: IndexOption,
    /// Show only these jobs, and what is inside them; @JOBID is all of an array
    #[arg(value_name = "JOBID")]
    ids: Vec<JobSelector>,
}

impl Run for Pstree {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let details = self
            .details
            .or(self.extended.then_some(Details::Default))
            .map(Details::format);
        let details = self
            .detail_format
            .as_deref()
            .or(details)
            .map(Format::parse)
            .transpose()?;
        let tree = self.tree(details.is_some())?;
        let formats = [&tree.label, &tree.parent_label].into_iter().chain(&details);
        // Running jobs are always fetched, since the wanted ones may be inside them.
        let statuses = self.statuses().with(Statuses::RUNNING);
        let constraint = JobConstraint::And(vec![filter::of_user(None)?, statuses.constraint()]);
        let filter = JobFilter {
            max_entries: self.count,
            constraint,
            ..JobFilter::default()
        };
        let mut query = ListingQuery::for_fields(filter, formats.flat_map(Format::fields));
        query.levels = self.level.unwrap_or(usize::MAX);

        let mut flux = Client::connect()?;
        let selection = self.index.select(&self.ids)?;
        let mut rows = if selection.is_empty() {
            query.list(&mut flux)?.0
        } else {
            named_jobs(&mut flux, &selection, &JobFilter::default(), &query)?.0
        };
        let none_found = rows.is_empty() && !self.ids.is_empty();
        prune(&mut rows, &self.statuses().constraint(), !selection.is_empty());
        if !self.skip_root.unwrap_or(details.is_some() || !self.ids.is_empty()) {
            rows = vec![root(&mut flux, &query, rows)?];
        }
        let mut lines = Vec::new();
        tree.draw(&rows, None, &mut lines)?;
        self.print(&lines, details.as_ref())?;
        Ok(u8::from(none_found).into())
    }
}

impl Pstree {
    fn statuses(&self) -> Statuses {
        Statuses::union_or(&self.filter, if self.all { Statuses::ALL } else { Statuses::RUNNING })
    }

    fn tree(&self, has_details: bool) -> Result<JobTree> {
        let default = if self.all && !has_details {
            "{name}:{status_abbrev}"
        } else {
            "{name}"
        };
        let parent_label = self
            .parent_label
            .as_deref()
            .or(self.label.as_deref())
            .unwrap_or("{name}");
        Ok(JobTree {
            label: Format::parse(self.label.as_deref().unwrap_or(default))?,
            parent_label: Format::parse(&format!(
                "{}{parent_label}",
                if self.parent_ids { "{id.f58} " } else { "" }
            ))?,
            combine: !self.no_combine && !has_details,
            branches: match (self.ascii, self.compact) {
                (false, false) => [["├── ", "│   "], ["└── ", "    "]],
                (false, true) => [["├─", "│ "], ["└─", "  "]],
                (true, false) => [["|-- ", "|   "], ["`-- ", "    "]],
                (true, true) => [["|-", "| "], ["`-", "  "]],
            },
        })
    }

    fn print(&self, lines: &[(&JobRow, String)], details: Option<&Format<JobRow>>) -> Result<()> {
        let width = env::var("COLUMNS")
            .ok()
            .and_then(|columns| columns.parse().ok())
            .or_else(terminal_width);
        let style = Style {
            width: width.filter(|&width| width > 0 && !self.long),
            ..Style::default()
        };
        let layout = details
            .map(|format| format.fit(lines.iter().map(|&(row, _)| row), !self.no_header))
            .transpose()?;
        let (mut out, mut line) = (BufWriter::new(io::stdout().lock()), String::new());
        if let Some(layout) = layout.as_ref().filter(|_| !self.no_header) {
            layout.header(&mut line)?;
            style.write_line(&line, &mut out)?;
        }
        for (row, branch) in lines {
            line.clear();
            if let Some(layout) = &layout {
                layout.row(row, &mut line)?;
                line.push(' ');
            }
            line.push_str(branch);
            style.write_line(&line, &mut out)?;
        }
        Ok(out.flush()?)
    }
}

fn children(row: &JobRow) -> Option<&[JobRow]> {
    row.instance.as_ref()?.jobs.as_deref()
}

/// Removes the jobs that are neither wanted nor named, and have no wanted job inside.
fn prune(rows: &mut Vec<JobRow>, wanted: &JobConstraint, are_named: bool) {
    rows.retain_mut(|row| {
        if let Some(Instance { jobs: Some(jobs), .. }) = row.instance.as_deref_mut() {
            prune(jobs, wanted, false);
        }
        are_named || wanted.matches(&row.job) || children(row).is_some_and(|jobs| !jobs.is_empty())
    });
}

/// The instance itself as a job that holds `jobs`.
fn root(flux: &mut Client, query: &ListingQuery, jobs: Vec<JobRow>) -> Result<JobRow> {
    let size = flux.attr("size")?.parse().ok();
    let started = flux
        .optional_attr("broker.starttime")?
        .and_then(|time| time.parse().ok());
    let mut root = JobRow::from(JobInfo {
        id: JobId::ANY,
        name: Some(".".into()),
        userid: flux
            .optional_attr("security.owner")?
            .and_then(|owner| owner.parse().ok())
            .unwrap_or_else(myself),
        state: State::Run,
        t_run: started.map(Timestamp::from_secs_f64),
        ntasks: size,
        nnodes: size,
        nodelist: flux.optional_attr("hostlist")?,
        ..JobInfo::default()
    });
    let mut instance = query.describe(flux)?;
    instance.jobs = Some(jobs);
    root.instance = Some(Box::new(instance));
    Ok(root)
}

struct JobTree {
    label: Format<JobRow>,
    parent_label: Format<JobRow>,
    combine: bool,
    /// The prefixes of a job and of the jobs inside it. The first pair is for a job that others follow, the second for the
    /// last.
    branches: [[&'static str; 2]; 2],
}

impl JobTree {
    /// Adds a line for each of `rows` and for the jobs inside them. Those at the top have no `trunk` and no branch.
    fn draw<'a>(&self, rows: &'a [JobRow], trunk: Option<&str>, lines: &mut Vec<(&'a JobRow, String)>) -> Result<()> {
        let mut groups = self.group(rows)?.into_iter().peekable();
        while let Some((row, label, count)) = groups.next() {
            let branch = self.branches[usize::from(groups.peek().is_none())];
            let [before, inside] = branch.map(|part| trunk.map_or(String::new(), |trunk| format!("{trunk}{part}")));
            lines.push((
                row,
                if count > 1 {
                    format!("{before}{count}*[{label}]")
                } else {
                    format!("{before}{label}")
                },
            ));
            self.draw(children(row).unwrap_or_default(), Some(&inside), lines)?;
        }
        Ok(())
    }

    /// The rows with their labels. Leaves that have the same label are counted with the first of them.
    fn group<'a>(&self, rows: &'a [JobRow]) -> Result<Vec<(&'a JobRow, String, usize)>> {
        let (mut groups, mut leaves) = (Vec::<(_, _, usize)>::new(), HashMap::new());
        for row in rows {
            let label = if row.instance.is_some() {
                &self.parent_label
            } else {
                &self.label
            }
            .render(row)?;
            let combines = self.combine && children(row).is_none_or(<[_]>::is_empty);
            let place = if combines {
                *leaves.entry(label.clone()).or_insert(groups.len())
            } else {
                groups.len()
            };
            match groups.get_mut(place) {
                Some((_, _, count)) => *count += 1,
                None => groups.push((row, label, 1)),
            }
        }
        Ok(groups)
    }
}
