// SPDX-License-Identifier: MPL-2.0
//! `flux queue list`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_jobspec::policy::{Bounds, Policies, Queue};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::job_manager::{QueueState, QueueStatus};
use ferroflux_wire::proto::resource::{SchedStatus, SchedStatusGet};

use crate::command::Run;
use crate::output::{Builtin, CellValue, Color, ColorOption, Column, NamedFormats, Row, Style};

const FORMATS: NamedFormats = NamedFormats {
    file: "flux-queue",
    table: Some("list"),
    variable: "FLUX_QUEUE_LIST_FORMAT_DEFAULT",
    builtin: &[
        Builtin {
            name: "default",
            description: "Switches, time limits, and the sizes of job that fit",
            format: "?+:{queuem:<8} ?+:{parent:<8} {enabled:>2} {started:>2} {defaults.timelimit!F:>8} \
                     {limits.timelimit!F:>8} {limits.range.effective.nnodes:>10} \
                     {limits.range.effective.ncores:>10} {limits.range.effective.ngpus:>10}",
        },
        Builtin {
            name: "policy",
            description: "The configured limits, whatever the resources",
            format: "?+:{queuem:<8} ?+:{parent:<8} {enabled:>2} {started:>2} {defaults.timelimit!F:>8} \
                     {limits.timelimit!F:>8} {limits.range.nnodes:>10} {limits.range.ncores:>10} \
                     {limits.range.ngpus:>10}",
        },
        Builtin {
            name: "nodes",
            description: "How many nodes are up, allocated and free",
            format: "?+:{queuem:<8} ?+:{parent:<8} {enabled:>2} {started:>2} {resources.all.nnodes:>10} \
                     {resources.up.nnodes:>10} {resources.allocated.nnodes:>15} {resources.free.nnodes:>10}",
        },
    ],
};

/// The types of resource: the last word of a field, and their heading.
const TYPES: [(&str, &str); 3] = [("nnodes", "NODES"), ("ncores", "CORES"), ("ngpus", "GPUS")];
/// The states of resources, in the order of [`QueueRow::counts`].
const STATES: [&str; 5] = ["all", "up", "down", "allocated", "free"];

struct QueueRow {
    name: Option<String>,
    is_default: bool,
    policy: Queue,
    state: QueueState,
    /// By [`STATES`], and then by [`TYPES`].
    counts: [[usize; 3]; 5],
}

/// A field that there is one of for each type of resource.
enum Measure {
    Min,
    Max,
    Range,
    /// The range, cut to what the queue has.
    EffectiveRange,
    Count(usize),
}

impl Measure {
    /// The measure of a field, and the index of its type of resource.
    fn parse(field: &str) -> Option<(Measure, usize)> {
        let (measure, kind) = field.rsplit_once('.')?;
        let measure = match measure {
            "limits.min" => Measure::Min,
            "limits.max" => Measure::Max,
            "limits.range" => Measure::Range,
            "limits.range.effective" => Measure::EffectiveRange,
            _ => Measure::Count(
                STATES
                    .iter()
                    .position(|state| Some(*state) == measure.strip_prefix("resources."))?,
            ),
        };
        Some((measure, TYPES.iter().position(|(name, _)| *name == kind)?))
    }
}

