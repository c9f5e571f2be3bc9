// SPDX-License-Identifier: MPL-2.0
//! `flux housekeeping list` and `flux housekeeping kill`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use ferroflux_client::Client;
use ferroflux_format::{Hostlist, Idset, JobId, Timestamp};
use ferroflux_sys::signal;
use ferroflux_wire::proto::job_manager::{GetStats, HousekeepingKill};

use super::targets;
use crate::command::Run;
use crate::output::{Builtin, CellValue, Column, NamedFormats, Row, Style};

const FORMATS: NamedFormats = NamedFormats {
    file: "flux-housekeeping",
    table: None,
    variable: "FLUX_HOUSEKEEPING_FORMAT_DEFAULT",
    builtin: &[
        Builtin {
            name: "default",
            description: "The nodes that housekeeping holds",
            format: "{id.f58:>12} {nnodes:>6} {pending.nnodes:>7} {runtime!F:>8} {nodelist}",
        },
        Builtin {
            name: "pending",
            description: "The nodes on which it still runs",
            format: "{id.f58:>12} {nnodes:>6} {pending.nnodes:>7} {runtime!F:>8} {pending.nodelist}",
        },
    ],
};

struct HeldNodes {
    ranks: Idset,
    hosts: Hostlist,
}

/// Housekeeping after one job.
struct HousekeepingRow {
    id: JobId,
    t_start: Timestamp,
    runtime: f64,
    allocated: HeldNodes,
    pending: HeldNodes,
}

impl Row for HousekeepingRow {
    const COLUMNS: &'static [Column<Self>] = &[
        Column::new("id", "JOBID", |row| CellValue::display(row.id)),
        Column::new("id.f58", "JOBID", |row| CellValue::display(row.id)),
        Column::new("id.dec", "JOBID", |row| row.id.0.into()),
        Column::new("t_start", "T_START", |row| row.t_start.as_secs_f64().into()),
        Column::new("runtime", "RUNTIME", |row| row.runtime.into()),
        Column::new("nnodes", "NNODES", |row| row.allocated.ranks.len().into()),
        Column::new("ranks", "RANKS", |row| CellValue::display(&row.allocated.ranks)),
        Column::new("nodelist", "NODELIST", |row| CellValue::display(&row.allocated.hosts)),
        Column::new("allocated.nnodes", "NNODES", |row| row.allocated.ranks.len().into()),
        Column::new("allocated.ranks", "RANKS", |row| {
            CellValue::display(&row.allocated.ranks)
        }),
        Column::new("allocated.nodelist", "NODELIST", |row| {
            CellValue::display(&row.allocated.hosts)
        }),
        Column::new("pending.nnodes", "#ACTIVE", |row| row.pending.ranks.len().into()),
        Column::new("pending.ranks", "ACTIVE_RANKS", |row| {
            CellValue::display(&row.pending.ranks)
        }),
        Column::new("pending.nodelist", "ACTIVE_NODES", |row| {
            CellValue::display(&row.pending.hosts)
        }),
    ];
}

/// List the housekeeping that is under way, by the job that it follows
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux housekeeping list -o pending")]
pub struct HousekeepingListArgs {
    /// Only these nodes, as broker ranks or as hosts
    #[arg(short, long, value_name = "TARGETS")]
    include: Option<String>,
    /// A format string, or the name of one; `help` lists the names
    #[arg(short = 'o', long)]
    format: Option<String>,
    /// Leave out the headings
    #[arg(short, long)]
    no_header: bool,
}

impl Run for HousekeepingListArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let Some(format) = FORMATS.select(self.format.as_deref())? else {
            return Ok(ExitCode::SUCCESS);
        };
        let mut flux = Client::connect()?;
        let hosts = targets::hosts(&mut flux)?;
        let include = self
            .include
            .map(|include| targets::ranks_of(&include, &hosts))
            .transpose()?;
        let nodes = |ranks: Idset| {
            let ranks = include
                .as_ref()
                .map_or(ranks.clone(), |(include, _)| ranks.intersection(include));
            HeldNodes {
                hosts: targets::hosts_of(&ranks, &hosts),
                ranks,
            }
        };
        let mut rows = Vec::new();
        for (id, run) in flux.call(&GetStats)?.housekeeping.running {
            let (t_start, allocated, pending) = (run.t_start, nodes(run.allocated), nodes(run.pending));
            let runtime = Timestamp::now().since(t_start).as_secs_f64();
            rows.push(HousekeepingRow {
                id: id.parse()?,
                t_start,
                runtime,
                allocated,
                pending,
            });
        }
        rows.retain(|row| !row.allocated.ranks.is_empty());
        rows.sort_by_key(|row| (row.t_start, row.id));
        let style = Style {
            header: !self.no_header,
            ..Style::default()
        };
        format.print(&mut rows, style)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Send a signal to housekeeping commands; one that it ends has failed, and its node is drained
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux housekeeping kill --targets=node7")]
pub struct HousekeepingKillArgs {
    /// The signal, by name or number
    #[arg(short, long, default_value = "SIGTERM", value_parser = signal::parse)]
    signal: i32,
    /// Only on these nodes, as broker ranks or as hosts
    #[arg(short, long)]
    targets: Option<String>,
    /// Only those that follow this job
    #[arg(short, long)]
    jobid: Option<JobId>,
    /// All of them
    #[arg(long, conflicts_with_all = ["targets", "jobid"], required_unless_present_any = ["targets", "jobid"])]
    all: bool,
}

impl Run for HousekeepingKillArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut ranks) = (Client::connect()?, None);
        if let Some(text) = &self.targets {
            let (named, all_known) = targets::ranks_of(text, &targets::hosts(&mut flux)?)?;
            ensure!(all_known, "the instance lacks a host of {text}");
            ranks = Some(named);
        }
        flux.call(&HousekeepingKill {
            signum: self.signal,
            id: self.jobid,
            ranks,
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