impl QueueRow {
    /// Picks from the words for started, stopped, and waiting for its parent to start.
    fn scheduling(&self, [started, stopped, paused]: [&'static str; 3]) -> CellValue<'static> {
        match self.state.blocked.as_deref() {
            Some("parent") => paused.into(),
            _ => if self.state.start { started } else { stopped }.into(),
        }
    }

    fn submission(&self, [enabled, disabled]: [&'static str; 2]) -> CellValue<'static> {
        if self.state.enable { enabled } else { disabled }.into()
    }
}

fn seconds(limit: Option<Duration>) -> CellValue<'static> {
    limit.map_or(f64::INFINITY, |limit| limit.as_secs_f64()).into()
}

impl Row for QueueRow {
    const COLUMNS: &'static [Column<Self>] = &[
        Column::new("queue", "QUEUE", |queue| queue.name.as_deref().into()),
        Column::new("queuem", "QUEUE", |queue| {
            queue
                .name
                .as_ref()
                .map(|name| format!("{name}{}", if queue.is_default { "*" } else { "" }))
                .into()
        }),
        Column::new("parent", "PARENT", |queue| queue.policy.parent.as_deref().into()),
        Column::new("submission", "SUBMIT", |queue| {
            queue.submission(["enabled", "disabled"])
        }),
        Column::new("enabled", "EN", |queue| queue.submission(["✔", "✗"])),
        Column::new("enabled.ascii", "EN", |queue| queue.submission(["y", "n"])),
        Column::new("scheduling", "SCHED", |queue| {
            queue.scheduling(["started", "stopped", "stopped (parent)"])
        }),
        Column::new("started", "ST", |queue| queue.scheduling(["✔", "✗", "⏸"])),
        Column::new("started.ascii", "ST", |queue| queue.scheduling(["y", "n", "p"])),
        Column::new("defaults.timelimit", "TDEFAULT", |queue| {
            seconds(queue.policy.default_duration)
        }),
        Column::new("limits.timelimit", "TLIMIT", |queue| {
            seconds(queue.policy.limits.duration)
        }),
    ];

    fn open_heading(field: &str) -> Option<String> {
        let (measure, kind) = Measure::parse(field)?;
        let heading = TYPES[kind].1;
        Some(match measure {
            Measure::Min => format!("MIN{heading}"),
            Measure::Max => format!("MAX{heading}"),
            Measure::Range | Measure::EffectiveRange => format!("N{heading}"),
            Measure::Count(state) => format!("{heading}:{}", STATES[state].to_uppercase()),
        })
    }

    fn open_value(&self, field: &str) -> CellValue<'_> {
        let Some((measure, kind)) = Measure::parse(field) else {
            return CellValue::Empty;
        };
        let limits = &self.policy.limits;
        let (Bounds { min, max }, all) = (
            [limits.nodes, limits.cores, limits.gpus][kind],
            self.counts[0][kind] as u64,
        );
        match measure {
            Measure::Min => min.into(),
            Measure::Max => max.map_or(f64::INFINITY.into(), CellValue::from),
            Measure::Range => max.map_or(format!("{min}-inf"), |max| format!("{min}-{max}")).into(),
            Measure::EffectiveRange => format!("{min}-{}", max.unwrap_or(all).min(all)).into(),
            Measure::Count(state) => self.counts[state][kind].into(),
        }
    }

    fn color(&self) -> Option<Color> {
        (!self.state.enable)
            .then_some(Color::Red)
            .or((!self.state.start).then_some(Color::Gray))
    }
}

fn counts(queue: &Queue, status: &SchedStatus) -> [[usize; 3]; 5] {
    let all = status
        .all
        .without_scheduling()
        .restrict(&queue.requires.matching(&status.all));
    let (up, down) = (all.without(status.down.ranks()), all.restrict(status.down.ranks()));
    let (allocated, free) = (all.intersection(&status.allocated), up.difference(&status.allocated));
    [all, up, down, allocated, free].map(|set: ResourceSet| [set.node_count(), set.core_count(), set.gpu_count()])
}

/// List the queues with their state, defaults and limits
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux queue list\n  flux queue list -no '{queue} {resources.free.nnodes}'")]
pub struct QueueListArgs {
    /// Only these queues
    #[arg(short, long, value_name = "QUEUE,...", value_delimiter = ',')]
    queue: Vec<String>,
    /// A format string, or the name of one; `help` lists the names
    #[arg(short = 'o', long)]
    format: Option<String>,
    /// Leave out the headings
    #[arg(short, long)]
    no_header: bool,
    #[command(flatten)]
    color: ColorOption,
}

impl Run for QueueListArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let Some(format) = FORMATS.select(self.format.as_deref())? else {
            return Ok(ExitCode::SUCCESS);
        };
        let mut flux = Client::connect()?;
        let policies = flux.queue_policies()?;
        let (status, mut entries) = (flux.call(&SchedStatusGet)?, Vec::new());
        for name in self.names(&policies) {
            let policy = policies.queue(name.as_deref())?.clone();
            let (state, counts) = (
                flux.call(&QueueStatus { name: name.clone() })?,
                counts(&policy, &status),
            );
            entries.push(QueueRow {
                is_default: name.as_deref() == policies.default_queue(),
                name,
                policy,
                state,
                counts,
            });
        }
        let style = Style {
            header: !self.no_header,
            color: self.color.enabled(),
            width: None,
        };
        format.print(&mut entries, style)?;
        Ok(ExitCode::SUCCESS)
    }
}

impl QueueListArgs {
    fn names(&self, policies: &Policies) -> Vec<Option<String>> {
        match &self.queue[..] {
            [] if policies.named().is_empty() => vec![None],
            [] => policies.named().keys().cloned().map(Some).collect(),
            chosen => chosen.iter().cloned().map(Some).collect(),
        }
    }
}
